"""Applies a LoRA's layers to a part's tensors, of which one layer may span several."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from modelkiln.models.files import Config, LoraTarget
from modelkiln.models.loras import FUSED
from modelkiln.sources.parts import Contents
from modelkiln.weights import operations
from modelkiln.weights.expression import Held, Reshaped, Rows, Tensor, columns, origin
from modelkiln.weights.loras import forms, keys, peft
from modelkiln.weights.loras.layers import LoraLayer, Stray

_FUSED = re.compile(rf"(.+_)({'|'.join(FUSED)})")
_ROWS_COMPARED = 16
_ROUNDING = 0.02
"""One update that was saved twice in bf16 differs from itself by less than this share."""


def is_among(module: str, patterns: Iterable[str]) -> bool:
    """Says whether the weight of a module, whose name is flattened, matches one of these patterns."""
    return bool(module) and any(fnmatch.fnmatchcase(f"{module}_weight", keys.flatten(glob)) for glob in patterns)


class _Order(NamedTuple):
    """Says how the rows of a trainer's layer lie beside those of its modules."""

    is_swapped: bool
    turn: int | None
    """Its modules take turns, with so many rows each."""

    def applied_to(self, tensor: Tensor, modules: int, is_undone: bool = False) -> Tensor:
        rows = tensor.shape[0]
        if self.turn:
            across = modules if is_undone else rows // modules // self.turn
            starts = (start for first in range(across) for start in range(first * self.turn, rows, across * self.turn))
            return Rows(tensor, [[start, start + self.turn] for start in starts])
        return Rows(tensor, [[rows // 2, rows], [0, rows // 2]]) if self.is_swapped else tensor


def _fused(names: Sequence[str], tensors: Mapping[str, Tensor], order: _Order) -> Tensor:
    """Returns some modules' tensors as the one layer that the LoRA was trained on."""
    layer: Tensor = operations.joined([tensors[name] for name in names]) if len(names) > 1 else tensors[names[0]]
    return order.applied_to(layer, len(names))


def _split(layer: Tensor, names: Sequence[str], like: Mapping[str, Tensor], order: _Order) -> dict[str, Tensor]:
    layer = order.applied_to(layer, len(names), is_undone=True)
    ends = itertools.accumulate((like[name].shape[0] for name in names), initial=0)
    return {
        name: Reshaped(Rows(layer, [span]) if len(names) > 1 else layer, like[name].shape)
        for name, span in zip(names, itertools.pairwise(ends), strict=True)
    }


class Merge(NamedTuple):
    """Holds what one LoRA is applied to. Earlier LoRAs have made the `current` tensors from the `original`."""

    target: LoraTarget
    config: Config
    original: Contents
    current: Mapping[str, Tensor]
    scale: float
    settings: peft.AdapterConfig

    def _weight(self, module: str) -> str:
        """Returns the name of a module's weight, or of a table that is a parameter by itself."""
        return module if module in self.current else f"{module}.weight"

    def _adapted(self, layer: LoraLayer, modules: Sequence[str]) -> dict[str, Tensor]:
        weights, biases = list(map(self._weight, modules)), [f"{module}.bias" for module in modules]
        current = self.current
        key = origin(min(layer.tensors.items(), key=lambda item: item[0] != "up")[1]).name
        order = _Order(
            self.target.is_swapped(layer.address.layer, self.config), self.target.interleaved_rows(key, self.config)
        )
        names = [layer.spelt, modules[0], f"text_model.{modules[0]}"]
        update = forms.LayerUpdate(layer.tensors, self.scale, self.settings, names)
        found: dict[str, Tensor] = {}
        if update.changes_weight:
            before = now = _fused(weights, current, order)
            if any(self.original.named[name] is not current[name] for name in weights):
                before = _fused(weights, self.original.named, order)
            found |= _split(update.weight(now, before, modules[0] in self.target.inputs), weights, current, order)
        if update.changes_bias:
            if not current.keys() >= set(biases):
                raise layer.refusal(f"changes the bias of {modules[0]}, which has none")
            found |= _split(update.bias(_fused(biases, current, order)), biases, current, order)
        return found

    def _misfit(self, layer: LoraLayer, module: str) -> str:
        shapes = " and ".join(str(list(tensor.shape)) for role, tensor in layer.tensors.items() if role != "alpha")
        weight, down = self.current[self._weight(module)], layer.tensors.get("down")
        why = f"has shapes {shapes}, which do not fit {self._weight(module)}, {list(weight.shape)}"
        if module in self.target.inputs and down and columns(down) > columns(weight):
            return f"{why}. It is a Control LoRA, which gives the model more inputs and is not supported"
        return why

    def _agree(self, name: str, *layers: tuple[LoraLayer, Sequence[str]]) -> bool:
        """Says whether two layers make the same update to a tensor, by some of its rows."""
        import numpy as np  # Planning is spared these imports, but for the rare LoRA that has a layer twice.

        from modelkiln.weights.evaluate import pieces

        zeros = {
            key: Held("", key, "F32", tensor.shape, "", partial(np.zeros, tensor.shape, np.float32))
            for key, tensor in self.current.items()
        }
        blank, count = self._replace(original=Contents(zeros), current=zeros, scale=1), zeros[name].shape[0]
        rows = [[row, row + 1] for row in range(0, count, max(1, count // _ROWS_COMPARED))]
        first, second = (
            np.concatenate([piece.astype(np.float32) for piece in pieces(Rows(blank._adapted(*layer)[name], rows))])
            for layer in layers
        )
        return bool(np.linalg.norm(first - second) <= _ROUNDING * np.linalg.norm(first))

    def _placed(self, layers: Sequence[LoraLayer]) -> tuple[list[tuple[LoraLayer, list[str]]], list[Stray]]:
        """Returns each layer with its modules, and the layers that have none."""
        with_weights = (name.removesuffix(".weight") for name in self.current if not name.endswith(".bias"))
        known = {keys.flatten(module.removeprefix("text_model.")): module for module in with_weights}
        placed, strays = [], []
        for layer in layers:
            if not forms.is_whole(set(layer.tensors)):
                roles = ", ".join(sorted(layer.tensors))
                why = f"lacks the other half of its update, or mixes two forms: it has {roles}"
                raise layer.refusal(why, "Use the file as its trainer saved it.")
            flat = self.target.modules(layer.address.layer, self.config)
            if flat[0] not in known and (fused := _FUSED.fullmatch(flat[0])):
                flat = [fused[1] + name for name in FUSED[fused[2]]]
            if all(name in known for name in flat):
                placed.append((layer, [known[name] for name in flat]))
            elif not is_among(flat[0], self.original.safe_to_ignore):
                strays.append(layer.stray(f"matches no layer of the {self.target.part}", module=flat[0]))
        return placed, strays

    def changed_by(
        self, layers: Sequence[LoraLayer], is_ignored: Callable[[Sequence[str]], bool]
    ) -> tuple[dict[str, Tensor], list[Stray]]:
        """Returns each tensor that the layers change, and the layers that cannot be applied."""
        placed, strays = self._placed(layers)
        changed: dict[str, Tensor] = {}
        changers: dict[str, tuple[LoraLayer, Sequence[str]]] = {}
        # Of an update that is there twice, diffusers takes the one that is not fused.
        for layer, modules in sorted(placed, key=lambda pair: (is_ignored(pair[0].keys), len(pair[1]))):
            try:
                found = self._adapted(layer, modules)
            except (ValueError, IndexError):
                if not (cure := self.target.cure_for_misfit(modules[0], self.config)):
                    raise layer.refusal(self._misfit(layer, modules[0])) from None
                strays.append(layer.stray(self._misfit(layer, modules[0]), cure))
                continue
            again = (name for name in found if name in changed)
            if clash := next((name for name in again if not self._agree(name, changers[name], (layer, modules))), None):
                why = f"changes {clash}, as another of its keys does in another way"
                strays.append(layer.stray(why, "Save each adapter by itself."))
                continue
            for name, tensor in found.items():
                changed.setdefault(name, tensor)
                changers.setdefault(name, (layer, modules))
        return changed, strays

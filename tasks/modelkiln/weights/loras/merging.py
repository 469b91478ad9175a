"""Applies a LoRA's layers to a part's tensors, of which one layer may span several."""

import fnmatch
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from modelkiln.models.files import Config, LoraTarget
from modelkiln.sources.parts import Contents
from modelkiln.weights import operations
from modelkiln.weights.expression import Reshaped, Rows, Tensor, columns, origin
from modelkiln.weights.loras import forms, keys, peft
from modelkiln.weights.loras.layers import LoraLayer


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

    def changed_by(self, layers: Sequence[LoraLayer]) -> dict[str, Tensor]:
        with_weights = (name.removesuffix(".weight") for name in self.current if not name.endswith(".bias"))
        known = {keys.flatten(module.removeprefix("text_model.")): module for module in with_weights}
        changed: dict[str, Tensor] = {}
        for layer in layers:
            if not forms.is_whole(set(layer.tensors)):
                roles = ", ".join(sorted(layer.tensors))
                why = f"lacks the other half of its update, or mixes two forms: it has {roles}"
                raise layer.refusal(why, "Use the file as its trainer saved it.")
            flat = self.target.modules(layer.address.layer, self.config)
            modules = [known.get(name, "") for name in flat]
            if not all(modules):
                unread = map(keys.flatten, self.original.safe_to_ignore)
                if any(fnmatch.fnmatchcase(f"{flat[0]}_weight", pattern) for pattern in unread):
                    continue
                raise layer.refusal(f"matches no layer of the {self.target.part}")
            try:
                found = self._adapted(layer, modules)
            except (ValueError, IndexError):
                raise layer.refusal(self._misfit(layer, modules[0])) from None
            if again := next((name for name in found if name in changed), None):
                raise layer.refusal(f"changes {again}, as another of its keys does", "Save each adapter by itself.")
            changed |= found
        return changed

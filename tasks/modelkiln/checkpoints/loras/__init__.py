"""Merges a LoRA file, of any of the forms that go by that name, into the expressions of one part's tensors."""

import contextlib
import fnmatch
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.checkpoints import folder, operations
from modelkiln.checkpoints.index import header_of, stored_tensors
from modelkiln.checkpoints.loras import forms, keys, peft
from modelkiln.checkpoints.parts import Contents
from modelkiln.checkpoints.quantized import dequantized
from modelkiln.checkpoints.tensors import Reshaped, Rows, Tensor, columns, origin
from modelkiln.checkpoints.trees import Location
from modelkiln.config.settings import LoraSettings
from modelkiln.dtypes import DTYPES, FLOATS
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.files import Config, LoraTarget
from modelkiln.models.spec import Family
from modelkiln.store import memo
from modelkiln.store.files import read_json

_SAVED_AS = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors", "pytorch_lora_weights.bin")
# diffusers loads these. It leaves a `dora_scale` out, with no more than a warning.
_PLAIN_ROLES = {"down", "up", "alpha", "up_bias", "lora_magnitude_vector"}


class _Layer(NamedTuple):
    spelt: str
    place: keys.Place
    tensors: dict[str, Tensor]
    """They are by role."""

    @property
    def key(self) -> str:
        """Returns the key by which a message names the layer."""
        return origin(self.tensors[min(self.tensors, key=lambda role: (role == "alpha", role != "down"))]).name[:200]


def files_in(location: Location) -> list[Location]:
    """Returns a LoRA's file, or for a folder in which PEFT has saved each part by itself, the file of each."""
    names = location.names()
    if saved := next((name for name in _SAVED_AS if name in names), None):
        return [location / saved]
    parts = [location / name for name in registry().parts if name in names and peft.CONFIG in (location / name).names()]
    return [folder.sole_file(each) for each in (parts if parts and not folder.weight_files(location) else [location])]


class Lora:
    def __init__(
        self, location: Location, settings: LoraSettings, family: Family, config_of: Callable[[str], Config]
    ) -> None:
        """`config_of` gives the config of any part of the model, and nothing for one that it lacks."""
        self.location, self.settings, self._family, self._config_of = location, settings, family, config_of
        self.files = [location.path]
        self._known: dict[memo.Stamp | None, dict[str, list[_Layer]]] = {}
        self.is_peft_folder = self.files[0].stem == "adapter_model" and peft.CONFIG in location.parent.names()
        if self.is_peft_folder:
            self.files.append(location.path.with_name(peft.CONFIG))

    def _target(self, part: str) -> LoraTarget:
        return next(each for each in self._family.loras if each.part == part)

    def scale(self, part: str) -> float:
        own = self.settings.text_scale if self._target(part).reads_text else None
        return self.settings.scale if own is None else own

    def warnings(self) -> list[str]:
        bundled = set()
        with contextlib.suppress(KilnError, OSError):  # `export` reports a file that has gone.
            bundled = {key.split(".")[1] for key in header_of(self.files[0]).tensors if key.startswith(keys.EMBEDDINGS)}
        return [
            f"{self.location} has the embedding {name[:100]!r} bundled in, which is left out. The LoRA is merged, and "
            "that word of a prompt is read as ordinary text."
            for name in sorted(bundled)
        ]

    def _stranger(self, key: str, why: str) -> KilnError:
        return KilnError(f"{key} in {self.location} {why}. Use a LoRA that was trained for this model's family.")

    def _read_layers(self) -> list[_Layer]:
        tensors, layers = dequantized(stored_tensors(self.files[0])), dict[str, _Layer]()
        cure = "Use a LoRA or a LyCORIS of a supported form, or merge this one with the tool that trained it."
        if other := keys.other_kind(tensors):
            raise KilnError(
                f"{other[0][:200]} in {self.location} belongs to {other[1]}, which is not supported. {cure}"
            )
        for key, tensor in tensors.items():
            if key.startswith(keys.EMBEDDINGS) or keys.is_spare(key, tensors):
                continue
            if (found := keys.split(key)) is None or tensor.dtype not in (DTYPES if found[1] == "alpha" else FLOATS):
                raise KilnError(f"{key[:200]} in {self.location} is not a key of a LoRA. {cure}")
            spelt, role = found
            if spelt not in layers:
                layers[spelt] = _Layer(spelt, keys.place(spelt, self._family.loras), {})
            if layers[spelt].tensors.setdefault(role, tensor) is not tensor:
                raise self._stranger(key, f"is for the same layer as {origin(layers[spelt].tensors[role]).name}")
        if all(layer.tensors.keys() <= set(keys.WHOLE) for layer in layers.values()):
            raise KilnError(
                f"{next(iter(tensors), 'Nothing')[:200]} in {self.location} is not a key of a LoRA, nor is any other. "
                "If the file is a checkpoint, name it as `source` or as a part."
            )
        return list(layers.values())

    def _owner(self, layers: Sequence[_Layer]) -> LoraTarget:
        """Finds the part for layers whose keys do not say which it is, as those that PEFT saves from one do not."""
        possible = [each for each in self._family.loras if all(each in layer.place.targets for layer in layers)]
        present = [each for each in possible if self._config_of(each.part)]

        def fits(target: LoraTarget, layer: _Layer) -> bool:
            shapes, width = [each.shape for each in layer.tensors.values()], target.width(self._config_of(target.part))
            if "lokr_w1" in layer.tensors or "lokr_w1_a" in layer.tensors:
                sizes = {size for shape in shapes for size in shape}
                return any(first * second == width for first in sizes for second in sizes)
            return any(width in shape for shape in shapes)

        misfits = {each.part: sum(not fits(each, layer) for layer in layers) for each in present}
        best = [each for each in present if misfits[each.part] == min(misfits.values())]
        if len(best) > 1 and not (best := [each for each in best if each.part == self.files[0].parent.name]):
            raise KilnError(
                f"The keys of {self.location} do not say whether they are for the {' or the '.join(misfits)}, nor do "
                "their shapes. Put the file in a folder that has its part's name."
            )
        return (best or possible or layers[0].place.targets)[-1]

    def _layers(self, part: str) -> list[_Layer]:
        self.location.tree.require(self.files, self.location)
        if (stamp := memo.stamp_if_present(self.files[0])) not in self._known:
            self._known[stamp] = self._by_part(self._read_layers())
        return self._known[stamp].get(part, [])

    def _by_part(self, layers: Sequence[_Layer]) -> dict[str, list[_Layer]]:
        parts = self._family.parts
        undecided = [layer for layer in layers if len(layer.place.targets) > 1]
        owner, by_part = self._owner(undecided) if undecided else None, dict[str, list[_Layer]]()
        for layer in layers:
            if not layer.place.targets:
                raise self._stranger(layer.key, f"matches no layer of {self._family.name}")
            if (
                target := owner if owner and len(layer.place.targets) > 1 else layer.place.targets[0]
            ).part not in parts:
                raise self._stranger(layer.key, f"is for a {target.part}, which {self._family.name} does not have")
            by_part.setdefault(target.part, []).append(layer)
        return by_part

    def changes_text(self) -> bool:
        return any(self._layers(each.part) for each in self._family.loras if each.reads_text)

    def _peft_settings(self, part: str) -> peft.Settings:
        if self.is_peft_folder:
            return peft.Settings(read_json(self.files[1]))
        stated = json.loads(header_of(self.files[0]).metadata.get("lora_adapter_metadata", "{}"))
        return peft.Settings({key.removeprefix(f"{part}."): value for key, value in stated.items()})

    def is_for_the_libraries(self, part: str) -> bool:
        """Says whether diffusers or PEFT, if it loads the file at all, makes the same of it as `merged` does."""
        if self._peft_settings(part).subtracted:
            # PEFT scales the update and not what it has subtracted, which gives noise at any other scale.
            return self.is_peft_folder and self.scale(part) == 1
        roles = {role for layer in self._layers(part) for role in layer.tensors}
        return (self.is_peft_folder and roles.isdisjoint(keys.WHOLE)) or roles <= _PLAIN_ROLES

    def merged(self, part: str, original: Contents, current: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns each tensor that it changes. Earlier LoRAs have made the `current` tensors from the `original`."""
        if not (layers := self._layers(part)):
            return {}
        try:
            if why := (settings := self._peft_settings(part)).why_unsupported():
                raise KilnError(f"{self.location} {why}")
            changed = self._merged(self._target(part), layers, settings, original, current)
        except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError, re.error) as error:
            raise KilnError(
                f"The PEFT settings of {self.location} are damaged ({error}). Save the LoRA again."
            ) from None
        return changed if self.scale(part) else {}

    def _merged(
        self,
        target: LoraTarget,
        layers: Sequence[_Layer],
        settings: peft.Settings,
        original: Contents,
        current: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        config, changed = self._config_of(target.part), dict[str, Tensor]()
        known = {
            keys.flatten(name.removeprefix("text_model.").removesuffix(".weight")): name.removesuffix(".weight")
            for name in current
            if name.endswith(".weight")
        }
        for layer in layers:
            if not forms.is_whole(set(layer.tensors)):
                raise KilnError(
                    f"{layer.key} in {self.location} lacks the other half of its update, or mixes two forms: its layer "
                    f"has {', '.join(sorted(layer.tensors))}. Use the file as its trainer saved it."
                )
            flat = target.modules(layer.place.layer, config)
            if not all(modules := [known.get(each, "") for each in flat]):
                if any(
                    fnmatch.fnmatchcase(f"{flat[0]}_weight", keys.flatten(each)) for each in original.safe_to_ignore
                ):
                    continue
                raise self._stranger(layer.key, f"matches no layer of the {target.part}")
            for name, tensor in self._adapted(target, layer, modules, settings, original.named, current).items():
                if changed.setdefault(name, tensor) is not tensor:
                    raise self._stranger(layer.key, f"changes {name}, as another of its keys does")
        return changed

    def _adapted(
        self,
        target: LoraTarget,
        layer: _Layer,
        modules: Sequence[str],
        settings: peft.Settings,
        original: Mapping[str, Tensor],
        current: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        weights, biases = ([f"{module}.{kind}" for module in modules] for kind in ("weight", "bias"))
        is_swapped, is_input = layer.place.layer in target.swapped, modules[0] in target.inputs
        try:
            names = [layer.spelt, modules[0], f"text_model.{modules[0]}"]
            update, found = forms.Layer(layer.tensors, self.scale(target.part), settings, names), dict[str, Tensor]()
            if update.changes_weight:
                before = now = _fused(weights, current, is_swapped)
                if any(original[name] is not current[name] for name in weights):
                    before = _fused(weights, original, is_swapped)
                found |= _split(update.weight(now, before, is_input), weights, current, is_swapped)
            if update.changes_bias:
                if not current.keys() >= set(biases):
                    raise self._stranger(layer.key, f"changes the bias of {modules[0]}, which has none")
                found |= _split(update.bias(_fused(biases, current, is_swapped)), biases, current, is_swapped)
        except (ValueError, IndexError):
            shapes = " and ".join(str(list(each.shape)) for role, each in layer.tensors.items() if role != "alpha")
            why = f"has shapes {shapes}, which do not fit {weights[0]}, {list(current[weights[0]].shape)}"
            if is_input and "down" in layer.tensors and columns(layer.tensors["down"]) > columns(current[weights[0]]):
                why += ". It is a Control LoRA, which gives the model more inputs and is not supported"
            raise self._stranger(layer.key, why) from None
        return found


def _with_halves_swapped(tensor: Tensor) -> Tensor:
    return Rows(tensor, [[tensor.shape[0] // 2, tensor.shape[0]], [0, tensor.shape[0] // 2]])


def _fused(names: Sequence[str], tensors: Mapping[str, Any], is_swapped: bool) -> Tensor:
    """Returns some modules' tensors as the one layer that the adapter was trained on."""
    layer: Tensor = operations.joined([tensors[name] for name in names]) if len(names) > 1 else tensors[names[0]]
    return _with_halves_swapped(layer) if is_swapped else layer


def _split(layer: Tensor, names: Sequence[str], like: Mapping[str, Tensor], is_swapped: bool) -> dict[str, Tensor]:
    layer, ends = _with_halves_swapped(layer) if is_swapped else layer, [0]
    ends += itertools.accumulate(like[name].shape[0] for name in names)
    return {
        name: Reshaped(Rows(layer, [span]) if len(names) > 1 else layer, like[name].shape)
        for name, span in zip(names, itertools.pairwise(ends), strict=True)
    }

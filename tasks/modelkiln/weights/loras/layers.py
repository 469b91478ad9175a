"""Reads a LoRA's tensors as layers, and finds the part that each layer is in."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models.files import Config, LoraTarget
from modelkiln.models.loras import LOOK_ALIKES
from modelkiln.models.spec import Family
from modelkiln.sources.trees import Location
from modelkiln.util.dtypes import DTYPES, FLOATS
from modelkiln.util.wording import shortened
from modelkiln.weights.expression import Tensor, origin
from modelkiln.weights.formats.index import header_of, stored_tensors
from modelkiln.weights.formats.packed import dequantized
from modelkiln.weights.loras import keys

_MERGE_IT = "Use a LoRA or a LyCORIS of a supported form, or merge this one with the tool that trained it."
_USE_ANOTHER = "Use a LoRA that was trained for this model's family."


class Stray(NamedTuple):
    """Holds some keys that cannot be applied, and that `ignore_tensors` may therefore name."""

    keys: Sequence[str]
    message: str
    module: str = ""
    """This is the flattened name of the module that they are for, if that is known."""


class LoraLayer(NamedTuple):
    file: Location
    spelt: str
    address: keys.LayerAddress
    tensors: dict[str, Tensor]
    """The layer's tensors are listed by role, such as `down` or `alpha`."""

    def refusal(self, why: str, cure: str = _USE_ANOTHER) -> KilnError:
        first = min(self.tensors, key=lambda role: (role == "alpha", role != "down"))
        return KilnError(f"{shortened(origin(self.tensors[first]).name)} in {self.file} {why}. {cure}")

    @property
    def keys(self) -> list[str]:
        return [origin(tensor).name for tensor in self.tensors.values()]

    def stray(self, why: str, cure: str = _USE_ANOTHER, module: str = "") -> Stray:
        return Stray(self.keys, str(self.refusal(why, cure)), module)


class Layers(NamedTuple):
    by_part: Mapping[str, Sequence[LoraLayer]]
    strays: Sequence[Stray]
    keys: Collection[str]


def _refuse_look_alike(file: Location, family: Family) -> None:
    metadata = header_of(file.path).metadata
    said = " ".join(metadata.get(key, "") for key in ("modelspec.architecture", "ss_base_model_version")).lower()
    names = [name for name, pattern in LOOK_ALIKES.items() if re.search(pattern, said)]
    if names and family.name in LOOK_ALIKES and family.name not in names:
        raise KilnError(f"{file} says that it is for {names[0]}, and the model is {family.name}. {_USE_ANOTHER}")


def _read(file: Location, family: Family, named: str | None) -> tuple[list[LoraLayer], list[Stray], list[str]]:
    """Returns a LoRA's layers, its other tensors, and all its keys."""
    _refuse_look_alike(file, family)
    tensors = dequantized(stored_tensors(file.path))
    if other := keys.other_kind(tensors):
        raise KilnError(f"{shortened(other[0])} in {file} belongs to {other[1]}, which is not supported. {_MERGE_IT}")
    bundled = next((key for key in tensors if key.startswith(keys.EMBEDDINGS)), None)
    if bundled and not any(component.token_table for component in family.components):
        raise KilnError(
            f"{shortened(bundled)} in {file} is an embedding, and {family.name} takes no textual inversion. "
            f"{keys.WITHOUT_EMBEDDINGS}"
        )
    of_layers = (key for key in tensors if not key.startswith(keys.EMBEDDINGS) and not keys.is_spare(key, tensors))
    roles = {key: keys.split(key) for key in of_layers}
    if not any(found and found[1] not in keys.WHOLE for found in roles.values()):
        what = f"{file} has no tensors"
        if tensors:
            what = f"{shortened(next(iter(tensors)))} in {file} is not a key of a LoRA, nor is any other"
        raise KilnError(f"{what}. Name a LoRA here, and a checkpoint as `source` or as a part.")
    layers, strays = dict[str, LoraLayer](), list[Stray]()
    for key, found in roles.items():
        tensor = tensors[key]
        if found is None or tensor.dtype not in (DTYPES if found[1] == "alpha" else FLOATS):
            strays.append(Stray([key], f"{shortened(key)} in {file} is not a key of a LoRA. {_MERGE_IT}"))
            continue
        spelt, role = found
        # One file may spell a layer in two ways.
        if (flat := keys.flatten(spelt)) not in layers:
            layers[flat] = LoraLayer(file, spelt, keys.address_of(spelt, family.loras, named), {})
        if (first := layers[flat].tensors.setdefault(role, tensor)) is not tensor:
            raise KilnError(
                f"{shortened(key)} in {file} is for the same layer as {shortened(origin(first).name)}. "
                "Save each adapter by itself."
            )
    return list(layers.values()), strays, list(roles)


def _has_width(layer: LoraLayer, width: int | None) -> bool:
    sizes = {size for tensor in layer.tensors.values() for size in tensor.shape}
    if any(role.startswith("lokr") for role in layer.tensors):
        return any(first * second == width for first in sizes for second in sizes)
    return width in sizes


def _owner(layers: Sequence[LoraLayer], config_of: Callable[[str], Config], named: str | None) -> LoraTarget:
    """Finds the part for layers whose keys name none, as when PEFT has saved the LoRA of one part by itself."""
    file, possible = layers[0].file, layers[0].address.targets
    present = [target for target in possible if target.has_own_names or config_of(target.part)]
    if chosen := next((target for target in present if target.part == named), None):
        return chosen
    widths = {target.part: target.width(config_of(target.part)) for target in present}
    misfits = {part: sum(not _has_width(layer, width) for layer in layers) for part, width in widths.items()}
    best = [part for part, count in misfits.items() if count == min(misfits.values())]
    if file.path.parent.name in best:
        best = [file.path.parent.name]
    if len(best) > 1:
        raise KilnError(
            f"The keys of {file} do not say whether they are for the {' or the '.join(sorted(misfits))}, nor do "
            f'their shapes. Give the LoRA part = "{max(misfits)}" or the other, which on the command line is '
            f"FILE@{max(misfits)}, or put the file in a folder that has its part's name."
        )
    return next((target for target in possible if target.part in best), possible[-1])


def read_layers(file: Location, family: Family, config_of: Callable[[str], Config], named: str | None) -> Layers:
    layers, strays, all_keys = _read(file, family, named)
    undecided = [layer for layer in layers if len(layer.address.targets) > 1]
    # With no prefix, the layers that only one part has say which the others are in.
    decided = {layer.address.targets for layer in layers if len(layer.address.targets) == 1}
    sole = [target for (target,) in decided if len(decided) == 1 and target.has_own_names]
    if any(target.has_twin for (target,) in decided):
        sole = [target for target in family.loras if target.has_twin and (target,) not in decided]
    owner = [_owner(undecided, config_of, named or (sole[0].part if sole else None))] if undecided else []
    found: dict[str, list[LoraLayer]] = {}
    for layer in layers:
        if not layer.address.targets:
            strays.append(layer.stray(f"matches no layer of {family.name}"))
            continue
        (target,) = owner if len(layer.address.targets) > 1 else layer.address.targets
        if target.part in family.parts or target.has_own_names:
            found.setdefault(target.part, []).append(layer)
        else:
            strays.append(layer.stray(f"is for the {target.part}, which {family.name} does not have"))
    if not found:
        raise KilnError(strays[0].message)
    if named and named not in found:
        raise KilnError(f"{file} can change the {' and the '.join(found)}, and no {named}. Remove its `part`.")
    return Layers(found, strays, all_keys)

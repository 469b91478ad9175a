"""Reads a LoRA's tensors as layers, and finds the part that each layer is in."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models.files import Config, LoraTarget
from modelkiln.models.spec import Family
from modelkiln.sources.trees import Location
from modelkiln.util.dtypes import DTYPES, FLOATS
from modelkiln.util.wording import shortened
from modelkiln.weights.expression import Tensor, origin
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.formats.packed import dequantized
from modelkiln.weights.loras import keys

_MERGE_IT = "Use a LoRA or a LyCORIS of a supported form, or merge this one with the tool that trained it."


class LoraLayer(NamedTuple):
    file: Location
    spelt: str
    address: keys.LayerAddress
    tensors: dict[str, Tensor]
    """The layer's tensors are listed by role, such as `down` or `alpha`."""

    def refusal(self, why: str, cure: str = "Use a LoRA that was trained for this model's family.") -> KilnError:
        first = min(self.tensors, key=lambda role: (role == "alpha", role != "down"))
        return KilnError(f"{shortened(origin(self.tensors[first]).name)} in {self.file} {why}. {cure}")


def _read(file: Location, family: Family, named: str | None) -> list[LoraLayer]:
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
    layers: dict[str, LoraLayer] = {}
    for key, found in roles.items():
        tensor = tensors[key]
        if found is None or tensor.dtype not in (DTYPES if found[1] == "alpha" else FLOATS):
            raise KilnError(f"{shortened(key)} in {file} is not a key of a LoRA. {_MERGE_IT}")
        spelt, role = found
        if spelt not in layers:
            layers[spelt] = LoraLayer(file, spelt, keys.address_of(spelt, family.loras, named), {})
        if (first := layers[spelt].tensors.setdefault(role, tensor)) is not tensor:
            raise KilnError(
                f"{shortened(key)} in {file} is for the same layer as {shortened(origin(first).name)}. "
                "Save each adapter by itself."
            )
    return list(layers.values())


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


def by_part(
    file: Location, family: Family, config_of: Callable[[str], Config], named: str | None
) -> Mapping[str, Sequence[LoraLayer]]:
    layers = _read(file, family, named)
    undecided = [layer for layer in layers if len(layer.address.targets) > 1]
    # With no prefix, the layers that only one part has say which the others are in.
    decided = {layer.address.targets for layer in layers if len(layer.address.targets) == 1}
    sole = [target for (target,) in decided if len(decided) == 1 and target.has_own_names]
    owner = [_owner(undecided, config_of, named or (sole[0].part if sole else None))] if undecided else []
    found: dict[str, list[LoraLayer]] = {}
    for layer in layers:
        if not layer.address.targets:
            raise layer.refusal(f"matches no layer of {family.name}")
        (target,) = owner if len(layer.address.targets) > 1 else layer.address.targets
        if target.part not in family.parts and not target.has_own_names:
            raise layer.refusal(f"is for the {target.part}, which {family.name} does not have")
        found.setdefault(target.part, []).append(layer)
    if named and named not in found:
        raise KilnError(f"{file} can change the {' and the '.join(found)}, and no {named}. Remove its `part`.")
    return found

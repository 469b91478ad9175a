"""Picks the tensors that a graph needs from a checkpoint, and accounts for every other one."""

import fnmatch
import glob
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from modelkiln.errors import KilnError
from modelkiln.quantize.layout import Layout
from modelkiln.sources.parts import Contents
from modelkiln.store.layout import Region
from modelkiln.util.dtypes import FLOATS
from modelkiln.util.wildcards import matching
from modelkiln.util.wording import count, shortened
from modelkiln.weights import coded, operations
from modelkiln.weights.expression import Reshaped, Tensor, is_stored_form, origin
from modelkiln.weights.formats.packed import UNQUANTIZED


def _first_of(names: Sequence[str]) -> str:
    return shortened(names[0]) + (f" and {count(len(names) - 1, 'more tensor')}" if len(names) > 1 else "")


def _require_fit(tensors: Mapping[str, Tensor], slots: Sequence[Region], source: str, cure: str) -> None:
    if absent := [slot.name for slot in slots if slot.name not in tensors]:
        raise KilnError(f"{source} lacks {_first_of(absent)}. {cure}")
    for slot in slots:
        if (tensor := tensors[slot.name]).dtype not in FLOATS:
            raise KilnError(
                f"{slot.name} in {source} is stored as {tensor.dtype}, which cannot be built. {UNQUANTIZED}"
            )
        if list(tensor.shape) != list(slot.shape):
            raise KilnError(f"{slot.name} in {source} has shape {tensor.shape}, not {slot.shape}. {cure}")


def _misfits(tensors: Mapping[str, Tensor], slots: Sequence[Region]) -> list[tuple[Region, Tensor]]:
    """Returns each slot whose tensor has another shape, with that tensor."""
    stored = ((slot, tensors[slot.name]) for slot in slots if slot.name in tensors)
    return [(slot, tensor) for slot, tensor in stored if list(tensor.shape) != list(slot.shape)]


def _reshaped(tensors: Mapping[str, Tensor], slots: Sequence[Region]) -> dict[str, Tensor]:
    """Returns the tensors that differ from their slots only as a file's format makes them, in the slots' shapes."""
    return {
        slot.name: Reshaped(tensor, slot.shape)
        for slot, tensor in _misfits(tensors, slots)
        if is_stored_form(tensor.shape, slot.shape)
    }


def _unpadded(tensors: Mapping[str, Tensor], slots: Sequence[Region]) -> dict[str, Tensor]:
    """Returns the weights that a format has padded to whole blocks, in their slots' shapes."""
    return {
        slot.name: operations.sliced(tensor, slot.shape[0], 0, slot.shape[1])
        for slot, tensor in _misfits(tensors, slots)
        if coded.is_padded(tensor, slot.shape)
    }


def _candidates(name: str) -> Iterator[str]:
    """Yields the patterns that match a name, the widest first."""
    words = glob.escape(name).split(".")
    for kept in range(1, len(words) + 1):
        pattern = ".".join([*words[:kept], "*"] if kept < len(words) else words)
        yield re.sub(r"(?<=\.)\d+(?=\.)|(?<=_)\d+(?=_)", "*", pattern)
        yield pattern


def _patterns_for(unused: Sequence[str], used: Collection[str]) -> list[str]:
    """Returns a few patterns that match all the unused names, and none of the used ones."""
    patterns: list[str] = []
    for name in unused:
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            if len(patterns) == 12:
                return ["*"]
            narrow = (pattern for pattern in _candidates(name) if not matching(used, pattern))
            patterns.append(next(narrow, glob.escape(name)))
    return patterns


def how_to_ignore(unused: Sequence[str], used: Collection[str], ignored: Sequence[str]) -> str:
    """Returns the setting that lets these tensors go unused, besides those that are `ignored` already."""
    return f"ignore_tensors = {json.dumps([*ignored, *_patterns_for(unused, used)], ensure_ascii=False)}"


def select(
    contents: Contents,
    slots: Sequence[Region],
    unreached: Sequence[str],
    ignored: Sequence[str],
    source: str,
    cure: str,
) -> dict[str, Tensor]:
    """Returns the tensor for each slot. Any other must be the module's though `unreached`, safe, or `ignored`."""
    _require_fit(contents.named, slots, source, cure)
    selected = {slot.name: contents.named[slot.name] for slot in slots}
    placed = {*selected, *unreached}
    others = [*(pair for pair in contents.named.items() if pair[0] not in placed), *contents.unnamed.items()]
    allowed = re.compile("|".join(map(fnmatch.translate, [*contents.safe_to_ignore, *ignored])))
    names = [(name, origin(tensor).name) for name, tensor in others]
    if unused := sorted({stored for name, stored in names if not any(map(allowed.match, (name, stored)))}):
        used = {origin(contents.named[name]).name for name in placed if name in contents.named}
        raise KilnError(
            f"{source} has {_first_of(unused)}, for which the model has no place, so the engine would compute "
            f"something else. {cure} To go without, set {how_to_ignore(unused, used, ignored)}."
        )
    return selected


class RequireFit(NamedTuple):
    """Refuses a recipe's tensors unless `select` finds that they fit a layout. It comes before LoRAs hide a misfit."""

    layout: Layout
    unreached: Sequence[str]
    ignored: Sequence[str]
    source: str
    cure: str
    has_exact_shapes: bool = True

    def apply(self, contents: Contents) -> Contents:
        if not self.has_exact_shapes:
            contents = contents.updated(_reshaped(contents.named, self.layout.module_regions))
        contents = contents.updated(_unpadded(contents.named, self.layout.module_regions))
        select(contents, self.layout.module_regions, self.unreached, self.ignored, self.source, self.cure)
        return contents


class DropUnread(NamedTuple):
    """Leaves of a recipe's tensors those that the graph reads."""

    layout: Layout

    def apply(self, contents: Contents) -> Contents:
        return Contents({region.name: contents.named[region.name] for region in self.layout.module_regions})

"""Picks the tensors that a graph needs from a checkpoint, and accounts for every other one."""

import fnmatch
import glob
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from modelkiln.checkpoints.parts import Contents
from modelkiln.checkpoints.tensors import Tensor, origin
from modelkiln.dtypes import FLOATS
from modelkiln.errors import KilnError
from modelkiln.store.layout import Slot


def _require_fit(tensors: Mapping[str, Tensor], slots: Sequence[Slot], source: str) -> None:
    cure = "Its config.json and its weights must come from one checkpoint."
    if absent := [slot.name for slot in slots if slot.name not in tensors]:
        more = f" and {len(absent) - 1} more tensors" if len(absent) > 1 else ""
        raise KilnError(f"{source} lacks {absent[0]}{more}. {cure}")
    for slot in slots:
        if (tensor := tensors[slot.name]).dtype not in FLOATS:
            raise KilnError(
                f"{slot.name} in {source} is stored as {tensor.dtype}. Quantized checkpoints cannot be built: "
                "use the fp16, bf16 or fp32 original."
            )
        if tensor.shape != slot.shape:
            raise KilnError(f"{slot.name} in {source} has shape {tensor.shape}, not {slot.shape}. {cure}")


def _candidates(name: str) -> Iterator[str]:
    """Yields the patterns that match a name, the widest first."""
    words = glob.escape(name).split(".")
    for count in range(1, len(words) + 1):
        pattern = ".".join(words[:count] + ["*"] * (count < len(words)))
        yield re.sub(r"(?<=\.)\d+(?=\.)", "*", pattern)
        yield pattern


def _patterns_for(unused: Sequence[str], used: Collection[str]) -> list[str]:
    """Returns a few patterns that match all the unused names, and none of the used ones."""
    patterns: list[str] = []
    for name in unused:
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            if len(patterns) == 12:
                return ["*"]
            narrow = (each for each in _candidates(name) if not fnmatch.filter(used, each))
            patterns.append(next(narrow, glob.escape(name)))
    return patterns


def select(
    contents: Contents, slots: Sequence[Slot], unreached: Sequence[str], ignored: Sequence[str], source: str
) -> dict[str, Tensor]:
    """Returns the tensor for each slot. Any other must be the module's though `unreached`, safe, or `ignored`."""
    _require_fit(contents.named, slots, source)
    selected = {slot.name: contents.named[slot.name] for slot in slots}
    placed = {*selected, *unreached}
    others = [*(pair for pair in contents.named.items() if pair[0] not in placed), *contents.unnamed.items()]
    allowed = re.compile("|".join(map(fnmatch.translate, [*contents.safe_to_ignore, *ignored])))
    stored_names = {name: origin(tensor).name for name, tensor in others}
    if unused := sorted({each for name, each in stored_names.items() if not any(map(allowed.match, (name, each)))}):
        used = {origin(contents.named[name]).name for name in placed if name in contents.named}
        more = f" and {len(unused) - 1} more tensors" if len(unused) > 1 else ""
        raise KilnError(
            f"{source} has {unused[0][:200]}{more}, for which its config has no place, so the engine would differ "
            "from the model. Use the config (or `base`, or `arguments`) that belongs to these weights. To go without, "
            f"set ignore_tensors = {json.dumps([*ignored, *_patterns_for(unused, used)], ensure_ascii=False)}."
        )
    return selected

"""Words the difference between two keys. The wording never decides whether anything is stale."""

import json
from collections.abc import Iterator
from typing import Any

from modelkiln.store.manifest import Inputs, is_digest
from modelkiln.util.wording import count, first_few

_ABSENT = object()
_MOST_CHANGES, _LONGEST_VALUE = 4, 40
EARLIER_RELEASE = "it was built by an earlier version of modelkiln"


def is_from_earlier_release(inputs: Inputs) -> bool:
    """Says whether a manifest is from before keys had versions. None of its inputs can be compared."""
    return "version" not in inputs


def _show(value: Any) -> str:
    if value is _ABSENT:
        return "default"
    return value if isinstance(value, str) else json.dumps(value)


def _count_tensors(old: str, new: str) -> str:
    before, after = (dict(pair.partition(":")[::2] for pair in text.split()) for text in (old, new))
    kept = before.keys() & after.keys()
    changed = sum(before[name] != after[name] for name in kept)
    found = [f"{changed} of {count(len(kept), 'tensor')} changed"] if changed else []
    for verb, names in (("added", after.keys() - kept), ("removed", before.keys() - kept)):
        if names:
            found.append(f"{count(len(names), 'tensor')} {verb}")
    return ", ".join(found) or "tensors changed"


def _changes(old: Inputs, new: Inputs, prefix: str = "") -> Iterator[str]:
    for name in dict.fromkeys([*new, *old]):
        before, after = old.get(name, _ABSENT), new.get(name, _ABSENT)
        if not prefix:
            # Outside a config, None is a setting that was left out.
            before, after = (_ABSENT if value is None else value for value in (before, after))
        if before == after and type(before) is type(after):
            continue
        are_tables = isinstance(before, dict) and isinstance(after, dict)
        if prefix + name == "tensors" and are_tables:
            yield _count_tensors(str(before.get("each")), str(after.get("each")))
        elif prefix + name == "config" and are_tables:
            yield from _changes(before, after, "config.")
        elif prefix + name == "version":
            yield "modelkiln's code for this stage changed"
        elif any(is_digest(value) or len(_show(value)) > _LONGEST_VALUE for value in (before, after)):
            yield f"{prefix}{name} changed"
        else:
            yield f"{prefix}{name} {_show(before)} → {_show(after)}"


def difference(old: Inputs, new: Inputs) -> str:
    """Says how two sets of inputs differ, given that they do."""
    return first_few(list(_changes(old, new)), _MOST_CHANGES) or "its key changed"

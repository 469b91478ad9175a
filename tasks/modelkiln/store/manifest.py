"""The record, beside each output, of exactly what it was made from."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from modelkiln.store import digests

FORMAT = 1
SUFFIX = ".manifest.json"
Inputs = dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    stage: str
    key: str
    inputs: Inputs
    outputs: dict[str, dict[str, Any]]
    """Each file's path from the manifest's folder → its size and digest."""
    stats: dict[str, Any]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n", encoding="utf-8")

    def damage(self, folder: Path, only: Sequence[str] | None = None) -> str | None:
        """What is wrong with the outputs, if anything is."""
        for name in self.outputs if only is None else only:
            try:
                path, recorded = folder / name, self.outputs[name]
                if path.stat().st_size != recorded["size"] or digests.of_file(path) != recorded["digest"]:
                    return f"{name} was changed after it was built"
            except (FileNotFoundError, IsADirectoryError):
                return f"{name} is missing"
        return None


def path_for(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/") and "\\" not in name and ":" not in name


def read(path: Path) -> Manifest | None:
    """None for a manifest that is absent, damaged or of an unknown format: its output is then built again."""
    try:
        document = json.loads(path.read_bytes())
        if document.pop("format") != FORMAT:
            return None
        manifest = Manifest(**document)
        well_formed = (
            isinstance(manifest.inputs, dict)
            and isinstance(manifest.stats, dict)
            and path.name.removesuffix(SUFFIX) in manifest.outputs
            and all(
                _stays_inside(name) and set(entry) == {"size", "digest"} for name, entry in manifest.outputs.items()
            )
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None
    return manifest if well_formed else None


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 32 and " " not in value


def _show(value: Any) -> str:
    return "default" if value is None else value if isinstance(value, str) else json.dumps(value)


def difference(old: Inputs, new: Inputs) -> str | None:
    """Why outputs made from `old` will not do for `new`."""
    if old == new:
        return None
    changes = []
    for name in dict.fromkeys([*new, *old]):
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        if name == "tensors" and isinstance(before, dict) and isinstance(after, dict):
            changed = sum(before.get(tensor) != after.get(tensor) for tensor in {*before, *after})
            changes.append(f"{changed} of {len(after)} tensors changed")
        elif any(_is_digest(value) or len(_show(value)) > 40 for value in (before, after)):
            changes.append(f"{name} changed")
        else:
            changes.append(f"{name} {_show(before)} → {_show(after)}")
    more = f" and {len(changes) - 4} more" if len(changes) > 4 else ""
    return ", ".join(changes[:4]) + more if changes else None

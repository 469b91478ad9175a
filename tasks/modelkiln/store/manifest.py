"""Records, beside each output, exactly what it was made from."""

import glob
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.store import digests
from modelkiln.store.files import is_plain_file, read_own_json

FORMAT = 1
SUFFIX = ".manifest.json"
_DIGEST = re.compile(r"[0-9a-f]{32}")
Inputs = dict[str, Any]


class Manifest(NamedTuple):
    stage: str
    key: str
    inputs: Inputs
    outputs: dict[str, dict[str, Any]]
    """This gives each file's size and digest, by its path from the manifest's folder."""
    stats: dict[str, Any]

    def document(self) -> dict[str, Any]:
        return {"format": FORMAT, **self._asdict()}

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self.document(), indent=1) + "\n", encoding="utf-8", newline="\n")

    @property
    def size(self) -> int:
        return sum(int(entry["size"]) for entry in self.outputs.values())

    @property
    def seconds(self) -> float | None:
        return seconds if isinstance(seconds := self.stats.get("seconds"), int | float) else None

    def own_files(self, path: Path) -> list[Path]:
        """Returns all that the step left, given where this manifest is."""
        return [*(path.parent / name for name in self.outputs), path, log_for(output_of(path))]

    def intact_files(self, path: Path) -> list[Path]:
        """Returns those of `own_files` that are still there as the step left them."""
        folder = path.parent
        changed = {folder / name for name in self.outputs if self.damage(folder, [name])}
        unchanged = [file for file in self.own_files(path) if file not in changed]
        return [file for file in unchanged if is_plain_file(folder, file.relative_to(folder))]

    def damage(self, folder: Path, only: Sequence[str] | None = None) -> str | None:
        """Says what is wrong with the outputs, if anything is."""
        for name in self.outputs if only is None else only:
            try:
                path, size = folder / name, self.outputs[name]["size"]
                if path.stat().st_size != size or digests.of_file(path, size) != self.outputs[name]["digest"]:
                    return f"{name} was changed after it was built"
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                return f"{name} is missing"
        return None


def path_for(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


def log_for(output: Path) -> Path:
    return output.with_name(output.name + ".log")


def findings_beside(engine: Path, stage: str) -> Path:
    """Returns the file in which `verify` or `bench` writes about an engine."""
    return engine.with_name(f"{engine.name}.{stage}.json")


def output_of(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(SUFFIX))


def stays_inside(name: str) -> bool:
    """Says whether a name is that of a file inside a folder, on any system."""
    return {"", ".", ".."}.isdisjoint(name.split("/")) and {"\\", ":", "\0"}.isdisjoint(name)


def _describes_a_file(entry: Any) -> bool:
    has_a_size = type(entry["size"]) is int and entry["size"] >= 0
    return has_a_size and is_digest(entry["digest"]) and len(entry) == 2


def parse(document: Any) -> Manifest | None:
    try:
        if document.pop("format") != FORMAT:
            return None
        manifest = Manifest(**document)
        well_formed = (
            isinstance(manifest.inputs, dict)
            and isinstance(manifest.stats, dict)
            and all(stays_inside(name) and _describes_a_file(entry) for name, entry in manifest.outputs.items())
        )
    except (TypeError, KeyError, AttributeError):
        return None
    return manifest if well_formed else None


def read(path: Path) -> Manifest | None:
    """Returns None for a manifest that is absent, damaged or of an unknown format: its output is then built again."""
    manifest = parse(read_own_json(path))
    return manifest if manifest and path.name.removesuffix(SUFFIX) in manifest.outputs else None


def find(
    folder: Path, stage: str, depths: Sequence[str] = ("*", "*/*"), besides: Collection[Path] = ()
) -> list[tuple[Path, Manifest]]:
    """Returns the manifests of one stage in an artifact's folder, without those of a build that is under way."""
    # Unlike pathlib's, this glob leaves out hidden folders.
    paths = sorted(folder / name for depth in depths for name in glob.glob(depth + SUFFIX, root_dir=folder))  # noqa: PTH207
    wanted = (path for path in paths if output_of(path) not in besides)
    return [(path, found) for path in wanted if (found := read(path)) and found.stage == stage]


def is_digest(value: Any) -> bool:
    return isinstance(value, str) and _DIGEST.fullmatch(value) is not None

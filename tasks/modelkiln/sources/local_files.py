"""Lists the files on this machine that a model's builds may read."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

from modelkiln.config.prompts import read_prompts
from modelkiln.config.settings import ModelSettings, Source
from modelkiln.config.table import expand
from modelkiln.errors import KilnError
from modelkiln.models.files import TOKENIZER_FILES
from modelkiln.models.spec import SampleSettings
from modelkiln.sources.folder import WEIGHT_SUFFIXES
from modelkiln.sources.hub.tree import INDEX_FILES
from modelkiln.sources.locate import split_pattern
from modelkiln.sources.own_code import code_of, other_reads, reads_key
from modelkiln.sources.training import runs
from modelkiln.sources.training.newest import newest
from modelkiln.sources.trees import Location, Tree
from modelkiln.store.layout import CALIBRATION, SCHEDULER_CONFIG

# A trainer's logs lie in the same folders, and never come to rest.
_NAMES = (*(f"*{suffix}" for suffix in WEIGHT_SUFFIXES), *INDEX_FILES, *TOKENIZER_FILES, *runs.WRITTEN_LAST)


def _is_checkpoint(name: str) -> bool:
    """Says whether a folder is a numbered checkpoint, which no build of the folder around it reads."""
    return name.startswith("checkpoint-") and name.removeprefix("checkpoint-").isdigit()


def _entries(folder: Path, depth: int) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if any(fnmatch.fnmatch(entry.name, name) for name in _NAMES):
                yield entry
            elif depth and entry.name[:1] != "." and not _is_checkpoint(entry.name) and entry.is_dir():
                yield from _entries(entry, depth - 1)


def _paths(source: Source, only_newest: bool) -> list[Path]:
    """Returns a source's path, or the checkpoints that its pattern may come to mean."""
    path = expand(source.text, source.base) / (source.subfolder or "")
    start, pattern = split_pattern(os.path.join(source.text, source.subfolder or ""))  # noqa: PTH118
    if not pattern or path.exists():
        return [path]
    run = Location(Tree(expand(start, source.base)))
    first, _, below = pattern.partition("/")
    found = None
    with contextlib.suppress(KilnError):
        found = newest(run, first).deciding if only_newest else None
    found = found or [run.path / name for name in runs.numbered(run.names(), first)]
    if not below:
        return found
    return [*found, *(inner for folder in found for inner in _paths(Source(below, folder), only_newest))]


def files_of(model: ModelSettings, only_newest: bool = False) -> Iterator[Path]:
    """Yields the files on this machine that a build may read, and those that are named and not there yet.

    With `only_newest`, it leaves out the checkpoints that are older than the one that a pattern stands for now.
    """
    for path in (path for source in model.sources for path in _paths(source, only_newest)):
        yield from _entries(path, 1) if path.is_dir() else [path]
        if path.suffix == ".onnx":
            yield from (file for name in (f"{path.name}*", "*.pb") for file in path.parent.glob(name))
        elif path.is_dir():
            yield path.parent / "scheduler" / SCHEDULER_CONFIG  # The scheduler says what a part of a pipeline predicts.
        else:
            yield from (path.with_name(name) for name in ("config.json", "adapter_config.json"))
            yield from (path.with_suffix(suffix) for suffix in (".yaml", ".yml"))
    for module in model.modules.values():
        if not isinstance(file := module.module.origin, Path):
            continue
        yield file
        with contextlib.suppress(KilnError, OSError):
            others = other_reads(file, reads_key(file, module.module.class_name, module.arguments))
            yield from (read.path for found in (code_of(file), others) if found for read in found.files.values())
    yield from map(Path, model.sample.pictures)
    for component, build in model.builds.items():
        if given := build.calibration:
            yield from (given, given / CALIBRATION, given / component / CALIBRATION)
    for file in filter(None, {build.calibration_prompts for build in model.builds.values()}):
        yield file
        with contextlib.suppress(KilnError):
            yield from (Path(path) for row in read_prompts(file) for path in SampleSettings(**row.sample).pictures)

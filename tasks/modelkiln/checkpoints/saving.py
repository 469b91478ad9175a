"""Tells when a training run has saved a checkpoint, and whether it has finished."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from modelkiln.checkpoints import runs
from modelkiln.checkpoints.code import code_of, other_reads, reads_key
from modelkiln.checkpoints.folder import WEIGHT_SUFFIXES, is_weights
from modelkiln.checkpoints.hub import INDEX_FILES, hub_cache
from modelkiln.checkpoints.index import header_of
from modelkiln.checkpoints.locate import split_pattern
from modelkiln.checkpoints.trees import Location, Tree
from modelkiln.config.prompts import read_prompts
from modelkiln.config.settings import ModelSettings, Source
from modelkiln.config.table import expand
from modelkiln.errors import KilnError
from modelkiln.models.files import TOKENIZER_FILES
from modelkiln.models.spec import SampleSettings
from modelkiln.store import memo
from modelkiln.store.cache import cache_root
from modelkiln.store.layout import CALIBRATION

# A trainer's logs lie in the same folders, and never come to rest.
_NAMES = (*(f"*{suffix}" for suffix in WEIGHT_SUFFIXES), *INDEX_FILES, *TOKENIZER_FILES, *runs.WRITTEN_LAST)


def _entries(folder: Path, depth: int) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if any(fnmatch.fnmatch(entry.name, name) for name in _NAMES):
                yield entry
            elif depth and entry.name[:1] != "." and entry.is_dir():
                yield from _entries(entry, depth - 1)


def _paths(source: Source) -> list[Path]:
    """Returns a source's path, or for a pattern every checkpoint that it may come to mean."""
    path = expand(source.text, source.base) / (source.subfolder or "")
    start, pattern = split_pattern(os.path.join(source.text, source.subfolder or ""))  # noqa: PTH118
    if not pattern or path.exists():
        return [path]
    run = Location(Tree(expand(start, source.base)))
    return [run.path / name for name in runs.numbered(run.names(), pattern.partition("/")[0])]


def files_of(model: ModelSettings) -> Iterator[Path]:
    """Yields the files on this machine that a build may read, and those that are named and not there yet."""
    for path in (path for source in model.sources for path in _paths(source)):
        yield from _entries(path, 1) if path.is_dir() else [path]
        if path.suffix == ".onnx":
            yield from (file for name in (f"{path.name}*", "*.pb") for file in path.parent.glob(name))
        elif not path.is_dir():
            yield from (path.with_name(name) for name in ("config.json", "adapter_config.json"))
            yield from (path.with_suffix(suffix) for suffix in (".yaml", ".yml"))
    for module in model.modules.values():
        if not isinstance(file := module.module.origin, Path):
            continue
        yield file
        with contextlib.suppress(KilnError, OSError):
            others = other_reads(file, reads_key(file, module.module.class_name, module.arguments))
            yield from (each.path for found in (code_of(file), others) if found for each in found.files.values())
    yield from map(Path, model.sample.pictures)
    for component, build in model.builds.items():
        if given := build.calibration:
            yield from (given, given / CALIBRATION, given / component / CALIBRATION)
    for file in filter(None, {build.calibration_prompts for build in model.builds.values()}):
        yield file
        with contextlib.suppress(KilnError):
            yield from (Path(path) for each in read_prompts(file) for path in SampleSettings(**each.sample).pictures)


def stamps(files: Iterable[Path]) -> dict[Path, object]:
    found: dict[Path, object] = {}
    for file in files:
        with contextlib.suppress(OSError):
            found[file] = memo.stamp(file)
    return found


def require_whole(files: Iterable[Path]) -> None:
    """Refuses a weights file that is absent or shorter than its header says, unless it is the build's to fetch."""
    for file in files:
        is_fetched = file.is_relative_to(hub_cache()) or file.is_relative_to(cache_root())
        if file.name.endswith(WEIGHT_SUFFIXES) and file.suffix != ".onnx" and not is_fetched:
            header_of(file)


def half_saved(before: Mapping[Path, object], now: Mapping[Path, object]) -> str | None:
    """Names weights that are still an earlier save's, where a later one has begun to overwrite their fellows."""
    weights = [file for file in now if is_weights(file.name)]
    groups: dict[Path, list[Path]] = {}
    for file in weights:
        if (stem := re.sub(r"-\d+(-of-\d+\.)", r"\1", file.name)) != file.name:
            groups.setdefault(file.with_name(stem), []).append(file)
    for last in now:
        if now[last] == before.get(last) and any(fnmatch.fnmatch(last.name, each) for each in runs.WRITTEN_LAST):
            groups[last] = [file for file in weights if file.is_relative_to(last.parent)]
    for files in groups.values():
        old = [file for file in files if now[file] == before.get(file)]
        if new := next((file for file in files if file in before and file not in old), None) if old else None:
            return f"{new} has been saved again, and {old[0]} not yet"
    return None


def writer_of(files: Sequence[Path]) -> str | None:
    """Names a process of this machine that is writing one of the files, which may have its full length already."""
    import psutil

    wanted = {os.path.realpath(file) for file in files}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            for file in process.open_files():
                if file.path in wanted and getattr(file, "mode", "r") != "r":
                    return f"{process.name()} (pid {process.pid}) is still writing {file.path}"
    return None

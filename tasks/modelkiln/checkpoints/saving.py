"""Tells when a training run has saved a checkpoint, and whether it has finished."""

import contextlib
import fnmatch
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from modelkiln.checkpoints.code import code_of, other_reads, reads_key
from modelkiln.checkpoints.folder import TOKENIZER_FILES
from modelkiln.checkpoints.hub import INDEX_FILES, hub_cache
from modelkiln.checkpoints.index import header_of
from modelkiln.checkpoints.locate import WEIGHT_SUFFIXES
from modelkiln.config.settings import ModelSettings
from modelkiln.config.table import expand
from modelkiln.errors import KilnError
from modelkiln.store import memo
from modelkiln.store.cache import cache_root

# A trainer's logs lie in the same folders, and never come to rest.
_NAMES = (*(f"*{suffix}" for suffix in WEIGHT_SUFFIXES), *INDEX_FILES, *TOKENIZER_FILES)


def _entries(folder: Path, depth: int) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if any(fnmatch.fnmatch(entry.name, name) for name in _NAMES):
                yield entry
            elif depth and entry.name[:1] != "." and entry.is_dir():
                yield from _entries(entry, depth - 1)


def files_of(model: ModelSettings) -> Iterator[Path]:
    """Yields the files on this machine that a build may read, and those that are named and not there yet."""
    for source in model.sources:
        path = expand(source.text, source.base) / (source.subfolder or "")
        yield from _entries(path, 1) if path.is_dir() else [path]
        if path.suffix == ".onnx":
            yield from (file for name in (f"{path.name}*", "*.pb") for file in path.parent.glob(name))
        elif not path.is_dir():
            yield from (path.with_name(name) for name in ("config.json", "adapter_config.json"))
    for module in model.modules.values():
        yield (file := module.module.file)
        with contextlib.suppress(KilnError, OSError):
            others = other_reads(file, reads_key(file, module.module.class_name, module.arguments))
            yield from (each.path for found in (code_of(file), others) if found for each in found.files.values())
    if model.sample.hint:
        yield Path(model.sample.hint)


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

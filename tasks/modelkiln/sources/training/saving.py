"""Tells when a training run has saved a checkpoint, and whether it has finished."""

import contextlib
import fnmatch
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from modelkiln.sources.folder import WEIGHT_SUFFIXES, is_weights
from modelkiln.sources.hub.repository import hub_cache
from modelkiln.sources.training import runs
from modelkiln.store import memo
from modelkiln.store.cache import cache_root
from modelkiln.weights.formats.index import header_of


def stamps(files: Iterable[Path]) -> dict[Path, memo.Stamp]:
    found: dict[Path, memo.Stamp] = {}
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


def half_saved(before: Mapping[Path, memo.Stamp], now: Mapping[Path, memo.Stamp]) -> str | None:
    """Names weights that are still an earlier save's, where a later save has begun to overwrite the others."""
    # A new hard link or a chmod changes a file's stamp too, and is no save.
    kept = {file for file in now if memo.differs_only_by_links(before.get(file), now[file])}
    with_old_states = {
        file.parent for file in kept if any(fnmatch.fnmatch(file.name, pattern) for pattern in runs.WRITTEN_LAST)
    }
    groups: dict[Path, list[Path]] = defaultdict(list)
    for file in (file for file in now if is_weights(file.name)):
        if (stem := re.sub(r"-\d+(-of-\d+\.)", r"\1", file.name)) != file.name:
            groups[file.with_name(stem)].append(file)
        for checkpoint in with_old_states.intersection(file.parents):
            groups[checkpoint].append(file)
    for files in groups.values():
        old = [file for file in files if file in kept]
        new = [file for file in files if file in before and file not in kept]
        if old and new:
            return f"{new[0]} has been saved again, and {old[0]} not yet"
    return None


def writer_of(files: Sequence[Path]) -> str | None:
    """Names a process of this machine that is writing one of the files, which may have its full length already."""
    if sys.platform == "win32":
        from modelkiln.util import windows

        # There, psutil cannot tell a writer from a reader.
        written = next(filter(windows.is_open_for_writing, files), None)
        return f"a program is still writing {written}" if written else None
    import psutil

    wanted = {os.path.realpath(file) for file in files}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            for file in process.open_files():
                if file.path in wanted and getattr(file, "mode", "r") != "r":
                    return f"{process.name()} (pid {process.pid}) is still writing {file.path}"
    return None

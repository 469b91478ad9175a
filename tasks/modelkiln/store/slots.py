"""Shares the machine's memory and GPUs among all the builds that one user runs on it."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from modelkiln.store import digests
from modelkiln.store.cache import cache_folder
from modelkiln.store.folders import is_locked, locked, locked_once
from modelkiln.util import progress
from modelkiln.util.wording import human_size

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_RESERVATION = re.compile(r"memory-([0-9]+)-[0-9a-f]{16}")


def _folder() -> Path:
    import socket

    # A home folder may be shared by many machines.
    folder = cache_folder("slots") / socket.gethostname()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def machine_memory() -> tuple[int, int]:
    """Returns the total and the free memory, in bytes."""
    import psutil

    memory = psutil.virtual_memory()
    total = memory.total
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text(encoding="utf-8")))
    return total, memory.available


def free_memory() -> int:
    """Returns the bytes that this process can still take, within its container's limit too."""
    import psutil

    total, free = machine_memory()
    return max(0, min(free, total - psutil.Process().memory_info().rss))


def _reserved(folder: Path) -> int:
    total = 0
    for reservation in folder.glob("memory-*"):
        if not (match := _RESERVATION.fullmatch(reservation.name)):
            continue
        if is_locked(reservation):
            total += int(match[1])
        else:
            reservation.unlink(missing_ok=True)
    return total


@contextlib.contextmanager
def memory(need: int, budget: int | None) -> Iterator[None]:
    """Waits until `need` bytes fit beside the steps that are running. A step that is alone always runs."""
    folder, waiting = _folder(), False
    with contextlib.ExitStack() as held:
        while True:
            with locked(folder / "gate"):
                total, free = machine_memory()
                reserved = _reserved(folder)
                if not reserved or (reserved + need <= (budget or total) and need <= free):
                    held.enter_context(locked(folder / f"memory-{need}-{os.urandom(8).hex()}"))
                    break
            if not waiting:
                progress.info(f"waiting for {human_size(need)} of memory; other steps hold {human_size(reserved)}")
                waiting = True
            time.sleep(0.2)
        yield


def gpu(identity: str | None) -> contextlib.AbstractContextManager[None]:
    """Holds a GPU for one step. Compilers choose kernels by timing them, so two at once would both choose badly."""
    if identity is None:
        return contextlib.nullcontext()
    return locked(_folder() / f"gpu-{identity}", lambda: progress.info("waiting for another compile to leave the GPU"))


def alone(work: Sequence[str], waiting: str) -> contextlib.AbstractContextManager[None]:
    """Keeps the builds that share this user cache, on any machine, from doing the same work at once."""
    return locked_once(cache_folder("slots") / f"only-{digests.of_json(work)}", lambda: progress.info(waiting))

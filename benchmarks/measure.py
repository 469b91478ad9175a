"""Measures a command's whole time, and the peak memory of its tree of processes."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from scale import IS_MINIATURE, sized


class Cost(NamedTuple):
    seconds: float
    memory: int

    def cell(self, decimals: int = 0) -> str:
        """Writes the cost for a table, with this many decimals of a second."""
        return f"{self.seconds:.{decimals}f} s, {self.memory / 1e6:,.0f} MB"


def _tree_memory(root: psutil.Process, counts_files: bool) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                total += memory.rss - (0 if counts_files else memory.shared)
    return total


def _sync() -> None:
    # It waits for every program's writes, which a miniature run among other tests has no use for.
    if not IS_MINIATURE:
        os.sync()


def settle() -> None:
    """A virtual machine gives idle memory back to its host, and whoever next touches it waits several seconds."""
    _sync()
    subprocess.run([sys.executable, "-c", f"b'x' * {sized(5 << 30, 1)}"], check=True)


def measure(command: Sequence[Any], cwd: Path, sync: bool = True, counts_files: bool = True) -> Cost:
    """The time includes getting what the command wrote onto the disk, for every contender alike.

    Without `counts_files`, the memory leaves out the pages of mapped files, which the system drops when it needs room.
    """
    if sync:
        settle()
    peak, done = 0, threading.Event()

    def watch(process: psutil.Process) -> None:
        nonlocal peak
        while not done.wait(0.05):
            peak = max(peak, _tree_memory(process, counts_files))

    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        child = subprocess.Popen([str(word) for word in command], cwd=cwd, stdout=output, stderr=subprocess.STDOUT)
        threading.Thread(target=watch, args=[psutil.Process(child.pid)], daemon=True).start()
        code = child.wait()
        done.set()
        if sync:
            _sync()
        seconds = time.perf_counter() - started
        if code:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read().decode(errors='replace')[-3000:]}")
    return Cost(seconds, peak)


def medians(rounds: int, *contenders: Callable[[], Cost]) -> list[Cost]:
    """Contenders take turns, so that a slow minute of the machine falls on all of them."""
    results: list[list[Cost]] = [[] for _ in contenders]
    for _ in range(sized(rounds, 1)):
        for contender, costs in zip(contenders, results, strict=True):
            costs.append(contender())
    return [
        Cost(statistics.median(cost.seconds for cost in costs), max(cost.memory for cost in costs)) for costs in results
    ]


def report(case: str, ours: Cost, *others: tuple[str, Cost]) -> None:
    ratios = [
        f"{ours.seconds / cost.seconds:.2f}× {name} ({cost.seconds:.2f} s, {cost.memory / 1e6:.0f} MB)"
        for name, cost in others
    ]
    print(f"| {case} | {ours.seconds:.2f} s | {ours.memory / 1e6:.0f} MB | {'; '.join(ratios)} |", flush=True)

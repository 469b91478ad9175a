"""Runs work in threads."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any


class Background(threading.Thread):
    """Starts a function at once, and keeps what it raises. Unlike a pool, it keeps no interrupted program waiting."""

    def __init__(self, function: Callable[[], object]) -> None:
        super().__init__(target=contextvars.copy_context().run, args=[function], daemon=True)
        self.failure: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            self.failure = error


def side_by_side(functions: Sequence[Callable[[], object]]) -> None:
    """Runs functions at once. A failure is raised only when the others have finished."""
    started = [Background(function) for function in functions]
    for thread in started:
        thread.join()
    for thread in started:
        if thread.failure:
            raise thread.failure


def in_threads(function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """Returns what `map` would yield. After a failure or a Ctrl-C, it starts no further call."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
    try:
        return list(pool.map(function, *arguments))
    finally:
        pool.shutdown(cancel_futures=True)

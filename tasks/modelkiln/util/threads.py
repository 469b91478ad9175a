"""Runs work in daemon threads, which unlike those of a pool keep no interrupted program waiting."""

import contextvars
import threading
from collections.abc import Callable, Sequence


class Background(threading.Thread):
    """Starts a function at once, and keeps what it raises."""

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

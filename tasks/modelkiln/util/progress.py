"""Carries messages and progress from the code that does long work to the code that shows it."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

_INTERVAL = 0.15


class Progress(NamedTuple):
    """Says how far a phase has come. Counts are in bytes, and `total` is 0 where it is not known."""

    phase: str
    done: int = 0
    total: int = 0
    rate: float = 0


class Message(NamedTuple):
    text: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"WARNING: {self.text}" if self.is_warning else self.text


Listener = Callable[[Progress | Message], None]


def _print_messages(event: Progress | Message) -> None:
    if isinstance(event, Message):
        print(event, file=sys.stderr)


_listener: ContextVar[Listener] = ContextVar("listener", default=_print_messages)


def listener() -> Listener:
    """Returns this thread's listener. A new thread does not inherit one."""
    return _listener.get()


@contextlib.contextmanager
def sent_to(receiver: Listener) -> Iterator[None]:
    token = _listener.set(receiver)
    try:
        yield
    finally:
        _listener.reset(token)


def phase(name: str) -> None:
    listener()(Progress(name))


def info(text: str) -> None:
    listener()(Message(text))


def warn(text: str) -> None:
    listener()(Message(text, is_warning=True))


@functools.cache
def warn_once(text: str) -> None:
    """Gives a warning from code that a command may run several times."""
    warn(text)


class Meter:
    """Counts bytes, from any thread. Work that ends within moments is never reported."""

    def __init__(self, name: str, total: int) -> None:
        self._name, self._total, self._done = name, total, 0
        self._listener, self._lock = listener(), threading.Lock()
        self._started = self._reported = time.monotonic()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if (now := time.monotonic()) - self._reported >= _INTERVAL:
                self._reported = now
                self._listener(Progress(self._name, self._done, self._total, self._done / (now - self._started)))

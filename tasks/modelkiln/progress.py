"""What long work has to say, and how far it has come. Whoever does the work reports; whoever shows it listens."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

_INTERVAL = 0.15


class Update(NamedTuple):
    phase: str
    done: int = 0
    total: int = 0
    """In bytes; 0 where it is not known."""
    rate: float = 0
    """In bytes a second."""


class Caution(str):
    """Something said that is a warning."""


Say = Callable[[str], None]
Listener = Callable[[Update], None]
_listener: ContextVar[Listener] = ContextVar("listener", default=lambda update: None)


def listener() -> Listener:
    """This thread's. A thread that it starts has none, so pass this on."""
    return _listener.get()


@contextlib.contextmanager
def sent_to(receiver: Listener) -> Iterator[None]:
    token = _listener.set(receiver)
    try:
        yield
    finally:
        _listener.reset(token)


def phase(name: str) -> None:
    listener()(Update(name))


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
                self._listener(Update(self._name, self._done, self._total, self._done / (now - self._started)))

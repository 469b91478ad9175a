"""Shows the user the waits of huggingface_hub, which reports them only to its logger."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Iterator

from huggingface_hub import utils

from modelkiln.util import progress

_STATUS = re.compile(r"HTTP Error (\d+) thrown")
_WAIT = re.compile(r"(?:Rate limited\. Waiting|Retrying in) ([\d.]+)s")
_RESUMING = "Trying to resume download"


class Waits(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        # The threads that download have no listener of their own.
        self._listener = progress.listener()
        self._lock = threading.Lock()
        self._statuses: dict[int | None, str] = {}
        self._announced_until = 0.0

    def announce(self, what_the_hub_did: str, seconds: float) -> None:
        """Shows a wait, unless another thread's wait that ends at about the same time has been shown."""
        with self._lock:
            if (end := time.monotonic() + seconds) > self._announced_until + 0.5:
                self._announced_until = end
                self._listener(progress.Message(f"the hub {what_the_hub_did}; trying again in {seconds:.0f} s"))

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if status := _STATUS.match(text):
            self._statuses[record.thread] = f"answered HTTP {status[1]}"
        elif wait := _WAIT.match(text):
            self.announce(self._statuses.pop(record.thread, "did not answer"), float(wait[1]))
        elif _RESUMING in text:
            self.announce("broke off a download", 1)

    @contextlib.contextmanager
    def shown(self) -> Iterator["Waits"]:
        """Replaces the library's own handler, which would write signed URLs to the log."""
        logger = utils.logging.get_logger()
        handlers, level = logger.handlers, logger.level
        logger.handlers = [self]
        logger.setLevel(logging.WARNING)
        try:
            yield self
        finally:
            logger.handlers = handlers
            logger.setLevel(level)

"""Serves the calls from Python: it loads engines and pipelines, and changes the runtime weights of those."""

import contextlib
import logging
from collections.abc import Iterator

from modelkiln.errors import Pending, explain
from modelkiln.util import progress


def _to_log(event: progress.Progress | progress.Message) -> None:
    if isinstance(event, progress.Message):
        logging.getLogger("modelkiln").log(logging.WARNING if event.is_warning else logging.INFO, event.text)


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Sends the block's messages to the log, and turns its failures into KilnErrors."""
    try:
        with progress.sent_to(_to_log):
            yield
    except (OSError, Pending) as error:
        raise explain(error) from error

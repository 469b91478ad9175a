"""make for diffusion inference engines."""

from collections.abc import Collection, Iterator
from typing import Any

from modelkiln.errors import KilnError

__all__ = ["KilnError", "doit_config", "tasks"]


# These import late, so that a worker process does not load the command line.
def tasks(ignore: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """modelkiln's tasks, for a dodo.py. `ignore` names the `key=value` words that are that file's own."""
    from modelkiln.cli import tasks

    yield from tasks.tasks(ignore)


def doit_config() -> dict[str, Any]:
    """The DOIT_CONFIG that goes with `tasks`."""
    from modelkiln.cli import tasks

    return tasks.doit_config()

"""Implements `verify bundle=PATH`, which needs no project."""

import sys
from collections.abc import Collection, Sequence

from modelkiln.cli.display import Display
from modelkiln.cli.failures import TASK_FAILED, complain
from modelkiln.cli.words import overrides, typed_in
from modelkiln.config.table import expand
from modelkiln.errors import KilnError
from modelkiln.util.wording import count

_IMPLIED = ("always", "continue", "num_process")
"""It always runs, goes on after a failure, and keeps within any number of processes."""


def is_asked(words: Sequence[str]) -> bool:
    return "bundle" in overrides() and any(word.partition(":")[0] == "verify" for word in words)


def verify(words: Sequence[str], options: Collection[str]) -> int:
    """Runs the command, given the names of the options of doit's that were typed."""
    from modelkiln import api
    from modelkiln.live.verifying import require_passed

    settings = overrides()
    if len(words) > 1:
        raise KilnError(
            "With bundle=, `verify` builds nothing and takes one name, as in verify:anime. Run each by itself."
        )
    if idle := [name for name in options if name not in _IMPLIED]:
        raise KilnError(f"With bundle=, `verify` runs no task, so doit's option {idle[0]} cannot apply. Leave it out.")
    if not (folder := settings.pop("bundle")):
        raise KilnError("bundle= names no folder. Give the one that `modelkiln bundle` wrote.")
    with Display(sys.stderr).line("verify"):
        checks = api.checks(words[0].partition(":")[2] or None, expand(folder, typed_in()), settings)
    print(*checks, sep="\n")
    try:
        require_passed(checks)
    except KilnError as error:
        return complain(error, TASK_FAILED)
    print(f"\n{count(len(checks), 'check')} passed")
    return 0

"""Implements `verify bundle=PATH`, which needs no project."""

import sys
from collections.abc import Sequence

from modelkiln.cli.display import Display
from modelkiln.cli.failures import TASK_FAILED, complain
from modelkiln.cli.words import overrides, typed_in
from modelkiln.config.table import expand
from modelkiln.errors import KilnError
from modelkiln.util.wording import count


def is_asked(words: Sequence[str]) -> bool:
    return "bundle" in overrides() and any(word.partition(":")[0] == "verify" for word in words)


def verify(words: Sequence[str]) -> int:
    from modelkiln import api
    from modelkiln.live.verifying import require_passed

    settings = overrides()
    if len(words) > 1:
        raise KilnError(
            "With bundle=, `verify` builds nothing and takes one name, as in verify:anime. Run each by itself."
        )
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

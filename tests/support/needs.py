"""Leaves out the tests that need something which is no part of a clone, and is neither hardware nor a server.

The run's report says how many were left out, and why. If `-m` names their marker, they are skipped instead.
"""

import functools
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import pytest

from modelkiln import installed
from support import miniatures, volumes


class Need(NamedTuple):
    is_met: Callable[[], object]
    reason: str
    is_met_in_ci: bool = False


NEEDS = {
    "published": Need(
        lambda: miniatures.PUBLISHED.is_dir(),
        f"the models' published configs are not in {miniatures.PUBLISHED}",
        is_met_in_ci=True,
    ),
    "comfy": Need(lambda: installed.version("comfy-kitchen"), "comfy-kitchen is not installed", is_met_in_ci=True),
    "windows": Need(lambda: sys.platform == "win32", "this is not Windows (.ci/windows runs them under Wine)"),
    "graphviz": Need(lambda: shutil.which("dot"), "Graphviz is not installed", is_met_in_ci=True),
    "valgrind": Need(lambda: shutil.which("valgrind"), "valgrind is not installed"),
    "mounts": Need(functools.cache(volumes.can_mount), "this user cannot mount a volume"),
}


def is_ci():
    """Says whether this is CI, which installs what the tests need, so that there a missing thing is a fault."""
    return bool(os.environ.get("MODELKILN_TEST_ALL_BACKENDS"))


def _unmet(item):
    return [marker for marker, need in NEEDS.items() if item.get_closest_marker(marker) and not need.is_met()]


def _is_a_fault(marker):
    return NEEDS[marker].is_met_in_ci and is_ci()


class LeftOut:
    """The pytest plugin that leaves those tests out, and counts them."""

    def __init__(self):
        self.counts = Counter()

    # It goes last, so that it counts only the tests that -m and -k have chosen.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        named = re.findall(r"\w+", config.option.markexpr)
        kept, left_out = [], []
        for item in items:
            markers = [marker for marker in _unmet(item) if marker not in named and not _is_a_fault(marker)]
            if markers:
                self.counts[markers[0]] += 1
                left_out.append(item)
            else:
                kept.append(item)
        items[:] = kept
        config.hook.pytest_deselected(items=left_out)
        # Under xdist, each worker collects all the tests, and the process that reports collects none.
        if hasattr(config, "workeroutput"):
            config.workeroutput["left_out"] = dict(self.counts)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.counts |= Counter(getattr(node, "workeroutput", {}).get("left_out", {}))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        for marker in _unmet(item):
            if _is_a_fault(marker):
                pytest.fail(NEEDS[marker].reason)
            pytest.skip(NEEDS[marker].reason)

    def pytest_terminal_summary(self, terminalreporter):
        for marker, count in self.counts.items():
            tests = "1 test" if count == 1 else f"{count} tests"
            terminalreporter.write_line(f"Left out {tests} marked `{marker}`, as {NEEDS[marker].reason}.")

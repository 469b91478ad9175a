"""Runs `doctor --self-test`: each backend's checks go in a child process, so that a crash fails only one of them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from modelkiln.backends import all_backends
from modelkiln.backends.placement import Placement, attempt
from modelkiln.config.settings import build_settings
from modelkiln.config.table import Table
from modelkiln.errors import KilnError
from modelkiln.launch import describe_exit
from modelkiln.util.wording import count


class Finding(NamedTuple):
    """Holds one line of `doctor`'s report."""

    name: str
    text: str
    is_fault: bool = False


def _placement(name: str, target: str) -> Placement:
    """Finds where a backend can both build and run. The placement's refusal says why it cannot."""
    backend = all_backends()[name]
    found = attempt(backend, target)
    if found.refusal and backend.cpu_target and target == "auto":
        found = attempt(backend, backend.cpu_target)
    if not found.refusal and (reason := backend.why_not_runnable(found.toolchain())):
        return found._replace(refusal=KilnError(f"An engine of {name} cannot run here: {reason}."))
    return found


class SelfTest:
    """Owns a scratch folder, which stays if a check fails."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if other := next((name for name in settings if name not in ("backend", "target")), None):
            cure = "Give only backend and target."
            raise KilnError(f"The self-test builds its own models, so {other} cannot apply. {cure}")
        given = Table(settings, "the command line", Path()).settings(build_settings())
        names = list(all_backends()) if given.get("backend", "auto") == "auto" else [given["backend"]]
        self._placements = [_placement(name, target) for target in given.get("target", ["auto"]) for name in names]
        if all(placement.refusal for placement in self._placements):
            raise KilnError(f"There is nothing to test. {self._placements[0].refusal}")
        self._checks = self._failures = 0

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="modelkiln-self-test-"))
        return self

    def __exit__(self, *_: object) -> None:
        if not self._failures:
            shutil.rmtree(self._folder, ignore_errors=True)

    def sections(self) -> Iterator[tuple[str, Iterator[Finding]]]:
        for placement in self._placements:
            title = f"Self-test of {placement.backend.name}"
            if placement.refusal:
                yield title, iter([Finding("not run", str(placement.refusal))])
            else:
                yield f"{title} on {placement.target.name}", map(self._noted, self._run(placement))

    def _noted(self, finding: Finding) -> Finding:
        self._checks += 1
        self._failures += finding.is_fault
        return finding._replace(text=finding.text.replace(f"{self._folder}{os.sep}", ""))

    def _run(self, placement: Placement) -> Iterator[Finding]:
        """Runs one backend's checks in a child process, and after a crash goes on with the next in a new one.

        The child writes each check's name before it starts, and then its finding.
        """
        name, done = placement.backend.name, 0
        environment = {**os.environ, "MODELKILN_CACHE_DIR": str(self._folder / "cache")}
        while True:
            command = [sys.executable, "-P", "-m", f"{__name__}.checks", name, placement.target.name, str(done)]
            with (self._folder / f"{name}.log").open("ab") as log:
                child = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=subprocess.PIPE, stderr=log)
            with child:
                current = None
                for message in map(json.loads, child.stdout or ()):
                    current = message if isinstance(message, str) else None
                    if not current:
                        done += 1
                        yield Finding(*message)
            if child.returncode:
                yield Finding(current or "process", f"it {describe_exit(child.returncode)}. Log: {name}.log", True)
            if not current:
                return
            done += 1

    def summary(self) -> str:
        checks = count(self._checks, "check")
        if not self._failures:
            return f"All {checks} passed."
        return f"{self._failures} of {checks} failed. Please report this, with the logs in {self._folder}"

"""Decides which steps are stale, and why. It changes nothing."""

from pathlib import Path
from typing import Literal, NamedTuple

from modelkiln.builder import reasons
from modelkiln.builder.step import Action, Step
from modelkiln.errors import KilnError, Pending, explain
from modelkiln.store import answers, bundle_folders, digests, manifest
from modelkiln.store.keys import File
from modelkiln.store.manifest import Manifest

State = Literal["fresh", "stale", "missing"]


class Status(NamedTuple):
    state: State
    reason: str


FRESH = Status("fresh", "up to date")


class Scan:
    """Looks at the disk once: it remembers what it has seen, so make a new one when anything may have changed."""

    def __init__(self) -> None:
        # By the identity of each step, which its plan keeps alive.
        self._actions: dict[int, Action] = {}
        self._records: dict[int, Manifest | None] = {}
        self._statuses: dict[int, Status] = {}

    def action(self, step: Step) -> Action:
        if id(step) not in self._actions:
            self._actions[id(step)] = step.action(self)
        return self._actions[id(step)]

    def record(self, step: Step) -> Manifest | None:
        if id(step) not in self._records:
            self._records[id(step)] = manifest.read(step.manifest_path)
        return self._records[id(step)]

    def change(self, step: Step) -> str | None:
        """Says how a step's inputs differ from those in its manifest, if it has one and they do."""
        if (record := self.record(step)) is None:
            return None
        if reasons.is_from_earlier_release(record.inputs):
            return reasons.EARLIER_RELEASE
        action = self.action(step)
        # The inputs are compared too, since the runtime reads them.
        is_same = record.key == action.key and record.inputs == action.inputs
        return None if is_same else reasons.difference(record.inputs, action.inputs)

    def output(self, step: Step, name: str | None = None) -> File:
        """Returns what a step's output is once the step is up to date. By default that is its first."""
        path = step.outputs[0] if name is None else step.outputs[0].with_name(name)
        if (record := self.record(step)) is None or path.name not in record.outputs:
            raise Pending(f"{step.stage} must run first")
        if change := self.change(step):
            raise Pending(f"{step.stage} must run first: {change}")
        return File(path, record.outputs[path.name]["digest"])

    def content(self, step: Step, name: str | None = None) -> bytes:
        """Reads a small output, which a later step needs in order to know its own inputs."""
        path, digest = self.output(step, name)
        data = path.read_bytes() if path.is_file() else b""
        if digests.of_bytes(data) != digest:
            raise Pending(f"{step.stage} must run first: {path.name} is missing or was changed")
        return data

    def last_record(self, step: Step) -> Manifest | None:
        """Returns a step's own manifest, or else that of its latest variant, in its own folder if there is one."""
        if (own := self.record(step)) or not step.variant:
            return own

        def likeness(path: Path) -> tuple[bool, float]:
            return path.parent == step.outputs[0].parent, path.stat().st_mtime

        found = manifest.find(step.folder, step.stage, ["*/*"])
        return max(found, key=lambda pair: likeness(pair[0]))[1] if found else None

    def _why_unbuilt(self, step: Step) -> str:
        last = self.last_record(step)
        for asked in step.variant:
            if last and (built := {name: last.inputs.get(name) for name in asked}) != asked:
                return reasons.difference(built, asked)
        return "not built yet"

    def _why_unchecked(self, step: Step, record: Manifest) -> str | None:
        if step.check and step.checked_for and step.checked_for != record.stats.get("checked_for"):
            return None if answers.recall(step.check(self).key) else f"not yet checked for {step.checked_for}"
        return None

    def _find_status(self, step: Step) -> Status:
        record, first = self.record(step), step.outputs[0]
        try:
            if step.refusal:
                raise step.refusal
            if step.is_bundle and bundle_folders.has_leftovers(step.folder):
                return Status("stale", "the last build of it was interrupted")
            if record is None:
                if first.exists():
                    return Status("stale", "its manifest is missing or damaged")
                return Status("missing", self._why_unbuilt(step))
            reason = self.change(step) or record.damage(first.parent) or record.stats.get("failure")
            if not (reason := reason or self._why_unchecked(step, record)):
                return FRESH
            return Status("stale", reason) if first.exists() else Status("missing", f"{first.name} is missing")
        except (Pending, KilnError, OSError) as error:
            return Status("stale" if record and first.exists() else "missing", str(explain(error)))

    def status(self, step: Step) -> Status:
        if id(step) not in self._statuses:
            self._statuses[id(step)] = self._find_status(step)
        return self._statuses[id(step)]

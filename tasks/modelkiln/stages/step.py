"""What all stages share: deciding whether outputs are fresh, and replacing them safely."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from modelkiln.errors import KilnError, explain
from modelkiln.launch import run_worker
from modelkiln.progress import Say
from modelkiln.stages.workshop import Workshop
from modelkiln.store import digests, folders, manifest, memo, slots
from modelkiln.store.manifest import Inputs

Producer = Callable[[Path, Inputs, Say], dict[str, Any] | None]
State = Literal["fresh", "stale", "missing"]


class Status(NamedTuple):
    state: State
    reason: str


FRESH = Status("fresh", "up to date")
NOT_BUILT = "not built yet"


class Pending(Exception):
    """An input cannot be known until an earlier step has run."""


class Step(ABC):
    stage: str
    workshop: Workshop
    """Set by the plan."""
    always_runs = False
    """True of a measurement, which nobody asks for in order to see the last one again."""

    def __init__(self, folder: Path, outputs: Sequence[Path], needs: Sequence["Step"] = ()) -> None:
        self.folder = folder
        """The artifact's folder, whose lock guards this step."""
        self.outputs = outputs
        self.needs = needs
        """The steps whose outputs this one reads."""

    @abstractmethod
    def inputs(self) -> Inputs:
        """All that the outputs depend on, as it is at this moment. Holds no path and no time."""

    @abstractmethod
    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        """Writes the outputs into `staging`, from exactly these inputs. Returns figures for the manifest,
        among which "digests" may give those of outputs that it has already read."""

    def check(self) -> None:  # noqa: B027
        """Refuses, before any work is done, what cannot succeed."""

    def fetch(self, say: Say) -> None:  # noqa: B027
        """Brings sources onto the disk."""

    def before_commit(self, staging: Path) -> None:  # noqa: B027
        pass

    def summary(self, stats: dict[str, Any]) -> list[str]:
        """What a user who asked for this step wants to read, given its manifest's figures."""
        return []

    def failure(self, stats: dict[str, Any]) -> str | None:
        """For a step whose output is worth keeping even when it brings bad news."""
        return None

    def why_unbuilt(self) -> str:
        return NOT_BUILT

    def disk_needed(self) -> int:
        """An estimate, in bytes, that leaves small files out."""
        return 0

    def last_record(self) -> manifest.Manifest | None:
        """Of the most recent build that was like this one."""
        return manifest.read(self.manifest_path)

    def sources(self) -> Sequence[Path]:
        """The files that it reads, for doit."""
        return [output for step in self.needs for output in step.outputs]

    @cached_property
    def manifest_path(self) -> Path:
        return manifest.path_for(self.outputs[0])

    @property
    def log(self) -> Path:
        return manifest.log_for(self.outputs[0])

    def own_files(self) -> list[Path]:
        return [*self.outputs, self.manifest_path, self.log]

    def status(self) -> Status:
        record = manifest.read(self.manifest_path)
        try:
            self.check()
            if not self.outputs[0].exists():
                return Status("missing", f"{self.outputs[0].name} is missing" if record else self.why_unbuilt())
            if record is None:
                return Status("stale", "its manifest is missing or damaged")
            reason = manifest.difference(record.inputs, self.inputs()) or record.damage(self.outputs[0].parent)
            reason = reason or self.failure(record.stats)
        except (Pending, KilnError, OSError) as error:
            why = str(explain(error) if isinstance(error, OSError) else error)
            return Status("stale" if record and self.outputs[0].exists() else "missing", why)
        return Status("stale", reason) if reason else FRESH

    def output_digest(self, name: str) -> str:
        """What this step's output is once the step is up to date."""
        record = manifest.read(self.manifest_path)
        if record is None or name not in record.outputs:
            raise Pending(f"{self.stage} must run first")
        if change := manifest.difference(record.inputs, self.inputs()):
            raise Pending(f"{self.stage} must run first: {change}")
        return str(record.outputs[name]["digest"])

    def sound_output(self, name: str) -> bytes:
        """The content of a small output, which a later step needs in order to know its own inputs."""
        digest, path = self.output_digest(name), self.folder / name
        data = path.read_bytes() if path.is_file() else b""
        if digests.of_bytes(data) != digest:
            raise Pending(f"{self.stage} must run first: {name} is missing or was changed")
        return data

    def run(self, say: Say, force: bool = False) -> None:
        self.check()
        self.workshop.occupy(self.folder.parent)
        self.fetch(say)
        if not self.renew(self.produce, say, force):
            say("another build has just done it")

    def renew(self, produce: Producer, say: Say, force: bool, reads_needs: bool = True) -> bool:
        """Replaces the outputs, unless they have become fresh or `produce` has nothing to give."""
        waiting = f"waiting for another build, which is working in {self.folder}"
        with self.workshop.turn_at(self.folder), folders.claimed(self.folder, lambda: say(waiting)) as staging:
            if not force and not self.always_runs and self.status() == FRESH:
                return False
            read, inputs = self.stamps_of_needs(), self.ready_inputs(reads_needs)
            started = time.monotonic()
            if (stats := produce(staging, inputs, say)) is None:
                return False
            self.require_unchanged(read)
            self.before_commit(staging)
            # What comes from a cache keeps the time that it took to build.
            stats["seconds"] = stats.get("seconds") or round(time.monotonic() - started, 3)
            folders.commit(staging, self.outputs, self.stage, inputs, stats, stats.pop("digests", {}))
            if failure := self.failure(stats):
                raise KilnError(failure)
            # The manifest names what was really read, so a change in the meantime has left this step stale.
            self._require_fresh([self])
        return True

    def ready_inputs(self, reads_needs: bool = True) -> Inputs:
        """Taken before and after the earlier steps are checked, so that they describe those steps' outputs."""
        try:
            inputs = self.inputs()
            self._require_fresh(self.needs if reads_needs else ())
            if self.inputs() != inputs:
                raise Pending("they are changing")
        except Pending as pending:
            raise KilnError(f"Its inputs are not ready ({pending}). Run again.") from None
        return inputs

    def stamps_of_needs(self) -> list[memo.Stamp | None]:
        return [memo.stamp(file) if file.exists() else None for step in self.needs for file in step.outputs]

    def require_unchanged(self, stamps: list[memo.Stamp | None]) -> None:
        if self.stamps_of_needs() != stamps:
            raise KilnError("A file that an earlier step wrote changed while it was being read. Run again.")

    @contextlib.contextmanager
    def reading(self, files: Sequence[Path], inputs: Inputs) -> Iterator[None]:
        """For a worker that cannot itself tell whether the user's files are those that `inputs` describes."""
        stamps = [memo.stamp(file) for file in files]
        yield
        changed = [file for file, before in zip(files, stamps, strict=True) if memo.stamp(file) != before]
        if changed or self.inputs() != inputs:
            raise memo.ChangedWhileRead((changed or files)[0])

    @staticmethod
    def _require_fresh(steps: Sequence["Step"]) -> None:
        for step in steps:
            if (status := step.status()) != FRESH:
                raise KilnError(
                    f"Something changed during the build, so {step.stage} is stale ({status.reason}). Run again."
                )

    def work(
        self, worker: str, request: dict[str, Any], staging: Path, memory: int, say: Say, env: Any = None
    ) -> dict[str, Any]:
        self.log.parent.mkdir(exist_ok=True)
        with slots.memory(memory, self.workshop.memory, say):
            result = run_worker(worker, request, staging, self.log, env)
        if not self.log.stat().st_size:
            self.log.unlink()
        return result

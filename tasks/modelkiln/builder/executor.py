"""Runs steps: it locks, stages, asks the caches, launches workers and commits, for doit and the Python API alike."""

import contextlib
import contextvars
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln import launch
from modelkiln.builder.caches import twin as twins
from modelkiln.builder.caches import user as graph_cache
from modelkiln.builder.scan import FRESH, Scan
from modelkiln.builder.step import Action, Stats, Step
from modelkiln.builder.task import Task, with_chains
from modelkiln.errors import KilnError, NotFetched, Pending
from modelkiln.store import answers, bundle_folders, folders, in_use, memo, open_files, slots
from modelkiln.store.cache import cache_root
from modelkiln.util import progress
from modelkiln.util.units import human_size

if TYPE_CHECKING:
    from modelkiln.builder.caches.shared import SharedCache
    from modelkiln.builder.cluster.client import Cluster

_DONE_BY_ANOTHER = "another build has just done it"
_MOST_ATTEMPTS = 4


class _Again(Exception):
    """Says that a worker has learnt of inputs that its key lacks."""


def _require_fresh(steps: Iterable[Step], scan: Scan) -> None:
    for step in steps:
        if (status := scan.status(step)) != FRESH:
            raise KilnError(
                f"Something changed during the build, so {step.stage} is stale ({status.reason}). Run again."
            )


def _fetch(step: Step) -> bool:
    """Brings a step's sources onto this machine, and says whether any were missing."""
    fetched: set[str] = set()
    while True:
        try:
            Scan().action(step)
        except Pending as missing:
            if isinstance(missing, NotFetched) and str(missing) not in fetched:
                fetched.add(str(missing))
                missing.fetch()
                continue
        return bool(fetched)


class _Attempt:
    """Holds a step's action as it is now, and can tell later whether the files that it names have changed."""

    def __init__(self, step: Step, reads_needs: bool = True) -> None:
        self.step, self.scan = step, Scan()
        self._built = {file: memo.stamp_if_present(file) for each in step.needs for file in each.outputs}
        try:
            self.action = self.scan.action(step)
        except Pending as pending:
            raise KilnError(f"An earlier step's output changed during the build ({pending}). Run again.") from None
        _require_fresh(step.needs if reads_needs else (), self.scan)
        self._others = {file: memo.stamp_if_present(file) for file in self.action.files if file not in self._built}

    def _has_changed(self, earlier: Step) -> bool:
        stamps = [(self._built[file], memo.stamp_if_present(file)) for file in earlier.outputs]
        if all(before == after for before, after in stamps):
            return False
        may_be_links = earlier.reuse == "link" and all(memo.differs_only_by_links(*pair) for pair in stamps)
        return not may_be_links or Scan().status(earlier) != FRESH

    def require_unchanged(self) -> None:
        if any(map(self._has_changed, self.step.needs)):
            raise KilnError("A file that an earlier step wrote changed while it was being read. Run again.")
        changed = [file for file, stamp in self._others.items() if memo.stamp_if_present(file) != stamp]
        # These were stamped only after they were digested.
        if changed or (self._others and Scan().action(self.step).key != self.action.key):
            raise memo.ChangedWhileRead(next(iter(changed or self._others)))


class Executor:
    def __init__(self, memory: int | None, cache: "SharedCache | None", cluster: "Cluster | None") -> None:
        self._memory, self._cache, self._cluster = memory, cache, cluster
        self.scan = Scan()
        """It is replaced whenever a step has run."""
        self._held, self._lock = contextlib.ExitStack(), threading.Lock()
        self._turns: dict[Path, threading.Lock] = {}
        self._occupied: set[Path] = set()
        weakref.finalize(self, self._held.close)

    def build(self, tasks: Sequence[Task]) -> dict[str, str]:
        """Brings tasks up to date as doit would, one at a time. Returns the reason for each one that ran."""
        ran: dict[str, str] = {}
        seen: set[Task] = set()
        warnings: dict[str, None] = {}

        def visit(task: Task) -> None:
            if task in seen:
                return
            seen.add(task)
            for earlier in task.prerequisites:
                visit(earlier)
            if task.lookup_after:
                for line in self.look_up(task):
                    progress.info(f"{task.name}: {line}")
                for earlier in task.after if task.why_due(self.scan) else ():
                    visit(earlier)
            if reason := task.why_due(self.scan):
                progress.info(f"{task.name}: {reason}")
                ran[task.name] = reason
                self.run(task)
            warnings.update(dict.fromkeys(task.warnings(self.scan)))

        for task in with_chains(tasks):
            task.check()
        try:
            for task in tasks:
                visit(task)
        finally:
            for warning in warnings:
                progress.warn(warning)
            with self._lock:
                self._held.close()
                self._occupied.clear()
        return ran

    def look_up(self, task: Task) -> list[str]:
        """Takes what the caches have for a task with `lookup_after`. Returns a line for each step supplied."""
        lines = []
        for step in task.due_steps(self.scan):
            # The chain meets any such fault again, and reports it under the right task.
            with contextlib.suppress(Pending, KilnError):
                if step.refusal or not all(self._restore(each) is not False for each in step.graphs()):
                    continue
                _fetch(step)
                if step.checked_for:
                    self._check(step)
                if line := self._reuse(step) or (self._restore(step) and f"{step.label} taken from the cache"):
                    lines.append(line)
                    self._discard_outdated(each for each in step.needs if not each.shared_as)
        return lines

    def run(self, task: Task, force: bool = False) -> None:
        """Runs a task's steps, given that the tasks before it have run."""
        task.check()
        due = task.steps if force else task.due_steps(self.scan)
        try:
            if len(due) > 1 and self._cluster and all(step.shared_as for step in due):
                _side_by_side(due, lambda step: self._run_step(step, force))
            else:
                for step in due:
                    self._run_step(step, force)
        finally:
            self.scan = Scan()
        _require_fresh(task.runtime_needs.values(), self.scan)

    def _run_step(self, step: Step, force: bool) -> None:
        self._occupy(step)
        has_prepared = _fetch(step) | self._check(step)
        # Tidying up after a killed build may be all that there is to do.
        has_prepared |= step.is_bundle and bundle_folders.has_leftovers(step.folder)
        if not step.reuse:
            return self._make(step, force, has_prepared)
        with twins.turn(step, _Attempt(step, reads_needs=False).action.key):
            if not force and (line := self._reuse(step)):
                progress.info(line)
                has_prepared = True
            self._make(step, force, has_prepared)

    def _reuse(self, step: Step) -> str | None:
        """Renews a step from another model's outputs. If it does, it returns a line that says so."""

        def take(twin: twins.Twin, attempt: _Attempt, staging: Path) -> Stats | None:
            return twin.copy_to(staging, step) if attempt.action.key == twin.record.key else None

        self._occupy(step)
        for twin in twins.find(step, _Attempt(step, reads_needs=False).action.key) if step.reuse else ():
            if self._renew(step, partial(take, twin), force=False, reads_needs=False):
                return f"{step.label} taken from model {twin.model!r}, which has the same"
        return None

    def _make(self, step: Step, force: bool, has_prepared: bool) -> None:
        cache = self._cache if step.shared_as else None
        remake = force and step.shared_as == "engine"
        restored = self._restore(step, force) if cache and not remake else False
        if restored:
            progress.info(f"{step.label} taken from the cache")
        elif restored is False and self._run_remotely(step, force):
            remake = False
        elif not self._produce_here(step, force) and not has_prepared:
            progress.info(_DONE_BY_ANOTHER)
        if cache:
            self._publish(step, cache, remake)

    def _check(self, step: Step) -> bool:
        """Runs a step's check unless it is known to pass, and says whether it ran."""
        if step.check is None or answers.recall((action := step.check(_Attempt(step, reads_needs=False).scan)).key):
            return False
        with folders.claimed(step.folder) as staging, memo.unchanged(action.files):
            _require_fresh(step.graphs(), Scan())
            self._launch(step, action, staging)
        if step.check(Scan()).key == action.key:
            answers.keep(action.key, True)
        return True

    def _produce_here(self, step: Step, force: bool) -> bool | None:
        for _ in range(_MOST_ATTEMPTS):
            with contextlib.suppress(_Again):
                return self._renew(step, partial(self._produce, force and step.shared_as == "engine"), force)
        raise KilnError(
            f"The module read new files in each of {_MOST_ATTEMPTS} traces, so its inputs cannot be known. Have it "
            f"read the same files every time, and check that the user cache, {cache_root()}, can be written."
        )

    def _occupy(self, step: Step) -> None:
        """Keeps `gc` out of the model's folder and of the user cache, between steps too."""
        with self._lock:
            homes = {each.folder.parent for each in (step.needs if step.is_bundle else [step])}
            for folder in {*homes, cache_root()} - self._occupied:
                self._held.enter_context(in_use.marked(folder))
                self._occupied.add(folder)

    def _renew(
        self, step: Step, produce: Callable[[_Attempt, Path], Stats | None], force: bool, reads_needs: bool = True
    ) -> bool | None:
        """Replaces a step's outputs. Returns None if they are fresh already, and False if `produce` gives nothing."""
        waiting = f"waiting for another build, which is working in {step.folder}"
        # Taken before the folder's own lock, so that this build's threads do not report each other as strangers.
        turn = self._turns.setdefault(step.folder, threading.Lock())
        claimed = bundle_folders.claimed if step.is_bundle else folders.claimed
        with turn, claimed(step.folder, lambda: progress.info(waiting)) as staging:
            self.scan = Scan()
            if not force and not step.always_runs and Scan().status(step) == FRESH:
                return None
            attempt = _Attempt(step, reads_needs)
            if not step.is_bundle:  # A bundle replaces only the files that differ.
                open_files.require_replaceable(step.outputs)
            if (stats := produce(attempt, staging)) is None:
                return False
            attempt.require_unchanged()
            inputs = attempt.action.inputs
            if step.is_bundle:
                bundle_folders.commit(step.folder, step.stage, inputs, stats)
            else:
                folders.displace(step.displaced(staging), step.folder)
                folders.commit(staging, step.outputs, step.stage, inputs, stats, stats.pop("digests", {}))
            self.scan = Scan()
            if failure := stats.get("failure"):
                raise KilnError(failure)
            # The manifest names what was really read, so a change in the meantime has left this step stale.
            _require_fresh([step], Scan())
        return True

    def _launch(self, step: Step, action: Action, folder: Path) -> Stats:
        assert isinstance(action.worker, str)
        step.log.parent.mkdir(exist_ok=True)
        # If the old log is a link, writing to it would change another file.
        open_files.remove(step.log)
        with slots.gpu(action.resources.gpu), slots.memory(action.resources.memory, self._memory):
            started = time.monotonic()
            stats = launch.run_worker(action.worker, action.request, folder, step.log, action.resources.environment)
        if not step.log.stat().st_size:
            open_files.remove(step.log)
        return {**stats, "seconds": round(time.monotonic() - started, 3)}

    def _work(self, attempt: _Attempt, folder: Path) -> Stats:
        step, action, started = attempt.step, attempt.action, time.monotonic()
        folders.require_space(folder, step.disk(attempt.scan), step.outputs[0].name)
        stats = action.worker(action.request, folder) if callable(action.worker) else self._launch(step, action, folder)
        if stats.get("again"):
            raise _Again
        stats |= {"checked_for": step.checked_for} if step.checked_for else {}
        return {"seconds": round(time.monotonic() - started, 3), **stats}

    def _produce(self, remake: bool, attempt: _Attempt, staging: Path) -> Stats:
        if not attempt.step.is_in_user_cache:
            return self._work(attempt, staging)
        with (entry := graph_cache.Entry(attempt.step, attempt.action)).claimed() as work:
            if not remake and (stats := entry.copy_to(staging)):
                progress.info(f"{attempt.step.label} taken from the cache")
                return stats
            stats = {**self._work(attempt, work), "cached": False}
            # Every project would trust this entry, so it must not come from a file that was changing.
            attempt.require_unchanged()
            entry.store(work, stats, staging)
        return stats

    def _take(self, attempt: _Attempt, staging: Path) -> Stats | None:
        step, action = attempt.step, attempt.action
        if step.is_in_user_cache and (entry := graph_cache.Entry(step, action)).folder.is_dir():
            with entry.claimed():
                if stats := entry.copy_to(staging):
                    return stats
        names = [output.name for output in step.outputs]
        if self._cache is None or (record := self._cache.get(step.stage, action.key, names, staging)) is None:
            return None
        found = {name: file["digest"] for name, file in record.outputs.items()}
        return {**record.stats, "cached": True, "digests": found}

    def _restore(self, step: Step, force: bool = False) -> bool | None:
        """Renews a step from a cache alone. That takes the keys of the earlier steps, and none of their large files."""
        self._occupy(step)
        return self._renew(step, self._take, force, reads_needs=False)

    def _discard_outdated(self, steps: Iterable[Step]) -> None:
        """Removes what a cache hit spared, if it is outdated: the graph beside an engine must not run other weights."""
        for step in steps:
            with folders.locked(step.folder / folders.LOCK):
                if (record := (scan := Scan()).record(step)) and scan.change(step) and not record.damage(step.folder):
                    folders.remove(step.folder, record.intact_files(step.manifest_path))
        self.scan = Scan()

    def _publish(self, step: Step, cache: "SharedCache", replace: bool) -> None:
        """Stores a step with the graphs that it came from: without those, nobody else could work out its key."""
        scan = Scan()
        for each in (*step.graphs(), step):
            is_engine, record = each.shared_as == "engine", scan.record(each)
            if record and cache.put(record, each.outputs[0].parent, replace and is_engine) and is_engine:
                progress.info(f"{each.label} stored in the shared cache ({human_size(record.size)})")

    def _run_remotely(self, step: Step, force: bool) -> bool:
        """Returns False if no node can do the step. It holds no lock meanwhile, so that targets build side by side."""
        if not (self._cluster and self._cache and step.shared_as):
            return False
        from modelkiln.builder.cluster import remote

        attempt = _Attempt(step)
        if not any(remote.can_do(node, attempt.action) for node in self._cluster.usable_nodes()):
            return False
        needs = [record for each in step.needs if (record := attempt.scan.record(each))]
        node = remote.send(step, attempt.action, needs, self._cache, self._cluster)
        if Scan().action(step).key != attempt.action.key:
            raise KilnError("Its inputs changed while it was being built. Run again.")
        if self._restore(step, force) is False:
            raise KilnError(
                f"{node} built it, but the result cannot be read from {self._cache.label}. "
                f"{self._cache.failure or '`cache` must name the same place on every node.'}"
            )
        progress.info(f"{step.label} built on {node}")
        return True


def _side_by_side(steps: Sequence[Step], run: Callable[[Step], None]) -> None:
    """Runs steps in threads that an interrupt does not wait for. One step's failure leaves the others to finish."""
    failures: list[Exception] = []

    def guarded(step: Step) -> None:
        try:
            run(step)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=contextvars.copy_context().run, args=[guarded, s], daemon=True) for s in steps]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]

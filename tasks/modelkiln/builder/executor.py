"""Runs steps: it locks, stages, asks the caches, launches workers and commits, for doit and the Python API alike."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln import launch
from modelkiln.builder.caches import Cache, Hit
from modelkiln.builder.caches.local import TwinCache, UserCache
from modelkiln.builder.scan import FRESH, Scan
from modelkiln.builder.step import Action, Stats, Step
from modelkiln.builder.task import Task, with_chains
from modelkiln.errors import KilnError, NotFetched, Pending
from modelkiln.store import answers, bundle_folders, folders, in_use, memo, open_files, slots
from modelkiln.store.cache import cache_root
from modelkiln.util import progress, threads
from modelkiln.util.ordering import depth_first
from modelkiln.util.wording import human_size

if TYPE_CHECKING:
    from modelkiln.builder.caches.shared import SharedCache
    from modelkiln.builder.cluster.client import Cluster

_MOST_ATTEMPTS = 4


class _Again(Exception):
    """Says that a worker has learnt of inputs that its key lacks."""


def _require_fresh(steps: Iterable[Step], scan: Scan) -> None:
    for step in steps:
        if (status := scan.status(step)) != FRESH:
            raise KilnError(
                f"Something changed during the build, so {step.stage} is stale ({status.reason}). Run again."
            )


def _is_due(step: Step, force: bool) -> bool:
    return force or step.always_runs or Scan().status(step) != FRESH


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
        self._built = {file: memo.stamp_if_present(file) for earlier in step.needs for file in earlier.outputs}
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


def _key(step: Step) -> str:
    return _Attempt(step, reads_needs=False).action.key


def _take(hit: Hit, key: str, attempt: _Attempt, staging: Path) -> Stats | None:
    if attempt.action.key != key or (record := hit.fetch(staging)) is None:
        return None
    return {**record.stats, "cached": True, "digests": {name: file["digest"] for name, file in record.outputs.items()}}


class Executor:
    def __init__(self, memory: int | None, shared: "SharedCache | None", cluster: "Cluster | None") -> None:
        self._memory, self._shared, self._cluster = memory, shared, cluster
        self._caches: list[Cache] = [TwinCache(), UserCache(), *filter(None, [shared])]
        """These are asked in their order, the cheapest first."""
        self.scan = Scan()
        """The scan is replaced whenever a step has run."""
        self._held, self._lock = contextlib.ExitStack(), threading.Lock()
        self._turns: dict[Path, threading.Lock] = {}
        self._occupied: set[Path] = set()
        weakref.finalize(self, self._held.close)

    def build(self, tasks: Sequence[Task]) -> dict[str, str]:
        """Brings tasks up to date as doit would, one at a time. Returns the reason for each one that ran."""
        ran: dict[str, str] = {}
        warnings: dict[str, None] = {}

        def before(task: Task) -> Iterator[Task]:
            yield from task.prerequisites
            if task.lookup_after:
                for line in self.look_up(task):
                    progress.info(f"{task.name}: {line}")
                if task.why_due(self.scan):
                    yield from task.after

        for task in with_chains(tasks):
            task.check()
        try:
            for task in depth_first(tasks, before):
                if reason := task.why_due(self.scan):
                    progress.info(f"{task.name}: {reason}")
                    ran[task.name] = reason
                    self.run(task)
                warnings.update(dict.fromkeys(task.warnings(self.scan)))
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
                if step.refusal or not all(map(self._is_at_hand, step.graphs())):
                    continue
                _fetch(step)
                if step.checked_for:
                    self._check(step)
                if line := self._restore(step, self._caches):
                    lines.append(line)
                    self._discard_outdated(earlier for earlier in step.needs if not earlier.shared_as)
        return lines

    def _is_at_hand(self, graph: Step) -> bool:
        """Says whether a graph is fresh, once the caches have been asked for it."""
        return bool(self._restore(graph, self._caches)) or not _is_due(graph, force=False)

    def run(self, task: Task, force: bool = False) -> None:
        """Runs a task's steps, given that the tasks before it have run."""
        task.check()
        due = task.steps if force else task.due_steps(self.scan)
        try:
            if len(due) > 1 and self._cluster and all(step.shared_as for step in due):
                threads.side_by_side([partial(self._run_step, step, force) for step in due])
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
        for _ in range(_MOST_ATTEMPTS):
            with contextlib.suppress(_Again):
                if not self._update(step, force) and not has_prepared:
                    progress.info("another build has just done it")
                return
        raise KilnError(
            f"The module read new files in each of {_MOST_ATTEMPTS} traces, so its inputs cannot be known. Have it "
            f"read the same files every time, and check that the user cache, {cache_root()}, can be written."
        )

    def _update(self, step: Step, force: bool) -> bool:
        """Gets a step's outputs from a cache, a node or a worker, and stores them. Returns False if they were fresh."""
        caches = [cache for cache in self._caches if cache.serves(step)]
        # A graph that is made again comes out the same.
        remake = force and step.shared_as != "graph"
        with contextlib.ExitStack() as reservations:
            key = _key(step) if caches else ""
            for cache in caches:
                reservations.enter_context(cache.reserved(step, key))
            if line := self._restore(step, [] if remake else caches, force) or self._run_remotely(step, force):
                progress.info(line)
            is_made_here = not line and self._renew(step, self._work, force)
            for cache in caches:
                cache.store(step, replace=remake and is_made_here)
        return bool(line) or is_made_here

    def _restore(self, step: Step, caches: Iterable[Cache], force: bool = False) -> str | None:
        """Renews a step from the first cache that has it, and returns a line that says so.

        That takes the keys of the earlier steps, and none of their large files.
        """
        self._occupy(step)
        if caches := [cache for cache in caches if cache.serves(step)]:
            key = _key(step)
            for hit in (found for cache in caches for found in cache.find(step, key)):
                if self._renew(step, partial(_take, hit, key), force, reads_needs=False):
                    return f"{step.label} taken from {hit.origin}"
        return None

    def _check(self, step: Step) -> bool:
        """Runs a step's check unless it is known to pass, and says whether it ran."""
        if step.check is None:
            return False
        action = step.check(_Attempt(step, reads_needs=False).scan)
        if answers.recall(action.key):
            return False
        with folders.claimed(step.folder) as staging, memo.unchanged(action.files):
            _require_fresh(step.graphs(), Scan())
            self._launch(step, action, staging)
        if step.check(Scan()).key == action.key:
            answers.keep(action.key, True)
        return True

    def _occupy(self, step: Step) -> None:
        """Keeps `gc` out of the model's folder and of the user cache, between steps too."""
        with self._lock:
            homes = {source.folder.parent for source in ((*step.needs, *step.after) if step.is_bundle else [step])}
            for folder in {*homes, cache_root()} - self._occupied:
                self._held.enter_context(in_use.marked(folder))
                self._occupied.add(folder)

    def _renew(
        self, step: Step, produce: Callable[[_Attempt, Path], Stats | None], force: bool, reads_needs: bool = True
    ) -> bool:
        """Replaces a step's outputs, unless they are fresh or `produce` gives nothing, and says whether it has."""
        waiting = f"waiting for another build, which is working in {step.folder}"
        # Taken before the folder's own lock, so that this build's threads do not report each other as strangers.
        turn = self._turns.setdefault(step.folder, threading.Lock())
        claimed = bundle_folders.claimed if step.is_bundle else folders.claimed
        with turn, claimed(step.folder, lambda: progress.info(waiting)) as staging:
            self.scan = Scan()
            if not _is_due(step, force):
                return False
            attempt = _Attempt(step, reads_needs)
            if not step.is_bundle:  # A bundle replaces only the files that differ.
                open_files.require_replaceable(step.outputs)
            if (stats := produce(attempt, staging)) is None:
                return False
            stats |= step.provenance(attempt.scan)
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
        resources = action.resources
        if resources.with_less_memory and resources.memory > (total := slots.machine_memory()[0]):
            need = f"This may take {human_size(resources.memory)} of memory, and the machine has {human_size(total)}."
            progress.warn(f"{need} {resources.with_less_memory}")
        with slots.gpu(resources.gpu), slots.memory(resources.memory, self._memory):
            started = time.monotonic()
            try:
                stats = launch.run_worker(action.worker, action.request, folder, step.log, resources.environment)
            except launch.OutOfMemory as error:
                raise error.with_cure(resources.with_less_memory) from None
        if not step.log.stat().st_size:
            open_files.remove(step.log)
        return {**stats, "seconds": round(time.monotonic() - started, 3)}

    def _work(self, attempt: _Attempt, folder: Path) -> Stats:
        step, action = attempt.step, attempt.action
        started = time.monotonic()
        folders.require_space(folder, step.disk(attempt.scan), step.outputs[0].name)
        stats = action.worker(action.request, folder) if callable(action.worker) else self._launch(step, action, folder)
        if stats.get("again"):
            raise _Again
        if step.checked_for:
            stats["checked_for"] = step.checked_for
        if step.is_in_user_cache:
            stats["cached"] = False
        return {"seconds": round(time.monotonic() - started, 3), **stats}

    def _discard_outdated(self, steps: Iterable[Step]) -> None:
        """Removes what a cache hit spared, if it is outdated: the graph beside an engine must not run other weights."""
        for step in steps:
            with folders.locked(step.folder / folders.LOCK):
                scan = Scan()
                if (record := scan.record(step)) and scan.change(step) and not record.damage(step.folder):
                    folders.remove(step.folder, record.intact_files(step.manifest_path))
        self.scan = Scan()

    def _run_remotely(self, step: Step, force: bool) -> str | None:
        """Has a node do a step, if one can, and returns a line that says so.

        The step's folder is not locked meanwhile, so that targets build side by side.
        """
        if not (self._cluster and self._shared and step.shared_as and _is_due(step, force)):
            return None
        from modelkiln.builder.cluster import remote

        attempt = _Attempt(step)
        if not any(remote.can_do(node, attempt.action) for node in self._cluster.usable_nodes()):
            return None
        node = remote.send(step, attempt.scan, self._shared, self._cluster)
        if Scan().action(step).key != attempt.action.key:
            raise KilnError("Its inputs changed while it was being built. Run again.")
        if not self._restore(step, [self._shared], force) and _is_due(step, force):
            raise KilnError(
                f"{node} built it, but the result cannot be read from {self._shared.label}. "
                f"{self._shared.failure or '`cache` must name the same place on every node.'}"
            )
        return f"{step.label} built on {node}"

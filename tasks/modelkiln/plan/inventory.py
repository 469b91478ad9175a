"""Finds the engines that are on disk, whatever settings they were built with."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from modelkiln.backends import all_backends
from modelkiln.builder import reasons
from modelkiln.builder.scan import Status
from modelkiln.builder.task import Task
from modelkiln.errors import KilnError, Pending
from modelkiln.plan import Plan
from modelkiln.stages import COMPARISONS
from modelkiln.stages.compile import graphs_of, version_of
from modelkiln.store import keys, manifest
from modelkiln.store.provenance import Report, weights_of


class BuiltEngine(NamedTuple):
    path: Path
    record: manifest.Manifest
    status: Status
    is_outdated: bool
    """The engine is known to be from other weights, another graph or another compiler. Others are only in doubt."""
    weights: Report
    """This describes the weights that the engine holds, or would take at run time."""

    @property
    def label(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    def findings(self, stage: str) -> manifest.Manifest | None:
        """Returns the record of `verify` or `bench`, if it is of this very engine and its weights."""
        found = manifest.read(manifest.path_for(manifest.findings_beside(self.path, stage)))
        is_ours = found and found.inputs.get("engine") == self.record.outputs[self.path.name]["digest"]
        return found if found and is_ours and found.inputs.get("weights") == self.weights.get("digest") else None


def _change(plan: Plan, task: Task, path: Path, built: manifest.Inputs) -> str | None:
    """Says how an engine would be keyed otherwise today, with the sizes and options that it has."""
    scan = plan.executor.scan
    if task.problem or (backend := all_backends().get(str(built.get("backend")))) is None:
        raise Pending(str(task.problem or "its backend is unknown"))
    if own := [step for step in task.steps if step.outputs[0] == path]:
        return scan.change(own[0])
    if reasons.is_from_earlier_release(built):
        return reasons.EARLIER_RELEASE
    artifact = plan.models[task.model].artifacts[task.artifact]
    graph = graphs_of(artifact.at(backend.graph_precision(built, artifact.precision)))[0]
    # With the other runtime_weights an engine has another graph, which says nothing of whether it is outdated.
    is_other_kind = bool(built.get("runtime_weights")) != artifact.has_runtime_weights
    if is_other_kind:
        files = {"weights": graph.files(scan).weights.digest} if "weights" in built else {}
    else:
        files = keys.inputs_of(graph.for_compiler(scan), [])
    now = built | files
    if optimized := scan.record(graph.optimize):
        now["version"] = version_of(backend, artifact, built, optimized)
    # Of an engine that cannot be built from here, only the model can be judged.
    if not (placement := plan.find_placement(backend.name, str(built.get("target")))).refusal:
        now["compiler version"] = placement.version
    if is_other_kind and now == built:
        raise Pending(f"it was built {'without' if artifact.has_runtime_weights else 'with'} runtime_weights")
    return None if now == built else reasons.difference(built, now)


def lies_where_built(artifact: Path, path: Path, record: manifest.Manifest) -> bool:
    """Says whether a manifest is where its step writes it in an artifact's folder. Any other is a user's copy."""
    if path.parent == artifact:
        return record.stage not in ("compile", "bundle")
    if record.stage == "compile":
        return path.parent.name == f"{record.inputs.get('backend')}-{record.inputs.get('target')}"
    engine_folders = (f"{re.escape(name)}-(?:{backend.targets})" for name, backend in all_backends().items())
    return record.stage in COMPARISONS and any(re.fullmatch(pattern, path.parent.name) for pattern in engine_folders)


def built_engines(plan: Plan, task: Task, besides: Collection[Path] = ()) -> list[BuiltEngine]:
    """Returns the engines of a `compile` task's artifact."""
    engines = []
    for manifest_path, record in manifest.find(task.folder, "compile", ["*/*"], besides):
        path = manifest.output_of(manifest_path)
        if not path.is_file() or not lies_where_built(task.folder, manifest_path, record):
            continue
        try:
            change = _change(plan, task, path, record.inputs)
            reason = change or record.damage(path.parent)
        except (Pending, KilnError, OSError) as doubt:
            change, reason = None, str(doubt)
        status = Status("stale", reason) if reason else task.status_of_runtime_needs(plan.executor.scan)
        engines.append(BuiltEngine(path, record, status, change is not None, weights_of(path, record)))
    return engines

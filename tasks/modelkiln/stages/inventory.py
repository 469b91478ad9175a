"""The engines that are on disk, whatever settings they were built with."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from modelkiln.backends import BACKENDS
from modelkiln.errors import KilnError
from modelkiln.stages.compile import model_inputs
from modelkiln.stages.step import FRESH, Pending, Status
from modelkiln.stages.task import Plan, Task
from modelkiln.stages.trial import findings_beside
from modelkiln.store import manifest


@dataclass(frozen=True)
class BuiltEngine:
    path: Path
    record: manifest.Manifest
    status: Status
    is_outdated: bool
    """Known to be made from other weights, another graph or by another compiler. A stale one may be in doubt."""

    @property
    def label(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    def trial(self, stage: str) -> manifest.Manifest | None:
        """The record of `verify` or `bench`, if it is of this very engine."""
        found = manifest.read(manifest.path_for(findings_beside(self.path, stage)))
        return found if found and found.inputs.get("engine") == self.record.outputs[self.path.name]["digest"] else None


def _inputs_now(plan: Plan, task: Task, path: Path, built: manifest.Inputs) -> manifest.Inputs:
    """What it would be keyed on today, with the sizes and options that it has."""
    if own := [step for step in task.steps if step.outputs[0] == path]:
        return own[0].inputs()
    artifact = f"{task.artifact.rpartition('_')[0]}_fp32" if built.get("quantize") else task.artifact
    earlier = [step for stage in ("export", "optimize") for step in plan.steps_of(stage, task.model, artifact)]
    if len(earlier) != 2 or (backend := BACKENDS.get(str(built.get("backend")))) is None:
        raise Pending(str(task.problem or "its backend is unknown"))
    placement = plan.workshop.place(backend.name, str(built.get("target")))
    # Of an engine that cannot be built from here, only the model can be judged.
    toolchain = {} if placement.refusal else {"compiler version": placement.version}
    return built | model_inputs(*earlier) | toolchain | {"recipe": backend.recipe()}


def built_engines(plan: Plan, task: Task, besides: Collection[Path] = ()) -> list[BuiltEngine]:
    """Of a `compile` task's artifact."""
    engines = []
    for place, record in manifest.find(task.folder, "compile", ["*/*"]):
        if (path := manifest.output_of(place)) in besides or not path.is_file():
            continue
        try:
            change = manifest.difference(record.inputs, _inputs_now(plan, task, path, record.inputs))
            reason = change or record.damage(path.parent)
        except (Pending, KilnError, OSError) as doubt:
            change, reason = None, str(doubt)
        engines.append(BuiltEngine(path, record, Status("stale", reason) if reason else FRESH, change is not None))
    return engines

"""Adds a component's quantized artifacts and its calibration to a model's plan."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from modelkiln.builder.task import Task
from modelkiln.errors import KilnError
from modelkiln.stages import CALIBRATE
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.calibrate import calibrate, calibration_runs
from modelkiln.stages.comparison import bench
from modelkiln.stages.compile import why_lacks_types
from modelkiln.stages.denoising import PipelineRuns
from modelkiln.stages.export import export
from modelkiln.stages.optimize import optimize
from modelkiln.stages.quantization import origin_of_ranges
from modelkiln.stages.quantized_verify import verify_quantized, verifying_run
from modelkiln.stages.trace import trace
from modelkiln.util.dtypes import QUANTIZATIONS

if TYPE_CHECKING:
    from modelkiln.plan import ModelPlan


def _or_none(find: Callable[[], list[Task]]) -> list[Task]:
    try:
        return find()
    except (KilnError, OSError):
        return []  # The task's own steps meet the same fault, and report it.


def _before(planned: "ModelPlan", runs: PipelineRuns | str) -> list[Task]:
    if isinstance(runs, str):
        return []
    found = [planned.task("checkpoint", each.component) for each in (*runs.tokenizers, *runs.others)]
    found += [planned.task("export", each.name) for each in runs.extended_tokenizers]
    return found + [planned.task("trace", each.name) for each in runs.others]


def _add_calibration(planned: "ModelPlan", component: str) -> Task:
    task = planned.add(CALIBRATE, checkpoint := planned.checkpoints[component], calibrate)
    task.borrows, task.find_earlier = (
        True,
        lambda: _or_none(
            lambda: [
                planned.task("checkpoint", component),
                planned.task("trace", planned.in_float(component).name),
                *_before(planned, checkpoint.get(calibration_runs)),
            ]
        ),
    )
    return task


def _add_artifact(artifact: Artifact, calibration: Task | None) -> None:
    planned, first = artifact.owner, artifact.owner.task("checkpoint", artifact.component)
    traced, exported = planned.add("trace", artifact, trace), planned.add("export", artifact, export)

    def calibrating() -> list[Task]:
        return _or_none(lambda: [calibration] if calibration and artifact.get(origin_of_ranges) == "calibrated" else [])

    exported.find_earlier = lambda: [first, traced, *calibrating()]
    optimized, compiled = planned.add("optimize", artifact, optimize, exported), planned.add_compile(artifact)
    if planned.plan.project.cache and not artifact.has_runtime_weights:
        earlier = (each for task in calibrating() for each in task.after if each.stage != "trace")
        compiled.lookup_after = list(dict.fromkeys([first, *earlier]))

    def runnable() -> Task:
        return optimized if all(why_lacks_types(artifact, each) for each in artifact.placements) else compiled

    verified = planned.add("verify", artifact, verify_quantized)
    verified.find_earlier = lambda: [runnable(), *_or_none(lambda: _before(planned, artifact.get(verifying_run)))]
    planned.add("bench", artifact, bench).find_earlier = lambda: [runnable()]


def add_quantized(planned: "ModelPlan", component: str, wanted: Collection[str]) -> None:
    """`wanted` has quantizations, and may have the calibration's own stage."""
    known = len(planned.plan.tasks)
    needs_ranges = any(each == CALIBRATE or QUANTIZATIONS[each].has_activations for each in wanted)
    calibration = _add_calibration(planned, component) if needs_ranges else None
    for quantization in (each for each in QUANTIZATIONS if each in wanted):
        _add_artifact(Artifact(planned, component, quantization), calibration)
    for task in list(planned.plan.tasks.values())[known:]:
        task.is_on_request = True

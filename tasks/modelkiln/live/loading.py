"""Loads a project's engines and pipelines for the Python API, after building what is stale."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from modelkiln.builder.task import Task, with_chains
from modelkiln.errors import KilnError
from modelkiln.live import origins
from modelkiln.live.project import open_fresh, planned
from modelkiln.live.weights import LiveWeights
from modelkiln.models import EXAMPLE_ARTIFACT
from modelkiln.plan import Plan
from modelkiln.runtime.engine import Engine, no_graph, open_first_runnable, open_tokenizer
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.drawing import own_drawing
from modelkiln.stages.sample import assembly_of
from modelkiln.util import progress


def _changeable(engine: Engine, artifact: Artifact, settings: Mapping[str, Any], may_build: bool) -> Engine:
    if engine.bound:
        # The checkpoint is noted now, while it is known to be the one that the weights were made from.
        live = LiveWeights(engine.bound, origins.of_artifact(artifact, settings, may_build))
        engine.changer = lambda: live
    return engine


def engine(name: str, settings: Mapping[str, Any], may_build: bool) -> Engine:
    with planned(name, settings, may_build) as (plan, task):
        is_tokenizer = task.stage == "export" and plan.models[task.model].components.get(task.artifact) == "tokenizer"
        if is_tokenizer and not task.problem and not plan.models[task.model].open().components[task.artifact].has_graph:
            raise no_graph(task.artifact, f"the folder that modelkiln.build({name!r}) writes")
        if task.stage != "compile" and not is_tokenizer:
            raise KilnError(f"{task.name} makes no engine. Name an artifact, such as {EXAMPLE_ARTIFACT!r}.")
        paths = [step.outputs[0] for step in task.steps]
        if is_tokenizer:
            return open_fresh(plan, [task], may_build, partial(open_tokenizer, *paths))
        artifact = plan.models[task.model].artifacts[task.artifact]
        opened = partial(open_first_runnable, paths, artifact.build.options)
        return open_fresh(plan, [task], may_build, lambda: _changeable(opened(), artifact, settings, may_build))


def _is_at_hand(plan: Plan, task: Task, may_build: bool) -> bool:
    """Says whether a component that the pipeline can do without is built, or can be."""
    executor = plan.executor
    if not may_build:
        return not any(earlier.why_due(executor.scan) for earlier in task.chain)
    try:
        executor.build([task])
    except KilnError as error:
        progress.warn(f"The pipeline goes without {task.artifact}, which only `from_pipe` would need. {error}")
        return False
    return True


def pipeline(name: str, settings: Mapping[str, Any], controlled: bool, may_build: bool) -> Any:
    from modelkiln.live.pipelines import changeable  # It imports diffusers, which an engine does without.

    def make_changeable(engine: Engine, component: str) -> Engine:
        return _changeable(engine, model.defaults[component], settings, may_build)

    with planned(f"sample:{name}", settings, may_build) as (plan, sample):
        model = plan.models[sample.model]
        drawing = own_drawing(model, controlled)
        tasks = plan.tasks_for(model, drawing.sampling.components)
        if may_build:
            for task in with_chains(tasks):
                task.check()
        spare = {
            component: task
            for component in drawing.sampling.spare
            for task in plan.tasks_for(model, [component])
            if task not in tasks and _is_at_hand(plan, task, may_build)
        }

        def assembled() -> Any:
            assembly = assembly_of(drawing, drawing.sampling, plan.executor.scan, spare)
            return changeable(assembly, make_changeable).pipeline

        return open_fresh(plan, with_chains([*tasks, *spare.values()]), may_build, assembled)

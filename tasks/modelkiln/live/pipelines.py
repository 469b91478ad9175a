"""Makes the pipelines of the Python API, from a project or from a bundle, with engines that can take new weights."""

import gc
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln.builder.task import Task, with_chains
from modelkiln.errors import KilnError
from modelkiln.live import origins
from modelkiln.live.adapters import give_lora_methods
from modelkiln.live.project import open_fresh, reported
from modelkiln.live.weights import LiveWeights, State, change, make_changeable
from modelkiln.models.spec import SampleSettings
from modelkiln.plan import Plan
from modelkiln.runtime import bundles, interchange
from modelkiln.runtime.assembly import Assembly
from modelkiln.runtime.bundled_model import BundledModel
from modelkiln.runtime.guards import offer
from modelkiln.runtime.pipeline import Assembled, assemble
from modelkiln.stages.artifact import ModelContext
from modelkiln.stages.drawing import own_drawing
from modelkiln.stages.sample import assembly_of
from modelkiln.util import progress


def _changeable(assembly: Assembly, origin: Callable[[str], origins.Origin]) -> Assembled:
    # A dropped pipeline keeps its engines until it is collected, and their gigabytes do not prompt Python to do that.
    gc.collect()
    made = assemble(assembly, progress.warn)
    for name, engine in made.engines.items():
        make_changeable(engine, partial(origin, name))
    give_lora_methods(made, assembly)
    return made


def _is_at_hand(plan: Plan, task: Task, may_build: bool) -> bool:
    """Says whether a component that the pipeline can do without is built, or can be."""
    executor = plan.executor
    if not may_build:
        return not any(each.why_due(executor.scan) for each in task.chain)
    try:
        executor.build([task])
    except KilnError as error:
        progress.warn(f"The pipeline goes without {task.artifact}, which only `from_pipe` would need. {error}")
        return False
    return True


def of_project(plan: Plan, model: ModelContext, settings: Mapping[str, Any], controlled: bool, may_build: bool) -> Any:
    drawing = own_drawing(model, controlled)
    tasks = plan.tasks_for(model, drawing.sampling.components)
    for task in with_chains(tasks) if may_build else ():
        task.check()
    spare = {
        name: task
        for name in drawing.sampling.spare
        for task in plan.tasks_for(model, [name])
        if task not in tasks and _is_at_hand(plan, task, may_build)
    }

    def assembled() -> Any:
        assembly = assembly_of(drawing, drawing.sampling, plan.executor.scan, spare)
        return _changeable(
            assembly, lambda name: origins.of_artifact(model.defaults[name], settings, may_build)
        ).pipeline

    return open_fresh(plan, with_chains([*tasks, *spare.values()]), may_build, assembled)


def _difference(pipeline: Any, ours: Assembly, theirs: Assembly) -> str | None:
    # The files that the pipeline's tokenizers came from may have been replaced since.
    tokenizers = {name: getattr(pipeline, name) for name in ours.tokenizers}
    if found := interchange.difference(ours, theirs, tokenizers):
        return found
    for name, member in ours.networks.items():
        if [file.digest for file in member.built.files] != [file.digest for file in theirs.networks[name].built.files]:
            return f"another engine for its {name}"
    return None


def of_bundle(folder: Path, model: str, sample: SampleSettings, choice: bundles.Choice, may_build: bool) -> Any:
    current = model

    def opened(bundle: bundles.Bundle) -> tuple[Assembly, Assembled]:
        assembly, read = BundledModel(bundle, sample, choice).assembly()
        with bundle.checked(read):
            return assembly, _changeable(assembly, partial(origins.of_bundle, bundle, may_build=may_build))

    def states_for(bundle: bundles.Bundle) -> dict[LiveWeights, State]:
        wanted, read = BundledModel(bundle, sample, choice).assembly()
        vocabularies = [file.path for files in wanted.tokenizers.values() for file in files.values()]
        with bundle.checked(name for name in read if bundle.file(name).path in vocabularies):
            if difference := _difference(made.pipeline, first, wanted):
                raise KilnError(
                    f"Model {bundle.name!r} in {folder} has {difference}. New weights are therefore not enough for "
                    f"this pipeline. Make another: modelkiln.pipeline({bundle.name!r}, bundle=…)."
                )
        states = {}
        for name, engine in made.engines.items():
            if isinstance(live := engine.changer, LiveWeights) and (weights := wanted.networks[name].built.weights):
                if weights.digest == live.state.file.digest:
                    found = live.state.file, origins.of_bundle(bundle, name, live.state.origin.may_build)
                else:
                    found = origins.from_bundle(live.state.origin, live.bound, bundle)
                states[live] = State(*found, adapters=live.state.adapters)
        return states

    def set_weights(model: str | None = None) -> None:
        """Gives every engine the weights that a model of the bundle has now: by default, the one that is in use."""
        nonlocal current
        asked = current if model is None else model
        with reported():
            change(bundles.read(folder, asked, states_for))
        current = asked

    first, made = bundles.read(folder, model, opened)
    offer(made.pipeline, {"set_weights": set_weights})
    return made.pipeline

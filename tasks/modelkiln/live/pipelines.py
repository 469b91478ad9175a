"""Makes the pipelines of the Python API, from a project or from a bundle, with engines that can take new weights."""

import gc
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln import progress
from modelkiln.builder.task import Task, with_chains
from modelkiln.calls import open_fresh, reported
from modelkiln.errors import KilnError
from modelkiln.live import origins
from modelkiln.live.adapters import give_lora_methods
from modelkiln.live.weights import LiveWeights, State, change, make_changeable
from modelkiln.models.spec import SampleSettings
from modelkiln.runtime import bundles
from modelkiln.runtime.assembly import Assembly
from modelkiln.runtime.bundled_model import BundledModel
from modelkiln.runtime.guards import offer
from modelkiln.runtime.pipeline import Assembled, assemble
from modelkiln.stages.plan import ModelPlan


def _changeable(assembly: Assembly, origin: Callable[[str], origins.Origin]) -> Assembled:
    # A dropped pipeline keeps its engines until it is collected, and their gigabytes do not prompt Python to do that.
    gc.collect()
    made = assemble(assembly, progress.warn)
    for name, engine in made.engines.items():
        make_changeable(engine, partial(origin, name))
    give_lora_methods(made, assembly)
    return made


def _is_at_hand(planned: ModelPlan, task: Task, may_build: bool) -> bool:
    """Says whether a component that the pipeline can do without is built, or can be."""
    executor = planned.plan.executor
    if not may_build:
        return not any(each.why_due(executor.scan) for each in task.chain)
    try:
        executor.build([task])
    except KilnError as error:
        progress.warn(f"The pipeline goes without {task.artifact}, which only `from_pipe` would need. {error}")
        return False
    return True


def of_project(planned: ModelPlan, settings: Mapping[str, Any], may_build: bool) -> Any:
    drawing, plan = planned.drawing, planned.plan
    tasks = planned.tasks_for(drawing.sampling.components)
    for task in with_chains(tasks) if may_build else ():
        task.check()
    if drawing.sampling.warning:
        progress.warn(drawing.sampling.warning)
    spare = {
        name: task
        for name in drawing.sampling.spare
        for task in planned.tasks_for([name])
        if task not in tasks and _is_at_hand(planned, task, may_build)
    }

    def assembled() -> Any:
        assembly = drawing.assembly(drawing.sampling, plan.executor.scan, spare)
        return _changeable(
            assembly, lambda name: origins.of_artifact(planned.defaults[name], settings, may_build)
        ).pipeline

    return open_fresh(plan, with_chains([*tasks, *spare.values()]), may_build, assembled)


def _besides_weights(assembly: Assembly) -> dict[str, Any]:
    """Returns all that a pipeline keeps when its runtime weights change, in the words of a message."""
    kept: dict[str, Any] = {"pipeline": [assembly.pipeline, assembly.pipeline_options, assembly.call_defaults]}
    kept |= {"scheduler": _settings_in(assembly.scheduler_config), "set of parts": list(assembly.networks)}
    kept |= {name: {key: file.digest for key, file in files.items()} for name, files in assembly.tokenizers.items()}
    for name, member in assembly.networks.items():
        kept[f"config of its {name}"] = _settings_in(member.config)
        kept[f"engine for its {name}"] = [file.digest for file in member.built.files]
    return kept


def _settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    about_the_file = ("_diffusers_version", "transformers_version", "dtype", "torch_dtype", "_name_or_path")
    return {key: value for key, value in config.items() if key not in about_the_file}


def of_bundle(folder: Path, model: str, sample: SampleSettings, choice: bundles.Choice, may_build: bool) -> Any:
    def opened(bundle: bundles.Bundle) -> tuple[Assembly, Assembled]:
        assembly, read = BundledModel(bundle, sample).assembly(choice)
        with bundle.checked(read):
            return assembly, _changeable(assembly, partial(origins.of_bundle, bundle, may_build=may_build))

    def states_for(bundle: bundles.Bundle) -> dict[LiveWeights, State]:
        wanted, _ = BundledModel(bundle, sample).assembly(choice)
        theirs = _besides_weights(wanted)
        if unlike := next((what for what, ours in _besides_weights(first).items() if theirs.get(what) != ours), None):
            raise KilnError(
                f"Model {bundle.name!r} in {folder} has another {unlike} than this pipeline, so new weights are not "
                f"enough. Make its own: modelkiln.pipeline({bundle.name!r}, bundle=…)."
            )
        states = {}
        for name, engine in made.engines.items():
            if isinstance(live := engine.changer, LiveWeights) and (weights := wanted.networks[name].built.weights):
                is_same = weights.digest == live.state.file.digest
                found = live.state[:2] if is_same else origins.from_bundle(live.state.origin, live.bound, bundle)
                states[live] = State(*found, adapters=live.state.adapters)
        return states

    def set_weights(model: str | None = None) -> None:
        """Gives every engine the weights that a model of the bundle has now."""
        with reported():
            change(bundles.read(folder, model, states_for))

    first, made = bundles.read(folder, model, opened)
    offer(made.pipeline, {"set_weights": set_weights})
    return made.pipeline

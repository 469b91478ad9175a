"""Builds and loads from Python. Keyword settings are those of the command line."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln import progress
from modelkiln.backends import all_backends
from modelkiln.calls import open_fresh, planned, reported
from modelkiln.config.settings import DEFAULT_MODEL, SAMPLE_READERS
from modelkiln.config.table import Table
from modelkiln.errors import KilnError
from modelkiln.models import EXAMPLE_ARTIFACT, registry
from modelkiln.store.layout import GRAPH

if TYPE_CHECKING:
    from modelkiln.runtime.engine import Engine


def build(name: str, **settings: Any) -> list[Path]:
    """Brings a task, or an artifact's engine, up to date with all before it, and returns its files."""
    with planned(name, settings, True) as (plan, task):
        plan.executor.build([task])
    return task.files


def load(name: str, *, build: bool = True, bundle: str | os.PathLike[str] | None = None, **settings: Any) -> "Engine":
    """Returns the engine of an artifact, named as COMPONENT_PRECISION or MODEL/COMPONENT_PRECISION. It is never stale.

    With `build=False` a stale engine is an error. With `bundle`, it comes from that folder and no checkpoint is needed.
    """
    from modelkiln.live import origins
    from modelkiln.live.weights import make_changeable
    from modelkiln.runtime import bundles, engine

    if bundle is not None:
        readers = {each.name: each.read for backend in all_backends().values() for each in backend.run_options}
        if others := [name for name in settings if name not in readers]:
            raise KilnError(f"A bundle is already built, so {', '.join(others)} cannot apply. Leave settings out.")
        run_options = Table(settings, "load", Path()).read_all(readers)
        with reported(), bundles.opened(Path(bundle).expanduser()) as found:
            component = found.component(name)
            return make_changeable(found.load(component, run_options), partial(origins.of_bundle, found, component))
    with planned(name, settings, build) as (plan, task):
        is_tokenizer = task.stage == "export" and registry().is_tokenizer(task.artifact)
        if is_tokenizer and not task.problem and task.steps[0].outputs[0].name != GRAPH:
            raise engine.no_graph(task.artifact, f"the folder that modelkiln.build({name!r}) writes")
        if task.stage != "compile" and not is_tokenizer:
            raise KilnError(f"{task.name} makes no engine. Name an artifact, such as {EXAMPLE_ARTIFACT!r}.")
        paths = [step.outputs[0] for step in task.steps]
        if is_tokenizer:
            return open_fresh(plan, [task], build, partial(engine.open_tokenizer, *paths))
        artifact = plan.models[task.model].artifacts[task.artifact]
        origin = partial(origins.of_artifact, artifact, settings, build)
        opened = partial(engine.open_first_runnable, paths, artifact.build.options)
        return open_fresh(plan, [task], build, lambda: make_changeable(opened(), origin))


def pipeline(model: str = DEFAULT_MODEL, *, controlled: bool = False, build: bool = True, **settings: Any) -> Any:
    """Returns the pipeline of diffusers that `sample` draws with, running on the model's engines.

    With `controlled`, it is the pipeline whose calls take a hint. An `image` is an example of the pictures that its
    calls will edit or animate.
    """
    if for_calls := [
        name for name in SAMPLE_READERS if name in settings and name not in ("scheduler", "hint", "image")
    ]:
        raise KilnError(f"{for_calls[0]} is a setting of `sample`. Give it in the pipeline's call, by diffusers' name.")
    # Any hint chooses that pipeline; the file is only read by `sample`.
    hint = {"hint": "given at each call"} if controlled else {}
    with planned(f"sample:{model}", settings | hint, build) as (plan, task):
        if task.problem:
            raise task.problem

        from modelkiln.live import origins
        from modelkiln.live.adapters import give_lora_methods
        from modelkiln.live.weights import make_changeable
        from modelkiln.runtime.pipeline import assemble

        def assembled() -> Any:
            assembly = (model := plan.models[task.model]).drawing.assembly(plan.executor.scan)
            made = assemble(assembly, progress.warn)
            for name, member in assembly.networks.items():
                origin = partial(origins.of_artifact, model.defaults[name], settings, build)
                make_changeable(getattr(made, member.part).engines[name], origin)
            give_lora_methods(made, assembly)
            return made

        return open_fresh(plan, task.chain[:-1], build, assembled)

"""Builds and loads from Python. Keyword settings are those of the command line."""

import importlib.util
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.backends import all_backends
from modelkiln.config.load import read_building
from modelkiln.config.settings import DEFAULT_MODEL, SIZES
from modelkiln.config.table import Table
from modelkiln.errors import KilnError
from modelkiln.live.project import open_fresh, planned, reported
from modelkiln.models import EXAMPLE_ARTIFACT, registry
from modelkiln.models.dims import SIDES
from modelkiln.models.sample_settings import CHOOSING, READERS, SampleSettings

if TYPE_CHECKING:
    from modelkiln.runtime.bundles import Choice
    from modelkiln.runtime.engine import Engine


def _folder(bundle: str | os.PathLike[str]) -> Path:
    return Path(bundle).expanduser().absolute()


def _choice(settings: dict[str, Any], function: str) -> "Choice":
    """Reads the settings that a bundle takes, which choose among its engines and say how to run them."""
    from modelkiln.runtime.bundles import Choice

    running = {each.name for backend in all_backends().values() for each in backend.run_options}
    if others := [name for name in settings if name not in (*running, SIZES, *SIDES, "target")]:
        raise KilnError(
            f"A bundle is already built, so {', '.join(others)} cannot apply. Leave that out, or give it to "
            "`modelkiln bundle` and bundle the model again."
        )
    given = read_building(Table(settings, function, Path()))
    sides = {name: given[name] for name in SIDES if name in given}
    options = {name: value for name, value in given.items() if name in running}
    targets = tuple(each for each in given.get("target", ()) if each != "auto")
    return Choice(options, given.get(SIZES, (sides,)), targets)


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

    def from_bundle(found: bundles.Bundle) -> "Engine":
        component, choice = found.component(name.rpartition("/")[2]), _choice(settings, "load")
        return make_changeable(found.load(component, choice), partial(origins.of_bundle, found, component, build))

    if bundle is not None:
        with reported():
            return bundles.read(_folder(bundle), name.rpartition("/")[0] or None, from_bundle)
    with planned(name, settings, build) as (plan, task):
        is_tokenizer = task.stage == "export" and registry().is_tokenizer(task.artifact)
        if is_tokenizer and not task.problem and not plan.models[task.model].open().components[task.artifact].has_graph:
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


def pipeline(
    model: str = DEFAULT_MODEL,
    *,
    task: str | None = None,
    controlled: bool = False,
    build: bool = True,
    bundle: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Any:
    """Returns diffusers' pipeline for a task, running on the model's engines. By default it draws from text.

    With `controlled`, it is the pipeline whose calls take a hint. An `image` is an example of the pictures that its
    calls will bring. With `bundle`, the model comes from that folder, and no checkpoint or project is needed.
    """
    if for_calls := [name for name in settings if name in READERS and name not in CHOOSING]:
        raise KilnError(f"{for_calls[0]} is a setting of `sample`. Give it in the pipeline's call, by diffusers' name.")
    if absent := [name for name in ("torch", "diffusers", "transformers") if not importlib.util.find_spec(name)]:
        raise KilnError(
            f'A pipeline needs {", ".join(absent)}. In the modelkiln checkout, run: pip install "./runtime[pipeline]"'
        )
    from modelkiln.live import pipelines

    if task is not None:
        settings["task"] = task
    if bundle is not None:
        choosing = {name: settings.pop(name) for name in CHOOSING if name in settings}
        sample = SampleSettings(**Table(choosing, "pipeline", Path()).read_all(READERS), controlled=controlled)
        with reported():
            return pipelines.of_bundle(_folder(bundle), model, sample, _choice(settings, "pipeline"), build)
    with planned(f"sample:{model}", settings, build) as (plan, drawn):
        return pipelines.of_project(plan, plan.models[drawn.model], settings, controlled, build)

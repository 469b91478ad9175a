"""Builds and loads from Python. Keyword settings are those of the command line.

A server that only loads bundles imports nothing that builds, so each function imports that side when it needs it.
"""

import importlib.util
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.backends import all_backends
from modelkiln.errors import KilnError
from modelkiln.live import reported
from modelkiln.models.dims import SIDES
from modelkiln.models.sample_settings import CHOOSING, READERS, SampleSettings
from modelkiln.util import values
from modelkiln.util.wording import quoted

if TYPE_CHECKING:
    from modelkiln.live.verifying import Check
    from modelkiln.runtime.bundles import Choice
    from modelkiln.runtime.engine import Engine


def _folder(bundle: str | os.PathLike[str]) -> Path:
    return Path(bundle).expanduser().absolute()


def _read(settings: Mapping[str, Any], readers: Mapping[str, Callable[[Any], Any]], function: str) -> dict[str, Any]:
    found = {}
    for name, value in settings.items():
        try:
            found[name] = readers[name](value)
        except ValueError as expected:
            raise KilnError(f"{function}: {name} = {quoted(value)}: {expected}") from None
    return found


def _choice(settings: Mapping[str, Any], function: str) -> "Choice":
    """Reads the settings that a bundle takes, which choose among its engines and say how to run them."""
    from modelkiln.runtime.bundles import Choice

    running = {option.name: option.read for backend in all_backends().values() for option in backend.all_run_options()}
    readers = running | dict.fromkeys(SIDES, values.size) | {"sizes": values.resolutions, "target": values.targets}
    if others := [name for name in settings if name not in readers]:
        raise KilnError(
            f"A bundle is already built, so {', '.join(others)} cannot apply. Leave that out, or give it to "
            "`modelkiln bundle` and bundle the model again."
        )
    given = _read(settings, readers, function)
    sides = {name: given[name] for name in SIDES if name in given}
    if sides and "sizes" in given:
        raise KilnError(f"{function}: sizes and {next(iter(sides))} are both set. Remove one.")
    options = {name: value for name, value in given.items() if name in running}
    targets = tuple(target for target in given.get("target", ()) if target != "auto")
    return Choice(options, given.get("sizes", (sides,)), targets)


def build(name: str, **settings: Any) -> list[Path]:
    """Brings a task, or an artifact's engine, up to date with all before it, and returns its files."""
    from modelkiln.live.project import planned

    with planned(name, settings, True) as (plan, task):
        plan.executor.build([task])
    return task.files


def load(name: str, *, build: bool = True, bundle: str | os.PathLike[str] | None = None, **settings: Any) -> "Engine":
    """Returns the engine of an artifact, named as COMPONENT_PRECISION or MODEL/COMPONENT_PRECISION. It is never stale.

    With `build=False` a stale engine is an error. With `bundle`, it comes from that folder and no checkpoint is needed.
    """
    from modelkiln.live.bundled import with_own_weights
    from modelkiln.runtime import bundles

    if bundle is None:
        from modelkiln.live import loading

        return loading.engine(name, settings, build)
    model, _, artifact = name.rpartition("/")

    def from_bundle(found: bundles.Bundle) -> "Engine":
        component = found.component(artifact)
        return with_own_weights(build, found, found.load(component, _choice(settings, "load")), component)

    with reported():
        return bundles.read(_folder(bundle), model or None, from_bundle)


def pipeline(
    model: str = "default",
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
    if task is not None:
        settings["task"] = task
    if bundle is None:
        from modelkiln.live import loading

        return loading.pipeline(model, settings, controlled, build)
    from modelkiln.live import pipelines

    choosing = {name: settings.pop(name) for name in CHOOSING if name in settings}
    sample = SampleSettings(**_read(choosing, READERS, "pipeline"), controlled=controlled)
    with reported():
        choice = _choice(settings, "pipeline")
        return pipelines.of_bundle(_folder(bundle), model, sample, choice, build)


def checks(name: str | None, bundle: str | os.PathLike[str], settings: Mapping[str, Any]) -> list["Check"]:
    """Returns what `verify` does, with the checks that have failed too."""
    from modelkiln.live import verifying
    from modelkiln.runtime import bundles

    choice = _choice(settings, "verify")
    return bundles.read(_folder(bundle), None, lambda found: verifying.checks(found, name, choice))


def verify(name: str | None = None, *, bundle: str | os.PathLike[str], **settings: Any) -> list["Check"]:
    """Runs a bundle's engines beside the answers that it carries, and raises an error unless every one passes.

    `name` narrows that to a MODEL, a COMPONENT or a MODEL/COMPONENT. The settings are those that `load` takes with it.
    """
    from modelkiln.live import verifying

    with reported():
        found = checks(name, bundle, settings)
    verifying.require_passed(found)
    return found

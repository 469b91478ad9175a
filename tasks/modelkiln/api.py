"""Builds and loads from Python. Keyword settings are those of the command line."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln import progress
from modelkiln.builder.task import Task
from modelkiln.config.load import find_project, load_project
from modelkiln.config.settings import DEFAULT_MODEL
from modelkiln.errors import KilnError, Pending, explain
from modelkiln.models import EXAMPLE_ARTIFACT, registry
from modelkiln.stages import names
from modelkiln.stages.plan import Plan

if TYPE_CHECKING:
    from modelkiln.runtime.engine import Engine

_log = logging.getLogger("modelkiln")


def _to_log(event: progress.Update | progress.Message) -> None:
    if isinstance(event, progress.Message):
        _log.log(logging.WARNING if event.is_warning else logging.INFO, event.text)


@contextlib.contextmanager
def _planned(name: str, settings: Mapping[str, Any], builds: bool) -> Iterator[tuple[Plan, Task]]:
    """Finds a task. Inside the block, messages go to the log and every failure is a KilnError."""
    models, here = [names.model_of(names.completed(name)) or DEFAULT_MODEL], Path.cwd()
    try:
        with progress.sent_to(_to_log):
            plan = Plan(load_project(find_project(here), settings, here, models), models, builds)
            yield plan, names.select_one(name, plan)
    except (OSError, Pending) as error:
        raise explain(error) from error


def _require_fresh(plan: Plan, tasks: Sequence[Task], may_build: bool) -> None:
    """Builds those that are stale. If a task is fresh, nothing before it matters."""
    stale = [task for task in tasks if task.why_due(plan.executor.scan)]
    if stale and not may_build:
        stale[0].check()
        state, reason = stale[0].status(plan.executor.scan)
        raise KilnError(f"{stale[0].name} is {state}: {reason}. Build it, or allow build=True.")
    plan.executor.build(stale)


def build(name: str, **settings: Any) -> list[Path]:
    """Brings a task, or an artifact's engine, up to date with all before it, and returns its files."""
    with _planned(name, settings, True) as (plan, task):
        plan.executor.build([task])
    return task.outputs


def load(name: str, *, build: bool = True, bundle: str | os.PathLike[str] | None = None, **settings: Any) -> "Engine":
    """Returns the engine of an artifact, named as COMPONENT_PRECISION or MODEL/COMPONENT_PRECISION. It is never stale.

    With `build=False` a stale engine is an error. With `bundle`, it comes from that folder and no checkpoint is needed.
    """
    from modelkiln.runtime import bundles, engine

    if bundle is not None:
        if settings:
            raise KilnError(f"A bundle is already built, so {', '.join(settings)} cannot apply. Leave settings out.")
        return bundles.load_from_bundle(name, Path(bundle).expanduser())
    with _planned(name, settings, build) as (plan, task):
        is_tokenizer = task.stage == "export" and registry().is_tokenizer(task.artifact)
        if task.stage != "compile" and not is_tokenizer:
            raise KilnError(f"{task.name} makes no engine. Name an artifact, such as {EXAMPLE_ARTIFACT!r}.")
        _require_fresh(plan, [task], build)
    if is_tokenizer:
        return engine.open_tokenizer(task.outputs[0])
    return engine.open_first_runnable([step.outputs[0] for step in task.steps])


def pipeline(model: str = DEFAULT_MODEL, *, controlled: bool = False, build: bool = True, **settings: Any) -> Any:
    """Returns the pipeline of diffusers that `sample` draws with, running on the model's engines.

    With `controlled`, it is the pipeline whose calls take a hint as `image`.
    """
    # Any hint chooses that pipeline; the file is only read by `sample`.
    hint = {"hint": "given at each call"} if controlled else {}
    with _planned(f"sample:{model}", settings | hint, build) as (plan, task):
        if task.problem:
            raise task.problem
        _require_fresh(plan, task.chain[:-1], build)
        assembly = plan.models[task.model].drawing.assembly(plan.executor.scan)

        from modelkiln.runtime.pipeline import assemble

        return assemble(assembly, progress.warn)

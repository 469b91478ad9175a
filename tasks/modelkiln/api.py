"""Builds and loads from Python. Keyword settings are those of the command line."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from modelkiln import progress
from modelkiln.builder.scan import Scan
from modelkiln.builder.task import Task
from modelkiln.config.load import find_project, load_project, working_folder
from modelkiln.config.settings import DEFAULT_MODEL, SAMPLE_READERS
from modelkiln.errors import KilnError, Pending, explain
from modelkiln.models import EXAMPLE_ARTIFACT, registry
from modelkiln.stages import names
from modelkiln.stages.plan import Plan
from modelkiln.store import memo

if TYPE_CHECKING:
    from modelkiln.runtime.engine import Engine

_log = logging.getLogger("modelkiln")
_MOST_ATTEMPTS = 4
T = TypeVar("T")


def _to_log(event: progress.Update | progress.Message) -> None:
    if isinstance(event, progress.Message):
        _log.log(logging.WARNING if event.is_warning else logging.INFO, event.text)


@contextlib.contextmanager
def _planned(name: str, settings: Mapping[str, Any], builds: bool) -> Iterator[tuple[Plan, Task]]:
    """Finds a task. Inside the block, messages go to the log and every failure is a KilnError."""
    models = [names.model_of(names.completed(name)) or DEFAULT_MODEL]
    try:
        with progress.sent_to(_to_log):
            here = working_folder()
            plan = Plan(load_project(find_project(here), settings, here, models), models, builds)
            yield plan, names.select_one(name, plan)
    except (OSError, Pending) as error:
        raise explain(error) from error


def _open_fresh(plan: Plan, tasks: Sequence[Task], may_build: bool, open_files: Callable[[], T]) -> T:
    """Opens the very files that were found fresh, though another process may be building in the same folder."""
    steps = [step for task in tasks for step in task.steps]
    files = [file for step in steps for file in (*step.outputs, step.manifest_path, *step.sources)]
    for _ in range(_MOST_ATTEMPTS):
        stale: list[Task] = []
        with contextlib.suppress(memo.ChangedWhileRead):
            with memo.unchanged(files):
                plan.executor.scan = scan = Scan()
                # If a task is fresh, nothing before it matters.
                if not (stale := [task for task in tasks if task.why_due(scan)]):
                    return open_files()
            if not may_build:
                stale[0].check()
                state, reason = stale[0].status(scan)
                raise KilnError(f"{stale[0].name} is {state}: {reason}. Build it, or allow build=True.")
        if may_build:
            plan.executor.build(stale)
    raise KilnError(f"Another process keeps changing {steps[-1].folder}. Give each its own artifacts=FOLDER.")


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
        paths = [step.outputs[0] for step in task.steps]
        opener = partial(engine.open_tokenizer, *paths) if is_tokenizer else partial(engine.open_first_runnable, paths)
        return _open_fresh(plan, [task], build, opener)


def pipeline(model: str = DEFAULT_MODEL, *, controlled: bool = False, build: bool = True, **settings: Any) -> Any:
    """Returns the pipeline of diffusers that `sample` draws with, running on the model's engines.

    With `controlled`, it is the pipeline whose calls take a hint as `image`.
    """
    if for_calls := [name for name in SAMPLE_READERS if name in settings and name not in ("scheduler", "hint")]:
        raise KilnError(f"{for_calls[0]} is a setting of `sample`. Give it in the pipeline's call, by diffusers' name.")
    # Any hint chooses that pipeline; the file is only read by `sample`.
    hint = {"hint": "given at each call"} if controlled else {}
    with _planned(f"sample:{model}", settings | hint, build) as (plan, task):
        if task.problem:
            raise task.problem

        from modelkiln.runtime.pipeline import assemble

        drawing = plan.models[task.model].drawing
        return _open_fresh(
            plan, task.chain[:-1], build, lambda: assemble(drawing.assembly(plan.executor.scan), progress.warn)
        )

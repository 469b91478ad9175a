"""Building and loading from Python. Keyword settings are those of the command line."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.config.load import find_project, load_project
from modelkiln.config.settings import DEFAULT_MODEL
from modelkiln.errors import KilnError, explain
from modelkiln.progress import Caution
from modelkiln.stages import names, running
from modelkiln.stages.plan import make_plan
from modelkiln.stages.sample import Sample
from modelkiln.stages.step import FRESH
from modelkiln.stages.task import Plan, Task

if TYPE_CHECKING:
    from modelkiln.runtime.engine import Engine

_log = logging.getLogger("modelkiln")


def _task(name: str, settings: Mapping[str, Any], may_download: bool) -> tuple[Plan, Task]:
    models, here = [names.model_of(names.completed(name)) or DEFAULT_MODEL], Path.cwd()
    plan = make_plan(load_project(find_project(here), settings, here, models), models, may_download)
    return plan, names.select_one(name, plan)


def _require_fresh(plan: Plan, tasks: Sequence[Task], may_build: bool) -> None:
    """If they already are, nothing before them matters."""
    stale = [(task, status) for task in tasks if (status := task.status()) != FRESH]
    if stale and not may_build:
        task, status = stale[0]
        task.check()
        raise KilnError(f"{task.name} is {status.state}: {status.reason}. Build it, or allow build=True.")
    _bring_up_to_date(plan, [task for task, _ in stale])


def _bring_up_to_date(plan: Plan, tasks: Sequence[Task]) -> None:
    try:
        running.bring_up_to_date(tasks, lambda text: (_log.warning if isinstance(text, Caution) else _log.info)(text))
    except OSError as error:
        raise explain(error) from error
    finally:
        plan.workshop.leave()


def build(name: str, **settings: Any) -> list[Path]:
    """Brings a task, or an artifact's engine, up to date with all before it, and returns its files."""
    plan, task = _task(name, settings, True)
    _bring_up_to_date(plan, [task])
    return task.outputs


def load(name: str, *, build: bool = True, bundle: str | os.PathLike[str] | None = None, **settings: Any) -> "Engine":
    """The engine of an artifact such as "unet_fp16" or "anime/unet_fp16", never a stale one.

    With `build=False` a stale engine is an error. With `bundle`, it comes from that folder and no checkpoint is needed.
    """
    from modelkiln.runtime import bundles, engine

    if bundle is not None:
        if settings:
            raise KilnError(f"A bundle is already built, so {', '.join(settings)} cannot apply. Leave settings out.")
        return bundles.load_from_bundle(name, Path(bundle).expanduser())
    plan, task = _task(name, settings, build)
    is_tokenizer = task.stage == "export" and task.artifact.startswith("tokenizer")
    if task.stage != "compile" and not is_tokenizer:
        raise KilnError(f"{task.name} makes no engine. Name an artifact, such as 'unet_fp16'.")
    _require_fresh(plan, [task], build)
    if is_tokenizer:
        return engine.open_tokenizer(task.outputs[0])
    return engine.open_first_runnable([step.outputs[0] for step in task.steps])


def pipeline(model: str = DEFAULT_MODEL, *, controlled: bool = False, build: bool = True, **settings: Any) -> Any:
    """diffusers' own text-to-image pipeline for a model, running on its engines.

    With `controlled`, it is the ControlNet pipeline, whose calls take a hint as `image`.
    """
    # Any hint chooses the ControlNet's components; the file is only read by `sample`.
    plan, task = _task(f"sample:{model}", settings | ({"hint": "given at each call"} if controlled else {}), build)
    if task.problem:
        raise task.problem
    (step,) = task.steps
    assert isinstance(step, Sample)
    step.check_pipeline()
    _require_fresh(plan, task.chain()[:-1], build)

    from modelkiln.runtime.pipeline import assemble

    return assemble(**step.assembly(_log.warning))

"""Reads the names that a user gives for tasks."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from modelkiln.builder.task import Task
from modelkiln.config.settings import DEFAULT_MODEL, ONNX_COMPONENT, ModelSettings
from modelkiln.errors import KilnError, suggest
from modelkiln.models import EXAMPLE_ARTIFACT, registry
from modelkiln.plan import Plan, on_request, stage_names
from modelkiln.quantize.schemes import schemes
from modelkiln.stages import CALIBRATE, INCLUDE
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.util.values import PRECISION_ALIASES
from modelkiln.util.wildcards import matching


def _suffixes() -> list[str]:
    return [*PRECISIONS, *schemes()]


def _of_artifact(word: str) -> re.Match[str] | None:
    """Reads the name of a task that works on an artifact."""
    stages = "|".join(map(re.escape, stage_names(of_models=False)))
    return re.fullmatch(rf"(?P<stage>{stages}):((?P<model>[^/]*)/)?(?P<artifact>[^/]*)", word)


def _of_model(word: str) -> re.Match[str] | None:
    """Reads the name of a task that works on a whole model."""
    stages = "|".join(map(re.escape, [*stage_names(of_models=True), INCLUDE]))
    return re.fullmatch(rf"({stages})(:(?P<model>[^/]*))?(?P<artifact>)", word)


class Group(NamedTuple):
    """Stands for every component of one model, or of all models, as far as a stage."""

    stage: str
    model: str | None = None

    def has(self, task: Task) -> bool:
        """Says whether a task is of this very stage and model, at any precision."""
        return task.stage == self.stage and self.model in (None, task.model)


def _component_of(artifact: str) -> str:
    return re.sub(f"_({'|'.join(_suffixes())})$", "", artifact)


def model_group(word: str, models: Callable[[], Mapping[str, ModelSettings]]) -> Group | None:
    """Reads a word such as `compile:anime`. A component's name wins over a model's, unless a slash follows it."""
    if not (match := _of_artifact(word)) or "*" in word:
        return None
    if match["model"] is None:
        name, component = match["artifact"], _component_of(match["artifact"])
        if component in (*registry().components, ONNX_COMPONENT):
            return None
        if DEFAULT_MODEL in models() and component in models()[DEFAULT_MODEL].modules:
            return None
    else:
        name = "" if match["artifact"] else match["model"]
    return Group(match["stage"], name) if name and name in models() else None


def canonical(word: str) -> str:
    """Spells a task's name as the plan does: with no `default/`, and with `_fp16` for `_FLOAT16`."""
    if _of_model(word):
        return word.removesuffix(f":{DEFAULT_MODEL}")
    if not _of_artifact(word) or word.endswith("/"):
        return word
    word = word.replace(f":{DEFAULT_MODEL}/", ":", 1)
    stem, _, suffix = word.rpartition("_")
    precision = PRECISION_ALIASES.get(suffix.lower(), suffix.lower())
    return f"{stem}_{precision}" if stem and precision in _suffixes() else word


def completed(word: str) -> str:
    """Turns an artifact's name into that of the last task of its chain."""
    if ":" not in word and not _of_model(word):
        word = f"{'export' if registry().is_tokenizer(word.rpartition('/')[2]) else 'compile'}:{word}"
    return canonical(word)


def model_of(word: str) -> str | None:
    """Returns the name of the model that a task's name or a pattern belongs to, which may be a pattern itself."""
    if match := _of_artifact(word) or _of_model(word):
        return match["model"] or (None if "*" in match["artifact"] else DEFAULT_MODEL)
    match = re.fullmatch(r"[^:/]*\*[^:/]*:(?P<model>[^/]+)/[^/]*", word)
    return match["model"] if match else None


def _what_is_absent(stage: str, model: str, artifact: str, plan: Plan) -> str | None:
    models = plan.project.models
    prefix = "" if model == DEFAULT_MODEL else f"{model}/"
    if model not in models:
        if not prefix and _component_of(artifact) not in registry().components:
            return f"There is no model {artifact!r}. {suggest(artifact, models)}"
        cure = suggest(model, models) if prefix else f"Name one, as in {stage}:{next(iter(models))}/{artifact}."
        return f"There is no model {model!r}. {cure}"
    component = _component_of(artifact)
    present = {task.artifact for task in plan.tasks.values() if task.model == model and task.stage == "checkpoint"}
    if model in plan.models and (why := plan.models[model].why_no_engine(component)):
        return why
    if (declared := registry().components.get(component)) and component not in present:
        has = {registry().components[name].part for name in present if name in registry().components}
        part = next((part for part in (declared.part, *declared.needs) if part not in has), component)
        return (
            f"Model {model!r} has no {part}; it has {', '.join(sorted(present))}. "
            f"If its family takes one, set {part} to a path or hub id (or, for a single file, set base)."
        )
    if registry().is_tokenizer(component) and component in present:
        return f"A tokenizer has no precision and no engine. Use export:{prefix}{component}."
    if stage == CALIBRATE and component in present and component != artifact:
        return f"A calibration is of a whole component. Use {CALIBRATE}:{prefix}{component}."
    if component in present and on_request(f"{stage}:{artifact}") and stage != "checkpoint":
        if possible := plan.models[model].quantizations(component):
            others = " or ".join(f"{component}_{name}" for name in possible)
            return f"Only a denoiser's activations are calibrated and quantized. Build {others}."
        only = "only denoisers, prompt encoders and your own modules can"
        return f"{component} cannot be quantized: {only}. Build it in float."
    return None


def _why_unknown(word: str, plan: Plan, known: Collection[str], others: Collection[str]) -> str:
    if group := model_group(word, lambda: plan.project.models):
        example = f"{group.model}/{EXAMPLE_ARTIFACT}"
        return f"{group.model!r} is a whole model, and this takes one artifact, such as {example}."
    stage, candidates = word.partition(":")[0], list(known)
    if _of_artifact(f"{stage}:") or _of_model(stage):
        candidates += [f"{stage}:{name}" for name in plan.project.models]
    spelt_out = word.replace("*", EXAMPLE_ARTIFACT.partition("_")[0], 1)
    hint = suggest(spelt_out, [*candidates, *others], otherwise=()) or "`list` shows the tasks."
    if "*" in word:
        return f"The pattern {word!r} matches no task. {hint}"
    if _of_model(word) and (model := model_of(word)) not in plan.project.models:
        return f"There is no model {model!r}. {suggest(word, [f'{stage}:{name}' for name in plan.project.models])}"
    parts = _of_artifact(word)
    if parts and (absent := _what_is_absent(parts["stage"], parts["model"] or DEFAULT_MODEL, parts["artifact"], plan)):
        return absent
    if f"{word}_fp16" in known:
        return f"{word!r} needs a precision. Did you mean '{word}_fp16'?"
    return f"There is no task {word!r}. {hint}"


def select(words: Sequence[str], plan: Plan, known: Collection[str], others: Collection[str] = ()) -> list[str]:
    """Returns the tasks that these names and patterns stand for. A refusal may suggest one of `others` too."""
    selected = []
    for word in words:
        matches = matching(known, word) if "*" in word else [name for name in known if name == word]
        if word != "*" and not on_request(word):
            matches = [name for name in matches if not (name in plan.tasks and plan.tasks[name].is_on_request)]
        if not matches:
            if word.startswith("-"):
                raise KilnError(f"The option {word} follows a task's name. Options go before the first task.")
            raise KilnError(_why_unknown(word, plan, known, others))
        selected += matches
    return selected


def select_one(word: str, plan: Plan) -> Task:
    if len(selected := select([completed(word)], plan, plan.tasks)) != 1:
        raise KilnError(f"{word!r} matches {len(selected)} tasks, and this takes one, such as {selected[0]}.")
    return plan.tasks[selected[0]]

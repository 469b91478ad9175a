"""Runs a bundle's engines beside the answers that it carries, with no checkpoint and no PyTorch."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.checking import answers
from modelkiln.errors import KilnError, newer_format, suggest
from modelkiln.live.bundled import with_own_weights
from modelkiln.runtime.bundles import Bundle, Choice
from modelkiln.runtime.engine import Engine
from modelkiln.runtime.examples import cast_for
from modelkiln.store import memo
from modelkiln.store.files import read_json
from modelkiln.util import progress
from modelkiln.util.wording import count

_NO_ANSWERS = "the bundle has no answers for it. Bundle it with verified=true"
# Below this, what tells two models' answers apart may be the rounding of fp32 alone.
_LEAST_TELLING = 1e-5
Calls = Sequence[Mapping[str, answers.Result]]


class Check(NamedTuple):
    """Says how one engine does with one model's weights."""

    model: str
    component: str
    engine: str | None
    """This is its path in the bundle. It is None if the component has no engine that can run here."""
    passed: bool
    error: float | None
    why: str

    def __str__(self) -> str:
        return f"{self.model}, {self.engine or self.component}: {'passed' if self.passed else 'failed'} ({self.why})"


class _Fails(Exception):
    """Says why a check fails before it has come to a figure."""


def _document(bundle: Bundle, name: str) -> dict[str, Any]:
    with bundle.checked([name]):
        document = read_json(bundle.file(name).path)
    if document["format"] > answers.FORMAT:
        raise newer_format(name)
    return document


def _pairs(calls: Calls, wanted: Mapping[str, Any]) -> Iterator[tuple[str, answers.Result, answers.Record]]:
    for results, records in zip(calls, wanted["calls"], strict=True):
        for name, record in records.items():
            if name not in results or results[name].shape != record["shape"]:
                raise _Fails(f"it gives no {name} of shape {record['shape']}")
            if not results[name].is_finite:
                raise _Fails(f"{name} has values that are not finite")
            yield name, results[name], record


class _EngineChecks:
    """Checks one engine with the weights of each model in turn."""

    def __init__(self, models: Mapping[str, Bundle], component: str, path: str, choice: Choice) -> None:
        self._models, self._component, self._path, self._choice = models, component, path, choice
        entries = {name: bundle.components.get(component, {}) for name, bundle in models.items()}
        self._answers = {name: entry.get("answers", {}).get(path) for name, entry in entries.items()}
        self._digests = {name: entry.get("digest") for name, entry in entries.items()}
        self._wanted: dict[str, Mapping[str, Any]] = {}
        self._done: dict[object, Check] = {}
        self._engine: Engine | None = None

    def _results_in(self, model: str) -> Mapping[str, Any]:
        if (name := self._answers[model][1]) not in self._wanted:
            self._wanted[name] = _document(self._models[model], name)
        return self._wanted[name]

    def _engine_with(self, bundle: Bundle) -> Engine:
        if self._engine is None:
            opened = bundle.open(self._component, [self._path], self._choice)
            self._engine = with_own_weights(False, bundle, opened, self._component)
        elif self._engine.changer:
            live: Any = self._engine.changer()
            live.change_to(bundle)
        return self._engine

    def _mistaken_for(self, model: str, calls: Calls) -> str | None:
        """Returns a model whose answers are far nearer than its own, as a LoRA may do less than the tolerance."""

        def distance(name: str) -> float:
            return max(result.relative_l2(record) for _, result, record in _pairs(calls, self._results_in(name)))

        own, inputs = distance(model), self._answers[model][0]
        others = [name for name, files in self._answers.items() if files and files[0] == inputs]
        nearest = min(others, key=distance)
        is_far = own > max(2 * distance(nearest), _LEAST_TELLING)
        return nearest if is_far and self._digests[nearest] != self._digests[model] else None

    def _judged(self, model: str) -> tuple[bool, float, str]:
        if not self._answers[model]:
            raise _Fails(_NO_ANSWERS)
        bundle, wanted = self._models[model], self._results_in(model)
        records, engine = _document(bundle, self._answers[model][0])["calls"], self._engine_with(bundle)
        results = (engine(**cast_for(engine, answers.inputs_in(record))) for record in records)
        calls = [{name: answers.Result(values) for name, values in own.items()} for own in results]
        errors = [
            (max(result.relative_l2(record), result.by_token(record)), name)
            for name, result, record in _pairs(calls, wanted)
        ]
        error, output = max(errors)
        why = f"relative L2 error {error:.1e} in {output}, against a tolerance of {wanted['tolerance']:g}"
        if other := self._mistaken_for(model, calls):
            return False, error, f"it answers as the model {other!r} should; {why}"
        return error <= wanted["tolerance"], error, why

    def check(self, model: str) -> Check:
        entry = self._models[model].components[self._component]
        if (same := (entry["folder"], *(self._answers[model] or ()))) not in self._done:
            progress.phase(f"running {self._path} for {model}")
            try:
                self._done[same] = Check(model, self._component, self._path, *self._judged(model))
            except memo.ChangedWhileRead:
                raise
            except (_Fails, KilnError, KeyError) as fault:
                why = f"it has no input {fault}" if isinstance(fault, KeyError) else str(fault).rstrip(".")
                self._done[same] = Check(model, self._component, self._path, False, None, why)
        return self._done[same]._replace(model=model)


def _asked(bundle: Bundle, name: str | None) -> tuple[list[str], list[str]]:
    """Returns the models and the networks that a name stands for."""
    networks = bundle.networks
    model, _, component = (name or "").rpartition("/")
    if name and not model and component in bundle.models and component not in networks:
        model, component = component, ""
    elif name and not model and component not in (*networks, *(bundle.components[own]["artifact"] for own in networks)):
        raise KilnError(
            f"{bundle.folder} has no model or network {name!r}. {suggest(name, [*bundle.models, *networks])}"
        )
    models = [bundle.of_model(model).name] if model else bundle.models
    if component and (component := bundle.component(component)) not in networks:
        raise KilnError(f"{component} has no engine to verify. {suggest(component, networks)}")
    return models, [component] if component else networks


def checks(bundle: Bundle, name: str | None, choice: Choice) -> list[Check]:
    """Checks the engines that `load` would take on this machine, and the digests of the files that are no engine's."""
    asked, networks = _asked(bundle, name)
    bundle.require_effect(networks, choice, "engines")
    if name is None:
        engines = {file for own in networks for path in bundle.records(own) for file in bundle.files_of(own, path)}
        with bundle.checked(file for file in bundle.names() if file not in engines):
            pass
    models, found = {model: bundle.of_model(model) for model in bundle.models}, list[Check]()
    for component in networks:
        own = [model for model in asked if component in models[model].components]
        try:
            paths = bundle.chosen(component, choice)
        except KilnError as error:
            found += [Check(model, component, None, False, None, str(error).rstrip(".")) for model in own[:1]]
            continue
        for path in paths:
            gc.collect()  # The GPU may have no room for two engines.
            found += map(_EngineChecks(models, component, path, choice).check, own)
    if not found:
        raise KilnError(f"{bundle.folder} has no engine for {name}. Leave that name out.")
    return found


def require_passed(found: Sequence[Check]) -> None:
    if failed := [check for check in found if not check.passed]:
        raise KilnError(
            f"{len(failed)} of {count(len(found), 'check')} failed, so do not serve this bundle here. "
            f"The first is {failed[0]}."
        )

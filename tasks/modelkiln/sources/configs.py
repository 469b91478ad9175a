"""Fills in configs with what their libraries would. Importing those takes seconds, so each answer is remembered."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from modelkiln import installed, launch
from modelkiln.errors import KilnError
from modelkiln.models.limits import check_config
from modelkiln.models.spec import NOT_IN_GRAPH, Architecture, Config
from modelkiln.store import answers, code, digests
from modelkiln.store.manifest import Inputs, Manifest
from modelkiln.util import progress

if TYPE_CHECKING:
    from modelkiln.builder.caches.shared import SharedCache

_STAGE = "config"


class Resolved(NamedTuple):
    full: Config
    essential: Config
    """This config has only the keys that can change the graph and are not defaults, so it has one spelling."""


class Question(NamedTuple):
    """Asks what a class makes of a config. diffusers' defaults depend on no other key, so it is asked about none."""

    architecture: Architecture
    config: Config

    @classmethod
    def about(cls, architecture: Architecture, config: Config) -> "Question":
        check_config(config)
        return cls(architecture, _relevant(config) if architecture.config_class else {})

    def inputs(self) -> Inputs:
        architecture = self.architecture
        return {
            "class": architecture.config_class or f"{architecture.module}.{architecture.name}",
            "config": self.config,
            **installed.versions(*architecture.libraries),
            "version": code.digest("sources/defaults.py"),
        }


def _relevant(config: Config) -> dict[str, Any]:
    return {key: value for key, value in sorted(config.items()) if key[:1] != "_" and key not in NOT_IN_GRAPH}


def _filled_in(architecture: Architecture, config: Config, answer: dict[str, Any]) -> Resolved:
    if "error" in answer:
        raise KilnError(answer["error"])
    defaults, relevant = answer["full"], _relevant(config)
    essential = {key: value for key, value in relevant.items() if key in answer["keys"]}
    if architecture.config_class:
        full = defaults | {key: value for key, value in config.items() if key not in relevant}
    else:
        full = defaults | dict(config)
        essential = {key: value for key, value in essential.items() if (key, value) not in defaults.items()}
    full.pop("_name_or_path", None)
    return Resolved(full, essential)


class ConfigResolver:
    """Looks for an answer in this process, the user cache and the shared cache, and then asks a worker."""

    def __init__(self, shared: "SharedCache | None" = None) -> None:
        self._shared = shared
        self._answers: dict[str, Any] = {}
        self._resolved: dict[tuple[Architecture, str], Resolved] = {}

    def _recall(self, key: str) -> Any:
        if not self._answers.get(key):
            self._answers[key] = answers.recall(key)
        return self._answers[key]

    def _take_shared(self, key: str, folder: Path) -> bool:
        """Takes an answer from the shared cache, and says whether that has one."""
        if self._shared and (record := self._shared.get(_STAGE, key, (), folder)):
            self._answers[key] = record.stats
            answers.keep(key, record.stats)
        return bool(self._answers[key])

    def _ask_worker(self, questions: Mapping[str, Question], folder: Path) -> None:
        """Has one worker answer these questions, which are given by key. The caches get all but its refusals."""
        progress.phase("asking the libraries for their defaults")
        reply = launch.run_worker("modelkiln.sources.defaults", tuple(questions.values()), folder, folder / "log")
        for (key, question), answer in zip(questions.items(), reply["answers"], strict=True):
            self._answers[key] = answer
            if "error" not in answer:
                answers.keep(key, answer)
                if self._shared:
                    self._shared.put(Manifest(_STAGE, key, question.inputs(), {}, answer), folder)

    def _ask(self, questions: Iterable[Question]) -> None:
        unknown: dict[str, Question] = {}
        by_key = {digests.of_json(question.inputs()): question for question in questions}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for key, question in by_key.items():
                if not self._recall(key) and not self._take_shared(key, folder):
                    unknown[key] = question
            if unknown:
                self._ask_worker(unknown, folder)

    def resolve(
        self, architecture: Architecture, config: Config, likely_next: Callable[[], Iterable[Question]] = list
    ) -> Resolved:
        """Resolves one config. If a worker has to start, it answers the questions that are `likely_next` too."""
        if architecture.is_own:
            return Resolved(config, config)
        # Many models have the same config.
        seen = (architecture, repr(config))
        if seen not in self._resolved:
            question = Question.about(architecture, config)
            key = digests.of_json(question.inputs())
            if not self._recall(key):
                self._ask([question, *likely_next()])
            self._resolved[seen] = _filled_in(architecture, config, self._answers[key])
        return self._resolved[seen]

"""Asks diffusers and transformers what they make of configs. This file's digest is the version of the answers."""

import inspect
import json
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln.models.spec import Config
from modelkiln.sources.configs import Question
from modelkiln.util.wording import one_line


def _from_diffusers(model_class: Any) -> dict[str, Any]:
    parameters = inspect.signature(model_class).parameters
    defaults = {name: given.default for name, given in parameters.items() if given.default is not given.empty}
    return {"full": defaults, "keys": list(parameters)}


def _from_transformers(config_class: Any, config: Config) -> dict[str, Any]:
    """Finds the keys that matter by leaving each out in turn, as one key's default may depend on another's value."""

    def resolved(given: Config) -> Any:
        # A config class may change the dictionaries that it is given.
        return json.loads(config_class.from_dict(json.loads(json.dumps(given))).to_json_string(use_diff=False))

    def matters(key: str) -> bool:
        try:
            return bool(resolved({name: value for name, value in needed.items() if name != key}) != full)
        except Exception:
            return True

    full, needed = resolved(config), dict(config)
    for key in config:
        if not matters(key):
            del needed[key]
    return {"full": full, "keys": list(needed)}


def _answer(question: Question) -> dict[str, Any]:
    architecture, library = question.architecture, question.architecture.libraries[-1]
    try:
        found = pkgutil.resolve_name(architecture.config_class) if architecture.config_class else architecture.load()
    except Exception as error:
        cure = f"Run: pip install --upgrade {library}"
        return {"error": f"{library} cannot give {architecture.name} ({one_line(error)}). {cure}"}
    try:
        return _from_transformers(found, question.config) if architecture.config_class else _from_diffusers(found)
    except Exception as error:
        cure = "Restore the config that came with the weights."
        return {"error": f"{library} refuses its config.json: {one_line(error)}. {cure}"}


def run(questions: Sequence[Question], folder: Path) -> dict[str, Any]:
    return {"answers": [_answer(question) for question in questions]}

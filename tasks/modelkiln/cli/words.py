"""Finds what can be told from the command line before there is a plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import doit
from doit import doit_cmd

from modelkiln.plan import names

COMMANDS = {
    "run": "run:Run",
    "list": "listing:List",
    "plan": "forecast:Forecast",
    "info": "info:Info",
    "inspect": "inspection:Inspect",
    "graph": "graph:Graph",
    "watch": "watch:Watch",
    "doctor": "doctor:Doctor",
    "clean": "clean:Clean",
    "gc": "collection:Gc",
    "init": "init:Init",
    "tabcompletion": "completion:TabCompletion",
}
"""These commands are modelkiln's own, each with its module and class in `modelkiln.cli.commands`."""
ALL_COMMANDS = COMMANDS | {"forget": "doits:Forget", "ignore": "doits:Ignore", "help": "doits:Help"}
PLUGINS = {name: f"modelkiln.cli.commands.{path}" for name, path in ALL_COMMANDS.items()}
"""pyproject.toml lists the same commands for `doit`."""
_TAKE_A_VALUE = ("--format", "--settle", "--max-size", "--days", "-o", "--output")


def overrides() -> dict[str, str]:
    """Returns the `key=value` words."""
    return dict(doit_cmd._CMDLINE_VARS or {})


def typed_in() -> Path:
    return Path(doit.get_initial_workdir() or Path.cwd())


def shown(path: Path) -> str:
    """Returns a path relative to where the command was typed, if it is below there."""
    here = typed_in()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def _split(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the command, and the words that may name tasks."""
    words = [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if "=" not in word and word[:1] != "-" and not word.isdigit() and before not in _TAKE_A_VALUE
    ]
    return (words[0], words[1:]) if words and words[0] in ALL_COMMANDS else ("run", words)


def models_named(arguments: Sequence[str], groups: Mapping[str, names.Group]) -> tuple[set[str], bool]:
    """Returns the names and patterns of the models that a command line names, and whether it can concern no other."""
    command, words = _split(arguments)
    words = [names.completed(word) if command == "inspect" else names.canonical(word) for word in words]
    models = [groups[word].model if word in groups else names.model_of(word) for word in words]
    return set(filter(None, models)), bool(models) and all(models)


def builds(arguments: Sequence[str]) -> bool:
    """Says whether a command line asks for work, and so may download gigabytes."""
    return not any(word in ALL_COMMANDS and word != "run" for word in arguments)

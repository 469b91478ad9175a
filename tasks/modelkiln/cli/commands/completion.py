"""Implements `tabcompletion`, which prints a script for the shell and answers that script's questions."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from typing import Any

from doit.cmd_base import Command

from modelkiln.backends import all_backends
from modelkiln.cli import words
from modelkiln.cli.commands.base import BaseCommand, option
from modelkiln.config.load import command_line_keys, find_project, load_project
from modelkiln.config.settings import DEFAULT_MODEL
from modelkiln.errors import KilnError
from modelkiln.plan import Plan, all_stages
from modelkiln.quantize.schemes import schemes
from modelkiln.stages import CALIBRATE
from modelkiln.util.dtypes import PRECISIONS

# The line comes in the environment, since doit would take a `key=value` among the arguments for itself.
_LINE = "MODELKILN_COMPLETE"
_SCRIPTS = {
    "bash": """\
_NAME_complete() {
    local line=${COMP_LINE:0:COMP_POINT} word found
    # bash splits a word at : and =, and replaces only what follows.
    local typed=${line##*[[:space:]]}
    local kept=${typed%"${typed##*[$COMP_WORDBREAKS]}"}
    COMPREPLY=()
    while IFS= read -r found; do
        printf -v word %q "${found#"$kept"}"
        COMPREPLY+=("$word")
    done < <(MODELKILN_COMPLETE=$line NAME tabcompletion 2>/dev/null)
    [[ ${COMPREPLY[0]} == *[:=/] ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _NAME_complete NAME
""",
    "zsh": """\
_NAME_complete() {
    local -a found=(${(f)"$(MODELKILN_COMPLETE=${(j: :)words[1,CURRENT]} NAME tabcompletion 2>/dev/null)"})
    (( $#found )) || { compset -P '*='; _files; return }
    compadd -S '' -- ${(M)found:#*[:=/]}
    compadd -- ${found:#*[:=/]}
}
compdef _NAME_complete NAME
""",
}


def _task_names(earlier: list[str], as_artifacts: bool) -> list[str]:
    settings = dict(word.split("=", 1) for word in earlier if "=" in word and word[0] != "-")
    settings |= {"refresh": "false", "executor": "local"}
    with contextlib.suppress(KilnError, OSError):
        here = words.typed_in()
        plan = Plan(load_project(find_project(here), settings, here), builds=False, words=[CALIBRATE, *schemes()])
        if as_artifacts:
            return [task.name.partition(":")[2] for task in plan.last_tasks if not task.problem]
        tasks = [task for task in plan.tasks.values() if not task.problem]
        groups = [f"{task.stage}:{task.model}" for task in tasks if task.model != DEFAULT_MODEL]
        return [*groups, *(task.name for task in tasks)]
    return []


class TabCompletion(BaseCommand, Command):
    doc_purpose = "print the completion script for bash or zsh"
    doc_description = 'In ~/.bashrc: eval "$(modelkiln tabcompletion)". In ~/.zshrc, after compinit, add -s zsh.'
    cmd_options = (option("shell", str, "bash", "", short="s", choices=[(shell, "") for shell in _SCRIPTS]),)

    def __init__(self, cmds: Any = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._command = lambda name: cmds.get_plugin(name)(cmds=cmds, **arguments)

    def _candidates(self, earlier: list[str], word: str) -> Iterator[str]:
        command = earlier[0] if earlier and earlier[0] in words.ALL_COMMANDS else "run"
        if word.startswith("-"):
            yield from (f"--{known.long}" for known in self._command(command).get_options() if known.long)
            yield from ["--help"] if earlier else ["--help", "--version"]
        elif "=" in word:
            choices = {"backend": ("auto", *all_backends()), "precision": PRECISIONS, "executor": ("local", "ray")}
            choices["quantization"] = schemes()
            yield from (f"{key}={value}" for key, values in choices.items() for value in values)
        elif command == "help" or not earlier:
            yield from words.ALL_COMMANDS
        if "=" in word or word.startswith("-") or command in ("help", "init", "tabcompletion"):
            return
        if command not in ("doctor", "gc"):
            tasks = _task_names(earlier, as_artifacts=command == "inspect")
            # The stage is completed first, or there would be hundreds of names.
            stages = [f"{stage.name}:" for stage in all_stages()]
            stages = [stage for stage in stages if any(name.startswith(stage) for name in tasks)]
            yield from tasks if ":" in word else [*stages, *(name for name in tasks if ":" not in name)]
        if word and earlier:
            yield from (f"{key}=" for key in command_line_keys())

    def execute(self, params: Any, args: list[str]) -> Any:
        self.take_no_words(args)
        if (line := os.environ.get(_LINE)) is None:
            return print(_SCRIPTS[params["shell"]].replace("NAME", self.bin_name), end="")
        with contextlib.suppress(ValueError):  # An open quote.
            # The last character keeps an empty word from being dropped.
            *earlier, word = shlex.split(line + ".")[1:]
            for found in dict.fromkeys(self._candidates(earlier, word[:-1])):
                if found.startswith(word[:-1]):
                    print(found)
        return 0

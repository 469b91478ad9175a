"""Adds checks before and after the work to doit's own `run`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from doit import cmd_run

from modelkiln.builder.scan import FRESH, Scan
from modelkiln.builder.task import Task, with_chains
from modelkiln.cli.commands import verifying
from modelkiln.cli.commands.base import PlanningCommand
from modelkiln.cli.display import Display
from modelkiln.cli.failures import TASK_FAILED, complain
from modelkiln.cli.session import link_of
from modelkiln.errors import KilnError, Pending, explain
from modelkiln.store import folders
from modelkiln.store.cache import cache_folder


def _own_words(words: Sequence[str], task_list: list[Any]) -> Iterator[str]:
    """Leaves out targets, and whatever follows a user's task that takes arguments."""
    targets = {target for task in task_list for target in task.targets}
    takes_arguments = {task.name for task in task_list if task.params or task.pos_arg or task.loader}
    for word in words:
        if word.partition(":")[0] in takes_arguments:
            return
        if word not in targets:
            yield word


class Run(PlanningCommand, cmd_run.Run):
    doc_purpose = "bring tasks up to date; the word `run` may be left out"

    def execute(self, params: Any, args: list[str]) -> Any:
        """Verifies a bundle before doit loads the project, which need not exist."""
        if verifying.is_asked(args):
            return verifying.verify(args, params._non_default_keys)
        return super().execute(params, args)

    def _execute(self, outfile: Any, verbosity: Any, always: bool, continue_: bool, reporter: Any,
                 num_process: int, single: bool, auto_delayed_regex: bool, force_verbosity: bool,
                 failure_verbosity: int, pdb: bool) -> Any:  # fmt: skip
        typed = self.sel_tasks or []
        if any(Path(word).is_absolute() for word in typed):  # It may be one of our targets.
            self.give_to_doit()
        selected = self.select(list(_own_words(typed, self.task_list)))
        with self.reading():
            needed = self.needed_by(selected)
            chains = with_chains(needed)
            if single:
                needed = self.ours(selected)
            if not continue_:
                for task in needed if single else chains:
                    task.check()
        self.give_to_doit(chains)
        self._verify_before_bundling(needed)
        self.session.force = always
        for model in self.plan.models.values():
            model.keeps_last_good = continue_
        for task in self.task_list if single else ():
            if link_of(task):
                task.calc_dep.clear()
        folders.sweep(self.plan.project.artifacts, "*/*")
        for section in ("graphs", "engines", "hub", "miniature"):
            folders.sweep(cache_folder(section), "*")

        code = super()._execute(
            outfile or sys.stdout, verbosity, always, continue_, reporter, num_process, "thread", single,
            auto_delayed_regex, force_verbosity, failure_verbosity, pdb,
        )  # fmt: skip
        if code and continue_:
            self._bundle_what_is_sound(needed)
        if code == 0 and any(task.executed and task.actions and task.name[0] != "_" for task in self.task_list):
            return self._confirm(needed)
        return code

    def _verify_before_bundling(self, needed: Sequence[Task]) -> None:
        """Has a bundle wait for the `verify` tasks that this command runs, since their results decide what it holds."""
        for bundle in (task for task in needed if task.stage == "bundle"):
            models = {bundle.model, *self.plan.project.models[bundle.model].bundle.include}
            earlier = [task.name for task in needed if task.stage == "verify" and task.model in models]
            doit_task = next(task for task in self.task_list if task.name == bundle.name)
            doit_task.task_dep += [name for name in earlier if name not in doit_task.task_dep]

    def _bundle_what_is_sound(self, needed: Sequence[Task]) -> None:
        """Makes each bundle that doit has passed over because of an included model alone."""
        executed = {task.name for task in self.task_list if task.executed}
        for bundle in (task for task in needed if task.stage == "bundle" and task.name not in executed):
            scan = self.plan.executor.scan = Scan()
            chain, included = set(bundle.chain), self.plan.models[bundle.model].included
            due = [task for task in needed if (task in chain or task.stage == "verify") and task.why_due(scan)]
            is_only_one_of_its_model = [task for task in due if task.model == bundle.model] == [bundle]
            if is_only_one_of_its_model and not bundle.problem and any(task.model in included for task in due):
                self._run_outside_doit(bundle)

    def _run_outside_doit(self, task: Task) -> None:
        display = Display(sys.stderr)
        display.write(f"\n.  {task.name}\n")
        try:
            with display.line(task.name, True, lambda text: display.write(f"     {text}\n")):
                self.plan.executor.run(task)
        except (KilnError, Pending, OSError) as error:
            complain(f"{task.name}: {explain(error)}", TASK_FAILED)

    def _confirm(self, tasks: Sequence[Task]) -> int:
        """Plans again once a build has ended, as success must speak of the weights and settings now on disk."""
        now = self.session.invocation.plan(again=True)
        for task in tasks:
            status = now.tasks[task.name].status(now.executor.scan) if task.name in now.tasks else None
            if status != FRESH:
                why = f" ({status.reason})" if status else ""
                message = f"Something changed during the build, so {task.name} is stale{why}. Run again."
                return complain(message, TASK_FAILED)
        return 0

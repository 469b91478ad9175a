"""Implements `list`, which shows a row for each artifact, with the engines that stand beside its own."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, get_args

from doit import cmd_list

from modelkiln.builder.scan import Scan, State
from modelkiln.builder.task import Task
from modelkiln.cli import tables
from modelkiln.cli.commands.base import PlanningCommand, as_json, option
from modelkiln.cli.display import painter
from modelkiln.cli.failures import BAD_INPUT, complain
from modelkiln.errors import KilnError, suggest
from modelkiln.plan import Plan, stage_names, task_name
from modelkiln.plan.inventory import BuiltEngine, built_engines
from modelkiln.plan.names import Group
from modelkiln.stages import CALIBRATE, CHAIN
from modelkiln.util.wildcards import matching
from modelkiln.util.wording import count, human_size

_COLOURS = {"fresh": "green", "stale": "yellow"}
_SHORT = {"checkpoint": "ckpt", "optimize": "opt", "missing": "none"}
_HEADINGS = (*CHAIN, "size")
_STATES = get_args(State)
_MOST_ROWS = 20


class _Row(NamedTuple):
    last: Task
    cells: list[str]
    engines: list[BuiltEngine]


def _worth_showing(task: Task) -> bool:
    """Says whether a task has output, or is one of the chain that can run."""
    return (task.stage in (*CHAIN, CALIBRATE) and task.problem is None) or bool(task.manifests_on_disk())


def _other_engines(plan: Plan, task: Task) -> list[BuiltEngine]:
    if task.stage != "compile" or not task.folder.is_dir():
        return []
    return built_engines(plan, task, besides=task.outputs)


def _as_json(plan: Plan, tasks: Sequence[Task]) -> str:
    rows = []
    for task in filter(_worth_showing, tasks):
        row = {"task": task.name, **task.status(plan.executor.scan)._asdict(), "outputs": list(map(str, task.outputs))}
        if runtime_needs := task.runtime_needs:
            row["used_with"] = list(map(str, runtime_needs))
        if others := _other_engines(plan, task):
            row["other_engines"] = [{"path": str(engine.path), **engine.status._asdict()} for engine in others]
        rows.append(row)
    return as_json(rows) + "\n"


def _rows(plan: Plan, tasks: Sequence[Task], hidden: Collection[Task]) -> Iterator[_Row]:
    wanted = set(tasks)
    for last in plan.last_tasks:
        if last in hidden or wanted.isdisjoint(last.own_chain):
            continue
        if any(map(_worth_showing, last.own_chain[1:])):
            by_stage = {task.stage: task.status(plan.executor.scan).state for task in last.own_chain}
            size = sum(task.size for task in last.own_chain if task.artifact == last.artifact)
            cells = [last.name, *(by_stage.get(stage, "-") for stage in CHAIN), tables.size_cell(size)]
            yield _Row(last, cells, _other_engines(plan, last))


def _unbuilt_precisions(plan: Plan) -> set[Task]:
    """Returns the last task of each artifact that is not at its default precision, and has no file."""
    others = set(plan.last_tasks) - set(plan.default_tasks)
    on_disk = {last for last in others if last.artifact in plan.models[last.model].on_disk}
    return others - {last for last in on_disk if any(last.folder.glob("[!.]*"))}


class _Layout:
    """Lays the table out, with short words if the full ones do not fit and an overlong name on its own line."""

    def __init__(self, rows: Sequence[_Row], width: int, paint: Callable[[str, str], str]) -> None:
        self._paint = paint
        sizes = [["", *[""] * len(CHAIN), human_size(engine.record.size)] for row in rows for engine in row.engines]
        cells = [["task", *_HEADINGS], *(row.cells for row in rows), *sizes]
        self._short = _SHORT if sum(tables.widths(cells)) + len(CHAIN) + 1 > width else {}
        self._widths = tables.widths([[self._short.get(cell, cell) for cell in row] for row in cells])
        self._widths[0] = max(4, min(self._widths[0], width - sum(self._widths[1:]) - len(CHAIN) - 1))
        self.heading = self._line("task", _HEADINGS)

    def _line(self, name: str, cells: Sequence[str]) -> str:
        """Formats a row. `cells` are the last of the columns, and the name may reach over the others."""
        widths = self._widths[-len(cells) :]
        room = sum(self._widths[: -len(cells)]) + len(self._widths) - len(cells) - 1
        padded = [self._short.get(cell, cell).ljust(width) for cell, width in zip(cells[:-1], widths, strict=False)]
        painted = [self._paint(cell, _COLOURS.get(cell.strip(), "dim")) for cell in padded]
        start = name.ljust(room) if len(name) <= room else f"{name}\n{' ' * room}"
        return " ".join([start, *painted, cells[-1].rjust(widths[-1])])

    def lines(self, row: _Row) -> Iterator[str]:
        yield self._line(row.cells[0], row.cells[1:])
        for engine in row.engines:
            name = f"  {engine.path.parent.name} {engine.path.stem.removeprefix('model').lstrip('_')}"
            yield self._line(name, [engine.status.state, human_size(engine.record.size)])


def _as_table(plan: Plan, tasks: Sequence[Task], hidden: Collection[Task], paint: Callable[[str, str], str]) -> str:
    rows = list(_rows(plan, tasks, hidden))
    if not rows:
        return ""
    notes = [notice for row in rows for task in row.last.own_chain for notice in task.notices()]
    components = [(last.model, plan.models[last.model].artifacts[last.artifact].component) for last in hidden]
    if unshown := sum(not plan.tasks[task_name("checkpoint", *component)].problem for component in components):
        notes.append(f"Not shown: {count(unshown, 'unbuilt artifact')} at other precisions. `list '*'` shows all.")
    layout = _Layout(rows, tables.page_width(), paint)
    by_model = groupby(rows, lambda row: row.last.model)
    paragraphs = ["\n".join(line for row in own for line in layout.lines(row)) for _, own in by_model]
    if notes:
        paragraphs.append("\n".join(map(tables.wrapped, dict.fromkeys(notes))))
    return f"{layout.heading}\n" + "\n\n".join(paragraphs) + "\n"


def _filtered(tasks: Sequence[Task], word: str, scan: Scan) -> list[Task]:
    if word in _STATES:
        return [task for task in tasks if task.status(scan).state == word]
    return [task for task in tasks if word.casefold() in f"{task.model}/{task.artifact}".casefold()]


class List(PlanningCommand, cmd_list.List):
    doc_purpose = "list each artifact, with the state of its stages"
    doc_usage = "[TASK | WORD ...]"
    doc_description = "A WORD, such as fp16, stale, or a component's or model's name, keeps only what has it."
    cmd_options = (*cmd_list.List.cmd_options, option("json", bool, False, "print every task as JSON"))

    def _is_filter(self, word: str) -> bool:
        is_a_name = matching([*stage_names(of_models=True), *(task.name for task in self.task_list)], word)
        return not is_a_name and ":" not in word and "*" not in word and word[:1] != "-"

    def _chosen(self, selected: Sequence[str], filters: Sequence[str], groups: Sequence[Group]) -> list[Task]:
        wanted = set(selected)
        tasks = list(self.plan.tasks.values())
        for word in filters:
            if word not in _STATES and not _filtered(tasks, word, self.scan):
                known = {*self.plan.models, *(name for model in self.plan.models.values() for name in model.components)}
                nearest = suggest(word, [*sorted(known), *_STATES])
                raise KilnError(f"No model or artifact has {word!r} in its name. {nearest}")
        tasks = [task for task in tasks if task.name in wanted or any(group.has(task) for group in groups)]
        # States come last, as they take work to find.
        for word in sorted(filters, key=lambda word: word in _STATES):
            tasks = _filtered(tasks, word, self.scan)
        return tasks

    def _execute(self, json: bool, subtasks: bool, quiet: bool, status: bool, private: bool, list_deps: bool,
                 template: Any, sort: str, pos_args: list[str]) -> Any:  # fmt: skip
        filters = [word for word in pos_args if self._is_filter(word)]
        named = [word for word in pos_args if word not in filters]
        selected = self.select(named or ["*"])
        doits = (subtasks, quiet, status, private, list_deps, template, sort)
        with self.reading():
            groups = self.groups() | {stage: Group(stage) for stage in stage_names(of_models=True)} if named else {}
            tasks = self._chosen(selected, filters, [groups[name] for name in selected if name in groups])
            if quiet or list_deps or template or (subtasks and not json):
                self.give_to_doit()
                names = [task.name for task in tasks] if filters else named and selected
                return super()._execute(*doits, names) if names or not filters else 0
            is_long = len(self.plan.project.models) > 1 or len(self.plan.last_tasks) > _MOST_ROWS
            is_brief = is_long and not pos_args and not json
            hidden = _unbuilt_precisions(self.plan) if is_brief else set()
            unshown = {(last.model, last.artifact) for last in hidden}
            tasks = [task for task in tasks if (task.model, task.artifact) not in unshown]
            text = _as_json(self.plan, tasks) if json else _as_table(self.plan, tasks, hidden, painter(self.outstream))
        self.outstream.write(text)
        wanted = set() if json or filters else set(selected)
        if theirs := [task.name for task in self.users_tasks if not task.subtask_of and task.name in wanted]:
            self.outstream.write("\n")
            super()._execute(*doits, theirs)
        problems = dict.fromkeys(str(task.problem) for task in tasks if task.stage in CHAIN and task.problem)
        return max((complain(problem, BAD_INPUT) for problem in problems), default=0)

"""What `list` and `info` print."""

import json
from collections.abc import Sequence

from modelkiln.cli.reporter import shown
from modelkiln.errors import human_size
from modelkiln.stages import CHAIN
from modelkiln.stages.step import FRESH
from modelkiln.stages.task import Plan, Task


def _worth_showing(task: Task) -> bool:
    """A model that cannot be read has tasks for every conceivable component, and only CHAIN is run unasked."""
    return (task.problem is None and task.stage in CHAIN) or bool(task.manifests_on_disk())


def as_json(tasks: Sequence[Task]) -> str:
    rows = [
        {"task": task.name, **task.status()._asdict(), "outputs": [str(output) for output in task.outputs]}
        for task in tasks
        if _worth_showing(task)
    ]
    return json.dumps(rows, indent=1) + "\n"


def _size(chain: Sequence[Task]) -> str:
    files = [output for task in chain if task.artifact == chain[-1].artifact for output in task.outputs]
    total = sum(file.stat().st_size for file in files if file.is_file())
    return human_size(total) if total else "-"


def as_table(plan: Plan, tasks: Sequence[Task]) -> str:
    wanted = {task.name for task in tasks}
    states: dict[str, str] = {}
    rows = [["task", *CHAIN, "size"]]
    notices: dict[str, None] = {}
    for last in plan.last_tasks:
        chain = last.chain()
        if not any(task.name in wanted for task in chain) or not any(map(_worth_showing, chain[1:])):
            continue
        for task in chain:
            states[task.name] = states.get(task.name) or task.status().state
            notices |= dict.fromkeys(plan.notices.get(task.name, ()))
        by_stage = {task.stage: states[task.name] for task in chain}
        rows.append([last.name, *(by_stage.get(stage, "-") for stage in CHAIN), _size(chain)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [" ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows]
    return "\n".join([*lines, *([""] if notices else []), *notices]) + "\n" if len(rows) > 1 else ""


def explanation(task: Task) -> tuple[str, bool]:
    """Why a task and those before it would run, and whether none would."""
    statuses = {each.name: each.status() for each in task.chain()}
    own, width = statuses[task.name], max(map(len, statuses))
    lines = [f"{task.name} is {own.state}" + ("" if own == FRESH else f": {own.reason}"), ""]
    for name, status in statuses.items():
        lines.append(f"  {name:{width}}  {status.state:7}  {'' if status == FRESH else status.reason}".rstrip())
    lines += ["", *(f"output: {shown(output)}" for output in task.outputs)]
    return "\n".join(lines) + "\n", all(status == FRESH for status in statuses.values())

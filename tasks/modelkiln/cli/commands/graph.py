"""Implements `graph`, which draws the tasks, coloured by state."""

import sys
from typing import Any

from doit.cmd_base import DoitCmdBase

from modelkiln.builder.task import Task
from modelkiln.cli import graph, words
from modelkiln.cli.commands.base import PlanningCommand, option
from modelkiln.cli.graph import nodes_of, page
from modelkiln.config.table import expand
from modelkiln.errors import KilnError

_BY_SUFFIX = {".mmd": "mermaid", ".mermaid": "mermaid", ".dot": "dot", ".gv": "dot", ".html": "html", ".htm": "html"}
_FORMATS = [(name, "") for name in dict.fromkeys(_BY_SUFFIX.values())]


class Graph(PlanningCommand, DoitCmdBase):
    doc_purpose = "draw the tasks by state, as Mermaid, DOT or an HTML page"
    doc_usage = "[TASK ...]"
    doc_description = "With no task named, draws each component at its default precision, and all else that is built."
    cmd_options = (
        option("format", str, None, "by default what the file's name says, or else mermaid", choices=_FORMATS),
        option("output", str, None, "the file to write, in place of standard output", short="o"),
    )

    def _worth_drawing(self) -> list[Task]:
        defaults = {task.name for task in self.plan.default_tasks if not task.problem}
        drawn = [
            task
            for name, task in self.plan.tasks.items()
            if name in defaults or (task.size if task.stage == "sample" else task.manifests_on_disk())
        ]
        if not drawn:
            self.plan.default_tasks[0].check()
        return drawn

    def _execute(self, format: str | None, output: str | None, pos_args: list[str]) -> Any:
        path = expand(output, words.typed_in()) if output else None
        implied = _BY_SUFFIX.get(path.suffix.lower()) if path else "mermaid"
        if (kind := format or implied) is None:
            raise KilnError(f"{output} names no format. End it in .html, .dot or .mmd, or give --format.")
        with self.reading():
            nodes = nodes_of(self.needed_by(self.select(pos_args)) if pos_args else self._worth_drawing(), self.scan)
            as_text = graph.as_dot if kind == "dot" else graph.as_mermaid
            drawing = (page.as_html(self.plan, nodes) if kind == "html" else as_text(nodes)).encode(errors="replace")
        if path is None:
            sys.stdout.buffer.write(drawing)
        else:
            path.write_bytes(drawing)
            print(f"Wrote {words.shown(path)}")
        return 0

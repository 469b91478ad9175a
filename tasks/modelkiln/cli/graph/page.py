"""Draws the graph as one HTML file that needs no network and runs no script."""

import base64
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from modelkiln.cli.graph import COLOURS, TaskNode
from modelkiln.plan import Plan, all_stages
from modelkiln.plan.inventory import built_engines
from modelkiln.stages import CALIBRATE, CHAIN, COMPARISONS, INCLUDE
from modelkiln.store import manifest
from modelkiln.util.wording import human_size, human_time

_WIDTH, _HEIGHT, _COLUMN, _ROW = 168, 50, 196, 60
_MOST_PICTURES = 6


def _drawing(nodes: Sequence[TaskNode]) -> dict[str, Any]:
    """Lays out a column for each stage and a row for each artifact. A task whose cell is taken goes below."""
    drawn = {*CHAIN, *(node.task.stage for node in nodes)}
    groups = [*zip(CHAIN[:2]), (CALIBRATE,), *zip(CHAIN[2:]), COMPARISONS, (INCLUDE,), ("sample", "bundle")]
    # A plugin's stage may need any other, so it has a column of its own at the end.
    groups += dict.fromkeys((stage.name,) for stage in all_stages() if not any(stage.name in group for group in groups))
    stages = [group for group in groups if drawn.intersection(group)]
    column_of = {stage: number for number, group in enumerate(stages) for stage in group}
    rows: list[dict[int, TaskNode]] = []
    row_of: dict[str, dict[int, TaskNode]] = {}
    for node in sorted(nodes, key=lambda node: column_of[node.task.stage]):
        column = column_of[node.task.stage]
        before = [row_of[earlier] for earlier in node.after if earlier in row_of]
        row = next((row for row in before if column not in row), {})
        if not row:
            rows.insert(max(map(rows.index, before), default=len(rows)) + 1, row)
        row[column] = node
        row_of[node.id] = row
    corners = {node.id: (1 + _COLUMN * x, 26 + _ROW * y) for y, row in enumerate(rows) for x, node in row.items()}
    edges = []
    for node in nodes:
        x2, y2 = corners[node.id]
        # A task of another model is in that model's drawing.
        for x1, y1 in (corners[earlier] for earlier in node.after if earlier in corners):
            # An edge stays level until the last gap, so that it crosses no box.
            gap = x2 - (_COLUMN - _WIDTH)
            bend = (gap + x2) / 2
            start, end = y1 + _HEIGHT / 2, y2 + _HEIGHT / 2
            edges.append(f"M{x1 + _WIDTH} {start}H{gap}C{bend} {start} {bend} {end} {x2} {end}")
    return {
        "headings": [(1 + _COLUMN * number, ", ".join(group)) for number, group in enumerate(stages)],
        "boxes": [(node, *corners[node.id]) for node in nodes],
        "edges": edges,
        "size": (_COLUMN * (len(stages) - 1) + _WIDTH + 2, _ROW * len(rows) + 20),
    }


def _pictures(folder: Path) -> Iterator[dict[str, Any]]:
    found = sorted(manifest.find(folder, "sample", ["*"]), key=lambda pair: -pair[0].stat().st_mtime)
    for path, record in found[:_MOST_PICTURES]:
        if not record.damage(folder):
            output = manifest.output_of(path)
            yield {
                "data": base64.b64encode(output.read_bytes()).decode(),
                "suffix": output.suffix,
                "prompt": record.inputs.get("prompt"),
                "seed": record.inputs.get("seed"),
                "at": time.strftime("%Y-%m-%d %H:%M", time.localtime(output.stat().st_mtime)),
            }


def _section(plan: Plan, model: str, nodes: Sequence[TaskNode]) -> dict[str, Any]:
    compiled = [node.task for node in nodes if node.task.stage == "compile"]
    return {
        "name": model,
        "sources": [source.text for source in plan.project.models[model].sources],
        "drawing": _drawing(nodes),
        "stale": [node for node in nodes if node.state == "stale"],
        "engines": [(task.artifact, engine) for task in compiled for engine in built_engines(plan, task)],
        "pictures": list(_pictures(plan.project.artifacts / model / "sample")),
    }


def as_html(plan: Plan, nodes: Sequence[TaskNode]) -> str:
    import jinja2

    names = dict.fromkeys(node.task.model for node in nodes)
    models = [_section(plan, name, [node for node in nodes if node.task.model == name]) for name in names]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"size": human_size, "time": human_time}
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        project=plan.project.folder.name,
        models=models,
        colours=COLOURS,
        counts=Counter(node.state for node in nodes),
        box=(_WIDTH, _HEIGHT),
        written=time.strftime("%Y-%m-%d %H:%M"),
    )

"""Draws the graph as one HTML file that needs no network and runs no script."""

import base64
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from modelkiln.cli.graph import COLOURS, Node
from modelkiln.plan import Plan
from modelkiln.plan.inventory import built_engines
from modelkiln.stages import CALIBRATE, CHAIN, COMPARISONS
from modelkiln.store import manifest
from modelkiln.util.units import human_size, human_time

_WIDTH, _HEIGHT, _COLUMN, _ROW = 168, 50, 196, 60
_MOST_PICTURES = 6


def _drawing(nodes: Sequence[Node]) -> dict[str, Any]:
    """Lays out a column for each stage and a row for each artifact. A task that finds its place taken goes below."""
    groups = [*zip(CHAIN[:2]), (CALIBRATE,), *zip(CHAIN[2:]), COMPARISONS]
    groups.append(tuple({node.task.stage for node in nodes}.difference(*groups)))
    stages = [group for group in groups if {*CHAIN, *(node.task.stage for node in nodes)}.intersection(group)]
    column = {stage: number for number, group in enumerate(stages) for stage in group}
    rows: list[dict[int, Node]] = []
    row_of: dict[str, dict[int, Node]] = {}
    for node in sorted(nodes, key=lambda node: column[node.task.stage]):
        place = column[node.task.stage]
        before = [row_of[earlier] for earlier in node.after if earlier in row_of]
        if (row := next((each for each in before if place not in each), None)) is None:
            below = max((n for n, each in enumerate(rows) if any(each is other for other in before)), default=len(rows))
            rows.insert(below + 1, row := {})
        row[place], row_of[node.id] = node, row
    corners = {node.id: (1 + _COLUMN * x, 26 + _ROW * y) for y, row in enumerate(rows) for x, node in row.items()}
    edges = []
    for node in nodes:
        x2, y2 = corners[node.id]
        for x1, y1 in (corners[earlier] for earlier in node.after):
            # Level until the last gap, so that it crosses no box.
            gap, middle = x2 - (_COLUMN - _WIDTH), _HEIGHT / 2
            bend = (gap + x2) / 2
            edges.append(
                f"M{x1 + _WIDTH} {y1 + middle}H{gap}C{bend} {y1 + middle} {bend} {y2 + middle} {x2} {y2 + middle}"
            )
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
            data = base64.b64encode((output := manifest.output_of(path)).read_bytes()).decode()
            written = time.strftime("%Y-%m-%d %H:%M", time.localtime(output.stat().st_mtime))
            yield {
                "data": data,
                "is_video": output.suffix == ".mp4",
                "prompt": record.inputs.get("prompt"),
                "seed": record.inputs.get("seed"),
                "at": written,
            }


def as_html(plan: Plan, nodes: Sequence[Node]) -> str:
    import jinja2

    models = []
    for name in dict.fromkeys(node.task.model for node in nodes):
        own = [node for node in nodes if node.task.model == name]
        compiled = [node.task for node in own if node.task.stage == "compile"]
        models.append(
            {
                "name": name,
                "sources": [source.text for source in plan.project.models[name].sources],
                "drawing": _drawing(own),
                "stale": [node for node in own if node.state == "stale"],
                "engines": [(task.artifact, engine) for task in compiled for engine in built_engines(plan, task)],
                "pictures": list(_pictures(plan.project.artifacts / name / "sample")),
            }
        )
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

"""Writes the graph for Mermaid and for Graphviz."""

import re
from collections.abc import Sequence

from modelkiln.cli.graph import COLOURS, TaskNode


def as_mermaid(nodes: Sequence[TaskNode]) -> str:
    def quoted(text: str) -> str:
        return re.sub(r"[^\w :/.,+-]", lambda match: f"#{ord(match[0])};", text)

    captions = {node.id: node.caption.replace(" ", "\N{NO-BREAK SPACE}") for node in nodes}
    lines = [f'{node.id}["{quoted(node.task.name)}<br>{captions[node.id]}"]:::{node.state}' for node in nodes]
    lines += [f"{earlier} --> {node.id}" for node in nodes for earlier in node.after]
    lines += [f"classDef {state} fill:{fill},stroke:{line},color:#111" for state, (fill, line) in COLOURS.items()]
    return "flowchart LR\n" + "".join(f"    {line}\n" for line in lines)


def as_dot(nodes: Sequence[TaskNode]) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'

    lines = ["rankdir=LR", 'node [shape=box, style="filled,rounded", fontname="sans-serif"]']
    for node in nodes:
        fill, line = COLOURS[node.state]
        label = quoted(f"{node.task.name}\n{node.caption}")
        lines.append(f'{node.id} [label={label}, tooltip={quoted(node.reason)}, fillcolor="{fill}", color="{line}"]')
    lines += [f"{earlier} -> {node.id}" for node in nodes for earlier in node.after]
    return "digraph modelkiln {\n" + "".join(f"    {line};\n" for line in lines) + "}\n"

"""Cuts an optimized graph at its blocks into a chain, in which equal blocks are one piece."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from modelkiln.graph.split.flow import Flow
from modelkiln.graph.split.groups import find_groups
from modelkiln.graph.split.pieces import Cut
from modelkiln.graph.split.sizes import Sizes, origins_of
from modelkiln.store.chain import Chain, Link, Piece
from modelkiln.util.values import Shapes


class SplitGraph(NamedTuple):
    chain: Chain
    graphs: Sequence[ir.Model]
    """There is one for each of the chain's pieces."""
    tensor_bytes: Mapping[str, int]
    """This gives the size of each weight, and of each tensor that a link takes or gives if the shapes are known."""


def _profile(value: Any, corners: Sequence[Sizes]) -> list[list[int]]:
    shapes = [corner.shape(value) for corner in corners]
    return [list(map(min, *shapes)), shapes[1], list(map(max, *shapes))]


def _kept_for(cut: Cut, earlier: dict[Any, dict[str, list[str]]]) -> dict[str, list[str]]:
    """Returns the graph's inputs that a cut's results depend on, and notes them in `earlier`."""
    values, shapes = set[str](), set[str]()
    for value in cut.inputs:
        if value in earlier:
            values.update(earlier[value]["values"])
            shapes.update(earlier[value]["shapes"])
        else:
            assert value.is_graph_input()
            (values if value in cut.read else shapes).add(value.name)
    found = {"values": sorted(values), "shapes": sorted(shapes - values)}
    earlier |= dict.fromkeys(cut.outputs, found)
    return found


def _names(values: Any) -> list[str]:
    return [value.name for value in values]


def split(model: ir.Model, shapes: Shapes, suffix: str) -> SplitGraph:
    """Takes each input's min, opt and max shape, or none for engines of any size. Each file's name gets the suffix."""
    flow = Flow(model.graph)
    groups = find_groups(flow)
    cuts = [Cut(flow, group.nodes) for group in groups]
    crossing = {*model.graph.outputs, *(value for cut in cuts for value in cut.inputs)}
    profiles: dict[Any, list[list[int]]] = {}
    if shapes:
        origins = origins_of(flow)
        corners = [Sizes(flow, origins, {name: own[index] for name, own in shapes.items()}) for index in range(3)]
        profiles = {value: _profile(value, corners) for value in crossing}
    numbers: dict[object, int] = {}
    pieces, graphs, links, dependencies = list[Piece](), list[ir.Model](), list[Link](), dict[Any, Any]()
    for group, cut in zip(groups, cuts, strict=True):
        cut.outputs = [value for value in cut.results() if value in crossing]
        if not cut.outputs:  # They were only measured, and another tensor has told their sizes.
            continue
        own = [profiles[value] for value in cut.inputs if shapes]
        number = numbers.setdefault((cut.fingerprint(), str(own)), len(pieces))
        if number == len(pieces):
            graphs.append(cut.model(model))
            inputs, outputs = _names(graphs[-1].graph.inputs)[: len(cut.inputs)], _names(graphs[-1].graph.outputs)
            sized = dict(zip(inputs, own, strict=False))
            pieces.append(Piece(f"piece{number}{suffix}", inputs, _names(cut.weights), outputs, sized))
        kept_for = _kept_for(cut, dependencies) if group.is_kept else None
        links.append(Link(number, _names(cut.inputs), _names(cut.weights), _names(cut.outputs), kept_for))
    sizes = {value.name: math.ceil(math.prod(most) * value.dtype.itemsize) for value, (*_, most) in profiles.items()}
    sizes |= {weight.name: weight.const_value.nbytes for cut in cuts for weight in cut.weights}
    return SplitGraph(Chain(_names(model.graph.inputs), _names(model.graph.outputs), pieces, links), graphs, sizes)

"""Divides a graph's nodes into the groups that are run as one link each."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.graph.split.blocks import block_of, find_blocks, role_of, scope_of, segments
from modelkiln.graph.split.flow import Flow, is_weight


class Group(NamedTuple):
    nodes: list[Any]
    is_kept: bool


class _Place(NamedTuple):
    """Says in which of the graph's segments a node lies. The first is the one before any block."""

    segment: int
    block: str | None


_HEAD = _Place(0, None)


def _places(flow: Flow, blocks: Collection[str]) -> dict[Any, _Place]:
    labels, by_scope = {}, dict[str, str | None]()
    for node, weights in flow.weights.items():
        if "/" in node.name:
            if (scope := scope_of(node)) not in by_scope:
                by_scope[scope] = block_of(scope, blocks)
            labels[node] = by_scope[scope]
        else:  # A node that the optimizer made may not be named after a module.
            labels[node] = block_of(weights[0].name, blocks) if weights else None
    found: dict[Any, _Place] = {}
    for index, (block, nodes) in enumerate(segments(labels)):
        found |= dict.fromkeys(nodes, _Place(index + 1, block) if index or block else _HEAD)
    return found


def _steady(flow: Flow, blocks: Collection[str]) -> set[Any]:
    """Returns the nodes that do not depend on the latents, and whose counterparts in other blocks do not either.

    A prompt that is mixed with the latents from block to block has not met them in the first. That block stays equal.
    """
    roles = {node: role_of(flow.weights[node][0].name, blocks) for node in flow.sources if flow.is_layer(node)}
    busy = {role for node, role in roles.items() if flow.inputs[node] & flow.latents}
    found = set()
    for node, sources in flow.sources.items():
        is_result = any(value.is_graph_output() for value in node.outputs)
        is_free = not (is_result or flow.inputs[node] & flow.latents or roles.get(node) in busy)
        if is_free and all(source in found for source in sources):
            found.add(node)
    return found


def _goes_on(node: Any, source: Any) -> bool:
    return node.op_type == "Split" or scope_of(node) == scope_of(source)


def _kept(flow: Flow, places: Mapping[Any, _Place], blocks: Collection[str]) -> set[Any]:
    """Returns the steady layers, and what they follow. Other steady nodes read few weights, and may give much."""
    steady, layers = _steady(flow, blocks), set[Any]()
    mixed = {place for node, place in places.items() if node not in steady}
    for node in filter(steady.__contains__, flow.sources):
        # A layer goes on to add its bias, and a merged one to divide its result.
        if flow.is_layer(node) or any(_goes_on(node, source) for source in layers.intersection(flow.sources[node])):
            layers.add(node)
    whole_blocks = {node for node in steady if places[node].block and places[node] not in mixed}
    return flow.with_sources(layers | whole_blocks)


def _shared(flow: Flow, nodes: Sequence[Any], places: Mapping[Any, _Place]) -> set[Any]:
    """Returns those of these nodes by which a first block prepares something for the later ones, such as a mask."""
    late, found = set[Any](), set()
    for node in nodes:
        if (flow.is_layer(node) and places[node].block) or late.intersection(flow.sources[node]):
            late.add(node)
        for source in flow.sources[node] if places[node].block else ():
            if source not in late and places[source].block and places[source] != places[node]:
                found.add(source)
    return flow.with_sources(found.intersection(nodes))


def _kept_groups(flow: Flow, kept: set[Any], places: Mapping[Any, _Place]) -> list[Group]:
    """Groups kept nodes by their block and by the inputs that they depend on, in an order in which they can run."""
    nodes, readers = [node for node in flow.sources if node in kept], defaultdict(list)
    shared, segment = _shared(flow, nodes, places), dict[Any, int]()
    for node, sources in flow.sources.items():
        for source in sources:
            readers[source].append(node)
    for node in nodes:
        # What lies outside the blocks joins the head where it can, as each group is one more engine to compile.
        is_outside = node in shared or not places[node].block
        is_early = is_outside and not any(segment[source] for source in flow.sources[node])
        segment[node] = 0 if is_early else places[node].segment
    keys: dict[Any, tuple[int, frozenset[Any]] | None] = {}
    for node in reversed(nodes):
        key, *others = {keys.get(reader) for reader in readers[node]} or [None]
        joins_its_readers = key and not others and key[0] == segment[node]
        keys[node] = key if joins_its_readers else (segment[node], flow.inputs[node])
    groups: dict[Any, list[Any]] = defaultdict(list)
    for node in nodes:
        groups[keys[node]].append(node)
    return [Group(groups[key], True) for key in sorted(groups, key=lambda key: (key[0], len(key[1])))]


def find_groups(flow: Flow) -> list[Group]:
    """Returns the groups whose results are kept, and then the others, each after those that it reads."""
    blocks = find_blocks(list(filter(is_weight, flow.graph.initializers.values())))
    places = _places(flow, blocks)
    kept = _kept(flow, places, blocks) if blocks else set()
    others = [node for node in flow.sources if node not in kept]
    shared, groups = _shared(flow, others, places), defaultdict(list)
    for node in others:
        groups[0 if node in shared else places[node].segment].append(node)
    return [*_kept_groups(flow, kept, places), *(Group(groups[segment], False) for segment in sorted(groups))]

"""Finds a set of strings at every position of a vector of codes at once."""

from collections.abc import Mapping

from modelkiln.graph.tokenizer import vectors
from modelkiln.graph.tokenizer.graph import Value
from modelkiln.graph.tokenizer.stream import PAIR_STRIDE, PROMPT_END

NO_MATCH = -1


class Trie:
    """Maps strings to numbers, in tables that a graph can walk."""

    def __init__(self, entries: Mapping[str, int]) -> None:
        self._edges: dict[int, int] = {}
        node_values = {}
        for key, value in entries.items():
            node = 0
            for character in key:
                node = self._edges.setdefault(node * PAIR_STRIDE + ord(character), len(self._edges) + 1)
            node_values[node] = value
        # The spare last element is what index NO_MATCH finds.
        self._values = [node_values.get(node, NO_MATCH) for node in range(len(self._edges) + 2)]

    def longest_match(self, code: Value) -> tuple[Value, Value]:
        """Returns the value and the length of the longest key that starts at each position (NO_MATCH and 0)."""

        def descend(depth: Value, node: Value, ahead: Value, value: Value, length: Value) -> tuple[Value, list[Value]]:
            go_on, node, ahead, found = self._step(node, ahead)
            is_key = found > NO_MATCH
            return go_on, [node, ahead, is_key.choose(found, value), is_key.choose(depth + 1, length)]

        zeros = vectors.filled(vectors.size(code), 0)
        *_, value, length = code.graph.loop(descend, [zeros, code, zeros + NO_MATCH, zeros])
        return value, length

    def all_matches(self, code: Value) -> Value:
        """Gives, at [length - 1, position], the value of the key of that length that starts there."""

        def descend(_: Value, node: Value, ahead: Value) -> tuple[Value, list[Value]]:
            go_on, *results = self._step(node, ahead)
            return go_on, results

        return code.graph.loop(descend, [vectors.filled(vectors.size(code), 0), code])[-1]

    def _step(self, node: Value, ahead: Value) -> tuple[Value, Value, Value, Value]:
        child = vectors.look_up(self._edges, node * PAIR_STRIDE + ahead, NO_MATCH)
        go_on = vectors.largest(child) > NO_MATCH
        return go_on, child, vectors.following(ahead, PROMPT_END), vectors.take(self._values, child)


def scan(length: Value) -> Value:
    """Returns a mask of the positions where a left-to-right scan stops, if it consumes `length` at each."""
    return vectors.visited((vectors.indices(length) + length).op("Min", vectors.size(length) - 1), 0)

"""Holds operations on int64 vectors and boolean masks that ONNX has no single operator for."""

from collections.abc import Iterable, Mapping

import numpy as np

from modelkiln.graph.tokenizer.graph import ML_DOMAIN, Operand, Value

_TO_THE_END = 2**62


def size(vector: Value) -> Value:
    return vector.op("Size")


def count_up_to(limit: Value) -> Value:
    return limit.graph.op("Range", 0, limit, 1)


def indices(vector: Value) -> Value:
    return count_up_to(size(vector))


def filled(length: Value, value: int) -> Value:
    return length.graph.op("Expand", value, length.as_column())


def largest(vector: Value) -> Value:
    return vector.op("ReduceMax", keepdims=0)


def true_indices(mask: Value) -> Value:
    return mask.op("NonZero").op("Reshape", [-1])


def running_sum(vector: Value) -> Value:
    return vector.op("CumSum", 0)


def sum_before(vector: Value) -> Value:
    return vector.op("CumSum", 0, exclusive=1)


def preceding(vector: Value, fill: int) -> Value:
    """Returns each element's left neighbour."""
    return vector.graph.op("Concat", [fill], vector, axis=0).op("Slice", [0], [-1])


def following(vector: Value, fill: int) -> Value:
    """Returns each element's right neighbour."""
    return vector.op("Concat", [fill], axis=0).op("Slice", [1], [_TO_THE_END])


def latest_true(mask: Value) -> Value:
    """Returns the index of the nearest true element at or before each one, or -1."""
    return mask.graph.op("Concat", [-1], true_indices(mask), axis=0)[running_sum(mask.as_int())]


def next_true(mask: Value) -> Value:
    """Returns the index of the nearest true element after each one, or the length."""
    return true_indices(mask).op("Concat", size(mask).as_column(), axis=0)[running_sum(mask.as_int())]


def sum_in_group(vector: Value, starts_group: Value) -> Value:
    """Returns a running sum that begins anew with each group."""
    return running_sum(vector) - sum_before(vector)[latest_true(starts_group)]


def repeat(counts: Value) -> tuple[Value, Value]:
    """Returns, for `counts[i]` copies of each i, the i and the number of the copy."""
    ends = running_sum(counts)
    total = ends[-1]
    ending_here = filled(total + 1, 0).op("ScatterElements", ends, filled(size(ends), 1), reduction="add")
    owner = running_sum(ending_here).op("Slice", [0], [-1])
    return owner, count_up_to(total) - (ends - counts)[owner]


def visited(hop: Value, origin: Operand) -> Value:
    """Returns a mask of the indices met on the way from `origin` through `hop`, which ends by pointing to itself.

    Each step doubles the hops, so a long text needs few steps.
    """

    def double(_: Value, seen: Value, reach: Value) -> tuple[Value, list[Value]]:
        now_seen = seen.op("ScatterElements", reach, seen, reduction="max")
        return largest((now_seen > seen).as_int()) > 0, [now_seen, reach[reach]]

    return hop.graph.loop(double, [indices(hop).equals(origin).as_int(), hop])[0] > 0


def take(table: Iterable[int], index: Value) -> Value:
    return index.graph.constant(np.fromiter(table, np.int32))[index].as_int()


def look_up(table: Mapping[int, int], key: Value, default: int) -> Value:
    # The operator refuses an empty table.
    entries = table or {0: default}
    return key.op(
        "LabelEncoder",
        domain=ML_DOMAIN,
        keys_int64s=list(entries),
        values_int64s=list(entries.values()),
        default_int64=default,
    )


def is_one_of(members: Iterable[int], key: Value) -> Value:
    """Tests membership of a set of small non-negative numbers, such as code points."""
    listed = np.fromiter(members, np.int64)
    flags = np.zeros(listed.max(initial=0) + 2, bool)
    flags[listed] = True
    return key.graph.constant(flags)[key.op("Clip", 0, len(flags) - 1)]

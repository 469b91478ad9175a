"""Applies Unicode's normalization form C."""

from modelkiln.graph.tokenizer import unicode_tables, vectors
from modelkiln.graph.tokenizer.graph import Value
from modelkiln.graph.tokenizer.stream import PAIR_STRIDE, Stream


def normalize(stream: Stream) -> Stream:
    """Decomposes the text, puts the marks in order, and composes."""
    decomposed, offset = stream.translate(unicode_tables.decompositions())
    order = _canonical_order(decomposed.code)
    # A symbol's weight is the number of original characters that it uses up; transformers aligns by it.
    weight = offset.equals(0).as_int()
    code, weight = stream.code.graph.loop(_compose_once, [decomposed.code[order], weight[order]])
    return stream[vectors.sum_before(weight) - weight.equals(0).as_int()].with_code(code)


def _combining_class(code: Value) -> Value:
    return vectors.look_up(unicode_tables.combining_classes(), code, 0)


def _canonical_order(code: Value) -> Value:
    mark_class = _combining_class(code)
    key = vectors.running_sum(mark_class.equals(0).as_int()) * 256 + mark_class
    # TopK is a stable sort.
    return code.graph.multi_op("TopK", 2, key, key.op("Shape"), largest=0)[1]


def _compose_once(_: Value, code: Value, weight: Value) -> tuple[Value, list[Value]]:
    """Has each base character absorb the first mark that it can."""
    mark_class = _combining_class(code)
    previous_class = vectors.preceding(mark_class, 0)
    # Before the first base this is -1, which finds the last PROMPT_END and so composes with nothing.
    base = vectors.preceding(vectors.latest_true(mark_class.equals(0)), -1)
    pairs = {left * PAIR_STRIDE + right: both for (left, right), both in unicode_tables.compositions().items()}
    composite = vectors.look_up(pairs, code[base] * PAIR_STRIDE + code, 0)

    follows_base = previous_class.equals(0)
    can_compose = (composite > 0) & (follows_base | (previous_class < mark_class))
    is_absorbed = can_compose & vectors.sum_in_group(can_compose.as_int(), follows_base).equals(1)

    absorbed, kept = vectors.true_indices(is_absorbed), vectors.true_indices(~is_absorbed)
    code = code.op("ScatterElements", base[absorbed], composite[absorbed])
    weight = weight.op("ScatterElements", base[absorbed], weight[absorbed], reduction="add")
    return vectors.size(absorbed) > 0, [code[kept], weight[kept]]

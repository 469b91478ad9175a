"""Applies the unigram model, which cuts each word into the pieces with the best total score."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from modelkiln.graph.tokenizer import trie, vectors
from modelkiln.graph.tokenizer.graph import Value
from modelkiln.graph.tokenizer.stream import FIRST_TOKEN, Stream

WORD_MARK = "▁"
_UNKNOWN_PENALTY = 10.0
_IMPOSSIBLE = -1e30


def word_starts(stream: Stream) -> Value:
    return stream.code.equals(ord(WORD_MARK)) | ~stream.is_text


def encode(stream: Stream, pieces: Sequence[tuple[str, float]], unknown_id: int) -> Stream:
    graph = stream.code.graph
    position = vectors.indices(stream.code)
    last = vectors.size(position) - 1
    backwards = last - position

    # Matching reversed pieces on reversed text gives, at [position, length - 1], the piece that ends there.
    usable = {text[::-1]: id_ for id_, (text, _) in enumerate(pieces) if text and WORD_MARK not in text[1:]}
    piece = trie.Trie(usable).all_matches(stream.code[backwards]).op("Transpose", perm=[1, 0])[backwards]
    # float64, as in transformers: float32 would break the ties in "......" or "1000000" differently.
    scores = [score for _, score in pieces]
    is_one_character = vectors.count_up_to(piece.op("Shape")[1]).equals(0)
    score = (piece > trie.NO_MATCH).choose(
        graph.constant(np.array(scores, np.float64))[piece],
        is_one_character.choose(min(scores) - _UNKNOWN_PENALTY, _IMPOSSIBLE),
    )

    starts_word = word_starts(stream)
    extra_length = _best_last_pieces(score, starts_word)
    piece_before = position - extra_length - 1
    ends_piece = vectors.visited((piece_before < 0).choose(position, piece_before), last)

    best_piece = piece.op("GatherElements", extra_length.as_column(), axis=1).op("Reshape", [-1])
    token = (best_piece > trie.NO_MATCH).choose(best_piece, unknown_id) + FIRST_TOKEN
    code = stream.is_text.choose(token, stream.code)[vectors.true_indices(ends_piece)]
    first = vectors.true_indices(vectors.preceding(ends_piece, True))

    is_unknown = code.equals(FIRST_TOKEN + unknown_id)
    continues_unknown = is_unknown & vectors.preceding(is_unknown, False) & ~starts_word[first]
    return stream.fuse_from(first).with_code(code).fuse(~continues_unknown)


def _best_last_pieces(score: Value, starts_word: Value) -> Value:
    """Runs Viterbi's forward pass: it gives each position the length, less one, of the best piece to end there.

    The text is cut into lanes as long as the longest word, and they advance side by side, each from the
    start of its first word. So the steps grow with that word, and the memory only with the text.
    """
    graph = score.graph
    position = vectors.indices(starts_word)
    total = vectors.size(position)
    word_start = vectors.latest_true(starts_word)
    lane_length = vectors.largest(position - word_start) + 1
    lane_start = word_start[graph.op("Range", 0, total, lane_length)]
    lane = position // lane_length
    step_reached = position - lane_start[lane]
    last, resets = total - 1, starts_word.as_column()

    def advance(step: Value, recent_totals: Value) -> tuple[Value, list[Value]]:
        here = (lane_start + step).op("Min", last)
        recent_totals = resets[here].choose(0.0, recent_totals)
        candidates = recent_totals + score[here]
        # Of equal totals, the one with the longest last piece wins.
        choice = candidates.op("ArgMax", axis=1, keepdims=0, select_last_index=1)
        older_totals = recent_totals.op("Slice", [0], [-1], [1])
        return graph.constant(True), [candidates.op("ReduceMax", [1]).op("Concat", older_totals, axis=1), choice]

    no_totals = graph.op("Expand", 0.0, score[lane_start].op("Shape"))
    steps = vectors.largest(step_reached) + 1
    _, choices = graph.loop(advance, [no_totals], max_steps=steps, state_type=TensorProto.DOUBLE)
    return choices.op("Reshape", [-1])[step_reached * vectors.size(lane_start) + lane]

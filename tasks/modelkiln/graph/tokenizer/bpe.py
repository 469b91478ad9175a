"""Byte-pair encodes every word of a batch at once."""

import json
from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from modelkiln.graph.tokenizer import utf8, vectors
from modelkiln.graph.tokenizer.graph import Value
from modelkiln.graph.tokenizer.stream import FIRST_TOKEN, PAIR_STRIDE, Stream

# Bytes read beyond the most that could fit. A merge sways only its neighbours, so those further on are
# dropped: merging an endless word would take quadratic time.
_LOOKAHEAD_BYTES = 2048


def encode(stream: Stream, word: Value, backend: Tokenizer, max_tokens: int) -> Stream:
    """Turns the text into tokens. Neighbours with the same number in `word` are one word."""
    model = json.loads(backend.to_str())["model"]
    vocabulary: dict[str, int] = model["vocab"]

    stream, source = utf8.encode(stream)
    budget = max_tokens * max(map(len, vocabulary)) + _LOOKAHEAD_BYTES
    kept = vectors.true_indices(stream.truncate(stream.is_text.as_int(), budget))
    stream, word = stream[kept], word[source[kept]]

    unknown_id, letters = backend.token_to_id(model["unk_token"]) or 0, bytes_to_unicode()
    byte_codes = [
        FIRST_TOKEN + vocabulary.get(letters[byte] + suffix, unknown_id)
        for suffix in ("", model["end_of_word_suffix"])
        for byte in range(256)
    ]
    ends_word = ~word.equals(vectors.following(word, -1))
    byte_code = vectors.take(byte_codes, stream.code % 256 + ends_word.as_int() * 256)
    codes = {token: FIRST_TOKEN + id_ for token, id_ in vocabulary.items()}
    merges = [(codes[left], codes[right], codes[left + right]) for left, right in model["merges"]]
    code, first_byte = _merge(stream.is_text.choose(byte_code, stream.code), word, merges)
    return stream.fuse_from(first_byte).with_code(code)


def _merge(code: Value, word: Value, merges: Sequence[tuple[int, int, int]]) -> tuple[Value, Value]:
    """Returns the codes once nothing more merges, and the index at which each began."""
    ranks = {left * PAIR_STRIDE + right: rank for rank, (left, right, _) in enumerate(merges)}
    no_merge = len(merges)
    in_training_order = _is_in_training_order(merges, ranks)
    word_count = word[-1] + 1

    def merge_best_pairs(_: Value, code: Value, origin: Value) -> tuple[Value, list[Value]]:
        owner = word[origin]
        ends_word = ~owner.equals(vectors.following(owner, -1))
        pair = code * PAIR_STRIDE + vectors.following(code, 0)
        rank = ends_word.choose(no_merge, vectors.look_up(ranks, pair, no_merge))
        best_rank = vectors.filled(word_count, no_merge).op("ScatterElements", owner, rank, reduction="min")
        is_best = rank.equals(best_rank[owner]) & (rank < no_merge)
        if in_training_order:
            # All of a word's best pairs, but only every other one where they overlap, as in "aaa".
            merges_now = ((vectors.indices(code) - vectors.latest_true(~is_best)) % 2).equals(1)
        else:
            starts_word = vectors.preceding(ends_word, True)
            merges_now = is_best & vectors.sum_in_group(is_best.as_int(), starts_word).equals(1)
        code = merges_now.choose(vectors.take([*(merged for *_, merged in merges), 0], rank), code)
        kept = vectors.true_indices(~vectors.preceding(merges_now, False))
        return vectors.size(kept) < vectors.size(code), [code[kept], origin[kept]]

    code, origin = code.graph.loop(merge_best_pairs, [code, vectors.indices(code)])
    return code, origin


def _is_in_training_order(merges: Sequence[tuple[int, int, int]], ranks: Mapping[int, int]) -> bool:
    """Says whether no merge can make a pair that outranks it."""
    made_at = {merged: rank for rank, (_, _, merged) in enumerate(merges)}
    return all(
        ranks[left * PAIR_STRIDE + right] > max(made_at.get(left, -1), made_at.get(right, -1))
        for left, right, _ in merges
    )

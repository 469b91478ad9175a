"""Splits text into words as CLIP does. Byte-pair encoding then turns them into tokens."""

from tokenizers import Tokenizer

from modelkiln.graph.tokenizer import added_tokens, bpe, trie, unicode_tables, vectors
from modelkiln.graph.tokenizer.graph import Value
from modelkiln.graph.tokenizer.stream import PAIR_STRIDE, Stream


def _nfc(stream: Stream) -> Stream:
    """Applies Unicode's normalization form C: it decomposes, puts the marks in order, and composes."""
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


_SPACE = ord(" ")
_CONTRACTIONS = ("'s", "'t", "'re", "'ve", "'m", "'ll", "'d")
# A marker that is typed in capitals is no special token. It ends a word, and is cut where letters meet signs.
_MARKERS = ("<|startoftext|>", "<|endoftext|>")
_IS_CONTRACTION, _IS_MARKER = 0, 1


def tokenize(stream: Stream, backend: Tokenizer, max_tokens: int) -> Stream:
    stream = added_tokens.extract_and_normalize(stream, backend, _normalize)
    starts_word = _word_starts(stream)
    kept = vectors.true_indices(~stream.code.equals(_SPACE))
    word = vectors.running_sum(starts_word.as_int())
    return bpe.encode(stream[kept], word[kept], backend, max_tokens)


def _normalize(stream: Stream) -> Stream:
    table = unicode_tables.lower_case() | dict.fromkeys(unicode_tables.white_space(), " ")
    stream, _ = _nfc(stream).translate(table)
    is_space = stream.code.equals(_SPACE)
    return stream[vectors.true_indices(~(is_space & vectors.following(is_space, False)))]


def _word_starts(stream: Stream) -> Value:
    """Finds where words start. A word is a contraction, a run of letters, one digit, or a run of other signs."""
    code = stream.code
    is_letter = vectors.is_one_of(unicode_tables.matching(r"\p{L}"), code)
    is_digit = vectors.is_one_of(unicode_tables.matching(r"\p{N}"), code)
    stands_alone = is_digit | code.equals(_SPACE) | ~stream.is_text
    starts_run = (
        stands_alone | vectors.preceding(stands_alone, True) | is_letter.op("Xor", vectors.preceding(is_letter, False))
    )
    run_length = vectors.next_true(starts_run) - vectors.indices(code)

    literals = dict.fromkeys(_CONTRACTIONS, _IS_CONTRACTION) | dict.fromkeys(_MARKERS, _IS_MARKER)
    literal, literal_length = trie.Trie(literals).longest_match(code)
    starts_match = trie.scan((literal_length > 0).choose(literal_length, run_length))
    in_marker = literal[vectors.latest_true(starts_match)].equals(_IS_MARKER)
    return starts_match | (in_marker & starts_run)

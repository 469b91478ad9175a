"""Splits text into words as CLIP does. Byte-pair encoding then turns them into tokens."""

from tokenizers import Tokenizer

from modelkiln.graph.tokenizer import added_tokens, bpe, nfc, trie, unicode_tables, vectors
from modelkiln.graph.tokenizer.graph import Value
from modelkiln.graph.tokenizer.stream import Stream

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
    stream, _ = nfc.normalize(stream).translate(table)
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

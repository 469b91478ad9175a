"""Finds special tokens and added ones, such as those of textual inversion."""

from collections.abc import Callable, Mapping

from tokenizers import AddedToken, Tokenizer

from modelkiln.graph.tokenizer import trie, unicode_tables, vectors
from modelkiln.graph.tokenizer.graph import Value
from modelkiln.graph.tokenizer.stream import FIRST_TOKEN, PROMPT_END, Stream


def extract_and_normalize(stream: Stream, backend: Tokenizer, normalize: Callable[[Stream], Stream]) -> Stream:
    """Finds some added tokens in the text as typed, normalizes it, and then finds the others."""
    tokens: dict[int, AddedToken] = dict(sorted(backend.get_added_tokens_decoder().items()))
    as_typed = {token.content: id_ for id_, token in tokens.items() if not token.normalized}
    spell = backend.normalizer.normalize_str if backend.normalizer else str
    normalized: dict[str, int] = {}
    for id_, token in tokens.items():
        if token.normalized and (spelling := spell(token.content)):
            normalized.setdefault(spelling, id_)
    return _extract(normalize(_extract(stream, as_typed, tokens)), normalized, tokens)


def _extract(stream: Stream, ids: Mapping[str, int], tokens: Mapping[int, AddedToken]) -> Stream:
    if not ids:
        return stream

    def codes_with(option: str) -> dict[int, int]:
        return {FIRST_TOKEN + id_: 1 for id_ in ids.values() if getattr(tokens[id_], option)}

    found, length = trie.Trie(ids).longest_match(stream.code)
    token_code = found + FIRST_TOKEN
    is_match = (length > 0) & trie.scan(length.op("Max", 1))
    position = vectors.indices(length)
    if whole_words := codes_with("single_word"):
        in_word = vectors.is_one_of(unicode_tables.word_characters(), stream.code)
        touches_word = vectors.preceding(in_word, False) | in_word[position + length]
        is_match = is_match & ~(touches_word & _is_listed(whole_words, token_code))

    match_end = is_match.choose(position + length, 0)[vectors.latest_true(is_match)]
    stream = stream.with_code(is_match.choose(token_code, stream.code))
    stream = stream.fuse(is_match | (position >= match_end))
    if strip_right := codes_with("rstrip"):
        stream = _absorb_space_after(stream, strip_right)
    if strip_left := codes_with("lstrip"):
        stream = _absorb_space_before(stream, strip_left)
    return stream


def _absorb_space_after(stream: Stream, codes: Mapping[int, int]) -> Stream:
    is_space = vectors.is_one_of(unicode_tables.white_space(), stream.code)
    neighbour = stream.code[vectors.latest_true(~is_space)]
    return stream.fuse(~(is_space & _is_listed(codes, neighbour)))


def _absorb_space_before(stream: Stream, codes: Mapping[int, int]) -> Stream:
    is_space = vectors.is_one_of(unicode_tables.white_space(), stream.code)
    neighbour = stream.code.op("Concat", [PROMPT_END], axis=0)[vectors.next_true(~is_space)]
    is_absorbed = is_space & _is_listed(codes, neighbour)
    stream = stream.with_code(is_absorbed.choose(neighbour, stream.code))
    return stream.fuse(~vectors.preceding(is_absorbed, False))


def _is_listed(codes: Mapping[int, int], code: Value) -> Value:
    return vectors.look_up(codes, code, 0) > 0

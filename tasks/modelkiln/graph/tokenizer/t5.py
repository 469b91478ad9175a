"""Splits text into words as T5 does. The unigram model then turns them into tokens."""

import base64
import json
from pathlib import Path

from tokenizers import Tokenizer

from modelkiln.graph.tokenizer import added_tokens, charsmap, unicode_tables, unigram, vectors
from modelkiln.graph.tokenizer.folder import damaged
from modelkiln.graph.tokenizer.stream import Stream


def tokenize(stream: Stream, backend: Tokenizer, max_tokens: int, folder: Path) -> Stream:
    description = json.loads(backend.to_str())

    def normalize(text: Stream) -> Stream:
        if not description["normalizer"]:
            return text
        try:
            rules = charsmap.read_rules(base64.b64decode(description["normalizer"]["precompiled_charsmap"]))
        except (IndexError, ValueError) as error:
            raise damaged(folder, "its character map cannot be read") from error
        return charsmap.normalize(text, rules)

    stream = _mark_words(added_tokens.extract_and_normalize(stream, backend, normalize))
    # Every word gives at least one token.
    is_within_reach = stream.truncate(unigram.word_starts(stream).as_int(), max_tokens)
    model = description["model"]
    return unigram.encode(stream[vectors.true_indices(is_within_reach)], model["vocab"], model["unk_id"])


def _mark_words(stream: Stream) -> Stream:
    """Drops the white space, and begins each word with the word mark."""
    mark = ord(unigram.WORD_MARK)
    is_space = vectors.is_one_of(unicode_tables.white_space(), stream.code)
    in_word = stream.is_text & ~is_space
    needs_mark = in_word & ~vectors.preceding(in_word, False) & ~stream.code.equals(mark)
    source, offset = vectors.repeat((~is_space).as_int() + needs_mark.as_int())
    stream = stream[source]
    return stream.with_code((needs_mark[source] & offset.equals(0)).choose(mark, stream.code))

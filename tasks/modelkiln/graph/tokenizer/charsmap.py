"""Applies SentencePiece's precompiled character map as transformers applies it."""

import numpy as np
import regex

from modelkiln.graph.tokenizer import trie, unicode_tables, utf8, vectors
from modelkiln.graph.tokenizer.graph import Value
from modelkiln.graph.tokenizer.stream import Stream

# transformers looks up a grapheme whole up to this size, and a longer one character by character.
_MAX_GRAPHEME_BYTES = 5


def read_rules(charsmap: bytes) -> dict[str, str]:
    """Returns the rules that can apply: short enough, and with no other rule as a prefix.

    A map is a byte count, a double-array trie of that size, and NUL-terminated replacements. The tokenizers library
    applies a map but cannot list its rules. A damaged map raises IndexError or ValueError.
    """
    trie_size = int.from_bytes(charsmap[:4], "little")
    units = np.frombuffer(charsmap, "<u4", trie_size // 4, offset=4).astype(np.int64)
    replacements = charsmap[4 + trie_size :]
    children_base = np.arange(len(units)) ^ ((units >> 10) << ((units & 0x200) >> 6))
    label, ends_key, leaf_value = units & 0x800000FF, units & 0x100, units & 0x7FFFFFFF

    rules = {}
    every_byte = np.arange(1, 256)
    pending = [(b"", 0)]
    while pending:
        key, node = pending.pop()
        if key and ends_key[node]:
            start = leaf_value[children_base[node]]
            rules[key.decode()] = replacements[start : replacements.index(0, start)].decode()
        elif len(key) < _MAX_GRAPHEME_BYTES:
            children = children_base[node] ^ every_byte
            pending += [(key + bytes([label[child]]), child) for child in children[label[children] == every_byte]]
    return rules


def normalize(stream: Stream, rules: dict[str, str]) -> Stream:
    rule, key_length = trie.Trie({key: index for index, key in enumerate(rules)}).longest_match(stream.code)

    starts_grapheme = _grapheme_starts(stream)
    position = vectors.indices(rule)
    grapheme_end = vectors.next_true(starts_grapheme)
    byte_length = utf8.encoded_length(stream.code)
    grapheme_bytes = vectors.running_sum(byte_length)[grapheme_end - 1] - vectors.sum_before(byte_length)
    # A rule for the start of a short grapheme replaces all of it.
    replaces_grapheme = (
        starts_grapheme
        & (grapheme_bytes <= _MAX_GRAPHEME_BYTES)
        & (key_length > 0)
        & (position + key_length <= grapheme_end)
    )
    is_dropped = ~starts_grapheme & replaces_grapheme[vectors.latest_true(starts_grapheme)]
    rule = (replaces_grapheme | key_length.equals(1)).choose(rule, trie.NO_MATCH)

    code, source, offset = stream.substitute(is_dropped.choose(len(rules), rule), [*rules.values(), ""])
    last_replaced = replaces_grapheme.choose(grapheme_end - 1, position)
    return stream[(source + offset).op("Min", last_replaced[source])].with_code(code)


def _grapheme_starts(stream: Stream) -> Value:
    """Finds graphemes by Unicode's rules, less those for jamo, flags, conjuncts and emoji, which join long ones."""

    def has_break_property(*names: str) -> Value:
        pattern = "[" + "".join(rf"\p{{Grapheme_Cluster_Break={name}}}" for name in names) + "]"
        return vectors.is_one_of(map(ord, regex.findall(pattern, unicode_tables.all_characters())), code)

    code = stream.code
    is_control = has_break_property("Control", "CR", "LF") | ~stream.is_text
    is_attached = has_break_property("Extend", "ZWJ", "SpacingMark")
    follows_prefix = vectors.preceding(has_break_property("Prepend"), False)
    ends_crlf = code.equals(ord("\n")) & vectors.preceding(code, 0).equals(ord("\r"))
    return ~ends_crlf & (is_control | vectors.preceding(is_control, True) | ~(is_attached | follows_prefix))

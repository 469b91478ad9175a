"""Converts between strings, UTF-8 bytes and code points."""

from onnx import TensorProto

from modelkiln.graph.tokenizer import vectors
from modelkiln.graph.tokenizer.graph import EXTENSIONS_DOMAIN, ML_DOMAIN, Value
from modelkiln.graph.tokenizer.stream import PROMPT_END, Stream

_END_BYTE = 256
_REPLACEMENT_CHARACTER = 0xFFFD
_HIGH_SURROGATES, _LOW_SURROGATES, _SURROGATE_BLOCK = 0xD800, 0xDC00, 0x400
# By the length of the sequence: the bits that mark its first byte.
_LEAD_MARKS = [0, 0, 0xC0, 0xE0, 0xF0]


def decode(text: Value) -> Stream:
    """Returns the code points of a vector of strings. Bytes that are not UTF-8 are dropped or become U+FFFD."""
    code = _join_surrogates(_code_points(_bytes(text)))
    position = vectors.indices(code)
    begin = position - vectors.latest_true(vectors.preceding(code, PROMPT_END).equals(PROMPT_END))
    return Stream(code, begin, begin + 1)


def encoded_length(code: Value) -> Value:
    return (code >= 0x80).as_int() + (code >= 0x800).as_int() + (code >= 0x10000).as_int() + 1


def encode(stream: Stream) -> tuple[Stream, Value]:
    """Spells out the text in bytes. Also returns the index of the symbol that each came from."""
    length = stream.is_text.choose(encoded_length(stream.code), 1)
    source, offset = vectors.repeat(length)
    stream, length = stream[source], length[source]
    bits = stream.code // vectors.take([1, 2**6, 2**12, 2**18], length - offset - 1)
    byte = offset.equals(0).choose(bits + vectors.take(_LEAD_MARKS, length), bits % 64 + 0x80)
    return stream.with_code(byte), source


def _bytes(text: Value) -> Value:
    """Returns every prompt's bytes, each followed by _END_BYTE."""
    graph = text.graph
    # The extension reads C strings, so NULs are taken out here and put back as numbers.
    padded_parts, counts = graph.multi_op("StringSplit", 2, text.op("StringConcat", "\0"), delimiter="\0")
    part_counts = counts - 1
    prompt, offset = vectors.repeat(part_counts)
    parts = padded_parts.op("Reshape", [-1])[prompt * padded_parts.op("Shape")[1] + offset]
    terminator = (offset + 1).equals(part_counts[prompt]).choose(_END_BYTE, 0)

    with_room_for_terminator = parts.op("StringConcat", " ")
    byte_strings, _, _, part_starts = graph.multi_op(
        "StringRegexSplitWithOffsets", 4, with_room_for_terminator, [r"(\C)"], [r"\C"], domain=EXTENSIONS_DOMAIN
    )
    every_byte = TensorProto(data_type=TensorProto.STRING, dims=[256], string_data=[bytes([n]) for n in range(256)])
    byte = byte_strings.op("LabelEncoder", domain=ML_DOMAIN, keys_tensor=every_byte, values_int64s=list(range(256)))
    part_ends = part_starts[vectors.indices(terminator) + 1]
    return byte.op("ScatterElements", part_ends - 1, terminator)


def _code_points(byte: Value) -> Value:
    # Continuation bytes have length 0, and so do those that UTF-8 never uses.
    lengths = [1] * 0x80 + [0] * 0x40 + [2] * 0x20 + [3] * 0x10 + [4] * 5 + [0] * 11 + [1]
    length = vectors.take(lengths, byte)
    code = byte - vectors.take(_LEAD_MARKS, length)
    is_broken = byte < 0
    ahead = byte
    for offset in (1, 2, 3):
        ahead = vectors.following(ahead, 0)
        is_needed = length > offset
        code = is_needed.choose(code * 64 + ahead % 64, code)
        is_broken = is_broken | (is_needed & ~(ahead // 64).equals(0b10))
    code = (is_broken | (code >= PROMPT_END)).choose(_REPLACEMENT_CHARACTER, code)
    return byte.equals(_END_BYTE).choose(PROMPT_END, code)[vectors.true_indices(length > 0)]


def _join_surrogates(code: Value) -> Value:
    """Joins the two UTF-16 halves of an emoji, which Java's native interface encodes one by one."""
    block = code // _SURROGATE_BLOCK
    is_high = block.equals(_HIGH_SURROGATES // _SURROGATE_BLOCK)
    is_low = block.equals(_LOW_SURROGATES // _SURROGATE_BLOCK)
    starts_pair = is_high & vectors.following(is_low, False)
    joined = (code - _HIGH_SURROGATES) * _SURROGATE_BLOCK + vectors.following(code, 0) - _LOW_SURROGATES
    code = starts_pair.choose(joined + 0x10000, (is_high | is_low).choose(_REPLACEMENT_CHARACTER, code))
    return code[vectors.true_indices(~vectors.preceding(starts_pair, False))]

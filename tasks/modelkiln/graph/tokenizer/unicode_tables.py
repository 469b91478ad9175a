"""Makes character tables by asking the tokenizers library.

That library's parts follow different versions of Unicode, none of them Python's, and the ids depend on which.
"""

import unicodedata
from functools import cache
from itertools import chain

from tokenizers import Regex, normalizers, pre_tokenizers

# This character has no case, and neither combines nor decomposes.
_SEPARATOR = "|"
_LOWEST_CLASS_MARK, _HIGHEST_CLASS_MARK = "\u0334", "\u0345"


@cache
def all_characters() -> str:
    """Lists the characters of the planes in use. The others are empty or private."""
    return "".join(map(chr, chain(range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1000))))


@cache
def matching(character_class: str) -> list[int]:
    """Returns the code points in a class of the library's regular expressions, such as `\\p{L}`."""
    remove_others = normalizers.Replace(Regex(f"[^{character_class}]+"), "")
    return [ord(character) for character in remove_others.normalize_str(all_characters())]


def white_space() -> list[int]:
    return matching(r"\s")


@cache
def word_characters() -> list[int]:
    """Returns the characters that may not touch a `single_word` added token."""
    split = pre_tokenizers.Whitespace().pre_tokenize_str
    runs = (run for run, _ in split(all_characters()))
    return [ord(character) for run in runs if len(split("a" + run[0])) == 1 for character in run]


@cache
def lower_case() -> dict[int, str]:
    return _changed_by(normalizers.Lowercase())


@cache
def decompositions() -> dict[int, str]:
    return _changed_by(normalizers.NFD())


@cache
def compositions() -> dict[tuple[int, int], int]:
    compose = normalizers.NFC().normalize_str
    return {
        (ord(compose(parts[:-1])), ord(parts[-1])): code
        for code, parts in decompositions().items()
        if compose(parts) == chr(code)
    }


@cache
def combining_classes() -> dict[int, int]:
    """Returns the class of each mark that the library reorders. A class never changes, so Python's is right."""
    decompose = normalizers.NFD().normalize_str
    probe = _HIGHEST_CLASS_MARK + "{}" + _LOWEST_CLASS_MARK
    return {
        ord(mark): unicodedata.combining(mark)
        for mark in filter(unicodedata.combining, all_characters())
        if not decompose(probe.format(mark)).startswith(_HIGHEST_CLASS_MARK)
    }


def _changed_by(normalizer: normalizers.Normalizer) -> dict[int, str]:
    characters = all_characters().replace(_SEPARATOR, "")
    results = normalizer.normalize_str(_SEPARATOR.join(characters)).split(_SEPARATOR)
    return {ord(old): new for old, new in zip(characters, results, strict=True) if new != old}

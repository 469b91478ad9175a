"""Writes small tokenizers that have the structure of CLIP's and of T5's."""

import json
import math
import struct
import unicodedata
from collections import Counter

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support.prompts import NUMBERS, PROMPTS, STYLES, SUBJECTS

MERGES = ("c a", "ca t</w>", "t h", "th e</w>", "a a", "aa aa")
SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
_BLOCK, _HAS_VALUE, _IS_VALUE = 256, 1 << 8, 1 << 31


def write_settings(folder, **changes):
    defaults = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | changes, indent=1))


def write_clip(folder, merges=MERGES, **settings):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), *(m.replace(" ", "") for m in merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({token: id_ for id_, token in enumerate(tokens)}, indent=1))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    write_settings(folder, **settings)
    return folder


def replacements():
    """Returns rules of every kind that T5 has, which drop, blank, respell, expand and compose characters."""
    texts = [*sorted(set("".join(PROMPTS))), "e\u0301", "E\u0301", "e\u0323", "e\u0323\u0302", "ª\u0301", "=\u0338"]
    rules = {text: normal for text in texts if (normal := unicodedata.normalize("NFKC", text)) != text}
    return rules | dict.fromkeys("\x01\x0b\x1b\x1c\x1f\x7f", "") | dict.fromkeys("\t\n\x0c\r\u200b\ufeff\ufffd▁", " ")


def charsmap(rules):
    """Returns SentencePiece's precompiled form: the size of a double-array trie, the trie, and the replacements.

    A node's children lie at its base XOR their byte, and its value at the base. Here each base has a block to itself.
    """
    units, bases, texts = [0] * _BLOCK, {}, b""

    def add_node(index, label):
        bases[index] = len(units)
        units[index] = (index ^ bases[index]) << 10 | label
        units.extend([0] * _BLOCK)

    add_node(0, 0)
    for key, replacement in rules.items():
        index = 0
        for byte in key.encode():
            if (index := bases[index] ^ byte) not in bases:
                add_node(index, byte)
        units[index] |= _HAS_VALUE
        units[bases[index]] = _IS_VALUE | len(texts)
        texts += replacement.encode() + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + texts


def _pieces():
    """Scores the short pieces of some of the prompts by how often they occur. Many tie, and many letters have none."""
    words = [f"▁{word}" for word in " ".join([*SUBJECTS, *STYLES, *NUMBERS, "cat"]).split()]
    counts = Counter(word[start : start + size] for word in words for size in (1, 2, 4) for start in range(len(word)))
    return [(piece, math.log(count / counts.total())) for piece, count in counts.most_common()]


def write_t5(folder):
    special = ["<pad>", "</s>", "<unk>"]
    vocabulary = [*((text, 0.0) for text in special), *_pieces(), *((text, 0.0) for text in reversed(SENTINELS))]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=2))
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.Precompiled(charsmap(replacements())),
            normalizers.Strip(left=False, right=True),
            normalizers.Replace(Regex(" {2,}"), "▁"),
        ]
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    tokenizer.add_special_tokens([*special, *reversed(SENTINELS)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_settings(folder, tokenizer_class="T5Tokenizer", model_max_length=512, additional_special_tokens=SENTINELS)
    return folder

"""The tokenizer graphs, run in ONNX Runtime and compared with transformers."""

import base64
import gc
import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime_extensions import get_library_path
from tokenizers import AddedToken, pre_tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import import_protobuf

from modelkiln.errors import KilnError
from modelkiln.workers.tokenizer import build_tokenizer
from prompts import PROMPTS

PUBLISHED = Path(__file__).parents[2] / "shared" / "published"
SD15, SD21, T5 = "sd15/tokenizer", "sd21/tokenizer", "flux-schnell/tokenizer_2"
ALL_PUBLISHED = [SD15, SD21, "sdxl/tokenizer", "sdxl/tokenizer_2", "flux-schnell/tokenizer", T5]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1059962\n"


class Exported:
    """A model in a session, beside the transformers tokenizer that it should equal."""

    def __init__(self, folder, *, length=None, padding=True, offsets=True, reference=None):
        self.model = build_tokenizer(folder, length=length, padding=padding, offsets=offsets)
        self.session = open_session(self.model)
        self.reference = AutoTokenizer.from_pretrained(reference or folder)
        self.arguments = {"max_length": length, "padding": "max_length" if padding else "longest"}

    def run(self, prompts):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, {"text": np.array(prompts, object)}), strict=True))

    def mismatches(self, prompts, outputs=("input_ids", "attention_mask", "offset_mapping")):
        actual = self.run(prompts)
        expected = self.reference(prompts, truncation=True, return_offsets_mapping=True, **self.arguments)
        return [
            (name, prompt[:80])
            for name in outputs
            for prompt, ours, theirs in zip(prompts, actual[name], expected[name], strict=True)
            if not np.array_equal(ours, theirs)
        ]


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(get_library_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def published(name):
    if not (PUBLISHED / name).is_dir():
        pytest.skip(f"the published vocabulary {name} is not in {PUBLISHED}")
    return PUBLISHED / name


@cache
def exported(name):
    return Exported(published(name))


def write_miniature(folder, merges=("c a", "ca t</w>", "t h", "th e</w>", "a a", "aa aa")):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), *(m.replace(" ", "") for m in merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({token: id_ for id_, token in enumerate(tokens)}, indent=1))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    write_settings(folder)
    return folder


def write_settings(folder, **changes):
    defaults = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | changes, indent=1))


def build(folder, length=None):
    return build_tokenizer(folder, length=length, padding=True, offsets=False).SerializeToString()


@pytest.fixture(autouse=True, scope="module")
def without_garbage_collection():
    """Vocabularies are millions of small objects, and sweeping them takes a fifth of the run."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def miniature(tmp_path):
    return write_miniature(tmp_path / "miniature")


@pytest.fixture
def spiece_folder(tmp_path):
    """FLUX's T5 vocabulary in SentencePiece's format, which leaves out the 100 sentinels."""
    description = json.loads((published(T5) / "tokenizer.json").read_bytes())
    model = import_protobuf().ModelProto()
    kinds = {"<pad>": "CONTROL", "</s>": "CONTROL", "<unk>": "UNKNOWN"}
    for text, score in description["model"]["vocab"][:-100]:
        model.pieces.add(piece=text, score=score, type=kinds.get(text, "NORMAL"))
    model.trainer_spec.unk_id = 2
    charsmap = description["normalizer"]["normalizers"][0]["precompiled_charsmap"]
    model.normalizer_spec.precompiled_charsmap = base64.b64decode(charsmap)
    (tmp_path / "spiece.model").write_bytes(model.SerializeToString())
    write_settings(tmp_path, tokenizer_class="T5Tokenizer", model_max_length=512)
    return tmp_path


@pytest.mark.parametrize("name", ALL_PUBLISHED)
def test_published_vocabulary_equals_transformers(name):
    assert exported(name).mismatches(PROMPTS) == []


@pytest.mark.parametrize("name", [SD21, T5])
def test_each_prompt_alone(name):
    assert [miss for prompt in PROMPTS for miss in exported(name).mismatches([prompt])] == []


@pytest.mark.parametrize(("name", "length"), [(None, 77), (T5, 256)], ids=["miniature", "t5"])
def test_unpadded_batches_are_as_wide_as_their_longest_row(name, length, miniature):
    tokenizer = Exported(published(name) if name else miniature, length=length, padding=False)
    shuffled = random.Random(0).sample(PROMPTS, len(PROMPTS))
    batches = [shuffled[start : start + 5] for start in range(0, len(shuffled), 5)]
    assert [miss for batch in batches for miss in tokenizer.mismatches(batch)] == []


FRAGMENTS = st.one_of(
    st.text(max_size=6),
    st.text("aestdlmrv'AS .,!-01\n", max_size=10),
    st.text(st.characters(categories=["Mn", "Mc", "Zs", "Cc"], max_codepoint=0x3100), max_size=3),
    st.sampled_from(["<|endoftext|>", "<|ENDOFTEXT|>", "<|startoftext|>", "</s>", "<extra_id_7>", "▁"]),
)


@pytest.mark.parametrize("name", [SD15, SD21, T5])
def test_any_text_gives_the_ids_of_transformers(name):
    tokenizer = exported(name)

    @settings(max_examples=100, derandomize=True, database=None, deadline=None)
    @given(st.lists(st.lists(FRAGMENTS, max_size=6).map("".join), min_size=1, max_size=4))
    def check(prompts):
        assert tokenizer.mismatches(prompts, ["input_ids", "attention_mask"]) == []

    check()


@pytest.mark.parametrize(("name", "row"), [(SD15, [49406, 256, 49407, 49407]), (SD21, [49406, 0, 49407, 0])])
def test_padding_and_exclamation_mark_follow_the_family(name, row):
    assert exported(name).run(["!"])["input_ids"][0, :4].tolist() == row


def test_t5_offsets_stay_true_after_a_leading_control_character():
    # transformers answers (0, 3) here.
    assert exported(T5).run(["\x01cat"])["offset_mapping"][0, 0].tolist() == [1, 4]


@pytest.mark.parametrize("name", [SD15, T5])
def test_empty_batch(name):
    tokenizer = exported(name)
    assert tokenizer.run([])["input_ids"].shape == (0, tokenizer.reference.model_max_length)


@pytest.mark.parametrize("name", [SD15, T5])
def test_threads_can_share_a_session(name):
    tokenizer = exported(name)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda prompt: tokenizer.run([prompt])["input_ids"][0], PROMPTS[:60]))
    assert np.array_equal(rows, tokenizer.run(PROMPTS[:60])["input_ids"])


def run_on_bytes(tokenizer, prompts):
    """Python can pass only valid UTF-8, so other bytes go in as the input's default value."""
    model = onnx.ModelProto()
    model.CopyFrom(tokenizer.model)
    model.graph.initializer.add(
        name="text", data_type=onnx.TensorProto.STRING, dims=[len(prompts)], string_data=prompts
    )
    return open_session(model).run(["input_ids"], {})[0]


@pytest.mark.parametrize("name", [SD15, T5])
def test_javas_encoding_and_broken_utf8(name):
    meanings = {
        b"a \xed\xa0\xbd\xed\xb8\x80 b": "a 😀 b",
        b"a\xc0\x80b": "a\0b",
        b"half \xed\xa0\xbd": "half \ufffd",
        b"caf\xe9 noir": "caf\ufffd noir",
        b"cut \xf0\x9f": "cut \ufffd",
        b"\x80\xffcat": "cat",
        b"\xf4\x90\x80\x80": "\ufffd",
    }
    tokenizer = exported(name)
    expected = tokenizer.reference(list(meanings.values()), padding="max_length")["input_ids"]
    assert run_on_bytes(tokenizer, list(meanings)).tolist() == expected


@pytest.mark.parametrize("name", [SD21, T5])
def test_added_tokens_in_a_folder_with_only_tokenizer_json(name, tmp_path):
    source = AutoTokenizer.from_pretrained(published(name))
    source.add_tokens(["<cat-toy>", "<cat-toy>_1", "EasyNegative", "my style", "<画风>", "<café>", "xox"])
    source.add_tokens(
        [
            AddedToken("sks", single_word=True),
            AddedToken("<Exact>", normalized=False),
            AddedToken("<left>", lstrip=True),
            AddedToken("<right>", rstrip=True, normalized=False),
        ]
    )
    source.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"tokenizer.json", "tokenizer_config.json"}
    tokenizer = Exported(tmp_path)
    assert source.convert_tokens_to_ids("<cat-toy>") in tokenizer.run(["a <cat-toy>"])["input_ids"]
    assert tokenizer.mismatches(PROMPTS) == []


def test_added_tokens_in_the_older_file(miniature):
    (miniature / "added_tokens.json").write_text('{"<cat-toy>": 520}')
    tokenizer = Exported(miniature)
    assert tokenizer.run(["<cat-toy>"])["input_ids"][0, 1] == 520
    assert tokenizer.mismatches(PROMPTS) == []


@pytest.mark.parametrize("merges", [(), ("ab a", "a b", "h a", "ha ha")], ids=["none", "out of order"])
def test_unusual_merges(tmp_path, merges):
    assert Exported(write_miniature(tmp_path, merges)).mismatches(["ababab", "abababa hahahahaha", ""]) == []


def test_spiece_model_equals_tokenizer_json(spiece_folder):
    assert Exported(spiece_folder, reference=published(T5)).mismatches(PROMPTS) == []


def test_class_is_inferred_without_a_config(tmp_path):
    shutil.copy(published(T5) / "tokenizer.json", tmp_path)
    assert Exported(tmp_path, length=16, reference=published(T5)).mismatches(PROMPTS) == []


def test_signature_and_operators(miniature):
    tokenizer = Exported(miniature, length=3, offsets=False)
    onnx.checker.check_model(tokenizer.model, full_check=True)
    values = [*tokenizer.session.get_inputs(), *tokenizer.session.get_outputs()]
    assert [(value.name, value.type, value.shape) for value in values] == [
        ("text", "tensor(string)", ["batch"]),
        ("input_ids", "tensor(int32)", ["batch", 3]),
        ("attention_mask", "tensor(int32)", ["batch", 3]),
    ]
    extension_operators = [n.op_type for n in tokenizer.model.graph.node if n.domain == "ai.onnx.contrib"]
    assert extension_operators == ["StringRegexSplitWithOffsets"]
    assert tokenizer.mismatches(PROMPTS, ["input_ids", "attention_mask"]) == []


def test_another_process_builds_the_same_bytes_without_torch(tmp_path):
    script = """if True:
        import sys
        from pathlib import Path
        from modelkiln.workers.tokenizer import build_tokenizer
        for number, folder in enumerate(sys.argv[1:]):
            model = build_tokenizer(Path(folder), length=None, padding=True, offsets=True)
            Path(f"{number}.onnx").write_bytes(model.SerializeToString())
        assert "torch" not in sys.modules
    """
    command = [sys.executable, "-c", script, published(SD21), published(T5)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    for number, name in enumerate([SD21, T5]):
        assert (tmp_path / f"{number}.onnx").read_bytes() == exported(name).model.SerializeToString()


def test_byte_order_marks_and_crlf_change_nothing(miniature):
    plain = build(miniature)
    for path in miniature.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_text().replace("\n", "\r\n").encode() + b"\r\n")
    assert build(miniature) == plain


@pytest.mark.parametrize("name", ["vocab.json", "merges.txt", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty. Download"), (LFS_POINTER, "git lfs pull"), (b"\xff\xfe\x00", "not UTF-8 text")],
    ids=["empty", "pointer", "binary"],
)
def test_unreadable_file_is_named(miniature, name, content, message):
    (miniature / name).write_bytes(content)
    with pytest.raises(KilnError, match=f"{name}.*{message}"):
        build(miniature)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.json", '{"a": 0, "b', "vocab.json is not valid JSON"),
        ("vocab.json", "[1]", "does not hold a JSON object"),
        ("vocab.json", "{}", "has no tokens"),
        ("vocab.json", '{"a</w>": "x"}', "is damaged"),
        ("vocab.json", '{"hello": 0}', "neither CLIP's nor T5's"),
        ("merges.txt", "one two three", "is damaged"),
        ("merges.txt", "not there", "is damaged"),
        ("tokenizer.json", '{"model": 3}', "has no tokens"),
        ("tokenizer.json", '{"model": {"vocab": [["a", 0]]}}', "Correct tokenizer_class"),
        ("added_tokens.json", '{"<a>": 600', "added_tokens.json is not valid JSON"),
    ],
)
def test_corrupt_file_is_refused(miniature, name, content, message):
    (miniature / name).write_text(content)
    with pytest.raises(KilnError, match=message):
        build(miniature)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: data[: len(data) // 2], "SentencePiece model"),
        (lambda data: b"<html>Not found</html>", "HTML page"),
        (lambda data: data[:-20000] + b"\xff" * 20000, "is damaged"),
        (lambda data: data[:-200000] + b"\x61" * 100000 + data[-100000:], "is damaged"),
    ],
    ids=["pointer", "cut short", "web page", "bad replacements", "bad trie"],
)
def test_spoilt_spiece_model_is_refused(spiece_folder, spoil, message):
    path = spiece_folder / "spiece.model"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(KilnError, match=message):
        build(spiece_folder)


def test_missing_files_are_named(miniature):
    with pytest.raises(KilnError, match="is not a folder"):
        build(miniature / "absent")
    (miniature / "merges.txt").unlink()
    with pytest.raises(KilnError, match=r"merges\.txt is missing"):
        build(miniature)
    (miniature / "vocab.json").unlink()
    with pytest.raises(KilnError, match=r"needs vocab\.json and merges\.txt, or tokenizer\.json"):
        build(miniature)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer_class": "BertTokenizer"}, "BertTokenizer.*CLIPTokenizer or a T5Tokenizer"),
        ({"padding_side": "left"}, "padding_side.*Set it to right"),
        ({"truncation_side": "left"}, "truncation_side.*Set it to right"),
        ({"split_special_tokens": True}, "split_special_tokens.*Set it to false"),
        ({"pad_token": None}, "Set pad_token"),
        ({"model_max_length": int(1e30)}, "Set sequence_length"),
    ],
)
def test_unsupported_setting_is_refused(miniature, changes, message):
    write_settings(miniature, **changes)
    with pytest.raises(KilnError, match=message):
        build(miniature)


@pytest.mark.parametrize("length", [-1, 0, 2, 2**40])
def test_impossible_length_is_refused(miniature, length):
    with pytest.raises(KilnError, match="Set it to a number from 3"):
        build(miniature, length)

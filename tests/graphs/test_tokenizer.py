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
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import import_protobuf

from modelkiln.errors import KilnError
from modelkiln.graph.tokenizer import build_tokenizer
from support.miniatures import PUBLISHED
from support.prompts import PROMPTS
from support.vocabularies import write_clip, write_settings, write_t5

extensions = pytest.importorskip("onnxruntime_extensions")
SD15, SD21, T5 = "sd15/tokenizer", "sd21/tokenizer", "flux-schnell/tokenizer_2"
ALL_PUBLISHED = [SD15, SD21, "sdxl/tokenizer", "sdxl/tokenizer_2", "flux-schnell/tokenizer", T5]
SMALL_SD15, SMALL_SD21, SMALL_T5 = "small_sd15", "small_sd21", "small_t5"
SMALL = {SMALL_SD15: write_clip, SMALL_SD21: partial(write_clip, pad_token="!"), SMALL_T5: write_t5}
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
    options.register_custom_ops_library(extensions.get_library_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def cases(*names):
    """Runs a test on each of these vocabularies, and marks the published ones."""
    marked = [pytest.param(name, marks=() if name in SMALL else pytest.mark.published) for name in names]
    return pytest.mark.parametrize("name", marked)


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
    return write_clip(tmp_path / "miniature")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: SMALL[name](tmp_path_factory.mktemp(name)) if name in SMALL else PUBLISHED / name)


@pytest.fixture(scope="module")
def exported(folder_of):
    return cache(lambda name: Exported(folder_of(name)))


def write_spiece(source, folder):
    """Writes a T5 vocabulary in SentencePiece's format, which leaves out the 100 sentinels."""
    description = json.loads((source / "tokenizer.json").read_bytes())
    model = import_protobuf().ModelProto()
    kinds = {"<pad>": "CONTROL", "</s>": "CONTROL", "<unk>": "UNKNOWN"}
    for text, score in description["model"]["vocab"][:-100]:
        model.pieces.add(piece=text, score=score, type=kinds.get(text, "NORMAL"))
    model.trainer_spec.unk_id = 2
    charsmap = description["normalizer"]["normalizers"][0]["precompiled_charsmap"]
    model.normalizer_spec.precompiled_charsmap = base64.b64decode(charsmap)
    (folder / "spiece.model").write_bytes(model.SerializeToString())
    write_settings(folder, tokenizer_class="T5Tokenizer", model_max_length=512)
    return folder


@cases(*SMALL, *ALL_PUBLISHED)
def test_vocabulary_equals_transformers(exported, name):
    assert exported(name).mismatches(PROMPTS) == []


def test_the_small_t5_has_a_character_map_that_transformers_applies(exported):
    reference = exported(SMALL_T5).reference
    assert reference.backend_tokenizer.normalizer.normalize_str("\x01ﬁ\tＡe\u0301") == "fi Aé"
    assert reference.convert_ids_to_tokens(reference("c\x7fat 猫<extra_id_7>")["input_ids"]) == [
        *("▁cat", "▁", "<unk>", "<extra_id_7>", "</s>")
    ]


@cases(SMALL_SD21, SMALL_T5, SD21, T5)
def test_each_prompt_alone(exported, name):
    assert [miss for prompt in PROMPTS for miss in exported(name).mismatches([prompt])] == []


@cases(SMALL_SD15, SMALL_T5, T5)
def test_unpadded_batches_are_as_wide_as_their_longest_row(folder_of, name):
    tokenizer = Exported(folder_of(name), length=77 if name == SMALL_SD15 else 256, padding=False)
    shuffled = random.Random(0).sample(PROMPTS, len(PROMPTS))
    batches = [shuffled[start : start + 5] for start in range(0, len(shuffled), 5)]
    assert [miss for batch in batches for miss in tokenizer.mismatches(batch)] == []


FRAGMENTS = st.one_of(
    st.text(max_size=6),
    st.text("aestdlmrv'AS .,!-01\n", max_size=10),
    st.text(st.characters(categories=["Mn", "Mc", "Zs", "Cc"], max_codepoint=0x3100), max_size=3),
    st.sampled_from(["<|endoftext|>", "<|ENDOFTEXT|>", "<|startoftext|>", "</s>", "<extra_id_7>", "▁"]),
)


@cases(SMALL_SD21, SMALL_T5, SD15, SD21, T5)
def test_any_text_gives_the_ids_of_transformers(exported, name):
    tokenizer = exported(name)

    @settings(max_examples=100, derandomize=True, database=None, deadline=None)
    @given(st.lists(st.lists(FRAGMENTS, max_size=6).map("".join), min_size=1, max_size=4))
    def check(prompts):
        assert tokenizer.mismatches(prompts, ["input_ids", "attention_mask"]) == []

    check()


@pytest.mark.parametrize(
    ("name", "row"),
    [
        (SMALL_SD15, [518, 256, 519, 519]),
        (SMALL_SD21, [518, 0, 519, 0]),
        pytest.param(SD15, [49406, 256, 49407, 49407], marks=pytest.mark.published),
        pytest.param(SD21, [49406, 0, 49407, 0], marks=pytest.mark.published),
    ],
)
def test_padding_and_exclamation_mark_follow_the_family(exported, name, row):
    assert exported(name).run(["!"])["input_ids"][0, :4].tolist() == row


@cases(SMALL_T5, T5)
def test_t5_offsets_stay_true_after_a_leading_control_character(exported, name):
    # transformers answers (0, 3) here.
    assert exported(name).run(["\x01cat"])["offset_mapping"][0, 0].tolist() == [1, 4]


@cases(SMALL_SD15, SMALL_T5, SD15, T5)
def test_empty_batch(exported, name):
    tokenizer = exported(name)
    assert tokenizer.run([])["input_ids"].shape == (0, tokenizer.reference.model_max_length)


@cases(SMALL_SD15, SMALL_T5, SD15, T5)
def test_threads_can_share_a_session(exported, name):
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


@cases(SMALL_SD15, SMALL_T5, SD15, T5)
def test_javas_encoding_and_broken_utf8(exported, name):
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


@cases(SMALL_SD21, SMALL_T5, SD21, T5)
def test_added_tokens_in_a_folder_with_only_tokenizer_json(folder_of, name, tmp_path):
    source = AutoTokenizer.from_pretrained(folder_of(name))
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
    assert Exported(write_clip(tmp_path, merges)).mismatches(["ababab", "abababa hahahahaha", ""]) == []


@cases(SMALL_T5, T5)
def test_spiece_model_equals_tokenizer_json(folder_of, name, tmp_path):
    assert Exported(write_spiece(folder_of(name), tmp_path), reference=folder_of(name)).mismatches(PROMPTS) == []


@cases(SMALL_T5, T5)
def test_class_is_inferred_without_a_config(folder_of, name, tmp_path):
    shutil.copy(folder_of(name) / "tokenizer.json", tmp_path)
    assert Exported(tmp_path, length=16, reference=folder_of(name)).mismatches(PROMPTS) == []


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


@pytest.mark.slow
def test_another_process_builds_the_same_bytes_without_torch(folder_of, exported, tmp_path):
    # A second process, for the other pair, would show nothing more.
    names = [SD21, T5] if PUBLISHED.is_dir() else [SMALL_SD21, SMALL_T5]
    script = """if True:
        import sys
        from pathlib import Path
        from modelkiln.graph.tokenizer import build_tokenizer
        for number, folder in enumerate(sys.argv[1:]):
            model = build_tokenizer(Path(folder), length=None, padding=True, offsets=True)
            Path(f"{number}.onnx").write_bytes(model.SerializeToString())
        assert "torch" not in sys.modules
    """
    command = [sys.executable, "-c", script, *map(folder_of, names)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    for number, name in enumerate(names):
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
        (lambda data: data[:-100] + b"\xff" * 100, "is damaged"),
        (lambda data: data[:-20000] + b"\x61" * 10000 + data[-10000:], "is damaged"),
    ],
    ids=["pointer", "cut short", "web page", "bad replacements", "bad trie"],
)
def test_spoilt_spiece_model_is_refused(folder_of, tmp_path, spoil, message):
    path = write_spiece(folder_of(SMALL_T5), tmp_path) / "spiece.model"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(KilnError, match=message):
        build(tmp_path)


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


def test_a_copied_tokenizer_replaces_only_the_files_of_the_last_one(build, pipeline, tmp_path):
    source = shutil.copytree(pipeline("z_image"), tmp_path / "model")
    folder = build("export:tokenizer", source=source).folder
    (folder / "added_tokens.json").write_text("mine")
    (source / "tokenizer" / "chat_template.jinja").unlink()
    build("export:tokenizer", source=source)
    assert ((folder / "chat_template.jinja").exists(), (folder / "added_tokens.json").read_text()) == (False, "mine")

"""A small file cannot take minutes or gigabytes, and the readers of weights agree with their libraries.

For a longer search, set MODELKILN_FUZZ to a number of examples.
"""

import collections
import json
import os
import pickle
import resource
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln.checking.files import read_tensors
from modelkiln.errors import KilnError
from modelkiln.models.limits import check_config
from modelkiln.store.files import read_json
from modelkiln.weights.evaluate import whole
from modelkiln.weights.formats import pickles
from modelkiln.weights.formats import safetensors as our_safetensors
from modelkiln.weights.formats.index import stored_tensors
from support import miniatures
from support.workspace import TASK, edit_json

EXAMPLES = int(os.environ.get("MODELKILN_FUZZ", 100))
fuzzed = settings(derandomize=True, max_examples=EXAMPLES, deadline=None, database=None)


def within_limits():
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def write_pickle(file, opcodes):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + opcodes + b".")
        archive.writestr("a/data/0", bytes(4))


PICKLES = {
    "nested tuples": (b"})" + b"\x85" * 10**6 + b"Ns", "limit of 100 deep"),
    "a claimed bytearray": (b"\x96" + (2_500_000_000).to_bytes(8, "little"), "expected 2500000000 bytes"),
    "a key that takes 2**60 steps to hash": (b"})" + b"2\x86" * 60 + b"Ns", "no dictionary of tensors"),
    "nested lists": (b"]" * 300_000 + b"a" * 299_999, "no dictionary of tensors"),
    "a far memo": (b"}r\xff\xff\xff\x7f", "no dictionary of tensors"),
    "endless opcodes": (b"}" * 30_000_000, "limit of 2,000,000 opcodes"),
}


@pytest.mark.parametrize(("opcodes", "words"), PICKLES.values(), ids=PICKLES)
def test_a_pickle_over_the_limits(empty, opcodes, words):
    write_pickle(empty.folder / "model.ckpt", opcodes)
    assert words in empty.refusal(TASK, "source=model.ckpt", preexec_fn=within_limits)


def test_a_pickle_of_one_value_seen_a_trillion_times(tmp_path):
    torch.save({"a": torch.ones(1).expand(10**6, 10**6)}, tmp_path / "a.pt")
    with pytest.raises(KilnError, match="limit of 64 times"):
        stored_tensors(tmp_path / "a.pt")


SETTINGS = {
    "a key 3,000 deep": ("a." * 3000 + "a = 1", "limit of 32 deep"),
    "a key 30,000 deep": ("height." + "'a'." * 30_000 + "a = 1", "limit of 32 deep"),
    "a table 30,000 deep": ("[" + "a . " * 30_000 + "a]", "limit of 32 deep"),
    "lists": ("height = " + "[" * 3000 + "]" * 3000, "limit of 32 deep"),
    "tables": ("height = " + "{a = " * 40 + "1" + "}" * 40, "limit of 32 deep"),
    "5,000 digits": ("height = " + "9" * 5000, "limit of 128 bits"),
    "5,000 hex digits": ("height = 0x" + "f" * 5000, "limit of 128 bits"),
    "open strings": ("." * 40 + '\\"""' * 200_000, "TOML|deep"),
    "a large file": ("#" * 2_000_000, "limit of 1.0 MB"),
}


@pytest.mark.parametrize(("text", "words"), SETTINGS.values(), ids=SETTINGS)
def test_settings_over_the_limits(empty, text, words):
    empty.settings(text)
    (line,) = empty.refusal("list", preexec_fn=within_limits).splitlines()
    assert any(each in line for each in words.split("|"))


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [
        ("text_encoder", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, and the limits are 0 and 256"),
        ("text_encoder", {"max_position_embeddings": 10**10}, "the limits are 0 and 16,777,216"),
        ("unet", {"sample_size": -64}, "sample_size is -64"),
        ("unet", {"sample_size": [64, -1]}, "sample_size is -1"),
        ("unet", {"layers_per_block": [1, 10**9, 1]}, "layers_per_block is 1000000000"),
        ("unet", {"block_out_channels": [8] * 10**5}, "the limit is 256"),
        ("unet", {"x": json.loads("[" * 500 + "]" * 500)}, "limit of 32 deep"),
        ("unet", {"x": 10**1000}, "limit of 128 bits"),
        ("unet", {"x": [[]] * 3_000_000}, "limit of 4,000,000 values"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_over_the_limits(kiln, part, changes, words):
    edit_json(kiln.folder / "model" / part / "config.json", **changes)
    (line,) = kiln.refusal(f"compile:{part}_fp16", preexec_fn=within_limits).splitlines()
    assert words in line


@pytest.mark.published
def test_every_published_config_is_within_the_limits():
    files = list(miniatures.PUBLISHED.rglob("config.json"))
    assert len(files) > 50
    for file in files:
        check_config(read_json(file))


@pytest.mark.slow
def test_a_config_whose_counts_multiply(build, pipeline, tmp_path):
    folder = miniatures.write_part(tmp_path / "unet", miniatures.UNET)
    edit_json(folder / "config.json", layers_per_block=200, transformer_layers_per_block=200)
    with pytest.raises(KilnError, match="limit of 20,000 tensors"):
        build("trace:unet_fp16", unet=folder)


@st.composite
def tensors(draw):
    """Views of every kind that PyTorch saves."""
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64]))
    tensor = (torch.arange(120).reshape(2, 3, 4, 5) - 7).to(dtype)
    views = [
        lambda t: t.transpose(0, -1),
        lambda t: t[..., 1:] if t.shape[-1] > 1 else t,
        lambda t: t[..., ::2],
        lambda t: t[-1] if t.ndim > 1 else t,
        lambda t: t[:1].expand(2, *t.shape[1:]),
        torch._neg_view,
    ]
    for view in draw(st.lists(st.sampled_from(views), max_size=3)):
        tensor = view(tensor)
    if draw(st.booleans()):
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    if draw(st.booleans()):
        tensor.note = {"made by": "a trainer"}
    return tensor


@fuzzed
@given(st.dictionaries(st.text(max_size=3), tensors(), min_size=1, max_size=3), st.booleans(), st.integers(2, 5))
def test_any_saved_tensor_is_what_torch_loads(shared_folder, state, as_zip, protocol):
    file = shared_folder / f"saved-{os.getpid()}.pth"
    content = {"state_dict": collections.OrderedDict(state), "complex": torch.ones(1, dtype=torch.complex64)}
    torch.save(content, file, pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
    loaded = torch.load(file, weights_only=False)["state_dict"]
    expected = {name: each.double().tolist() for name, each in loaded.items()}
    assert {name: whole(each).astype(np.float64).tolist() for name, each in stored_tensors(file).items()} == expected
    assert {name: each.double().tolist() for name, each in read_tensors([file]).items()} == expected


def assert_read_within_bounds_or_refused(read, file):
    try:
        entries = read(file).tensors
    except KilnError as error:
        assert file.name in str(error)
        return None
    assert all(0 <= each.offset <= each.offset + each.length <= file.stat().st_size for each in entries.values())
    return entries


EDITS = st.lists(st.tuples(st.integers(0, 900), st.binary(max_size=4), st.integers(0, 4)), min_size=1, max_size=3)


def edited(data, edits):
    for place, noise, removed in edits:
        place %= len(data)
        data = data[:place] + noise + data[place + removed :]
    return data


@fuzzed
@given(EDITS, st.sampled_from(["zip", "legacy", "opcodes"]))
def test_a_damaged_pickle_is_read_within_bounds_or_refused(shared_folder, edits, what):
    file = shared_folder / f"damaged-{os.getpid()}.pth"
    torch.save({"state_dict": {"a": torch.ones(1)}}, file, _use_new_zipfile_serialization=what != "legacy")
    if what == "opcodes":
        with zipfile.ZipFile(file) as archive:
            opcodes = archive.read(f"{file.stem}/data.pkl")
        write_pickle(file, edited(opcodes[2:-1], edits))
    else:
        file.write_bytes(edited(file.read_bytes(), edits))
    assert_read_within_bounds_or_refused(pickles.read_header, file)


JSON = st.recursive(
    st.none() | st.integers(-1, 40) | st.sampled_from(["F32", "F16", "?", 2**64, 1.0, True]), st.lists, max_leaves=3
)


@fuzzed
@given(EDITS | st.tuples(st.sampled_from(["dtype", "shape", "data_offsets"]), JSON))
def test_a_damaged_safetensors_file_is_what_its_library_reads_or_refused(shared_folder, change):
    file = shared_folder / f"damaged-{os.getpid()}.safetensors"
    data = safetensors.torch.save({"a": torch.arange(4.0).reshape(2, 2), "b": torch.ones(3).half()}, {"k": "v"})
    if isinstance(change, tuple):
        header = json.loads(data[8 : (start := 8 + data[0])])
        text = json.dumps(header | {"a": header["a"] | dict([change])}).encode()
        data = len(text).to_bytes(8, "little") + text + data[start:]
    file.write_bytes(data := data if isinstance(change, tuple) else edited(data, change))
    ours = assert_read_within_bounds_or_refused(our_safetensors.read_header, file)
    try:
        theirs = safetensors.deserialize(data)
    except safetensors.SafetensorError:
        return
    found = {name: (each.dtype, each.shape, data[each.offset :][: each.length]) for name, each in ours.items()}
    assert found == {name: (each["dtype"], each["shape"], each["data"]) for name, each in theirs}


def test_a_python_2_ordered_dict(tmp_path):
    class Old(dict):
        def __reduce__(self):
            return collections.OrderedDict, ([list(pair) for pair in self.items()],)

    torch.save(Old(a=torch.ones(2)), tmp_path / "old.pth", pickle, _use_new_zipfile_serialization=False)
    assert whole(stored_tensors(tmp_path / "old.pth")["a"]).tolist() == [1, 1]

"""Text encoders are read from llama.cpp's GGUF files, with the vision towers that lie beside those."""

import re
import shutil
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from modelkiln import KilnError
from modelkiln.weights import evaluate
from modelkiln.weights.formats.index import header_of, stored_tensors
from modelkiln.weights.formats.packed import dequantized
from support import llama_cpp, miniatures, observed_families, reference
from support.single_files import assert_same, passes, weights
from support.workspace import opened

pytestmark = pytest.mark.usefixtures("in_the_project")
slow = pytest.mark.slow
ORT = {"backend": "onnxruntime", "height": 64, "width": 64}


@pytest.fixture
def model(pipeline, observed_family):
    """Gives a miniature's text encoder, and the settings that build the miniature."""

    def find(name, **more):
        if name in observed_families.MINIATURES:
            settings = observed_families.settings(name, source=str(observed_family(name)), height=32, width=64)
            return observed_families.seeded_part(name, "text_encoder"), settings | more
        folder = pipeline(name)
        settings = ORT | miniatures.settings(name) | {"source": folder, "base": folder}
        return reference.load(folder / "text_encoder"), settings | more

    return find


def decoder_of(encoder):
    inner = getattr(encoder, "model", encoder)
    return getattr(inner, "language_model", inner)


def assert_read_as(build, encoder, file, settings, component="text_encoder"):
    """Compares a file's weights with those of the folder that transformers saves of the same encoder."""
    encoder.save_pretrained("meant")
    task, others = f"verify:{component}_fp32", {key: value for key, value in settings.items() if key != "base"}
    expected = weights(build(task.replace("verify", "export"), **others, text_encoder="meant"))
    step = build(task, **settings, text_encoder=file)
    assert_same(weights(step), expected)
    assert passes(step)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("z_image", "qwen3"),
        ("flux2_dev", "llama"),
        pytest.param("flux2_dev", "mistral3", marks=slow),
        pytest.param("flux2_klein", "qwen3", marks=slow),
        pytest.param("qwen_image", "qwen2vl", marks=slow),
        pytest.param("krea2", "qwen3vl", marks=slow),
        pytest.param("ltx2", "gemma3", marks=slow),
    ],
)
def test_a_language_model(build, model, name, architecture):
    encoder, settings = model(name)
    assert_read_as(build, encoder, llama_cpp.write_decoder("a-Q8_0.gguf", architecture, decoder_of(encoder)), settings)


@pytest.mark.parametrize(("name", "architecture"), [("z_image", "qwen3"), ("flux2_dev", "llama"), ("ltx2", "gemma3")])
def test_the_tests_files_are_what_transformers_reads(model, tmp_path, name, architecture):
    decoder = decoder_of(model(name)[0])
    llama_cpp.write_decoder("a.gguf", architecture, decoder)
    # transformers reads the files of this architecture only as Llama's, whose layers are the same.
    stated = {key: value for key, value in decoder.config.to_dict().items() if key != "model_type"}
    config = transformers.LlamaConfig(**stated) if architecture == "llama" else decoder.config
    theirs = transformers.AutoModel.from_pretrained(tmp_path, gguf_file="a.gguf", config=config, dtype=torch.float32)
    torch.testing.assert_close(theirs.state_dict(), decoder.state_dict(), rtol=0, atol=0)


@slow
@pytest.mark.parametrize(
    ("name", "architecture", "component", "more"),
    [
        ("qwen_edit_plus", "qwen2vl", "vision_encoder", {}),
        ("qwen_image21", "qwen3vl", "text_encoder", {"task": "edit"}),
    ],
)
def test_a_vision_tower_is_asked_for_and_then_read(build, model, name, architecture, component, more):
    encoder, settings = model(name, **more)
    file = llama_cpp.write_decoder("Qwen-VL-Q8_0.gguf", architecture, decoder_of(encoder))
    with pytest.raises(KilnError, match=r"lacks model\.visual\..* Put that beside it") as refusal:
        build(f"export:{component}_fp32", **settings, text_encoder=file)
    tower = llama_cpp.write_tower(re.search(r"as (\S+gguf)", str(refusal.value))[1], encoder.model.visual)
    assert_read_as(build, encoder, file, settings, component)
    with pytest.raises(KilnError, match="is the vision tower of a language model"):
        build(f"export:{component}_fp32", **settings, text_encoder=tower)


@pytest.mark.parametrize(
    ("file", "others", "expected"),
    [
        ("Qwen2.5-VL-7B-UD-Q6_K_XL", ["umt5-Q8_0", "Qwen2.5-VL-7B-UD-mmproj-F16"], 1),
        ("Qwen3VL-4B-Q4_K_M", ["mmproj-Qwen3VL-8B-F16", "mmproj-Qwen3VL-4B-Q8_0", "mmproj-Qwen3VL-4B-F16"], 2),
        ("Qwen-VL.i1-IQ4_XS", ["Qwen-VL.mmproj-f16"], 0),
        ("Qwen-VL-Q4_0", ["Qwen-VL-BF16", "mmproj-F16", "mmproj-F32", "mmproj-BF16"], 2),
        ("Qwen-VL-Q4_0", ["gemma-3-Q4_0", "mmproj-F16"], None),
        ("Qwen-VL-Q4_0", ["Qwen-VL-abliterated-mmproj-F16"], None),
    ],
)
def test_only_a_files_own_tower_is_taken(model, tmp_path, file, others, expected):
    encoder, _ = model("qwen_edit_plus")
    llama_cpp.write_decoder(f"{file}.gguf", "qwen2vl", decoder_of(encoder))
    for other in others:
        llama_cpp.write_tower(f"{other}.gguf", encoder.model.visual)
    found = opened(tmp_path, text_encoder=f"{file}.gguf").part("text_encoder").files
    assert [path.stem for path in found] == [file, *([] if expected is None else [others[expected]])]


@pytest.mark.parametrize(
    ("name", "architecture", "changes"),
    [
        ("qwen_edit_plus", "qwen2vl", {"fullatt_block_indexes": [0, 1], "num_heads": 1}),
        pytest.param("krea2", "qwen3vl", {"deepstack_visual_indexes": [1]}, marks=slow),
    ],
)
def test_what_a_towers_file_says_counts(model, tmp_path, name, architecture, changes):
    encoder, settings = model(name)
    tower = getattr(encoder, "model", encoder).visual
    stated = tower.config
    assert all(getattr(stated, key) != value for key, value in changes.items())
    stated.update(changes)
    file = llama_cpp.write_decoder("a-Q8_0.gguf", architecture, decoder_of(encoder))
    llama_cpp.write_tower("a-mmproj.gguf", tower)
    sources = {key: settings[key] for key in settings.keys() & {"source", "base"}}
    config = opened(tmp_path, **sources, text_encoder=file).part("text_encoder").config["vision_config"]
    assert {key: config[key] for key in changes} == changes


def test_what_a_file_says_of_its_rotary_embedding_counts(build, model):
    encoder, settings = model("z_image")
    encoder.config.rope_parameters["rope_theta"], encoder.config.rms_norm_eps = 5e6, 1e-5
    file = llama_cpp.write_decoder("a.gguf", "qwen3", decoder_of(encoder))
    for given in (settings, {key: value for key, value in settings.items() if key != "base"}):
        config = build("trace:text_encoder_fp32", **given, text_encoder=file).spec.full_config
        assert (config["rope_parameters"]["rope_theta"], config["rms_norm_eps"]) == (5e6, 1e-5)


@pytest.mark.parametrize(
    ("architecture", "marks", "message"),
    [
        ("qwen3vl", {}, "is the text_encoder of Krea 2 or Qwen-Image 2.1"),
        ("olmo2", {}, "llama.cpp's architecture 'olmo2'"),
        ("qwen3", {"qwen3.rope.scaling.type": "yarn"}, "scales its rotary embedding by 'yarn'"),
    ],
)
def test_another_architecture_of_the_same_shapes_is_refused(build, model, architecture, marks, message):
    encoder, settings = model("z_image")
    file = llama_cpp.write_decoder("a.gguf", "qwen3", decoder_of(encoder))
    tensors = {name: torch.zeros(entry.shape) for name, entry in header_of(Path(file)).tensors.items()}
    with pytest.raises(KilnError, match=message):
        build(
            "export:text_encoder_fp32",
            **settings,
            text_encoder=llama_cpp.write("b.gguf", architecture, tensors, **marks),
        )


def test_a_file_in_shards(build, model):
    encoder, settings = model("z_image")
    whole = gguf.GGUFReader(llama_cpp.write_decoder("whole.gguf", "qwen3", decoder_of(encoder)))
    writer = gguf.GGUFWriter("split.gguf", "qwen3", split_max_tensors=20)
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    llama_cpp.finish(writer)
    assert_read_as(build, encoder, "split-00002-of-00002.gguf", settings)
    shutil.move("split-00002-of-00002.gguf", "elsewhere")
    with pytest.raises(KilnError, match=r"split-00002-of-00002\.gguf is not beside it"):
        build("export:text_encoder_fp32", **settings, text_encoder="split-00001-of-00002.gguf")


def test_neither_a_vocabulary_nor_a_large_table_is_held(tmp_path, monkeypatch):
    table = torch.randn(8192, 256, generator=torch.Generator().manual_seed(0))
    fields = {
        "tokenizer.ggml.tokens": [f"t{index}" for index in range(20_000)],
        "tokenizer.ggml.scores": [0.5] * 20_000,
    }
    file = Path(llama_cpp.write(tmp_path / "a.gguf", "qwen3", {"token_embd.weight": table}, **fields))
    monkeypatch.setattr(evaluate, "_LARGE", 2**16)
    monkeypatch.setattr(evaluate.digests, "PIECE", 2**16)
    header_of(Path(llama_cpp.write(tmp_path / "imports.gguf", "qwen3", {"token_embd.weight": table[:1]})))
    tracemalloc.start()
    (tensor,), total = dequantized(stored_tensors(file)).values(), 0.0
    for piece in evaluate.pieces(tensor):
        total += np.abs(piece).sum(dtype=np.float64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.operands[0].length / 2
    meant = gguf.dequantize(gguf.quantize(table.numpy(), kind := gguf.GGMLQuantizationType.Q8_0), kind)
    assert total == pytest.approx(np.abs(meant).sum(dtype=np.float64), rel=1e-12)
    np.testing.assert_array_equal(evaluate.whole(tensor), meant)

"""Scaled fp8 and GGUF are dequantized as they stream, and other packed formats are named."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from diffusers.models.model_loading_utils import load_gguf_checkpoint
from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor
from safetensors.torch import load_file, save_file

from modelkiln.errors import KilnError
from modelkiln.store import digests
from modelkiln.weights.evaluate import whole
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.formats.packed import dequantized
from support import miniatures, originals, reference
from support.adapters import assert_merged, kohya, pairs, snapshot
from support.foreign_files import Type, finish, write_gguf
from support.matching import SMALL, assert_holds, exported, record
from support.originals import as_bytes, scaled_fp8

FP8 = torch.ones(2, 2).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("layout", ["older", "comfy_quant", "metadata", "rows"])
def test_scaled_fp8_equals_its_values_times_its_scales(build, pipeline, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(digests, "PIECE", 2**10)
    # OpenCLIP's layers are renamed and cut in three after they are scaled.
    prefix, settings = "cond_stage_model.model.", {"base": pipeline("sd2"), **SMALL}
    stored, metadata, meant = scaled_fp8(originals.of_miniature("sd2", pipeline("sd2")), layout, prefix)
    save_file(stored, tmp_path / "fp8.safetensors", metadata)
    save_file(meant, tmp_path / "meant.safetensors")
    expected = exported(build("export:text_encoder_fp32", source="meant.safetensors", **settings))
    step = build("verify:text_encoder_fp32", source="fp8.safetensors", **settings)
    assert "trace:text_encoder_fp32" not in build.ran
    np.testing.assert_equal(exported(step), expected)
    assert record(step)["engine"]["result"] == "passed"


def test_scaled_fp8_in_a_folder_takes_a_lora_and_a_new_scale_is_new_weights(build, pipeline, tmp_path):
    file = miniatures.weights_file(shutil.copytree(pipeline("flux_dev") / "transformer", tmp_path / "fp8"))
    stored, _, meant = scaled_fp8(load_file(file), "older")
    file.unlink()
    save_file(stored, file)
    (model := reference.load(pipeline("flux_dev") / "transformer")).load_state_dict(meant)
    assert_holds(build("export:transformer_bf16", transformer="fp8"), model, torch.bfloat16)
    assert record(build("verify:transformer_fp32", transformer="fp8", **SMALL))["engine"]["result"] == "passed"

    before, layers = snapshot(model), list(pairs(model))
    save_file(kohya("lora_transformer_", layers), tmp_path / "lora.safetensors")
    for name, down, up in layers:
        model.get_submodule(name).weight.data += 1.5 / len(down) * up @ down
    assert_merged(build("export:transformer_fp32", transformer="fp8", loras="lora.safetensors"), model, before)
    save_file(stored | {"proj_out.scale_weight": torch.tensor(1.0)}, file)
    build("export:transformer_fp32", transformer="fp8", loras="lora.safetensors")
    assert build.ran == ["checkpoint:transformer", "export:transformer_fp32"]


@pytest.mark.parametrize("kind", "Q2_K Q3_K Q4_0 Q4_1 Q4_K Q5_0 Q5_1 Q5_K Q6_K Q8_0 IQ4_NL BF16".split())  # noqa: SIM905
def test_ggufs_types_are_what_diffusers_unpacks(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(digests, "PIECE", 2**12)
    values_each, bytes_each = gguf.GGML_QUANT_SIZES[Type[kind]]
    # Bytes of this range make scales of about one, wherever in a block those lie.
    blocks = np.random.default_rng(0).integers(48, 64, (7, 512 // values_each * bytes_each), np.uint8)
    (writer := gguf.GGUFWriter(file := tmp_path / "blocks.gguf", "flux")).add_tensor("w", blocks, raw_dtype=Type[kind])
    finish(writer)
    found = whole(dequantized(stored_tensors(file))["w"]).astype(np.float32)
    # diffusers computes in fp16.
    assert (
        reference.relative_error(found, dequantize_gguf_tensor(load_gguf_checkpoint(file)["w"]).float().numpy()) < 1e-3
    )


def test_a_unet_in_gguf(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "PIECE", 2**10)
    tensors = originals.unet(load_file(miniatures.weights_file(pipeline("sd1") / "unet")), miniatures.UNET)
    save_file(write_gguf(tmp_path / "unet.gguf", tensors, Type.Q4_0), tmp_path / "meant.safetensors")
    expected = exported(build("export:unet_fp32", source=pipeline("sd1"), unet="meant.safetensors"))
    step = build("verify:unet_fp32", source=pipeline("sd1"), unet="unet.gguf", **SMALL)
    np.testing.assert_equal(exported(step), expected)
    assert record(step)["engine"]["result"] == "passed"


def test_t5_under_llama_cpps_names(build, pipeline, tmp_path):
    model = reference.load(pipeline("flux_schnell") / "text_encoder_2")
    theirs = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2)
    names = {name: theirs.get_name(name, [".weight"]) for name in model.state_dict() if "embed_tokens" not in name}
    meant = write_gguf(tmp_path / "t5.gguf", {new: model.state_dict()[old] for old, new in names.items()})
    model.load_state_dict({old: meant[new] for old, new in names.items()}, strict=False)
    assert_holds(build("export:text_encoder_2_fp32", text_encoder_2="t5.gguf"), model)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-100], "it is truncated"),
        (lambda data: data[:16] + bytes([255] * 8) + data[24:], "gguf library cannot read"),
        (lambda data: data[:4] + bytes([9]) + data[5:], "version 9"),
    ],
)
def test_a_damaged_gguf_file(tmp_path, damage, words):
    write_gguf(file := tmp_path / "model.gguf", {"w": torch.ones(8, 32)})
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(KilnError, match=words):
        stored_tensors(file)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"a.qweight": torch.ones(1)}, "GPTQ, AWQ or SVDQuant"),
        ({"a.weight._data": FP8}, "quanto"),
        ({"a.weight_scale_2": torch.ones(1)}, "NVFP4"),
        ({"a.weight": FP8, "a.weight_scale": torch.ones(2, 2)}, "fp8 in blocks"),
        ({"a.weight": FP8.view(torch.int8), "a.weight_scale": torch.ones(1)}, "scaled integers"),
        ({"a.comfy_quant": as_bytes({"format": "mxfp4"})}, "quantized with mxfp4"),
        ({"a.comfy_quant": as_bytes({"format": "float8_e4m3fn", "convrot": True})}, "convrot"),
        ({"a.weight": FP8, "a.comfy_quant": as_bytes({"format": "float8_e4m3fn"})}, "has no scale for it"),
        ({"a.comfy_quant": as_bytes([1])}, "in a way that is not known"),
    ],
)
def test_other_packed_formats_are_named(tmp_path, tensors, words):
    save_file(tensors, file := tmp_path / "model.safetensors")
    with pytest.raises(KilnError, match=words):
        dequantized(stored_tensors(file))

"""verify passes what is right, and fails and explains what is not."""

import json
import re
import shutil
from pathlib import Path

import peft
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from modelkiln.checking.deferred import deferred
from modelkiln.checking.reference import Reference
from modelkiln.errors import KilnError
from modelkiln.graph.wrapper import Wrapper
from modelkiln.weights import arrange, loras
from modelkiln.weights.formats import pickles
from modelkiln.weights.formats.index import stored_tensors
from support import cases, miniatures, originals, reference
from support.adapters import LORAS, kohya, load_pipeline, pairs, spelt
from support.foreign_files import Callback, Payload
from support.matching import SMALL, record, scaled_copy, suggested
from support.single_files import original, saved
from support.workspace import ENGINE, manifest


@pytest.mark.usefixtures("compiled_here")
@pytest.mark.parametrize(("name", "component"), [cases.param(*each) for each in cases.CASES])
def test_every_component_passes(build, pipeline, name, component):
    found = record(build(f"verify:{component.name}_fp32", source=pipeline(name), **SMALL | miniatures.settings(name)))
    assert (found["onnx"]["result"], found["engine"]["result"]) == ("passed", "passed")


@pytest.mark.slow
def test_records_statistics_and_a_new_tolerance_recompiles_nothing(kiln):
    task, small = "verify:unet_fp16", ["height=64", "width=64"]
    result = kiln.run(task, *small)
    assert result.ran == [task]
    assert "optimized ONNX: passed (relative L2 error" in result.out
    found = json.loads((kiln.artifact("unet_fp16") / f"{ENGINE}.verify.json").read_text())
    assert 1e-4 < found["onnx"]["outputs"]["out_sample"]["relative_l2"] < found["tolerance"] == 1e-2
    assert kiln.run(task, *small).ran == []

    strict = kiln.attempt(task, *small, "tolerance=1e-6")
    assert (strict.code, strict.ran) == (1, [task])
    assert "does not match PyTorch" in strict.err
    assert kiln.states(*small, "tolerance=1e-6")[task] == "stale"


def narrowed(tensors):
    return {name: tensor.half() for name, tensor in tensors.items()}


@pytest.mark.usefixtures("in_the_project")
@pytest.mark.parametrize(
    ("artifact", "form"),
    [
        *((f"{part}_fp32", form) for part in ("unet", "text_encoder") for form in ("folder", "LoRA", "single file")),
        ("unet_fp32", "LoRA that only modelkiln merges"),
        ("transformer_fp32", "single file"),
        ("transformer_w8a8", "folder"),
    ],
)
def test_a_model_that_is_too_large_is_compared_a_layer_at_a_time(build, pipeline, monkeypatch, artifact, form):
    def watched(self, inputs, call=Reference.results):
        matrices = [weight for name, weight in self.model.named_parameters() if weight.ndim > 1 and "lora" not in name]
        # The temporary folder of a single file has fp32 already, and is mapped.
        in_memory.append(sum(type(weight.data) is torch.Tensor and not is_mapped(weight) for weight in matrices))
        return call(self, inputs)

    def is_mapped(weight):
        spans = (area.addr.split("-") for area in psutil.Process().memory_maps(False) if ".safetensors" in area.path)
        return any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in spans)

    part, name = artifact.rpartition("_")[0], "z_image" if "transformer" in artifact else "sd1"
    source, in_memory = shutil.copytree(pipeline(name) / part, Path(part)), []
    save_file(narrowed(load_file(file := miniatures.weights_file(source))), file, {"format": "pt"})
    settings = {part: part}
    if form == "single file" and name == "sd1":
        save_file(narrowed(originals.of_miniature(name, pipeline(name))), "single.safetensors")
        settings = {"source": "single.safetensors", "base": pipeline(name)}
    elif form == "single file":
        settings = {part: saved(narrowed(original(source)), "single.safetensors"), "base": pipeline(name)}
    elif form == "LoRA":
        save_file(LORAS["kohya"](load_pipeline(name, pipeline(name))), "lora.safetensors")
        settings = {"source": pipeline(name), part: part, "loras": "lora.safetensors"}
    elif form != "folder":
        save_file({"lora_unet_conv_in.diff": torch.ones_like(load_file(file)["conv_in.weight"])}, "lora.safetensors")
        settings["loras"] = "lora.safetensors"
    monkeypatch.setattr(Reference, "results", watched)
    monkeypatch.setattr("modelkiln.checking.loading._SHARD_BYTES", 50_000)
    found = []
    for memory in ({}, {"memory_gb": 1e-6}):
        step = build(f"verify:{artifact}", **settings, **SMALL, **memory)
        found.append(record(step))
        step.outputs[0].unlink()
    assert in_memory[-1] == 0
    assert in_memory[0] > 0 or form == "single file"
    assert found[1]["engine"]["result"] == "passed"
    assert found[0]["onnx"] == found[1]["onnx"]
    assert found[0].get("layers") == pytest.approx(found[1].get("layers"))


def test_a_deferred_weight_is_read_only_when_it_meets_a_tensor_and_is_never_changed():
    weight, reads = torch.arange(24.0).reshape(4, 6), []
    stand_in = deferred(weight, lambda: reads.append(1) or weight.clone())

    def converted(tensor):
        return torch.cat(tensor.chunk(2)[::-1]).t().reshape(3, 8) * 2

    result = converted(stand_in)
    assert reads == []
    assert torch.equal(result @ torch.ones(8), converted(weight) @ torch.ones(8))
    with pytest.raises(RuntimeError, match="changes a weight in place"):
        stand_in.add_(1)


def test_fails_on_two_swapped_tensors(build, pipeline, monkeypatch):
    arranged = arrange.arranged
    names = [f"mid_block.resnets.0.{layer}.bias" for layer in ("norm1", "norm2")]
    swapped = dict(zip(names, reversed(names), strict=True))
    stored = stored_tensors(miniatures.weights_file(pipeline("sd1") / "unet"))
    monkeypatch.setattr(arrange, "arranged", lambda slot, _: arranged(slot, stored[swapped.get(slot.name, slot.name)]))
    with pytest.raises(KilnError, match="optimized ONNX does not match PyTorch"):
        build("verify:unet_fp32", source=pipeline("sd1"), **SMALL)


def test_fails_on_a_fault_in_our_forward(build, tmp_path, monkeypatch):
    forward = Wrapper.forward
    monkeypatch.setattr(Wrapper, "forward", lambda self, x, timestep, text: forward(self, x, timestep + 1, text))
    # A config of its own, so that no other test is given this graph.
    folder = miniatures.write_part(tmp_path / "unet", miniatures.UNET | {"norm_eps": 1.25e-5})
    with pytest.raises(KilnError, match="does not match PyTorch"):
        build("verify:unet_fp32", unet=folder, **SMALL)


@pytest.mark.parametrize("fault", ["another part", "another layer"])
def test_fails_on_a_fault_in_our_reading_of_a_loras_names(build, pipeline, tmp_path, monkeypatch, fault):
    def misread(key, targets, named, address_of=loras.keys.address_of):
        found = address_of(key, targets, named)
        if fault == "another part":
            return found._replace(targets=targets[-1:])
        return found._replace(layer=re.sub("[qk]_proj", lambda m: {"q": "k_proj", "k": "q_proj"}[m[0][0]], found.layer))

    model = reference.load(pipeline("sd1") / "text_encoder")
    save_file(kohya("lora_te_text_model_", pairs(model)), tmp_path / "lora.safetensors")
    settings = {"source": pipeline("sd1"), "loras": "lora.safetensors", **SMALL}
    assert record(build("verify:text_encoder_fp32", **settings))["engine"]["result"] == "passed"
    monkeypatch.setattr(loras.keys, "address_of", misread)
    (tmp_path / "lora.safetensors").touch()  # What was made of the file is remembered until it changes.
    with pytest.raises(KilnError, match="does not match PyTorch"):
        build("verify:text_encoder_fp32", **settings)


def test_fails_on_a_fault_in_our_reading_of_a_pickle(build, pipeline, tmp_path, monkeypatch):
    tensors = originals.of_miniature("sd1", pipeline("sd1"))
    name = "cond_stage_model.transformer.text_model.final_layer_norm.weight"
    tensors[name] = torch._neg_view(tensors[name])
    content = {"state_dict": tensors, "callbacks": {Callback: Callback(best=1)}, "trap": Payload(tmp_path / "ran")}
    for stem in ("sound", "misread"):
        torch.save(content, tmp_path / f"{stem}.ckpt")
    settings = {"base": pipeline("sd1"), **SMALL}
    assert record(build("verify:text_encoder_fp32", source="sound.ckpt", **settings))["engine"]["result"] == "passed"
    monkeypatch.setattr(pickles, "Entry", lambda *fields, entry=pickles.Entry: entry(*fields[:5]))
    with pytest.raises(KilnError, match="does not match PyTorch"):
        build("verify:text_encoder_fp32", source="misread.ckpt", **settings)
    assert not (tmp_path / "ran").exists()


def test_names_an_overflow_and_its_cure_works(build, pipeline, tmp_path):
    vae = scaled_copy(pipeline("sd1") / "vae", tmp_path / "vae", {"mid_block.resnets.1.conv2": 1e5})
    with pytest.raises(KilnError, match=r"overflows first in encoder\.mid_block\.resnets\.1\.conv2") as error:
        build("verify:vae_encoder_fp16", vae=vae, **SMALL)
    assert record(build("verify:vae_encoder_fp16", vae=vae, keep_fp32=suggested(error), **SMALL))["overflow"] is None


@pytest.mark.slow
def test_fails_on_trained_t5_all_in_fp16(build, flan_t5):
    settings = {"text_encoder_2": flan_t5, "backend": "onnxruntime"}
    with pytest.raises(KilnError, match=r"overflows first in encoder\.block") as error:
        build("verify:text_encoder_2_fp16", keep_fp32="", **settings)
    print(error.value)
    cured = build("verify:text_encoder_2_fp16", keep_fp32=suggested(error), **settings)
    assert (record(cured)["onnx"]["result"], record(cured)["overflow"]) == ("passed", None)
    assert record(build("verify:text_encoder_2_fp16", **settings))["onnx"]["result"] == "passed"


@pytest.mark.backend("tensorrt-rtx")
def test_an_engine_that_cannot_run_here_is_not_passed(build, pipeline, monkeypatch):
    monkeypatch.setattr("modelkiln.backends.devices.nvidia_gpus", list)
    found = record(build("verify:text_encoder_fp16", source=pipeline("sd1"), backend="tensorrt-rtx", target="sm89"))
    assert found["onnx"]["result"] == "passed"
    assert found["engine"] == {
        "result": "not run",
        "why": "it is for the NVIDIA target sm89, and the GPUs here are: none",
    }


def test_bf16_is_verified_where_no_engine_can_be_built(build, pipeline):
    found = record(build("verify:transformer_bf16", source=pipeline("flux_dev"), **SMALL))
    assert (found["onnx"]["result"], found["engine"]["result"]) == ("passed", "not run")


@pytest.mark.backend("migraphx")
@pytest.mark.parametrize("options", [{}, {"quantize": True}, {"fast_math": False, "offload_copy": False}], ids=str)
def test_a_ref_mxr_is_run(build, pipeline, options):
    step = build("verify:text_encoder_fp16", source=pipeline("sd1"), backend="migraphx", target="ref", **options)
    assert record(step)["engine"]["result"] == "passed"
    graph = "fp32" if options.get("quantize") else "fp16"
    assert build.ran[-3:-1] == [f"optimize:text_encoder_{graph}", "compile:text_encoder_fp16"]
    assert record(step)["engine"]["outputs"]["last_hidden_state"]["relative_l2"] > 1e-5  # It did compute in fp16.


@pytest.mark.slow
@pytest.mark.parametrize("component", ["unet", "text_encoder"])
@pytest.mark.parametrize("spelling", ["kohya", "peft"])
def test_a_single_file_with_a_lora(build, pipeline, tmp_path, component, spelling):
    torch.save(originals.of_miniature("sd2", pipeline("sd2")), tmp_path / "model.ckpt")
    save_file(LORAS[spelling](load_pipeline("sd1", pipeline("sd2"))), tmp_path / "lora.safetensors")
    settings = {"source": "model.ckpt", "base": pipeline("sd2"), "loras": "lora.safetensors:0.7", **SMALL}
    assert record(build(f"verify:{component}_fp32", **settings))["engine"]["result"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("spelling", [*LORAS, "no prefix", "a PEFT folder"])
def test_every_spelling_of_a_lora_passes_for_every_part(build, pipeline, tmp_path, spelling):
    pipe, file = load_pipeline("sdxl", pipeline("sdxl")), tmp_path / "lora.safetensors"
    if spelling == "a PEFT folder":
        config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["to_q"], init_lora_weights=False)
        peft.get_peft_model(pipe.unet, config).save_pretrained(file := tmp_path / "adapter")
    else:
        save_file(LORAS[spelling](pipe) if spelling in LORAS else spelt("{}.lora_{}.weight", pairs(pipe.unet)), file)
    for component in ("unet", "text_encoder", "text_encoder_2"):
        step = build(f"verify:{component}_fp32", source=pipeline("sdxl"), loras=f"{file}:0.7", **SMALL)
        assert record(step)["engine"]["result"] == "passed"
        assert "not checked" not in str(manifest(step.outputs[0])["stats"]["summary"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "component", "clip_skip"),
    [
        ("sdxl", "controlnet", 0),
        ("sdxl", "text_encoder", 0),
        ("sdxl", "text_encoder_2", 1),
        ("sd1", "text_encoder", 1),
        ("sd1", "vae_encoder", 0),
    ],
)
def test_the_parts_of_a_single_file_pass(build, pipeline, tmp_path, name, component, clip_skip):
    tensors = originals.of_miniature(name, pipeline(name))
    torch.save(tensors, tmp_path / "model.ckpt", _use_new_zipfile_serialization=bool(clip_skip))
    step = build(f"verify:{component}_fp32", source="model.ckpt", base=pipeline(name), clip_skip=clip_skip, **SMALL)
    assert record(step)["engine"]["result"] == "passed"


@pytest.mark.slow
def test_bench_measures_all_three_every_time(kiln, monkeypatch):
    arguments, expected = ["bench:text_encoder_fp32"], ["onnxruntime", "PyTorch", "torch.compile"]
    # A forked worker has imported torch, which has read the variable that the other tests set.
    monkeypatch.setattr(type(kiln), "fork_environment", None)
    kiln.env |= {"TORCH_COMPILE_DISABLE": "0", "TORCHINDUCTOR_CACHE_DIR": kiln.folder / "inductor"}
    lines = kiln.run(*arguments).out.splitlines()
    has_compiler = bool(shutil.which("g++"))
    assert [line.split()[0] for line in lines if "PyTorch's speed" in line] == expected[: 2 + has_compiler]
    assert any((kiln.folder / "inductor").rglob("*.so")) == has_compiler
    (file,) = kiln.artifact("text_encoder_fp32").glob("*/*.bench.json")
    assert all(
        each["median_ms"] > 0 < each["memory_bytes"] for each in json.loads(file.read_text())["results"].values()
    )
    kiln.env |= {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": kiln.folder / "other"}
    again = kiln.run(*arguments)
    assert again.ran == arguments
    assert "torch.compile was not measured, as it failed with" in again.out
    assert list(json.loads(file.read_text())["not_measured"]) == ["torch.compile"]

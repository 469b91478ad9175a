"""LoRAs merged while streaming equal diffusers' fuse_lora."""

import diffusers
import numpy as np
import onnx_ir as ir
import peft
import pytest
import torch
from safetensors.torch import save_file

from modelkiln.errors import KilnError
from support import originals, reference
from support.adapters import DOWN, LORAS, UP, assert_merged, in_blocks, kohya, load_pipeline, pairs, snapshot, spelt
from support.workspace import TASK


@pytest.mark.parametrize("spelling", LORAS)
def test_matches_fuse_lora(build, pipeline, tmp_path, spelling):
    name = "sdxl" if "SDXL" in spelling else "sd1"
    pipe = load_pipeline(name, pipeline(name))
    tensors = LORAS[spelling](pipe)
    parts = ["unet", "text_encoder", "text_encoder_2"][
        : {"attention processors": 1, "kohya for SDXL": 3}.get(spelling, 2)
    ]
    before = {part: snapshot(getattr(pipe, part)) for part in parts}
    save_file(tensors, tmp_path / "lora.safetensors")
    pipe.load_lora_weights(tmp_path / "lora.safetensors")
    pipe.fuse_lora(lora_scale=0.8)
    pipe.unload_lora_weights()
    for part in parts:
        step = build(f"export:{part}_fp32", source=pipeline(name), loras="lora.safetensors:0.8")
        assert_merged(step, getattr(pipe, part), before[part])


def test_several_at_once_with_scales(build, pipeline, tmp_path):
    pipe = load_pipeline("sd1", pipeline("sd1"))
    before = snapshot(pipe.unet)
    files = [tmp_path / "ink.safetensors", tmp_path / "paper.safetensors"]
    save_file(kohya("lora_unet_", pairs(pipe.unet, in_blocks)), files[0])
    save_file(spelt("unet.{}.lora_{}.weight", pairs(pipe.unet, lambda name: "attn1" in name, seed=1)), files[1])
    for file in files:
        pipe.load_lora_weights(file, adapter_name=file.stem)
    pipe.set_adapters(["ink", "paper"], [0.7, -0.4])
    pipe.fuse_lora(adapter_names=["ink", "paper"])
    pipe.unload_lora_weights()
    loras = [{"source": "ink.safetensors", "scale": 0.7}, {"source": "paper.safetensors", "scale": -0.4}]
    assert_merged(build("export:unet_fp32", source=pipeline("sd1"), loras=loras), pipe.unet, before)


@pytest.mark.parametrize("saved_by", ["peft", "diffusers"])
@pytest.mark.parametrize("rslora", [False, True])
def test_alpha_that_is_kept_outside_the_tensors(build, pipeline, tmp_path, saved_by, rslora):
    model = reference.load(pipeline("flux_dev") / "transformer")
    before = snapshot(model)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, alpha_pattern={"to_k": 1}, target_modules=["to_q", "to_k", "proj_out"],
        init_lora_weights=False, use_rslora=rslora,
    )  # fmt: skip
    torch.manual_seed(0)
    if saved_by == "peft":
        adapted = peft.get_peft_model(model, config)
        adapted.save_pretrained(tmp_path / "adapter")
        model = adapted.merge_and_unload()
    else:
        model.add_adapter(config)
        layers = peft.get_peft_model_state_dict(model)
        diffusers.FluxPipeline.save_lora_weights(
            tmp_path / "adapter", transformer_lora_layers=layers, transformer_lora_adapter_metadata=config.to_dict()
        )
        model.fuse_lora()
        model.unload_lora()
    assert_merged(build("export:transformer_fp32", source=pipeline("flux_dev"), loras="adapter"), model, before)


def test_kohyas_fused_flux_layers(build, pipeline, tmp_path):
    # diffusers converts these only at full width, so the reference adds them to the original layers.
    model = reference.load(pipeline("flux_dev") / "transformer")
    before, random = snapshot(model), torch.Generator().manual_seed(0)
    layers = [
        (
            name.removesuffix(".weight"),
            torch.randn(2, weight.shape[1], generator=random) / 8,
            torch.randn(len(weight), 2, generator=random) / 8,
        )
        for name, weight in originals.flux(before, model.config).items()
        if weight.ndim == 2
    ]
    save_file(kohya("lora_unet_", layers), tmp_path / "lora.safetensors")
    step = build("export:transformer_fp32", source=pipeline("flux_dev"), loras="lora.safetensors")
    stored = {
        v.name: torch.tensor(v.const_value.numpy())
        for v in ir.load(step.folder / "model.onnx").graph.initializers.values()
        if v.name in before
    }
    old, new = (originals.flux(each, model.config) for each in (before, stored))
    for name, down, up in layers:
        np.testing.assert_allclose(new[f"{name}.weight"], old[f"{name}.weight"] + 0.75 * up @ down, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_a_lora_reruns_export_and_compile_of_what_it_touches(kiln):
    save_file(kohya("lora_unet_", pairs(reference.load(kiln.unet.parent), in_blocks)), kiln.folder / "ink.safetensors")
    tasks, weights = [TASK, "export:text_encoder_fp32"], kiln.artifact("unet_fp16") / "weights.pb"
    kiln.run(*tasks)
    seen = [weights.read_bytes()]
    for scale in (0.8, 0.5, 0.8, 0):
        assert kiln.run(*tasks, f"loras=ink.safetensors:{scale}").ran == ["export:unet_fp16", TASK]
        seen.append(weights.read_bytes())
    assert [seen.index(each) for each in seen] == [0, 1, 2, 1, 0]


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (kohya("lora_unet_", [("conv_inn", DOWN, UP)]), "lora_unet_conv_inn.lora_down.weight .* matches no layer"),
        (kohya("lora_te2_", [("fc1", DOWN, UP)]), "lora_te2_fc1.* which Stable Diffusion does not have"),
        (kohya("lora_unet_", [("conv_out", DOWN, UP)]), "lora_unet_conv_out.* do not fit conv_out.weight"),
        (kohya("lora_unet_", [("conv_in", DOWN * np.nan, UP)]), "lora_down.weight in .*lora.safetensors holds NaN"),
        ({"lora_unet_conv_in.lora_up.weight": UP}, "lacks the other half"),
        ({"lora_unet_conv_in.hada_w1_a": UP}, "hada_w1_a .* lacks the other half"),
        ({"conv_in.weight": UP}, "is not a key of a LoRA"),
    ],
)
def test_refusals_name_the_key(build, pipeline, tmp_path, tensors, words):
    save_file(tensors, tmp_path / "lora.safetensors")
    with pytest.raises(KilnError, match=words):
        build("export:unet_fp32", source=pipeline("sd1"), loras="lora.safetensors")

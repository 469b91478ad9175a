"""Quantized artifacts of whole networks: their numbers, their engines, and what `verify` says of them."""

import json
import re

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.backends.onnxruntime import lowering
from modelkiln.models import registry
from modelkiln.quantize.layout import is_kept
from support import drawing, miniatures, original_transformers, originals, reference
from support.quantized_layers import lowered_for_tensorrt
from support.quantizing import DYNAMIC, SMALL, few_prompts, findings, layers, rounded_weight, slots
from support.reference import RoundingSession, psnr
from support.workspace import edit_tensors, manifest

EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]
WIDE_FLUX = miniatures.FLUX_TRANSFORMER | {"attention_head_dim": 32, "axes_dims_rope": [8, 12, 12]}


def test_every_denoiser_and_text_encoder_can_be_quantized():
    for component in (each for family in registry().families for each in family.components):
        is_denoiser = component.name.startswith(("unet", "transformer", "controlnet", "refiner"))
        expected = ["w8", "w4", *["int8", "fp8"] * is_denoiser, *DYNAMIC]
        expected *= is_denoiser or component.name.startswith("text_enc")
        assert component.quantizations == expected, component.name
        assert len({network.quantizing is None for network in component.networks}) <= 1, component.name


@pytest.mark.parametrize(
    ("name", "component", "quantization"),
    [
        ("sd2", "unet", "w4"),
        ("flux_schnell", "text_encoder_2", "w8"),
        pytest.param("sdxl", "text_encoder_2", "w4", marks=EXHAUSTIVE),
        pytest.param("sd1", "controlnet", "w8", marks=EXHAUSTIVE),
        pytest.param("wan", "text_encoder", "w8", marks=EXHAUSTIVE),
        pytest.param("z_image", "text_encoder", "w4", marks=EXHAUSTIVE),
        pytest.param("qwen_image", "text_encoder", "w8", marks=EXHAUSTIVE),
        pytest.param("flux2_dev", "text_encoder", "w8", marks=EXHAUSTIVE),
        *(
            pytest.param(each, "transformer", "w4", marks=EXHAUSTIVE)
            for each in ("wan", "z_image", "sd3", "qwen_image")
        ),
    ],
)
def test_weights_alone_equal_pytorch_with_rounded_weights(build, pipeline, name, component, quantization):
    step = build(f"optimize:{component}_{quantization}", source=pipeline(name), **SMALL | miniatures.settings(name))
    assert not any(task.startswith("calibrate") for task in build.ran)
    model = reference.load(pipeline(name) / component)
    inputs = reference.random_inputs(step.spec.module.signature, {"batch": 2, "sequence_length": 9} | drawing.SIZE)
    actual = reference.run_session(RoundingSession(step.outputs[0]), inputs)
    before, named = reference.outputs(component, model, inputs, actual), dict(model.named_parameters())
    stored = slots(step.folder)
    for layer, each in layers(step.folder).items():
        weight, scales = (
            named[min(filter(lambda key: key.endswith(f"{layer}.weight"), named), key=len)],
            stored[f"{layer}.weight_scale"],
        )
        restored = (stored[f"{layer}.weight"].reshape(scales.numel(), -1) * scales.reshape(-1, 1)).reshape(weight.shape)
        assert (restored - rounded_weight(weight.data, each["quantization"])).abs().median() < 1e-7
        weight.data = restored
    assert reference.worst_error(actual, reference.outputs(component, model, inputs, actual)) < 1e-4
    assert reference.worst_error(actual, before) > 1e-3


def family(name, component="transformer", marks=EXHAUSTIVE, **more):
    return pytest.param(name, component, more, marks=marks, id=f"{name}-{component}")


@pytest.mark.parametrize(
    ("name", "component", "more"),
    [
        family("sd2", "unet", pytest.mark.slow),
        family("sd1", "unet_controlled", hint="c.png"),
        family("sd1", "controlnet", hint="c.png"),
        family("sd1", "unet", hint="c.png"),
        family("sdxl", "unet"),
        family("ddpm", "unet"),
        family("sd3"),
        family("z_image", marks=pytest.mark.slow),
        family("qwen_image"),
        family("qwen_edit_plus", image="a.png"),
        family("flux2_dev"),
        family("flux2_klein", marks=pytest.mark.slow),
        family("kontext", image="a.png"),
        family("flux_union", "controlnet", hint="c.png", control_mode=1),
        family("wan_a14b", "transformer_2", pytest.mark.slow),
        family("wan_i2v", image="a.png"),
    ],
)
def test_every_family_calibrates_and_verifies(
    build, pipeline, small_references, tmp_path, monkeypatch, name, component, more
):
    monkeypatch.chdir(tmp_path)
    drawing.write_pictures()
    settings = few_prompts(tmp_path, name, **more)
    settings = {key: each for key, each in settings.items() if not key.startswith(("reference", "vision"))}
    settings |= {"reference_height": 64, "reference_width": 128} if name in ("kontext", "qwen_edit_plus") else {}
    # Taken for noise, an untrained UNet's results make the latents grow tenfold, as no trained one's do.
    settings |= {"prediction_type": "v_prediction"} if name.startswith("sd") and name != "sd3" else {}
    step = build(f"verify:{component}_int8", source=pipeline(name), **settings)
    found = findings(step)
    print(manifest(step.outputs[0])["stats"]["summary"][:2])
    assert (found["onnx"]["result"], found["engine"]["result"], found["inputs"]) == (
        "passed",
        "passed",
        "denoising run",
    )
    assert found["single_layers"]["result"] == "passed"
    assert found["layers"].keys() == layers(step.folder).keys()


def wide_flux(pipeline, tmp_path, name="flux_union"):
    """Returns settings for a transformer whose heads TensorRT fuses and whose rows hold a block."""
    part = miniatures.write_part(tmp_path / "wide", WIDE_FLUX | {"guidance_embeds": True})
    return few_prompts(tmp_path) | {"source": pipeline(name), "transformer": part, "sequence_length": 16}


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(
    ("quantization", "at_run_time"),
    [
        ("fp8", True),
        ("int8", False),
        ("w4", True),
        *(
            pytest.param(*each, marks=EXHAUSTIVE)
            for each in [("fp8", False), ("int8", True), ("w4", False), ("w8", True)]
        ),
    ],
)
def test_tensorrt_makes_quantized_kernels(build, pipeline, tmp_path, quantization, at_run_time):
    settings = wide_flux(pipeline, tmp_path) | {
        "backend": "tensorrt-rtx",
        "target": "sm89",
        "runtime_weights": at_run_time,
    }
    step = build(f"compile:transformer_{quantization}", **settings)
    stats = manifest(step.outputs[0])["stats"]
    print(stats)
    assert stats["fused_attention"] == 3
    if quantization in ("int8", "fp8"):
        # Where it has the weights, it merges a query's, a key's and a value's products.
        assert stats["quantized_kernels"] >= len(layers(step.folder)) // (1 if at_run_time else 2)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "w4", pytest.param("fp8", marks=EXHAUSTIVE)])
def test_tensorrts_rewrites_keep_a_quantized_networks_results(build, pipeline, tmp_path, quantization):
    step = build(f"optimize:transformer_{quantization}", precision="fp16", **wide_flux(pipeline, tmp_path))
    inputs = reference.random_inputs(step.spec.module.signature, {"batch": 2, "sequence_length": 9} | drawing.SIZE)
    paths = step.outputs[0], lowered_for_tensorrt(step.outputs[0], at_run_time=True)
    plain, lowered = (reference.run_session(RoundingSession(path), inputs) for path in paths)
    assert reference.worst_error(lowered, plain) < 1e-2


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_tensorrt_does_not_hold_every_widened_weight_at_once(build, tmp_path):
    part = miniatures.write_part(tmp_path / "part", miniatures.DDPM_UNET | {"block_out_channels": [256] * 4})
    sizes = {"height": 8, "width": 8, "backend": "tensorrt-rtx", "target": "sm89"}
    step = build("compile:unet_w8", unet=part, **sizes)
    assert manifest(step.outputs[0])["stats"]["activation_bytes"] < (step.folder / "weights.pb").stat().st_size


@pytest.mark.slow
def test_attention_in_fp8_is_close_to_the_float_models(build, pipeline, tmp_path):
    settings = wide_flux(pipeline, tmp_path) | {"precision": "fp16"}
    step = build("verify:transformer_fp8", **settings)
    assert manifest(step.folder / "model.onnx")["stats"]["fp8_attention"] == 3
    errors = [findings(step)["onnx"]["outputs"]["out_hidden_states"]["relative_l2"]]
    step = build("verify:transformer_fp8", **settings | {"precision": "fp32"})
    assert manifest(step.folder / "model.onnx")["stats"]["fp8_attention"] == 0
    assert errors[0] < 1.5 * findings(step)["onnx"]["outputs"]["out_hidden_states"]["relative_l2"]


def test_verify_names_the_layer_that_loses_most_and_its_cure_works(build, pipeline, tmp_path):
    culprit, part = (
        "transformer_blocks.0.ff.net.2",
        miniatures.write_part(tmp_path / "part", miniatures.FLUX_TRANSFORMER),
    )

    def spoil(tensors):
        # A huge weight for a channel that is always zero costs the float model nothing.
        tensors["transformer_blocks.0.ff.net.0.proj.weight"][0] = tensors["transformer_blocks.0.ff.net.0.proj.bias"][
            0
        ] = 0
        tensors[f"{culprit}.weight"][:, 0] = 1000

    edit_tensors(miniatures.weights_file(part), spoil)
    settings = SMALL | {"transformer": part, "sequence_length": 8, "tolerance": 0.02}
    with pytest.raises(KilnError, match="does not match the float model") as refusal:
        build("verify:transformer_w8", **settings)
    advised = json.loads(re.search(r"keep_float = (\[.*?\]) under \[components.transformer\]", str(refusal.value))[1])
    assert advised[0] == culprit
    step = build("verify:transformer_w8", keep_float=advised, **settings)
    assert findings(step)["inputs"] == "seeded"
    assert not set(advised) & layers(step.folder).keys()
    assert "no pipeline can give them" in manifest(step.outputs[0])["stats"]["summary"][-1]


def test_verify_notices_an_engine_that_computes_something_else(build, compiled_here, pipeline, tmp_path, monkeypatch):
    # The padding of each convolution is then one code above zero, which the whole network would not show.
    patches = lowering._patches

    def wrong(*arguments):
        with monkeypatch.context() as inner:
            inner.setattr(lowering, "_MIDDLE", 129)
            return patches(*arguments)

    monkeypatch.setattr(lowering, "_patches", wrong)
    with pytest.raises(KilnError, match=r"does not compute what its graph says: .* in \S+conv\d?, against"):
        build("verify:unet_int8", source=pipeline("sd2"), **few_prompts(tmp_path))


def test_a_text_encoder_is_verified_on_a_prompt_with_no_denoiser_loaded(build, pipeline):
    assert findings(build("verify:text_encoder_w8", source=pipeline("sd2"), **SMALL))["inputs"] == "denoising run"
    assert not any("unet" in task for task in build.ran)


@pytest.mark.parametrize("layout", ["older", "comfy_quant"])
def test_an_fp8_checkpoint_keeps_its_codes_and_needs_no_calibration(build, pipeline, tmp_path, layout):
    floats = load_file(miniatures.weights_file(pipeline("flux2_dev") / "transformer"))
    stored, metadata, _ = originals.scaled_fp8(original_transformers.flux2(floats, None), layout)
    suffix, without = (".scale_input" if layout == "older" else ".input_scale"), "single_blocks.0.linear2"
    scaled = [
        name.removesuffix(".weight") for name, each in stored.items() if name.endswith(".weight") and each.itemsize == 1
    ]
    stored |= {name + suffix: torch.tensor(2.0 ** -(3 + len(name) % 3)) for name in scaled}
    del stored[without + suffix]
    save_file(stored, tmp_path / "fp8.safetensors", metadata)

    step = build(
        "verify:transformer_fp8",
        source="fp8.safetensors",
        base=pipeline("flux2_dev"),
        **miniatures.settings("flux2"),
        **SMALL,
    )
    assert "calibrate:transformer" not in build.ran
    assert manifest(step.folder / "weights.pb")["inputs"]["calibration"] == "the checkpoint's own"
    assert [name for name in layers(step.folder) if name.startswith("single_transformer_blocks.0")] == [
        "single_transformer_blocks.0.attn.to_qkv_mlp_proj"
    ]
    found, fused = slots(step.folder), "double_blocks.0.img_attn.qkv"
    codes = torch.cat([found[f"transformer_blocks.0.attn.to_{each}.weight"] for each in "qkv"])
    assert torch.equal(codes, stored[f"{fused}.weight"].view(torch.float8_e4m3fn).float())
    assert found["transformer_blocks.0.attn.to_k.input_gain"] * stored[fused + suffix] == 2**-9


@pytest.mark.published
@pytest.mark.parametrize(
    ("published", "outer"),
    [("sd15/unet", 0), ("flux-dev/transformer", 0), ("wan22-t2v-a14b/transformer", 6), ("qwen-image/transformer", 4)],
)
def test_most_of_a_published_denoiser_is_quantized(published, outer):
    config = json.loads((miniatures.PUBLISHED / published / "config.json").read_text())
    network = next(each for each in registry().networks.values() if each.architecture.name == config["_class_name"])
    modules = network.architecture.without_weights(config).named_modules()
    sizes = {name: each.weight.numel() for name, each in modules if isinstance(each, torch.nn.Linear | torch.nn.Conv2d)}
    kept = [name for name in sizes if is_kept(name, network.quantizing.keep_float)]
    assert {next(iter(sizes)), "conv_out" if "unet" in published else "proj_out"} <= set(kept)
    assert sum(map(sizes.get, kept)) < 0.07 * sum(sizes.values())
    assert len(set(network.quantizing.keep_float_with_activations(config))) == outer


@pytest.mark.slow
@pytest.mark.backend("migraphx")
@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=EXHAUSTIVE)])
def test_an_int8_mxr_matches_its_graph(build, pipeline, tmp_path, precision):
    settings = few_prompts(tmp_path, "ddpm") | {"backend": "migraphx", "target": "ref", "height": 8, "width": 8}
    found = findings(build("verify:unet_int8", source=pipeline("ddpm"), precision=precision, **settings))
    print(found["onnx"]["why"], found["engine"]["why"], found["single_layers"]["why"])
    assert found["engine"]["result"] == found["single_layers"]["result"] == "passed"


@pytest.mark.slow
def test_the_trained_model_draws_nearly_the_same_pictures(build, cifar, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def pictures(pipe):
        generators = [torch.Generator().manual_seed(seed) for seed in range(4)]
        return pipe(batch_size=4, generator=generators, num_inference_steps=10).images

    expected = pictures(diffusers.DDIMPipeline.from_pretrained(cifar))
    (tmp_path / "few.toml").write_text("steps = 4\n")
    for quantization, least in {"w8": 45, "fp8": 40, "int8": 38}.items():
        settings = {"backend": "onnxruntime", "quantization": quantization, "calibration_prompts": "few.toml"}
        drawn = pictures(modelkiln.pipeline(source=cifar, scheduler="ddim", **settings))
        print(f"{quantization}: {(quality := np.mean(list(map(psnr, drawn, expected)))):.1f} dB")
        assert quality >= least

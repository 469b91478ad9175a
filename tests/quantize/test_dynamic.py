"""The quantizations that scale activations at each call: their engines, their targets, and what they compose with."""

import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import modelkiln
from modelkiln import KilnError
from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.backends.tensorrt.rtx import TensorRTRTX
from modelkiln.plan import on_request
from modelkiln.quantize import kernels
from modelkiln.quantize.layout import QuantizedLayer
from modelkiln.quantize.schemes import schemes
from modelkiln.quantize.schemes.dynamic import MXFP8
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.store import digests
from modelkiln.weights import operations
from modelkiln.weights.evaluate import whole
from modelkiln.weights.formats.index import stored_tensors
from support import miniatures, observed_families, reference
from support.adapters import kohya, pairs
from support.quantized_layers import INPUTS, lowered_for_tensorrt, random, write_artifact
from support.quantizing import DYNAMIC, SMALL, few_prompts, findings, layers, slots
from support.reference import relative_error
from support.single_files import saved
from support.workspace import edit_json, manifest

pytestmark = pytest.mark.usefixtures("in_the_project")
WIDE = miniatures.FLUX_TRANSFORMER | {"attention_head_dim": 32, "axes_dims_rope": [8, 12, 12], "num_single_layers": 1}
RTX = {"backend": "tensorrt-rtx", "target": "sm120"}


@pytest.fixture
def wide(pipeline, tmp_path):
    """Settings for a transformer whose heads TensorRT fuses, and whose rows are whole groups and blocks."""
    part = miniatures.write_part(tmp_path / "wide", WIDE | {"guidance_embeds": True})
    source = shutil.copytree(pipeline("flux_union"), tmp_path / "model", ignore=shutil.ignore_patterns("controlnet"))
    edit_json(source / "model_index.json", controlnet=[None, None])
    return few_prompts(tmp_path) | {"source": source, "transformer": part, "sequence_length": 16}


@pytest.mark.parametrize("dtype", [ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
@pytest.mark.parametrize("quantization", ["w8a8", "nvfp4"])
def test_each_token_is_scaled_by_itself_whatever_its_size(tmp_path, quantization, dtype):
    write_artifact(tmp_path, quantization, dtype=dtype)
    runner = RoundingRunner(tmp_path / "model.onnx")
    inputs = {name: values.numpy().astype(dtype.numpy()) for name, values in INPUTS.items()}
    sizes = np.array([0, 2**-8, 1, 2**9, 1], dtype.numpy())[:, None]
    plain, scaled = (runner(inputs | {"tokens": inputs["tokens"] * factor})[4] for factor in (sizes[2], sizes))
    assert relative_error(scaled[:, 1:] / sizes[1:], plain[:, 1:].astype(np.float32)) < 2e-3
    assert not scaled[:, 0].any()


@pytest.mark.parametrize("quantization", ["w8", "w4", *DYNAMIC])
def test_dithered_codes_do_not_depend_on_the_size_of_a_piece(tmp_path, monkeypatch, quantization):
    (weight,) = stored_tensors(tmp_path / saved({"weight": random(9, 128, seed=0)}, "weight")).values()
    scheme, found = schemes()[quantization], []
    for size in (2**10, 2**20):
        monkeypatch.setattr(digests, "PIECE", size)
        grid = operations.Grid(quantization, "F32", 1)
        found.append(whole(operations.codes(weight, grid, None, None, scheme.has_four_bits, is_dithered=True)))
    np.testing.assert_array_equal(*found)


def test_a_name_that_ends_in_anothers_asks_only_for_its_own():
    assert [on_request(f"compile:unet_{name}") for name in ("mxfp8", "fp8")] == [["mxfp8"], ["fp8"]]


@pytest.mark.parametrize(
    ("artifact", "settings", "words"),
    [
        ("transformer_nvfp4", {}, "onnxruntime has no nvfp4 for cpu. Build transformer_w8a8"),
        ("text_encoder_2_mxfp8", {}, "onnxruntime has no mxfp8 for cpu. Build text_encoder_2_w8a8"),
        *(
            pytest.param(*case, marks=pytest.mark.backend(case[1]["backend"]))
            for case in [
                ("transformer_nvfp4", RTX | {"target": "sm89"}, "no nvfp4 for sm89.*as with target=sm120"),
                ("transformer_nvfp4", RTX | {"target": "portable"}, "no nvfp4 for portable"),
                ("transformer_mxfp8", RTX, "no mxfp8 for sm120.*backend=tensorrt on a GPU from sm100 on"),
                ("transformer_nvfp4", {"backend": "migraphx", "target": "ref"}, "migraphx has no nvfp4"),
            ]
        ),
    ],
)
def test_a_target_without_the_format_is_refused_before_any_work(build, pipeline, artifact, settings, words):
    with pytest.raises(KilnError, match=words):
        build(f"compile:{artifact}", source=pipeline("flux_schnell"), **SMALL | settings)
    assert not list(Path().glob("artifacts/*/*/*.onnx"))


def test_classic_tensorrt_has_the_block_formats_for_blackwell_from_their_versions():
    backend = all_backends()["tensorrt"]
    assert [set(backend.quantizations(target, {})) & set(DYNAMIC) for target in ("sm90", "sm100")] == [
        {"w8a8"},
        {*DYNAMIC},
    ]
    backend.check_scheme(schemes()["nvfp4"], "10.9.0", has_runtime_weights=False)
    with pytest.raises(KilnError, match=r"has no mxfp8\. Upgrade to TensorRT 10\.12"):
        backend.check_scheme(schemes()["mxfp8"], "10.9.0", has_runtime_weights=False)


@pytest.mark.parametrize(
    ("quantization", "precision"),
    [
        ("w8a8", "fp16"),
        pytest.param("nvfp4", "bf16", marks=pytest.mark.slow),
        pytest.param("mxfp8", "fp32", marks=pytest.mark.slow),
    ],
)
def test_it_verifies_with_no_calibration(build, wide, quantization, precision):
    step = build(f"verify:transformer_{quantization}", precision=precision, **wide)
    found = findings(step)
    assert not any(task.startswith("calibrate") for task in build.ran)
    assert (found["onnx"]["result"], found["inputs"]) == ("passed", "denoising run")
    assert found["layers"].keys() == layers(step.folder).keys()
    if quantization == "w8a8":
        assert found["engine"]["result"] == found["single_layers"]["result"] == "passed"
    else:
        assert found["engine"] == {"result": "not run", "why": f"onnxruntime builds no {quantization} engine"}


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize("at_run_time", [False, True])
@pytest.mark.parametrize("quantization", ["w8a8", "nvfp4"])
def test_tensorrt_makes_every_product_of_few_bits(build, wide, quantization, at_run_time):
    step = build(f"compile:transformer_{quantization}", runtime_weights=at_run_time, **wide | RTX)
    stats, names = manifest(step.outputs[0])["stats"], layers(step.folder)
    assert stats["fused_attention"] == 2
    # Where it has the weights, it merges the products that share an input.
    assert stats["quantized_kernels"] >= len(names) // (1 if at_run_time else 2)
    graph = ir.load(step.folder / "model.opt.onnx").graph
    quantizers = sum(node.op_type.endswith(("QuantizeLinear", "DynamicQuantize")) for node in graph)
    assert quantizers == 11 < len(names)


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize("at_run_time", [False, True])
def test_the_parser_that_both_tensorrts_share_takes_mxfp8(build, wide, monkeypatch, at_run_time):
    monkeypatch.setattr(MXFP8, "backends", (TensorRTRTX.name,))
    step = build("compile:transformer_mxfp8", runtime_weights=at_run_time, **wide | RTX)
    assert manifest(step.outputs[0])["stats"]["fused_attention"] == 2


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize("quantization", ["nvfp4", "mxfp8"])
def test_a_single_layer_in_blocks_is_cut_out_whole_and_given_values_that_lie_on_codes(tmp_path, quantization):
    write_artifact(tmp_path, quantization, dtype=ir.DataType.BFLOAT16)
    layer = QuantizedLayer("linear", quantization, "BF16", [6, 128])
    model = kernels._cut_out(tmp_path / "model.onnx", [layer], {"linear": [2, 5, 128]})
    ir.save(model, cut := tmp_path / "cut.onnx")
    x = kernels._random_input(model.graph.inputs[0], layer, np.random.default_rng(0))
    (result,), stored = RoundingRunner(cut)({"input_0": x}), slots(tmp_path)
    scales = stored["linear.weight_scale"]
    scales = scales * stored["linear.row_scale"][:, None] / 2**11 if quantization == "nvfp4" else 2 ** (scales - 127)
    weight = stored["linear.weight"] * scales.repeat_interleave(128 // scales.shape[1], 1)
    assert relative_error(result.astype(np.float32), x.astype(np.float32) @ weight.numpy().T) < 2**-8
    backend = all_backends()["tensorrt-rtx"]
    job = Job(cut, tmp_path / "plan", "sm120", {}, backend.resolve_options({}, "bf16"), is_traced=True)
    assert backend.compile(job._replace(scheme=schemes()[quantization]))["kernels"] > 0


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize("name", ["sd2", "sd3", "z_image", "qwen_image", "flux2_dev", "wan"])
def test_every_familys_denoiser_and_text_encoder_verify_and_build_for_a_range(build, pipeline, tmp_path, name):
    settings = few_prompts(tmp_path, name) | {"source": pipeline(name)}
    settings |= {"prediction_type": "v_prediction"} if name == "sd2" else {}
    for component in ("unet" if name == "sd2" else "transformer", "text_encoder"):
        found = findings(build(f"verify:{component}_w8a8", **settings))
        assert found["engine"]["result"] == found["single_layers"]["result"] == "passed"
        for quantization in ("w8a8", "nvfp4"):
            ranged = settings | RTX | {"batch": [1, 1, 1 if name == "z_image" else 2], "tolerance": 1}
            step = build(f"compile:{component}_{quantization}", **ranged)
            assert manifest(step.outputs[0])["stats"]["quantized_kernels"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["w8a8", "nvfp4"])
def test_tensorrts_rewrites_keep_the_results(build, wide, quantization):
    step = build(f"optimize:transformer_{quantization}", precision="fp16", **wide)
    sizes = {"batch": 2, "sequence_length": 9, "height": 64, "width": 96}
    inputs = reference.random_inputs(step.spec.module.signature, sizes)
    paths = step.outputs[0], lowered_for_tensorrt(step.outputs[0], at_run_time=True)
    plain, lowered = (reference.run_session(reference.RoundingSession(path), inputs) for path in paths)
    assert reference.worst_error(lowered, plain) < 1e-2


def test_new_weights_and_loras_are_export_alone_and_a_bundle_takes_a_lora(build, wide, tmp_path):
    settings = wide | {"runtime_weights": True, "quantization": "w8a8"}
    step = build("compile:transformer_w8a8", **settings)
    inputs = reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes)
    model = reference.load(wide["transformer"])
    saved(kohya("lora_transformer_", pairs(model, lambda name: "transformer_blocks" in name)), "ink.safetensors")

    def result(engine):
        return engine(**inputs)["out_hidden_states"]

    loras = [{"source": "ink.safetensors", "scale": 0.4}]
    build("compile:transformer_w8a8", loras=loras, **settings)
    assert build.ran == ["export:transformer_w8a8"]
    given = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    exact = result(modelkiln.load("transformer_fp32", loras=loras, **given | {"runtime_weights": False}))
    built_in = relative_error(result(modelkiln.load("transformer_w8a8", loras=loras, **given)), exact)
    build("bundle", out="shipped", **settings)
    for folder in ("wide", "artifacts"):
        shutil.rmtree(folder)

    engine = modelkiln.load("transformer", bundle="shipped")
    plain = result(engine)
    engine.set_loras([("ink.safetensors", 0.4)])
    assert relative_error(result(engine), exact) < 1.6 * built_in < relative_error(plain, exact) / 3
    engine.set_loras([])
    assert result(engine).tobytes() == plain.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "qwen_image21",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("krea2", "flux3", "ltx2", "minimax_h3")),
    ],
)
def test_an_observed_familys_networks_draw_in_w8a8(observed_family, name):
    given = {"prompt": "red fox", "height": 32, "width": 64, "num_inference_steps": 3}
    settings = observed_families.settings(name, source=str(observed_family(name)), height=32, width=64)
    pipe = modelkiln.pipeline(quantization="w8a8", **settings)
    for part in ("transformer", "text_encoder"):
        assert getattr(pipe, part).engine.path.parents[1].name == f"{part}_w8a8"
    ours = observed_families.made(pipe, **given)
    given |= observed_families.call_for_diffusers(name)
    for product, expected in observed_families.made(observed_families.theirs(observed_family(name)), **given).items():
        assert 0 < relative_error(ours[product], expected) < schemes()["w8a8"].tolerance

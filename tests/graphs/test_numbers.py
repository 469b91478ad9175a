"""Every graph computes what PyTorch computes."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import modelkiln
from modelkiln.models import registry
from support import cases, miniatures, reference
from support.matching import SIZES, TOLERANCE, assert_matches, graphs, scaled_copy
from support.workspace import edit_tensors, manifest

QUICK = [(name, "transformer") for name in ("wan", "qwen_edit_plus", "flux2_dev", "sd3")]


def every_graph():
    for name, component in cases.CASES:
        is_quick = name not in miniatures.WHOLE or (name, component.name) in QUICK
        yield cases.param(name, component, "fp32", is_quick=is_quick)
        for precision in ("fp16", "bf16"):
            yield cases.param(name, component, precision, in_ci=precision == cases.usual_precision(name))


def test_every_network_has_a_miniature():
    covered = {
        component.network_for(miniatures.class_of(miniatures.PIPELINES[name][1][component.part])).name
        for name, component in cases.CASES
    }
    # These take a part that no pipeline's folder has, and have tests of their own.
    covered |= {"unet_with_ip_adapter", "unet_controlled_with_ip_adapter", "sdxl_refiner"}
    assert covered == set(registry().networks)


@pytest.mark.parametrize(("name", "component", "precision"), list(every_graph()))
def test_matches_pytorch_before_and_after_new_weights(build, pipeline, name, component, precision):
    task = f"optimize:{component.name}_{precision}"
    step = build(task, source=pipeline(name), **miniatures.settings(name))
    assert manifest(graphs(step)[0])["stats"]["tracer"] == "recorder"
    for path in graphs(step):
        onnx.checker.check_model(path, full_check=True)
    assert_matches(step, reference.load(pipeline(name) / component.part), precision)

    step = build(task, source=pipeline(name, seed=1), **miniatures.settings(name))
    assert build.ran == [f"checkpoint:{component.name}", f"export:{component.name}_{precision}"]
    assert_matches(step, reference.load(pipeline(name, seed=1) / component.part), precision, SIZES[1:])


def test_the_onnxruntime_engine_has_fused_attention(build, pipeline):
    step = build("compile:unet_fp32", source=pipeline("sd1"), backend="onnxruntime")
    operators = {node.op_type for node in onnx.load(step.outputs[0], load_external_data=False).graph.node}
    assert operators & {"MultiHeadAttention", "Softmax"} == {"MultiHeadAttention"}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_onnxruntime_engine_matches_without_weights_pb(build, pipeline, precision):
    step = build(f"compile:unet_{precision}", source=pipeline("sd1"), backend="onnxruntime")
    (step.folder / "weights.pb").unlink()
    inputs = reference.random_inputs(step.spec.module.signature, SIZES[0])
    actual = reference.run_session(onnxruntime.InferenceSession(step.outputs[0]), inputs)
    expected = reference.outputs("unet", reference.load(pipeline("sd1") / "unet"), inputs)
    assert reference.worst_error(actual, expected) < TOLERANCE[precision]


@pytest.mark.parametrize(("name", "component"), [("sd1", "unet"), ("flux_dev", "transformer")])
def test_denoisers_match_in_fp16(build, pipeline, name, component):
    step = build(f"optimize:{component}_fp16", source=pipeline(name))
    assert_matches(step, reference.load(pipeline(name) / component), "fp16", SIZES[1:])


def test_a_graph_made_beside_equal_weights_is_right_for_unequal_ones(build, pipeline, tmp_path):
    flat = shutil.copytree(pipeline("sd1") / "unet", tmp_path / "flat")
    edit_tensors(miniatures.weights_file(flat), lambda tensors: [each.fill(0) for each in tensors.values()])
    build("optimize:unet_fp32", unet=flat)
    step = build("optimize:unet_fp32", unet=pipeline("sd1") / "unet")
    assert build.ran == ["checkpoint:unet", "export:unet_fp32"]
    assert_matches(step, reference.load(pipeline("sd1") / "unet"), "fp32", SIZES[1:])


@pytest.mark.parametrize("name", ["sd1", "sdxl"])
@pytest.mark.parametrize(("height", "width"), [(256, 384), (264, 328)])
def test_controlnet_chained_to_the_unet_matches_diffusers(build, pipeline, name, height, width):
    steps = [build(f"optimize:{each}_fp32", source=pipeline(name)) for each in ("controlnet", "unet_controlled")]
    sizes = {"batch": 2, "height": height, "width": width, "sequence_length": 77}
    inputs = reference.random_inputs(steps[0].spec.module.signature, sizes)
    shared = {key: value for key, value in inputs.items() if key not in ("controlnet_cond", "conditioning_scale")}

    controlnet, unet = (onnxruntime.InferenceSession(step.outputs[0]) for step in steps)
    actual = reference.run_session(unet, shared | reference.run_session(controlnet, inputs))

    residuals = reference.outputs("controlnet", reference.load(pipeline(name) / "controlnet"), inputs)
    expected = reference.outputs("unet", reference.load(pipeline(name) / "unet"), shared | residuals)
    assert reference.worst_error(actual, expected) < TOLERANCE["fp32"]


def test_a_controlnet_that_pools_gives_residuals_of_full_size(build, tmp_path):
    changes = {"global_pool_conditions": True, "controlnet_conditioning_channel_order": "bgr"}
    folder = miniatures.write_part(tmp_path / "shuffle", miniatures.controlnet_for(miniatures.UNET) | changes)
    step = build("optimize:controlnet_fp32", controlnet=folder)
    inputs = reference.random_inputs(step.spec.module.signature, SIZES[0])
    actual = reference.run_session(onnxruntime.InferenceSession(step.outputs[0]), inputs)
    assert [actual[f"control_{index}"].shape[2:] for index in (0, 2, 6)] == [(65, 49), (33, 25), (17, 13)]
    pooled = reference.outputs("controlnet", reference.load(folder), inputs)
    expected = {name: np.broadcast_to(value, actual[name].shape) for name, value in pooled.items()}
    assert reference.worst_error(actual, expected) < TOLERANCE["fp32"]


def test_the_safety_checker_flags_the_same_pictures(build, pipeline, tmp_path):
    folder = shutil.copytree(pipeline("sd1") / "safety_checker", tmp_path / "checker")

    def near_the_scores(tensors):
        tensors["concept_embeds_weights"][:] = 0.5
        tensors["special_care_embeds_weights"][:] = 0.1

    edit_tensors(miniatures.weights_file(folder), near_the_scores)
    step = build("optimize:safety_checker_fp32", safety_checker=folder)
    inputs = reference.random_inputs(step.spec.module.signature, {"batch": 200})
    expected = reference.outputs("safety_checker", reference.load(folder), inputs)["has_nsfw_concepts"]
    assert 10 < expected.sum() < 190
    actual = reference.run_session(onnxruntime.InferenceSession(step.outputs[0]), inputs)
    assert actual["has_nsfw_concepts"].tolist() == expected.tolist()


@pytest.mark.parametrize(("name", "component"), [("sd1", "text_encoder"), ("sdxl", "text_encoder_2")])
def test_clip_skip_gives_what_diffusers_gives_the_unet(build, pipeline, name, component):
    step = build(f"optimize:{component}_fp32", source=pipeline(name), clip_skip=1)
    inputs = reference.random_inputs(step.spec.module.signature, SIZES[1])
    model = reference.load(pipeline(name) / component)
    layers = reference.outputs(component, model, inputs)
    if name == "sd1":
        expected = model.final_layer_norm(torch.from_numpy(layers["hidden_states.1"])).detach().numpy()
    else:
        expected = layers["hidden_states.0"]
    actual = reference.run_session(onnxruntime.InferenceSession(step.outputs[0]), inputs)
    assert reference.relative_error(actual["last_hidden_state"], expected) < TOLERANCE["fp32"]


def test_t5_is_right_past_its_furthest_bucket(build, pipeline):
    step = build("optimize:text_encoder_2_fp32", source=pipeline("flux_schnell"))
    model = reference.load(pipeline("flux_schnell") / "text_encoder_2")
    assert_matches(step, model, "fp32", [{"batch": 1, "sequence_length": 512}])


def test_flux_keeps_its_fp16_clipping_and_has_no_float64(build, pipeline):
    step = build("optimize:transformer_fp16", source=pipeline("flux_dev"))
    graph = onnx.load(step.outputs[0], load_external_data=False).graph
    assert sum(node.op_type == "Min" for node in graph.node) >= 3  # One or more in each block.
    types = {value.type.tensor_type.elem_type for value in graph.value_info} | {t.data_type for t in graph.initializer}
    assert onnx.TensorProto.DOUBLE not in types


@pytest.mark.parametrize(("name", "task"), [("sd1", "unet"), ("flux_dev", "transformer")])
def test_bf16_tells_neighbouring_timesteps_apart(build, pipeline, name, task):
    step = build(f"optimize:{task}_bf16", source=pipeline(name))
    session, inputs = (
        reference.RoundingSession(step.outputs[0]),
        reference.random_inputs(step.spec.module.signature, SIZES[1]),
    )
    unit = 1 if task == "unet" else 1e-3
    first, second = (session.run(None, inputs | {"timestep": np.full(4, t * unit, np.float32)})[0] for t in (999, 1000))
    assert not np.array_equal(first, second)


def test_upcast_attention_survives_scores_that_overflow_fp16(build, pipeline, tmp_path):
    finite = {}
    for name in ("sd1", "sd2"):
        folder = scaled_copy(pipeline(name) / "unet", tmp_path / name, {"attn1.to_q": 400, "attn1.to_k": 400})
        step = build("optimize:unet_fp16", unet=folder)
        inputs = reference.random_inputs(step.spec.module.signature, SIZES[1])
        finite[name] = np.isfinite(reference.RoundingSession(step.outputs[0]).run(None, inputs)[0]).all()
    assert finite == {"sd1": False, "sd2": True}


def test_keep_fp32_cures_an_overflow(build, pipeline, tmp_path):
    factors = {"mid_block.resnets.1.conv2": 1e5}
    folder = scaled_copy(pipeline("sd1") / "vae", tmp_path / "vae", factors)
    step = build("optimize:vae_encoder_fp16", vae=folder)
    inputs = reference.random_inputs(step.spec.module.signature, SIZES[1])
    assert not np.isfinite(reference.RoundingSession(step.outputs[0]).run(None, inputs)[0]).all()

    step = build("optimize:vae_encoder_fp16", vae=folder, keep_fp32="encoder.mid_block.resnets.1")
    assert_matches(step, reference.load(folder), "fp16", SIZES[1:])


@pytest.mark.parametrize("opset", [19, 20, 21, 22])
def test_every_opset_gives_a_valid_graph(build, pipeline, opset):
    step = build("optimize:vae_encoder_fp32", source=pipeline("sd1"), opset=opset)
    assert onnx.load(step.outputs[0], load_external_data=False).opset_import[0].version == opset
    assert_matches(step, reference.load(pipeline("sd1") / "vae"), "fp32", SIZES[1:])


@pytest.mark.slow
def test_what_cannot_be_recorded_goes_through_pytorchs_exporter(build, tmp_path, monkeypatch, caplog):
    from modelkiln.graph.recorder.recording import TRANSLATIONS

    monkeypatch.delitem(TRANSLATIONS, "silu")
    # A config of its own, so that no other test shares the cached graph.
    folder = miniatures.write_part(tmp_path / "vae", miniatures.VAE | {"norm_num_groups": 2})
    monkeypatch.chdir(tmp_path)
    modelkiln.build("trace:vae_decoder_fp32", vae=folder)
    step = build("optimize:vae_decoder_fp32", vae=folder)
    assert manifest(graphs(step)[0])["stats"]["tracer"] == "torch.onnx.export"
    assert "because there is no translation for silu (" in caplog.text
    assert_matches(step, reference.load(folder), "fp32")


@pytest.mark.slow
def test_trained_t5_is_close_in_fp16_only_with_its_wide_layers(build, flan_t5):
    prompts = [
        "a photo of an astronaut riding a horse on Mars, 35mm",
        "an oil painting of a lighthouse at dawn",
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(flan_t5)
    inputs = {"input_ids": np.array(tokenizer(prompts, padding="max_length", max_length=64).input_ids, np.int32)}
    model = transformers.T5EncoderModel.from_pretrained(flan_t5, dtype=torch.float32)
    expected = reference.outputs("text_encoder_2", model, inputs)

    def error(**settings):
        step = build("optimize:text_encoder_2_fp16", text_encoder_2=flan_t5, **settings)
        return reference.worst_error(
            reference.run_session(reference.RoundingSession(step.outputs[0]), inputs), expected
        )

    kept, plain = error(), error(keep_fp32="")
    print(f"relative L2 error: {kept:.4f} by default, {plain:.4f} all in fp16")
    assert kept < 1e-2
    assert not plain < 0.1

"""The graph that TensorRT is given computes what PyTorch does, and makes no more kernels than the usual script's."""

import functools
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers

from modelkiln.backends import all_backends
from modelkiln.backends.base import ENGINE_FIGURES, Job
from modelkiln.backends.tensorrt import backend as tensorrt
from modelkiln.models import wide
from modelkiln.stages.comparing import TF32_TOLERANCE
from modelkiln.stages.compile import _without_weights
from support import miniatures, reference
from support.matching import SIZES, TOLERANCE, assert_matches, scaled_copy
from support.workspace import manifest

RTX = {"backend": "tensorrt-rtx", "target": "sm89"}
UNET = wide.PIPELINE["unet"]
# Attention at two widths reads the same text.
TWO_WIDTHS = UNET | {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
WIDE = {
    "sd1": ("unet", "unet", TWO_WIDTHS),
    "upcast": ("unet", "unet", wide.LOOSE["upcast"][1]),
    "sdxl": (
        "unet",
        "unet",
        miniatures.SDXL_UNET | TWO_WIDTHS | {"attention_head_dim": [2, 2], "transformer_layers_per_block": [1, 2]},
    ),
    "controlnet": ("controlnet", "controlnet", miniatures.controlnet_for(TWO_WIDTHS)),
    "vae": ("vae", "vae_decoder", miniatures.VAE | {"block_out_channels": [16, 16, 32, 32]}),
    "flux": ("transformer", "transformer", wide.LOOSE["flux"][1]),
    "clip": ("text_encoder", "text_encoder", wide.PIPELINE["text_encoder"]),
    "t5": ("text_encoder_2", "text_encoder_2", miniatures.FLUX["text_encoder_2"] | {"d_kv": 16}),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def wide_step(build, compiled_here, made_once):
    def make(stage, name, precision, **settings):
        part, component, config = WIDE[name]
        folder = made_once(f"wide-{name}", lambda folder: miniatures.write_part(folder, config))
        return build(f"{stage}:{component}_{precision}", **{part: folder}, **settings), folder

    return make


def lowered(step):
    """Writes the graph that TensorRT-RTX parses beside the weights."""
    graph, _ = all_backends()["tensorrt-rtx"].graph_for(Job(step.outputs[0], None, "sm89", {}, {}, is_traced=True))
    (path := step.folder / "lowered.onnx").write_bytes(graph)
    onnx.checker.check_model(path, full_check=True)
    return path


def kernels_of(job, monkeypatch, capfd):
    """Builds a traced graph, and returns each kernel's name with what it reads and the types of what it writes."""
    backend = all_backends()["tensorrt-rtx"]
    monkeypatch.setattr(tensorrt, "Log", functools.partial(tensorrt.Log, shown="VERBOSE"))
    backend.compile(job._replace(is_traced=True, options=backend.resolve_options({}, "")))
    found = re.findall(r"Name: (\S+), LayerType: (.*?)Outputs: (.*?)TacticName", capfd.readouterr().err)
    return [(name, read, re.findall(r"Datatype: (\w+)", outputs)) for name, read, outputs in found]


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("sd1", "fp16"),
        ("upcast", "fp16"),
        *(slow(name, "fp16") for name in ("sdxl", "controlnet", "vae", "flux", "clip", "t5")),
        *(slow(name, precision) for name in ("sd1", "upcast") for precision in ("bf16", "fp32")),
    ],
)
def test_the_lowered_graph_matches_pytorch(wide_step, name, precision):
    step, folder = wide_step("optimize", name, precision)
    sizes = [{"batch": 3, "height": 144, "width": 80, "sequence_length": 20}, SIZES[1] | {"batch": 1}]
    assert_matches(step, reference.load(folder), precision, sizes, [lowered(step)])


@pytest.mark.parametrize(
    ("name", "batch"), [("sd1", 2), slow("sd1", 1), slow("upcast", 2), slow("flux", 1), slow("clip", 1)]
)
def test_so_does_one_that_takes_its_weights_at_run_time(wide_step, tmp_path, name, batch):
    step, folder = wide_step("optimize", name, "fp16", runtime_weights=True)
    sizes = SIZES[1] | {"batch": batch}
    shapes = {each.name: [each.sized(sizes)] * 3 for each in step.spec.module.signature.inputs}
    job = _without_weights(
        Job(step.outputs[0], None, "sm89", shapes, {}, is_traced=True), tmp_path, all_backends()["tensorrt-rtx"]
    )
    graph, formats = all_backends()["tensorrt-rtx"].graph_for(job)
    model, stored = ir.from_proto(onnx.load_from_string(graph)), ir.load(step.outputs[0]).graph.initializers
    for weight in [each for each in model.graph.inputs if each.name in job.weights]:
        values = stored[weight.name].const_value.numpy()
        values = values.transpose(0, 3, 1, 2) if weight.name in formats else values.reshape(weight.shape.numpy())
        model.graph.inputs.remove(weight)
        weight.const_value = ir.tensor(np.ascontiguousarray(values))
        model.graph.register_initializer(weight)
    ir.save(model, path := tmp_path / "lowered.onnx")
    assert_matches(step, reference.load(folder), "fp16", [sizes], [path])


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize("batch", [1, 2])
def test_no_runtime_matrix_is_copied_at_each_call(wide_step, tmp_path, monkeypatch, capfd, batch):
    step, _ = wide_step("compile", "flux", "bf16", **RTX, runtime_weights=True, batch=batch, height=256, width=256)
    job = Job(
        step.folder / "model.opt.onnx", tmp_path / "x.plan", "sm89", manifest(step.outputs[0])["inputs"]["shapes"], {}
    )
    kernels = kernels_of(_without_weights(job, tmp_path, all_backends()["tensorrt-rtx"]), monkeypatch, capfd)
    readers = [name for name, read, _ in kernels if ".weight" in read]
    assert len(readers) > 10
    assert [name for name in readers if re.match(r"__myl_(Tran|Resh)_", name)] == []


def test_upcast_attention_keeps_its_range(build, tmp_path):
    folder = miniatures.write_part(tmp_path / "plain", WIDE["upcast"][2])
    step = build("optimize:unet_fp16", unet=scaled_copy(folder, tmp_path / "loud", {"to_q": 400, "to_k": 400}))
    session = reference.RoundingSession(lowered(step))
    assert np.isfinite(session.run(None, reference.random_inputs(step.spec.module.signature, SIZES[1]))[0]).all()
    types = {each.name: each.type.tensor_type.elem_type for each in session.graph.value_info}
    scores = {types[node.input[0]] for node in session.graph.node if node.op_type == "Softmax"}
    assert scores == {onnx.TensorProto.BFLOAT16}


def test_what_a_compiler_is_not_known_to_keep_wide_stays_wide(wide_step):
    step, _ = wide_step("optimize", "upcast", "fp16")

    def types(backend, target, is_traced=True):
        job = Job(step.outputs[0], None, target, {}, {}, is_traced=is_traced)
        graph = ir.from_proto(onnx.load_from_string(all_backends()[backend].graph_for(job)[0])).graph
        kinds = ("InstanceNormalization", "Softmax")
        wide = {(node.op_type, node.outputs[0].dtype == ir.DataType.FLOAT) for node in graph if node.op_type in kinds}
        return [is_wide for _, is_wide in sorted(wide)]

    assert types("tensorrt-rtx", "sm89") == [False, False]
    assert types("tensorrt", "sm90") == [True, False]
    assert types("tensorrt-rtx", "sm75+sm89") == [False, True]
    assert types("tensorrt-rtx", "sm89", is_traced=False) == [True, True]


@pytest.mark.slow
def test_the_trained_models_match_when_lowered(build, cifar, flan_t5):
    import diffusers

    step = build("optimize:unet_fp16", source=cifar)
    sizes = [{"batch": 2, "height": 32, "width": 32}]
    assert_matches(step, diffusers.UNet2DModel.from_pretrained(cifar), "fp16", sizes, [lowered(step)])

    step = build("optimize:text_encoder_2_fp16", text_encoder_2=flan_t5)
    prompts = ["a photo of an astronaut riding a horse on Mars, 35mm", "an oil painting of a lighthouse at dawn"]
    ids = transformers.AutoTokenizer.from_pretrained(flan_t5)(prompts, padding="max_length", max_length=64).input_ids
    inputs = {"input_ids": np.array(ids, np.int32)}
    model = transformers.T5EncoderModel.from_pretrained(flan_t5, dtype=torch.float32)
    actual = reference.run_session(reference.RoundingSession(lowered(step)), inputs)
    assert reference.worst_error(actual, reference.outputs("text_encoder_2", model, inputs)) < TOLERANCE["fp16"]


@pytest.mark.slow
def test_tf32s_tolerance_admits_a_trained_model_whose_operands_are_cut_to_ten_bits(cifar):
    import diffusers

    def cut(tensor):
        return (tensor.view(torch.int32) & -(2**13)).view(torch.float32)

    model = diffusers.UNet2DModel.from_pretrained(cifar)
    inputs = {"sample": np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)}
    inputs["timestep"] = np.array([999, 100], np.float32)
    expected = reference.outputs("unet", model, inputs)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.weight.data = cut(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, given: cut(given[0]))
    print(error := reference.worst_error(reference.outputs("unet", model, inputs), expected))
    assert TOLERANCE["fp32"] < error < TF32_TOLERANCE


def by_the_usual_script(step, folder, out):
    """Returns the figures of the engine that the same builder makes of torch.onnx.export's graph."""
    built, model = manifest(step.outputs[0]), reference.load(folder).half()
    shapes, names = built["inputs"]["shapes"], list(built["stats"]["interface"]["inputs"])

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return tuple(reference._outputs(step.spec.name, model, dict(zip(names, inputs, strict=True))).values())

    kinds = [getattr(torch, built["stats"]["interface"]["inputs"][name][0]) for name in names]
    example = tuple(torch.ones(shapes[name][1], dtype=kind) for name, kind in zip(names, kinds, strict=True))
    torch.onnx.export(Wrapper().eval(), example, out / "script.onnx", input_names=names, opset_version=17, dynamo=False)
    backend = all_backends()["tensorrt-rtx"]
    return backend.compile(Job(out / "script.onnx", out / "plan", "sm89", shapes, backend.resolve_options({}, "")))


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["sd1", "upcast", "sdxl", "vae"])
def test_no_more_kernels_than_the_usual_script(wide_step, tmp_path, name):
    # One head of one picture is never fused.
    step, folder = wide_step("compile", name, "fp16", **RTX, height=128, width=128, batch=2)
    ours, theirs = manifest(step.outputs[0])["stats"], by_the_usual_script(step, folder, tmp_path)
    print({figure: (ours[figure], theirs[figure]) for figure in ENGINE_FIGURES if figure in theirs})
    assert ours["kernels"] <= theirs["kernels"]
    assert ours["activation_bytes"] <= theirs["activation_bytes"]
    assert ours["fused_attention"] == operators(step.folder / "model.opt.onnx").count("Softmax")


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(
    ("name", "precision", "is_weightless"),
    [
        ("upcast", "fp16", False),
        *(slow(*each, False) for each in [("flux", "bf16"), ("clip", "fp16"), ("t5", "fp16"), ("controlnet", "fp16")]),
        *(slow(*each, True) for each in [("flux", "bf16"), ("sd1", "fp16"), ("upcast", "fp16")]),
    ],
)
def test_every_attention_is_fused(wide_step, name, precision, is_weightless):
    step, _ = wide_step("compile", name, precision, **RTX, runtime_weights=is_weightless)
    stats = manifest(step.outputs[0])["stats"]
    assert stats["kernels"] > stats["fused_attention"] == operators(step.folder / "model.opt.onnx").count("Softmax")


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_rtx_adds_up_a_narrow_group_norm_in_fp32(wide_step, tmp_path, monkeypatch, capfd, precision):
    step, _ = wide_step("optimize", "sd1", precision)
    sizes = {"batch": 2, "height": 512, "width": 512, "sequence_length": 77}
    shapes = {each.name: [each.sized(sizes)] * 3 for each in step.spec.module.signature.inputs}
    kernels = kernels_of(Job(step.outputs[0], tmp_path / "x.plan", "sm89", shapes, {}), monkeypatch, capfd)
    # Each writes its result, and the partial sums that its blocks share.
    written = {frozenset(types) for name, _, types in kernels if "Gnor" in name}
    assert written == {frozenset([{"fp16": "Half", "bf16": "BFloat16"}[precision], "Float"])}

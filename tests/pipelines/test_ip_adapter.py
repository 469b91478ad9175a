"""An IP-Adapter goes into the UNet's graph, and draws what it does in diffusers."""

import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import modelkiln
from modelkiln import KilnError
from support import miniatures, reference
from support.drawing import ORT, assert_same_picture, drawn, shipped, theirs, write_ip_adapter, written
from support.reference import psnr
from support.workspace import manifest

pytestmark = pytest.mark.usefixtures("sized_engines")
PROMPT = "the lighthouse"
STYLE_ONLY = {"up": {"block_1": [0.0, 1.0]}}
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def adapter(pipeline, tmp_path):
    def write(name, is_plus, seed=0):
        file = tmp_path / ("plus.bin" if is_plus else "base.safetensors")
        return write_ip_adapter(file, reference.load(pipeline(name) / "unet"), is_plus, seed)

    return write


def with_adapter(pipeline, name, file, class_name=None, **parts):
    pipe = theirs(pipeline(name), class_name, image_encoder=reference.load(pipeline("sd1") / "image_encoder"), **parts)
    pipe.load_ip_adapter(str(file.parent), "", file.name, image_encoder_folder=None)
    return pipe


@pytest.mark.parametrize(
    ("name", "is_plus"),
    [
        pytest.param("sd1", False, marks=slow),
        pytest.param("sd1", True, marks=[slow, exhaustive]),
        pytest.param("sdxl", False, marks=[slow, exhaustive]),
        pytest.param("sdxl", True, marks=slow),
    ],
)
def test_the_picture_is_diffusers_own_at_any_scale(build, pipeline, adapter, tmp_path, name, is_plus):
    file = adapter(name, is_plus)
    settings = ORT | {"ip_adapter": file, "image_encoder": pipeline("sd1") / "image_encoder"}
    settings |= {"safety_checker": "none"} if name == "sd1" else {}
    (pipe := with_adapter(pipeline, name, file)).set_ip_adapter_scale(0.6)
    call = {"prompt": PROMPT, "seed": 7, "steps": 3, "ip_adapter_image": "a.png", "ip_adapter_scale": 0.6}
    step, plain = build("sample", source=pipeline(name), **settings, **call), drawn(theirs(pipeline(name)), PROMPT)
    assert_same_picture(written(step), drawn(pipe, PROMPT, ip_adapter_image="a.png"), "sample")
    assert psnr(written(step), plain) < 35

    bundle = shipped(build, tmp_path, pipeline(name), **settings)
    ours = modelkiln.pipeline(bundle=bundle)
    assert_same_picture(drawn(ours, PROMPT), plain, "no picture")
    for scale in (1.0, STYLE_ONLY):
        pictures = [
            each.set_ip_adapter_scale(scale) or drawn(each, PROMPT, ip_adapter_image="b.png") for each in (ours, pipe)
        ]
        assert_same_picture(*pictures, f"bundle, {scale}")
    with pytest.raises(KilnError, match="takes one picture"):
        drawn(ours, PROMPT, ip_adapter_image=[["a.png", "b.png"]])

    stem = "StableDiffusion" + "XL" * (name == "sdxl")
    controlled = with_adapter(pipeline, name, file, f"{stem}ControlNetPipeline")
    ours = modelkiln.pipeline(bundle=bundle, controlled=True)
    assert_same_picture(*(drawn(each, PROMPT, image="c.png", ip_adapter_image="a.png") for each in (ours, controlled)))
    editors = [diffusers.AutoPipelineForInpainting.from_pipe(each, controlnet=None) for each in (ours, controlled)]
    for each in editors:
        each.set_ip_adapter_scale(0.3)
    masked = {"image": "c.png", "mask_image": "mask.png", "ip_adapter_image": "a.png"}
    assert_same_picture(*(drawn(each, PROMPT, **masked) for each in editors), "from_pipe")


@slow
@pytest.mark.parametrize("is_plus", [False, True])
def test_new_weights_need_no_trace_and_pass_verify(build, pipeline, adapter, is_plus):
    settings = {"source": pipeline("sd1"), "runtime_weights": not is_plus, **ORT}
    step = build("compile:unet_fp32", ip_adapter=adapter("sd1", is_plus), **settings)
    assert manifest(step.folder / "model.onnx")["stats"]["tracer"] == "recorder"
    before = (step.folder / "weights.pb").read_bytes()
    step = build("verify:unet_fp32", ip_adapter=adapter("sd1", is_plus, seed=1), **settings)
    assert build.ran == ["checkpoint:unet", "export:unet_fp32", *["compile:unet_fp32"] * is_plus, "verify:unet_fp32"]
    assert (step.folder / "weights.pb").read_bytes() != before
    assert json.loads(step.outputs[0].read_text())["engine"]["result"] == "passed"


@slow
@pytest.mark.parametrize(
    ("backend", "target"),
    [
        pytest.param("tensorrt-rtx", "sm89", marks=pytest.mark.backend("tensorrt-rtx")),
        pytest.param("migraphx", "ref", marks=pytest.mark.backend("migraphx")),
    ],
)
def test_the_compilers_take_it(build, pipeline, adapter, backend, target):
    sizes = {"height": 32, "width": 32, "sequence_length": 7, "backend": backend, "target": target}
    step = build("verify:unet_fp16", source=pipeline("sd1"), ip_adapter=adapter("sd1", True), **sizes)
    found = json.loads(step.outputs[0].read_text())
    assert found["onnx"]["result"] == "passed"
    assert found["engine"]["result"] == "passed" or (target, found["engine"]["result"]) == ("sm89", "not run")


@slow
def test_an_adapter_that_does_not_fit_is_refused(build, pipeline, adapter, tmp_path):
    tensors = load_file(file := adapter("sd1", False))
    variants = {
        "fewer": {name: each for name, each in tensors.items() if not name.startswith("ip_adapter.3.")},
        "more": tensors | {"ip_adapter.0.to_q_lora.down.weight": torch.ones(2, 2)},
        "face": {name.replace("proj.proj.", "proj.proj.0."): each for name, each in tensors.items()},
    }
    for name, each in variants.items():
        save_file(each, tmp_path / f"{name}.safetensors")
    wider = miniatures.write_part(
        tmp_path / "wider", miniatures.PIPELINES["sd1"][1]["image_encoder"] | {"projection_dim": 8}
    )
    refusals = {
        "text is 32 wide, and this one's is 80": {"source": pipeline("sdxl")},
        "reads 24 channels of its image encoder, and image_encoder gives 8": {"image_encoder": wider},
        "FaceID or Full": {"ip_adapter": "face.safetensors"},
        "cross-attentions, or not as many": {"ip_adapter": "fewer.safetensors"},
        "to_q_lora.down.weight, for which the model has no place": {"ip_adapter": "more.safetensors"},
        "FLUX.1 has no such part": {"source": pipeline("flux_dev")},
        "set `ip_adapter` to it": {"source": file},
    }
    for words, settings in refusals.items():
        with pytest.raises(KilnError, match=words):
            build("export:unet_fp32", **{"source": pipeline("sd1"), "ip_adapter": file} | settings)
    with pytest.raises(KilnError, match="Set image_encoder"):
        build("sample", source=pipeline("sd2"), ip_adapter=file, prompt="a", ip_adapter_image="a.png")


def test_a_users_module_may_have_the_name_of_a_part_that_the_model_lacks(build, pipeline, tmp_path):
    (tmp_path / "net.py").write_text("from torch.nn import Linear\n")
    save_file({"weight": torch.ones(2, 2), "bias": torch.ones(2)}, tmp_path / "net.sft")
    module = "class = 'net.py:Linear'\nsource = 'net.sft'\ninputs = { input = ['batch', 2] }\noutputs = ['y']\n"
    (tmp_path / "modelkiln.toml").write_text(f"[modules.refiner]\n{module}[modules.ip_adapter]\n{module}")
    assert build("checkpoint:refiner", source=pipeline("sdxl")).outputs[0].exists()
    signature = build("trace:unet_fp32", source=pipeline("sdxl")).spec.module.signature
    assert [each.name for each in signature.inputs][-2:] == ["text_embeds", "time_ids"]

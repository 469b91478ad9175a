"""A user's module gives a graph that is right at the sizes built and keyed on all that it reads, or is refused."""

import compileall
import os
import runpy
import uuid

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import modelkiln
from modelkiln.checking import sizes
from modelkiln.errors import KilnError
from modelkiln.runtime.engine import open_engine
from support import reference
from support.adapters import pairs, spelt
from support.matching import TOLERANCE, record, suggested
from support.workspace import manifest

SOURCE = """\
import torch
from torch.nn import functional as F
{top}

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3, padding=1)
        self.head = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.GroupNorm(1, 4))

    def forward(self, x):
        x, (h, w) = self.conv(x), x.shape[2:]
        {body}
"""
SETTINGS = """\
backend = "onnxruntime"
[modules.net]
class = "{file}:Net"
source = "net.safetensors"
inputs = {{ x = ["batch", 3, "height", "width"] }}
outputs = ["y"]
"""
TASK = "compile:net_fp32"


def write(folder, body, top="", stem="net", scale=1):
    """Returns the module's file. Its name is new, as workers that run in the tests' process import it only once."""
    (file := folder / f"{stem}_{uuid.uuid4().hex}.py").write_text(SOURCE.format(top=top, body=body))
    (folder / "modelkiln.toml").write_text(SETTINGS.format(file=file.name))
    (folder / "plain.py").write_text(SOURCE.format(top="", body="pass"))
    torch.manual_seed(0)
    weights = runpy.run_path(folder / "plain.py")["Net"]().state_dict()
    weights["head.0.weight"] *= scale
    save_file(weights, folder / "net.safetensors")
    return file


def assert_right(engine, file, height, width):
    torch.manual_seed(0)
    module, x = runpy.run_path(file)["Net"](), torch.rand(1, 3, height, width)
    x[:, :, :4] = 0
    expected = module(x).detach().numpy()
    assert reference.relative_error(open_engine(engine)(x.numpy())["y"], expected) < TOLERANCE["fp32"]


# The recorder has no translation for atan, so these go through the exporter.
FROZEN = {
    "split": "return torch.cat([piece - piece.mean() for piece in x.split(32, 2)], 2)",
    "adaptive pooling": "return F.adaptive_avg_pool2d(x.atan(), 7)",
    "area": "return F.interpolate(x.atan(), size=(16, 16), mode='area')",
}
RECORDED = {
    "adaptive pooling": "return F.adaptive_avg_pool2d(x, 7)",
    "a view with a dynamic batch": "return x.view(x.shape[0], -1, 2).squeeze(1)",
    "masked_fill on booleans": "return x * (x > 0).masked_fill(x < -0.1, True)",
}


@pytest.mark.usefixtures("compiled_here")
@pytest.mark.parametrize("kind", RECORDED)
def test_the_recorder_traces_it_for_any_size(build, tmp_path, kind):
    file = write(tmp_path, RECORDED[kind])
    step = build(TASK, height=20, width=30)
    assert manifest(step.folder / "model.onnx")["stats"]["tracer"] == "recorder"
    assert_right(step.outputs[0], file, 50, 9)


@pytest.mark.slow
def test_a_failure_lists_all_that_each_tracer_lacks(build, tmp_path):
    write(tmp_path, "return torch.linalg.eigvalsh(self.head(x).cummax(1)[0][:, :, :3, :3]).lgamma()")
    with pytest.raises(KilnError, match=r"cummax \(1 call.*linalg_eigvalsh.*lgamma.*Nor can torch\.onnx\.export: \w+"):
        build("trace:net_fp32")


TOKENS = """\
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64))

    def mix(self, tokens, video, gain, mode):
        return self.blocks(tokens) * gain + getattr(video, mode)((2, 3, 4))[:, None]
"""
TOKEN_SETTINGS = """\
backend = "onnxruntime"
height = 64
width = 96
frames = 9
[modules.net]
class = "{file}:Net"
source = "net.safetensors"
method = "mix"
constants = {{ gain = 0.5, mode = "mean" }}
inputs = {{ tokens = ["batch", "height/32*width/32", 64], video = ["batch", 64, "(frames-1)/4+1", "height/8", 2] }}
outputs = ["y"]
"""


@pytest.fixture
def tokens_module(tmp_path, compiled_here, monkeypatch):
    (file := tmp_path / f"tokens_{uuid.uuid4().hex}.py").write_text(TOKENS)
    (tmp_path / "modelkiln.toml").write_text(TOKEN_SETTINGS.format(file=file.name))
    torch.manual_seed(0)
    save_file(
        (module := runpy.run_path(file)["Net"]().requires_grad_(False)).state_dict(), tmp_path / "net.safetensors"
    )
    monkeypatch.chdir(tmp_path)
    return module


def error_of(engine, module):
    tokens, video = torch.randn(2, 6, 64), torch.randn(2, 64, 3, 8, 2)
    return reference.relative_error(engine(tokens, video)["y"].numpy(), module.mix(tokens, video, 0.5, "mean").numpy())


def test_a_method_with_constants_and_expressions(build, tokens_module):
    assert error_of(modelkiln.load("net_fp32"), tokens_module) < TOLERANCE["fp32"]
    step = build("optimize:net_fp32")
    assert [tensor.sized(step.spec.opt_sizes) for tensor in step.spec.module.signature.inputs] == [
        [1, 6, 64],
        [1, 64, 3, 8, 2],
    ]
    for setting, words in [({"frames": 8}, "not a multiple of 4 plus 1"), ({"width": 48}, "not a multiple of 32")]:
        with pytest.raises(KilnError, match=words):
            modelkiln.build("net_fp32", **setting)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"mix"', '"mixx"', "has no method 'mixx'. Did you mean 'mix'"),
        ("gain = 0.5", "gain = 0.5, video = 1", "video is in both `inputs` and `constants`"),
        ("frames = 9", "", "depend on frames, which has no default"),
        *(
            ('"height/8"', f'"{size}"', "is not a size")
            for size in ("height/0", "8/height", "height**2", "exit()", "2*3")
        ),
        ('"height/8"', '"(height-1)/8"', "no height suits all the divisions"),
    ],
)
def test_a_wrong_call_is_refused(build, tokens_module, tmp_path, old, new, words):
    (file := tmp_path / "modelkiln.toml").write_text(file.read_text().replace(old, new))
    with pytest.raises(KilnError, match=words):
        modelkiln.build("trace:net_fp32")


def test_loras_and_quantization(build, tokens_module):
    ((_, down, up),) = layers = list(pairs(tokens_module, lambda name: name == "blocks.2"))
    save_file(spelt("net.{}.lora_{}.weight", layers), "labelled.safetensors")
    save_file(spelt("base_model.model.{}.lora_{}.weight", layers), "peft.safetensors")
    assert 1e-4 < error_of(modelkiln.load("net_w8"), tokens_module) < 2e-2
    live = modelkiln.load("net_fp32", runtime_weights=True)
    live.set_loras([("peft.safetensors", 2)])
    tokens_module.blocks[2].weight += 2 * up @ down
    for engine in (live, modelkiln.load("net_fp32", loras="labelled.safetensors:2")):
        assert error_of(engine, tokens_module) < TOLERANCE["fp32"]
    assert record(build("verify:net_w8", loras="labelled.safetensors:2"))["onnx"]["result"] == "passed"


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("adaptive pooling", "fp32")]
    + [pytest.param(kind, "fp16", marks=pytest.mark.slow) for kind in FROZEN]
    + [pytest.param("area", "bf16", marks=pytest.mark.slow)],
)
def test_a_frozen_size_is_refused(build, tmp_path, kind, precision):
    write(tmp_path, FROZEN[kind])
    with pytest.raises(KilnError, match=r"At batch = .* the graph differs from the module.*`inputs`"):
        build(f"trace:net_{precision}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", FROZEN)
def test_with_the_size_as_a_number_it_builds(build, tmp_path, kind):
    file, settings = write(tmp_path, FROZEN[kind]), tmp_path / "modelkiln.toml"
    settings.write_text(settings.read_text().replace('"height", "width"', "100, 36"))
    assert_right(build(TASK).outputs[0], file, 100, 36)


def test_rounding_up_by_negation_is_right(build, tmp_path):
    file = write(tmp_path, "return F.pad(x, (0, -(-w // 8) * 8 - w, 0, -h % 8)) * abs(h - 100)")
    engine = build(TASK, height=20, width=30).outputs[0]
    for height, width in [(20, 30), (16, 16), (129, 7)]:
        assert_right(engine, file, height, width)


@pytest.mark.slow
@pytest.mark.parametrize("only_shapes", [False, True])
def test_a_graph_that_is_right_at_some_sizes_is_refused_at_the_others(build, tmp_path, monkeypatch, only_shapes):
    monkeypatch.setattr(sizes, "MAX_VALUES", 0 if only_shapes else sizes.MAX_VALUES)
    file = write(tmp_path, "return torch.stack([each.mean(2) for each in x.split(128, 2)], 2)")
    assert_right(build(TASK, height=100, width=8).outputs[0], file, 100, 8)
    build(TASK, height=90, width=8)
    assert build.reasons == ["not yet checked for batch = 1, height = 90, width = 8"]
    for height in (100, 90):
        build(TASK, height=height, width=8)
        assert build.ran == []
    with pytest.raises(KilnError, match="At batch = 1, height = 200, width = 8, the graph differs"):
        build(TASK, height=200, width=8)


@pytest.mark.slow
def test_a_size_that_the_module_refuses_is_refused(build, tmp_path):
    write(tmp_path, "assert h < 300, 'too tall'; return x")
    with pytest.raises(KilnError, match=r"height = 304.* the module itself fails: too tall"):
        build(TASK, height=304, width=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "return x.argmax(1)",
        "return x + torch.randn_like(x)",
        "return torch.log(x)",
        "return self.head(x) * 0.1",
        "return x.half().sin()",
    ],
)
def test_a_sound_module_is_not_refused(build, tmp_path, body):
    write(tmp_path, body)
    assert build("compile:net_fp16", height=33, width=20).outputs[0].exists()


@pytest.mark.slow
def test_a_branch_is_seen_whatever_the_file_is_called(build, tmp_path):
    write(tmp_path, "return -x if h > 1000 else x", stem="for_modelkiln")
    with pytest.raises(KilnError, match="chooses by a size"):
        build("trace:net_fp32")


@pytest.mark.slow
def test_a_small_constant_survives_on_black_pixels(build, tmp_path):
    body = "x = x - self.conv.bias[:, None, None]; return torch.log(x.abs() + 1e-10)[:, :, :2] * 1.000005"
    file = write(tmp_path, body)
    assert_right(build(TASK, height=8, width=8).outputs[0], file, 8, 8)


@pytest.mark.slow
def test_verify_takes_several_outputs_and_names_the_module_that_overflows(build, tmp_path):
    write(tmp_path, "a, b = x.split([1, 3], 1); return self.head(torch.cat([b, a], 1)) + x.topk(1, 1)[0]", scale=1e5)
    with pytest.raises(KilnError, match=r"overflows first in head\.0") as error:
        build("verify:net_fp16", height=16, width=16)
    found = record(build("verify:net_fp16", height=16, width=16, keep_fp32=suggested(error)))
    assert (found["onnx"]["result"], found["engine"]["result"]) == ("passed", "passed")


def test_a_weight_with_no_place_is_refused_and_an_unread_layer_is_not(build, tmp_path):
    write(tmp_path, "return x")
    build("export:net_fp32")
    weights = {"conv.weight": torch.ones(4, 3, 3, 3), "conv.bias": torch.ones(4), "tail.bias": torch.ones(4)}
    save_file(weights, tmp_path / "net.safetensors")
    with pytest.raises(KilnError, match=r"has tail\.bias"):
        build("export:net_fp32")


READS = """\
import importlib, json, runpy, sys
from pathlib import Path
from package.linked.second import GAIN as LINKED
LIB = Path(__file__).with_name("lib")
sys.path.insert(0, str(LIB))
from first import GAIN
GAIN *= LINKED * runpy.run_path(str(LIB / "third.py"))["GAIN"] * json.loads((LIB / "fourth.json").read_text())
"""
HELPERS = ["first.py", "second.py", "third.py", "fourth.json", "fifth.py"]


@pytest.mark.slow
def test_what_was_really_read_is_in_the_key(empty):
    def set_gain(name, gain):
        (empty.folder / "lib" / name).write_text(f"GAIN = {gain}" if name.endswith(".py") else str(gain))
        os.utime(empty.folder / "lib" / name, (1e9, 1e9))  # So that old bytecode would pass for new.

    def result():
        (engine,) = empty.artifact("net_fp32").glob("*/model_fp32.onnx")
        return open_engine(engine)(np.ones((1, 3, 4, 4), np.float32))["y"]

    for name in ("lib", "package"):
        (empty.folder / name).mkdir()
    (empty.folder / "package" / "linked").symlink_to(empty.folder / "lib")
    write(empty.folder, "return x * GAIN * importlib.import_module('fif' + 'th').GAIN", READS)
    for name in HELPERS:
        set_gain(name, 2)
    compileall.compile_dir(empty.folder / "lib", quiet=1)
    small = ["height=8", "width=8"]
    empty.run(TASK, *small)
    first = result()
    for name in HELPERS:
        set_gain(name, 4)
        assert "what the module reads changed" in empty.listing(*small)[TASK]["reason"], name
        set_gain(name, 2)
    assert empty.run(TASK, *small).ran == []

    empty.folder = empty.folder.rename(empty.folder.with_name("moved"))
    (empty.folder / "package" / "linked").unlink()
    (empty.folder / "package" / "linked").symlink_to(empty.folder / "lib")
    assert empty.run(TASK, *small).ran == ["trace:net_fp32"]
    for name in HELPERS:
        set_gain(name, 4)
    empty.run(TASK, *small)
    np.testing.assert_array_equal(result(), 32 * first)

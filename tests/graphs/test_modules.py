"""The examples, and a user's own PyTorch module as a component."""

import runpy
import shutil
import subprocess
import sys

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file

from modelkiln import KilnError
from modelkiln.config.load import load_project
from modelkiln.plan import Plan
from support import reference
from support.matching import TOLERANCE
from support.workspace import BIN, ENGINE, EXAMPLES, NEW_WEIGHTS, Workspace, set_value

TASK = "compile:upscaler_fp32"


def test_the_deploy_example_follows_the_engine(kiln):
    shutil.copy(EXAMPLES / "deploy" / "dodo.py", kiln.folder)
    kiln.program = [BIN / "doit"]
    assert kiln.run("deploy", "to=shipped").ran == ["deploy"]
    assert kiln.run("deploy", "to=shipped").ran == []
    set_value(kiln.unet, "conv_in.weight", 0.5)
    assert kiln.run("deploy", "to=shipped").ran == [*NEW_WEIGHTS, "deploy"]
    built = kiln.artifact("unet_fp16") / f"{ENGINE}.data"
    assert (kiln.folder / "shipped" / built.name).read_bytes() == built.read_bytes()


@pytest.fixture
def example(empty, made_once):
    def write(folder):
        shutil.copytree(
            EXAMPLES / "custom_module", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("artifacts")
        )
        subprocess.run([sys.executable, "upscaler.py"], cwd=folder, check=True)
        edit(folder / "modelkiln.toml", "[modules", 'backend = "onnxruntime"\n[modules')
        Workspace(folder).run(TASK)

    shutil.copytree(made_once("upscaler", write), empty.folder, dirs_exist_ok=True)
    return empty


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def assert_matches_pytorch(example):
    module = runpy.run_path(example.folder / "upscaler.py")["Upscaler"](width=16, factor=2).eval()
    module.load_state_dict(load_file(example.folder / "upscaler.safetensors"))
    engine = onnxruntime.InferenceSession(example.artifact("upscaler_fp32") / "onnxruntime-cpu" / "model_fp32.onnx")
    assert engine.get_outputs()[0].shape[1] == 3
    for shape in [(1, 3, 8, 21), (3, 3, 17, 6)]:
        image = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        (actual,), expected = engine.run(None, {"image": image.numpy()}), module(image).detach().numpy()
        assert reference.worst_error({"upscaled": actual}, {"upscaled": expected}) < TOLERANCE["fp32"]


@pytest.mark.slow
def test_the_custom_module_matches_pytorch_and_new_weights_need_no_trace(example):
    assert_matches_pytorch(example)
    weights = load_file(file := example.folder / "upscaler.safetensors")
    save_file({name: value + 0.25 if value.is_floating_point() else value for name, value in weights.items()}, file)
    assert example.run(TASK).ran == ["checkpoint:upscaler", "export:upscaler_fp32", TASK]
    assert_matches_pytorch(example)
    assert "[batch, 3, 2*height, 2*width]" in example.run("inspect", "upscaler_fp32").out


@pytest.mark.slow
def test_code_that_it_imports_is_part_of_its_graph(example):
    (example.folder / "blocks").mkdir()
    (example.folder / "blocks" / "gain.py").write_text("GAIN = 2\n")
    edit(example.folder / "upscaler.py", "+ self.detail(image)", "+ GAIN * self.detail(image)")
    edit(example.folder / "upscaler.py", "import torch\n", "import torch\nfrom blocks.gain import GAIN\n")
    example.run(TASK)
    first = (graph := example.artifact("upscaler_fp32") / "model.onnx").read_bytes()
    (example.folder / "unrelated.py").write_text("")
    assert example.run(TASK).ran == []
    (example.folder / "blocks" / "gain.py").write_text("GAIN = 3\n")
    result = example.run("verify:upscaler_fp32")
    assert "the module's code changed" in result.out
    assert "engine: passed" in result.out
    assert graph.read_bytes() != first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("image = -image if image.shape[2] % 2 else image", "line 20, chooses by a size"),
        ("image = -image if image.shape[0] > 8 else image", "line 20, chooses by a size"),
        ("image = sum(image for _ in range(image.shape[0]))", "fixes a size"),
        ("image = image @ torch.ones(3)", "cannot trace Upscaler"),
    ],
)
def test_a_module_whose_graph_would_be_wrong_is_refused(example, line, words):
    edit(example.folder / "upscaler.py", "        return nn", f"        {line}\n        return nn")
    assert words in example.refusal(TASK)


@pytest.mark.slow
def test_a_size_used_as_a_number_stays_symbolic(example):
    edit(
        example.folder / "upscaler.py",
        "        return nn",
        "        image = image * int(image.shape[2])\n        return nn",
    )
    example.run(TASK)
    assert_matches_pytorch(example)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("modules.upscaler", "modules.unet", "cannot name a module"),
        ("modules.upscaler", 'modules."../up"', "cannot name a module"),
        ("upscaler.py:Upscaler", "Upscaler", "a Python file and a class"),
        ("upscaler.py:", "upscale.py:", "upscale.py is missing"),
        ("outputs =", "output =", "Did you mean 'outputs'"),
        ('outputs = ["upscaled"]', "", "outputs is missing"),
        ('["upscaled"]', '["image"]', "a name that no input has"),
        ('"height"', '"hieght"', "'hieght' is not a size"),
        ("width = 16", "width = nan", "finite numbers"),
        ("[components", "size_step = 48\n[components", "not a multiple of 48"),
        pytest.param(":Upscaler", ":Upscale", "Did you mean 'Upscaler'", marks=pytest.mark.slow),
        pytest.param("width = 16", "wide = 16", "from its `arguments`", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_declaration(example, old, new, words):
    edit(example.folder / "modelkiln.toml", old, new)
    assert words in example.refusal(TASK)


def test_a_module_stands_beside_a_models_own_components(example, pipeline):
    states = example.states(f"source={pipeline('sd2')}")
    assert (states[TASK], states["compile:unet_fp32"]) == ("fresh", "missing")


@pytest.mark.parametrize("name", ["processor", "vision_encoder", "transformer_2"])
def test_a_module_keeps_a_name_that_a_later_family_has_taken(pipeline, tmp_path, name):
    """The first release had no such components."""

    def plan(source):
        module = "class = 'upscaler.py:Upscaler'\nsource = 'w.safetensors'\ninputs = { x = [1] }\noutputs = ['y']"
        (tmp_path / "modelkiln.toml").write_text(f"source = '{pipeline(source)}'\n[modules.{name}]\n{module}")
        return Plan(load_project(tmp_path, {}))

    assert plan("sd2").models["default"].open().components[name].networks[0].architecture.name == "Upscaler"
    assert f"compile:{name}_fp16" in plan("sd2").tasks
    with pytest.raises(KilnError, match=f"'{name}' cannot name a module, as .* has a component of that name"):
        plan("wan_a14b" if name == "transformer_2" else "qwen_edit").models["default"].open()

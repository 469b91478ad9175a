"""A network's call gives its graph, reference and stand-in, and its patches are held against the library."""

import inspect
import json
import pkgutil
import shutil

import diffusers
import pytest
import torch
from diffusers.pipelines import auto_pipeline

from modelkiln import KilnError, installed
from modelkiln.checking import patches
from modelkiln.config.load import load_project
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models import find_network, registry
from modelkiln.models.call import Call
from modelkiln.models.families import flux, qwen_image, sd3, sdxl, stable_diffusion, z_image
from modelkiln.plan import Plan
from modelkiln.stages import versions
from support.miniatures import PUBLISHED

VISION_TOWER = "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel"
NESTED = Call(
    arguments={"extras": {"shift": "shift"}, "skips": ["skip_0", "skip_1"]},
    constants={"twice": True},
    results={"total": "out_x", "halves": ["half_0", "half_1"]},
    result_class="types.SimpleNamespace",
)
INPUTS = {"x": 1, "shift": 10, "skip_0": 100, "skip_1": 1000}
OUTPUTS = {"out_x": 2222, "half_0": 50, "half_1": 500}


class Adder(torch.nn.Module):
    def forward(self, x, extras, skips, twice=False, return_dict=True):
        return {"total": (x + extras["shift"] + sum(skips)) * (1 + twice), "halves": [skip // 2 for skip in skips]}


def test_a_call_that_was_stored_as_json_runs_a_module():
    assert Call(*json.loads(json.dumps(NESTED))).run(Adder(), INPUTS, list(OUTPUTS)) == list(OUTPUTS.values())


def test_a_stand_in_answers_the_same_call_and_guards_its_constants():
    def engine(inputs):
        assert NESTED.without_constants(inputs) == INPUTS
        return dict(OUTPUTS)

    NESTED.answer(module := Adder(), engine)
    arguments = (1, {"shift": 10}, [100, 1000])
    assert vars(module(*arguments, twice=True)) == Adder()(*arguments, twice=True)
    assert module(*arguments, True, return_dict=False) == (2222, [50, 500])
    with pytest.raises(KilnError, match="gave twice=False, and the engine was built for True"):
        module(*arguments)
    with pytest.raises(KilnError, match="a list of 1 tensor where the graph has skip_0, skip_1"):
        module(1, {"shift": 10}, [100], twice=True)


def test_every_patch_says_why_it_exists():
    found = {patch for network in registry().networks.values() for patch in network.patches}
    assert len(found) > 10
    assert [patch.name for patch in found if not patch.function.__doc__] == []


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """Has no graph cached, and no comparison remembered."""
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))


def change_input(monkeypatch, path, name):
    """Has the library's `forward` scale one of its arguments by a hundredth more."""
    owner = pkgutil.resolve_name(path)
    original = owner.forward

    def forward(*positional, **named):
        call = inspect.signature(original).bind(*positional, **named)
        call.arguments[name] = call.arguments[name] * 1.01
        return original(*call.args, **call.kwargs)

    monkeypatch.setattr(owner, "forward", forward)


@pytest.mark.parametrize(
    ("name", "component", "owner", "argument", "patch"),
    [
        ("z_image", "transformer", "diffusers.ZImageTransformer2DModel", "t", "one_padded_batch"),
        ("qwen_image", "transformer", "diffusers.QwenImageTransformer2DModel", "hidden_states", "picture_shapes"),
        ("qwen_edit", "vision_encoder", VISION_TOWER, "hidden_states", "windows_by_a_mask"),
    ],
)
def test_trace_refuses_a_patch_when_the_library_has_changed(
    build, pipeline, own_cache, monkeypatch, name, component, owner, argument, patch
):
    change_input(monkeypatch, owner, argument)
    library = owner.partition(".")[0]
    with pytest.raises(KilnError, match=rf"\({patch}.* in {library} {installed.version(library)}: .* is off by"):
        build(f"trace:{component}_fp32", source=pipeline(name))


def test_a_success_is_remembered_until_the_library_has_another_version(build, pipeline, own_cache, monkeypatch):
    source, version = pipeline("z_image"), installed.version
    build("trace:transformer_fp32", source=source)
    change_input(monkeypatch, "diffusers.ZImageTransformer2DModel", "t")
    build("trace:transformer_bf16", source=source)
    assert build.ran == ["trace:transformer_bf16"]
    monkeypatch.setattr(installed, "version", lambda *names: "99" if names == ("diffusers",) else version(*names))
    with pytest.raises(KilnError, match=r"diffusers 99.*Upgrade modelkiln"):
        build("trace:transformer_bf16", source=source)


@pytest.mark.slow
@pytest.mark.published
@pytest.mark.parametrize("name", ["flux2-dev", "qwen-image", "wan22-ti2v-5b", "z-image"])
def test_published_configs_shrink_and_pass(tmp_path, name):
    for config in shutil.copytree(PUBLISHED / name, tmp_path / name).glob("*/config.json"):
        config.with_name("model.safetensors").touch()
    model = Plan(load_project(tmp_path, {"source": name, "backend": "onnxruntime"})).models["default"].open()
    for component in ("text_encoder", "transformer"):
        traced = Wrapper(model.spec(component).module, "bf16", ())
        small = Wrapper(patches._shrunken(traced), "fp32", ())
        assert sum(weight.numel() for weight in small.parameters()) < 30_000_000
        assert max(patches.errors(traced).values()) < patches.TOLERANCE


def test_a_version_follows_a_networks_data_and_patches(monkeypatch):
    network = find_network("flux_transformer")
    changes = [{}, {"patches": network.patches[:1]}, {"call": network.call._replace(constants={"guidance": None})}]
    found = set()
    for change in changes:
        monkeypatch.setitem(registry().networks, network.name, network._replace(**change))
        found.add(versions._declaration.__wrapped__(network.name))
    assert len(found) == len(changes)


@pytest.mark.parametrize("family", [flux, qwen_image, sd3, sdxl, stable_diffusion, z_image])
def test_a_familys_pipelines_are_those_of_diffusers_own_tables(family):
    tables = {
        "text2img": auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
        "img2img": auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
        "inpaint": auto_pipeline.AUTO_INPAINT_PIPELINES_MAPPING,
    }
    declared = [value for name, value in vars(family).items() if name.endswith("PIPELINES")]
    assert declared
    for pipelines in declared:
        names = pipelines if isinstance(pipelines, dict) else pipelines._asdict()
        classes = {task: getattr(diffusers, name) for task, name in names.items()}
        (model,) = (key for key, found in tables["text2img"].items() if found is classes["text2img"])
        assert classes == {task: table[model] for task, table in tables.items() if model in table}

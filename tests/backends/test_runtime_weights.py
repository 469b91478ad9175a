"""Engines that take their weights at run time."""

import functools
import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import torch

import modelkiln
from modelkiln import KilnError
from modelkiln.backends import all_backends
from modelkiln.backends.tensorrt import backend as tensorrt
from modelkiln.runtime.engine import open_engine
from modelkiln.runtime.examples import cast_for
from support import cases, miniatures, reference
from support.matching import INPUTS, TOLERANCE, assert_matches, error_against_pytorch
from support.plans import assert_is_plan_of
from support.workspace import flip_last_byte, manifest, new_cache, set_value

ON = {"runtime_weights": True}
SETTINGS = 'source = "model"\nbackend = "onnxruntime"\nruntime_weights = true\n'
TASK, ENGINE = "compile:unet_fp16", "onnxruntime-cpu/model_fp16_rw.onnx"
SIZES = {"batch": 2, "height": 48, "width": 32, "sequence_length": 12}
QUICK = {"onnxruntime-sd2-unet", "onnxruntime-flux_dev-transformer", "migraphx-sd1-text_encoder"}


@pytest.fixture
def project(build, empty, pipeline, monkeypatch):
    """Is the working folder, with the checkpoint in ./model and TASK built."""
    shutil.copytree(pipeline("sd2"), empty.folder / "model")
    empty.settings(SETTINGS)
    empty.unet = miniatures.weights_file(empty.folder / "model" / "unet")
    monkeypatch.chdir(empty.folder)
    modelkiln.build(TASK)
    return empty


TARGETS = {"onnxruntime": "cpu", "migraphx": "ref"}


def every_engine():
    for turn, backend in enumerate(TARGETS):
        for name, component in cases.CASES:
            is_quick, in_ci = f"{backend}-{name}-{component.name}" in QUICK, cases.takes_turn(name, component, turn)
            yield cases.param(
                name, component, backend, is_quick=is_quick, in_ci=in_ci, marks=[pytest.mark.backend(backend)]
            )


@pytest.mark.usefixtures("compiled_here")
@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(("name", "component"), [cases.param(*each, in_ci=False) for each in cases.CASES])
def test_a_plan_is_built_for_any_weights(build, pipeline, tmp_path, name, component):
    settings = ON | SIZES | cases.settings(name, component, tmp_path) | {"backend": "tensorrt-rtx", "target": "sm89"}
    task = f"compile:{component.name}_{cases.usual_precision(name)}"
    step = build(task, source=pipeline(name), **settings)
    assert_is_plan_of(step.outputs[0], step.folder)
    build(task, source=pipeline(name, seed=1), **settings)
    assert task not in build.ran


@pytest.mark.usefixtures("compiled_here")
@pytest.mark.parametrize(("name", "component", "backend"), list(every_engine()))
def test_matches_pytorch_before_and_after_new_weights(build, pipeline, tmp_path, monkeypatch, name, component, backend):
    monkeypatch.chdir(tmp_path)
    artifact, where = f"{component.name}_fp32", {"backend": backend, "target": TARGETS[backend]}
    settings = ON | where | SIZES | cases.settings(name, component, tmp_path)
    step = build(f"compile:{artifact}", source=pipeline(name), **settings)
    inputs = reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes)
    engine = modelkiln.load(artifact, source=pipeline(name), build=False, **settings)
    for seed in (0, 1):
        build(f"compile:{artifact}", source=pipeline(name, seed), **settings)
        assert build.ran == [f"checkpoint:{component.name}", f"export:{artifact}"] * seed
        if seed:
            engine.set_weights(source=pipeline(name, seed))
        actual, model = engine(**inputs), reference.load(pipeline(name, seed) / component.part)
        assert (
            reference.worst_error(actual, reference.outputs(component.name, model, inputs, actual)) < TOLERANCE["fp32"]
        )


@pytest.mark.backend("migraphx")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_an_mxr_takes_narrow_weights(build, pipeline, precision):
    step = build(f"compile:text_encoder_{precision}", source=pipeline("sd1"), backend="migraphx", target="ref", **ON)
    assert manifest(step.outputs[0])["inputs"]["offload_copy"] is False
    inputs, engine = (
        reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes),
        open_engine(step.outputs[0]),
    )
    expected = reference.outputs("text_encoder", reference.load(pipeline("sd1") / "text_encoder"), inputs)
    assert reference.worst_error(engine(**cast_for(engine, inputs)), expected) < TOLERANCE[precision]


@pytest.mark.backend("tensorrt-rtx")
@pytest.mark.parametrize(
    "precision", ["fp16", *(pytest.param(each, marks=pytest.mark.slow) for each in ("bf16", "fp32"))]
)
def test_a_plan_reads_each_kernel_where_it_lies(build, pipeline, tmp_path, monkeypatch, capfd, precision):
    from modelkiln.backends.base import Job
    from modelkiln.stages.compile import _without_weights

    backend = all_backends()["tensorrt-rtx"]
    step = build(f"optimize:vae_decoder_{precision}", source=pipeline("sd2"), **ON)
    monkeypatch.setattr(tensorrt, "Log", functools.partial(tensorrt.Log, shown="VERBOSE"))
    shapes, options = {"latent_sample": [[1, 4, 8, 8]] * 3}, backend.resolve_options({}, precision)
    backend.compile(
        _without_weights(Job(step.outputs[0], tmp_path / "x.plan", "sm89", shapes, options), tmp_path, backend)
    )

    read = re.findall(r"Name: (\S+\.weight), Dimensions: \[(.*?)\], Strides: \[(.*?)\]", capfd.readouterr().err)
    strides = {name: json.loads(f"[{strides}]") for name, dims, strides in read if dims.endswith(",3,3")}
    slots = json.loads((step.folder / "layout.json").read_text())["tensors"]
    kernels = [each for each in slots if each["shape"][1:3] == [3, 3] and each["shape"][3] % 8 == 0]
    assert kernels
    for each in kernels:
        channels = each["shape"][3]
        assert strides[each["name"]] == [9 * channels, 1, 3 * channels, channels]


def test_layout_json_is_all_that_another_program_needs(build, pipeline):
    step = build("compile:unet_fp32", source=pipeline("sd2"), backend="onnxruntime", **ON)
    model = reference.load(pipeline("sd2") / "unet")
    slots, data = (
        json.loads((step.folder / "layout.json").read_text())["tensors"],
        np.fromfile(step.folder / "weights.pb", "u1"),
    )
    weights = {each["name"]: np.ndarray(each["shape"], np.float32, data, each["offset"]) for each in slots}
    assert {each["offset"] % 256 for each in slots} == {0}
    assert any(len(each.get("parts", ())) > 1 for each in slots)
    for each in slots:
        parts = torch.cat([model.state_dict()[name] for name in each.get("parts", [each["name"]])])
        np.testing.assert_array_equal(weights[each["name"]], parts.permute(each.get("axes", list(range(parts.ndim)))))

    inputs = reference.random_inputs(step.spec.module.signature, SIZES)
    actual = reference.run_session(onnxruntime.InferenceSession(step.outputs[0]), inputs | weights)
    assert reference.worst_error(actual, reference.outputs("unet", model, inputs)) < TOLERANCE["fp32"]
    assert_matches(step, model, "fp32", [SIZES])


def test_kernels_are_reordered_across_the_pieces_of_a_stream(build, pipeline, tmp_path, monkeypatch):
    whole = build("export:unet_fp16", source=pipeline("sd2"), **ON).outputs[0].read_bytes()
    monkeypatch.setattr("modelkiln.store.digests.PIECE", 1000)
    assert build("export:unet_fp16", source=pipeline("sd2"), artifacts="other", **ON).outputs[0].read_bytes() == whole


OWN = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.shared = torch.nn.Conv1d(4, 6, 3, groups=2), torch.nn.Linear(6, 6)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(6, width, bias=width > 3) for width in (2, 3, 4, 5))

    def forward(self, x):
        x = self.shared(self.shared(self.conv(x).mean(-1)))
        a, b, c, d = (head(x) for head in self.heads)
        return a, torch.cat([b, c.relu(), d], 1)
"""


@pytest.mark.slow
def test_an_own_module(build, tmp_path):
    from safetensors.torch import save_file

    (tmp_path / "net.py").write_text(OWN)
    exec(OWN, scope := {})
    save_file((net := scope["Net"]()).state_dict(), tmp_path / "net.safetensors")
    text = "[modules.net]\nclass = 'net.py:Net'\nsource = 'net.safetensors'\noutputs = ['a', 'b']\n"
    (tmp_path / "modelkiln.toml").write_text(text + "inputs = { x = ['batch', 4, 9] }\n")
    step = build("compile:net_fp32", backend="onnxruntime", **ON)
    names = {each["name"] for each in json.loads((step.folder / "layout.json").read_text())["tensors"]}
    assert {"heads.0.weight+1", "heads.2.weight+1", "heads.2.bias+1", "shared.weight"} < names
    x = torch.randn(3, 4, 9)
    torch.testing.assert_close(tuple(open_engine(step.outputs[0])(x).values()), net(x))


def test_new_weights_are_only_exported_and_the_pair_is_stale_until_then(project):
    folder = project.artifact("unet_fp16")
    pair = [folder / name for name in (ENGINE, ENGINE + ".data", "layout.json", "weights.pb")]
    assert modelkiln.build(TASK) == pair
    assert sum(file.stat().st_size for file in pair[:2]) < pair[3].stat().st_size
    built = pair[0].stat().st_mtime_ns

    set_value(project.unet, "conv_in.weight", 0.5)
    listed = project.listing()[TASK]
    assert (listed["state"], listed["used_with"]) == ("stale", list(map(str, pair[2:])))
    assert listed["reason"].startswith("its weights.pb is stale (1 of ")
    assert [each["task"] for each in json.loads(project.run("plan", "--json", TASK).out)] == [
        "checkpoint:unet",
        "export:unet_fp16",
    ]
    assert "export is stale" in project.refusal("run", "--single", TASK)
    with pytest.raises(KilnError, match=r"its weights\.pb is stale"):
        modelkiln.load("unet_fp16", build=False)
    project.run("gc")
    assert [file.exists() for file in pair] == [True, True, True, False]
    assert project.run(TASK).ran == ["checkpoint:unet", "export:unet_fp16"]
    assert pair[0].stat().st_mtime_ns == built
    assert error_against_pytorch(modelkiln.load("unet_fp16", build=False), project) < TOLERANCE["fp16"]

    for file in pair[2:]:
        flip_last_byte(file)
        with pytest.raises(KilnError, match=f"{file.name} was changed"):
            modelkiln.load("unet_fp16", build=False)
        assert error_against_pytorch(modelkiln.load("unet_fp16"), project) < TOLERANCE["fp16"]


def test_the_two_kinds_of_engine_stand_side_by_side(project):
    embedded = modelkiln.build(TASK, runtime_weights=False)[0]
    with pytest.raises(KilnError, match="another layout"):
        open_engine(project.artifact("unet_fp16") / ENGINE)
    assert project.run(TASK).ran == ["trace:unet_fp16", "export:unet_fp16", "optimize:unet_fp16"]
    assert project.listing()[TASK]["other_engines"][0]["reason"] == "it was built without runtime_weights"
    project.run("gc")
    assert embedded.exists()
    set_value(project.unet, "conv_in.weight", 0.5)
    project.run("gc")
    assert not embedded.exists()


@pytest.mark.parametrize("through", ["user cache", "shared cache"])
@pytest.mark.slow
def test_a_fine_tune_elsewhere_neither_traces_nor_compiles(project, pipeline, tmp_path, through):
    shared = [f"cache={tmp_path / 'shared'}"] * (through == "shared cache")
    if shared:
        project.run("-a", TASK, *shared)
        assert not (tmp_path / "shared" / "v1" / "export").exists()
        project.env["MODELKILN_CACHE_DIR"] = new_cache(tmp_path / "cache")
    arguments = [TASK, f"source={pipeline('sd2', 1)}", "artifacts=elsewhere", *shared]
    assert project.run(*arguments).out.count("taken from the cache") == 3
    (weights := project.folder / "elsewhere/default/unet_fp16/weights.pb").unlink()
    assert project.run(*arguments).ran == ["export:unet_fp16"]
    assert weights.exists()


@pytest.mark.slow
def test_gc_trims_the_engines_in_the_user_cache(project, tmp_path):
    project.env["MODELKILN_CACHE_DIR"] = cache = new_cache(tmp_path / "cache")
    assert "onnxruntime-cpu taken" not in project.run("-a", TASK).out
    assert len(list(cache.glob("v1/engines/*/*_rw.onnx"))) == 1
    project.run("gc", "--days", "0")
    assert list(cache.glob("v1/engines/*")) == []


def test_a_loaded_engine_is_undisturbed_by_builds_and_damage(project):
    engine, weights = modelkiln.load("unet_fp16"), project.artifact("unet_fp16") / "weights.pb"
    before = engine(**INPUTS)["out_sample"]
    weights.write_bytes(b"")
    set_value(project.unet, "conv_in.weight", 0.5)
    assert not np.array_equal(modelkiln.load("unet_fp16")(**INPUTS)["out_sample"], before)
    shutil.rmtree(project.folder / "artifacts")
    np.testing.assert_array_equal(engine(**INPUTS)["out_sample"], before)


@pytest.mark.slow
def test_a_bundle_has_the_pair_and_refuses_other_weights(project, tmp_path):
    modelkiln.build("bundle", precision="fp16")
    set_value(project.unet, "conv_in.weight", 0.5)
    bundle = shutil.move(modelkiln.build("bundle", precision="fp16")[0].parent, tmp_path / "served")
    assert error_against_pytorch(modelkiln.load("unet", bundle=bundle), project) < TOLERANCE["fp16"]
    assert json.loads((bundle / "bundle.json").read_text())["format"] == 3

    for name in ("weights.pb", "layout.json", "weights.pb.manifest.json"):
        kept = (file := bundle / "unet" / name).read_bytes()
        for damage in (
            flip_last_byte,
            lambda file: shutil.copy(bundle / "vae_decoder" / file.name, file),
            type(file).unlink,
        ):
            damage(file)
            with pytest.raises(KilnError, match=f"{name}.* (was changed|is missing)"):
                modelkiln.load("unet", bundle=bundle)
            file.write_bytes(kept)


@pytest.mark.slow
def test_what_is_made_with_the_engine_follows_the_weights(project):
    def verified():
        return json.loads(project.run("inspect", "--json", "unet_fp16").out)["engines"][0]["verify"]

    modelkiln.build("verify:unet_fp16")
    assert verified()["engine"]["result"] == "passed"
    picture = modelkiln.build("sample", prompt="the", steps=2, precision="fp16")[0].read_bytes()
    set_value(project.unet, "conv_out.bias", 2)
    assert modelkiln.build("sample", prompt="the", steps=2, precision="fp16")[0].read_bytes() != picture
    assert verified() is None
    assert project.states()["verify:unet_fp16"] == "stale"

    modelkiln.build(TASK, runtime_weights=False)
    results = json.loads(modelkiln.build("bench:unet_fp16")[0].read_text())["results"]
    assert list(results) == ["onnxruntime", "onnxruntime, embedded weights", "PyTorch"]


@pytest.mark.parametrize(
    ("backend", "option"), [("migraphx", "offload_copy"), ("migraphx", "quantize"), ("tensorrt-rtx", "refit")]
)
def test_options_that_need_the_weights_at_hand_are_refused(build, pipeline, monkeypatch, backend, option):
    monkeypatch.setattr(type(all_backends()[backend]), "version", lambda self: "1")
    target = "ref" if backend == "migraphx" else "sm89"
    with pytest.raises(KilnError, match=f"With runtime_weights, .* Remove {option}"):
        build(TASK, source=pipeline("sd2"), backend=backend, target=target, **ON, **{option: True})


def test_a_backend_that_cannot_bind_is_refused(build, pipeline, monkeypatch):
    monkeypatch.setattr(type(all_backends()["onnxruntime"]), "binds_weights", False)
    with pytest.raises(KilnError, match="onnxruntime cannot take weights at run time"):
        build(TASK, source=pipeline("sd2"), backend="onnxruntime", **ON)

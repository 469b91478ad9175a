"""load, build, pipeline, sample and bundle."""

import json
import pkgutil
import shutil
import subprocess
import sys
from types import SimpleNamespace

import diffusers
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import modelkiln
from modelkiln import KilnError
from modelkiln.live import loading, pipelines
from modelkiln.runtime import bundles
from modelkiln.runtime import engine as engine_module
from modelkiln.runtime.calling import run_any_batch
from modelkiln.runtime.engine import Accepted
from support import drawing, miniatures, originals, reference
from support.matching import INPUTS, error_against_pytorch
from support.reference import psnr
from support.workspace import ENGINE, flip_last_byte, set_value


@pytest.fixture
def inside(kiln, monkeypatch):
    monkeypatch.chdir(kiln.folder)
    return kiln


def test_load_builds_what_is_stale_unless_told_not_to(inside):
    assert error_against_pytorch(modelkiln.load("unet_fp16", build=False), inside) < 1e-2
    set_value(inside.unet, "conv_out.bias", 5.0)
    with pytest.raises(KilnError, match="compile:unet_fp16 is stale: weights changed"):
        modelkiln.load("unet_fp16", build=False)
    assert error_against_pytorch(modelkiln.load("unet_fp16"), inside) < 1e-2
    assert inside.run("compile:unet_fp16").ran == []


@pytest.mark.parametrize("may_build", [False, True])
def test_what_is_opened_is_what_was_checked(inside, pipeline, monkeypatch, may_build):
    def after_another_build(*arguments, usual=loading.open_first_runnable):
        if not others:
            others.append(inside.run("compile:unet_fp16", f"source={pipeline('sd2', seed=1)}"))
        return usual(*arguments)

    others = []
    monkeypatch.setattr(loading, "open_first_runnable", after_another_build)
    if may_build:
        assert error_against_pytorch(modelkiln.load("unet_fp16"), inside) < 1e-2
    else:
        with pytest.raises(KilnError, match="is stale: weights changed"):
            modelkiln.load("unet_fp16", build=False)


def test_a_pipeline_is_made_of_the_engines_that_were_checked(build, pipeline, tmp_path, monkeypatch):
    def after_another_build(*arguments, usual=pipelines.assemble):
        build("compile:unet_fp32", source=pipeline("ddpm", seed=1), backend="onnxruntime")
        return usual(*arguments)

    monkeypatch.chdir(tmp_path)
    build("compile:unet_fp32", source=pipeline("ddpm"), backend="onnxruntime")
    monkeypatch.setattr(pipelines, "assemble", after_another_build)
    with pytest.raises(KilnError, match="is stale"):
        modelkiln.pipeline(source=pipeline("ddpm"), backend="onnxruntime", build=False)


def test_a_bundle_that_is_replaced_while_it_is_opened_is_opened_again(build, pipeline, monkeypatch):
    def after_another_build(*arguments, usual=bundles.open_sizes):
        build("bundle", source=pipeline("ddpm", seed=1), backend="onnxruntime")
        return usual(*arguments)

    folder = build("bundle", source=pipeline("ddpm"), backend="onnxruntime").folder
    monkeypatch.setattr(bundles, "open_sizes", after_another_build)
    inputs = {"sample": np.ones((1, 3, 8, 8), np.float32), "timestep": np.ones(1, np.float32)}
    with torch.no_grad():
        expected = reference.load(pipeline("ddpm", seed=1) / "unet")(*map(torch.from_numpy, inputs.values())).sample
    assert (
        reference.relative_error(modelkiln.load("unet", bundle=folder)(**inputs)["out_sample"], expected.numpy()) < 1e-4
    )


def test_no_module_hides_a_public_function():
    assert not {module.name for module in pkgutil.iter_modules(modelkiln.__path__)} & set(modelkiln.__all__)


def test_build_returns_the_paths(inside):
    assert modelkiln.build("unet_fp16")[0] == inside.artifact("unet_fp16") / ENGINE
    assert modelkiln.build("export:unet_fp16") == [inside.artifact("unet_fp16") / "weights.pb"]
    with pytest.raises(KilnError, match="Did you mean 'height'"):
        modelkiln.build("unet_fp16", hieght=64)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_measurement_is_taken_each_time(inside):
    (record,) = modelkiln.build("bench:unet_fp16", height=64, width=64)
    first = record.read_text()
    modelkiln.build("bench:unet_fp16", height=64, width=64)
    assert record.read_text() != first


def test_torch_tensors_in_give_torch_tensors_out(inside):
    engine = modelkiln.load("unet_fp16")
    result = engine(*map(torch.from_numpy, INPUTS.values()))["out_sample"]
    assert torch.equal(result, torch.from_numpy(engine(**INPUTS)["out_sample"]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sample": INPUTS["sample"].astype(np.float32)}, "sample must be float16, not float32"),
        ({"sample": INPUTS["sample"][:, :3]}, r"has shape \[2, 3, 9, 8\].* float16\[any, 4, any, any\]"),
        ({"timestep": 999}, "timestep must be a NumPy array or torch tensor"),
        ({"timesteps": INPUTS["timestep"]}, "Did you mean 'timestep'"),
        ({"timestep": INPUTS["timestep"][:1]}, "batch is 2 in sample and 1 in timestep"),
    ],
)
def test_a_wrong_input_is_named(inside, change, words):
    with pytest.raises(KilnError, match=words):
        modelkiln.load("unet_fp16")(**INPUTS | change)


@pytest.mark.parametrize(
    ("dtype", "in_order", "named", "words"),
    [
        ("float32", [1, 2], {}, r"takes 1 input \(x\), and was given 2"),
        ("float32", [1], {"x": 1}, "x is given both by position and by name"),
        ("float32", [], {}, r"also needs x \(float32\[any\]\)"),
        ("float32", [[0.5] * 10_000], {}, r"not \[0.5, 0.5, 0.5, 0.5, 0.5, 0.5, \.\.\.\]\.$"),
        ("string", [["a cat", 7]], {}, r"x must be a string or a list of strings, not \['a cat', 7\]"),
    ],
)
def test_a_wrong_call_says_what_it_was_given(dtype, in_order, named, words):
    interface = {"inputs": {"x": [dtype, [None]]}, "outputs": ["y"]}
    engine = engine_module.Engine("model.plan", interface, (SimpleNamespace(device="cpu"), {}))
    with pytest.raises(KilnError, match=words):
        engine(*in_order, **named)


def test_loading_a_fresh_engine_imports_no_diffusers(kiln):
    code = "import sys, modelkiln; modelkiln.load('unet_fp16'); print({'diffusers', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=kiln.folder, text=True).strip() == "set()"


@pytest.mark.parametrize(("count", "batches"), [(1, [2]), (3, [3]), (7, [3, 3, 2])])
def test_batches_are_split_and_padded_to_fit(count, batches):
    class Doubler:
        inputs = {"x": Accepted("float32", [2, 1], [3, 1]), "timestep": Accepted("float32", [2], [3])}  # noqa: RUF012
        dims = {"x": ["batch", 1], "timestep": ["batch"]}  # noqa: RUF012
        outputs = ("y",)

        def __call__(self, x, timestep):
            seen.append(len(x))
            return {"y": 2 * x + timestep[:, None]}

    seen, x = [], torch.arange(count, dtype=torch.float32)[:, None]
    assert torch.equal(run_any_batch(Doubler(), {"x": x, "timestep": torch.tensor(5)})["y"], 2 * x + 5)
    assert seen == batches


def flux_folder(pipeline, tmp_path):
    folder = shutil.copytree(pipeline("flux_schnell"), tmp_path / "flux")
    shutil.copytree(folder / "tokenizer", folder / "tokenizer_2")
    index = json.loads((folder / "model_index.json").read_text())
    index |= {"tokenizer_2": index["tokenizer"], "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]}
    (folder / "model_index.json").write_text(json.dumps(index))
    diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained(folder / "scheduler")
    vae = json.loads((folder / "vae" / "config.json").read_text()) | {"shift_factor": 0.1159, "scaling_factor": 0.3611}
    (folder / "vae" / "config.json").write_text(json.dumps(vae))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "class_name", "settings"),
    [
        ("sd1", "StableDiffusionPipeline", {"scheduler": "euler", "clip_skip": 1}),
        ("sd1", "StableDiffusionControlNetPipeline", {"hint": "hint.png", "conditioning_scale": 0.7}),
        ("sd2", "StableDiffusionPipeline", {"prediction_type": "v"}),
        ("sdxl", "StableDiffusionXLPipeline", {}),
        ("sdxl", "StableDiffusionXLControlNetPipeline", {"hint": "hint.png", "conditioning_scale": 0.7}),
        ("flux_schnell", "FluxPipeline", {"sequence_length": 32}),
    ],
)
def test_the_picture_is_diffusers_own(build, pipeline, tmp_path, name, class_name, settings):
    folder = flux_folder(pipeline, tmp_path) if "flux" in name else pipeline(name)
    hint = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8))
    hint.save(tmp_path / "hint.png")
    common = {"prompt": "the lighthouse", "height": 64, "width": 96}
    # The miniature's checker would blank every picture.
    settings = settings | ({"safety_checker": "none"} if name == "sd1" else {})
    guidance = 0 if name == "flux_schnell" else 4
    step = build(
        "sample", source=folder, backend="onnxruntime", seed=7, steps=3, guidance=guidance, **common, **settings
    )

    absent = {"safety_checker": None, "image_encoder": None} if name in ("sd1", "sd2") else {}
    theirs = getattr(diffusers, class_name).from_pretrained(
        folder, feature_extractor=None, dtype=torch.float32, **absent
    )
    if "scheduler" in settings:
        theirs.scheduler = diffusers.EulerDiscreteScheduler.from_config(theirs.scheduler.config)
    if "clip_skip" in settings:
        # diffusers looks for the last norm where transformers 4 had it.
        vars(theirs.text_encoder)["text_model"] = theirs.text_encoder
    if name == "sd2":
        theirs.scheduler.register_to_config(prediction_type="v_prediction")
    keywords = {
        "clip_skip": "clip_skip",
        "conditioning_scale": "controlnet_conditioning_scale",
        "sequence_length": "max_sequence_length",
    }
    common |= {keywords[key]: value for key, value in settings.items() if key in keywords}
    common |= {"image": hint} if "hint" in settings else {}
    (expected,) = theirs(
        **common, num_inference_steps=3, guidance_scale=guidance, generator=torch.Generator().manual_seed(7)
    ).images
    assert np.asarray(expected).std() > 10
    print(f"PSNR {psnr(Image.open(step.outputs[0]), expected):.1f} dB")
    assert psnr(Image.open(step.outputs[0]), expected) >= 40


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_sample_says_when_it_cannot_use_the_engines(empty):
    empty.env["CUDA_VISIBLE_DEVICES"] = ""
    arguments = ["sample", "prompt=a = b / c; $(x)", "backend=tensorrt-rtx", "height=64", "width=64", "steps=2"]
    assert "using the optimized ONNX for text_encoder, unet, vae_decoder" in empty.run(*arguments).out
    (file,) = empty.artifact("sample").glob("a-b-c-x-*.png")
    assert Image.open(file).size == (64, 64)
    assert empty.run(*arguments).ran == []
    assert "needs a prompt" in empty.refusal("sample")


@pytest.mark.slow
@pytest.mark.backend("migraphx")
def test_the_pipeline_from_python_on_engines_of_a_fixed_batch(empty, monkeypatch):
    monkeypatch.chdir(empty.folder)

    def draw(**settings):
        pipe = modelkiln.pipeline(height=32, width=32, precision="fp32", **settings)
        assert isinstance(pipe, diffusers.StableDiffusionPipeline)
        generator = torch.Generator().manual_seed(0)
        return pipe(["the", "an", "of"], height=32, width=32, num_inference_steps=2, generator=generator).images

    assert psnr(draw(backend="migraphx", target="ref", batch=4), draw(backend="onnxruntime")) >= 40


@pytest.fixture
def bundle(build, pipeline, tmp_path):
    source = shutil.copytree(pipeline("sdxl"), tmp_path / "source")
    shutil.rmtree(source / "controlnet")
    index = json.loads((source / "model_index.json").read_text())
    (source / "model_index.json").write_text(json.dumps(index | {"controlnet": [None, None]}))
    return build("bundle", source=source, backend="onnxruntime").folder


@pytest.mark.slow
def test_without_onnxruntime_extensions_only_running_a_tokenizers_graph_is_refused(build, pipeline, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_extensions", None)
    folder = build("bundle", source=pipeline("sd2"), backend="onnxruntime").folder
    assert (folder / "tokenizer" / "model.onnx").is_file()
    ours, theirs = modelkiln.pipeline(bundle=folder), drawing.theirs(pipeline("sd2"))
    drawing.assert_same_picture(drawing.drawn(ours, "the")[0], drawing.drawn(theirs, "the")[0])
    with pytest.raises(KilnError, match="runs only with onnxruntime-extensions, which is not installed"):
        modelkiln.load("tokenizer", bundle=folder)


@pytest.mark.slow
def test_a_bundle_loads_alone_and_refuses_what_does_not_belong(bundle, tmp_path, pipeline, monkeypatch):
    shipped = shutil.move(bundle, tmp_path / "shipped")
    for folder in ("source", "artifacts"):
        shutil.rmtree(tmp_path / folder)
    ids = modelkiln.load("tokenizer_2", bundle=shipped)(["the lighthouse"])["input_ids"]
    actual = modelkiln.load("text_encoder_2_fp32", bundle=shipped)(ids)
    expected = reference.outputs(
        "text_encoder_2", reference.load(pipeline("sdxl") / "text_encoder_2"), {"input_ids": ids}
    )
    assert reference.worst_error(actual, expected) < 1e-4

    # optimum's signatures.
    unet = onnxruntime.InferenceSession(shipped / "unet" / "model.onnx")
    assert {each.name: each.shape for each in unet.get_inputs()}["timestep"] == []
    assert (
        onnxruntime.InferenceSession(shipped / "text_encoder_2" / "model.onnx").get_outputs()[0].name == "text_embeds"
    )

    flip_last_byte(next(shipped.glob("unet/*/*.data")))
    with pytest.raises(KilnError, match="was changed after it was built"):
        modelkiln.load("unet", bundle=shipped)
    monkeypatch.setattr("modelkiln.backends.onnxruntime.backend.OnnxRuntime.version", lambda self: "99.0")
    with pytest.raises(KilnError, match=r"this machine has 99\.0"):
        modelkiln.load("vae_decoder", bundle=shipped)


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_a_new_bundle_replaces_only_our_files_and_knows_its_device(build, pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("modelkiln.backends.devices.nvidia_gpus", list)
    text = shutil.copytree(pipeline("sd1") / "text_encoder", tmp_path / "text")
    folder = build("bundle", text_encoder=text, backend="onnxruntime").folder
    (folder / "text_encoder" / "notes.txt").write_text("mine")
    set_value(miniatures.weights_file(text), "text_model.final_layer_norm.bias", 1.0)
    build("bundle", text_encoder=text, backend="tensorrt-rtx", target="sm89")
    assert sorted(path.name for path in (folder / "text_encoder").iterdir()) == [
        "config.json", "host.pb", "model.onnx", "notes.txt", "tensorrt-rtx-sm89", "weights.pb",
    ]  # fmt: skip
    with pytest.raises(KilnError, match="it is for the NVIDIA target sm89"):
        modelkiln.load("text_encoder_fp16", bundle=folder)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["clean", "a lost manifest"])
def test_no_engine_of_other_settings_ships_in_the_next_bundle(empty, pipeline, how):
    empty.settings(f"source = '{pipeline('ddpm')}'\nbackend = 'onnxruntime'\n")
    empty.run("bundle", "precision=fp16")
    if how == "clean":
        empty.run("clean", "bundle")
        assert not empty.artifact("bundle").exists()
    else:
        (empty.artifact("bundle") / "bundle.json.manifest.json").unlink()
    empty.run("bundle")
    assert [file.name for file in empty.artifact("bundle").glob("*/*/*.onnx")] == ["model_fp32.onnx"]


def test_a_bundle_says_what_a_single_file_lacks(build, pipeline, empty, tmp_path, capsys):
    tensors = originals.of_miniature("sd1", pipeline("sd1"))
    torch.save({name: each for name, each in tensors.items() if name.startswith("model.")}, tmp_path / "unet.ckpt")
    (tmp_path / "config").mkdir()
    shutil.copy(pipeline("sd1") / "unet" / "config.json", tmp_path / "config")
    settings = {"source": tmp_path / "unet.ckpt", "text_encoder": pipeline("sd1") / "text_encoder"}
    settings |= {"backend": "onnxruntime", "artifacts": tmp_path / "artifacts"}
    build("bundle", **settings, base=tmp_path / "config")
    words = "WARNING: The bundle has no tokenizer and no scheduler and no model_index.json"
    assert words in capsys.readouterr().err
    again = empty.run("bundle", *(f"{key}={value}" for key, value in settings.items()), f"base={tmp_path / 'config'}")
    assert (again.ran, words in again.err) == ([], True)

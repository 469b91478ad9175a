"""A split engine has one piece for each kind of block, and computes what the whole graph does."""

import json
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import modelkiln
from modelkiln import KilnError, launch
from modelkiln.backends import devices
from modelkiln.runtime.engine import open_engine, open_graph
from modelkiln.runtime.examples import cast_for
from modelkiln.store import slots
from support import cases, miniatures, reference
from support.chains import DEEP_FLUX, SIZES, chain_of, deeper, flux_inputs
from support.matching import TOLERANCE
from support.quantizing import few_prompts
from support.workspace import manifest, new_cache, write_script

pytestmark = pytest.mark.usefixtures("compiled_here")
TARGETS = {"onnxruntime": "cpu", "migraphx": "ref", "tensorrt-rtx": "sm89"}
QUICK = {"onnxruntime-sd2-unet", "onnxruntime-flux_dev-text_encoder_2"}
OF_EVERY_CASE = {"split": "blocks", "batch": 2, "height": 48, "width": 32, "sequence_length": 12}
slow, rtx = pytest.mark.slow, pytest.mark.backend("tensorrt-rtx")


def on(backend):
    return {"backend": backend, "target": TARGETS[backend]}


@pytest.fixture
def flux(made_once, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = made_once("deep-flux-0", lambda folder: miniatures.write_part(folder, DEEP_FLUX))
    return {"transformer": str(folder), "split": "blocks", **SIZES, **on("onnxruntime")}


def every_engine(*backends):
    for backend in backends:
        for name, component in cases.CASES:
            is_quick = f"{backend}-{name}-{component.name}" in QUICK
            in_ci = backend == "onnxruntime" and "vae" not in component.name and cases.takes_turn(name, component, 0)
            marks = [pytest.mark.backend(backend)]
            yield cases.param(name, component, backend, is_quick=is_quick, in_ci=in_ci, marks=marks)


@pytest.fixture
def source(pipeline, tmp_path, name, component):
    """Gives a case's miniature, with a transformer that has blocks to repeat."""
    if "transformer" not in component.part:
        return pipeline(name)
    copy = shutil.copytree(pipeline(name), tmp_path / "deeper")
    miniatures.write_part(copy / component.part, deeper(miniatures.PIPELINES[name][1][component.part]))
    return copy


@pytest.mark.parametrize(("name", "component", "backend"), list(every_engine("onnxruntime", "migraphx")))
def test_every_network_matches_pytorch(build, source, tmp_path, name, component, backend):
    settings = OF_EVERY_CASE | on(backend) | cases.settings(name, component, tmp_path)
    step = build(f"compile:{component.name}_fp32", source=source, **settings)
    if "transformer" in component.part:
        chain = chain_of(step.outputs[0])
        assert len(chain["pieces"]) < len(chain["links"])
        assert any(link["kept_for"] for link in chain["links"])
    least = manifest(step.outputs[0])["stats"]["least_weight_bytes"]
    engine = open_engine(step.outputs[0], {"weights_memory_gb": least / 1e9})
    model = reference.load(source / component.part)
    for seed in (0, 1, 0):
        inputs = reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes, seed)
        expected = reference.outputs(component.name, model, inputs, actual := engine(**inputs))
        assert reference.worst_error(actual, expected) < TOLERANCE["fp32"]


@pytest.mark.parametrize(("name", "component", "backend"), list(every_engine("tensorrt-rtx")))
def test_every_network_is_built_as_plans(build, source, tmp_path, name, component, backend):
    settings = OF_EVERY_CASE | on(backend) | cases.settings(name, component, tmp_path) | {"batch": [1, 2, 3]}
    step = build(f"compile:{component.name}_{cases.usual_precision(name)}", source=source, **settings)
    assert all(piece["figures"]["kernels"] for piece in chain_of(step.outputs[0])["pieces"])


def test_equal_blocks_are_one_piece_and_modulation_is_kept(build, flux):
    step = build("compile:transformer_fp32", **flux)
    chain = chain_of(step.outputs[0])
    blocks = [link for link in chain["links"] if any(".attn.to_q" in name for name in link["weights"])]
    # The last block does not give the prompt's tokens back.
    assert list(Counter(link["piece"] for link in blocks).values()) == [3, 3, 1]
    kept = {name: link["kept_for"] for link in chain["links"] if link["kept_for"] for name in link["weights"]}
    assert kept["context_embedder.weight"] == {"values": ["encoder_hidden_states"], "shapes": []}
    names = {slot["name"] for slot in json.loads((step.folder / "layout.json").read_text())["tensors"]}
    steady = {name for name in names if name.startswith(("time_text", "context_")) or "norm1.linear" in name}
    assert kept.keys() == steady
    (modulation,) = (name for name in kept if "norm1.linear.weight" in name)
    assert kept[modulation]["values"] == ["pooled_projections", "timestep"]


def test_the_prompts_keys_and_values_are_kept(build, tmp_path):
    config = miniatures.PIPELINES["wan"][1]["transformer"] | {"num_layers": 3}
    folder = miniatures.write_part(tmp_path / "wan", config)
    step = build("compile:transformer_fp32", transformer=folder, split="blocks", **on("onnxruntime"))
    links = chain_of(step.outputs[0])["links"]
    layout = {slot["name"]: slot for slot in json.loads((step.folder / "layout.json").read_text())["tensors"]}
    reads = {
        part: link["kept_for"]
        for link in links
        for name in link["weights"]
        for part in layout[name].get("parts", [name])
    }
    for block in range(3):
        for layer in ("to_k", "to_v"):
            assert reads[f"blocks.{block}.attn2.{layer}.weight"]["values"] == ["encoder_hidden_states"]
            assert reads[f"blocks.{block}.attn1.{layer}.weight"] is None


def test_the_archive_and_layout_json_are_all_that_another_program_needs(build, flux, tmp_path):
    step = build("compile:transformer_fp32", **flux)
    zipfile.ZipFile(step.outputs[0]).extractall(pieces := tmp_path / "pieces")
    chain, tensors = json.loads((pieces / "chain.json").read_text()), flux_inputs()
    for slot in json.loads((step.folder / "layout.json").read_text())["tensors"]:
        values = np.fromfile(step.folder / "weights.pb", np.float32, slot["length"] // 4, offset=slot["offset"])
        tensors[slot["name"]] = values.reshape(slot["shape"])
    sessions = [onnxruntime.InferenceSession(pieces / piece["file"]) for piece in chain["pieces"]]
    for link in chain["links"]:
        piece = chain["pieces"][link["piece"]]
        names = zip(piece["inputs"] + piece["weights"], link["inputs"] + link["weights"], strict=True)
        results = sessions[link["piece"]].run(piece["outputs"], {own: tensors[name] for own, name in names})
        tensors |= dict(zip(link["outputs"], results, strict=True))
    actual = {name: tensors[name] for name in chain["outputs"]}
    expected = reference.outputs("transformer", reference.load(Path(flux["transformer"])), flux_inputs(), actual)
    assert reference.worst_error(actual, expected) < TOLERANCE["fp32"]


def _suffixes():
    yield "onnxruntime", "w8a8"
    yield from (pytest.param("onnxruntime", suffix, marks=slow) for suffix in ("fp16", "w8", "w4"))
    for suffix in ("fp32", "bf16", "w4", "w8a8"):
        more = cases.NOT_IN_CI if suffix in ("bf16", "w4") else [slow]
        yield pytest.param("migraphx", suffix, marks=[*more, pytest.mark.backend("migraphx")])


@pytest.mark.parametrize(("backend", "suffix"), list(_suffixes()))
def test_each_precision_and_quantization_gives_what_its_graph_does(build, flux, backend, suffix):
    more = {"precision": "fp32"} if suffix.startswith("w") else {}
    step = build(f"compile:transformer_{suffix}", **flux | on(backend) | more | {"batch": 1})
    engine, graph = open_engine(step.outputs[0]), open_graph(step.folder / "model.opt.onnx")
    inputs = cast_for(engine, flux_inputs())
    assert reference.worst_error(engine(**inputs), graph(**inputs)) < TOLERANCE.get(suffix, TOLERANCE["fp32"])


@slow
@pytest.mark.parametrize("suffix", ["int8", "fp8"])
def test_calibrated_layers_stay_quantized(build, pipeline, tmp_path, suffix):
    settings = {"source": pipeline("sdxl"), **few_prompts(tmp_path, "sdxl")}
    whole, split = (
        build(f"compile:unet_{suffix}", **settings, **more) for more in ({"runtime_weights": True}, {"split": "blocks"})
    )
    figures = [piece["figures"] for piece in chain_of(split.outputs[0])["pieces"]]
    products = sum(figures[link["piece"]]["integer_products"] for link in chain_of(split.outputs[0])["links"])
    assert products == manifest(whole.outputs[0])["stats"]["integer_products"]
    inputs = reference.random_inputs(whole.spec.module.signature, whole.spec.opt_sizes)
    first, second = (open_engine(step.outputs[0]) for step in (whole, split))
    assert reference.worst_error(second(**cast_for(second, inputs)), first(**cast_for(first, inputs))) < 0.05


@rtx
@pytest.mark.parametrize("suffix", ["bf16", *(pytest.param(name, marks=slow) for name in ("w4", "w8a8", "nvfp4"))])
def test_plans_keep_their_fused_kernels_and_get_the_profiles_of_their_own_inputs(build, tmp_path, suffix):
    config = DEEP_FLUX | {"attention_head_dim": 64, "axes_dims_rope": [16, 24, 24], "num_single_layers": 3}
    settings = {"transformer": miniatures.write_part(tmp_path / "flux", config), "backend": "tensorrt-rtx"}
    settings |= {"target": "sm120", "batch": 1, "height": [64, 128, 256], "width": 128, "sequence_length": 16}
    whole, split = (
        build(f"compile:transformer_{suffix}", **settings, **more).outputs[0]
        for more in ({"runtime_weights": True}, {"split": "blocks"})
    )
    ours, theirs = manifest(split)["stats"], manifest(whole)["stats"]
    assert ours["fused_attention"] == theirs["fused_attention"] == 6
    assert ours.get("quantized_kernels", 0) >= theirs.get("quantized_kernels", 0)
    assert ours["kernels"] <= 1.1 * theirs["kernels"]
    profiles = [profile for piece in chain_of(split)["pieces"] for profile in piece["shapes"].values()]
    # No input of the whole graph has as many tokens as the rotary angles do.
    assert [[1, tokens, 1, 64] for tokens in (48, 80, 144)] in profiles


def test_it_shares_graph_and_weights_with_the_whole_engine_and_new_weights_compile_nothing(build, flux, tmp_path):
    whole = build("compile:transformer_fp32", **flux | {"split": "none", "runtime_weights": True}).outputs[0]
    split = build("compile:transformer_fp32", **flux).outputs[0]
    assert (build.ran, split.name) == (["compile:transformer_fp32"], "model_fp32_blocks.onnx.zip")
    assert whole.exists()
    build("compile:transformer_fp32", **flux, weights_memory_gb=1)
    assert build.ran == []
    other = miniatures.write_part(tmp_path / "other", DEEP_FLUX, seed=1)
    build("compile:transformer_fp32", **flux | {"transformer": other})
    assert build.ran == ["checkpoint:transformer", "export:transformer_fp32"]


@slow
def test_the_commands_know_it(empty, flux):
    empty.settings("".join(f"{key} = {json.dumps(value)}\n" for key, value in flux.items()))
    assert "passed" in empty.run("verify:transformer_fp32", "weights_memory_gb=0.0005").out
    empty.run("compile:transformer_fp32", "split=none", "runtime_weights=true")
    engines = json.loads(empty.run("inspect", "--json", "transformer_fp32").out)["engines"]
    assert [engine["state"] for engine in engines] == ["fresh", "fresh"]
    split, whole = (engine["memory"] for engine in engines)
    assert split["least_weight_bytes"] < split["weight_bytes"] == whole["weight_bytes"] == whole["least_weight_bytes"]
    assert "pieces" in empty.run("inspect", "transformer_fp32").out
    empty.run("gc")
    assert len(list(empty.artifact("transformer_fp32").glob("*/*.zip"))) == 1
    assert empty.states()["compile:transformer_fp32"] == "fresh"
    empty.run("clean", "compile:transformer_fp32")
    assert not list(empty.artifact("transformer_fp32").glob("*/*.zip"))


def test_a_bundle_has_it_and_takes_a_budget(build, flux, tmp_path):
    expected = modelkiln.load("transformer_fp32", **flux)(**flux_inputs())
    build("bundle", out="shipped", **flux)
    shutil.rmtree("artifacts")
    engine = modelkiln.load("transformer", bundle="shipped", weights_memory_gb=0.0005)
    assert reference.worst_error(engine(**flux_inputs()), expected) == 0
    with pytest.raises(KilnError, match=r"Set weights_memory_gb = 0\.000\d+ or more"):
        modelkiln.load("transformer", bundle="shipped", weights_memory_gb=1e-6)
    build("bundle", out="whole", **flux | {"split": "none"})
    with pytest.raises(KilnError, match="weights_memory_gb is for split engines"):
        modelkiln.load("transformer", bundle="whole", weights_memory_gb=1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"runtime_weights": False}, "Remove runtime_weights=false, or set split=none"),
        ({"split": "none", "weights_memory_gb": 4}, "Add split=blocks"),
        ({"split": "layers"}, "not a known value"),
        ({"weights_memory_gb": 0}, "weights_memory_gb"),
        pytest.param({"cuda_graphs": True, **on("tensorrt-rtx")}, "Remove cuda_graphs or split", marks=rtx),
    ],
)
def test_settings_that_cannot_apply_are_refused(build, flux, settings, words):
    with pytest.raises(KilnError, match=words):
        build("compile:transformer_fp32", **flux | settings)


def test_a_budget_may_stand_beside_models_that_are_whole(build, flux, tmp_path):
    (tmp_path / "modelkiln.toml").write_text(
        f"transformer = '{flux['transformer']}'\nweights_memory_gb = 4\n[models.large]\nsplit = 'blocks'\n"
    )
    assert build("compile:transformer_fp32", backend="onnxruntime").outputs[0].name == "model_fp32.onnx"


def test_a_budget_may_stand_beside_components_that_are_whole(build, pipeline, tmp_path):
    settings = {"source": pipeline("sd2"), "backend": "onnxruntime"}
    (tmp_path / "modelkiln.toml").write_text("weights_memory_gb = 4\n[components.unet]\nsplit = 'blocks'\n")
    assert build("compile:text_encoder_fp32", **settings).outputs[0].name == "model_fp32.onnx"
    with (tmp_path / "modelkiln.toml").open("a") as file:
        file.write("[components.text_encoder]\nweights_memory_gb = 2\n")
    with pytest.raises(KilnError, match="text_encoder_fp32 is whole"):
        build("compile:text_encoder_fp32", **settings)


@slow
@rtx
def test_a_plan_that_this_machines_gpu_cannot_hold_is_built_with_a_warning(
    build, flux, machine, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(new_cache(tmp_path / "cache")))
    machine("GPU-1, 8.9, RTX 4060")
    answers = "case $1 in *memory*) echo 'GPU-1, 40 MiB';; *) echo 'GPU-1, 8.9, RTX 4060';; esac"
    write_script(tmp_path / "bin" / "nvidia-smi", answers)
    wide = miniatures.write_part(tmp_path / "wide", DEEP_FLUX | {"num_attention_heads": 16})
    settings = flux | on("tensorrt-rtx") | {"transformer": wide}
    build("compile:transformer_bf16", **settings | {"split": "none", "runtime_weights": True})
    assert """this machine's GPU has 41.9 MB. Set split = "blocks\"""" in capfd.readouterr().err
    build("compile:transformer_bf16", **settings)
    assert "GPU has" not in capfd.readouterr().err


def test_an_amd_gpu_says_how_much_memory_it_has(machine, tmp_path):
    machine(amd=[110000, 90402])
    for node, size in enumerate((64, 24, 192)):
        (bank := tmp_path / "kfd" / str(node) / "mem_banks" / "0").mkdir(parents=True)
        (bank / "properties").write_text(f"heap_type 1\nsize_in_bytes {size}\n")
    assert [devices.largest_memory(target) for target in ("gfx1100", "gfx942", "cpu")] == [24, 192, None]


def test_a_compile_that_lacks_memory_is_told_to_split(build, flux, monkeypatch, capfd):
    def killed(*_):
        raise launch.OutOfMemory("It was killed.", Path("x.log"))

    build("optimize:transformer_fp32", **flux | {"split": "none"})
    monkeypatch.setattr(launch, "run_worker", killed)
    monkeypatch.setattr(slots, "machine_memory", lambda: (10**8, 10**8))
    with pytest.raises(KilnError, match=r'It was killed\. With split = "blocks", .*\. Log: x\.log'):
        build("compile:transformer_fp32", **flux | {"split": "none"})
    assert 'the machine has 100 MB. With split = "blocks"' in capfd.readouterr().err

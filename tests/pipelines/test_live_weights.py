"""Changing the weights and LoRAs of engines that are loaded."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.runtime.weights import WholeWeights
from support import miniatures, reference
from support.adapters import in_blocks, kohya, load_pipeline, pairs, spelt
from support.drawing import draw
from support.reference import psnr
from support.workspace import edit_json, set_value

INPUTS = {
    "sample": np.random.default_rng(0).standard_normal((2, 4, 9, 8), np.float32),
    "timestep": np.array([999, 20], np.float32),
    "encoder_hidden_states": np.random.default_rng(1).standard_normal((2, 7, 32), np.float32),
}


def result(engine):
    return engine(**INPUTS)["out_sample"]


def same(first, second):
    return first.tobytes() == second.tobytes()


@pytest.fixture
def here(build, pipeline, tmp_path, monkeypatch):
    """The working folder has two models. a.sft changes the UNet and the text encoder, and b.sft a few layers."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pipeline("sd2"), "model")
    text = "source = 'model'\nbackend = 'onnxruntime'\nruntime_weights = true\n"
    text += f"[models.tuned]\nsource = '{pipeline('sd2', 1)}'\n"
    Path("modelkiln.toml").write_text(text)
    unet, encoder = (reference.load(tmp_path / "model" / part) for part in ("unet", "text_encoder"))
    save_file(kohya("lora_unet_", pairs(unet, in_blocks)) | kohya("lora_te_text_model_", pairs(encoder)), "a.sft")
    save_file(spelt("unet.{}.lora_{}.weight", pairs(unet, lambda name: name.endswith(FEW), seed=1)), "b.sft")
    return tmp_path


FEW = ("to_q", "resnets.0.time_emb_proj", "resnets.0.conv1")


@pytest.fixture
def written(monkeypatch):
    names, write = [], WholeWeights.write
    monkeypatch.setattr(
        WholeWeights, "write", lambda self, place, *more: (names.append(place.name), write(self, place, *more))
    )
    return names


def test_loras_give_what_a_build_gives_and_touch_nothing_else(here, written):
    engine = modelkiln.load("unet_fp32")
    plain, seen = result(engine), {}
    for words, loras in {
        "a.sft:0.5": [("a.sft", 0.5)],
        "b.sft": ["b.sft"],
        "b.sft:-1,a.sft": [(here / "b.sft", -1), {"source": "a.sft"}],
    }.items():
        built = result(modelkiln.load("unet_fp32", loras=words))
        engine.set_loras(loras)
        seen[words] = result(engine)
        assert reference.relative_error(seen[words], built) < 1e-5 < 1e-2 < reference.relative_error(plain, built)

    # Neither is needed any longer.
    for folder in ("model", "artifacts"):
        shutil.rmtree(folder)
    engine.set_loras([("a.sft", 0.5)])
    assert same(result(engine), seen["a.sft:0.5"])
    engine.set_loras([])
    assert same(result(engine), plain)
    written.clear()
    for _ in range(2):
        engine.set_loras(["b.sft"])
    assert written
    assert len(written) == len(set(written))
    assert all(name.removesuffix(".weight").endswith(FEW) for name in written)


def test_set_loras_replaces_those_of_the_settings(here):
    plain, engine = result(modelkiln.load("unet_fp32")), modelkiln.load("unet_fp32", loras="a.sft:0.5")
    before = result(engine)
    engine.set_loras([])
    assert same(result(engine), plain)
    engine.set_loras([("a.sft", 0.5)])
    assert same(result(engine), before)

    set_value(miniatures.weights_file(here / "model" / "unet"), "mid_block.resnets.0.conv1.weight", 3)
    with pytest.raises(KilnError, match=r"has changed since the engine was loaded\. Call set_weights"):
        engine.set_loras([])
    assert same(result(engine), before)
    engine.set_weights()
    engine.set_loras([])
    assert same(result(engine), result(modelkiln.load("unet_fp32")))


def test_set_weights_takes_a_models_current_weights(here, written):
    engine = modelkiln.load("unet_fp32", source="model")
    first = result(engine)
    engine.set_loras(["a.sft"])
    engine.set_weights("tuned")
    assert same(result(engine), result(modelkiln.load("tuned/unet_fp32")))
    engine.set_weights("default")
    assert same(result(engine), first)

    set_value(miniatures.weights_file(here / "model" / "unet"), "conv_in.weight", 3)
    with pytest.raises(KilnError, match="is stale"):
        engine.set_weights(build=False)
    written.clear()
    engine.set_weights()
    assert written == ["conv_in.weight"]
    assert not same(result(engine), first)


def test_set_weights_forgets_what_an_earlier_call_gave(here, pipeline):
    engine, candidate = modelkiln.load("unet_fp32"), pipeline("sd2", 1)
    first, tuned = result(engine), result(modelkiln.load("tuned/unet_fp32"))
    for given in ({"unet": candidate}, {"loras": "b.sft"}, {"source": candidate}):
        engine.set_weights(**given)
        changed = result(engine)
        engine.set_weights()
        assert same(result(engine), changed) and not same(changed, first)
        engine.set_weights("default")
        assert same(result(engine), first)
    engine.set_weights(loras="b.sft")
    engine.set_weights(unet=candidate)
    assert same(result(engine), tuned)

    # What `load` was given is the model's own, until a source takes its place.
    engine = modelkiln.load("unet_fp32", unet=candidate)
    engine.set_weights(source="model")
    assert same(result(engine), first)
    engine.set_weights("default")
    assert same(result(engine), tuned)


def test_a_failed_change_leaves_the_old_weights(here, pipeline):
    engine, unet = modelkiln.load("unet_fp32"), reference.load(here / "model" / "unet")
    engine.set_loras(["b.sft"])
    before, tensors = result(engine), kohya("lora_unet_", pairs(unet, in_blocks))
    last = [name for name in tensors if "lora_up" in name][-1]
    save_file(tensors | {last: tensors[last] * torch.nan}, "nan.sft")
    save_file({name.replace("mid_block", "mid_block_9"): each for name, each in tensors.items()}, "other.sft")
    # The same tensors, in another graph.
    edit_json(shutil.copytree("model", here / "flipped") / "unet" / "config.json", freq_shift=1)
    calls = {
        "nan.sft holds NaN": lambda: engine.set_loras(["a.sft", "nan.sft"]),
        "matches no layer": lambda: engine.set_loras(["other.sft"]),
        "does not exist": lambda: engine.set_loras(["absent.sft"]),
        "takes a list": lambda: engine.set_loras("a.sft"),
        "takes a list of": lambda: engine.set_loras([("a.sft", 1, 1, 1)]),
        "expected a number": lambda: engine.set_loras([("a.sft", "much")]),
        "expected some text": lambda: engine.set_loras(("a.sft", 0.5)),
        "text_scale can have no effect": lambda: engine.set_loras([("b.sft", 1, 0.5)]),
        "another graph": lambda: engine.set_weights(source="flipped"),
        "another graph or layout": lambda: engine.set_weights(runtime_weights=False),
        "Did you mean 'tuned'": lambda: engine.set_weights("tune"),
        "For a checkpoint": lambda: engine.set_weights(here / "flipped"),
        "not a whole bundle": lambda: engine.set_weights(bundle="model"),
        "so source cannot apply": lambda: engine.set_weights(bundle="model", source="model"),
    }
    for words, call in calls.items():
        with pytest.raises(KilnError, match=words):
            call()
        assert same(result(engine), before)


def test_weights_that_were_overwritten_in_place_are_never_taken(here):
    engine = modelkiln.load("unet_fp32")
    engine.set_loras(["a.sft"])
    before, file = result(engine), Path("artifacts/default/unet_fp32/weights.pb")
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes(file.stat().st_size // 2))
    with pytest.raises(KilnError, match="was changed after it was built"):
        engine.set_loras([])
    assert same(result(engine), before)


def test_an_interrupted_change_stops_the_engine_until_another_ends(here, monkeypatch):
    engine, write, count = modelkiln.load("unet_fp32"), WholeWeights.write, iter(range(5))
    plain = result(engine)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(WholeWeights, "write", lambda *arguments: (write(*arguments), next(count)))
        engine.set_loras(["a.sft"])
    with pytest.raises(KilnError, match="interrupted"):
        result(engine)
    engine.set_loras([])
    assert same(result(engine), plain)


def test_a_change_that_memory_cannot_hold_waits_on_the_disk(here, monkeypatch):
    first, second = modelkiln.load("unet_fp32"), modelkiln.load("unet_fp32")
    first.set_loras(["a.sft"])
    monkeypatch.setattr("modelkiln.store.slots.machine_memory", lambda: (0, 0))
    second.set_loras(["a.sft"])
    assert same(result(first), result(second))


def test_engines_that_cannot_change(here, caplog):
    embedded = modelkiln.load("text_encoder_fp32", runtime_weights=False)
    for call in (embedded.set_weights, lambda: embedded.set_loras([])):
        with pytest.raises(KilnError, match="runtime_weights = true"):
            call()
    with pytest.raises(KilnError, match="takes no LoRAs"):
        modelkiln.load("vae_decoder_fp32").set_loras(["a.sft"])
    modelkiln.load("text_encoder_fp32").set_loras(["b.sft"])
    assert "b.sft has no keys for the text_encoder" in caplog.text


def test_a_bundles_engine_takes_loras_and_another_bundles_weights(here, monkeypatch):
    expected = [result(modelkiln.load("unet_fp32", loras="a.sft")), result(modelkiln.load("tuned/unet_fp32"))]
    first, second = (modelkiln.build(name)[0].parent for name in ("bundle", "bundle:tuned"))
    for name in ("modelkiln.toml", "model"):
        Path(name).rename(f"{name} gone")
    engine = modelkiln.load("unet", bundle=first)
    engine.set_loras(["a.sft"])
    assert reference.relative_error(result(engine), expected[0]) < 1e-5
    engine.set_weights(bundle=second)
    assert same(result(engine), expected[1])
    with pytest.raises(KilnError, match="Name a model"):
        engine.set_weights()


def test_build_false_holds_for_later_changes_across_bundles(here):
    bundle = modelkiln.build("bundle")[0].parent
    engines = [
        modelkiln.load("unet", bundle=bundle, build=False),
        modelkiln.pipeline(bundle=bundle, build=False).unet.engine,
        before := modelkiln.load("unet_fp32", build=False),
        during := modelkiln.load("unet_fp32"),
    ]
    before.set_weights(bundle=bundle)
    during.set_weights(bundle=bundle, build=False)
    for engine in engines:
        with pytest.raises(KilnError, match="Give build=True"):
            engine.set_weights("tuned")
    assert not Path("artifacts/tuned/unet_fp32/weights.pb").exists()
    during.set_weights(bundle=bundle, build=True)
    during.set_weights("tuned")
    assert same(result(during), result(modelkiln.load("tuned/unet_fp32")))


def test_a_pipelines_adapters_do_what_diffusers_own_do(here):
    ours, theirs = modelkiln.pipeline(), load_pipeline("sd1", here / "model")
    for name in "ab":
        shutil.copy(f"{name}.sft", f"{name}.safetensors")
    state = spelt("unet.{}.lora_{}.weight", pairs(theirs.unet, lambda name: name.endswith("to_v"), seed=2))
    steps = [
        lambda pipe: pipe.load_lora_weights("a.safetensors"),
        lambda pipe: pipe.load_lora_weights(str(here), weight_name="b.safetensors", adapter_name="b"),
        lambda pipe: pipe.set_adapters(["b", "default_0"], [2.0, {"unet": 0.3, "text_encoder": 1.5}]),
        lambda pipe: pipe.set_adapters("b"),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.load_lora_weights(dict(state), adapter_name="c"),
        lambda pipe: pipe.set_adapters(["default_0", "b", "c"], 0.7),
        lambda pipe: pipe.delete_adapters("b"),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    plain = last = draw(ours)
    for index, step in enumerate(steps):
        for pipe in (ours, theirs):
            step(pipe)
        Path("a.safetensors").unlink(missing_ok=True)
        picture = draw(ours)
        assert psnr(picture, draw(theirs)) >= 50 > psnr(picture, last), index
        assert ours.get_list_adapters() == theirs.get_list_adapters()
        last = picture
    assert last == plain


@pytest.mark.slow
def test_a_pipeline_changes_all_its_engines_or_none(here):
    with Path("modelkiln.toml").open("a") as file:
        file.write("[models.mixed.components.text_encoder]\nruntime_weights = false\n")
    with pytest.raises(KilnError, match=r"a\.sft changes the text_encoder.*runtime_weights = true"):
        modelkiln.pipeline("mixed").load_lora_weights("a.sft")

    pipe, theirs = modelkiln.pipeline(), load_pipeline("sd1", here / "model")
    pipe.load_lora_weights("b.sft", adapter_name="b")
    before, good = draw(pipe), kohya("lora_te_text_model_", pairs(theirs.text_encoder))
    bad = {name: each * torch.inf for name, each in kohya("lora_unet_", pairs(theirs.unet, in_blocks)).items()}
    calls = {
        "in the state dict holds infinity": lambda: pipe.load_lora_weights(good | bad),
        "is in use": lambda: pipe.load_lora_weights("a.sft", adapter_name="b"),
        "`token` can have no effect": lambda: pipe.load_lora_weights("a.sft", token="x"),
        "no adapter 'c'": lambda: pipe.set_adapters(["b", "c"]),
        "2 weights for 1 adapter. Give one for each": lambda: pipe.set_adapters(["b"], [1, 2]),
        "'b' is named more than once": lambda: pipe.set_adapters(["b", "b"], [1, 2]),
        "single blocks": lambda: pipe.set_adapters("b", {"unet": {"down": 1}}),
        "no keys for 'text_encoder'": lambda: pipe.set_adapters("b", {"text_encoder": 1}),
        "`fuse_lora` cannot work": pipe.fuse_lora,
    }
    for words, call in calls.items():
        with pytest.raises(KilnError, match=words):
            call()
    assert (draw(pipe), pipe.get_active_adapters()) == (before, ["b"])

    for engine in (pipe.unet.engine, pipe.text_encoder.engine, pipe.vae.engine):
        engine.set_weights("tuned")
    pipe.load_lora_weights("a.sft", adapter_name="b", hotswap=True)
    assert psnr(draw(pipe), draw(modelkiln.pipeline("tuned", loras="a.sft"))) >= 50

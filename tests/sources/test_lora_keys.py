"""An adapter's key goes to its own layer or to none, and keys that are spare or double do not stop a sound LoRA."""

import itertools
import json
import logging
import re

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import modelkiln
from modelkiln import KilnError
from modelkiln.config.settings import LoraSettings, Source
from modelkiln.models import observed_families as declared
from modelkiln.models import registry
from modelkiln.models.families import flux
from modelkiln.sources.parts import Contents
from modelkiln.sources.trees import Location, Tree
from modelkiln.weights.evaluate import whole
from modelkiln.weights.expression import Held
from modelkiln.weights.loras import Lora, keys
from support import miniatures, observed_families, observed_originals, original_transformers, originals, reference
from support.any_pipelines import seeded
from support.single_files import assert_has, assert_same, lora_for, original, passes, saved, spelt, weights

pytestmark = pytest.mark.usefixtures("in_the_project")
slow = pytest.mark.slow
TASK = "export:transformer_fp32"


@pytest.fixture
def model(pipeline):
    common = {"backend": "onnxruntime", "height": 64, "width": 64}
    return lambda name: common | miniatures.settings(name) | {"source": pipeline(name)}


def patterns_in(refusal):
    return json.loads(re.search(r"set ignore_tensors = (\[.*\])\.$", str(refusal.value))[1])


WRITTEN = """sd1 sdxl sd3 flux_dev fill kontext flux2_dev flux2_klein z_image qwen_image qwen_edit_plus wan wan_i2v
    wan_a14b_i2v wan_5b""".split()  # noqa: SIM905
OBSERVED = ("krea2", "qwen_image21", "ltx2", "ltx2_5", "minimax_h3", "flux3_distilled")
STYLES = ("{}", "transformer.{}", "diffusion_model.{}", "base_model.model.{}")
FLAT_STYLES = ("lora_unet_{}", "lora_unet__{}", "lora_transformer_{}", "lycoris_{}")


class Denoiser:
    """Holds a miniature's denoiser, with the names that diffusers and its authors give its linear layers."""

    def __init__(self, name):
        if name in OBSERVED:
            self.part, config = "transformer", observed_families.MINIATURES[name].parts["transformer"]
            found, to_original = declared.of_denoiser(config["_class_name"]), observed_originals.DENOISERS[name]
            self.family = flux.FAMILY._replace(name=found.name, loras=found.loras)
        else:
            pipeline, parts = miniatures.PIPELINES[name]
            self.family = next(family for family in registry().families if pipeline in family.pipelines)
            self.part = "unet" if "unet" in parts else "transformer"
            config, convert = parts[self.part], originals.unet if "unet" in parts else original_transformers.of

            def to_original(tensors):
                return convert(tensors, self.config)

        module = seeded(config)
        self.config, self.state = dict(module.config) | config, module.state_dict()
        self.namings = [
            {
                key.removesuffix(".weight"): one
                for key, one in state.items()
                if one.ndim == 2 and key.endswith(".weight")
            }
            for state in (self.state, to_original(dict(self.state)))
        ]
        self.names = {layer.replace(".", "_") for naming in self.namings for layer in naming}

    def changed_by(self, file, ignored=()):
        held = {name: Held("", name, "F32", list(one.shape), name, one.numpy) for name, one in self.state.items()}
        settings = LoraSettings(Source(file.name, file.parent), part=self.part)
        lora = Lora(Location(Tree(file.parent), file.name), settings, self.family, lambda part: self.config)
        return lora.merged(self.part, Contents(held), held, ignored)


@pytest.fixture(scope="module")
def denoisers():
    return {name: Denoiser(name) for name in (*WRITTEN, *OBSERVED)}


def spellings(layer):
    yield from (style.format(layer) for style in STYLES)
    yield from (style.format(layer.replace(".", "_")) for style in FLAT_STYLES)


def test_every_familys_keys_are_offered_to_every_other(denoisers):
    """Looks at names alone, since the miniatures' sizes differ where real models' do not."""
    for (ours, owner), (theirs, other) in itertools.product(denoisers.items(), repeat=2):
        known = {name.removesuffix(".weight").replace(".", "_") for name in other.state}
        (target,) = (target for target in other.family.loras if target.part == other.part)
        for layer in (layer for naming in owner.namings for layer in naming if not re.search(r"s\.[1-9]", layer)):
            for key in spellings(layer):
                address = keys.address_of(key, other.family.loras)
                is_placed = target in address.targets and known.issuperset(target.modules(address.layer, other.config))
                if owner is other:
                    assert is_placed, f"{key} of {ours}"
                elif is_placed:
                    assert address.layer.startswith(layer.replace(".", "_")), f"{key} of {ours} goes to {theirs}"


def test_every_familys_loras_are_offered_to_every_other(denoisers, tmp_path):
    for ours, owner in denoisers.items():
        for number, naming in enumerate(owner.namings):
            layers, _ = lora_for({f"{layer}.weight": weight for layer, weight in naming.items()})
            file = tmp_path / saved(spelt(layers, ("transformer", "kohya")[number]), f"{ours}{number}.safetensors")
            assert owner.changed_by(file).keys() >= {f"{layer}.weight" for layer in owner.namings[0]}
            for other in (other for other in denoisers.values() if other.family.name != owner.family.name):
                with pytest.raises(KilnError, match=r"matches no layer|do not fit"):
                    other.changed_by(file)


def test_a_lora_that_says_it_is_for_a_family_with_the_same_layers(denoisers, tmp_path):
    layers, _ = lora_for(denoisers["qwen_image"].state, lambda name: ".0.attn.to_q" in name)
    for mark in ("qwen_image", "sd_1.5"):
        file = saved(spelt(layers, "transformer"), f"{mark}.sft", {"ss_base_model_version": mark})
        assert len(denoisers["qwen_image"].changed_by(tmp_path / file)) == 1
    file = saved(spelt(layers, "transformer"), "flux.sft", {"modelspec.architecture": "flux-1-dev/lora"})
    with pytest.raises(KilnError, match=r"says that it is for FLUX\.1, and the model is Qwen-Image"):
        denoisers["qwen_image"].changed_by(tmp_path / file)


@pytest.mark.parametrize("name", ["krea2", "flux_dev", "sd1"])
def test_a_lora_of_projections_that_diffusers_has_fused(denoisers, tmp_path, name):
    state = denoisers[name].state
    attention = next(key for key in state if key.endswith("to_q.weight")).removesuffix(".to_q.weight")
    parts = [f"{attention}.to_{role}.weight" for role in "qkv"]
    layers, merged = lora_for(
        {f"{attention}.to_qkv.weight": torch.cat([state[part] for part in parts])}, lambda _: True
    )
    layers = {layer: (down, up / 2) for layer, (down, up) in layers.items()}
    changed = denoisers[name].changed_by(tmp_path / saved(spelt(layers, "kohya"), "fused.sft"))
    torch.testing.assert_close(torch.cat([torch.tensor(whole(changed[part])) for part in parts]), *merged.values())


@pytest.mark.parametrize("part", ["transformer", "transformer_2"])
def test_an_alpha_in_the_metadata_holds_for_either_of_wans_denoisers(build, model, pipeline, part):
    theirs = diffusers.WanPipeline.from_pretrained(pipeline("wan_a14b"), text_encoder=None, tokenizer=None, vae=None)
    layers, _ = lora_for(theirs.transformer.state_dict(), lambda name: "attn1.to_q" in name)
    factors = {key.removeprefix("_."): one for key, one in spelt(layers, "_").items()}
    stated = {"r": 2, "lora_alpha": 8, "target_modules": ["attn1.to_q"]}
    diffusers.WanPipeline.save_lora_weights("lora", factors, transformer_lora_adapter_metadata=stated)
    theirs.load_lora_weights("lora", load_into_transformer_2=part == "transformer_2")
    (denoiser := getattr(theirs, part)).fuse_lora()
    denoiser.unload_lora()
    step = build(f"export:{part}_fp32", **model("wan_a14b"), loras=f"lora@{part}")
    assert_has(step, denoiser.state_dict(), 1e-6)

    engine = modelkiln.load(f"{part}_fp32", **model("wan_a14b"), runtime_weights=True)
    engine.set_loras(["lora"])
    inputs = reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes)
    assert reference.worst_error(engine(**inputs), reference.outputs("transformer", denoiser, inputs)) < 1e-5


def test_one_file_may_hold_a_lora_for_each_of_wans_denoisers(build, model, pipeline):
    both, expected = {}, {}
    for part, wanted in (("transformer", "attn1"), ("transformer_2", "ffn")):
        tensors = load_file(miniatures.weights_file(pipeline("wan_a14b") / part))
        layers, expected[part] = lora_for(tensors, lambda name, wanted=wanted: wanted in name)
        both |= spelt(layers, part)
    for part, merged in expected.items():
        step = build(f"export:{part}_fp32", **model("wan_a14b"), loras=saved(both, "both.sft") + ":0.5")
        assert_has(step, merged, 1e-6)


def with_picture_layers(pipeline, name, style):
    """Returns a LoRA of Wan 2.1's model for pictures, and one without the layers that a miniature lacks."""
    layers, _ = lora_for(original(pipeline("wan_i2v") / "transformer"))
    own = original(pipeline(name) / "transformer")
    shared = {layer: pair for layer, pair in layers.items() if f"{layer}.weight" in own}
    return saved(spelt(layers, style), "i2v.sft"), saved(spelt(shared, style), "shared.sft")


def test_wan_2_2_takes_a_lora_that_has_the_picture_layers_of_2_1(build, model, pipeline, caplog):
    file, shared = with_picture_layers(pipeline, "wan_a14b_i2v", "diffusion_model")
    with caplog.at_level(logging.WARNING, "modelkiln"):
        modelkiln.load("transformer_fp32", **model("wan_a14b_i2v"), loras=f"{file}@transformer")
    assert "has 12 keys for layers that only other versions of Wan have" in caplog.text
    found = weights(build(TASK, **model("wan_a14b_i2v"), loras=f"{file}@transformer"))
    assert_same(found, weights(build(TASK, **model("wan_a14b_i2v"), loras=f"{shared}@transformer")))


@pytest.mark.parametrize("style", ["diffusion_model", pytest.param("kohya", marks=slow)])
def test_ignore_tensors_reaches_a_loras_keys(build, model, pipeline, style):
    file, shared = with_picture_layers(pipeline, "wan", style)
    others = {"diffusion_model.vace_blocks.0.ffn.0.diff": torch.ones(2, 2), "training_step": torch.tensor(3)}
    saved(load_file(file) | others, "more.sft")
    with pytest.raises(KilnError, match=r"To go without \d+ keys of its") as refusal:
        build(TASK, **model("wan"), loras="more.sft")
    settings = model("wan") | {"ignore_tensors": patterns_in(refusal)}
    assert len(settings["ignore_tensors"]) <= 6
    step = build("verify:transformer_fp32", **settings, loras="more.sft")
    found = weights(step)
    assert passes(step)
    assert_same(found, weights(build(TASK, **model("wan"), loras=shared)))

    inputs = reference.random_inputs(step.spec.module.signature, step.spec.opt_sizes)
    expected = modelkiln.load("transformer_fp32", **model("wan"), loras=shared)(**inputs)
    bundle = build("bundle", **settings, runtime_weights=True).folder
    for given in ({"bundle": bundle}, settings | {"runtime_weights": True}):
        engine = modelkiln.load("transformer_fp32", **given)
        engine.set_loras(["more.sft"])
        assert reference.worst_error(engine(**inputs), expected) < 1e-5


def test_no_pattern_lets_a_lora_have_no_effect(denoisers, tmp_path):
    layers, _ = lora_for(denoisers["flux_dev"].state, lambda name: "norm1" in name)
    with pytest.raises(KilnError, match=r"matches no layer.*this model's family\.$"):
        denoisers["qwen_image"].changed_by(tmp_path / saved(spelt(layers, "transformer"), "flux.sft"), ["*"])


def test_an_update_that_is_there_both_fused_and_split(build, model, pipeline):
    layers, _ = lora_for(original(pipeline("z_image") / "transformer"), lambda name: name.startswith("layers.0.att"))
    down, up = layers["layers.0.attention.qkv"]
    split = {f"layers.0.attention.to_{role}": (down, rows) for role, rows in zip("qkv", up.chunk(3), strict=True)}
    split["layers.0.attention.to_out.0"] = layers["layers.0.attention.out"]
    expected = weights(build(TASK, **model("z_image"), loras=saved(spelt(split, "kohya"), "split.sft")))
    rounded = {layer: (down.bfloat16(), up.bfloat16()) for layer, (down, up) in layers.items() if "qkv" in layer}
    step = build(
        "verify:transformer_fp32", **model("z_image"), loras=saved(spelt(layers | rounded | split, "kohya"), "a.sft")
    )
    assert_same(weights(step), expected)
    assert passes(step)

    file = saved(spelt(layers | split | {"layers.0.attention.qkv": (down, up.roll(1, 0))}, "kohya"), "unlike.sft")
    with pytest.raises(KilnError, match=r"attention_qkv.* as another of its keys does in another way") as refusal:
        build(TASK, **model("z_image"), loras=file)
    assert_same(weights(build(TASK, **model("z_image"), loras=file, ignore_tensors=patterns_in(refusal))), expected)


@pytest.mark.parametrize(
    ("name", "pipeline_class", "keys_of_layer"),
    [
        ("z_image", "ZImagePipeline", ("layers.0.attention.to.q.lora.{}.weight", "layers.0.attention.to_q.alpha")),
        ("flux2_klein", "Flux2Pipeline", ("sformer_blocks.0.attn.to_q.lora_{}.weight",)),
    ],
)
def test_odd_spellings_that_diffusers_reads(denoisers, tmp_path, name, pipeline_class, keys_of_layer):
    state, (pattern, *alphas) = denoisers[name].state, keys_of_layer
    weight = next(key for key in state if key.startswith(("layers.0.", "transformer_blocks.0.")) and "to_q" in key)
    (pair,), roles = lora_for({weight: state[weight]})[0].values(), ("down", "up") if alphas else "AB"
    tensors = {pattern.format(role): factor for role, factor in zip(roles, pair, strict=True)}
    tensors = originals.under("diffusion_model.", tensors | dict.fromkeys(alphas, torch.tensor(8.0)))
    down, up = (one for _, one in sorted(getattr(diffusers, pipeline_class).lora_state_dict(dict(tensors)).items()))
    changed = denoisers[name].changed_by(tmp_path / saved(tensors, "odd.sft"))
    torch.testing.assert_close(torch.tensor(whole(changed[weight])), state[weight] + up @ down)


def test_a_pruned_minimax_h3_and_loras_of_its_modulation(tmp_path):
    pruned, width = Denoiser("minimax_h3"), 3
    layers, _ = lora_for(observed_originals.minimax_h3(pruned.state), lambda name: name.startswith("blocks.0."))
    narrowed = [name for name in pruned.state if name.endswith("adaln_proj.linear.weight")]
    pruned.state |= {name: pruned.state[name][:, :width] for name in narrowed} | {
        "time_embedder.table": torch.ones(9, width)
    }
    pruned.config |= {"modulation_table_rows": 9}
    file = tmp_path / saved(spelt(layers, "diffusion_model"), "turbo.sft")
    with pytest.raises(KilnError, match=r"modulation is pruned\. Use the whole denoiser") as refusal:
        pruned.changed_by(file)
    changed = pruned.changed_by(file, patterns_in(refusal))
    assert changed and changed.keys().isdisjoint(narrowed)

    replaced = {
        "adaln_t_table": torch.rand(9, width),
        "blocks.0.adaln_proj.linear.weight": 2 * pruned.state[narrowed[0]],
    }
    others = {layer: pair for layer, pair in layers.items() if "adaln" not in layer}
    changed = pruned.changed_by(tmp_path / saved(spelt(others, "diffusion_model") | replaced, "for-pruned.sft"))
    for name, expected in zip(("time_embedder.table", narrowed[0]), replaced.values(), strict=True):
        assert torch.equal(torch.tensor(whole(changed[name])), expected)

"""Every form of adapter gives what LyCORIS, PEFT or diffusers gives, under any trainer's names."""

import contextlib
import json
import logging
from random import Random

import diffusers
import lycoris
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from modelkiln.config.settings import LoraSettings
from modelkiln.errors import KilnError
from modelkiln.models import find_family
from modelkiln.sources.parts import Contents
from modelkiln.sources.trees import Location, Tree
from modelkiln.store import digests
from modelkiln.weights.evaluate import whole
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.loras import Lora
from support import originals, reference
from support.adapters import (
    DOWN,
    UP,
    assert_difference_gives_the_export,
    assert_merged,
    kohya,
    load_pipeline,
    pairs,
    shake,
    snapshot,
    spelt,
)
from support.matching import SMALL, SMALL_SIZES, assert_matches, exported, record
from support.workspace import edit_json, manifest

logging.getLogger("LyCORIS").setLevel(logging.ERROR)


def with_lycoris(model, file, scale=1.0, **options):
    torch.manual_seed(0)
    network = lycoris.create_lycoris(model, scale, linear_dim=2, linear_alpha=3, conv_dim=2, conv_alpha=1, **options)
    network.apply_to()
    shake(network.parameters())
    save_file({name: each.detach().contiguous().clone() for name, each in network.eval().state_dict().items()}, file)
    return {key.partition(".")[2] for key in network.state_dict()}


@pytest.mark.parametrize(
    ("options", "scale", "role"),
    [
        ({"algo": "locon", "use_tucker": True, "train_norm": True}, 0.7, "lora_mid.weight"),
        ({"algo": "locon", "dora_wd": True, "wd_on_output": True}, 1, "dora_scale"),
        ({"algo": "locon", "dora_wd": True, "wd_on_output": False}, 1, "dora_scale"),
        ({"algo": "loha"}, 0.7, "hada_w1_a"),
        ({"algo": "loha", "use_tucker": True, "dora_wd": True}, 1, "hada_t1"),
        ({"algo": "lokr", "factor": 2}, 0.7, "lokr_w2_a"),
        ({"algo": "lokr", "factor": 2, "use_tucker": True}, 1, "lokr_t2"),
        ({"algo": "lokr", "decompose_both": True}, 1, "lokr_w1_a"),
        ({"algo": "lokr", "full_matrix": True}, 0.7, "lokr_w2"),
    ],
    ids=str,
)
def test_matches_lycoris_own_forward(build, pipeline, tmp_path, monkeypatch, options, scale, role):
    monkeypatch.setattr(digests, "PIECE", 2**12)  # So that a tensor has several pieces.
    model = reference.load(pipeline("sd1") / "unet")
    assert role in with_lycoris(model, tmp_path / "adapter.safetensors", scale, **options)
    step = build("optimize:unet_fp32", source=pipeline("sd1"), loras=f"adapter.safetensors:{scale}")
    assert_matches(step, model, "fp32", SMALL_SIZES, [step.outputs[0]])
    assert_difference_gives_the_export(build, tmp_path, "unet_fp32", pipeline("sd1"), f"adapter.safetensors:{scale}")


TARGETS = ["to_q", "to_out.0", "ff.net.2", "ff.net.0.proj"]
LAYERS = [*TARGETS, "conv1", "proj_in"]


@pytest.mark.filterwarnings("ignore:(PiSSA|OLoRA) changes the base weights")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=3, target_modules=LAYERS, use_dora=True),
        peft.LoraConfig(r=2, lora_alpha=3, target_modules=TARGETS, init_lora_weights="pissa"),
        peft.LoraConfig(r=2, lora_alpha=3, target_modules=TARGETS, init_lora_weights="olora", rank_pattern={"to_q": 3}),
        peft.LoraConfig(r=2, lora_alpha=3, target_modules=TARGETS, init_lora_weights="pissa", use_dora=True),
        peft.LoraConfig(r=2, lora_alpha=3, target_modules=["conv1", "ff.net.2"], lora_bias=True),
        peft.LoraConfig(r=2, lora_alpha=3, target_modules=["ff.net.2"], bias="all", modules_to_save=["conv_out"]),
        peft.LoHaConfig(r=2, alpha=3, target_modules=LAYERS, use_effective_conv2d=True),
        peft.LoKrConfig(r=2, alpha=3, target_modules=LAYERS, use_effective_conv2d=True, alpha_pattern={"to_q": 1}),
        peft.LoKrConfig(r=16, alpha=3, target_modules=LAYERS),
    ],
    ids=["DoRA", "PiSSA", "OLoRA", "PiSSA and DoRA", "lora_bias", "whole layers", "LoHa", "LoKr", "full LoKr"],
)
def test_matches_pefts_own_merge(build, pipeline, tmp_path, config):
    before = snapshot(model := reference.load(pipeline("sd1") / "unet"))
    torch.manual_seed(0)
    trained = peft.get_peft_model(model, config)
    shake(each for each in trained.parameters() if each.requires_grad)
    trained.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(reference.load(pipeline("sd1") / "unet"), tmp_path / "adapter")
    step = build("export:unet_fp32", source=pipeline("sd1"), loras="adapter")
    found, expected = exported(step), loaded.merge_and_unload().state_dict()
    assert any(not torch.equal(expected[name], before[name]) for name in before)
    # PEFT's own SVD is in fp32.
    assert max(reference.relative_error(found[name], each.numpy()) for name, each in expected.items()) < 1e-5
    assert_difference_gives_the_export(build, tmp_path, "unet_fp32", pipeline("sd1"), "adapter")


def test_two_of_diffusers_doras_with_scales(build, pipeline, tmp_path):
    pipe = load_pipeline("sd1", pipeline("sd1"))
    before = snapshot(pipe.unet)
    for seed, name in enumerate(("ink", "paper")):
        model = reference.load(pipeline("sd1") / "unet")
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=TARGETS, use_dora=True))
        shake((each for each in model.parameters() if each.requires_grad), seed)
        pipe.save_lora_weights(tmp_path / name, peft.get_peft_model_state_dict(model))
        pipe.load_lora_weights(tmp_path / name, adapter_name=name)
    pipe.set_adapters(["ink", "paper"], [0.7, 1.2])
    pipe.fuse_lora(adapter_names=["ink", "paper"], safe_fusing=True)
    pipe.unload_lora_weights()
    assert_merged(build("export:unet_fp32", source=pipeline("sd1"), loras="ink:0.7,paper:1.2"), pipe.unet, before)


@pytest.mark.parametrize("form", ["dora_scale", "pissa"])
def test_a_scale_moves_evenly_from_the_model_to_the_adapted_one(build, pipeline, tmp_path, form):
    model = reference.load(pipeline("sd1") / "text_encoder")
    if form == "pissa":
        trained = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights="pissa"))
        shake(each for each in trained.parameters() if each.requires_grad)
        trained.save_pretrained(tmp_path / "adapter")
    else:
        with_lycoris(model, tmp_path / "adapter", algo="locon", dora_wd=True)
    none, some, full = (
        exported(build("export:text_encoder_fp32", source=pipeline("sd1"), loras=f"adapter:{scale}"))[
            "encoder.layers.0.mlp.fc1.weight"
        ]
        for scale in (0, 0.25, 1)
    )
    assert reference.relative_error(full, none) > 0.01
    np.testing.assert_allclose(some, 0.75 * none + 0.25 * full, rtol=0, atol=1e-6)


@pytest.mark.parametrize("form", ["LoKr", "DoRA by input", "DoRA by output", "difference"])
def test_fluxs_fused_layers_are_adapted_as_one(build, pipeline, tmp_path, monkeypatch, form):
    monkeypatch.setattr(digests, "PIECE", 2**10)
    model = reference.load(pipeline("flux_dev") / "transformer")
    expected, tensors = originals.flux(snapshot(model), model.config), {}
    torch.manual_seed(0)
    for name, weight in [(name, each) for name, each in expected.items() if each.ndim == 2 or form == "difference"]:
        key = "diffusion_model." + name.rpartition(".")[0]
        if form == "difference":
            tensors[key + (".diff_b" if name.endswith("bias") else ".diff")] = change = torch.randn_like(weight)
            expected[name] = weight + change
        elif form == "LoKr":
            first, second = torch.randn(4, 2), torch.randn(len(weight) // 4, weight.shape[1] // 2)
            tensors |= {f"{key}.lokr_w1": first, f"{key}.lokr_w2": second, f"{key}.alpha": torch.tensor(1e10)}
            expected[name] = weight + torch.kron(first, second)
        else:
            down, up = torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2)
            norms = (merged := weight + up @ down).norm(dim=int(form == "DoRA by output"), keepdim=True)
            tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
            tensors[f"{key}.dora_scale"] = magnitude = torch.rand_like(norms)
            expected[name] = merged * magnitude / norms
    save_file(tensors, tmp_path / "adapter.safetensors")
    step = build("export:transformer_fp32", source=pipeline("flux_dev"), loras="adapter.safetensors")
    found = originals.flux({name: torch.tensor(each) for name, each in exported(step).items()}, model.config)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    assert_difference_gives_the_export(build, tmp_path, "transformer_fp32", pipeline("flux_dev"), "adapter.safetensors")


def test_a_difference_under_the_unets_original_names(build, pipeline, tmp_path):
    old, new = (reference.load(pipeline("sd1", seed) / "unet") for seed in (0, 1))
    changes = originals.unet(
        {name: each - old.state_dict()[name] for name, each in new.state_dict().items()}, old.config
    )
    keys = {name: name.replace(".weight", ".diff").replace(".bias", ".diff_b") for name in changes}
    save_file({f"diffusion_model.{keys[name]}": each for name, each in changes.items()}, tmp_path / "d.safetensors")
    assert_merged(build("export:unet_fp32", source=pipeline("sd1"), loras="d.safetensors"), new, snapshot(old))


def test_xlabs_names_give_what_diffusers_gives(build, pipeline, tmp_path):
    before = snapshot(model := reference.load(pipeline("flux_dev") / "transformer"))
    sizes = {
        f"double_blocks.0.processor.{kind}_lora{n}": (rows, 32)
        for kind, rows in (("qkv", 96), ("proj", 32))
        for n in (1, 2)
    }
    sizes |= {"single_blocks.1.processor.qkv_lora": (96, 32), "single_blocks.1.processor.proj_lora": (32, 160)}
    torch.manual_seed(0)
    layers = [(name, torch.randn(2, columns) / 8, torch.randn(rows, 2) / 8) for name, (rows, columns) in sizes.items()]
    save_file(spelt("{}.{}.weight", layers, ("down", "up")), file := tmp_path / "xlabs.safetensors")
    model.load_lora_adapter(diffusers.FluxPipeline.lora_state_dict(load_file(file)))
    model.fuse_lora()
    model.unload_lora()
    assert_merged(build("export:transformer_fp32", source=pipeline("flux_dev"), loras=str(file)), model, before)


def weights_key(build, component, source, loras):
    return manifest(build(f"export:{component}_fp32", source=source, loras=loras).outputs[0])["key"]


@pytest.mark.parametrize(
    ("name", "part", "patterns"),
    [
        (
            "flux_dev",
            "transformer",
            """{}.lora_{}.default.weight base_model.model.{}.lora_{}.weight pipe.dit.{}.lora_{}
            transformer.base_model.model.{}.lora_{}.weight module.transformer._orig_mod.{}.lora_{}.weight
            model.diffusion_model.{}.lora_{}.weight""",
        ),
        (
            "flux_schnell",
            "text_encoder",
            "text_encoders.clip_l.transformer.text_model.{}.lora_{}.weight base_model.model.{}.lora_{}.weight",
        ),
        (
            "flux_schnell",
            "text_encoder_2",
            "text_encoders.t5xxl.transformer.{}.lora_{}.weight lora_te3_{}.lora_{}.weight {}.lora_{}.weight",
        ),
        ("sdxl", "text_encoder_2", "text_encoders.clip_g.transformer.{}.lora_{}.weight {}.lora_{}.weight"),
    ],
)
def test_a_prefix_changes_nothing(build, pipeline, tmp_path, name, part, patterns):
    layers, keys = list(pairs(reference.load(pipeline(name) / part))), []
    for index, pattern in enumerate([part + ".{}.lora_{}.weight", *patterns.split()]):
        save_file(spelt(pattern, layers), file := tmp_path / f"{index}.safetensors")
        keys.append(weights_key(build, part, pipeline(name), str(file)))
    assert set(keys) == {keys[0]} != {weights_key(build, part, pipeline(name), "")}


def test_a_peft_folder_goes_to_the_text_encoder_that_it_was_made_from(build, pipeline, tmp_path):
    source = pipeline("sdxl")
    before = snapshot(model := reference.load(source / "text_encoder_2"))
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj", "token_embedding"], init_lora_weights=False)
    trained = peft.get_peft_model(model, config)
    shake(torch.nn.init.zeros_(each) for each in trained.parameters() if each.requires_grad)
    trained.save_pretrained(tmp_path / "run" / "second", save_embedding_layers=False)
    step = build("export:text_encoder_2_fp32", source=source, loras="run/second")
    assert_merged(step, trained.merge_and_unload(), before)
    assert weights_key(build, "text_encoder", source, "run/second") == weights_key(build, "text_encoder", source, "")
    (tmp_path / "run" / "second").rename(tmp_path / "run" / "text_encoder_2")
    build("export:text_encoder_2_fp32", source=source, loras="run")
    assert build.ran == []


def test_the_text_encoders_have_a_scale_of_their_own(build, pipeline, tmp_path):
    pipe = load_pipeline("sd1", pipeline("sd1"))
    tensors = spelt("unet.{}.lora_{}.weight", pairs(pipe.unet))
    save_file(tensors, tmp_path / "denoiser.sft")
    save_file(tensors | kohya("lora_te_text_model_", pairs(pipe.text_encoder)), tmp_path / "ink.sft")
    for part, scale in (("unet", 0.8), ("text_encoder", 0.3)):
        spellings = (
            f"ink.sft:{scale}",
            "ink.sft:0.8:0.3",
            [{"source": "ink.sft", "scale": 0.8, "text_scale": 0.3}],
            "ink.sft",
        )
        keys = [weights_key(build, part, pipeline("sd1"), each) for each in spellings]
        assert keys[0] == keys[1] == keys[2] != keys[3]
    with pytest.raises(KilnError, match="text_scale can have no effect"):
        build("export:unet_fp32", source=pipeline("sd1"), loras="denoiser.sft:1:0.5")


def test_an_inpainting_model_takes_a_locon_in_its_first_channels(build, pipeline, tmp_path):
    ((_, down, up),) = layers = list(pairs(reference.load(pipeline("sd1") / "unet"), lambda name: name == "conv_in"))
    save_file(kohya("lora_unet_", layers), tmp_path / "locon.safetensors")
    before = snapshot(model := reference.load(pipeline("inpainting") / "unet"))
    model.conv_in.weight.data[:, :4] += 1.5 / len(down) * torch.tensordot(up[..., 0, 0], down, 1)
    assert_merged(build("export:unet_fp32", source=pipeline("inpainting"), loras="locon.safetensors"), model, before)


@pytest.mark.slow
def test_inspect_shows_a_loras_scale(kiln):
    save_file(kohya("lora_unet_", [("conv_in", DOWN, UP)]), kiln.folder / "ink.safetensors")
    kiln.run("compile:unet_fp16", "loras=ink.safetensors:0.5")
    for scale in (0.5, 0.9):
        shown = kiln.run("inspect", "unet_fp16", f"loras=ink.safetensors:{scale}").out
        assert ("ink.safetensors × 0.5" in shown, "× 0.9" in shown) == (True, False)


def test_a_layer_that_the_class_lacks_may_be_adapted(build, pipeline, tmp_path):
    layers = list(pairs(reference.load(pipeline("sd1") / "text_encoder")))
    save_file(kohya("lora_te_", layers), tmp_path / "without.sft")
    save_file(
        kohya("lora_te_", [*layers, ("text_projection", torch.ones(2, 32), torch.ones(32, 2))]), tmp_path / "with.sft"
    )
    assert (
        len({weights_key(build, "text_encoder", pipeline("sd1"), f"{each}.sft") for each in ("with", "without")}) == 1
    )


PAIR = kohya("lora_unet_", [("conv_in", DOWN, UP)])


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"lora_unet_conv_in.oft_blocks": UP}, "oft_blocks .* OFT"),
        ({"lora_unet_conv_in.a1.weight": UP}, "GLoRA"),
        (PAIR | {"lora_unet_conv_in.lokr_w1": UP + 1}, "mixes two forms"),
        (PAIR | {"lora_unet_conv_in.dora_scale": torch.ones(3, 1)}, "do not fit conv_in.weight"),
        (PAIR | {"lora_unet_conv_in.gate": UP + 1}, "gate .* is not a key of a LoRA"),
        (PAIR | {"unet.conv_in.diff": torch.ones(16, 4, 3, 3)}, "changes conv_in.weight, as another of its keys does"),
        (kohya("controlnet.", [("conv_in", DOWN, UP)]), "matches no layer"),
        (kohya("unet.blocks.3.", [("conv_in", DOWN, UP)]), "matches no layer"),
        (kohya("text_encoder_3.", [("encoder.layers.0.mlp.fc1", DOWN, UP)]), "matches no layer"),
        (kohya("lora_unet_", [("conv_in", torch.ones(2, 8, 3, 3), UP)]), "It is a Control LoRA"),
        (kohya("lora_unet_", [("conv_in", torch.ones(2, 9, 2, 2), UP)]), "do not fit"),
        (kohya("lora_unet_", [("conv_out", DOWN, torch.ones(4, 2, 1, 1))]), "do not fit"),
        ({"unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q.diff_b": torch.ones(32)}, "which has none"),
    ],
)
def test_what_cannot_be_merged_is_named(build, pipeline, tmp_path, tensors, words):
    save_file(tensors, tmp_path / "lora.safetensors")
    with pytest.raises(KilnError, match=words):
        build("export:unet_fp32", source=pipeline("sd1"), loras="lora.safetensors")


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "loftq"}, "cannot be repeated"),
        ({"peft_type": "VERA"}, "PEFT's VERA"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"lora_alpha": "much"}, "settings .* are damaged"),
    ],
)
def test_pefts_other_methods_are_named(build, pipeline, tmp_path, stated, words):
    (folder := tmp_path / "adapter").mkdir()
    save_file(spelt("{}.lora_{}.weight", [("conv_in", DOWN, UP)]), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2}))
    edit_json(folder / "adapter_config.json", **stated)
    with pytest.raises(KilnError, match=words):
        build("export:unet_fp32", source=pipeline("sd1"), loras="adapter")


@pytest.mark.parametrize("form", ["LyCORIS", "ComfyUI's names", "PEFT's DoRA"])
def test_verify_says_when_no_library_has_checked_the_merge(build, pipeline, tmp_path, form):
    model = reference.load(pipeline("sd1") / "text_encoder")
    if form == "LyCORIS":
        with_lycoris(model, tmp_path / "adapter", algo="loha")
    elif form == "PEFT's DoRA":
        trained = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["fc1"], use_dora=True))
        shake(each for each in trained.parameters() if each.requires_grad)
        trained.save_pretrained(tmp_path / "adapter")
    else:
        save_file(spelt("text_encoders.clip_l.transformer.{}.lora_{}.weight", pairs(model)), tmp_path / "adapter")
    step = build("verify:text_encoder_fp32", source=pipeline("sd1"), loras="adapter:0.7", **SMALL)
    assert record(step)["engine"]["result"] == "passed"
    assert ("not checked" in str(manifest(step.outputs[0])["stats"]["summary"])) == (form != "PEFT's DoRA")


ROLES = """lora_down.weight lora_up.weight; lora_down.weight lora_up.weight lora_mid.weight; diff; diff_b; weight;
    lora_embedding_A lora_embedding_B; hada_w1_a hada_w1_b hada_w2_a hada_w2_b; lokr_w1 lokr_w2;
    hada_w1_a hada_w1_b hada_w2_a hada_w2_b hada_t1 hada_t2; lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b lokr_t2"""


def test_any_shapes_are_merged_or_refused(tmp_path):
    random, merged = Random(0), 0
    save_file({"conv_in.weight": torch.ones(2, 2, 1, 1), "conv_in.bias": torch.ones(2)}, tmp_path / "model.sft")
    original, file = Contents(stored_tensors(tmp_path / "model.sft")), Location(Tree(tmp_path), "adapter.sft")
    shapes = [(), (0, 2), (2,), (1, 2), (2, 1), (2, 2, 1, 1), (2, 2, 1, 1), (2, 2, 2), *[(2, 2)] * 8]
    for _ in range(120):
        roles = random.choice(ROLES.split(";")).split()
        roles += random.sample(
            ["alpha", "dora_scale", "lora_magnitude_vector", "lora_B.bias", "bias"], random.randrange(2)
        )
        save_file({f"conv_in.{role}": torch.ones(random.choice(shapes)) for role in roles}, file.path)
        lora = Lora(file, LoraSettings(None, 0.5), find_family("SDXL"), lambda part: {})
        with contextlib.suppress(KilnError):
            for name, tensor in lora.merged("unet", original, original.named).items():
                assert list(whole(tensor).shape) == original.named[name].shape
                merged += 1
    assert merged > 10


def test_what_was_made_of_a_lora_is_not_reused_with_other_layer_names(tmp_path, monkeypatch):
    family = find_family("FLUX.1")
    lora = Lora(Location(Tree(tmp_path), "a.sft"), LoraSettings(None), family, lambda part: {})
    before = json.dumps(lora.key())
    monkeypatch.setitem(family.loras[-1].modules.ends, "img_in", "context_embedder")
    assert json.dumps(lora.key()) != before

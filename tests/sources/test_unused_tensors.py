"""Every tensor of a part is used, or safe to ignore, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from modelkiln.errors import KilnError
from support import miniatures, originals, reference
from support.matching import assert_holds, assert_matches
from support.workspace import TASK, edit_json, edit_tensors

SCHEDULE = ["betas", "alphas_cumprod", "alphas_cumprod_prev", "sqrt_recipm1_alphas_cumprod", "posterior_variance"]


def ones(*names):
    return {name: torch.ones(2) for name in names}


def patterns_in(error):
    return json.loads(str(error).partition("ignore_tensors = ")[2].strip().removesuffix("."))


@pytest.fixture
def single(pipeline, tmp_path):
    def write(name, more, only=""):
        tensors = originals.of_miniature(name, pipeline(name))
        tensors = {key.removeprefix(only): each for key, each in tensors.items() if key.startswith(only)}
        save_file(tensors | more, tmp_path / "model.safetensors")
        return {"source": "model.safetensors", "base": pipeline(name, seed=1)}

    return write


def test_a_flux_dev_file_with_schnell_as_its_base(build, pipeline, tmp_path):
    deeper = miniatures.FLUX_TRANSFORMER | {"guidance_embeds": True, "num_layers": 2}
    file = miniatures.weights_file(miniatures.write_part(tmp_path / "dev", deeper)).rename(tmp_path / "dev.sft")
    settings = {"source": file, "base": pipeline("flux_schnell")}
    with pytest.raises(KilnError, match=r"guidance_embedder\.linear_1\.bias and 35 more tensors") as error:
        build("export:transformer_fp32", **settings)
    patterns = patterns_in(error.value)
    assert patterns == ["time_text_embed.guidance_embedder.*", "transformer_blocks.1.*"]
    with pytest.raises(KilnError, match=r"transformer_blocks\.1"):
        build("export:transformer_fp32", **settings, ignore_tensors=patterns[:1])
    assert build("export:transformer_fp32", **settings, ignore_tensors=patterns).outputs[0].exists()


def test_an_engine_is_not_fresh_once_its_tensors_are_unaccounted_for(kiln):
    edit_tensors(kiln.unet, lambda tensors: tensors.update({"mid_block.gate[0]": np.ones(2, np.float32)}))
    assert kiln.states()[TASK] == "stale"
    (pattern,) = patterns_in(kiln.refusal(TASK))
    assert kiln.run(TASK, f"ignore_tensors={pattern}").ran == []
    assert "mid_block.gate[0]" in kiln.refusal(TASK)


@pytest.mark.parametrize(
    ("only", "name", "component"),
    [
        ("", "model.diffusion_model.task_embedding", "unet"),
        ("model.diffusion_model.", "task_embedding", "unet"),
        ("", "control_model.spatial_ch_projs.weight", "controlnet"),
        ("", "first_stage_model.decoder.time_mix.weight", "vae_decoder"),
        ("", "cond_stage_model.transformer.text_model.encoder.layers.2.mlp.fc1.bias", "text_encoder"),
        ("", "cond_stage_model.transformer.final_layer_norm.bias", "text_encoder"),
    ],
)
def test_what_a_converter_or_a_rename_would_drop(build, single, pipeline, only, name, component):
    settings = single("sd1", ones(name), only)
    with pytest.raises(KilnError, match=f"has {name}, for which") as error:
        build(f"export:{component}_fp32", **settings)
    step = build(f"export:{component}_fp32", **settings, ignore_tensors=patterns_in(error.value))
    assert_holds(step, reference.load(pipeline("sd1") / step.spec.part))


@pytest.mark.parametrize("component", ["unet", "text_encoder", "vae_decoder", "vae_encoder"])
def test_what_merges_carry_stops_no_build(build, single, pipeline, component):
    clip = "cond_stage_model.model."
    layer = {
        name.replace("resblocks.1", "resblocks.2"): each.clone()
        for name, each in originals.of_miniature("sd2", pipeline("sd2")).items()
        if "resblocks.1" in name
    }
    junk = ones(*SCHEDULE, "model_ema.decay", "embedding_manager.embedder.weight", "lora_unet_out.alpha", "model.junk")
    junk |= ones("first_stage_model.loss.logvar", f"{clip}logit_scale", f"{clip}attn_mask")
    step = build(f"export:{component}_fp32", **single("sd2", junk | layer | {f"{clip}text_projection": torch.eye(32)}))
    assert_holds(step, reference.load(pipeline("sd2") / step.spec.part))


def test_a_lone_part_may_have_leftovers_too(build, single, pipeline):
    settings = single(
        "sd1", ones(*SCHEDULE, "model_ema.decay", "v_pred", "cond_stage_model.x"), "model.diffusion_model."
    )
    assert_holds(build("export:unet_fp32", **settings), reference.load(pipeline("sd1") / "unet"))


def test_a_tensor_that_the_shard_index_leaves_out(build, pipeline, tmp_path):
    reference.load(pipeline("sd1") / "vae").save_pretrained(tmp_path / "vae", max_shard_size="50KB")
    shard = min((tmp_path / "vae").glob("*.safetensors"))
    save_file(load_file(shard) | ones("decoder.extra"), tmp_path / "shard")
    (tmp_path / "shard").replace(shard)
    with pytest.raises(KilnError, match=r"has decoder\.extra"):
        build("export:vae_decoder_fp32", vae="vae")


def test_t5s_embedding_under_both_names_must_agree(build, pipeline, tmp_path):
    file = miniatures.weights_file(shutil.copytree(pipeline("flux_schnell") / "text_encoder_2", tmp_path / "t5"))
    edit_tensors(file, lambda tensors: tensors.update({"encoder.embed_tokens.weight": tensors["shared.weight"].copy()}))
    build("export:text_encoder_2_fp32", text_encoder_2="t5")
    edit_tensors(file, lambda tensors: tensors["shared.weight"].fill(1))
    with pytest.raises(KilnError, match=r"has shared\.weight"):
        build("export:text_encoder_2_fp32", text_encoder_2="t5")


def test_a_null_in_the_config_is_a_change(build, tmp_path):
    sizes = {"batch": 1, "height": 64, "width": 96, "sequence_length": 5}
    for number, changes in enumerate([{"mid_block_type": None}, {}, {"mid_block_type": None}]):
        folder = miniatures.write_part(tmp_path / "unet", miniatures.UNET | changes)
        step = build("optimize:unet_fp32", unet=folder)
        assert "trace:unet_fp32" in build.ran, number
        assert_matches(step, reference.load(folder), "fp32", [sizes])
    miniatures.write_part(folder, miniatures.UNET)
    edit_json(folder / "config.json", mid_block_type=None)
    with pytest.raises(KilnError, match=r'ignore_tensors = \["mid_block\.\*"\]'):
        build("export:unet_fp32", unet=folder)

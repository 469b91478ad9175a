"""A config that differs from the published ones gives the library's numbers too, or is refused."""

import shutil

import pytest
import torch

import modelkiln
from modelkiln import KilnError
from support import miniatures, reference
from support.matching import SIZES, assert_matches

pytestmark = pytest.mark.slow
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


def changed(pipeline, folder, name, part, changes):
    source = shutil.copytree(pipeline(name), folder / "model")
    miniatures.write_part(source / part, miniatures.PIPELINES[name][1][part] | changes)
    return source


@pytest.mark.parametrize(
    ("name", "part", "changes"),
    [
        ("z_image", "transformer", {"qk_norm": False, "t_scale": 250.0, "rope_theta": 40.0, "n_refiner_layers": 2}),
        ("z_image", "text_encoder", {"attention_bias": True, "num_key_value_heads": 4, "rope_scaling": YARN}),
        ("z_image", "text_encoder", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 0}),
        ("wan", "transformer", {"cross_attn_norm": False, "eps": 1e-2, "attention_head_dim": 20}),
        ("wan", "text_encoder", {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}),
        ("qwen_edit", "transformer", {"axes_dims_rope": [2, 8, 6], "num_layers": 1}),
        ("flux2_dev", "transformer", {"mlp_ratio": 2.0, "rope_theta": 50, "eps": 1e-2, "out_channels": 8}),
        (
            "sd3",
            "transformer",
            {"qk_norm": None, "dual_attention_layers": [], "pos_embed_max_size": 37, "sample_size": 32},
        ),
    ],
)
def test_other_options_match(build, pipeline, tmp_path, name, part, changes):
    source = changed(pipeline, tmp_path, name, part, changes)
    step = build(f"optimize:{part}_fp32", source=source)
    assert_matches(step, reference.load(source / part), "fp32", SIZES[1:])
    if "sliding_window" in changes:
        assert step.spec.sizes["sequence_length"].max == changes["sliding_window"]


def test_a_video_vae_with_other_levels_matches_from_its_first_frame(
    build, compiled_here, pipeline, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    changes = {"dim_mult": [1, 2, 2, 4], "temperal_downsample": [True, True, False], "num_res_blocks": 2}
    source = changed(pipeline, tmp_path, "wan_a14b_i2v", "vae", changes)
    ours, vae = modelkiln.pipeline(source=source, backend="onnxruntime").vae, reference.load(source / "vae")
    video = torch.randn(1, 3, 9, 32, 48, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        latents = vae.encode(video).latent_dist.mean
        assert reference.relative_error(ours.encode(video).latent_dist.mean.numpy(), latents.numpy()) < 1e-4
        assert reference.relative_error(ours.decode(latents).sample.numpy(), vae.decode(latents).sample.numpy()) < 1e-4


@pytest.mark.parametrize(
    ("name", "component", "changes", "words"),
    [
        ("z_image", "transformer", {"siglip_feat_dim": 8}, "Z-Image Omni"),
        ("z_image", "transformer", {"all_patch_size": [4]}, "patches of 2×2"),
        ("wan_i2v", "transformer", {"pos_embed_seq_len": 34}, "a first and a last frame"),
        ("wan", "transformer", {"patch_size": [2, 2, 2]}, "its patch_size is"),
        ("wan", "vae_decoder", {"temperal_downsample": [True] * 3}, "one latent frame of 4 frames"),
        ("qwen_image", "transformer", {"use_layer3d_rope": True}, "sets use_layer3d_rope"),
        ("flux_union", "controlnet", {"num_attention_heads": 4}, "its width is 64 and the model's is 32"),
        ("sd3", "transformer", {"pos_embed_max_size": None}, "no pos_embed_max_size"),
        ("taesd", "vae_decoder", {"upsampling_scaling_factor": 3}, "does not double"),
    ],
)
def test_what_is_not_supported_is_refused(build, pipeline, tmp_path, name, component, changes, words):
    source = changed(pipeline, tmp_path, name, component.removesuffix("_decoder"), changes)
    with pytest.raises(KilnError, match=words):
        build(f"trace:{component}_fp32", source=source)

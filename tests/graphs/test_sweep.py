"""Whatever config a library takes gives a graph that matches PyTorch, or is refused.

For a longer sweep, set MODELKILN_SWEEP to the number of configs for each network and run this file with `-m slow -s`.
"""

import os
import random

import pytest

from modelkiln.errors import KilnError
from support import miniatures, reference
from support.matching import assert_matches

FLAG = [True, False, None]
ACTIVATIONS = ["silu", "swish", "gelu", "relu", "mish"]
DENOISER = {
    "flip_sin_to_cos": FLAG,
    "freq_shift": [1],
    "act_fn": ACTIVATIONS,
    "norm_eps": [1e-3, 1e-8],
    "norm_num_groups": [2, 8, None],
    "layers_per_block": [2],
    "downsample_padding": [0],
    "mid_block_scale_factor": [2, 1.000005],
    "resnet_time_scale_shift": ["scale_shift"],
}
CONDITIONAL = DENOISER | {
    "attention_head_dim": [4, [1, 2, 4]],
    "num_attention_heads": [None],
    "only_cross_attention": [True, [False, True, False]],
    "use_linear_projection": FLAG,
    "upcast_attention": FLAG,
    "transformer_layers_per_block": [2, [1, 2, 1]],
    "addition_embed_type": ["text", None],
    "addition_embed_type_num_heads": [4],
    "encoder_hid_dim": [24, None],
    "mid_block_type": ["UNetMidBlock2D", None],
    "down_block_types": [["CrossAttnDownBlock2D"] * 3, ["DownBlock2D", "CrossAttnDownBlock2D", "AttnDownBlock2D"]],
}
UNET = CONDITIONAL | {
    "center_input_sample": FLAG,
    "mid_block_type": ["UNetMidBlock2D", "UNetMidBlock2DSimpleCrossAttn", None],
    "down_block_types": [
        *CONDITIONAL["down_block_types"],
        ["ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D", "DownBlock2D"],
    ],
    "up_block_types": [
        ["AttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        ["UpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D"],
        ["ResnetUpsampleBlock2D", "SimpleCrossAttnUpBlock2D", "UpBlock2D"],
    ],
    "layers_per_block": [2, [1, 2, 1]],
    "dual_cross_attention": [None],
    "resnet_skip_time_act": FLAG,
    "resnet_out_scale_factor": [2.0],
    "time_embedding_type": ["fourier"],
    "time_embedding_dim": [48, None],
    "time_embedding_act_fn": ["silu", None],
    "timestep_post_act": ["gelu", None],
    "time_cond_proj_dim": [6, None],
    "conv_in_kernel": [1, 5],
    "conv_out_kernel": [1],
    "cross_attention_norm": ["layer_norm", None],
    "attention_type": ["gated"],
    "dropout": [0.5],
    "sample_size": [None, [32, 48]],
}
CLIP = {
    "hidden_act": ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"],
    "layer_norm_eps": [1e-3, 1e-12],
    "num_attention_heads": [1, 8],
    "num_hidden_layers": [1, 3],
    "attention_dropout": [0.5],
    "return_dict": FLAG,
    "output_hidden_states": FLAG,
    "output_attentions": [False, None],
    "projection_dim": [16, None],
    "torch_dtype": ["float16", None],
}
TEXT = CLIP | {"eos_token_id": [2, 517], "pad_token_id": [0, None], "bos_token_id": [None], "is_causal": [False]}
VAE = {
    "act_fn": ACTIVATIONS,
    "layers_per_block": [2],
    "latent_channels": [3, 16],
    "norm_num_groups": [2, 8],
    "use_quant_conv": FLAG,
    "use_post_quant_conv": FLAG,
    "mid_block_add_attention": FLAG,
    "shift_factor": [0.1, None],
    "force_upcast": FLAG,
    "sample_size": [16, None],
    "down_block_types": [["DownEncoderBlock2D"] * 3 + ["AttnDownEncoderBlock2D"]],
    "up_block_types": [["AttnUpDecoderBlock2D"] + ["UpDecoderBlock2D"] * 3],
}
T5 = {
    "feed_forward_proj": ["relu", "gated-silu", "gelu"],
    "relative_attention_num_buckets": [8, 20],
    "relative_attention_max_distance": [12, 40],
    "layer_norm_epsilon": [1e-3, 1e-12],
    "d_kv": [7],
    "num_decoder_layers": [1, None],
    "tie_word_embeddings": FLAG,
    "is_encoder_decoder": [False],
    "return_dict": FLAG,
    "use_cache": [True, False],
    "dropout_rate": [0.5],
}
FLUX = {
    "guidance_embeds": FLAG,
    "out_channels": [32, None],
    "in_channels": [128],
    "num_layers": [0, 2],
    "num_single_layers": [0, 1],
    "axes_dims_rope": [[2, 2, 12], [8, 8], [4, 4, 4, 4]],
    "patch_size": [2],
}
DDPM = DENOISER | {
    "center_input_sample": FLAG,
    "attention_head_dim": [4, None],
    "attn_norm_num_groups": [2, None],
    "add_attention": FLAG,
    "mid_block_type": [None],
    "downsample_type": ["resnet"],
    "upsample_type": ["resnet"],
    "time_embedding_type": ["fourier"],
    "time_embedding_dim": [48, None],
    "out_channels": [6],
}
PARTS = miniatures.PIPELINES["sd1"][1]
SPACES = {
    "unet": ("unet", miniatures.UNET, UNET),
    "SDXL's unet": ("unet", miniatures.SDXL_UNET, {k: v for k, v in UNET.items() if "addition" not in k}),
    "controlnet": (
        "controlnet",
        PARTS["controlnet"],
        CONDITIONAL | {"controlnet_conditioning_channel_order": ["bgr"], "conditioning_channels": [1]},
    ),
    "text_encoder": ("text_encoder", miniatures.TEXT, TEXT),
    "projected text": ("text_encoder_2", miniatures.PIPELINES["sdxl"][1]["text_encoder_2"], TEXT),
    "image_encoder": ("image_encoder", PARTS["image_encoder"], CLIP | {"patch_size": [4, 9], "num_channels": [1]}),
    "vae_decoder": ("vae_decoder", miniatures.VAE, VAE),
    "vae_encoder": ("vae_encoder", miniatures.VAE, VAE),
    "t5": ("text_encoder_2", miniatures.FLUX["text_encoder_2"], T5),
    "flux": ("transformer", miniatures.FLUX_TRANSFORMER, FLUX),
    "ddpm": ("unet", miniatures.DDPM_UNET, DDPM),
}


def sizes_for(signature):
    """Returns two sizes that the graph claims to take. One halves evenly, and one does not."""
    height, width = (signature.limit(axis).step for axis in ("height", "width"))
    return [
        {"batch": 1, "height": 5 * height, "width": 6 * width, "sequence_length": 50},
        {"batch": 3, "height": 8 * height, "width": 4 * width, "sequence_length": 9},
    ]


def outcome(build, folder, component, config):
    try:
        model = reference.load(miniatures.write_part(folder, config))
    except Exception:
        return "not legal"
    try:
        step = build(
            f"optimize:{component}_fp32", **{component.partition("_")[0] if "vae" in component else component: folder}
        )
    except KilnError as error:
        print(f"Refused: {error}")
        return "refused"
    signature = step.spec.module.signature
    assert_matches(step, model, "fp32", sizes_for(signature))
    return "matches"


@pytest.mark.slow
@pytest.mark.parametrize("name", SPACES)
def test_seeded_configs_match_pytorch_or_are_refused(build, tmp_path, name):
    (component, usual, options), outcomes = SPACES[name], []
    for seed in range(count := int(os.environ.get("MODELKILN_SWEEP", 4))):
        chooser = random.Random(f"{seed} {name}")
        changes = {key: chooser.choice(options[key]) for key in chooser.sample(sorted(options), 4)}
        print(changes)
        outcomes.append(outcome(build, tmp_path / str(seed), component, usual | changes))
    print(name, {each: outcomes.count(each) for each in set(outcomes)})
    assert outcomes.count("matches") >= count / 4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("unet", {"up_block_types": ["AttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"]}),
        ("controlnet", {"encoder_hid_dim": 24}),
        ("text_encoder", {"return_dict": False}),
        ("image_encoder", {"return_dict": False}),
    ],
    ids=str,
)
def test_configs_that_need_care_match_and_verify(build, tmp_path, name, changes):
    component, usual, _ = SPACES[name]
    assert outcome(build, tmp_path / "part", component, usual | changes) == "matches"
    build(f"verify:{component}_fp32", **{component: tmp_path / "part"}, backend="onnxruntime", height=64, width=64)

"""A single file needs no base: the shapes of its tensors give back the config that made them.

These models are small, but have the usual values of what no shape shows, such as the width of a head.
"""

import pytest
import torch

from modelkiln.sources.seed import stored_shapes
from support import miniature_transformers as newer
from support import miniatures, original_transformers, originals
from support.workspace import opened, write_sparse

WIDE_HEADS = {"attention_head_dim": 128, "num_attention_heads": 2}
FLUX = miniatures.FLUX_TRANSFORMER | WIDE_HEADS | {"axes_dims_rope": [16, 56, 56], "guidance_embeds": True}
FLUX_CONTROLNET = FLUX | {"_class_name": "FluxControlNetModel"}
WAN = newer.WAN | WIDE_HEADS
WAN_VAE = {"_class_name": "AutoencoderKLWan", "base_dim": 4, "z_dim": 16, "num_res_blocks": 2}
VAE = miniatures.SD1_SINGLE_FILE["vae"]
LANGUAGE = {
    "vocab_size": 518,
    "hidden_size": 256,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
TOWER = {"depth": 32, "hidden_size": 64, "intermediate_size": 40, "out_hidden_size": 256}
MODELS = {
    "Z-Image": ("transformer", newer.Z_IMAGE | {"dim": 384, "n_layers": 2, "axes_dims": [32, 48, 48]}),
    "Wan": ("transformer", WAN),
    "Wan from a picture": ("transformer", WAN | {"in_channels": 12, "image_dim": 32, "added_kv_proj_dim": 256}),
    "Qwen-Image": ("transformer", newer.QWEN_IMAGE | WIDE_HEADS | {"axes_dims_rope": [16, 56, 56]}),
    "FLUX.2": ("transformer", newer.FLUX2 | WIDE_HEADS | {"axes_dims_rope": [32] * 4, "mlp_ratio": 2.0}),
    "FLUX.2 klein": ("transformer", newer.FLUX2 | WIDE_HEADS | {"axes_dims_rope": [32] * 4, "guidance_embeds": False}),
    "FLUX.1 Fill": ("transformer", FLUX | {"in_channels": 384, "out_channels": 64}),
    "FLUX.1 schnell": ("transformer", FLUX | {"guidance_embeds": False}),
    "SD 3.5": ("transformer", newer.SD3 | {"attention_head_dim": 64, "caption_projection_dim": 128}),
    "InstantX's ControlNet": ("controlnet", FLUX_CONTROLNET | {"num_mode": 3}),
    "XLabs' ControlNet": (
        "controlnet",
        FLUX_CONTROLNET | {"num_single_layers": 0, "conditioning_embedding_channels": 16, "patch_size": 2},
    ),
    "Qwen3": ("text_encoder", {"architectures": ["Qwen3ForCausalLM"], "head_dim": 64, **LANGUAGE}),
    "Mistral": (
        "text_encoder",
        {
            **newer.MISTRAL,
            "text_config": LANGUAGE | {"model_type": "mistral", "head_dim": 128, "num_hidden_layers": 40},
        },
    ),
    "Qwen2.5-VL": (
        "text_encoder",
        {"architectures": ["Qwen2_5_VLForConditionalGeneration"], "text_config": LANGUAGE, "vision_config": TOWER},
    ),
    "UMT5": ("text_encoder", newer.UMT5),
    "Wan 2.1's VAE": ("vae", WAN_VAE),
    "Wan 2.2's VAE": (
        "vae",
        {key: value for key, value in newer.WAN_22_VAE.items() if not key.startswith("latents_")},
    ),
    "FLUX.2's VAE": ("vae", VAE | {"_class_name": "AutoencoderKLFlux2", "latent_channels": 32}),
    "TAESD": ("vae", {"_class_name": "AutoencoderTiny", "latent_channels": 16}),
}
# A file does not show these, and they do not change its graph.
NOT_SHOWN = {"_class_name", "architectures", "sample_size", "tie_word_embeddings"}


def empty_tensors(config):
    return {name: torch.empty(shape, device="meta") for name, shape in stored_shapes(config).items()}


def write_holes(folder, tensors):
    return write_sparse(folder / "file.safetensors", {name: list(tensor.shape) for name, tensor in tensors.items()})


def assert_has(found, stated):
    for key in stated.keys() - NOT_SHOWN:
        if not isinstance(stated[key], dict):
            assert (key, found[key]) == (key, stated[key])
        elif stated[key].get("model_type") != "pixtral":  # FLUX.2 does not use Mistral's vision tower.
            assert_has(found[key], stated[key])


@pytest.mark.parametrize(("part", "config"), MODELS.values(), ids=MODELS)
def test_a_part_of_a_diffusion_transformer(tmp_path, part, config):
    file = write_holes(tmp_path, original_transformers.of(empty_tensors(config), config))
    assert_has(opened(tmp_path, **{part: file}).config(part), config)


def test_a_file_with_every_part_of_flux(tmp_path):
    parts = {
        "transformer": ("model.diffusion_model.", FLUX | {"pooled_projection_dim": 768}),
        "text_encoder": ("text_encoders.clip_l.transformer.", miniatures.SD1_SINGLE_FILE["text_encoder"]),
        "text_encoder_2": ("text_encoders.t5xxl.transformer.", miniatures.FLUX["text_encoder_2"]),
        "vae": ("vae.", VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}),
    }
    tensors = {}
    for prefix, config in parts.values():
        tensors |= originals.under(prefix, original_transformers.of(empty_tensors(config), config))
    model = opened(tmp_path, source=write_holes(tmp_path, tensors))
    assert set(model.components) == {"transformer", "text_encoder", "text_encoder_2", "vae_decoder", "vae_encoder"}
    for part, (_, config) in parts.items():
        assert_has(model.config(part), config)


UNET = miniatures.SD1_SINGLE_FILE["unet"] | {"block_out_channels": [64, 128, 128]}
SD2_UNET = UNET | {"cross_attention_dim": 1024, "attention_head_dim": [1, 2, 2], "use_linear_projection": True}
REFINER = {
    "cross_attention_dim": 1280,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2560,
}
UNETS = {
    "inpainting": UNET | {"in_channels": 9},
    "InstructPix2Pix": UNET | {"in_channels": 8},
    "SD 2 depth": SD2_UNET | {"in_channels": 5},
    "SDXL's refiner": SD2_UNET | REFINER,
}


@pytest.mark.parametrize("config", UNETS.values(), ids=UNETS)
def test_a_unet_for_another_task(tmp_path, config):
    tensors = originals.under("model.diffusion_model.", originals.unet(empty_tensors(config), config))
    assert_has(opened(tmp_path, source=write_holes(tmp_path, tensors)).config("unet"), config)

"""Small checkpoints with the structure of the published ones, and seeded weights."""

import json
from pathlib import Path

from safetensors.numpy import save_file

from modelkiln.models import miniature

PUBLISHED = Path(__file__).parents[2] / "shared" / "published"

TEXT = miniature.CONFIGS["text_encoder"]
UNET = miniature.CONFIGS["unet"]
VAE = miniature.CONFIGS["vae"]
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "image_size": 28,
    "patch_size": 7,
}
SD2_UNET = UNET | {
    "attention_head_dim": [1, 2, 4],
    "use_linear_projection": True,
    "upcast_attention": True,
    "sample_size": 96,
}
SDXL_UNET = SD2_UNET | {
    "upcast_attention": None,
    "sample_size": 128,
    "cross_attention_dim": 80,
    "transformer_layers_per_block": [1, 2, 1],
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 24 + 6 * 8,
}
# Published CLIP configs give 2 as the end token's id, and the model then looks for the largest id.
OLD_TEXT = TEXT | {"bos_token_id": 0, "eos_token_id": 2}
FLUX_TRANSFORMER = {
    "_class_name": "FluxTransformer2DModel",
    "in_channels": 64,
    "num_layers": 1,
    "num_single_layers": 2,
    "attention_head_dim": 16,
    "num_attention_heads": 2,
    "axes_dims_rope": [4, 6, 6],
    "joint_attention_dim": 40,
    "pooled_projection_dim": 32,
}
FLUX = {
    "text_encoder": OLD_TEXT,
    "text_encoder_2": {
        "architectures": ["T5EncoderModel"],
        "model_type": "t5",
        "vocab_size": 518,
        "d_model": 40,
        "d_ff": 64,
        "d_kv": 4,
        "num_heads": 4,
        "num_layers": 2,
        "feed_forward_proj": "gated-gelu",
    },
    "transformer": FLUX_TRANSFORMER,
    "vae": VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False},
}

# As google/ddpm-cifar10-32 is: one attention head, and no padding on the way down.
DDPM_UNET = {
    "_class_name": "UNet2DModel",
    "sample_size": 32,
    "block_out_channels": [8, 8, 8, 16],
    "down_block_types": ["DownBlock2D"] * 3 + ["AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D"] + ["UpBlock2D"] * 3,
    "layers_per_block": 1,
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
    "norm_num_groups": 4,
}


def controlnet_for(unet):
    config = {key: value for key, value in unet.items() if key not in ("up_block_types", "sample_size")}
    return config | {"_class_name": "ControlNetModel", "conditioning_embedding_out_channels": [4, 8, 8, 16]}


PIPELINES = {
    "sd1": (
        "StableDiffusionPipeline",
        {
            "text_encoder": OLD_TEXT,
            "unet": UNET,
            "vae": VAE,
            "controlnet": controlnet_for(UNET),
            "image_encoder": VISION | {"architectures": ["CLIPVisionModelWithProjection"], "projection_dim": 24},
            "safety_checker": {
                "architectures": ["StableDiffusionSafetyChecker"],
                "model_type": "clip",
                "projection_dim": 24,
                "vision_config": VISION,
            },
        },
    ),
    "sd2": (
        "StableDiffusionPipeline",
        {"text_encoder": TEXT | {"hidden_act": "gelu"}, "unet": SD2_UNET, "vae": VAE},
    ),
    "inpainting": ("StableDiffusionInpaintPipeline", {"unet": UNET | {"in_channels": 9}}),
    "lcm": ("LatentConsistencyModelPipeline", {"unet": UNET | {"time_cond_proj_dim": 12}}),
    "sdxl": (
        "StableDiffusionXLPipeline",
        {
            "text_encoder": OLD_TEXT,
            "text_encoder_2": OLD_TEXT
            | {
                "architectures": ["CLIPTextModelWithProjection"],
                "hidden_act": "gelu",
                "hidden_size": 48,
                "projection_dim": 24,
                "torch_dtype": "float16",
            },
            "unet": SDXL_UNET,
            "vae": VAE,
            "controlnet": controlnet_for(SDXL_UNET),
        },
    ),
    "flux_schnell": ("FluxPipeline", FLUX),
    "flux_dev": ("FluxPipeline", {"transformer": FLUX_TRANSFORMER | {"guidance_embeds": True}}),
    "ddpm": ("DDPMPipeline", {"unet": DDPM_UNET}),
}


def class_of(config):
    return config.get("_class_name") or config["architectures"][0]


def weights_file(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return file


def write_part(folder, config, seed=0):
    from modelkiln.workers.seed import seeded_tensors

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    name = "diffusion_pytorch_model" if "_class_name" in config else "model"
    save_file(seeded_tensors(config, seed), folder / f"{name}.safetensors", metadata={"format": "pt"})
    return folder


def write_pipeline(folder, name, seed=0):
    pipeline, parts = PIPELINES[name]
    index = {"_class_name": pipeline, "scheduler": ["diffusers", "DDIMScheduler"]}
    texts = miniature.text_files()
    copies = {"scheduler": "scheduler"}
    for part, config in parts.items():
        write_part(folder / part, config, seed)
        index[part] = ["diffusers" if "_class_name" in config else "transformers", class_of(config)]
        if class_of(config).startswith("CLIPText"):
            tokenizer = part.replace("text_encoder", "tokenizer")
            index[tokenizer], copies[tokenizer] = ["transformers", "CLIPTokenizer"], "tokenizer"
    for part, original in copies.items():
        (folder / part).mkdir(exist_ok=True)
        for file, text in texts.items():
            if file.startswith(f"{original}/"):
                (folder / part / Path(file).name).write_text(text, encoding="utf-8")
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder

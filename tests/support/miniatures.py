"""Small checkpoints with the structure of the published ones, and seeded weights."""

import json
from pathlib import Path

from safetensors.numpy import save_file

from modelkiln.models import miniature
from support import miniature_transformers as newer

PUBLISHED = Path(__file__).parents[3] / "shared" / "published"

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
    "taesd": ("StableDiffusionPipeline", {"text_encoder": OLD_TEXT, "unet": UNET, "vae": newer.TINY_VAE}),
}
REFINER_UNET = SDXL_UNET | {"cross_attention_dim": 48, "projection_class_embeddings_input_dim": 48 + 5 * 8}
# A single file has no configs, so these have the usual values of what no shape shows, such as the number of heads.
_SD1_UNET = UNET | {
    "block_out_channels": [32, 64, 64],
    "attention_head_dim": 8,
    "cross_attention_dim": 768,
    "norm_num_groups": 32,
}
SD1_SINGLE_FILE = {
    "text_encoder": OLD_TEXT | {"hidden_size": 768, "num_attention_heads": 12},
    "unet": _SD1_UNET,
    "vae": VAE | {"block_out_channels": [32] * 4, "norm_num_groups": 32},
    "controlnet": controlnet_for(_SD1_UNET),
}
# These are whole pipelines, with tokenizers and a flow-matching scheduler.
_FLUX_VAE = FLUX["vae"] | {"scaling_factor": 0.3611, "shift_factor": 0.1159}
_FLUX = FLUX | {"vae": _FLUX_VAE, "transformer": FLUX_TRANSFORMER | {"guidance_embeds": True, "num_single_layers": 1}}
_CONTROLNET = FLUX_TRANSFORMER | {"_class_name": "FluxControlNetModel", "guidance_embeds": True}
_CLIP_G = PIPELINES["sdxl"][1]["text_encoder_2"]
_SD3 = {"text_encoder": _CLIP_G, "text_encoder_2": _CLIP_G, "transformer": newer.SD3, "vae": _FLUX_VAE}
_FLUX2_VAE = VAE | {"_class_name": "AutoencoderKLFlux2", "latent_channels": 4}
_WAN = {"text_encoder": newer.UMT5, "transformer": newer.WAN, "vae": newer.WAN_VAE}
_QWEN_EDIT = {
    "processor": None,
    "text_encoder": newer.qwen_vl(key_heads=2),
    "transformer": newer.QWEN_IMAGE | {"zero_cond_t": True},
    "vae": newer.QWEN_VAE,
}
WHOLE = {
    "z_image": ("ZImagePipeline", {"text_encoder": newer.QWEN3, "transformer": newer.Z_IMAGE, "vae": _FLUX_VAE}),
    "wan": ("WanPipeline", _WAN),
    "wan_i2v": (
        "WanImageToVideoPipeline",
        _WAN
        | {
            "transformer": newer.WAN | {"in_channels": 12, "image_dim": 32, "added_kv_proj_dim": 32},
            "image_encoder": PIPELINES["sd1"][1]["image_encoder"],
            "image_processor": None,
        },
    ),
    "wan_a14b": ("WanPipeline", _WAN | {"transformer_2": newer.WAN}),
    "wan_a14b_i2v": (
        "WanImageToVideoPipeline",
        _WAN | dict.fromkeys(("transformer", "transformer_2"), newer.WAN | {"in_channels": 12}),
    ),
    "wan_5b": ("WanPipeline", _WAN | {"transformer": newer.WAN | {"num_layers": 1}, "vae": newer.WAN_22_VAE}),
    "qwen_image": (
        "QwenImagePipeline",
        {"text_encoder": newer.qwen_vl(key_heads=1), "transformer": newer.QWEN_IMAGE, "vae": newer.QWEN_VAE},
    ),
    "qwen_edit_plus": ("QwenImageEditPlusPipeline", _QWEN_EDIT),
    "qwen_edit": ("QwenImageEditPipeline", _QWEN_EDIT | {"transformer": newer.QWEN_IMAGE}),
    "flux2_dev": ("Flux2Pipeline", {"text_encoder": newer.MISTRAL, "transformer": newer.FLUX2, "vae": _FLUX2_VAE}),
    "flux2_klein": (
        "Flux2KleinPipeline",
        {"text_encoder": newer.QWEN3, "transformer": newer.FLUX2 | {"guidance_embeds": False}, "vae": _FLUX2_VAE},
    ),
    "kontext": ("FluxKontextPipeline", _FLUX),
    "fill": (
        "FluxFillPipeline",
        _FLUX | {"transformer": _FLUX["transformer"] | {"in_channels": 384, "out_channels": 64}},
    ),
    "flux_union": ("FluxPipeline", _FLUX | {"controlnet": _CONTROLNET | {"num_single_layers": 1, "num_mode": 3}}),
    "flux_xlabs": (
        "FluxPipeline",
        _FLUX
        | {
            "transformer": _FLUX["transformer"] | {"num_layers": 3},
            "controlnet": _CONTROLNET
            | {"num_layers": 2, "num_single_layers": 0, "conditioning_embedding_channels": 16, "patch_size": 2},
        },
    ),
    "sd3": ("StableDiffusion3Pipeline", _SD3 | {"text_encoder_3": FLUX["text_encoder_2"] | {"d_model": 96}}),
    "sd3_clip_l": ("StableDiffusion3Pipeline", _SD3 | {"text_encoder": OLD_TEXT | {"hidden_size": 24}}),
}
PIPELINES |= WHOLE
_IN_THE_INDEX = {
    "wan_a14b": {"boundary_ratio": 0.875},
    "wan_a14b_i2v": {"boundary_ratio": 0.9},
    "wan_5b": {"expand_timesteps": True},
    "flux2_klein": {"is_distilled": False},
}


def settings(name):
    """What a miniature needs set: fewer layers than the published model has, and small sizes for its own axes."""
    if name.startswith("flux2"):
        return {"text_encoder_out_layers": newer.LAYERS}
    if name.startswith("wan"):
        return {"frames": 5, "height": 64 if name == "wan_5b" else 32, "width": 32}
    if name.startswith(("qwen_edit", "kontext")):
        return {"reference_height": 32, "reference_width": 48} | ({"vision_tokens": 12} if "qwen" in name else {})
    return {}


def class_of(config):
    return config.get("_class_name") or config["architectures"][0]


def weights_file(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return file


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def write_part(folder, config, seed=0):
    from modelkiln.sources.seed import seeded_tensors

    write_config(folder, config)
    name = "diffusion_pytorch_model" if "_class_name" in config else "model"
    save_file(seeded_tensors(config, seed), folder / f"{name}.safetensors", metadata={"format": "pt"})
    return folder


def write_pipeline(folder, name, seed=0):
    write_description(folder, name)
    for part, config in PIPELINES[name][1].items():
        if config is not None:
            write_part(folder / part, config, seed + 100 * (name in WHOLE and part.endswith("_2")))
    return folder


def write_description(folder, name, without=()):
    """Writes all of a miniature but its weights, and leaves out the parts in `without`."""
    pipeline, parts = PIPELINES[name]
    parts = {part: config for part, config in parts.items() if part not in without}
    index = {"_class_name": pipeline, "_diffusers_version": "0.43.0", "scheduler": ["diffusers", "DDIMScheduler"]}
    texts = miniature.text_files()
    copies = {"scheduler": "scheduler"}
    for part, config in parts.items():
        if config is None:
            index[part] = newer.write_processor(folder / part)
            continue
        write_config(folder / part, config)
        index[part] = ["diffusers" if "_class_name" in config else "transformers", class_of(config)]
        index[part][0] = "stable_diffusion" if part == "safety_checker" else index[part][0]
        tokenizer = part.replace("text_encoder", "tokenizer")
        if class_of(config).startswith(("CLIPText", "T5") if name in WHOLE else "CLIPText"):
            index[tokenizer], copies[tokenizer] = ["transformers", "CLIPTokenizer"], "tokenizer"
        elif part == "text_encoder":
            # Padding before a prompt leaves some tokens nothing to attend to.
            index[tokenizer] = newer.write_tokenizer(folder / tokenizer, "left" if name == "flux2_dev" else "right")
    for part, original in copies.items():
        (folder / part).mkdir(exist_ok=True)
        for file, text in texts.items():
            if file.startswith(f"{original}/"):
                (folder / part / Path(file).name).write_text(text, encoding="utf-8")
    if name in WHOLE:
        scheduler = newer.UNIPC if name.startswith("wan") else newer.EULER
        (folder / "scheduler" / "scheduler_config.json").write_text(json.dumps(scheduler))
        index |= {"scheduler": ["diffusers", scheduler["_class_name"]], **_IN_THE_INDEX.get(name, {})}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder

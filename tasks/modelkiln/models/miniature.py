"""Declares the built-in model: a Stable Diffusion of a few megabytes, with seeded random weights."""

import json
from typing import Any

NOTICE = (
    "No source is set, so this is the built-in miniature Stable Diffusion, with random weights. For a real model, "
    "add source=stable-diffusion-v1-5/stable-diffusion-v1-5 or source=./folder, or set source in modelkiln.toml."
)

CONFIGS: dict[str, dict[str, Any]] = {
    "text_encoder": {
        "architectures": ["CLIPTextModel"],
        "model_type": "clip_text_model",
        "vocab_size": 518,
        "bos_token_id": 516,
        "eos_token_id": 517,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
    },
    "unet": {
        "_class_name": "UNet2DConditionModel",
        "sample_size": 64,
        "block_out_channels": [16, 32, 32],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "layers_per_block": 1,
        "attention_head_dim": 2,
        "cross_attention_dim": 32,
        "norm_num_groups": 4,
    },
    "vae": {
        "_class_name": "AutoencoderKL",
        "sample_size": 512,
        "block_out_channels": [8, 8, 16, 16],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "norm_num_groups": 4,
    },
}
WEIGHTS = {
    "text_encoder": "text_encoder/model.safetensors",
    "unet": "unet/diffusion_pytorch_model.safetensors",
    "vae": "vae/diffusion_pytorch_model.safetensors",
}
_MERGES = ("t h", "th e</w>", "a n", "o f</w>")


def _vocabulary() -> dict[str, int]:
    # Byte-level BPE spells each byte as a printable character.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    merged = [merge.replace(" ", "") for merge in _MERGES]
    tokens = [*letters, *(letter + "</w>" for letter in letters), *merged, "<|startoftext|>", "<|endoftext|>"]
    return {token: index for index, token in enumerate(tokens)}


def text_files() -> dict[str, str]:
    end = "<|endoftext|>"
    documents = {
        "model_index.json": {
            "_class_name": "StableDiffusionPipeline",
            "scheduler": ["diffusers", "DDIMScheduler"],
            "tokenizer": ["transformers", "CLIPTokenizer"],
            "text_encoder": ["transformers", "CLIPTextModel"],
            "unet": ["diffusers", "UNet2DConditionModel"],
            "vae": ["diffusers", "AutoencoderKL"],
            "safety_checker": [None, None],
            "feature_extractor": [None, None],
            "requires_safety_checker": False,
        },
        "scheduler/scheduler_config.json": {
            "_class_name": "DDIMScheduler",
            "clip_sample": False,
            "steps_offset": 1,
        },
        "tokenizer/vocab.json": _vocabulary(),
        "tokenizer/tokenizer_config.json": {
            "tokenizer_class": "CLIPTokenizer",
            "model_max_length": 77,
            "bos_token": "<|startoftext|>",
            **dict.fromkeys(("eos_token", "pad_token", "unk_token"), end),
        },
        **{f"{part}/config.json": config for part, config in CONFIGS.items()},
    }
    merges = "\n".join(["#version: 0.2", *_MERGES]) + "\n"
    return {
        "tokenizer/merges.txt": merges,
        **{name: json.dumps(document, indent=1) for name, document in documents.items()},
    }


def name_on_disk(class_name: str, name: str) -> str | None:
    """Returns the name that published checkpoints give to a module's tensor, or None if they leave it out."""
    if name == "encoder.embed_tokens.weight":  # T5 ties it to `shared`.
        return None
    if class_name == "Qwen3ForCausalLM":
        return f"model.{name}"
    if class_name == "Mistral3ForConditionalGeneration":
        name = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
        return name.replace("lm_head", "language_model.lm_head")
    if class_name == "Qwen2_5_VLForConditionalGeneration":
        return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
    if class_name == "CLIPTextModel":
        return f"text_model.{name}"
    if class_name == "StableDiffusionSafetyChecker" and name.startswith("vision_model."):
        return f"vision_model.{name}"
    return name

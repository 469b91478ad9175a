"""Small configs of the diffusion transformers, their language models and their VAEs.

Attention heads are 16 wide, which is the least that TensorRT fuses.
"""

import json

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
IMAGE_TOKEN = 256 + SPECIAL.index("<|image_pad|>")
LAYERS = (1, 2)

_DECODER = {
    "vocab_size": 518,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_theta": 1e6,
}
QWEN3 = _DECODER | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": True}
MISTRAL = {
    "architectures": ["Mistral3ForConditionalGeneration"],
    "model_type": "mistral3",
    "tie_word_embeddings": False,
    "text_config": _DECODER | {"model_type": "mistral", "sliding_window": None, "dtype": "bfloat16"},
    "vision_config": {
        "model_type": "pixtral",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 16,
        "image_size": 28,
        "patch_size": 14,
    },
}
UMT5 = {
    "architectures": ["UMT5EncoderModel"],
    "model_type": "umt5",
    "vocab_size": 518,
    "d_model": 40,
    "d_ff": 64,
    "d_kv": 16,
    "num_heads": 2,
    "num_layers": 2,
}


def qwen_vl(key_heads):
    text = {key: value for key, value in _DECODER.items() if key != "head_dim"}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": key_heads}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 32}
    return {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "image_token_id": IMAGE_TOKEN,
        "text_config": text | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        "vision_config": tower | {"fullatt_block_indexes": [1], "window_size": 56},
    }


_HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
Z_IMAGE = {
    "_class_name": "ZImageTransformer2DModel",
    "dim": 48,
    "n_layers": 1,
    "n_refiner_layers": 1,
    "n_heads": 3,
    "n_kv_heads": 3,
    "cap_feat_dim": 32,
    "axes_dims": [4, 6, 6],
}
WAN = _HEADS | {
    "_class_name": "WanTransformer3DModel",
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 40,
    "freq_dim": 16,
    "ffn_dim": 48,
    "num_layers": 2,
}
QWEN_IMAGE = _HEADS | {
    "_class_name": "QwenImageTransformer2DModel",
    "in_channels": 16,
    "out_channels": 4,
    "num_layers": 2,
    "joint_attention_dim": 32,
    "axes_dims_rope": [4, 6, 6],
}
FLUX2 = _HEADS | {
    "_class_name": "Flux2Transformer2DModel",
    "in_channels": 16,
    "num_layers": 1,
    "num_single_layers": 1,
    "joint_attention_dim": 32 * len(LAYERS),
    "axes_dims_rope": [4, 4, 4, 4],
}
SD3 = _HEADS | {
    "_class_name": "SD3Transformer2DModel",
    "num_layers": 2,
    "joint_attention_dim": 96,
    "caption_projection_dim": 32,
    "pooled_projection_dim": 48,
    "pos_embed_max_size": 64,
    "dual_attention_layers": [0],
    "qk_norm": "rms_norm",
}
WAN_VAE = {
    "_class_name": "AutoencoderKLWan",
    "base_dim": 4,
    "z_dim": 4,
    "num_res_blocks": 1,
    "latents_mean": [0.1, -0.2, 0.3, 0.0],
    "latents_std": [1.5, 0.8, 2.0, 1.1],
}
WAN_22_VAE = WAN_VAE | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
WAN_22_VAE |= {"decoder_base_dim": 6, "scale_factor_spatial": 16}
QWEN_VAE = WAN_VAE | {"_class_name": "AutoencoderKLQwenImage"}
TINY_VAE = {
    "_class_name": "AutoencoderTiny",
    "encoder_block_out_channels": [8] * 4,
    "decoder_block_out_channels": [8] * 4,
    "num_encoder_blocks": [1] * 4,
    "num_decoder_blocks": [1] * 4,
}

EULER = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0}
UNIPC = {
    "_class_name": "UniPCMultistepScheduler",
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
    "flow_shift": 3.0,
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{% if m.content is string %}{{ m.content }}"
    "{% else %}{{ m.content[0].text[-40:] }}{% endif %}<|im_end|>{% endfor %}"
)


def write_tokenizer(folder, padding_side="right", more=()):
    """Writes one that has a token for each byte. Returns its entry in model_index.json."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens([*SPECIAL, *more])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "Qwen2Tokenizer", "pad_token": SPECIAL[0], "padding_side": padding_side}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return ["transformers", "Qwen2Tokenizer"]


def write_processor(folder):
    folder.mkdir()
    if folder.name == "image_processor":
        config = {"image_processor_type": "CLIPImageProcessor", "size": {"height": 28, "width": 28}}
        config |= {"do_center_crop": False}
    else:
        write_tokenizer(folder)
        config = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56, "max_pixels": 168 * 168}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return ["transformers", "CLIPImageProcessor" if folder.name == "image_processor" else "Qwen2VLProcessor"]

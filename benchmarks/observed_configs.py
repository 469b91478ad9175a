"""Describes the families that are built by observing at their real sizes.

A config with only a class has diffusers' defaults. Those are the published configs of Krea 2, MiniMax H3 and FLUX 3.
None was found for Qwen-Image 2.1. LTX-2's are those of 2.3, as diffusers' script for converting it gives them.
"""

from scale import sized
from support import miniature_transformers as newer
from support import observed_families as small


def _qwen3_vl(width: int, inner: int, layers: int, heads: int, **vision: int) -> dict:
    text = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": 128}
    text |= {"num_attention_heads": heads, "num_key_value_heads": 8}
    text["rope_scaling"] = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    config = {"text_config": text, "vision_config": vision | {"out_hidden_size": width}}
    return config | {"architectures": ["Qwen3VLForConditionalGeneration"], "image_token_id": newer.IMAGE_TOKEN}


def _real(miniature: str, **parts: dict) -> small.Miniature:
    """Returns a miniature's pipeline with its classes' default configs, but for these keys."""
    model = small.MINIATURES[miniature]
    configs = {
        part: (config if part.endswith("scheduler") else {key: config[key] for key in config if key == "_class_name"})
        | parts.get(part, {})
        for part, config in model.parts.items()
        if part != "transformer_ref"
    }
    return sized(model._replace(parts=configs, options={}, call={}), model)


_QWEN3_VL_4B = _qwen3_vl(2560, 9728, 36, 32, depth=24, hidden_size=1024, intermediate_size=4096)
_GEMMA = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "sliding_window": 1024}
_GEMMA |= {"num_attention_heads": 16, "num_key_value_heads": 8}
_LTX2 = dict.fromkeys(
    ("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn"), True
)
_CONNECTORS = {"rope_type": "split", "per_modality_projections": True, "proj_bias": True}
for _stream, _head in (("video", 128), ("audio", 64)):
    _CONNECTORS |= {f"{_stream}_connector_num_attention_heads": 32, f"{_stream}_connector_attention_head_dim": _head}
    _CONNECTORS |= {f"{_stream}_connector_num_layers": 8, f"{_stream}_gated_attn": True}
_LTX2_VAE = {
    **{key: value for key, value in small.LTX2_5["vae"].items() if key.startswith(("upsample", "decoder_"))},
    **{"block_out_channels": [256, 512, 1024, 1024], "layers_per_block": [4, 6, 4, 2, 2]},
    **{"decoder_block_out_channels": [256, 512, 512, 1024], "decoder_layers_per_block": [4, 6, 4, 2, 2]},
    **{"spatial_compression_ratio": 32, "temporal_compression_ratio": 8},
}
_MINIATURES = {
    "Krea 2": "krea2",
    "Qwen-Image 2.1": "qwen_image21",
    "LTX-2.3": "ltx2_5",
    "MiniMax H3": "minimax_h3",
    "FLUX 3 klein": "flux3_distilled",
}
_CHANGES = {
    "krea2": {"text_encoder": _QWEN3_VL_4B | {"architectures": ["Qwen3VLModel"]}},
    "qwen_image21": {"text_encoder": _qwen3_vl(4096, 12288, 36, 32)},
    "ltx2_5": {
        "text_encoder": {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": _GEMMA},
        "transformer": _LTX2 | {"rope_type": "split", "use_prompt_embeddings": False},
        "connectors": _CONNECTORS,
        "vae": _LTX2_VAE,
    },
    "minimax_h3": {
        "text_encoder": _qwen3_vl(5120, 25600, 64, 64),
        "audio_vae": {"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32},
    },
    "flux3_distilled": {"text_encoder": _QWEN3_VL_4B, "transformer": {"flow_map": True}},
}
MODELS = {name: _real(miniature, **_CHANGES[miniature]) for name, miniature in _MINIATURES.items()}
SETTINGS = {name: sized({}, small.settings(miniature, height=32, width=64)) for name, miniature in _MINIATURES.items()}
"""At real size, each is built at its pipeline's default sizes."""

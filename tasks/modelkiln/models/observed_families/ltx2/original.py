"""Reads LTX-2 under its authors' names, which single files and most LoRAs use."""

import json
from typing import Any

from modelkiln.models import loras
from modelkiln.models.files import (
    DENOISER_PREFIXES,
    VAE_PREFIXES,
    Config,
    DiffusersConverter,
    FileFormat,
    Metadata,
    Shapes,
    SourceFile,
)
from modelkiln.models.networks import language, llama_cpp
from modelkiln.models.observed_families.single_files import blocks, denoiser_formats, shape, with_stated_config

DENOISER, CONNECTORS, VOCODER = "LTX2VideoTransformer3DModel", "LTX2TextConnectors", "LTX2Vocoder"
VAE, AUDIO_VAE = "AutoencoderKLLTX2Video", "AutoencoderKLLTX2Audio"
_STATED_KEYS = (
    "rope_type",
    "num_attention_heads",
    "attention_head_dim",
    "audio_num_attention_heads",
    "audio_attention_head_dim",
)


def _shown(shapes: Shapes) -> dict[str, Any]:
    first, config = "transformer_blocks.0", dict[str, Any]()
    for stream in ("", "audio_"):
        config[f"{stream}in_channels"] = shape(shapes, f"{stream}patchify_proj.weight", f"{stream}proj_in.weight")[1]
        config[f"{stream}out_channels"] = shapes[f"{stream}proj_out.weight"][0]
        config[f"{stream}cross_attention_dim"] = shapes[f"{first}.{stream}attn2.to_k.weight"][1]
        config[f"{stream}gated_attn"] = f"{first}.{stream}attn1.to_gate_logits.weight" in shapes
        config[f"{stream}cross_attn_mod"] = shapes[f"{first}.{stream}scale_shift_table"][0] > 6
        config[f"{stream}ff_bias"] = f"{first}.{stream}ff.net.2.bias" in shapes
    if caption := shapes.get("caption_projection.linear_1.weight"):
        config["caption_channels"] = caption[1]
    return config | {
        "num_layers": blocks(shapes, "transformer_blocks"),
        "perturbed_attn": config["gated_attn"],
        "use_prompt_embeddings": bool(caption),
        "use_prompt_adaln_single": not config["cross_attn_mod"] or bool(blocks(shapes, "prompt_adaln")),
        "use_keyframes_abs_pos_embedding": "keyframes_abs_pos_embedding" in shapes,
    }


def _metadata(file: SourceFile, _: Shapes) -> Metadata:
    """Reads those keys of its authors' config that no shape shows."""
    document = json.loads(file.metadata.get("config", "{}"))
    stated = document.get("transformer") if isinstance(document, dict) else None
    keys = [key for key in _STATED_KEYS if isinstance(stated, dict) and key in stated]
    return Metadata({"transformer": {key: document["transformer"][key] for key in keys}})


def _convert_vae(tensors: dict[str, Any], config: Config) -> Any:
    """diffusers' converter lacks the fourth stage, which the decoder has from 2.3 on."""
    named = DiffusersConverter(VAE)(tensors, config)
    return {
        name.replace("up_blocks.7", "up_blocks.3.upsamplers.0").replace("up_blocks.8", "up_blocks.3"): tensor
        for name, tensor in named.items()
    }


def _infer_upsampler(shapes: Shapes) -> dict[str, Any]:
    width, channels, *kernel = shapes["initial_conv.weight"]
    rows, _, *resampling = shape(shapes, "upsampler.conv.weight", "upsampler.0.weight")
    return {
        "in_channels": channels,
        "mid_channels": width,
        "dims": len(kernel),
        "num_blocks_per_stage": blocks(shapes, "res_blocks"),
        "use_rational_resampler": "upsampler.conv.weight" in shapes,
        "temporal_upsample": len(resampling) == 3,
        "rational_spatial_scale": 2.0 if rows == 4 * width else 1.5,
    }


_STREAMS = ("video", "audio")
_CONNECTOR_NAMES = (
    (r"^.*\b(video|audio)_embeddings_connector\.", r"\1_connector."),
    ("transformer_1d_blocks", "transformer_blocks"),
    ("aggregate_embed", "text_proj_in"),
    (r"\.([qk])_norm\.", r".norm_\1."),
)
_VOCODER_NAMES = (
    (r"\bups\.", "upsamplers."),
    (r"\bresblocks\.", "resnets."),
    (r"\bconv_pre\.", "conv_in."),
    (r"\b(conv|act)_post\.", r"\1_out."),
    (r"\bdownsample\.lowpass\.", "downsample."),
)
_IN_DENOISER = tuple(f"{prefix}{stream}_embeddings_connector." for prefix in DENOISER_PREFIXES for stream in _STREAMS)
_STATISTICS = "per_channel_statistics.*"
_ORIGINAL, _RENAMED = denoiser_formats(
    DENOISER,
    ("audio_patchify_proj.weight", "av_cross_attn_video_a2v_gate.linear.weight"),
    _shown,
    {"rope_type": "split"},
    renames=((r"^((audio_)?prompt_adaln)_single\.", r"\1."),),
    read_metadata=_metadata,
    safe_to_ignore=lambda _: ("*_embeddings_connector.*",),
)
# Gemma's file may have its tokenizer, its towers for pictures and sound, and the connectors' first layer.
_BESIDE_GEMMA = ("spiece_model", "tokenizer_json", "hf_asset__*", "vision_model.*", "*_projector.*", "*_projection.*")
_GEMMA = with_stated_config(
    "text_encoder",
    "Gemma3ForConditionalGeneration",
    language.comfy_prefixes("gemma3_12b"),
    f"model.{language.GEMMA_NORM}",
    renames=((r"^model\.(layers|embed_tokens|norm)\.", r"model.language_model.\1."),),
    safe_to_ignore=lambda _: _BESIDE_GEMMA,
)
FORMATS = (
    _ORIGINAL,
    _RENAMED,
    with_stated_config(
        "vae",
        VAE,
        VAE_PREFIXES,
        "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight",
        convert=_convert_vae,
        safe_to_ignore=lambda _: (_STATISTICS,),
    ),
    with_stated_config(
        "audio_vae",
        AUDIO_VAE,
        ("audio_vae.", ""),
        "decoder.mid.block_1.conv1.conv.weight",
        convert=DiffusersConverter(AUDIO_VAE),
        safe_to_ignore=lambda _: (_STATISTICS,),
    ),
    *(
        with_stated_config("vocoder", name, ("vocoder.",), f"{generator}conv_pre.weight", renames=_VOCODER_NAMES)
        for name, generator in ((f"{VOCODER}WithBWE", "bwe_generator."), (VOCODER, ""))
    ),
    *(
        with_stated_config(
            "connectors",
            CONNECTORS,
            ("text_embedding_projection.",),
            f"{stream}aggregate_embed.weight",
            renames=_CONNECTOR_NAMES,
            also=_IN_DENOISER,
        )
        for stream in ("", "video_")
    ),
    _GEMMA,
    _GEMMA._replace(markers=(f"model.language_model.{language.GEMMA_NORM}",)),
    _GEMMA._replace(markers=(f"language_model.model.{language.GEMMA_NORM}",)),
    llama_cpp.variant_of(
        _GEMMA, ("gemma3",), llama_cpp.decoder_names("model.language_model.", "pre_feedforward_layernorm")
    ),
    FileFormat(
        "latent_upsampler",
        "LTX2LatentUpsamplerModel",
        ("",),
        ("post_upsample_res_blocks.0.conv1.weight",),
        _infer_upsampler,
    ),
)

_EMBEDDERS = {
    f"{stream}{original}": f"{stream}{renamed}"
    for stream in ("", "audio_")
    for original, renamed in (("adaln_single", "time_embed"), ("prompt_adaln_single", "prompt_adaln"))
}
_EMBEDDERS |= {f"av_ca_{name}_scale_shift_adaln_single": f"av_cross_attn_{name}_scale_shift" for name in _STREAMS}
_EMBEDDERS |= {"av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate"}
_EMBEDDERS |= {"av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate"}
_ENDS = {
    f"{original}_{layer}": f"{renamed}_{layer}"
    for original, renamed in _EMBEDDERS.items()
    for layer in ("linear", "emb_timestep_embedder_linear_1", "emb_timestep_embedder_linear_2")
}
_ENDS |= {"patchify_proj": "proj_in", "audio_patchify_proj": "audio_proj_in"}
_ROOTS = ("proj_out", "audio_proj_out", "caption_projection", "audio_caption_projection")
_BLOCKS: dict[str, tuple[str, loras.Modules]] = {"transformer_blocks": ("transformer_blocks", {})}
_PROJECTIONS = {f"{stream}aggregate_embed": f"{stream}text_proj_in" for stream in ("", "video_", "audio_")}
_CONNECTOR_BLOCKS: dict[str, tuple[str, loras.Modules]] = {
    f"{stream}_embeddings_connector_transformer_1d_blocks": (f"{stream}_connector_transformer_blocks", {})
    for stream in _STREAMS
}
LORAS = (
    loras.by_layer_names("transformer", "LTX2Pipeline", _BLOCKS, _ENDS, *_ROOTS),
    loras.by_layer_names("connectors", "LTX2Pipeline", _CONNECTOR_BLOCKS, _PROJECTIONS)._replace(
        labels=("connectors", "text_embedding_projection")
    ),
)

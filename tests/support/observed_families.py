"""Miniatures of the families that are built by observing, and the calls of diffusers that they must match."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import diffusers
import numpy as np
import torch
import transformers
from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference
from diffusers.pipelines.ltx2 import utils as ltx2

from modelkiln.models.files import class_in
from modelkiln.models.processors import without_video
from modelkiln.runtime.any_pipeline import products_of
from modelkiln.util.arrays import to_numpy
from support import any_pipelines, miniatures
from support import miniature_transformers as newer
from support.any_pipelines import WIDTH, seeded

_HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
_SHIFTING = newer.EULER | {"use_dynamic_shifting": True}


def qwen3_vl(layers, width=WIDTH):
    config = any_pipelines.QWEN3_VL | {"architectures": ["Qwen3VLForConditionalGeneration"]}
    config["text_config"] = config["text_config"] | {"num_hidden_layers": layers, "hidden_size": width}
    config["vision_config"] = config["vision_config"] | {"out_hidden_size": width}
    return config | {"image_token_id": 256 + newer.SPECIAL.index("<|image_pad|>")}


def _latents(channels):
    return {"latents_mean": [0.1] * channels, "latents_std": [1.5] * channels}


QWEN_IMAGE21 = {
    "text_encoder": qwen3_vl(2),
    "transformer": {"_class_name": "QwenImage21Transformer2DModel", **_HEADS, "num_layers": 2, "context_in_dim": WIDTH}
    | {"in_channels": 8, "out_channels": 8, "axes_dims_rope": [4, 6, 6]},
    "vae": {"_class_name": "AutoencoderKLQwenImage21", "base_dim": 4, "decoder_base_dim": 4, "z_dim": 8, **_latents(8)}
    | {"dim_mult": [1, 1, 2, 2, 2], "num_res_blocks": 1},
    "scheduler": _SHIFTING,
}
FLUX3 = {
    "text_encoder": qwen3_vl(2),
    "transformer": {"_class_name": "Flux3Transformer2DModel", **_HEADS, "num_layers": 1, "num_single_layers": 1}
    | {"in_channels": 16, "cond_in_channels": 16, "joint_attention_dim": 2 * WIDTH, "axes_dims_rope": [4] * 4},
    "vae": miniatures.VAE | {"_class_name": "AutoencoderKLFlux2", "latent_channels": 4},
}
_STREAMS = {f"{stream}_connector_{key}": value for stream in ("video", "audio") for key, value in _HEADS.items()}
_STREAMS |= {f"{stream}_connector_num_layers": 1 for stream in ("video", "audio")}
_STREAMS |= {f"{stream}_connector_num_learnable_registers": 8 for stream in ("video", "audio")}
_GEMMA = any_pipelines.GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {key: value for key, value in _GEMMA.items() if key != "architectures"}
_SOUND = {"hidden_channels": 8, "upsample_kernel_sizes": [4, 4], "upsample_factors": [2, 2], "in_channels": 16}
_SOUND |= {"resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
LTX2 = {
    "text_encoder": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": _GEMMA,
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    },
    "connectors": {"_class_name": "LTX2TextConnectors", "caption_channels": WIDTH, "text_proj_in_factor": 3, **_STREAMS}
    | {"rope_type": "split"},
    "transformer": {"_class_name": "LTX2VideoTransformer3DModel", **_HEADS, "num_layers": 1, "rope_type": "split"}
    | {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": WIDTH}
    | {"audio_in_channels": 8, "audio_out_channels": 8, "audio_num_attention_heads": 2}
    | {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 16},
    "vae": {"_class_name": "AutoencoderKLLTX2Video", "latent_channels": 4, "decoder_causal": False, "patch_size": 2}
    | {"block_out_channels": [8, 16, 32, 64], "decoder_block_out_channels": [8, 16, 32]}
    | {"spatial_compression_ratio": 16, "temporal_compression_ratio": 8}
    | {"layers_per_block": [1] * 5, "decoder_layers_per_block": [1] * 4},
    "audio_vae": {"_class_name": "AutoencoderKLLTX2Audio", "base_channels": 8, "ch_mult": [1, 1, 1], "mel_bins": 8}
    | {"num_res_blocks": 1, "latent_channels": 4},
    "vocoder": {"_class_name": "LTX2Vocoder", **_SOUND},
    "scheduler": _SHIFTING | {"shift": 1.0, "shift_terminal": 0.1},
}
_WIDER_SOUND = _SOUND | {f"bwe_{key}": value for key, value in _SOUND.items()} | {"num_mel_channels": 8}
_WIDER_SOUND |= {"filter_length": 8, "window_length": 8, "hop_length": 2, "output_sampling_rate": 32000}
LTX2_5 = LTX2 | {
    "text_encoder": {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "text_config": _GEMMA | {"global_head_dim": 16},
    },
    "connectors": LTX2["connectors"]
    | {"per_modality_projections": True, "video_hidden_dim": 32, "audio_hidden_dim": 16, "proj_bias": True}
    | {"audio_connector_attention_head_dim": 8, "video_gated_attn": True, "audio_gated_attn": True},
    "transformer": LTX2["transformer"]
    | dict.fromkeys(("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod"), True)
    | {"perturbed_attn": True, "use_prompt_embeddings": False, "ff_bias": False}
    | {"use_keyframes_abs_pos_embedding": True},
    "vae": LTX2["vae"]
    | {"decoder_block_out_channels": [8, 16, 16, 32], "decoder_layers_per_block": [1] * 5}
    | {"decoder_spatio_temporal_scaling": [True] * 4, "decoder_inject_noise": [False] * 5}
    | {"upsample_type": ["spatiotemporal", "spatiotemporal", "temporal", "spatial"], "upsample_factor": [2, 2, 1, 2]}
    | {"upsample_residual": [False] * 4, "decoder_spatial_padding_mode": "zeros"},
    "vocoder": {"_class_name": "LTX2VocoderWithBWE", **_WIDER_SOUND},
    "scheduler": newer.EULER | {"shift": 1.0},
}
UPSAMPLER = {"_class_name": "LTX2LatentUpsamplerModel", "in_channels": 4, "mid_channels": 32, "num_blocks_per_stage": 1}
_MINIMAX = {"_class_name": "MiniMaxH3Transformer3DModel", **_HEADS, "hidden_size": 24, "num_layers": 2, "ffn_dim": 16}
_MINIMAX |= {"num_refiner_layers": 1, "in_channels": 4, "audio_in_channels": 4, "text_dim": WIDTH, "rope_freq_dim": 2}
_MINIMAX |= {"freq_dim": 8, "time_embed_hidden_dim": 16, "time_embed_dim": 12}
MINIMAX_H3 = {
    "text_encoder": qwen3_vl(51),
    "transformer": _MINIMAX,
    "transformer_ref": _MINIMAX,
    "vae": {"_class_name": "AutoencoderKLMiniMaxH3", "latent_channels": 4, **_latents(4), "norm_num_groups": 2}
    | {"block_out_channels": [4, 8, 8, 8], "layers_per_block": 1, "spatial_downsample_factors": [2] * 4}
    | {"temporal_downsample_factors": [1, 2, 2, 1], "decoder_num_layers": 1, "decoder_num_attention_heads": 2}
    | {"decoder_attention_head_dim": 16},
    "audio_vae": {"_class_name": "AutoencoderKLMiniMaxH3Audio", "latent_channels": 4, **_latents(4), "latent_dim": 8}
    | {"encoder_dim": 2, "encoder_rates": [2, 2], "num_attention_heads": 2, "decoder_dim": 8, "decoder_rates": [2, 2]}
    | {"decoder_kernel_sizes": [4, 4], "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]]}
    | {"sampling_rate": 8000},
    "scheduler": {"_class_name": "MiniMaxH3Scheduler", "shift": 12.0},
    "audio_scheduler": {"_class_name": "MiniMaxH3Scheduler", "shift": 3.0},
}


class Miniature(NamedTuple):
    pipeline: str
    parts: Mapping
    texts: Mapping[str, bool]
    """Each of these parts is a processor, or else a tokenizer."""
    options: Mapping = {}
    call: Mapping = {}
    """Diffusers' defaults for these arguments suit only the real size."""


_KREA2 = any_pipelines.MINIATURES["krea2"]
_TOKENIZER, _FLUX3_LAYERS = {"tokenizer": False}, {"text_encoder_out_layers": [1, 2]}
_FLOW_MAP = FLUX3 | {"transformer": FLUX3["transformer"] | {"flow_map": True}}
MINIATURES = {
    "krea2": Miniature("Krea2Pipeline", _KREA2.parts, _TOKENIZER, _KREA2.options),
    "krea2_turbo": Miniature("Krea2Pipeline", _KREA2.parts, _TOKENIZER, {**_KREA2.options, "is_distilled": True}),
    "qwen_image21": Miniature("QwenImage21Pipeline", QWEN_IMAGE21, {"processor": True}, {}, {"output_resolution": 64}),
    "ltx2": Miniature("LTX2Pipeline", LTX2, _TOKENIZER, {}, {"spatio_temporal_guidance_blocks": [0]}),
    "ltx2_5": Miniature("LTX2Pipeline", LTX2_5, _TOKENIZER),
    "minimax_h3": Miniature(
        "MiniMaxH3ModularPipeline", MINIMAX_H3, {**_TOKENIZER, "processor": True}, {"reference_image_short_edge": 64}
    ),
    "flux3": Miniature("Flux3ModularPipeline", FLUX3, {"tokenizer": True}, {}, _FLUX3_LAYERS),
    "flux3_distilled": Miniature("Flux3DistilledModularPipeline", _FLOW_MAP, {"tokenizer": True}, {}, _FLUX3_LAYERS),
}


def write_index(folder, miniature, configs=None):
    """Writes all of a pipeline but its networks' weights."""
    folder.mkdir(exist_ok=True)
    index = {"_class_name": miniature.pipeline, **miniature.options}
    for part, config in (configs or miniature.parts).items():
        index[part] = ["diffusers" if "_class_name" in config else "transformers", class_in(config)]
        if part.endswith("scheduler"):
            seeded(config).save_pretrained(folder / part)
    for part, is_processor in miniature.texts.items():
        index[part] = newer.write_tokenizer(folder / part, more=["<|video_pad|>"])
        if is_processor:
            config = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
            config["size"] = {"shortest_edge": 32**2, "longest_edge": 4096**2}
            (folder / part / "preprocessor_config.json").write_text(json.dumps(config), encoding="utf-8")
            index[part] = ["transformers", "Qwen3VLProcessor"]
    (folder / "model_index.json").write_text(json.dumps(index), encoding="utf-8")


def seeded_part(name, part):
    configs = MINIATURES[name].parts
    module = seeded(configs[part], list(configs).index(part))
    if hasattr(module, "mel_stft"):
        # A real filter bank has no negative entry. Sums that cancel would have their rounding magnified by a logarithm.
        module.mel_stft.mel_basis.abs_()
    return module


def write(folder, name):
    write_index(folder, MINIATURES[name])
    for part in MINIATURES[name].parts:
        seeded_part(name, part).save_pretrained(folder / part)
    if name == "ltx2_5":
        seeded(UPSAMPLER).save_pretrained(folder / "latent_upsampler")
    return folder


def theirs(folder, pipeline=None, **replacements):
    """Returns diffusers' pipeline of the parts as their libraries load them. Its own loader would need torchvision."""
    index = json.loads((folder / "model_index.json").read_text(encoding="utf-8"))
    kind, parts, options = getattr(diffusers, pipeline or index["_class_name"]), {}, {}
    for part, entry in index.items():
        if isinstance(entry, list) and entry[0] in ("diffusers", "transformers"):
            found = getattr(diffusers if entry[0] == "diffusers" else transformers, entry[1])
            parts[part] = (without_video(found) if "Processor" in entry[1] else found).from_pretrained(folder / part)
        elif part[0] != "_":
            options[part] = entry
    if issubclass(kind, diffusers.DiffusionPipeline):
        pipe = kind(**parts | replacements, **options)
    else:
        blocks = getattr(diffusers, kind.default_blocks_name)()
        if "prompt_upsampler" not in parts:
            blocks.sub_blocks.pop("prompt_upsampler", None)
        pipe = kind(blocks)
        pipe.update_components(**parts | replacements, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def made(pipe, **arguments):
    """Returns each thing that a pipeline makes as an array."""
    result = pipe(**{"generator": torch.Generator().manual_seed(7), "output_type": "np"} | arguments)
    return {name: np.asarray(to_numpy(product)) for name, product in products_of(result).items()}


def assert_alike(ours, expected):
    assert ours.keys() == expected.keys()
    for name in expected:
        print(name, found := any_pipelines.decibels(ours[name], expected[name]))
        assert found >= 60


DISTILLED_LTX2 = {"sigmas": ltx2.DISTILLED_SIGMA_VALUES}
for _stream in ("", "audio_"):
    DISTILLED_LTX2 |= {f"{_stream}guidance_scale": 1, f"{_stream}modality_scale": 1}
    DISTILLED_LTX2 |= {f"{_stream}stg_scale": 0, f"{_stream}guidance_rescale": 0}


def in_two_passes(pipe, folder):
    """Returns a function that draws with LTX-2 and its upsampler, as diffusers' manual does."""
    upsampler = diffusers.LTX2LatentUpsamplerModel.from_pretrained(folder / "latent_upsampler")
    upsampling = diffusers.LTX2LatentUpsamplePipeline(pipe.vae, upsampler)

    def draw(height, width, output_type, **arguments):
        video, sound = pipe(height=height // 2, width=width // 2, output_type="latent", return_dict=False, **arguments)
        (video,) = upsampling(latents=video, output_type="latent", return_dict=False)
        sigmas = ltx2.STAGE_2_DISTILLED_SIGMA_VALUES
        arguments |= {"latents": video, "audio_latents": sound, "sigmas": sigmas, "noise_scale": sigmas[0]}
        return pipe(height=height, width=width, output_type=output_type, **arguments)

    return draw


def with_references(pipe):
    return lambda image, **arguments: pipe(references=[MiniMaxH3ImageReference(image)], **arguments)


_TOKENS, _LTX2_FRAMES = 256, 25


def settings(name, **more):
    """Returns the settings that a miniature is built with."""
    usual = {"backend": "onnxruntime", "sequence_length": _TOKENS, "call": dict(MINIATURES[name].call)}
    return usual | ({"frames": _LTX2_FRAMES} if name.startswith("ltx2") else {}) | more


def call_for_diffusers(name):
    """Returns the arguments with which diffusers does what those settings and the miniature's family say."""
    arguments = dict(MINIATURES[name].call)
    arguments |= {"max_sequence_length": _TOKENS} if name.startswith(("krea2", "ltx2", "flux3")) else {}
    arguments |= {"num_frames": _LTX2_FRAMES} if name.startswith("ltx2") else {}
    arguments |= {"num_frames": 124} if name == "minimax_h3" else {}
    arguments |= {"num_inference_steps": 8, "guidance_scale": 0} if name == "krea2_turbo" else {}
    return arguments | (DISTILLED_LTX2 if name == "ltx2_5" else {})

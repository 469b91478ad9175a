"""Miniatures of pipelines that have no family, saved by diffusers itself."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from modelkiln.models import miniature
from modelkiln.util.seeding import seeded_values
from support import miniature_transformers as newer
from support import miniatures, vocabularies

WIDTH = 32
"""Every text encoder here is this wide."""
T5 = {"architectures": ["T5EncoderModel"], "vocab_size": 2000, "d_model": WIDTH, "d_ff": 40, "d_kv": 8, "num_heads": 2}
T5 |= {"num_layers": 1, "feed_forward_proj": "gated-gelu"}
UMT5 = T5 | {"architectures": ["UMT5EncoderModel"]}
_DECODER = {"vocab_size": 518, "hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 16}
_DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}
GEMMA = _DECODER | {"architectures": ["Gemma2Model"], "sliding_window": 8}
CLIP = miniature.CONFIGS["text_encoder"] | {"num_hidden_layers": 1}
VAE = miniatures.VAE
_HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
_FOUR = [8] * 4
_LIKE_FLUX = _HEADS | {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": WIDTH}
_LIKE_FLUX |= {"axes_dims_rope": [4, 6, 6]}
_LIKE_PIXART = _HEADS | {"sample_size": 4, "num_layers": 1, "caption_channels": WIDTH, "cross_attention_dim": 32}
_LIKE_PIXART |= {"in_channels": 4, "out_channels": 8, "patch_size": 2, "attention_bias": True}
_LIKE_PIXART |= {"norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000}
_LIKE_SANA = _HEADS | {"in_channels": 4, "out_channels": 4, "num_layers": 1, "caption_channels": WIDTH}
_LIKE_SANA |= {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32}
_LIKE_WAN = newer.WAN | {"text_dim": WIDTH, "num_layers": 1}
_SHIFTED_VAE = VAE | {"shift_factor": 0.1}
DDIM = {"_class_name": "DDIMScheduler", "clip_sample": False}
_SHIFTING = newer.EULER | {"use_dynamic_shifting": True}
_UNBINNED = {"use_resolution_binning": False}


def _class(name, *configs, **more):
    return {key: value for config in (*configs, more) for key, value in config.items()} | {"_class_name": name}


DC_AE = _class(
    "AutoencoderDC",
    {f"{side}_block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] for side in ("encoder", "decoder")},
    {f"{side}_block_out_channels": _FOUR for side in ("encoder", "decoder")},
    {f"{side}_qkv_multiscales": [[], [], [], [3]] for side in ("encoder", "decoder")},
    {f"{side}_layers_per_block": [1] * 4 for side in ("encoder", "decoder")},
    latent_channels=4,
    attention_head_dim=2,
    upsample_block_type="interpolate",
    downsample_block_type="conv",
)
LTX_VAE = _class(
    "AutoencoderKLLTXVideo",
    dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), _FOUR),
    dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1,) * 5),
    latent_channels=8,
    patch_size=2,
)
LTX = _class("LTXVideoTransformer3DModel", _HEADS, in_channels=8, out_channels=8, cross_attention_dim=32, num_layers=1)
LTX |= {"caption_channels": WIDTH}
COG_VAE = _class(
    "AutoencoderKLCogVideoX", block_out_channels=_FOUR, latent_channels=4, layers_per_block=1, norm_num_groups=2
)
COG = _class("CogVideoXTransformer3DModel", _HEADS, in_channels=4, out_channels=4, time_embed_dim=8, num_layers=1)
COG |= {"text_embed_dim": WIDTH, "sample_width": 4, "sample_height": 4, "sample_frames": 9, "max_text_seq_length": 48}


class Miniature(NamedTuple):
    pipeline: str
    parts: dict
    settings: Mapping = {}
    """These are modelkiln's settings, besides a height of 32 and a width of 48 if the pipeline takes a size."""
    options: Mapping = {}
    is_modular: bool = False


def _with(encoder, denoiser, vae=VAE, scheduler=newer.EULER, **more):
    return {"text_encoder": encoder, "transformer": denoiser, "vae": vae, "scheduler": scheduler, **more}


_SHORT, _VIDEO = {"sequence_length": 48}, {"sequence_length": 48, "frames": 9}
_KREA = _class(
    "Krea2Transformer2DModel",
    _HEADS,
    {"in_channels": 16, "num_layers": 1, "num_key_value_heads": 1, "intermediate_size": 32, "timestep_embed_dim": 8},
    {"text_hidden_dim": WIDTH, "num_text_layers": 2, "text_num_attention_heads": 2, "text_num_key_value_heads": 1},
    {"text_intermediate_size": 16, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1},
    axes_dims_rope=[4, 6, 6],
)
QWEN3_VL = {
    "architectures": ["Qwen3VLModel"],
    "text_config": _DECODER | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH},
}
QWEN3_VL["vision_config"] |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
MINIATURES = {
    "chroma": Miniature(
        "ChromaPipeline",
        _with(
            T5,
            _class("ChromaTransformer2DModel", _LIKE_FLUX, approximator_hidden_dim=32, approximator_layers=1),
            _SHIFTED_VAE,
        ),
        _SHORT,
    ),
    "pixart": Miniature(
        "PixArtSigmaPipeline",
        _with(T5, _class("PixArtTransformer2DModel", _LIKE_PIXART), scheduler=DDIM),
        _SHORT | {"call": _UNBINNED | {"clean_caption": False}},
    ),
    "sana": Miniature(
        "SanaPipeline",
        _with(GEMMA, _class("SanaTransformer2DModel", _LIKE_SANA, patch_size=1, sample_size=4), DC_AE),
        _SHORT | {"height": 32, "width": 64, "call": _UNBINNED | {"complex_human_instruction": ["Draw: "]}},
    ),
    "ltx": Miniature("LTXPipeline", _with(T5, LTX, LTX_VAE, _SHIFTING), _VIDEO | {"width": 64}),
    "ltx_from_picture": Miniature(
        "LTXImageToVideoPipeline", _with(T5, LTX, LTX_VAE, _SHIFTING), _VIDEO | {"width": 64}
    ),
    "hunyuan_video": Miniature(
        "HunyuanVideoPipeline",
        _with(
            _DECODER | {"architectures": ["LlamaModel"]},
            _class(
                "HunyuanVideoTransformer3DModel",
                _HEADS,
                {"in_channels": 4, "out_channels": 4, "num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1},
                {"text_embed_dim": WIDTH, "pooled_projection_dim": WIDTH, "rope_axes_dim": [4, 6, 6]},
            ),
            _class("AutoencoderKLHunyuanVideo", latent_channels=4, block_out_channels=_FOUR, layers_per_block=1)
            | {"norm_num_groups": 4},
            text_encoder_2=CLIP,
        ),
        _VIDEO | {"call": {"prompt_template": {"template": "Film: {}", "crop_start": 3}}},
    ),
    "cogvideox": Miniature("CogVideoXPipeline", _with(T5, COG, COG_VAE, DDIM), _VIDEO),
    "cogvideox_5b": Miniature(
        "CogVideoXPipeline", _with(T5, COG | {"use_rotary_positional_embeddings": True}, COG_VAE, DDIM), _VIDEO
    ),
    "stable_audio": Miniature(
        "StableAudioPipeline",
        _with(
            T5,
            _class(
                "StableAudioDiTModel",
                _HEADS,
                {"sample_size": 64, "in_channels": 4, "out_channels": 4, "num_layers": 1, "time_proj_dim": 8},
                {"num_key_value_attention_heads": 1, "global_states_input_dim": 32},
                dict.fromkeys(("cross_attention_dim", "cross_attention_input_dim"), 16),
            ),
            _class(
                "AutoencoderOobleck",
                {"encoder_hidden_size": 8, "downsampling_ratios": [2, 4], "channel_multiples": [1, 2]},
                {"decoder_channels": 4, "decoder_input_channels": 4, "sampling_rate": 8000},
            ),
            _class("EDMDPMSolverMultistepScheduler", prediction_type="v_prediction"),
            projection_model=_class(
                "stable_audio.StableAudioProjectionModel", text_encoder_dim=WIDTH, conditioning_dim=16, min_value=0
            )
            | {"max_value": 32},
        ),
    ),
    "aura_flow": Miniature(
        "AuraFlowPipeline",
        _with(
            UMT5,
            _class(
                "AuraFlowTransformer2DModel",
                _HEADS,
                {"sample_size": 4, "num_mmdit_layers": 1, "num_single_dit_layers": 1, "pos_embed_max_size": 256},
                {"caption_projection_dim": 32, "joint_attention_dim": WIDTH},
            ),
        ),
        _SHORT,
    ),
    "cogview3": Miniature(
        "CogView3PlusPipeline",
        _with(
            T5,
            _class("CogView3PlusTransformer2DModel", _HEADS, in_channels=4, out_channels=4, num_layers=1)
            | {"text_embed_dim": WIDTH, "time_embed_dim": 8, "condition_dim": 4, "pos_embed_max_size": 16},
            scheduler=_class("CogVideoXDDIMScheduler"),
        ),
        _SHORT,
    ),
    "cogview4": Miniature(
        "CogView4Pipeline",
        _with(
            _DECODER | {"architectures": ["GlmModel"]},
            _class("CogView4Transformer2DModel", _HEADS, in_channels=4, out_channels=4, num_layers=1)
            | {"text_embed_dim": WIDTH, "time_embed_dim": 8, "condition_dim": 4},
            scheduler=_SHIFTING | {"time_shift_type": "linear"},
        ),
        _SHORT | {"call": {"negative_prompt": "blurred"}},
    ),
    "latte": Miniature(
        "LattePipeline",
        _with(T5, _class("LatteTransformer3DModel", _LIKE_PIXART, video_length=2), scheduler=DDIM),
        {"call": {"video_length": 2, "clean_caption": False}},
    ),
    "lumina": Miniature(
        "LuminaPipeline",
        _with(
            _DECODER | {"architectures": ["GemmaModel"]},
            _class("LuminaNextDiT2DModel", sample_size=4, hidden_size=32, num_layers=1, num_attention_heads=2)
            | {"num_kv_heads": 1, "multiple_of": 16, "cross_attention_dim": WIDTH},
        ),
        _SHORT | {"call": {"clean_caption": False, "negative_prompt": "blurred"}},
    ),
    "bria": Miniature(
        "BriaPipeline",
        _with(T5, _class("BriaTransformer2DModel", _LIKE_FLUX, pooled_projection_dim=None), _SHIFTED_VAE),
        _SHORT,
    ),
    "ovis": Miniature(
        "OvisImagePipeline",
        _with(
            _DECODER | {"architectures": ["Qwen3Model"]},
            _class("OvisImageTransformer2DModel", _LIKE_FLUX, out_channels=16),
            _SHIFTED_VAE,
        ),
    ),
    "krea2": Miniature(
        "Krea2Pipeline",
        _with(QWEN3_VL, _KREA, newer.QWEN_VAE, _SHIFTING),
        {"sequence_length": 256},
        {"text_encoder_select_layers": [1, 2]},
    ),
    "wan_vace": Miniature(
        "WanVACEPipeline",
        _with(
            UMT5,
            _class("WanVACETransformer3DModel", _LIKE_WAN, num_layers=2, vace_layers=[0], vace_in_channels=72),
            newer.WAN_VAE,
            newer.UNIPC,
        ),
        _VIDEO,
    ),
    "skyreels": Miniature(
        "SkyReelsV2Pipeline",
        _with(UMT5, _class("SkyReelsV2Transformer3DModel", _LIKE_WAN), newer.WAN_VAE, newer.UNIPC),
        _VIDEO,
    ),
    "stable_video": Miniature(
        "StableVideoDiffusionPipeline",
        {
            "unet": _class(
                "UNetSpatioTemporalConditionModel",
                {"block_out_channels": [32, 32], "layers_per_block": 1, "num_attention_heads": 2, "sample_size": 4},
                {"down_block_types": ["CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"]},
                {"up_block_types": ["UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"]},
                {"cross_attention_dim": 16, "projection_class_embeddings_input_dim": 24, "addition_time_embed_dim": 8},
            ),
            "vae": _class(
                "AutoencoderKLTemporalDecoder", block_out_channels=[32] * 3, down_block_types=["DownEncoderBlock2D"] * 3
            ),
            "image_encoder": miniatures.VISION
            | {
                "architectures": ["CLIPVisionModelWithProjection"],
                "projection_dim": 16,
                "image_size": 224,
                "patch_size": 56,
            },
            "scheduler": _class("EulerDiscreteScheduler", prediction_type="v_prediction", timestep_type="continuous"),
        },
        {"frames": 3},
    ),
    "dit": Miniature(
        "DiTPipeline",
        {
            "transformer": _class("DiTTransformer2DModel", _HEADS, sample_size=4, num_layers=1, out_channels=8),
            "vae": VAE,
            "scheduler": DDIM,
        },
        {"call": {"class_labels": [7]}},
    ),
    "kandinsky3": Miniature(
        "Kandinsky3Pipeline",
        {
            "text_encoder": T5,
            "unet": _class("Kandinsky3UNet", time_embedding_dim=8, groups=2, attention_head_dim=8, layers_per_block=3)
            | {"block_out_channels": [32, 32], "cross_attention_dim": 8, "encoder_hid_dim": WIDTH},
            "movq": _class("VQModel", {key: VAE[key] for key in ("down_block_types", "up_block_types")})
            | {"block_out_channels": [32] * 4, "latent_channels": 4, "num_vq_embeddings": 8, "norm_type": "spatial"},
            "scheduler": DDIM,
        },
        {"height": 64, "width": 128},
    ),
    "modular_ltx": Miniature(
        "LTXModularPipeline", _with(T5, LTX, LTX_VAE, _SHIFTING), _VIDEO | {"width": 64}, {}, True
    ),
    "modular_wan": Miniature(
        "WanModularPipeline", _with(UMT5, _LIKE_WAN, newer.WAN_VAE, newer.UNIPC), _VIDEO, {}, True
    ),
    "modular_flux": Miniature(
        "FluxModularPipeline",
        _with(
            CLIP,
            _class("FluxTransformer2DModel", _LIKE_FLUX, pooled_projection_dim=WIDTH),
            _SHIFTED_VAE,
            text_encoder_2=T5,
        ),
        _SHORT,
        is_modular=True,
    ),
}


# Its attention selects the prompt's tokens by their mask.
MOCHI = Miniature(
    "MochiPipeline",
    _with(
        T5,
        _class("MochiTransformer3DModel", _HEADS, num_layers=2, pooled_projection_dim=16, text_embed_dim=WIDTH),
        _class("AutoencoderKLMochi", layers_per_block=[1] * 5)
        | dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (32,) * 4),
    ),
    _SHORT | {"frames": 7},
)
ALL = MINIATURES | {"mochi": MOCHI}


def seeded(config, seed=0):
    """Returns the library's model for a config, with seeded values in all that a checkpoint holds."""
    if name := config.get("_class_name"):
        package, _, name = name.rpartition(".")
        kind = getattr(getattr(diffusers.pipelines, package) if package else diffusers, name)
        model = kind.from_config(config | {"_class_name": name})
    else:
        kind = getattr(transformers, config["architectures"][0])
        model = kind(kind.config_class.from_dict(json.loads(json.dumps(config))))
    for name, tensor in model.state_dict().items() if isinstance(model, torch.nn.Module) else ():
        if tensor.is_floating_point():
            tensor.copy_(torch.as_tensor(seeded_values(name, tuple(tensor.shape), seed)) + name.endswith("_std"))
    return model.eval() if isinstance(model, torch.nn.Module) else model


def _tokenizer(encoder):
    with tempfile.TemporaryDirectory() as name:
        folder, kind = Path(name), type(encoder).__name__
        if "T5" in kind:
            vocabularies.write_t5(folder)
        elif "CLIP" in kind:
            for file, text in miniature.text_files().items():
                if file.startswith("tokenizer/"):
                    (folder / Path(file).name).write_text(text, encoding="utf-8")
        else:
            newer.write_tokenizer(folder)
        return transformers.AutoTokenizer.from_pretrained(folder)


def write(folder, name, seed=0):
    pipeline, configs, _, options, is_modular = ALL[name]
    parts = {part: seeded(config, seed) for part, config in configs.items()}
    parts |= {
        part.replace("text_encoder", "tokenizer"): _tokenizer(parts[part]) for part in configs if "text_encoder" in part
    }
    if "image_encoder" in parts:
        parts["feature_extractor"] = transformers.CLIPImageProcessor()
    if is_modular:
        made = getattr(diffusers, pipeline)()
        made.update_components(**parts)
    else:
        made = getattr(diffusers, pipeline)(**parts, **options)
    made.save_pretrained(str(folder))
    return folder


def settings(name):
    """Returns the settings that a miniature is built with."""
    size = {} if name in ("dit", "stable_audio") else {"height": 32, "width": 48}
    return size | ALL[name].settings


def theirs(folder):
    """Returns the pipeline as diffusers loads it."""
    if (folder / "model_index.json").exists() and not (folder / "modular_model_index.json").exists():
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    else:
        pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipe.load_components(dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def picture(height=32, width=48, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 255, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def made(pipe, **arguments):
    """Returns what a pipeline makes in three steps, as one array."""
    torch.manual_seed(7)  # Some draw noise without their generator.
    result = pipe(
        **{"num_inference_steps": 3, "generator": torch.Generator().manual_seed(7), "output_type": "np"} | arguments
    )
    fields = result if isinstance(result, dict) else result.values
    return np.asarray(next(fields[name] for name in ("images", "frames", "videos", "audios") if name in fields))


def decibels(actual, expected):
    """Returns the PSNR, against the range that the expected values really have."""
    assert actual.shape == expected.shape
    assert expected.std() > 0.02
    return 10 * np.log10(np.ptp(expected) ** 2 / max(np.mean((actual - expected) ** 2), 1e-20))

"""Declares the ways in which single files hold CLIP: under transformers' names or OpenCLIP's, with either tower."""

from types import SimpleNamespace
from typing import Any

from modelkiln.models.families.stable_diffusion.unet_shapes import HEAD_WIDTH
from modelkiln.models.files import Config, FileFormat, Shapes, shape_of

# SD 2.x has OpenCLIP's ViT-H, and stops before the last of its 24 layers. SDXL's second encoder is its ViT-bigG.
_SD2_WIDTH, _SD2_LAYERS, _BIG_G_WIDTH = 1024, 23, 1280


def _tower(shapes: Shapes, vision: bool) -> Shapes:
    return {name: shape for name, shape in shapes.items() if name.startswith(("vision_model.", "visual")) == vision}


def _layers(shapes: Shapes) -> dict[str, Any]:
    inner, width = shape_of(shapes, "mlp.fc1.weight", "mlp.c_fc.weight")
    count = sum(name.endswith(("mlp.fc1.weight", "mlp.c_fc.weight")) for name in shapes)
    return {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": count}


def _width(shapes: Shapes) -> int:
    return shape_of(shapes, "token_embedding.weight")[-1]


def text(shapes: Shapes) -> dict[str, Any]:
    shapes = _tower(shapes, vision=False)
    config, width = _layers(shapes), _width(shapes)
    projection = shapes.get("text_projection.weight") or shapes.get("text_projection", [width])[::-1]
    return config | {
        "vocab_size": shape_of(shapes, "token_embedding.weight")[0],
        "max_position_embeddings": shape_of(shapes, "position_embedding.weight", "positional_embedding")[0],
        "num_attention_heads": width // HEAD_WIDTH,
        "hidden_act": "quick_gelu" if width == 768 else "gelu",
        "projection_dim": projection[0],
        "bos_token_id": 0,
        "eos_token_id": 2,
    }


def first_text(shapes: Shapes) -> dict[str, Any]:
    """Returns the config of an encoder whose projection goes unused."""
    if (config := text(shapes))["hidden_size"] != _SD2_WIDTH:
        return config | {"projection_dim": config["hidden_size"]}
    return config | {"num_hidden_layers": min(config["num_hidden_layers"], _SD2_LAYERS), "projection_dim": 512}


def vision(shapes: Shapes) -> dict[str, Any]:
    shapes = _tower(shapes, vision=True)
    width, channels, patch, _ = shape_of(shapes, "patch_embedding.weight")
    return _layers(shapes) | {
        "num_channels": channels,
        "patch_size": patch,
        "image_size": patch * round((shape_of(shapes, "position_embedding.weight")[0] - 1) ** 0.5),
        "num_attention_heads": min(width // HEAD_WIDTH, 16),
        # OpenAI trained the models up to ViT-L, and LAION the larger ones.
        "hidden_act": "quick_gelu" if width <= 1024 else "gelu",
        "projection_dim": shapes["visual_projection.weight"][0],
    }


def _convert_open_clip(tensors: dict[str, Any], _: Config) -> Any:
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

    model = SimpleNamespace(config=SimpleNamespace(hidden_size=tensors["token_embedding.weight"].shape[1]))
    prefixed = {f"clip.{name}": tensor for name, tensor in tensors.items()}
    converted = convert_open_clip_checkpoint(model, prefixed, prefix="clip.")
    # This projection is stored as a layer's weight already, and diffusers drops it.
    return converted | {name: tensors[name] for name in ["text_projection.weight"] if name in tensors}


def _transpose_projection(tensors: dict[str, Any], _: Config) -> Any:
    others = {name: tensor for name, tensor in tensors.items() if name != "text_projection"}
    return others | {"text_projection.weight": tensors["text_projection"].T}


def _unread(shapes: Shapes) -> list[str]:
    """Returns patterns for OpenCLIP's vision tower, mask and sizes, and for the layer before which SD 2.x stops."""
    always = ["visual.*", "attn_mask", "input_resolution", "context_length", "vocab_size"]
    if "transformer.resblocks.0.attn.in_proj_weight" in shapes:
        last = sum(name.endswith("mlp.c_fc.weight") for name in _tower(shapes, vision=False)) - 1
        return [*always, f"*.resblocks.{last}.*"]
    return [*always, f"*encoder.layers.{_SD2_LAYERS}.*"] if _width(shapes) == _SD2_WIDTH else always


_OPEN_CLIP = ("transformer.resblocks.0.attn.in_proj_weight", "token_embedding.weight")
_TOKENS = "text_model.embeddings.token_embedding.weight"
_ONLY_ENCODER = ("conditioner.embedders.0.model.",)
_FIRST = FileFormat(
    "text_encoder",
    "CLIPTextModel",
    (
        "cond_stage_model.transformer.",
        "conditioner.embedders.0.transformer.",
        "text_encoders.clip_l.transformer.",
        "cond_stage_model.model.transformer.",
        "",
    ),
    (_TOKENS,),
    first_text,
    safe_to_ignore=_unread,
)
_SECOND = FileFormat(
    "text_encoder_2",
    "CLIPTextModelWithProjection",
    ("conditioner.embedders.1.transformer.", "text_encoders.clip_g.transformer."),
    (_TOKENS,),
    text,
    safe_to_ignore=lambda shapes: ["visual.*", "attn_mask"],
)
_LONE_SECOND = _SECOND._replace(prefixes=("",), is_usual=lambda shapes: _width(shapes) == _BIG_G_WIDTH)
_FIRST_OPEN = _FIRST._replace(markers=_OPEN_CLIP, convert=_convert_open_clip)
_SECOND_OPEN = _SECOND._replace(markers=_OPEN_CLIP, convert=_convert_open_clip)
FORMATS = (
    _FIRST,
    _FIRST._replace(markers=(_TOKENS.removeprefix("text_model."),)),
    _FIRST_OPEN._replace(prefixes=("cond_stage_model.model.",)),
    _SECOND_OPEN._replace(prefixes=("conditioner.embedders.1.model.",)),
    # SD-Turbo has its only encoder where SDXL's refiner has its own.
    _FIRST_OPEN._replace(prefixes=_ONLY_ENCODER, is_usual=lambda shapes: _width(shapes) == _SD2_WIDTH),
    _SECOND_OPEN._replace(prefixes=_ONLY_ENCODER, is_usual=lambda shapes: _width(shapes) != _SD2_WIDTH),
    _FIRST_OPEN._replace(prefixes=("",), is_usual=lambda shapes: _width(shapes) != _BIG_G_WIDTH),
    _SECOND_OPEN._replace(prefixes=("",), is_usual=_LONE_SECOND.is_usual),
    _SECOND,
    _LONE_SECOND._replace(markers=(_TOKENS, "text_projection.weight")),
    _LONE_SECOND._replace(markers=(_TOKENS, "text_projection"), convert=_transpose_projection),
    FileFormat(
        "image_encoder",
        "CLIPVisionModelWithProjection",
        ("",),
        ("vision_model.embeddings.patch_embedding.weight", "visual_projection.weight"),
        vision,
        # A file with both towers is most often wanted for its text.
        is_usual=lambda shapes: _TOKENS not in shapes,
    ),
)

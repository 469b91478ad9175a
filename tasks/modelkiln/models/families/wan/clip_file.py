"""Reads the vision tower of the CLIP that Wan 2.1 sees a picture with, under the names that Wan's authors give it."""

from typing import Any

from modelkiln.models.families.stable_diffusion import clip_files
from modelkiln.models.files import Config, FileFormat, Shapes, block_renames

_POSITIONS, _PROJECTION = "vision_model.embeddings.position_embedding.weight", "visual_projection.weight"
_IN_A_LAYER = {"norm([12])": r"layer_norm\2", "attn.to_qkv": "self_attn.qkv", "attn.proj": "self_attn.out_proj"}
_IN_A_LAYER |= {"mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"}
_NAMES = (
    (r"^visual\.head$", _PROJECTION),
    (r"^visual\.pos_embedding$", _POSITIONS),
    (r"^visual\.cls_embedding$", "vision_model.embeddings.class_embedding"),
    (r"^visual\.patch_embedding\.", "vision_model.embeddings.patch_embedding."),
    (r"^visual\.pre_norm\.", "vision_model.pre_layrnorm."),
    (r"^visual\.post_norm\.", "vision_model.post_layernorm."),
    *block_renames(r"visual\.transformer", "vision_model.encoder.layers", _IN_A_LAYER),
)


def _infer(shapes: Shapes) -> dict[str, Any]:
    table, projection = shapes[_POSITIONS][-2:], shapes[_PROJECTION][::-1]
    return clip_files.vision({**shapes, _POSITIONS: table, _PROJECTION: projection})


def _convert(tensors: dict[str, Any], _: Config) -> dict[str, Any]:
    named = {name: tensor for name, tensor in tensors.items() if ".qkv." not in name}
    for name in tensors.keys() - named.keys():
        named |= {
            name.replace("qkv", f"{role}_proj"): rows for role, rows in zip("qkv", tensors[name].chunk(3), strict=True)
        }
    return named | {_PROJECTION: tensors[_PROJECTION].T}


FORMAT = FileFormat(
    "image_encoder",
    "CLIPVisionModelWithProjection",
    ("",),
    ("visual.cls_embedding", "visual.transformer.0.attn.to_qkv.weight"),
    _infer,
    _convert,
    _NAMES,
    safe_to_ignore=lambda shapes: ("textual.*", "log_scale"),
)

"""Works out the config of a UNet or a ControlNet from its tensors' shapes, under the original names or diffusers'."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from modelkiln.models.files import Config, Shapes, count

HEAD_WIDTH = 64
_WITH_ATTENTION, _LONE_RESNET = "UNetMidBlock2DCrossAttn", "UNetMidBlock2D"
# The widths of the text of SDXL and of its refiner, by the widths of their added inputs.
_TEXT_WIDTHS = {2816: 2048, 2560: 1280}
Depths = list[list[int | None]]
"""Depths are each layer's number of transformer blocks, level by level. A layer with no attention has None."""


class _BlockLayout(NamedTuple):
    down: Depths
    middle: int | str | None
    """A mid block with attention is given by its depth, and any other by diffusers' `mid_block_type`."""
    up: Depths

    def matches(self, other: "_BlockLayout") -> bool:
        """Compares two layouts. A ControlNet has no way up, so that of the `other` then does not count."""
        return self == (other if self.up else other._replace(up=[]))


def _one_if_equal(values: Sequence[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else list(values)


def _depth(shapes: Shapes, attention: str) -> int | None:
    has_attention = f"{attention}.proj_in.weight" in shapes
    return count(shapes, attention + ".transformer_blocks.{}.norm1.weight") if has_attention else None


def _levels(shapes: Shapes, way: str) -> list[list[tuple[str, str]]]:
    """Returns the name of each layer's last convolution and of its attention, level by level, `down` or `up`."""
    if "conv_in.weight" in shapes:
        blocks = [f"{way}_blocks.{level}" for level in range(count(shapes, way + "_blocks.{}.resnets.0.conv2.weight"))]
        return [
            [
                (f"{block}.resnets.{index}.conv2.weight", f"{block}.attentions.{index}")
                for index in range(count(shapes, block + ".resnets.{}.conv2.weight"))
            ]
            for block in blocks
        ]
    levels: list[list[tuple[str, str]]] = [[]]
    for index in itertools.count():
        block = f"input_blocks.{index + 1}" if way == "down" else f"output_blocks.{index}"
        convolution = f"{block}.0.out_layers.3.weight"
        if convolution in shapes:
            levels[-1].append((convolution, f"{block}.1"))
        if any(f"{block}.{resampler}.weight" in shapes for resampler in ("0.op", "1.conv", "2.conv")):
            levels.append([])
        elif convolution not in shapes:
            break
    return [level for level in levels if level]


def _layout(shapes: Shapes) -> _BlockLayout:
    down = [[_depth(shapes, attention) for _, attention in level] for level in _levels(shapes, "down")]
    up = [[_depth(shapes, attention) for _, attention in level] for level in _levels(shapes, "up")]
    if "conv_in.weight" in shapes:
        first, attention, second = "mid_block.resnets.0.conv2", "mid_block.attentions.0", "mid_block.resnets.1.conv2"
    else:
        first, attention, second = "middle_block.0.out_layers.3", "middle_block.1", "middle_block.2.out_layers.3"
    if (depth := _depth(shapes, attention)) is not None:
        return _BlockLayout(down, depth, up)
    if f"{second}.weight" in shapes:
        raise ValueError("its mid block has two resnets and no attention")
    return _BlockLayout(down, _LONE_RESNET if f"{first}.weight" in shapes else None, up)


def _stated_layout(config: Config) -> _BlockLayout:
    """Returns the layout that diffusers makes of a config."""
    kinds = config["down_block_types"]
    up_kinds = config.get("up_block_types", ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3)

    def as_list(value: Any, length: int) -> list[Any]:
        return value if isinstance(value, list) else [value] * length

    def way(kinds: Sequence[str], depths: Sequence[Any], layers: Sequence[int]) -> Depths:
        return [
            as_list(depth if kind.startswith("CrossAttn") else None, length)
            for kind, depth, length in zip(kinds, depths, layers, strict=False)
        ]

    layers = as_list(config.get("layers_per_block", 2), len(kinds))
    depths = as_list(config.get("transformer_layers_per_block", 1), len(kinds))
    up_depths = config.get("reverse_transformer_layers_per_block") or depths[::-1]
    up = way(up_kinds, up_depths, [length + 1 for length in layers[::-1]])
    middle = config.get("mid_block_type", _WITH_ATTENTION)
    return _BlockLayout(
        way(kinds, depths, layers), as_list(depths[-1], 1)[0] if middle == _WITH_ATTENTION else middle, up
    )


def _blocks(layout: _BlockLayout) -> dict[str, Any]:
    """Returns the keys from which diffusers makes this layout."""

    def depths(levels: Depths) -> list[Any]:
        return [1 if level[0] is None else _one_if_equal(level) for level in levels]

    def kinds(levels: Depths, kind: str) -> list[str]:
        return [kind if level[0] is None else f"CrossAttn{kind}" for level in levels]

    down = depths(layout.down)
    has_attention = isinstance(layout.middle, int)
    if has_attention and layout.down[-1][0] is None:
        down[-1] = layout.middle
    config = {
        "layers_per_block": _one_if_equal([len(level) for level in layout.down]),
        "down_block_types": kinds(layout.down, "DownBlock2D"),
        "mid_block_type": _WITH_ATTENTION if has_attention else layout.middle,
        "transformer_layers_per_block": down if list in map(type, down) else _one_if_equal(down),
    }
    if layout.up:
        config |= {"up_block_types": kinds(layout.up, "UpBlock2D"), "reverse_transformer_layers_per_block": None}
        if list in map(type, down) or _stated_layout(config) != layout:
            config["reverse_transformer_layers_per_block"] = depths(layout.up)
    is_mixed = any(None in level and len(set(level)) > 1 for level in (*layout.down, *layout.up))
    if not layout.matches(_stated_layout(config)) or is_mixed:
        raise ValueError("diffusers has no config for its arrangement of attention layers")
    return config


def in_channels(shapes: Shapes) -> int:
    return (shapes.get("conv_in.weight") or shapes["input_blocks.0.0.weight"])[1]


def widths(shapes: Shapes) -> list[int]:
    return [shapes[level[0][0]][0] for level in _levels(shapes, "down")]


def added_inputs(shapes: Shapes) -> int | None:
    """Returns the width of SDXL's pooled text and sizes together."""
    found = shapes.get("label_emb.0.0.weight", shapes.get("add_embedding.linear_1.weight"))
    return found[-1] if found else None


def shown_text_width(shapes: Shapes) -> int | None:
    """Returns the width of the text that the first cross-attention reads, if there is one."""
    return next((shape[-1] for name, shape in shapes.items() if name.endswith("attn2.to_k.weight") and shape), None)


def text_width(shapes: Shapes) -> int:
    shown = shown_text_width(shapes)
    return _TEXT_WIDTHS.get(added_inputs(shapes) or 0, 768) if shown is None else shown


def _guidance(shapes: Shapes) -> dict[str, Any]:
    """Returns the width of the guidance scale that an LCM takes."""
    found = shapes.get("time_embedding.cond_proj.weight")
    return {"time_cond_proj_dim": found[1] if found else None}


def _way_down(shapes: Shapes) -> dict[str, Any]:
    text, channels = text_width(shapes), widths(shapes)
    projections = [len(shape) for name, shape in shapes.items() if name.endswith("proj_in.weight")]
    config = {
        **_blocks(_layout(shapes)),
        "in_channels": in_channels(shapes),
        "block_out_channels": channels,
        "cross_attention_dim": text,
        "use_linear_projection": projections[0] == 2 if projections else text != 768,
        # diffusers' name for the number of heads: eight in SD 1.x, and later as many as fit.
        "attention_head_dim": [width // HEAD_WIDTH for width in channels] if text != 768 else 8,
        "upcast_attention": text == 1024,
    }
    if added := added_inputs(shapes):
        config |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 256}
        config["projection_class_embeddings_input_dim"] = added
    return config


def unet(shapes: Shapes) -> dict[str, Any]:
    if "label_emb.weight" in shapes or (added_inputs(shapes) and text_width(shapes) == 1024):
        raise ValueError("it takes class labels, as upscalers, unCLIP and video models do, which is not supported")
    out_channels = (shapes.get("conv_out.weight") or shapes["out.2.weight"])[0]
    return _way_down(shapes) | _guidance(shapes) | {"out_channels": out_channels}


def controlnet(shapes: Shapes) -> dict[str, Any]:
    if "input_hint_block.0.weight" in shapes:
        names = [f"input_hint_block.{index}" for index in (0, 4, 8, 12)]
    else:
        halvings = count(shapes, "controlnet_cond_embedding.blocks.{}.weight") // 2
        layers = ["conv_in", *(f"blocks.{2 * halving + 1}" for halving in range(halvings))]
        names = [f"controlnet_cond_embedding.{layer}" for layer in layers]
    hint = [shapes[f"{name}.weight"] for name in names]
    return _way_down(shapes) | {
        "conditioning_channels": hint[0][1],
        "conditioning_embedding_out_channels": [shape[0] for shape in hint],
    }


def differences(shapes: Shapes, stated: Config) -> dict[str, Any]:
    """Returns the keys in which an inpainting, pruned or distilled model differs from the config of its base."""
    found: dict[str, Any] = {}
    # A config that cannot be compared stands, and `export` names the tensors that do not fit it.
    with contextlib.suppress(LookupError, ValueError, TypeError, AttributeError):
        found["in_channels"] = in_channels(shapes)
        layout, theirs, channels = _layout(shapes), _stated_layout(stated), widths(shapes)
        kinds = {*stated["down_block_types"], *stated.get("up_block_types", ())}
        is_usual = {kind.removeprefix("CrossAttn") for kind in kinds} <= {"DownBlock2D", "UpBlock2D"}
        if is_usual and channels == stated["block_out_channels"][: len(channels)]:
            if not layout.matches(theirs):
                found |= _blocks(layout) | {"block_out_channels": channels}
                per_level = ("attention_head_dim", "num_attention_heads", "only_cross_attention", "cross_attention_dim")
                found |= {key: stated[key][: len(channels)] for key in per_level if isinstance(stated.get(key), list)}
            found |= _guidance(shapes) if layout.up else {}
    return found

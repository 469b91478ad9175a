"""Holds what the diffusion transformers have in common."""

from collections.abc import Sequence
from typing import Any

from modelkiln.models.call import Call
from modelkiln.models.spec import Config, Quantizing

CALL = Call(
    results={"sample": "out_hidden_states"}, result_class="diffusers.models.modeling_outputs.Transformer2DModelOutput"
)
_EMBEDDERS = ("*embedder", "*_embed", "patch_embedding", "img_in", "txt_in", "*_stream_modulation*")
QUANTIZING = Quantizing((*_EMBEDDERS, "norm_out", "proj_out", "all_final_layer", "controlnet_*", "input_hint_block"))
"""Only the blocks are quantized."""


def sparing_outer_blocks(blocks: str, most: int) -> Quantizing:
    """Keeps some blocks at either end in float when activations are quantized, as NVIDIA's recipes do."""

    def outer(config: Config) -> Sequence[str]:
        layers = config["num_layers"]
        return [f"{blocks}.{index}" for at in range(min(most, layers // 10)) for index in (at, layers - 1 - at)]

    return QUANTIZING._replace(keep_float_with_activations=outer)


def rope(positions: list[Any], widths: list[int], theta: float) -> Any:
    """Returns a rotary position embedding as complex numbers of fp32, given the positions along each axis."""
    import torch

    angles = []
    for position, width in zip(positions, widths, strict=True):
        frequencies = theta ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
        angles.append(position[..., None].float() * frequencies.float())
    return torch.polar(torch.ones(()), torch.cat(angles, -1))

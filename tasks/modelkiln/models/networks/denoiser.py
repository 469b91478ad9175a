"""Holds what the diffusion transformers have in common."""

from collections.abc import Callable, Sequence
from typing import Any

from modelkiln.models.spec import Config, Quantizing, RunEngine

QUANTIZING = Quantizing(
    (
        *("*embedder", "*_embed", "patch_embedding", "img_in", "txt_in", "*_stream_modulation*"),
        *("norm_out", "proj_out", "all_final_layer", "controlnet_*", "input_hint_block"),
    )
)
"""Only the blocks are quantized."""


def sparing_outer_blocks(blocks: str, most: int) -> Quantizing:
    """Keeps some blocks at either end in float when activations are quantized, as NVIDIA's recipes do."""

    def outer(config: Config) -> Sequence[str]:
        layers = config["num_layers"]
        return [f"{blocks}.{index}" for at in range(min(most, layers // 10)) for index in (at, layers - 1 - at)]

    return QUANTIZING._replace(keep_float_with_activations=outer)


def answer_from_engine(
    module: Any, run: RunEngine, prepare: Callable[[dict[str, Any]], dict[str, Any]] = lambda inputs: inputs
) -> None:
    """Gives a denoiser a `forward` that runs its engine. `prepare` makes the engine's inputs of the arguments."""
    from diffusers.models.modeling_outputs import Transformer2DModelOutput

    def forward(hidden_states: Any, *, return_dict: bool = True, **named: Any) -> Any:
        result = run(prepare({"hidden_states": hidden_states, **named}))["out_hidden_states"]
        return Transformer2DModelOutput(result) if return_dict else (result,)

    module.forward = forward


def plain_call(transformer: Any, **inputs: Any) -> dict[str, Any]:
    return {"out_hidden_states": transformer(**inputs).sample}


def turns(positions: list[Any], widths: list[int], theta: float) -> Any:
    """Returns a rotary embedding as complex numbers of fp32, given the position along each axis."""
    import torch

    frequencies = [(theta ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)).float() for width in widths]
    angles = torch.cat(
        [place[..., None].float() * each for place, each in zip(positions, frequencies, strict=True)], -1
    )
    return torch.polar(torch.ones(()), angles)

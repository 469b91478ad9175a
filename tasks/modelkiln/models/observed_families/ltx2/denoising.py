"""Gives LTX-2's denoiser a rotary embedding of fewer operators, which spares the compiler time and memory."""

from typing import Any

from modelkiln.models import fronts
from modelkiln.models.files import Config
from modelkiln.models.fronts import Front, Host


def _rotated(states: Any, angles: Any) -> Any:
    """Turns the two halves of each head. diffusers writes into slices of its result, which a graph has to join."""
    import torch

    cos, sin = (table.transpose(1, 2).unsqueeze(-2) for table in angles)
    halves = states.unflatten(-1, (cos.shape[2], 2, -1)).float()
    swapped = halves.index_select(-2, torch.tensor([1, 0], device=states.device))
    return (halves * cos + swapped * torch.cat([-sin, sin], -2)).flatten(2).to(states.dtype)


def denoise(model: Any, **arguments: Any) -> Any:
    from diffusers.models.transformers import transformer_ltx2

    with fronts.replaced([transformer_ltx2], "apply_split_rotary_emb", lambda _: _rotated):
        return model(**arguments)


def _run(host: Host, _: Any, **arguments: Any) -> Any:
    return host.run(denoise, **arguments)


def _shrink(config: Config) -> Config:
    small = {"num_layers": 1, "caption_channels": 32}
    for stream in ("", "audio_"):
        small |= {f"{stream}num_attention_heads": 2, f"{stream}attention_head_dim": 16}
        small |= {f"{stream}cross_attention_dim": 32, f"{stream}in_channels": 4}
    return {**config, **small}


def _exercise(model: Any) -> Any:
    import torch

    states = torch.randn(2, 12, 4), torch.randn(2, 5, 4), torch.randn(2, 3, 32), torch.randn(2, 3, 32)
    sizes = {"num_frames": 2, "height": 2, "width": 3, "audio_num_frames": 5}
    return model(*states, timestep=torch.full([2], 500.0), sigma=torch.full([2], 500.0), return_dict=False, **sizes)


FRONT = Front({"forward": _run}, _shrink, _exercise)

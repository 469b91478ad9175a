"""Changes MiniMax H3's modules to the variants that ComfyUI ships. Importing this imports torch.

What the whole model's modulations read is a smooth curve in the timestep. The pruned one has a table of that curve in
a few channels, after the activation, so each modulation's weight is that narrow.
"""

from typing import Any

import torch


class _Curve(torch.nn.Module):
    def __init__(self, rows: int, channels: int) -> None:
        super().__init__()
        self.table = torch.nn.Parameter(torch.empty(rows, channels))

    def forward(self, timestep: torch.Tensor) -> torch.Tensor:
        steps = self.table.shape[0] - 1
        place = timestep.clamp(0, 1) * steps
        below = place.floor().clamp(max=steps - 1)
        first, second = (self.table.index_select(0, below.long() + offset) for offset in (0, 1))
        return first + (second - first) * (place - below)[:, None]


class _Modulation(torch.nn.Module):
    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.linear, self._width = whole.linear, whole.hidden_size
        # This takes the type of the blocks, while the layer stays in fp32.
        self.register_buffer("like", torch.zeros(()), persistent=False)

    def forward(self, embedding: torch.Tensor) -> Any:
        return self.linear(embedding).to(self.like.dtype).view(-1, 6 * self._width).chunk(6, -1)


class _LastNorm(torch.nn.Module):
    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.norm, self.linear = whole.norm, whole.linear

    def forward(self, states: torch.Tensor, embedding: torch.Tensor, indices: torch.Tensor) -> Any:
        shift, scale = self.linear(embedding).index_select(0, indices).chunk(2, -1)
        return self.norm(states) * (1 + scale) + shift


def prune(model: Any, rows: int) -> None:
    """Changes a model whose `time_embed_dim` is the table's width."""
    model.time_proj, model.time_embedder = torch.nn.Identity(), _Curve(rows, model.config.time_embed_dim)
    model.norm_out = _LastNorm(model.norm_out)
    for block in model.transformer_blocks:
        block.adaln_proj = _Modulation(block.adaln_proj)
    model._keep_in_fp32_modules = [*model._keep_in_fp32_modules, "adaln_proj.linear", "norm_out.linear"]


def fold_weight_norms(model: Any) -> None:
    for layer in model.modules():
        if hasattr(layer, "weight_g"):
            torch.nn.utils.remove_weight_norm(layer)

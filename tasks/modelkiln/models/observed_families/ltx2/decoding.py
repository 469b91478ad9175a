"""Decodes LTX-2's video through overlapping windows of frames, in memory that does not grow with their number.

Each stage of the decoder is a graph. A window's edges, which its convolutions have padded, are thrown away, so the
result is that of decoding all frames at once. diffusers' own tiling blends those edges in.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from modelkiln.models import fronts
from modelkiln.models.files import Config
from modelkiln.models.fronts import Front, Host

_TIME = 2
_EDGES_IN_A_WINDOW = 3
"""A window is so many times as long as its two edges. At most a third of the work is then done twice."""


def _stages(decoder: Any) -> list[list[Any]]:
    return [[decoder.conv_in, decoder.mid_block], *([block] for block in decoder.up_blocks)]


def decode_stage(vae: Any, hidden_states: Any, stage: str, causal: bool, temb: Any = None) -> Any:
    decoder = vae.decoder
    *earlier, last = stages = _stages(decoder)
    if (layers := stages[int(stage)]) is last:
        with fronts.bypassed(layer for layers in earlier for layer in layers):
            return decoder(hidden_states, temb, causal)
    if layers is earlier[0]:
        hidden_states = decoder.conv_in(hidden_states, causal=causal)
    if decoder.timestep_scale_multiplier is not None:
        temb = temb * decoder.timestep_scale_multiplier
    return layers[-1](hidden_states, temb, causal=causal)


class _Reach(NamedTuple):
    """Says how a stage's frames follow from those that it is given."""

    before: int
    after: int
    """A frame depends on so many given ones before and after its own."""
    stride: int
    """Each given frame becomes so many, but for the first, which stays one."""

    @classmethod
    def of(cls, layers: list[Any], causal: bool) -> "_Reach":
        def width(layer: Any) -> int:
            return sum(conv.kernel_size[0] - 1 for conv in layer.modules() if hasattr(conv, "padding_mode"))

        upsamplers = getattr(layers[0], "upsamplers", None) or ()
        stride = math.prod(upsampler.stride[0] for upsampler in upsamplers)
        late = sum(map(width, (*layers[0].resnets, *layers[1:]))) if upsamplers else 0
        early = sum(map(width, layers)) - late
        if causal:
            return cls(early + math.ceil(late / stride), 0, stride)
        side = early // 2 + math.ceil(late / 2 / stride)
        return cls(side, side, stride)

    def frames(self, given: int) -> int:
        return (given - 1) * self.stride + 1


def _in_windows(pieces: Iterator[Any], total: int, reach: _Reach, run: Callable[..., Any]) -> Iterator[Any]:
    """Yields a stage's frames piece by piece, and holds no more of those that it is given than a window needs."""
    import torch

    window = min(total, _EDGES_IN_A_WINDOW * (reach.before + reach.after))
    held, held_from, done = next(pieces), 0, 0
    advance = max(window - reach.before - reach.after - 1, 1)
    for start in (*range(0, total - window, advance), total - window):
        held, held_from = held[:, :, start - held_from :], start
        while held.shape[_TIME] < window:
            held = torch.cat([held, next(pieces)], _TIME)
        end = reach.frames(total if start + window == total else start + window - reach.after)
        first = start * reach.stride
        yield run(hidden_states=held[:, :, :window])[:, :, done - first : end - first]
        done = end


def _decode(host: Host, vae: Any, hidden_states: Any, temb: Any = None, causal: bool = False) -> Any:
    import torch

    decoder, causal = vae.decoder, causal or vae.decoder.is_causal
    pieces, total = iter([hidden_states]), hidden_states.shape[_TIME]
    stages = _stages(decoder)
    stages[-1].append(decoder.conv_out)
    for number, layers in enumerate(stages):
        reach = _Reach.of(layers, causal)
        run = partial(host.run, decode_stage, stage=str(number), causal=causal, temb=temb)
        pieces, total = _in_windows(pieces, total, reach, run), reach.frames(total)
    return torch.cat(list(pieces), _TIME)


def _shrink(config: Config) -> Config:
    stages = len(config["decoder_block_out_channels"])
    narrow = {
        key: [16 * width // min(config[key]) for width in config[key]]
        for key in config
        if key.endswith("block_out_channels")
    }
    return {**config, **narrow, "latent_channels": 2, "decoder_layers_per_block": [1] * (stages + 1), "patch_size": 1}


def _exercise(vae: Any) -> Any:
    """Decodes enough frames for every stage to need several windows."""
    import torch

    timestep = torch.rand(1) if vae.config.timestep_conditioning else None
    return [vae.decode(torch.randn(1, 2, 23, 2, 2), timestep).sample]


FRONT = Front({"decode": None, "decoder.forward": _decode}, _shrink, _exercise)

"""Gives MiniMax H3's denoiser the same shapes at every step, and for every prompt where the engines need that."""

from typing import Any

from modelkiln.models import fronts
from modelkiln.models.files import Config
from modelkiln.models.fronts import Front, Host

_MOST_TIMESTEPS = 4
"""The video and the sound each have one, and so do the pictures and the sounds that are given."""


def denoise(model: Any, is_word: Any = None, is_key: Any = None, **arguments: Any) -> Any:
    """Makes diffusers' call, in which no token attends to those that the masks of the prompt and of all leave out."""
    if is_word is None:
        return model(**arguments)
    with (
        fronts.masked((block.attn for block in model.token_refiner.refiner_blocks), is_word),
        fronts.masked((block.attn for block in model.transformer_blocks), is_key),
    ):
        return model(**arguments)


def _pad(host: Host, _: Any, timestep: Any, **arguments: Any) -> Any:
    import torch
    from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MINIMAX_H3_TEXT_TAG

    tags, words = arguments["token_tags"], arguments["text_indices"]
    # The tokens of a picture that the text encoder has seen are tagged as video.
    padding = host.padding(int((tags == MINIMAX_H3_TEXT_TAG).sum()))
    if padding is not None:
        for name, real in (("is_word", words), ("is_key", tags)):
            arguments[name] = fronts.padded(torch.ones_like(real, dtype=torch.bool), padding, 0)
        for name in ("timestep_indices", "token_tags", "position_ids"):
            arguments[name] = fronts.padded(arguments[name], padding, 0)
        arguments["text_indices"] = torch.cat([words, len(tags) + torch.arange(padding, device=words.device)])
        arguments["encoder_hidden_states"] = fronts.padded(arguments["encoder_hidden_states"], padding)
    return host.run(denoise, timestep=fronts.padded(timestep, max(_MOST_TIMESTEPS - len(timestep), 0), 0), **arguments)


def _shrink(config: Config) -> Config:
    widths = ("hidden_size", "ffn_dim", "text_dim", "time_embed_hidden_dim", "time_embed_dim", "audio_in_channels")
    counts = ("num_layers", "num_attention_heads", "in_channels")
    return {**config, **dict.fromkeys(widths, 8), **dict.fromkeys(counts, 2)}


def _exercise(model: Any) -> Any:
    import torch

    video, sound, words = torch.randperm(15).split([6, 4, 5])
    result = model(
        hidden_states=torch.randn(1, 6, model.proj_in.in_features),
        audio_hidden_states=torch.randn(1, 4, 8),
        encoder_hidden_states=torch.randn(1, 5, 8),
        timestep=torch.rand(2),
        timestep_indices=torch.arange(15) % 2,
        token_tags=torch.arange(15) % 3,
        position_ids=torch.randn(15, 3),
        video_indices=video,
        audio_indices=sound,
        text_indices=words,
    )
    return [result.sample, result.audio_sample]


FRONT = Front({"forward": _pad}, _shrink, _exercise)

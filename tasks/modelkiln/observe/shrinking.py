"""Proposes smaller configs for a network of which nothing is known. Whoever asks has to try whether each still runs."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial

from modelkiln.models.spec import Config

Change = Callable[[Config], Config]
_INNER_WIDTH, _NARROWER = 64, 4
_BLOCKS = re.compile(r"(num|n)_\w*(layers|blocks)$|(^|_)depth$")
_INNER = re.compile(r"intermediate_size$|ffn_(hidden_)?(dim|size)$|^d_ff$|mlp_(hidden_)?dim$")
_STACKED = re.compile(r"proj_in_factor$")
"""So many of a text encoder's layers lie side by side in an input."""
_CHANNELS = re.compile(r"block_out_channels$|base_(dim|channels)$|^ch$")
_HEADS = re.compile(r"(?P<prefix>\w*?)(num|n)_(attention_|key_value_|kv_)?heads")
_WIDTHS = ("hidden_size", "dim", "d_model", "inner_dim", "cross_attention_dim", "caption_projection_dim")


def _with(changes: Config, config: Config) -> Config:
    return {**config, **changes}


def _inside(key: str, change: Change, config: Config) -> Config:
    return {**config, key: change(config[key])}


def _narrower(channels: int | list[int]) -> int | list[int]:
    return channels // _NARROWER if isinstance(channels, int) else [count // _NARROWER for count in channels]


def _fewer_heads(config: Config) -> Iterator[Config]:
    """Yields head counts that keep their ratios, with the widths that may have to follow them and then without."""
    counts = {key: value for key, value in config.items() if _HEADS.fullmatch(str(key)) and type(value) is int}
    together: dict[str, int] = {}
    for prefix in dict.fromkeys(_HEADS.sub(r"\g<prefix>", key) for key in counts):
        own = {key: count for key, count in counts.items() if _HEADS.sub(r"\g<prefix>", key) == prefix}
        common = math.gcd(*own.values())
        # With one head, a mix-up of heads and channels would not show.
        factor = next((f for f in range(common, 1, -1) if not common % f and max(own.values()) > f), 1)
        widths = {key: config[key] for name in _WIDTHS if type(config.get(key := prefix + name)) is int}
        for keys in (own | widths, own):
            yield {key: value // factor for key, value in keys.items()}
        together |= {key: value // factor for key, value in (own | widths).items()}
    # Streams that attend to each other may need as many heads.
    yield together


def resized(before: Config, after: Config) -> dict[int, int]:
    """Returns what has become of each number that differs between two configs."""
    found: dict[int, int] = {}
    for key, value in before.items():
        if isinstance(value, dict):
            found |= resized(value, after[key])
        elif type(value) is int and 0 < after[key] != value:
            found[value] = after[key]
    return found


def changes(config: Config, depth: int) -> Iterator[Change]:
    """Yields ways to have no more blocks of a kind than `depth`, and then narrower ones."""
    numbers = {key: value for key, value in config.items() if type(value) is int and isinstance(key, str)}
    for key, count in numbers.items():
        if _BLOCKS.search(key) and count > depth:
            # Such a list says of each block what kind it is.
            kinds = {name: value for name, value in config.items() if isinstance(value, list) and len(value) == count}
            yield partial(_with, {name: [value[0], value[-1]][:depth] for name, value in kinds.items()} | {key: depth})
    for key, inner in config.items():
        if isinstance(inner, dict):
            yield from (partial(_inside, key, change) for change in changes(inner, depth))
    for key, width in numbers.items():
        if _INNER.search(key) and width > _INNER_WIDTH:
            yield partial(_with, {key: _INNER_WIDTH})
        elif _STACKED.search(key) and width > depth:
            yield partial(_with, {key: depth})
    channels = {key: value for key, value in config.items() if _CHANNELS.search(str(key)) and value}
    yield partial(_with, {key: _narrower(value) for key, value in channels.items()})
    yield from (partial(_with, fewer) for fewer in _fewer_heads(config))

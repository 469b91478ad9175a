"""Refuses numbers that no model has, before any code builds a list or a module of that size."""

import functools
import re
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.spec import Config
from modelkiln.util.wording import quoted

MAX_LAYERS = MAX_ITEMS = 256
MAX_SIZE = 2**24
MAX_TENSORS = 20_000


@functools.cache
def _largest(key: str) -> int | None:
    if re.search(r"(num|n)_\w*layers$|layers_per_block$|depths?$", key):
        return MAX_LAYERS
    is_size = re.search(r"(size|dims?|channels|heads|groups|embeddings|embeds|buckets|distance|timesteps)$|^d_", key)
    return MAX_SIZE if is_size else None


def _check(key: str, value: Any) -> None:
    if isinstance(value, dict):
        check_config(value)
    elif isinstance(value, list):
        if len(value) > MAX_ITEMS and (_largest(key) or key.endswith("_types")):
            raise KilnError(f"its {key} has {len(value):,} items, and the limit is {MAX_ITEMS}. Correct its config.")
        for item in value:
            _check(key, item)
    elif isinstance(value, int | float) and (largest := _largest(key)) and not 0 <= value <= largest:
        raise KilnError(f"its {key} is {quoted(value)}, and the limits are 0 and {largest:,}. Correct its config.")


def check_config(config: Config) -> None:
    for key, value in config.items():
        if not isinstance(value, str):
            _check(key, value)

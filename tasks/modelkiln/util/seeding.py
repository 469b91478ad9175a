"""Makes up weights that are the same on every machine."""

import zlib
from typing import Any


def seeded_values(name: str, shape: tuple[int, ...], seed: int) -> Any:
    import numpy as np

    noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    if len(shape) > 1 and not name.endswith("gamma"):
        return np.multiply(noise, np.float32(np.prod(shape[1:]) ** -0.5), out=noise)
    # Fresh norms and biases are all ones and zeros, which would hide one swapped for another.
    return noise * np.float32(0.1) + np.float32(name.endswith(("weight", "gamma", "running_var")))

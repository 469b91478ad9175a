"""Fills a config with seeded random weights, under the names that published checkpoints use."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from modelkiln.models import registry
from modelkiln.models.files import class_in
from modelkiln.models.miniature import name_on_disk
from modelkiln.models.spec import Config
from modelkiln.sources.miniature import SeedRequest


def seeded_values(name: str, shape: tuple[int, ...], seed: int) -> Any:
    noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    if len(shape) > 1 and not name.endswith("gamma"):
        return np.multiply(noise, np.float32(np.prod(shape[1:]) ** -0.5), out=noise)
    # Fresh norms and biases are all ones and zeros, which would hide one swapped for another.
    return noise * np.float32(0.1) + np.float32(name.endswith(("weight", "gamma", "running_var")))


def _module_shapes(config: Config) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Gives the module's name and the shape of each tensor of floats, by the name that checkpoints give it."""
    class_name = str(class_in(config))
    architectures = (network.architecture for network in registry().networks.values())
    model = next(each for each in architectures if class_name in (each.name, *each.part_of)).without_weights(config)
    return {
        on_disk: (name, tuple(tensor.shape))
        for name, tensor in model.state_dict().items()
        if tensor.is_floating_point() and (on_disk := name_on_disk(class_name, name))
    }


def stored_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    return {on_disk: shape for on_disk, (_, shape) in _module_shapes(config).items()}


def seeded_tensors(config: Config, seed: int = 0) -> dict[str, Any]:
    return {on_disk: seeded_values(name, shape, seed) for on_disk, (name, shape) in _module_shapes(config).items()}


def run(request: SeedRequest, folder: Path) -> dict[str, Any]:
    for name, config in request.configs.items():
        save_file(seeded_tensors(config), folder / name, metadata={"format": "pt"})
    return {}

"""Fills a config with seeded random weights, under the names that published checkpoints use."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import init_empty_weights
from safetensors.numpy import save_file

from modelkiln.models import NETWORKS
from modelkiln.models.declaration import Config

_ARCHITECTURES = {network.architecture.name: network.architecture for network in NETWORKS.values()}


def seeded_values(name: str, shape: tuple[int, ...], seed: int) -> Any:
    noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    if len(shape) > 1:
        return np.multiply(noise, np.float32(np.prod(shape[1:]) ** -0.5), out=noise)
    # Fresh norms and biases are all ones and zeros, which would hide one swapped for another.
    return noise * np.float32(0.1) + np.float32(name.endswith("weight"))


def _name_on_disk(class_name: str, name: str) -> str:
    if class_name == "CLIPTextModel":
        return f"text_model.{name}"
    if class_name == "StableDiffusionSafetyChecker" and name.startswith("vision_model."):
        return f"vision_model.{name}"
    return name


def seeded_tensors(config: Config, seed: int = 0, class_name: str | None = None) -> dict[str, Any]:
    class_name = class_name or config.get("_class_name") or config["architectures"][0]
    with init_empty_weights():
        model = _ARCHITECTURES[class_name].instantiate(config)
    return {
        _name_on_disk(class_name, name): seeded_values(name, tuple(tensor.shape), seed)
        for name, tensor in model.state_dict().items()
        if name != "encoder.embed_tokens.weight"  # T5 ties it to `shared`.
    }


def run(folder: Path, configs: dict[str, Config]) -> dict[str, Any]:
    for name, config in configs.items():
        save_file(seeded_tensors(config), folder / name, metadata={"format": "pt"})
    return {}

"""Seeded inputs like those that a pipeline gives each component."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modelkiln.arrays import numpy_dtype
from modelkiln.runtime.engine import Engine


def _token_ids(random: np.random.Generator, shape: list[int], config: Mapping[str, Any]) -> Any:
    vocabulary, is_t5 = config["vocab_size"], "d_model" in config
    # CLIP's start and end tokens close its vocabulary, whatever its config says.
    end = 1 if is_t5 else config["eos_token_id"] if config["eos_token_id"] != 2 else vocabulary - 1
    ids = random.integers(3, max(4, vocabulary // 2), shape, dtype=np.int32)
    if not is_t5:
        ids[:, 0] = end - 1
    for row in ids:
        length = random.integers(len(row) // 4, len(row))
        row[length], row[length + 1 :] = end, 0 if is_t5 else end
    return ids


def _picture(random: np.random.Generator, shape: list[int]) -> Any:
    """Patches of colour with some grain, between -1 and 1."""
    patches = random.uniform(-0.8, 0.8, [*shape[:2], *(size // 16 + 1 for size in shape[2:])])
    return patches.repeat(16, 2).repeat(16, 3)[:, :, : shape[2], : shape[3]] + random.uniform(-0.2, 0.2, shape)


def _for_any_module(shapes: Mapping[str, list[int]], dtypes: Mapping[str, str | None]) -> dict[str, Any]:
    """Of whole numbers, only 0 and 1 are sure to be valid."""
    random, inputs = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        dtype = dtypes[name] or "float32"
        inputs[name] = np.array(
            random.standard_normal(shape) if dtype == "float32" else random.integers(0, 2, shape), dtype
        )
    return inputs


def example_inputs(**example: Any) -> dict[str, Any]:
    return _for_any_module(**example) if "dtypes" in example else _for_a_component(**example)


def _for_a_component(
    shapes: Mapping[str, list[int]], config: Mapping[str, Any], sizes: Mapping[str, int]
) -> dict[str, Any]:
    random, is_flux = np.random.default_rng(0), "img_ids" in shapes
    inputs = {}
    for name, shape in shapes.items():
        if name == "input_ids":
            inputs[name] = _token_ids(random, shape, config)
            continue
        if name == "timestep":
            values = np.linspace(981, 21, shape[0]) / (1000 if is_flux else 1)
        elif name in ("guidance", "conditioning_scale", "txt_ids"):
            values = np.full(shape, {"guidance": 3.5, "conditioning_scale": 1, "txt_ids": 0}[name])
        elif name == "time_ids":
            height, width = sizes["height"], sizes["width"]
            values = np.broadcast_to([height, width, 0, 0, height, width][: shape[1]], shape)
        elif name == "img_ids":
            columns = round((shape[0] * sizes["width"] / sizes["height"]) ** 0.5)
            values = np.zeros(shape)
            values[:, -2], values[:, -1] = np.divmod(np.arange(shape[0]), columns)
        elif name == "latent_sample":
            values = random.standard_normal(shape) / config["scaling_factor"] + (config["shift_factor"] or 0)
        elif name == "controlnet_cond":
            values = (_picture(random, shape) + 1) / 2
        elif name in ("pixel_values", "clip_input") or list(shapes) == ["sample"]:
            values = _picture(random, shape)
        else:
            values = random.standard_normal(shape)
        inputs[name] = values.astype(np.float32)
    return inputs


def cast_for(engine: Engine, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.astype(numpy_dtype(engine.inputs[name].dtype)) for name, value in inputs.items()}

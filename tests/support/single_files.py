"""Writes single files and LoRAs from a miniature's tensors, and reads back the weights that were built of them."""

import json

import numpy as np
import onnx_ir as ir
import torch
from safetensors.torch import load_file, save_file

from support import miniatures, original_transformers


def original(folder):
    config = json.loads((folder / "config.json").read_text())
    return original_transformers.of(load_file(miniatures.weights_file(folder)), config)


def saved(tensors, name, metadata=None):
    save_file({key: each.contiguous().clone() for key, each in tensors.items()}, name, metadata)
    return name


def weights(step):
    graph = ir.load(step.folder / "model.onnx").graph
    return {each.name: each.const_value.numpy().copy() for each in graph.initializers.values()}


def assert_has(step, state, tolerance=0):
    """Compares the weights that were built with a module's own."""
    found = {name: values for name, values in weights(step).items() if not name.startswith("constant_")}
    assert_same(found, {name: tensor.numpy() for name, tensor in state.items()}, tolerance)


def assert_same(first, second, tolerance=0):
    assert first.keys() == second.keys(), first.keys() ^ second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)


def passes(step):
    found = json.loads(step.outputs[0].read_text())
    return found["onnx"]["result"] == found["engine"]["result"] == "passed"


def lora_for(tensors, wanted=lambda name: True):
    """Returns each layer's down and up, and the tensors with their products added."""
    random, layers, merged = torch.Generator().manual_seed(0), {}, dict(tensors)
    for name, weight in tensors.items():
        if name.endswith(".weight") and weight.ndim == 2 and wanted(name):
            down, up = (torch.randn(shape, generator=random) / 4 for shape in ((2, weight.shape[1]), (len(weight), 2)))
            layers[name.removesuffix(".weight")], merged[name] = (down, up), weight + 0.5 * up @ down
    return layers, merged


def spelt(layers, style):
    if style == "kohya":
        flat = {f"lora_unet_{name.replace('.', '_')}": (*pair, torch.tensor(2.0)) for name, pair in layers.items()}
        roles = ("lora_down.weight", "lora_up.weight", "alpha")
    else:
        flat, roles = {f"{style}.{name}": pair for name, pair in layers.items()}, ("lora_A.weight", "lora_B.weight")
    return {f"{name}.{role}": each for name, values in flat.items() for role, each in zip(roles, values, strict=True)}

"""A small LoRA keeps its strength, whichever quantized file it is merged into and however that is quantized again."""

from pathlib import Path

import numpy as np
import pytest
import torch

from modelkiln.quantize.layout import QuantizedLayer
from modelkiln.quantize.schemes import schemes
from modelkiln.weights import operations
from modelkiln.weights.evaluate import whole
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.formats.packed import dequantized
from support.comfy_files import KINDS, stored_as
from support.foreign_files import Type, write_gguf
from support.originals import scaled_fp8
from support.quantized_layers import random
from support.single_files import saved

SHAPE = [256, 1024]
FILES = ["float", "plain fp8", "older", "rows", "Q4_0", "Q4_1", "Q5_0", "Q8_0"]


def stored_weight(kind):
    tensors = {"a.weight": random(*SHAPE, seed=0)}
    if kind in Type.__members__:
        write_gguf(Path("file"), tensors, Type[kind])
    elif kind in ("float", "plain fp8"):
        saved({"a.weight": tensors["a.weight"].to(torch.float32 if kind == "float" else torch.float8_e4m3fn)}, "file")
    else:
        stored, metadata, _ = (stored_as if kind in KINDS else scaled_fp8)(tensors, kind)
        saved(stored, "file", metadata)
    return dequantized(stored_tensors(Path("file").absolute()))["a.weight"]


@pytest.mark.parametrize("kind", [*FILES, *(pytest.param(kind, marks=pytest.mark.comfy) for kind in KINDS)])
def test_the_change_is_in_the_codes_at_its_own_strength(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    others = stored_tensors(
        tmp_path / saved({"change": 0.02 * random(*SHAPE, seed=1), "gain": torch.ones(1)}, "others")
    )
    weight, change = stored_weight(kind), whole(others["change"]).ravel()
    for name in ("w8", "w4", "w8a8", "nvfp4", "mxfp8", "fp8"):
        scheme, layer = schemes()[name], QuantizedLayer("a", name, "BF16", SHAPE, "a" if name == "fp8" else None)
        tensors = {layer.weight: operations.added(weight, others["change"]), layer.input_gain: others["gain"]}
        result = whole(scheme.dequantized(layer, tensors | scheme.slots(layer, tensors)))
        strength = (result - whole(weight).astype(np.float32)).ravel() @ change / (change @ change)
        assert strength == pytest.approx(1, abs=0.08), name


@pytest.mark.parametrize("kind", FILES)
def test_each_row_keeps_its_size_in_nvfp4(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    change = stored_tensors(tmp_path / saved({"change": 0.02 * random(*SHAPE, seed=1)}, "others"))["change"]
    scheme, layer = schemes()["nvfp4"], QuantizedLayer("a", "nvfp4", "BF16", SHAPE, None)
    merged = operations.added(stored_weight(kind), change)
    result = whole(scheme.dequantized(layer, scheme.slots(layer, {layer.weight: merged})))
    wanted = whole(merged).astype(np.float32)
    sizes = (result * wanted).sum(1) / (wanted * wanted).sum(1)
    assert np.abs(sizes - 1).max() < 0.03

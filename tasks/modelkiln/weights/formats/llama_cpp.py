"""Undoes what llama.cpp's converter does to the values of a language model and of its vision tower."""

import re
from collections.abc import Collection, Mapping

from modelkiln.weights import operations
from modelkiln.weights.expression import Reshaped, Tensor

_WITH_PAIRED_ROWS = ("llama", "mistral3")
"""In these architectures, the two rows that a rotary embedding turns together lie side by side."""
_WITH_ONE_ADDED = ("gemma3",)
"""The norms of these architectures multiply by one more than their weights, and the file has that sum."""
_HEADS = {"attn_q.weight": "head_count", "attn_k.weight": "head_count_kv"}
_PATCHES = "v.patch_embd.weight"
_MERGER = re.compile(r"v\.deepstack\.(\d{1,9})\.(.+)")


def _merged_layers(names: Collection[str]) -> list[int]:
    """Returns the layers of a vision tower whose results have a merger of their own."""
    return sorted({int(found[1]) for found in map(_MERGER.fullmatch, names) if found})


def _of_language_model(name: str, tensor: Tensor, architecture: str, metadata: Mapping[str, str]) -> Tensor:
    if architecture in _WITH_ONE_ADDED and name.endswith("norm.weight"):
        return operations.shifted(tensor, -1)
    if architecture in _WITH_PAIRED_ROWS and (key := _HEADS.get(name.split(".", 2)[-1])):
        heads = int(metadata[f"{architecture}.attention.{key}"])
        return operations.regrouped(tensor, tensor.shape[0] // heads // 2, 2)
    return tensor


def _stacked(frames: list[Tensor]) -> Tensor:
    """Makes one kernel for a few frames from the kernels of each."""
    outputs, inputs, *area = frames[0].shape
    rows = operations.joined([Reshaped(frame, [outputs * inputs, *area]) for frame in frames])
    return Reshaped(operations.regrouped(rows, len(frames), outputs * inputs), [outputs, inputs, len(frames), *area])


def restored(tensors: Mapping[str, Tensor], architecture: str, metadata: Mapping[str, str]) -> dict[str, Tensor]:
    """Returns the tensors with transformers' values and shapes, still in llama.cpp's names."""
    found, layers = dict[str, Tensor](), _merged_layers(tensors)
    for name, tensor in tensors.items():
        if merger := _MERGER.fullmatch(name):
            found[f"v.deepstack.{layers.index(int(merger[1]))}.{merger[2]}"] = tensor
        else:
            found[name] = tensor if name.startswith("v.") else _of_language_model(name, tensor, architecture, metadata)
    for query in [name for name in found if name.startswith("v.") and ".attn_q." in name]:
        parts = [found.pop(query.replace("attn_q", f"attn_{role}")) for role in "qkv"]
        found[query.replace("attn_q", "attn_qkv")] = operations.joined(parts)
    if f"{_PATCHES}.1" in found:
        found[_PATCHES] = _stacked([found[_PATCHES], found.pop(f"{_PATCHES}.1")])
    return found

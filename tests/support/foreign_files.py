"""Writes files as other programs do: GGUF, ONNX, and pickles that hold more than tensors."""

import os

import gguf
import numpy as np
import onnx
import onnx.parser
import torch
from onnx.numpy_helper import from_array

Type = gguf.GGMLQuantizationType
STORAGE = {
    "inline": {},
    "scattered": {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0},
    "single file": {"save_as_external_data": True, "location": "their.data", "size_threshold": 0},
}
X = np.random.default_rng(9).standard_normal((3, 5, 32), np.float32)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


class Callback(dict):
    pass


def write_gguf(file, tensors, kind=Type.Q8_0):
    """As ComfyUI-GGUF's tools write one. Returns the values that the file stands for."""
    writer, meant = gguf.GGUFWriter(file, "sd1"), {}
    for name, tensor in tensors.items():
        values, own = tensor.numpy(), kind if tensor.ndim > 1 and tensor.numel() % 32 == 0 else Type.F32
        if own == kind and values.shape[-1] % 32:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", values.shape)
            values = values.reshape(-1, 32)
        writer.add_tensor(name, blocks := gguf.quantize(values, own), raw_dtype=own)
        meant[name] = torch.tensor(gguf.dequantize(blocks, own)).reshape(tensor.shape)
    finish(writer)
    return meant


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(workspace, seed=0, storage="inline"):
    """Returns what it computes from X."""
    first, second = np.random.default_rng(seed).standard_normal((2, 32, 32), np.float32)
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        theirs (float[batch_size, tokens, 32] x) => (float[batch_size, ?] y) {
            unused = Neg(x)
            hidden = MatMul(x, first)
            product = MatMul(hidden, second)
            y = Reshape(product, flat)
        }
    """)
    tensors = {"first": first, "second": second, "flat": np.array([0, -1])}
    model.graph.initializer.extend(from_array(values, name) for name, values in tensors.items())
    (folder := workspace.folder / "theirs").mkdir(exist_ok=True)
    for file in folder.iterdir():
        file.unlink()
    onnx.save(model, folder / "net.onnx", **STORAGE[storage])
    workspace.settings('source = "theirs/net.onnx"\nbackend = "onnxruntime"\n')
    return (X @ first @ second).reshape(3, -1)

"""Quantizes tensors with comfy-kitchen and stores them as ComfyUI does. None of the arithmetic is modelkiln's."""

import json

import torch

from support.originals import as_bytes
from support.quantizing import layers, slots

# Each has ComfyUI's format, comfy-kitchen's layout and the options that it is given.
KINDS = {
    "int8": ("int8_tensorwise", "TensorWiseINT8Layout", {}),
    "int8 by row": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True}),
    "convrot": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", {}),
    "mxfp8": ("mxfp8", "TensorCoreMXFP8Layout", {}),
    "w4a4": ("convrot_w4a4", "TensorCoreConvRotW4A4Layout", {}),
    "w4a8": ("asym_w4a8_int8", "AsymW4A8Int8Layout", {}),
    "w4a8 with offsets": ("asym_w4a8_int8", "AsymW4A8Int8Layout", {"symmetric": False, "codebook": False}),
    "w6a8": ("w6a8_int8", "AsymW4A8Int8Layout", {"bits": 6, "codebook": False}),
}
_GROUPED = {"scale": "weight_s_rel", **{name: f"weight_{name}" for name in ("s_channel", "codebook", "correction")}}
_ROLES = {
    "nvfp4": {"scale": "weight_scale_2", "block_scale": "weight_scale"},
    "awq_w4a16": {"scale": "weight_scale", "zeros": "weight_zero"},
    "asym_w4a8_int8": _GROUPED,
    "w6a8_int8": _GROUPED,
}


def group_for(width):
    return max(size for size in (4, 16, 64, 256) if width % size == 0)


def _awq(weight):
    """comfy-kitchen only reads this format, so these codes and scales are random."""
    from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

    (rows, width), random, layout = weight.shape, torch.Generator().manual_seed(0), "TensorCoreAWQW4A16Layout"
    scale, zeros = torch.randn(2, width // 64, rows, generator=random)
    given = {"scale": scale, "zeros": zeros, "orig_dtype": torch.float32, "orig_shape": (rows, width)}
    codes = torch.randint(-128, 128, (rows, width // 2), generator=random, dtype=torch.int8)
    return QuantizedTensor(codes, layout, get_layout_class(layout).Params(**given))


def quantized(weight, kind):
    """Returns a layer's tensors by their last names, what the file declares of it, and their values."""
    from comfy_kitchen.tensor import QuantizedTensor

    if kind == "awq":
        declared, tensor = {"format": "awq_w4a16"}, _awq(weight)
    else:
        name, layout, options = KINDS[kind]
        declared = {"format": name} | ({"convrot": True} if "convrot" in options else {})
        rotation = {"convrot_groupsize": group_for(weight.shape[1])} if kind[0] in "cw" else {}
        declared, tensor = declared | rotation, QuantizedTensor.from_float(weight, layout, **options, **rotation)
    roles = _ROLES.get(declared["format"], {"scale": "weight_scale"})
    beside = {role: values for field, role in roles.items() if (values := getattr(tensor.params, field)) is not None}
    return {"weight": tensor._qdata, **beside}, declared, tensor.dequantize()


def stored_as(tensors, kind, wanted=lambda name: True, in_header=False):
    """Returns a file's tensors and metadata, and the values that they stand for."""
    stored, meant, layers = dict(tensors), dict(tensors), {}
    for name, weight in tensors.items():
        if weight.ndim == 2 and name.endswith(".weight") and wanted(name):
            layer = name.removesuffix(".weight")
            own, layers[layer], meant[name] = quantized(weight, kind)
            stored |= {f"{layer}.{role}": values for role, values in own.items()}
            stored |= {} if in_header else {f"{layer}.comfy_quant": as_bytes(layers[layer])}
    return stored, {"_quantization_metadata": json.dumps({"layers": layers})} if in_header else None, meant


def linear(x, weight, quantization):
    """Computes a layer as comfy-kitchen does. For NVFP4, each row and each token is taken for a tensor of its own."""
    import comfy_kitchen

    if quantization == "w8a8":
        own, declared, _ = quantized(weight, "convrot")
        given = {"out_dtype": torch.float32, "convrot": True, "convrot_groupsize": declared["convrot_groupsize"]}
        return comfy_kitchen.int8_linear(x, own["weight"], own["weight_scale"], **given)

    def rounded(rows):
        return torch.cat([quantized(row[None], quantization)[2] for row in rows])

    return (rounded(x.flatten(0, -2)) @ rounded(weight).T).reshape(*x.shape[:-1], -1)


def unrotated(codes, scales):
    from comfy_kitchen.backends.eager.quantization import dequantize_int8_convrot_weight

    return dequantize_int8_convrot_weight(codes, scales, group_for(codes.shape[1])).numpy()


def weights_in(step, quantization):
    """Returns the floats that a quantized artifact's layers stand for, by comfy-kitchen's and PyTorch's arithmetic."""
    stored, found = slots(step.folder), {}
    for name in layers(step.folder):
        codes, scales = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        scales = scales.reshape(len(codes), -1)
        if quantization == "w8a8":
            found[f"{name}.weight"] = unrotated(codes, scales)
            continue
        if quantization == "nvfp4":
            scales = scales * stored[f"{name}.row_scale"][:, None]
        scales = 2 ** (scales - 127) if quantization == "mxfp8" else scales
        found[f"{name}.weight"] = (codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)).numpy()
    return found

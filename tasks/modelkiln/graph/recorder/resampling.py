"""Gives the ONNX nodes for padding, pooling and resizing."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.nn import functional

from modelkiln.graph.recorder.recording import Recording
from modelkiln.graph.recorder.traced import Traced
from modelkiln.graph.recorder.translating import decomposes, is_always, per_axis, require, translates

_NEAREST = {
    "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "nearest-exact": {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"},
}


@decomposes("pad")
def _pad_from_itself(x: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    """Pads with a tensor's own values by gathering them, which every compiler can do along any axis."""
    if mode == "constant":
        return functional.pad(x.int(), pad, value=value).bool() if x.dtype == torch.bool else NotImplemented
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), pad[::2], pad[1::2], strict=False):
        if not (is_always(before, 0) and is_always(after, 0)):
            positions, last = torch.arange(x.shape[axis] + before + after) - before, x.shape[axis] - 1
            if mode == "reflect":
                positions = last - (last - positions.abs()).abs()
            x = x.index_select(axis, positions % (last + 1) if mode == "circular" else positions.clamp(0, last))
    return x


@translates("pad")
def _pad(r: Recording, result: Traced, x: Traced, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    untouched = [0] * (x.ndim - len(pad) // 2)
    filling = [r.tensor(value, x.dtype)] if value else []
    return r.op("Pad", x, r.ints([*untouched, *pad[-2::-2], *untouched, *pad[::-2]]), *filling, mode="constant")


def _window(x: Traced, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    require(not ceil_mode, "pooling that rounds up")
    kernel, strides, pads = (per_axis(value, x.ndim - 2) for value in (kernel_size, stride or kernel_size, padding))
    require(all(isinstance(size, int) for size in (*kernel, *strides)), "pooling over a dynamic window")
    return {"kernel_shape": kernel, "strides": strides} | ({"pads": pads * 2} if any(pads) else {})


@translates("avg_pool1d", "avg_pool2d", "avg_pool3d")
def _average_pool(
    r: Recording,
    result: Traced,
    x: Traced,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: None = None,
) -> ir.Value:
    require(divisor_override is None, "pooling with its own divisor")
    window = _window(x, kernel_size, stride, padding, ceil_mode)
    return r.op(
        "AveragePool", x, **window, **({"count_include_pad": int(count_include_pad)} if "pads" in window else {})
    )


@translates("max_pool1d", "max_pool2d", "max_pool3d")
def _max_pool(
    r: Recording,
    result: Traced,
    x: Traced,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> ir.Value:
    require(not return_indices and set(per_axis(dilation, 1)) == {1}, "pooling that is dilated, or gives indices")
    return r.op("MaxPool", x, **_window(x, kernel_size, stride, padding, ceil_mode))


@decomposes("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def _adaptive_pool(x: Any, output_size: Any) -> Any:
    """Averages along each axis with a matrix, whose rows are the windows."""
    for axis, count in enumerate(per_axis(output_size, x.ndim - 2), 2):
        if count is not None:
            length, windows = x.shape[axis], torch.arange(count)
            positions = torch.arange(length)[:, None]
            is_in = (positions >= windows * length // count) & (positions * count < (windows + 1) * length)
            x = (x.movedim(axis, -1) @ (is_in / is_in.sum(0)).to(x.dtype)).movedim(-1, axis)
    return x


@decomposes("interpolate")
def _interpolate_by_area(x: Any, size: Any, scale_factor: Any, mode: str, **_: Any) -> Any:
    return _adaptive_pool(x, size) if mode == "area" and size is not None else NotImplemented


@translates("interpolate")
def _interpolate(
    r: Recording,
    result: Traced,
    x: Traced,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> ir.Value:
    require(mode != "area" and not antialias, "resizing that averages")
    if size is not None or recompute_scale_factor:
        target, is_whole = [None, None, r.ints(result.shape)], False
    else:
        factors = [float(factor) for factor in per_axis(scale_factor, x.ndim - 2)]
        target, is_whole = [None, torch.tensor([1.0, 1.0, *factors])], all(map(float.is_integer, factors))
    if mode in _NEAREST:
        # At a multiple of the size, both ways of finding the nearest pixel agree.
        return r.op("Resize", x, *target, mode="nearest", **_NEAREST["nearest" if is_whole else mode])
    transformation = "align_corners" if align_corners else "half_pixel"
    kind = "cubic" if mode == "bicubic" else "linear"
    resized = r.op(
        "Resize", r.tensor(x, torch.float32), *target, mode=kind, coordinate_transformation_mode=transformation
    )
    return r.cast(resized, result.dtype)

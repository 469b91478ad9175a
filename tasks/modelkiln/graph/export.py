"""Writes a component's graph, and the table of where its weights go, without loading a weight."""

import json
import math
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from modelkiln.errors import KilnError
from modelkiln.graph import tracers
from modelkiln.graph.own import refusing_choices_by_size
from modelkiln.graph.packing import Packing, pack, shape_of
from modelkiln.graph.recorder.recording import NotRecordable, onnx_type
from modelkiln.graph.wrapper import Wrapper
from modelkiln.quantize.layout import Quantized, QuantizeRequest
from modelkiln.quantize.rewrite import quantize
from modelkiln.store.layout import GRAPH, LAYOUT, WEIGHTS, Slot, lay_out, layout_json, regions
from modelkiln.util.dtypes import CODES, PRECISIONS
from modelkiln.util.wording import one_line

_STORED_TYPES = {onnx_type(getattr(torch, precision.name)) for precision in PRECISIONS.values()}
_GraphAndWeights = tuple[ir.Model, list[ir.Value]]


def _as_stored(weight: Any) -> tuple[str, str, list[int]]:
    """Returns a weight's name, type and shape in weights.pb, where two values of four bits share a byte."""
    shape = shape_of(weight)
    if weight.dtype == ir.DataType.INT4:
        return weight.name, "U8", [shape[0], shape[1] // 2]
    return weight.name, CODES[weight.dtype.numpy().name], shape


def _attach(model: ir.Model, weights: list[ir.Value], at_run_time: bool) -> list[Slot]:
    """Gives each weight that the graph reads its slot in weights.pb, and returns those slots."""
    packed = pack(model, weights) if at_run_time else {weight: Packing() for weight in weights if weight.uses()}
    slots = [
        slot._replace(parts=packing.parts, axes=packing.axes)
        for slot, packing in zip(lay_out(list(map(_as_stored, packed)), at_run_time), packed.values(), strict=True)
    ]
    for weight, slot in zip(packed, slots, strict=True):
        dtype, shape = ir.DataType(weight.dtype or 0), weight.shape or ir.Shape([])
        weight.const_value = ir.ExternalTensor(WEIGHTS, slot.offset, slot.length, dtype, shape=shape, name=slot.name)
        model.graph.register_initializer(weight)
    return slots


def _trace(module: Wrapper, remake: Callable[[], Wrapper], opset: int) -> tuple[dict[str, str], _GraphAndWeights]:
    """Returns the stats that say which tracer ran, and its result."""
    if module.network.architecture.is_own:
        # The recorder is tested only on our families' calls.
        with refusing_choices_by_size():
            return {"tracer": "torch.onnx.export"}, tracers.export(module, opset)
    try:
        return {"tracer": "recorder"}, tracers.record(module, opset)
    except (NotRecordable, TypeError) as reason:  # TypeError: a Size where only a number will do
        traceback.print_exc()
        warning = (
            f"{module.network.architecture.name} was traced by torch.onnx.export, because {reason}. That is slower, "
            "and its attention may not be fused. Check the engine with `verify`, and please report this config."
        )
        return {"tracer": "torch.onnx.export", "warning": warning}, tracers.export(remake(), opset)


def _refusal(error: BaseException, module: Wrapper) -> KilnError:
    while error.__cause__:
        error = error.__cause__
    first_line, architecture = str(error).strip().partition("\n")[0], module.network.architecture
    why = one_line(first_line or error)
    if not architecture.is_own:
        return KilnError(
            f"{architecture.name} cannot be traced with this config: {why}. If the model runs in "
            f"{architecture.libraries[0]}, please report its config; if not, correct that."
        )
    if "user-specified ranges" in first_line:
        why = "it fixes a size that `inputs` lets vary, as range() of a size does"
    return KilnError(
        f"torch.onnx.export cannot trace {architecture.name}: {why}. "
        "Correct the module, or its `inputs`, `outputs` and `size_step`."
    )


def write_graph(
    module: Wrapper,
    remake: Callable[[], Wrapper],
    opset: int,
    quantizing: QuantizeRequest | None,
    runtime_weights: bool,
    folder: Path,
) -> dict[str, Any]:
    """Writes model.onnx and layout.json. `remake` makes the module again, as a failed recording leaves it changed."""
    stored = {name: list(tensor.shape) for name, tensor in module.model.state_dict().items()}
    try:
        tracer, (model, weights) = _trace(module, remake, opset)
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        traceback.print_exc()
        raise _refusal(error, module) from error

    # The exporter's notes hold this machine's paths.
    for clean_up in (common.RemoveUnusedNodesPass(), common.ClearMetadataAndDocStringPass()):
        clean_up(model)
    if odd := next((weight for weight in weights if weight.uses() and weight.dtype not in _STORED_TYPES), None):
        raise KilnError(f"{odd.name} is stored, and is not of a floating type. Register it with persistent=False.")
    quantized = Quantized()
    if quantizing:
        weights, quantized = quantize(model, weights, quantizing)
    slots = _attach(model, weights, runtime_weights)
    unreached = {name: stored[name] for name in sorted(stored.keys() - {region.name for region in regions(slots)})}
    model.graph.name, model.producer_name, model.producer_version = module.network.name, "modelkiln", None
    ir.save(model, folder / GRAPH)
    # A LoRA that is given to a running engine is checked against these too, and there may be no checkpoint at hand.
    layout = layout_json(slots) | quantized.document() | ({"unreached": unreached} if runtime_weights else {})
    (folder / LAYOUT).write_text(json.dumps(layout), encoding="utf-8")
    stats = {
        **tracer,
        "nodes": len(model.graph),
        "tensors": len(slots),
        "parameters": sum(math.prod(slot.shape) for slot in quantized.module_regions(regions(slots))),
        "unreached": list(unreached),
    }
    if quantizing:
        stats |= {"quantized_layers": len(quantized.layers), "fp8_attention": len(quantized.attention)}
    return stats

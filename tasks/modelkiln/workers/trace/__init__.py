"""Writes a component's graph, and the table of where its weights go, without loading a weight."""

import json
import math
import sys
import traceback
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from modelkiln import progress
from modelkiln.dtypes import CODES, PRECISIONS
from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.models.spec import OwnModule
from modelkiln.requests import TraceRequest
from modelkiln.store.layout import GRAPH, LAYOUT, WEIGHTS, Slot, lay_out, layout_json
from modelkiln.workers.trace import tracers
from modelkiln.workers.trace.branches import refusing_choices_by_size
from modelkiln.workers.trace.recording import NotRecordable, onnx_type
from modelkiln.workers.trace.wrapper import Wrapper

_STORED_TYPES = {onnx_type(getattr(torch, each.name)): CODES[each.name] for each in PRECISIONS.values()}
Traced = tuple[ir.Model, list[ir.Value]]


def _attach(model: ir.Model, weights: list[ir.Value]) -> list[Slot]:
    used = [weight for weight in weights if weight.uses()]
    if odd := next((weight for weight in used if weight.dtype not in _STORED_TYPES), None):
        raise KilnError(f"{odd.name} is stored, and is not of a floating type. Register it with persistent=False.")
    shapes = [weight.shape.numpy() if weight.shape else () for weight in used]
    slots = lay_out(
        (str(weight.name), _STORED_TYPES[ir.DataType(weight.dtype or 0)], shape)
        for weight, shape in zip(used, shapes, strict=True)
    )
    for weight, slot in zip(used, slots, strict=True):
        dtype, shape = ir.DataType(weight.dtype or 0), ir.Shape(slot.shape)
        weight.const_value = ir.ExternalTensor(WEIGHTS, slot.offset, slot.length, dtype, shape=shape, name=slot.name)
        model.graph.register_initializer(weight)
    return slots


def _trace(request: TraceRequest) -> tuple[str, Traced]:
    try:
        return "recorder", tracers.record(Wrapper(request), request.opset)
    except (NotRecordable, TypeError) as reason:  # TypeError: a Size where only a number will do
        print(f"Using torch.onnx.export, which is slower, because {reason}.", file=sys.stderr)
        return "torch.onnx.export", tracers.export(Wrapper(request), request.opset)


def _trace_own(request: TraceRequest) -> tuple[str, Traced]:
    """Traces a user's module with PyTorch's exporter, as the recorder is tested only on our families' calls."""
    module = Wrapper(request)
    try:
        with refusing_choices_by_size():
            return "torch.onnx.export", tracers.export(module, request.opset)
    except KilnError:
        raise
    except Exception as error:
        traceback.print_exc()
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        why = str(cause).strip().partition("\n")[0].rstrip(".")
        if "user-specified ranges" in why:
            why = "it fixes a size that `inputs` lets vary, as range() of a size does"
        raise KilnError(
            f"torch.onnx.export cannot trace {module.network.architecture.name}: {why}. "
            "Correct the module, or its `inputs`, `outputs` and `size_step`."
        ) from error


def run(request: TraceRequest, folder: Path) -> dict[str, Any]:
    progress.phase("tracing")
    is_own = isinstance(request.module.network, OwnModule)
    tracer, (model, weights) = (_trace_own if is_own else _trace)(request)

    # The exporter's notes hold this machine's paths.
    for clean_up in (common.RemoveUnusedNodesPass(), common.ClearMetadataAndDocStringPass()):
        clean_up(model)
    slots = _attach(model, weights)
    model.graph.name, model.producer_name, model.producer_version = (
        find_network(request.module.network).name,
        "modelkiln",
        None,
    )
    ir.save(model, folder / GRAPH)
    (folder / LAYOUT).write_text(json.dumps(layout_json(slots)), encoding="utf-8")
    return {
        "tracer": tracer,
        "nodes": len(model.graph),
        "tensors": len(slots),
        "parameters": sum(math.prod(slot.shape) for slot in slots),
    }

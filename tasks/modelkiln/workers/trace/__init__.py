"""Writes a component's graph, and the table of where its weights go, without loading a weight."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.models import NETWORKS
from modelkiln.store.layout import GRAPH, LAYOUT, WEIGHTS, Slot, lay_out, layout_json
from modelkiln.workers.trace import tracers
from modelkiln.workers.trace.recording import NotRecordable
from modelkiln.workers.trace.subject import Subject

_STORED_TYPES = {ir.DataType.FLOAT: "F32", ir.DataType.FLOAT16: "F16", ir.DataType.BFLOAT16: "BF16"}


def _attach(model: ir.Model, weights: list[ir.Value]) -> list[Slot]:
    used = [weight for weight in weights if weight.uses()]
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


def run(
    folder: Path,
    network: str,
    config: dict[str, Any],
    filled_config: dict[str, Any],
    latent_factor: int,
    precision: str,
    keep_fp32: list[str],
    opset: int,
    options: dict[str, Any],
) -> dict[str, Any]:
    def subject() -> Subject:
        signature = NETWORKS[network].signature(filled_config, latent_factor)
        return Subject(NETWORKS[network], config, signature, precision, keep_fp32, options)

    try:
        tracer, (model, weights) = "recorder", tracers.record(subject(), opset)
    except (NotRecordable, TypeError) as reason:  # TypeError: a Size where only a number will do
        print(f"Using torch.onnx.export, which is slower, because {reason}.", file=sys.stderr)
        tracer, (model, weights) = "torch.onnx.export", tracers.export(subject(), opset)

    # The exporter's notes hold this machine's paths.
    for clean_up in (common.RemoveUnusedNodesPass(), common.ClearMetadataAndDocStringPass()):
        clean_up(model)
    slots = _attach(model, weights)
    model.graph.name, model.producer_name, model.producer_version = network, "modelkiln", None
    ir.save(model, folder / GRAPH)
    (folder / LAYOUT).write_text(json.dumps(layout_json(slots)), encoding="utf-8")
    return {
        "tracer": tracer,
        "nodes": len(model.graph),
        "tensors": len(slots),
        "parameters": sum(math.prod(slot.shape) for slot in slots),
    }

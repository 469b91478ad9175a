"""Writes a component's graphs, and the table of where their weights go, without loading a weight."""

import contextlib
import json
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from modelkiln.errors import KilnError
from modelkiln.graph import fallback, tracers
from modelkiln.graph.own import refusing_choices_by_size
from modelkiln.graph.packing import Packing, pack, shape_of
from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.graph.recorder.traced import onnx_type
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models.spec import ObservedNetwork
from modelkiln.quantize.layout import Quantized, QuantizeRequest
from modelkiln.quantize.rewrite import quantize
from modelkiln.quantize.schemes import find_scheme
from modelkiln.store.layout import GRAPH, LAYOUT, WEIGHTS, Slot, lay_out, layout_json, of_call, regions
from modelkiln.util.dtypes import CODES, PRECISIONS
from modelkiln.util.wording import one_line

_STORED_TYPES = {onnx_type(getattr(torch, precision.name)) for precision in PRECISIONS.values()}
_GraphAndWeights = tuple[ir.Model, list[ir.Value]]
_Packings = dict[ir.Value, Packing]


def _as_stored(weight: Any) -> tuple[str, str, list[int]]:
    """Returns a weight's name, type and shape in weights.pb, where two values of four bits share a byte."""
    shape = shape_of(weight)
    if weight.dtype.bitwidth == 4:
        return weight.name, "U8", [shape[0], shape[1] // 2]
    return weight.name, CODES[weight.dtype.numpy().name], shape


def _unpacked(weights: Sequence[ir.Value]) -> _Packings:
    return {weight: Packing() for weight in weights if weight.uses()}


def _pack(graphs: Sequence[_GraphAndWeights], on_host: Sequence[ir.Value], at_run_time: bool) -> list[_Packings]:
    """Packs the weights that no compiler will see, and returns the weights that each graph reads from now on."""
    # Several graphs would each pack the weights in their own way.
    if not at_run_time or len(graphs) > 1:
        return [_unpacked(weights) for _, weights in graphs]
    model, weights = graphs[0]
    whole = {weight.name for weight in on_host}
    packed = pack(model, [weight for weight in weights if weight.name not in whole])
    return [packed | _unpacked([weight for weight in weights if weight.name in whole])]


def _slots(packed: Sequence[_Packings], on_host: Sequence[ir.Value], at_run_time: bool) -> dict[str, Slot]:
    """Returns the slot in weights.pb of each weight that a graph or the pipeline reads, by its name."""
    stored: dict[str, tuple[tuple[str, str, list[int]], Packing]] = {}
    for weight, packing in (pair for own in packed for pair in own.items()):
        if stored.setdefault(str(weight.name), (_as_stored(weight), packing))[0] != _as_stored(weight):
            layer = str(weight.name).removesuffix(".weight")
            raise KilnError(f"{layer} can be quantized in only some of its network's calls. Add it to keep_float.")
    for weight in on_host:
        stored.setdefault(str(weight.name), (_as_stored(weight), Packing()))
    slots = {}
    for slot in lay_out([tensor for tensor, _ in stored.values()], at_run_time):
        _, packing = stored[slot.name]
        slots[slot.name] = slot._replace(parts=packing.parts, axes=packing.axes)
    return slots


def _attach(graphs: Sequence[_GraphAndWeights], on_host: Sequence[ir.Value], at_run_time: bool) -> list[Slot]:
    """Points each graph's weights at their slots in weights.pb, and returns all of that file's slots."""
    packed = _pack(graphs, on_host, at_run_time)
    slots = _slots(packed, on_host, at_run_time)
    for (model, _), own in zip(graphs, packed, strict=True):
        for weight in own:
            slot, dtype, shape = slots[str(weight.name)], ir.DataType(weight.dtype or 0), weight.shape or ir.Shape([])
            weight.const_value = ir.ExternalTensor(
                WEIGHTS, slot.offset, slot.length, dtype, shape=shape, name=slot.name
            )
            model.graph.register_initializer(weight)
    return list(slots.values())


def _exported(module: Wrapper, opset: int, not_recorded: NotRecordable) -> _GraphAndWeights:
    architecture = module.network.architecture
    try:
        with refusing_choices_by_size() if architecture.is_own else contextlib.nullcontext():
            return fallback.export(module, opset)
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        traceback.print_exc()
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        why = one_line(str(cause).strip() or type(cause).__name__)
        if "user-specified ranges" in why:
            why = "it fixes a size that `inputs` lets vary, as range() of a size does"
        cure = "Correct the module, or its `inputs`, `outputs` and `size_step`."
        if not architecture.is_own:
            cure = f"If the model runs in {architecture.libraries[0]}, please report its config; if not, correct that."
        raise KilnError(
            f"modelkiln cannot trace {architecture.name}: {not_recorded}. Nor can torch.onnx.export: {why}. {cure}"
        ) from error


def trace(module: Wrapper, remake: Callable[[], Wrapper], opset: int) -> tuple[dict[str, str], _GraphAndWeights]:
    """Returns the stats that say which tracer ran, and its result. A failed recording leaves the module changed."""
    stats, architecture = {"tracer": "recorder"}, module.network.architecture
    try:
        model, weights = tracers.record(module, opset)
    except NotRecordable as reason:
        traceback.print_exc()
        if isinstance(module.spec.network, ObservedNetwork):
            raise KilnError(
                f"modelkiln cannot trace {architecture.name} at this precision: {reason}. Build it at another, or add "
                f"{module.network.name} to in_pytorch."
            ) from reason
        stats["tracer"], (model, weights) = "torch.onnx.export", _exported(remake(), opset, reason)
        if not architecture.is_own:
            stats["warning"] = (
                f"{architecture.name} was traced by torch.onnx.export, because {reason}. That is slower, and its "
                "attention may not be fused. Check the engine with `verify`, and please report this config."
            )
    # The exporter's notes hold this machine's paths.
    for clean_up in (common.RemoveUnusedNodesPass(), common.ClearMetadataAndDocStringPass()):
        clean_up(model)
    if odd := next((weight for weight in weights if weight.uses() and weight.dtype not in _STORED_TYPES), None):
        raise KilnError(f"{odd.name} is stored, and is not of a floating type. Register it with persistent=False.")
    return stats, (model, weights)


def write_graphs(
    modules: Sequence[Callable[[], Wrapper]],
    opset: int,
    quantizing: QuantizeRequest | None,
    runtime_weights: bool,
    folder: Path,
    notes: Sequence[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    """Writes a graph for each of a network's calls, given what makes its module, and layout.json for them all."""
    graphs, layers, attention, stats = [], dict[str, Any](), dict[str, Any](), dict[str, Any]()
    for make in modules:
        module = make()
        stored = {name: list(tensor.shape) for name, tensor in module.model.state_dict().items()}
        stats, (model, weights) = trace(module, make, opset)
        if quantizing:
            weights, quantized = quantize(model, weights, find_scheme(quantizing.quantization), quantizing)
            layers |= {layer.name: layer for layer in quantized.layers}
            attention |= {one.name: one for one in quantized.attention}
        model.graph.name, model.producer_name, model.producer_version = module.network.name, "modelkiln", None
        graphs.append((model, weights))
    quantized = Quantized(list(layers.values()), list(attention.values()))
    read_by_pipeline = module.network.host_weights if isinstance(module.spec.network, ObservedNetwork) else ()
    on_host = [ir.val(name, ir.DataType.FLOAT, ir.Shape(stored[name])) for name in read_by_pipeline]
    slots = _attach(graphs, on_host, runtime_weights)
    unreached = {name: stored[name] for name in sorted(stored.keys() - {region.name for region in regions(slots)})}
    for index, (model, _) in enumerate(graphs):
        tracers.note(model, **(notes[index] if notes else {}))
        ir.save(model, folder / of_call(GRAPH, index))
    # A LoRA that is given to a running engine is checked against these too, and there may be no checkpoint at hand.
    layout = layout_json(slots) | quantized.document() | ({"unreached": unreached} if runtime_weights else {})
    (folder / LAYOUT).write_text(json.dumps(layout), encoding="utf-8")
    stats |= {
        "nodes": sum(len(model.graph) for model, _ in graphs),
        "tensors": len(slots),
        "parameters": sum(math.prod(slot.shape) for slot in quantized.module_regions(regions(slots))),
        "unreached": list(unreached),
    }
    if quantizing:
        stats |= {"quantized_layers": len(quantized.layers), "fp8_attention": len(quantized.attention)}
    return stats

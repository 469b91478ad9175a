"""Compares a graph with its module at given sizes. An exporter can freeze a size with no branch in sight."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from accelerate import init_empty_weights
from torch.utils._python_dispatch import TorchDispatchMode

from modelkiln.errors import KilnError
from modelkiln.graph.export import write_graphs
from modelkiln.graph.optimize import hide_weights
from modelkiln.graph.passes import fold_constants
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models import find_network
from modelkiln.models.dims import Signature, Sizes
from modelkiln.models.spec import ModuleSpec
from modelkiln.quantize.layout import Layout
from modelkiln.runtime.examples import example_inputs
from modelkiln.runtime.rounding import widen
from modelkiln.store.layout import GRAPH, LAYOUT, Slot, parse_layout
from modelkiln.util import progress
from modelkiln.util.arrays import to_numpy
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.util.seeding import seeded_values
from modelkiln.util.wording import one_line

MAX_VALUES = 400_000_000
"""Where a call's weights and results have more values than this, only shapes are compared."""
# They lie on both sides of the traced example, and mix odd and even.
_PROBES = {"batch": (3, 4, 3), "height": (40, 107, 136), "width": (57, 48, 141), "sequence_length": (7, 40, 64)}
_PROBES["frames"] = (4, 9, 17)


class _ModuleFails(Exception):
    """Says that the module itself refuses the sizes that it was called with."""


class _Counter(TorchDispatchMode):
    """Counts the values in the results of all operators."""

    values = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.values += result.numel() if isinstance(result, torch.Tensor) and not function.is_view else 0
        return result


def _error(actual: Any, expected: Any) -> float:
    """Returns the relative error that one value in a thousand exceeds. Rarer ones may be ties, as in an argmax."""
    actual, expected = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (actual, expected))
    if not expected.size:
        return 0
    return float(np.quantile(np.abs(actual - expected), 0.999) / (np.sqrt(np.mean(expected**2)) or 1))


def _laid_out(slot: Slot, state: Mapping[str, Any]) -> Any:
    values = torch.cat([state[name] for name in slot.parts]) if slot.parts else state[slot.name]
    return (values.permute(slot.axes) if slot.axes else values).contiguous().numpy()


def _in_float(module: ModuleSpec, precision: str, graph: Path) -> tuple[onnx.ModelProto, dict[str, Slot]]:
    """Returns a graph and its slots. A quantized one is traced again in float, so that only a frozen size shows."""
    model, layout = onnx.load(graph, load_external_data=False), Layout(graph.with_name(LAYOUT).read_bytes())
    if not layout.quantized.layers:
        return model, {slot.name: slot for slot in parse_layout(layout.document)}
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    with tempfile.TemporaryDirectory() as folder:
        write_graphs([partial(Wrapper, module, precision, ())], opset, None, False, Path(folder))
        return _in_float(module, precision, Path(folder, GRAPH))


class _Comparison:
    def __init__(self, module: ModuleSpec, precision: str, graph: Path) -> None:
        self._module, self._network = module, find_network(module.network)
        self._dtype = getattr(torch, PRECISIONS[precision].name)
        self._graph, self._slots = _in_float(module, precision, graph)

    def _open(self) -> ir.Model:
        hide_weights((model := ir.from_proto(self._graph)).graph)
        if self._dtype != torch.float32:
            widen(model)
        return model

    def _call(self, model: Any, inputs: Mapping[str, Any]) -> Sequence[Any]:
        with torch.no_grad():
            return self._network.forward(model, self._module, inputs)

    def _dry_run(self, sizes: Sizes) -> tuple[list[list[int]], int]:
        """Returns the module's shapes, and how many values a real call would hold."""
        with init_empty_weights(include_buffers=False):
            model = self._network.architecture.instantiate(self._module.config).to("meta").float()
        with torch.device("meta"), _Counter() as counter:
            inputs = {
                tensor.name: torch.empty(tensor.sized(sizes), dtype=getattr(torch, tensor.dtype or "float32"))
                for tensor in self._module.signature.inputs
            }
            shapes = [list(output.shape) for output in self._call(model, inputs)]
        return shapes, counter.values + sum(weight.numel() for weight in model.parameters())

    def _inferred_shapes(self, sizes: Sizes) -> list[list[Any]]:
        graph = (model := self._open()).graph
        for value, declared in zip(graph.inputs, self._module.signature.inputs, strict=False):
            value.shape = ir.Shape(declared.sized(sizes))
        for value in (output for node in graph.all_nodes() for output in node.outputs):
            value.shape = None
        fold_constants(model)
        onnx.shape_inference.infer_shapes(ir.to_proto(model), strict_mode=True)
        return [list(output.shape or ()) for output in graph.outputs]

    def _shape_difference(self, sizes: Sizes, expected: Sequence[list[int]]) -> str | None:
        try:
            found = self._inferred_shapes(sizes)
        except onnx.shape_inference.InferenceError as error:
            return f"its shapes do not fit together ({one_line(error)})"
        for name, ours, theirs in zip(self._module.signature.outputs, found, expected, strict=True):
            if any(isinstance(size, int) and size != other for size, other in zip(ours, theirs, strict=False)):
                return f"{name} has shape {ours}, not {theirs}"
        return None

    def _seeded(self, sizes: Sizes) -> tuple[Any, dict[str, Any]]:
        torch.manual_seed(0)
        model = self._network.architecture.instantiate(self._module.config).to(self._dtype).float()
        for name, parameter in model.named_parameters():
            parameter.data = torch.as_tensor(seeded_values(name, tuple(parameter.shape), 0))
        inputs = example_inputs(self._module, sizes)
        for name, values in inputs.items():
            if values.dtype == np.float32:
                # Positive for a logarithm's sake, and rising along each axis so that an average tells its position.
                for ramp in np.ix_(*(np.linspace(0.5, 1.5, size, dtype=np.float32) for size in values.shape)):
                    inputs[name] = values = np.abs(values) * ramp
        return model, inputs

    def _run_module(self, model: Any, inputs: Mapping[str, Any], noise: float = 0) -> list[Any]:
        tensors = {name: torch.tensor(values) for name, values in inputs.items()}
        for tensor in (*tensors.values(), *model.parameters()) if noise else ():
            tensor.data = tensor * (1 + noise * torch.randn_like(tensor)) if tensor.is_floating_point() else tensor
        try:
            return [to_numpy(output) for output in self._call(model, tensors)]
        except Exception as error:
            raise _ModuleFails(one_line(error)) from error

    def _value_difference(self, sizes: Sizes) -> str | None:
        model, inputs = self._seeded(sizes)
        expected, graph = self._run_module(model, inputs), self._open()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(ir.to_proto(graph).SerializeToString(), options)
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            return self._shape_difference(sizes, [list(output.shape) for output in expected])
        state = model.state_dict()
        names = [str(value.name) for value in graph.graph.inputs if value.name not in inputs]
        weights = {name: _laid_out(self._slots[name], state) for name in names}
        try:
            actual = session.run(None, inputs | weights)
        except Exception as error:
            return f"it fails to run ({one_line(error)})"
        # What rounding alone, or a module that draws random numbers, can change.
        shaken = self._run_module(model, inputs, max(torch.finfo(self._dtype).eps / 4, 1e-6))
        for name, ours, theirs, other in zip(self._module.signature.outputs, actual, expected, shaken, strict=True):
            if ours.shape != theirs.shape:
                return f"{name} has shape {list(ours.shape)}, not {list(theirs.shape)}"
            if other.shape == theirs.shape and (off := _error(ours, theirs)) > max(5e-3, 10 * _error(other, theirs)):
                return f"{name} is off by {off:.1%}"
        return None

    def difference(self, sizes: Sizes) -> str | None:
        shapes, values = None, 0
        with contextlib.suppress(Exception):  # It may need data. If it refuses these sizes, the real call says so.
            shapes, values = self._dry_run(sizes)
        if shapes and values > MAX_VALUES:
            return self._shape_difference(sizes, shapes)
        return self._value_difference(sizes)


def _at(sizes: Sizes) -> str:
    return "At " + (", ".join(f"{axis} = {size}" for axis, size in sizes.items()) or "its only size")


def _frozen(sizes: Sizes, difference: str) -> KilnError:
    return KilnError(
        f"{_at(sizes)}, the graph differs from the module: {difference}. The exporter has probably frozen a size, as "
        "it does in split() and adaptive pooling. Give that size as a number in `inputs`, set `size_step`, or write "
        "that step another way."
    )


def _probes(signature: Signature) -> list[Sizes]:
    limits = {axis: signature.limit(axis) for axis in signature.axes}
    return [
        {axis: -(-_PROBES[axis][probe] // limit.step) * limit.step + limit.offset for axis, limit in limits.items()}
        for probe in range(3 if limits else 1)
    ]


def require_general(module: ModuleSpec, precision: str, graph: Path) -> None:
    """Refuses a graph that is right at no other size than the traced one."""
    comparison, faults = _Comparison(module, precision, graph), []
    for sizes in _probes(module.signature):
        with contextlib.suppress(_ModuleFails):
            if (difference := comparison.difference(sizes)) is None:
                return
            faults.append(_frozen(sizes, difference))
    if faults:
        raise faults[0]


def require_right_at(
    module: ModuleSpec, precision: str, graph: Path, built: Sequence[Sizes], nearby: Sequence[Sizes]
) -> None:
    """Refuses a graph that is wrong at any of these sizes. The module itself may refuse the `nearby` ones."""
    progress.phase("comparing the graph with the module")
    comparison = _Comparison(module, precision, graph)
    for sizes in (*built, *nearby):
        try:
            if difference := comparison.difference(sizes):
                raise _frozen(sizes, difference)
        except _ModuleFails as error:
            if sizes in built:
                raise KilnError(f"{_at(sizes)}, the module itself fails: {error}. Choose other sizes.") from error

"""Turns a module into a graph with the recorder. A value that is named as a stored tensor has no data."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch

from modelkiln.errors import KilnError
from modelkiln.graph import own

# Importing these registers their translations.
from modelkiln.graph.recorder import complex, indexing, layers, operators, reductions, resampling, shapes  # noqa: F401
from modelkiln.graph.recorder.builtin import taking_sizes
from modelkiln.graph.recorder.recording import Recording
from modelkiln.graph.recorder.sizes import NotRecordable, Size
from modelkiln.graph.recorder.traced import Traced
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models.dims import Dim, Signature, Sizes
from modelkiln.models.observed import stored_values
from modelkiln.models.spec import ObservedNetwork, OwnModule
from modelkiln.store.layout import GUARDS
from modelkiln.util.modules import replace_tensors
from modelkiln.util.wording import one_line

# Sizes count the axis's steps. Heights stay odd as they are halved, so that a network takes the branch that is
# right for every size. Widths mix odd and even, so that no two different sizes agree. Lengths are far apart, so
# that they still differ when they are rounded up.
_EXAMPLES = {"batch": (2, 3, 5), "height": (65, 81, 97), "width": (86, 115, 125), "sequence_length": (11, 45, 71)}
_SMALLER_EXAMPLES = {"height": (17, 21, 29), "width": (22, 19, 31), "sequence_length": (11, 13, 14)}
_EXAMPLE_COUNT = 3


def example_sizes(signature: Signature, example: int) -> Sizes:
    sizes = {}
    for index, axis in enumerate(signature.axes):
        steps, limit = _EXAMPLES.get(axis, (6 + index, 9 + 2 * index, 16 + 3 * index)), signature.limit(axis)
        if limit.max and max(steps) * limit.step > limit.max:
            steps = _SMALLER_EXAMPLES.get(axis, steps)
        sizes[axis] = steps[example] * limit.step + limit.offset
    return sizes


def empty_inputs(wrapper: Wrapper, sizes: Sizes) -> list[torch.Tensor]:
    return [
        torch.empty(declared.sized(sizes), dtype=wrapper.input_dtype(declared.dtype), device="meta")
        for declared in wrapper.signature.inputs
    ]


def _trace_tensors(model: Any, recording: Recording) -> list[ir.Value]:
    """Makes each parameter and buffer a value of the graph. Returns those that a checkpoint holds."""
    stored, weights = set(model.state_dict()), []

    def traced(name: str, tensor: Any) -> Traced:
        value = ir.Value(name=name) if name in stored else recording.tensor(tensor)
        if name in stored:
            weights.append(value)
        return Traced(recording, [torch.empty_like(tensor, device="meta")] * recording.example_count).bind(value)

    replace_tensors(model, traced)
    return weights


def _name_nodes_by_module(model: Any, recording: Recording) -> None:
    def leave(*_: Any) -> None:
        recording.scope.pop()

    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: recording.scope.append(name))
        module.register_forward_hook(leave)


def _traced_inputs(wrapper: Wrapper, recording: Recording, sizes: list[Sizes]) -> list[Traced]:
    inputs = []
    examples = zip(*(empty_inputs(wrapper, example) for example in sizes), strict=True)
    for declared, tensors in zip(wrapper.signature.inputs, examples, strict=True):
        traced = Traced(recording, list(tensors))
        for size, dim in zip(traced.sizes, declared.shape, strict=True):
            if isinstance(size, Size) and isinstance(dim, Dim):
                size.name = size.formula = dim.name
        inputs.append(traced.bind(ir.Value(name=declared.name)))
    return inputs


def _give_values(network: ObservedNetwork, recording: Recording, inputs: list[ir.Value]) -> None:
    """Lets the module read the inputs whose values are known in every example."""
    keys = [example["values"] for example in network.call.examples]
    known = [value for value in inputs if all(value.name in example for example in keys)]
    wanted = {example[value.name] for value in known for example in keys}
    arrays = stored_values(network.values, {key: key for key in wanted}) if wanted else {}
    recording.reader.given = {value: [arrays[example[value.name]] for example in keys] for value in known}


@contextlib.contextmanager
def _as_for_an_exporter(model: Any) -> Iterator[None]:
    """Has the libraries leave out their shortcuts that depend on values, such as dropping a mask of all ones."""
    with mock.patch.multiple(torch.compiler, is_compiling=lambda: True, is_exporting=lambda: True), taking_sizes(model):
        yield


def _results(wrapper: Wrapper, recording: Recording, inputs: list[Traced]) -> list[Traced]:
    """Runs the module. A failure is raised with all that was found to be missing before it."""
    try:
        with torch.no_grad(), contextlib.nullcontext() if recording.is_studied else _as_for_an_exporter(wrapper.model):
            with recording.mode:
                results = [recording.traced(result) for result in wrapper(*inputs)]
            for result in results:
                _ = result.value
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, NotRecordable) else f"it fails with {type(error).__name__}: {error}"
        cause = f"{one_line(cause)}, in {recording.module or 'the top module'}"
        raise NotRecordable(", and ".join(filter(None, [recording.gaps(), cause]))) from error
    if gaps := recording.gaps():
        raise NotRecordable(gaps)
    return results


def note(model: ir.Model, **facts: Any) -> None:
    """Adds to what a graph's engines are to know of its guards."""
    if facts := {name: value for name, value in facts.items() if value}:
        model.metadata_props[GUARDS] = json.dumps(json.loads(model.metadata_props.get(GUARDS, "{}")) | facts)


def _in_declared_terms(size: Any, inputs: list[Any]) -> int | str:
    """Names a size that is a multiple of an input's, as in 2*height."""
    if not isinstance(size, Size):
        return int(size)
    for known in (one for tensor in inputs for one in tensor.shape if isinstance(one, Size)):
        factor = size.examples[0] // known.examples[0]
        if factor > 1 and size.examples == tuple(factor * example for example in known.examples):
            return f"{factor}*{known.name}"
    return size.name


def record(wrapper: Wrapper, opset: int, choose: Callable[..., bool] | None = None) -> tuple[ir.Model, list[ir.Value]]:
    """Traces with the recorder. Returns the model, and the weights that are yet to be attached to it."""
    network = wrapper.spec.network
    if isinstance(network, ObservedNetwork):
        sizes: list[Mapping[str, int]] = [example["sizes"] for example in network.call.examples]
    else:
        sizes = [example_sizes(wrapper.signature, example) for example in range(_EXAMPLE_COUNT)]
    recording = Recording(len(sizes), isinstance(network, str), isinstance(network, ObservedNetwork))
    inputs = _traced_inputs(wrapper, recording, sizes)
    graph_inputs = [traced.value for traced in inputs]
    if isinstance(network, ObservedNetwork):
        _give_values(network, recording, graph_inputs)
        recording.choose = choose or (lambda place, _: network.call.sides[place])
    elif isinstance(network, OwnModule):
        recording.on_comparison = own.refuse_choice_by_size
    weights = _trace_tensors(wrapper.model, recording)
    _name_nodes_by_module(wrapper.model, recording)

    outputs = []
    for name, result in zip(wrapper.signature.outputs, _results(wrapper, recording, inputs), strict=True):
        output = recording.op("Identity", result)
        output.name, output.type, output.shape = name, result.value.type, result.value.shape
        if isinstance(network, OwnModule):
            # Optimizing puts the result in the output's place.
            output.shape = result.value.shape = ir.Shape([_in_declared_terms(size, inputs) for size in result.shape])
        outputs.append(output)
    guards = list(recording.reader.guards.values())
    if guards:
        outputs.append(holds := recording.op("Concat", *(value for _, value in guards), axis=0))
        holds.name, holds.dtype, holds.shape = GUARDS, ir.DataType.INT32, ir.Shape([len(guards)])
    constants = list(recording.constants.values())
    graph = ir.Graph(graph_inputs, outputs, nodes=recording.nodes, initializers=constants, opset_imports={"": opset})
    model = ir.Model(graph, ir_version=10)
    if isinstance(network, ObservedNetwork):
        note(model, call=network.number, sizes=list(recording.assumptions), values=[module for module, _ in guards])
    return model, weights

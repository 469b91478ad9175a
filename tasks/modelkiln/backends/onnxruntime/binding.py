"""Runs an ONNX Runtime engine that takes its weights at run time."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from modelkiln.backends.onnxruntime.backend import SessionRunner, new_session
from modelkiln.store.layout import Slot


def _nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in (body for attribute in node.attribute for body in (attribute.g, *attribute.graphs)):
            yield from _nodes_in(inner)


def _prepare(graph: onnx.GraphProto, names: Collection[str]) -> dict[str, tuple[Any, Any]]:
    """Takes the casts and transposes of these weights out of a graph, as ONNX Runtime would repeat them at every call.

    Returns for each the array that the graph now takes, and a view of that in the weight's old shape.
    """
    users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in _nodes_in(graph):
        for name in node.input:
            users[name].append(node)
    removable = {node.output[0] for node in graph.node} - {value.name for value in graph.output}
    arrays, removed = {}, set()
    for weight in (value for value in graph.input if value.name in names):
        kind, last = weight.type.tensor_type, weight.name
        shape = [dim.dim_value for dim in kind.shape.dim]
        axes = list(range(len(shape)))
        while len(users[last]) == 1 and (node := users[last][0]).output[0] in removable:
            given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            if node.op_type == "Transpose":
                axes = [axes[axis] for axis in given.get("perm", range(len(axes))[::-1])]
            elif node.op_type == "Cast" and given["to"] == onnx.TensorProto.FLOAT:
                kind.elem_type = onnx.TensorProto.FLOAT
            else:
                break
            last = node.output[0]
            removed.add(last)
        for node in users[last]:
            node.input[:] = [weight.name if name == last else name for name in node.input]
        array = np.empty([shape[axis] for axis in axes], onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        for dim, size in zip(kind.shape.dim, array.shape, strict=True):
            dim.dim_value = size
        arrays[weight.name] = array, array.transpose(np.argsort(axes))
    for index in reversed([index for index, node in enumerate(graph.node) if node.output[0] in removed]):
        del graph.node[index]
    return arrays


def _as_input(array: Any) -> Any:
    """Returns what ONNX Runtime takes for an array, over the same memory. It knows only NumPy's own types."""
    if hasattr(np, array.dtype.name):
        return array
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint8), kind)


class BindingRunner(SessionRunner):
    def __init__(self, path: Path) -> None:
        self._path = path

    def bind(self, slots: Sequence[Slot], shared: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        # onnx-ir would bring SymPy, a third of the small install's size.
        model = onnx.load(self._path, load_external_data=False)
        arrays = _prepare(model.graph, {slot.name for slot in slots})
        self._weights = {name: _as_input(array) for name, (array, _) in arrays.items()}
        self.session = new_session(model.SerializeToString(), self._path, onnxruntime.SessionOptions())
        return {name: view for name, (_, view) in arrays.items()}

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        # It reads an array where that lies.
        return super().__call__({**self._weights, **inputs})


@functools.cache
def _share_an_arena() -> None:
    """Gives the process one arena for the sessions that ask for it. With none, page faults cost a sixth of the time."""
    kind, place = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    with contextlib.suppress(RuntimeError):  # The program has registered one itself, which serves as well.
        onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, place), None)


class PieceRunner(SessionRunner):
    """Runs a piece of a split engine, which takes turns with other sessions."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        # Each session would otherwise keep memory of its own, and have its threads wait busily while the next one runs.
        _share_an_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = new_session(str(path), path, options)

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        return super().__call__({name: _as_input(array) for name, array in inputs.items()})

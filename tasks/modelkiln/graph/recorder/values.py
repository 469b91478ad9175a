"""Answers code that reads a tensor's values, where those follow from the examples' inputs alone.

The graph then checks at each call that the values are still the same. That check is a guard.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.graph.recorder.traced import NARROWED, Traced
from modelkiln.util.arrays import to_torch

OPSET = 18
"""A recording that is only checked or evaluated, and never stored, has this opset."""


class Reader:
    def __init__(self, recording: Any) -> None:
        self._recording = recording
        self.given: dict[ir.Value, list[Any]] = {}
        """These inputs of the graph have these arrays in the examples."""
        self.guards: dict[ir.Value, tuple[str, ir.Value]] = {}
        """Each value that was read has the module that read it, and a value that is 1 for as long as it holds."""

    def _at_hand(self, value: ir.Value) -> list[Any] | None:
        if (size := self._recording.measured.get(value)) is not None:
            return [np.array([example], np.float32 if size.is_fraction else np.int64) for example in size.examples]
        return self.given.get(value)

    def _evaluated(self, wanted: ir.Value) -> tuple[list[Any], bool]:
        """Returns a value in each example, and whether it depends on the inputs."""
        from onnx.reference import ReferenceEvaluator

        feeds, nodes, waiting, is_variable = {}, set(), [wanted], False
        while waiting:
            value = waiting.pop()
            if value.name in feeds or (node := value.producer()) in nodes:
                continue
            if (arrays := self._at_hand(value)) is not None:
                feeds[value.name], is_variable = arrays, True
            elif value.const_value is not None:
                feeds[value.name] = [value.const_value.numpy()] * self._recording.example_count
            elif node is None:
                raise NotRecordable(f"it reads values that depend on {value.name}")
            else:
                nodes.add(node)
                waiting += filter(None, node.inputs)
        graph = ir.serde.serialize_graph(ir.Graph([], [], nodes=[]))
        graph.node.extend(ir.serde.serialize_node(node) for node in self._recording.nodes if node in nodes)
        evaluator: Any = ReferenceEvaluator(graph, opsets={"": OPSET})
        examples = ({name: arrays[at] for name, arrays in feeds.items()} for at in range(self._recording.example_count))
        return [np.asarray(evaluator.run([wanted.name], feed)[0]) for feed in examples], is_variable

    def _guard(self, tensor: Traced, expected: Any) -> None:
        if not self._recording.is_guarded:
            raise NotRecordable("it reads values that depend on an input's size")
        if tensor.value not in self.guards:
            with self._recording.mode:
                holds = (tensor == expected).all().reshape(1).int()
            self.guards[tensor.value] = self._recording.module, holds.value

    def read(self, tensor: Traced, as_size: bool = False) -> Any:
        """Returns a tensor's values. With `as_size`, one integer may instead turn out to be a size of the inputs."""
        if tensor.is_complex():
            raise NotRecordable("it reads complex values")
        arrays, is_variable = self._evaluated(tensor.value)
        if all(np.array_equal(array, arrays[0]) for array in arrays):
            found = to_torch(arrays[0].copy(), "cpu").to(NARROWED.get(tensor.dtype, tensor.dtype)).to(tensor.dtype)
        else:
            is_count = as_size and not tensor.is_floating_point() and tensor.dtype != torch.bool
            found = self._recording.sizes.get((False, *(array.item() for array in arrays))) if is_count else None
            if found is None:
                raise NotRecordable("it reads values that differ between its calls")
        if is_variable:
            self._guard(tensor, found)
        return found

    def number(self, tensor: Traced) -> Any:
        """Returns the one value of a tensor, as a Python number or as a `Size`."""
        found = self.read(tensor, as_size=True)
        return found.item() if isinstance(found, torch.Tensor) else found

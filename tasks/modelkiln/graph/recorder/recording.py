"""Runs a module on tensors that hold no data, and writes down each call as ONNX nodes.

torch.onnx.export spends nearly all its time on symbolic algebra. Here a module runs on several example
sizes in lockstep instead: a dimension that differs between the examples is dynamic, and a branch that
differs between them cannot be recorded.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters

# Filled by `operators`: the name of a torch function → what adds its nodes.
TRANSLATIONS: dict[str, Callable[..., Any]] = {}

# Filled by `layers`, for calls that take or give complex numbers. The graph has each as a last axis of two reals.
COMPLEX_TRANSLATIONS: dict[str, Callable[..., Any]] = {}
_NEEDS_NO_DATA = {"dim", "is_floating_point", "is_complex", "element_size", "is_contiguous"}


class NotRecordable(Exception):
    """Says that the module did something that only PyTorch's own exporter can follow."""


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    return tensor_adapters.from_torch_dtype(dtype)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        mapped = [_map(function, item) for item in tree]
        return mapped if isinstance(tree, list) else tuple(mapped)
    if isinstance(tree, dict):
        return {key: _map(function, item) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*_map(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def _dispatch(_: type, function: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
    if function.__name__ == "__get__" or function.__name__ in _NEEDS_NO_DATA:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})
    found: list[Size | Traced] = []
    _map(lambda item: found.append(item) if isinstance(item, Size | Traced) else None, (args, kwargs))
    return found[0].recording.call(function, args, kwargs or {})


def _arithmetic(function: Callable[[Any, Any], Any], op_type: str, swap: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        recording, pair = self.recording, (other, self) if swap else (self, other)
        left, right = (recording.examples_of(side) for side in pair)
        examples = tuple(map(function, left, right))
        if op_type == "Div" and len(set(right)) == len(set(examples)) == 1:
            raise NotRecordable("a size is rounded so coarsely that the examples cannot show how it varies")

        def emit() -> ir.Value:
            # Others may decide a branch, but ONNX would not compute them as Python does.
            if isinstance(examples[0], float) or (op_type in ("Div", "Mod") and min(*left, *right) < 0):
                raise NotRecordable("a size that is not a whole positive number is needed in the graph")
            return recording.op(op_type, *(recording.ints([side]) for side in pair))  # type: ignore[list-item]

        return recording.size(examples, emit)

    return method


def _comparison(function: Callable[[int, int], bool]) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        answers = set(map(function, self.examples, self.recording.examples_of(other)))
        if len(answers) > 1:
            raise NotRecordable("a branch depends on an input's size")
        return answers.pop()

    return method


def _taking_a_list(function: Any) -> Any:
    return lambda self, *sizes, shape=None: function(
        self, shape or (sizes if isinstance(sizes[0], int | Size) else sizes[0])
    )


class Size:
    """Stands for a dynamic dimension, with its value in each example."""

    def __init__(
        self, recording: "Recording", examples: tuple[int, ...], emit: Callable[[], ir.Value], name: str
    ) -> None:
        self.recording, self.examples, self.name = recording, examples, name
        self._emit = emit

    @cached_property
    def value(self) -> ir.Value:
        """Returns a tensor of one int64, added to the graph when first needed."""
        return self._emit()

    def __index__(self) -> NoReturn:
        raise NotRecordable("a dynamic size was read as a Python number")

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.examples)

    __int__ = __float__ = __index__
    __torch_function__: Any = classmethod(_dispatch)
    __add__ = __radd__ = _arithmetic(operator.add, "Add")
    __mul__ = __rmul__ = _arithmetic(operator.mul, "Mul")
    __sub__, __rsub__ = _arithmetic(operator.sub, "Sub"), _arithmetic(operator.sub, "Sub", swap=True)
    __floordiv__, __mod__ = _arithmetic(operator.floordiv, "Div"), _arithmetic(operator.mod, "Mod")
    __truediv__ = _arithmetic(operator.truediv, "Div")
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


class Traced(torch.Tensor):
    """Stands for a value of the graph. It claims to be on the CPU, so that constants made beside it are real."""

    recording: "Recording"
    examples: list[torch.Tensor]
    sizes: tuple[int | Size, ...]
    new_sizes: list[Size]
    """These were first seen in this tensor, so they cannot be used to compute it."""
    _value: ir.Value
    _seen_version: int | None = None
    lanes: list[ir.Value | None] | None = None
    """An empty tensor is being filled with these, at alternate indices of its last axis."""

    def __new__(cls, recording: "Recording", examples: list[torch.Tensor]) -> "Traced":
        self: Traced = torch.Tensor._make_wrapper_subclass(cls, examples[0].shape, dtype=examples[0].dtype)
        self.recording, self.examples, known = recording, examples, len(recording.sizes)
        self.sizes = tuple(
            recording.size(sizes, lambda axis=axis: recording.measure(self, axis))  # type: ignore[misc]
            for axis, sizes in enumerate(zip(*(example.shape for example in examples), strict=True))
        )
        self.new_sizes = list(recording.sizes.values())[known:] if len(recording.sizes) > known else []
        return self

    @property
    def value(self) -> ir.Value:
        if self._seen_version is None:
            raise NotRecordable("a tensor is needed before it has been computed")
        if self.examples[0]._version != self._seen_version:
            raise NotRecordable("a tensor was changed in place through a view")
        return self._value

    def bind(self, value: ir.Value) -> "Traced":
        self._value, self._seen_version = value, self.examples[0]._version
        value.dtype, sizes = onnx_type(self.dtype), self.sizes
        if self.dtype.is_complex:
            value.dtype, sizes = onnx_type(self.dtype.to_real()), (*sizes, 2)
        value.shape = ir.Shape([size.name if isinstance(size, Size) else size for size in sizes])
        return self

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return self.sizes

    def size(self, dim: int | None = None) -> Any:
        return self.sizes if dim is None else self.sizes[dim]

    def numel(self) -> Any:
        return math.prod(self.sizes)

    # PyTorch's parser takes a leading Size for the whole list of sizes.
    view, reshape, expand = map(_taking_a_list, (torch.Tensor.view, torch.Tensor.reshape, torch.Tensor.expand))

    def __repr__(self) -> str:
        return f"Traced({self._value})"

    __torch_function__: Any = classmethod(_dispatch)

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise NotRecordable(f"{function} needs a tensor's data")


class Recording:
    """Holds the graph so far."""

    def __init__(self, example_count: int) -> None:
        self.example_count = example_count
        self.nodes: list[ir.Node] = []
        self.constants: dict[tuple[Any, ...], ir.Value] = {}
        self.scope: list[str] = []
        self.sizes: dict[tuple[int, ...], Size] = {}

    def size(self, examples: tuple[int, ...], emit: Callable[[], ir.Value]) -> int | Size:
        """Returns a number if the examples agree, and otherwise the one `Size` that has these values."""
        if len(set(examples)) == 1:
            return examples[0]
        if examples not in self.sizes:
            self.sizes[examples] = Size(self, examples, emit, f"size_{len(self.sizes)}")
        return self.sizes[examples]

    def examples_of(self, size: Any) -> tuple[Any, ...]:
        return size.examples if isinstance(size, Size) else (size,) * self.example_count

    def measure(self, tensor: Traced, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", tensor.value), self.ints([axis]), axis=0)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Adds a node with one output, which it returns."""
        values = [None if item is None else self.tensor(item) for item in inputs]
        name = f"{self.scope[-1] if self.scope else ''}/{op_type}_{len(self.nodes)}"
        node = ir.node(op_type, values, attributes, name=name)
        node.outputs[0].name = f"{name}:0"
        self.nodes.append(node)
        return node.outputs[0]

    def tensor(self, item: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """Returns any operand as a value of the graph, cast to `dtype` if one is given."""
        if isinstance(item, ir.Value):
            return item
        if isinstance(item, Traced):
            return item.value if dtype in (None, item.dtype) else self.cast(item.value, dtype)
        if isinstance(item, Size):
            scalar = self.op("Squeeze", item.value, self.ints([0]))
            return scalar if dtype in (None, torch.int64) else self.cast(scalar, dtype)
        array = tensor_adapters.TorchTensor(torch.as_tensor(item, dtype=dtype).contiguous()).numpy()
        return self._constant(array)

    def cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        return self.op("Cast", value, to=onnx_type(dtype))

    def ints(self, items: Sequence[int | Size]) -> ir.Value:
        """Returns a list of sizes as one int64 tensor."""
        if not any(isinstance(item, Size) for item in items):
            return self._constant(np.array(items, np.int64))
        pieces = [item.value if isinstance(item, Size) else self.ints([item]) for item in items]
        return pieces[0] if len(pieces) == 1 else self.op("Concat", *pieces, axis=0)

    def _constant(self, array: Any) -> ir.Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.constants:
            name = f"constant_{len(self.constants)}"
            self.constants[key] = ir.val(name, const_value=ir.tensor(array.copy(), name=name))
        return self.constants[key]

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs a torch function on each example, which gives the result's shape, and then adds its nodes."""
        name = function.__name__
        first = args[0] if args else None
        before = first._seen_version if isinstance(first, Traced) else None
        results = [self._run_example(index, function, args, kwargs) for index in range(self.example_count)]
        mutated = isinstance(first, Traced) and before not in (None, first.examples[0]._version)
        if isinstance(first, Traced) and results[0] is first.examples[0] and not mutated:
            return first

        is_complex = any(isinstance(operand, torch.Tensor) and operand.is_complex() for operand in (*args, results[0]))
        table = COMPLEX_TRANSLATIONS if is_complex else TRANSLATIONS
        translate = table.get(name.strip("_")) or table.get(name.strip("_").removeprefix("i"))
        if translate is None:
            raise NotRecordable(f"{name} has no translation")
        if results[0] is None:  # An assignment binds its target itself.
            return self._translate(translate, None, args, kwargs)
        if isinstance(results[0], torch.Tensor):
            if mutated:
                assert isinstance(first, Traced)
                first._seen_version = first.examples[0]._version
            result = first if isinstance(first, Traced) and mutated else Traced(self, results)
            value = self._translate(translate, result, args, kwargs)
            return result if value is None else result.bind(value)
        pieces = [Traced(self, list(examples)) for examples in zip(*results, strict=True)]
        values = self._translate(translate, pieces, args, kwargs)
        return tuple(piece.bind(value) for piece, value in zip(pieces, values, strict=True))

    def _translate(self, translate: Any, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return translate(self, result, *args, **kwargs)
        except TypeError as error:
            raise NotRecordable(f"an argument has no translation: {error}") from error

    def _run_example(self, index: int, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def example(item: Any) -> Any:
            if isinstance(item, Size | Traced):
                return item.examples[index]
            if isinstance(item, torch.Tensor):
                return item.to("meta")
            return torch.device("meta") if isinstance(item, torch.device) else item

        result = function(*_map(example, tuple(args)), **_map(example, kwargs))
        return _map(lambda item: item.to("meta") if isinstance(item, torch.Tensor) else item, result)

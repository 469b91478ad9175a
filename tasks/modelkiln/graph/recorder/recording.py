"""Runs a module on tensors that hold no data, and writes down each call as ONNX nodes.

torch.onnx.export spends nearly all its time on symbolic algebra. Here a module runs on several example
sizes in lockstep instead: a dimension that differs between the examples is dynamic, and a branch that
differs between them cannot be recorded.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters
from torch.overrides import TorchFunctionMode

from modelkiln.graph.recorder.sizes import NotRecordable, Size, explained, formula_of
from modelkiln.graph.recorder.traced import NARROWED, Traced, View, mapped, needs_values, onnx_type, operands
from modelkiln.graph.recorder.values import Reader
from modelkiln.util.formulas import Formula
from modelkiln.util.wording import count, first_few

Function = Callable[..., Any]
TRANSLATIONS: dict[str, Function] = {}
"""Each of these adds the nodes for the torch function of its name."""
COMPLEX_TRANSLATIONS: dict[str, Function] = {}
"""These are for calls that take or give complex numbers. The graph has each as a last axis of two reals."""
DECOMPOSITIONS: dict[str, Function] = {}
"""Each of these computes its torch function from simpler ones, or returns NotImplemented to have it translated."""
COMPLEX_DECOMPOSITIONS: dict[str, Function] = {}

_NEEDS_NO_DATA = {"__get__", "dim", "ndimension", "is_floating_point", "is_complex", "element_size", "is_contiguous"}
# A `Traced` answers these itself.
_NEEDS_NO_DATA |= {"size", "numel", "nelement", "__len__"}
_RANDOM = {"bernoulli", "multinomial", "normal", "rand", "randint", "randn", "randperm", "uniform"}
_IN_PLACE = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "and", "or")}


class Untranslated(NotRecordable):
    """Says that a call has no translation. The recording goes on, so as to find the others."""


class _Mode(TorchFunctionMode):
    """Brings a recording the calls that no `Traced` is an argument of, such as `torch.zeros` of a dynamic size."""

    def __init__(self, recording: "Recording") -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recording.dispatch(function, args, kwargs or {})


def _refuse_to_choose(*_: Any) -> bool:
    raise NotRecordable("a branch depends on an input's size")


def _form(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_form, item))
    if isinstance(item, Traced):
        return item.form
    if isinstance(item, torch.Tensor):
        return item.dtype, item.shape, item.stride()
    if isinstance(item, slice):
        return slice, _form((item.start, item.stop, item.step))
    return (Size, item.is_fraction, item.examples) if isinstance(item, Size) else (type(item), item)


def _is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    is_method = name.endswith("_") and not name.endswith("__")
    return is_method or name in _IN_PLACE or name == "__setitem__" or bool(kwargs.get("inplace"))


class Recording:
    """Holds the graph so far."""

    def __init__(self, example_count: int, is_studied: bool = True, is_guarded: bool = False) -> None:
        self.example_count = example_count
        self.is_studied = is_studied
        """The module is a family's, so it is known what it can be given."""
        self.is_guarded = is_guarded
        """The graph's engines will check its `assumptions`."""
        self.nodes: list[ir.Node] = []
        self.constants: dict[tuple[Any, ...], ir.Value] = {}
        self.scope: list[str] = []
        self.sizes: dict[tuple[Any, ...], Size] = {}
        self.measured: dict[ir.Value, Size] = {}
        self.assumptions: dict[Formula, None] = {}
        self.on_comparison: Callable[[Any], None] = lambda caller: None
        self.choose: Callable[[str, Sequence[bool]], bool] = _refuse_to_choose
        """This decides a comparison on which the examples differ, given its place in the code and their answers."""
        self.mode, self.reader = _Mode(self), Reader(self)
        self._gaps: dict[str, list[str]] = {}
        self._results: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}
        # By id, each beside its tensor, which keeps the id from being used again.
        self._promoted: dict[int, tuple[Any, Traced]] = {}
        self._constant_views: dict[int, tuple[Any, Any, Any]] = {}

    @property
    def module(self) -> str:
        """Returns the name of the module that is running."""
        return self.scope[-1] if self.scope else ""

    def size(self, examples: tuple[Any, ...], emit: Callable[[], ir.Value], formula: Formula | None = None) -> Any:
        """Returns a number if the examples agree, and otherwise the one `Size` that has these values."""
        found, key = examples[0], (isinstance(examples[0], float), *examples)
        if len(set(examples)) > 1:
            if key not in self.sizes:
                if formula is None and self.is_guarded and self.nodes:
                    formula = explained(examples, list(self.sizes.values()))
                self.sizes[key] = Size(self, examples, emit, f"size_{len(self.sizes)}", formula)
            found = self.sizes[key]
        if formula is not None and (other := formula_of("eq", found)) and other[1] != formula:
            self.assume((*other, formula))
        return found

    def assume(self, condition: Formula | None) -> None:
        if condition is not None:
            self.assumptions[condition] = None

    def examples_of(self, size: Any) -> tuple[Any, ...]:
        return size.examples if isinstance(size, Size) else (size,) * self.example_count

    def measure(self, tensor: Traced, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", tensor.value), self.ints([axis]), axis=0)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Adds a node with one output, which it returns."""
        values = [None if item is None else self.tensor(item) for item in inputs]
        name = f"{self.module}/{op_type}_{len(self.nodes)}"
        node = ir.node(op_type, values, attributes, name=name)
        node.outputs[0].name = f"{name}:0"
        self.nodes.append(node)
        return node.outputs[0]

    def tensor(self, item: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """Returns any operand as a value of the graph, cast to `dtype` if one is given."""
        if isinstance(item, ir.Value):
            return item
        if isinstance(item, Traced):
            is_right = dtype is None or onnx_type(dtype) == onnx_type(item.dtype)
            return item.value if is_right else self.cast(item.value, dtype)
        if isinstance(item, Size):
            scalar = self.op("Squeeze", item.value, self.ints([0]))
            is_right = dtype in (None, torch.float32 if item.is_fraction else torch.int64)
            return scalar if is_right else self.cast(scalar, dtype)
        values = torch.as_tensor(item, dtype=dtype).detach()
        values = values.to(NARROWED.get(values.dtype, values.dtype)).resolve_conj()
        values = torch.view_as_real(values) if values.is_complex() else values
        return self._constant(tensor_adapters.TorchTensor(values.contiguous()).numpy())

    def traced(self, item: Any, dtype: torch.dtype | None = None) -> Traced:
        """Returns a constant, a number or a size as a tensor of the graph."""
        if isinstance(item, Traced):
            return item
        like = torch.as_tensor(item.examples[0] if isinstance(item, Size) else item, dtype=dtype)
        examples = [torch.empty_like(like, device="meta") for _ in range(self.example_count)]
        return Traced(self, examples).bind(self.op("Identity", self.tensor(item, like.dtype)))

    def cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        return self.op("Cast", value, to=onnx_type(dtype))

    def ints(self, items: Sequence[int | Size]) -> ir.Value:
        """Returns a list of sizes as one int64 tensor."""
        if not any(isinstance(item, Size) for item in items):
            return self._constant(np.array(items, np.int64))
        pieces = [item.value if isinstance(item, Size) else self.ints([item]) for item in items]
        return pieces[0] if len(pieces) == 1 else self.op("Concat", *pieces, axis=0)

    def fraction(self, item: Any) -> ir.Value:
        """Returns a size or a number as a tensor of one float32."""
        if not isinstance(item, Size):
            return self._constant(np.array([item], np.float32))
        return item.value if item.is_fraction else self.cast(item.value, torch.float32)

    def _constant(self, array: Any) -> ir.Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.constants:
            name = f"constant_{len(self.constants)}"
            self.constants[key] = ir.val(name, const_value=ir.tensor(array.copy(), name=name))
        return self.constants[key]

    def gaps(self) -> str | None:
        """Lists every call that has had no translation, with its modules."""
        found = [
            f"{what} ({count(len(modules), 'call')}, in {first_few(list(dict.fromkeys(modules)), 2)})"
            for what, modules in self._gaps.items()
        ]
        return f"there is no translation for {'; '.join(found)}" if found else None

    def _promote(self, constant: Any) -> Any:
        """Returns the tensor of the graph that takes a constant's place, once values of the graph go into that."""
        if id(constant) not in self._promoted:
            if id(constant) in self._constant_views:
                _, base, index = self._constant_views[id(constant)]
                self._promoted[id(constant)] = constant, self._promote(base)[index]
            else:
                self._promoted[id(constant)] = constant, self.traced(constant)
                if constant._base is not None:
                    self._promoted.setdefault(id(constant._base), (constant._base, None))  # type: ignore[arg-type]
        if self._promoted[id(constant)][1] is None:
            raise NotRecordable("a constant was changed in place through a view")
        return self._promoted[id(constant)][1]

    def _current(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or isinstance(item, Traced):
            return item
        if id(item) not in self._promoted and id(item._base) in self._promoted and id(item) not in self._constant_views:
            raise NotRecordable("a constant was changed in place through a view")
        return self._promote(item) if id(item) in self._promoted or id(item._base) in self._promoted else item

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs a torch function on constants, and records one that is given anything else."""
        name = function.__name__
        if name in _NEEDS_NO_DATA:
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        if name.removesuffix("_").removesuffix("_like") in _RANDOM:
            raise NotRecordable(f"it draws random numbers with {name}")
        if self._promoted:
            args, kwargs = mapped(self._current, (args, kwargs))
        if not any(isinstance(item, Size | Traced) for item in operands((args, kwargs))):
            result = function(*args, **kwargs)
            if name == "__getitem__" and result._base is not None:
                self._constant_views[id(result)] = result, *args
            return result
        if not args and "input" in kwargs:
            args, kwargs = [kwargs["input"]], {key: value for key, value in kwargs.items() if key != "input"}
        kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(key, key): value for key, value in kwargs.items()}
        if _is_in_place(name, kwargs) and not isinstance(args[0], Traced):
            args = [self._promote(args[0]), *args[1:]]
        return self._call(function, args, kwargs)

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, is_in_place = function.__name__, _is_in_place(function.__name__, kwargs)
        name = "Tensor.where" if function is torch.Tensor.where else _IN_PLACE.get(name) or name.strip("_")
        is_complex = any(isinstance(item, torch.Tensor) and item.is_complex() for item in operands((args, kwargs)))
        if decompose := (COMPLEX_DECOMPOSITIONS if is_complex else DECOMPOSITIONS).get(name):
            with self.mode, contextlib.suppress(Untranslated):
                result = decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return args[0].copy_(result) if is_in_place and result is not None else result
        if is_in_place:
            if function.__name__ in ("squeeze_", "unsqueeze_", "transpose_", "t_", "resize_"):
                raise NotRecordable(f"{function.__name__} changes a tensor's shape in place")
            self._before_change(args[0], (args, kwargs))
        try:
            results = self._run(function, args, kwargs, is_in_place)
        except (RuntimeError, NotImplementedError, TypeError) as error:
            if not needs_values(error):
                raise
            return self._with_values(function, args, kwargs)
        return self._record(name, results, View(args[0] if args else None, function, args[1:], kwargs, None), args)

    def _before_change(self, target: Traced, arguments: Any) -> None:
        for item in operands(arguments):
            if isinstance(item, Traced) and item.seen_version is not None:
                _ = item.value
        target.before_change()

    def _with_values(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a function whose result's shape depends on values: those of its other integers, or else of all."""

        def is_index(item: Any) -> bool:
            return isinstance(item, Traced) and not item.is_floating_point() and not item.is_complex()

        def known(item: Any) -> Any:
            if isinstance(item, Traced):
                return self.reader.read(item) if item.ndim else self.reader.number(item)
            return item.item() if isinstance(item, torch.Tensor) and not item.ndim else item

        def known_index(item: Any) -> Any:
            return known(item) if is_index(item) or not isinstance(item, Traced) else item

        others = operands((args[1:], kwargs))
        with self.mode:
            if any(is_index(item) or (type(item) is torch.Tensor and not item.ndim) for item in others):
                return function(args[0], *mapped(known_index, tuple(args[1:])), **mapped(known_index, kwargs))
            if not any(isinstance(item, Traced) for item in operands((args, kwargs))):
                raise NotRecordable(f"{function.__name__} needs a dynamic size as a number")
            args, kwargs = mapped(lambda x: self.reader.read(x) if isinstance(x, Traced) else x, (args, kwargs))
            return function(*args, **kwargs)

    def _run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], is_in_place: bool) -> list[Any]:
        """Runs a torch function on each example, which gives the result's shape. Blocks repeat the same calls."""
        key = function, _form(args), _form(list(kwargs.items()))
        if key in self._results:
            return [torch.empty_strided(*form, dtype=dtype, device="meta") for dtype, *form in self._results[key]]
        results = [self._run_example(index, function, args, kwargs) for index in range(self.example_count)]
        given = {id(example) for item in operands(args) if isinstance(item, Traced) for example in item.examples}
        is_new = all(type(one) is torch.Tensor and one._base is None and id(one) not in given for one in results)
        if is_new and not is_in_place:
            self._results[key] = [(result.dtype, result.shape, result.stride()) for result in results]
        return results

    def _run_example(self, index: int, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def example(item: Any) -> Any:
            if isinstance(item, Size | Traced):
                return item.examples[index]
            if isinstance(item, torch.Tensor):
                return item.to("meta")
            is_device = isinstance(item, torch.device) or (isinstance(item, str) and item == "cpu")
            return torch.device("meta") if is_device else item

        with torch._C.DisableTorchFunction():
            kwargs = mapped(example, kwargs)
            if not any(isinstance(item, torch.Tensor) for item in operands((args, kwargs))):
                kwargs["device"] = "meta"
            result = function(*mapped(example, tuple(args)), **kwargs)
            return mapped(lambda item: item.to("meta") if isinstance(item, torch.Tensor) else item, result)

    def _record(self, name: str, results: list[Any], call: View, args: Sequence[Any]) -> Any:
        """Adds the nodes for a call that has given these results, and returns what stands for them."""
        first, kwargs = call.base, call.kwargs
        is_changed = _is_in_place(call.function.__name__, kwargs)
        if results[0] is NotImplemented:  # A tensor was compared with something else.
            return NotImplemented
        if isinstance(first, Traced) and results[0] is first.examples[0] and not is_changed:
            return first
        is_complex = any(isinstance(item, torch.Tensor) and item.is_complex() for item in (*args, results[0]))
        translate = (COMPLEX_TRANSLATIONS if is_complex else TRANSLATIONS).get(name)

        def values(result: Any) -> Any:
            try:
                if translate is None:
                    raise Untranslated(f"{name} of complex numbers" if is_complex else name)
                return translate(self, result, *args, **kwargs)
            except (Untranslated, TypeError) as gap:
                what = str(gap) if isinstance(gap, Untranslated) else f"{name} with these arguments ({gap})"
                self._gaps.setdefault(what, []).append(self.module or "the top module")
                return mapped(lambda _: ir.Value(name=f"the result of {name}"), result)

        if is_changed:
            # The translation reads its operands as they were, though some may share the data that has just changed.
            seen = [(item, item.seen_version) for item in operands((args, kwargs)) if isinstance(item, Traced)]
            for item, version in seen:
                item.seen_version = None if version is None else item.examples[0]._version
            value = values(first)
            for item, version in seen:
                item.seen_version = version
            if value is not None:
                first.bind(value)
            return None if results[0] is None else first
        if isinstance(results[0], torch.Tensor):
            result = self._result(results, call)
            value = values(result)
            return result if value is None else result.bind(value)
        if not isinstance(results[0], list | tuple):
            raise NotRecordable(f"it calls {name}")
        if len(set(map(len, results))) > 1:
            raise NotRecordable(f"the number of pieces that {name} gives depends on an input's size")
        pieces = [self._result(list(one), call._replace(piece=at)) for at, one in enumerate(zip(*results, strict=True))]
        return tuple(piece.bind(value) for piece, value in zip(pieces, values(pieces), strict=True))

    def _result(self, examples: list[torch.Tensor], call: View) -> Traced:
        result = Traced(self, examples)
        if isinstance(call.base, Traced) and any(example._base is not None for example in examples):
            base = call.base.examples[0]
            if examples[0]._base is (base if base._base is None else base._base):
                result.view_of = call
        return result

"""Defines the tensors that hold no data, on which a module runs while it is recorded."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters

from modelkiln.graph.recorder.sizes import NotRecordable, Size

# No compiler for a GPU takes doubles.
NARROWED = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    return tensor_adapters.from_torch_dtype(NARROWED.get(dtype, dtype))


def needs_values(error: Exception) -> bool:
    """Says whether a call has failed on the meta device only because the tensors there have no values."""
    return "meta" in str(error).lower() or "data-dependent" in str(error)


class View(NamedTuple):
    """Says how a tensor came to share the data of another."""

    base: Any
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    piece: int | None
    """The function gave several views, of which the tensor is this one."""

    def of(self, base: Any) -> Any:
        """Returns the same view of another tensor."""
        result = self.function(base, *self.args, **self.kwargs)
        return result if self.piece is None else result[self.piece]


class Traced(torch.Tensor):
    """Stands for a value of the graph. It claims to be on the CPU, so that constants made beside it are real."""

    recording: Any
    examples: list[torch.Tensor]
    sizes: tuple[int | Size, ...]
    new_sizes: list[Size]
    """These were first seen in this tensor, so they cannot be used to compute it."""
    _value: ir.Value
    _dtype: torch.dtype
    seen_version: int | None = None
    """Its value is that of this version of its examples' data. With None, it has none yet."""
    lanes: list[ir.Value | None] | None = None
    """An empty tensor is being filled with these, at alternate indices of its last axis."""
    view_of: View | None = None
    changed_view: "Traced | None" = None
    """This view of it has been changed in place, which its value does not show yet."""

    def __new__(cls, recording: Any, examples: list[torch.Tensor]) -> "Traced":
        if len({example.ndim for example in examples}) > 1:
            raise NotRecordable("a tensor's number of axes depends on an input's size")
        self: Traced = torch.Tensor._make_wrapper_subclass(cls, examples[0].shape, dtype=examples[0].dtype)
        self._dtype = examples[0].dtype
        self.recording, self.examples, known = recording, examples, len(recording.sizes)
        self.sizes = tuple(
            recording.size(sizes, lambda axis=axis: recording.measure(self, axis))
            for axis, sizes in enumerate(zip(*(example.shape for example in examples), strict=True))
        )
        self.new_sizes = list(recording.sizes.values())[known:] if len(recording.sizes) > known else []
        return self

    @cached_property
    def form(self) -> tuple[Any, ...]:
        """Returns all that the shape and the type of a function's result can depend on."""
        return self.dtype, *((example.shape, example.stride()) for example in self.examples)

    @property
    def value(self) -> ir.Value:
        if self.seen_version is None:
            raise NotRecordable("a tensor is needed before it has been computed")
        if self.examples[0]._version != self.seen_version:
            self._catch_up()
        return self._value

    def _catch_up(self) -> None:
        """Takes in a change that was made in place to one of its views, or to the tensor that it is a view of."""
        changed, self.changed_view = self.changed_view, None
        with self.recording.mode:
            if changed is not None and changed.view_of:
                before = Traced(self.recording, list(map(torch.empty_like, self.examples))).bind(self._value)
                self.bind(_written_back(before, changed.view_of, changed).value)
            elif self.view_of:
                self.bind(self.view_of.of(self.view_of.base).value)
            else:
                raise NotRecordable("a tensor was changed in place through a view")

    def before_change(self) -> None:
        """Prepares the tensors that it is a view of for a change that is made to it in place."""
        view = self
        while view.view_of:
            base = view.view_of.base
            if base.changed_view is not view and base.seen_version not in (None, base.examples[0]._version):
                base._catch_up()
            base.changed_view, view = view, base

    def bind(self, value: ir.Value) -> "Traced":
        self._value, self.seen_version = value, self.examples[0]._version
        dtype, sizes = self.dtype, self.sizes
        if dtype.is_complex:
            dtype, sizes = dtype.to_real(), (*sizes, 2)
        value.dtype = onnx_type(dtype)
        value.shape = ir.Shape([size.name if isinstance(size, Size) else size for size in sizes])
        return self

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return self.sizes

    def size(self, dim: int | None = None) -> Any:
        return self.sizes if dim is None else self.sizes[dim]

    def numel(self) -> Any:
        return math.prod(self.sizes)

    nelement = numel

    def __len__(self) -> Any:
        return self.sizes[0]

    # These would otherwise be dispatched, which is slow.
    dtype = property(lambda self: self._dtype)
    ndim = property(lambda self: len(self.sizes))
    T = property(lambda self: self.permute(*reversed(range(self.ndim))))
    mT = property(lambda self: self.transpose(-2, -1))
    data = property(lambda self: self)
    real = property(lambda self: torch.view_as_real(self)[..., 0] if self.is_complex() else self)
    imag = property(lambda self: torch.view_as_real(self)[..., 1])

    def __repr__(self) -> str:
        return f"a tensor of shape {list(self.sizes)}"

    def __format__(self, _: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = [item for item in operands((args, kwargs)) if isinstance(item, Traced)]
        return found[0].recording.dispatch(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise NotRecordable(f"{function} needs a tensor's data")


def _written_back(base: Traced, view: View, changed: Traced) -> Any:
    """Returns a tensor in which what a view shows has been replaced."""
    if view.function.__name__ == "__getitem__":
        base[view.args[0]] = changed
        return base
    if view.function.__name__ in ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"):
        return changed.reshape(base.shape)
    positions = view.of(torch.arange(base.numel()).reshape(base.shape))
    return base.flatten().index_copy(0, positions.flatten(), changed.flatten()).reshape(base.shape)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to each leaf of a call's arguments."""
    if isinstance(tree, list | tuple):
        items = [mapped(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def operands(tree: Any) -> list[Any]:
    """Returns the leaves of a call's arguments."""
    found: list[Any] = []
    mapped(found.append, tree)
    return found

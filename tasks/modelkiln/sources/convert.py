"""Runs the libraries' checkpoint converters on stand-ins for tensors, to learn what goes where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from modelkiln.errors import KilnError
from modelkiln.sources.conversion import Converted, ConvertRequest


@dataclass(frozen=True)
class View:
    """Stands for some rows of a stored tensor, perhaps transposed. It can do only what the converters ask."""

    source: str
    shape: tuple[int, ...]
    rows: tuple[tuple[int, int], ...] | None = None
    transposed: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "View":
        return replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    def transpose(self, dim0: int, dim1: int) -> "View":
        if self.ndim != 2 or (dim0 - dim1) % 2 == 0:
            raise ValueError(f"{self.source} has its axes moved")
        return self.T

    def clone(self) -> "View":
        return self

    detach = contiguous = clone

    def __getitem__(self, index: Any) -> "View":
        first, *others = index if isinstance(index, tuple) else (index,)
        others += [slice(None)] * (self.ndim - 1 - len(others))
        pairs = list(zip(others, self.shape[1:], strict=True))
        if (
            self.rows
            or self.transposed
            or not all(item == slice(None) or (item, size) == (0, 1) for item, size in pairs)
        ):
            raise ValueError(f"{self.source} has the unexpected shape {list(self.shape)}")
        (start, stop, _), kept = first.indices(self.shape[0]), [size for item, size in pairs if item != 0]
        return replace(
            self, shape=(stop - start, *kept), rows=None if stop - start == self.shape[0] else ((start, stop),)
        )

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["View"]:
        if dim or sum(sizes) != self.shape[0]:
            raise ValueError(f"{self.source} has the unexpected shape {list(self.shape)}")
        return [self[sum(sizes[:index]) : sum(sizes[: index + 1])] for index in range(len(sizes))]

    def chunk(self, count: int, dim: int = 0) -> list["View"]:
        return self.split([math.ceil(self.shape[0] / count)] * count, dim)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is not torch.cat:
            return getattr(args[0], function.__name__)(*args[1:], **kwargs or {})
        first, *_ = views = args[0]
        if (kwargs or {}).get("dim") or any(args[1:]):
            raise ValueError(f"{first.source} is joined to another tensor by its columns")
        if any(view.source != first.source or view.transposed for view in views):
            return tuple(views)
        rows = tuple(span for view in views for span in view.rows or ((0, view.shape[0]),))
        return replace(first, shape=(sum(view.shape[0] for view in views), *first.shape[1:]), rows=rows)


def run(request: ConvertRequest, folder: Path) -> dict[str, Any]:
    try:
        views = request.convert(
            {name: View(name, tuple(shape)) for name, shape in request.shapes.items()}, request.config
        )
    except KeyError as absent:
        raise KilnError(
            f"It has no tensor {absent}, so it is only a part of such a model, or an unknown variant. "
            "Convert it to a diffusers folder with the tool that made it, and name that."
        ) from None
    except ValueError as error:
        raise KilnError(f"{error}. Convert the file to a diffusers folder, and name that.") from None
    joined = {name: view if isinstance(view, tuple) else [view] for name, view in views.items() if view is not None}
    return {
        "tensors": {name: [Converted(**vars(view)) for view in pieces] for name, pieces in joined.items()},
        # A converter gives None under its stored name for a tensor that the library discards on purpose.
        "dropped": [name for name, view in views.items() if view is None],
    }

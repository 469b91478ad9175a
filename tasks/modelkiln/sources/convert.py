"""Gives stored tensors the names that a library's loader would.

Which tensor goes where depends on no value, so a worker finds that out once, by running the converter on stand-ins.
"""

import inspect
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import installed, launch
from modelkiln.errors import KilnError, NotFetched
from modelkiln.models.files import Config, Shapes
from modelkiln.sources.parts import Contents
from modelkiln.store import answers, code, digests
from modelkiln.weights import operations
from modelkiln.weights.expression import Reshaped, Rows, Tensor, Transposed


class ConvertRequest(NamedTuple):
    convert: Callable[[dict[str, Any], Config], Any]
    shapes: Shapes
    config: Config


@dataclass(frozen=True)
class View:
    """Stands for some rows of a stored tensor, perhaps transposed. A view can do only what the converters ask."""

    source: str
    shape: tuple[int, ...]
    rows: tuple[tuple[int, int], ...] | None = None
    transposed: bool = False

    def applied_to(self, tensor: Tensor) -> Tensor:
        tensor = Rows(tensor, self.rows) if self.rows else tensor
        return Reshaped(Transposed(tensor) if self.transposed else tensor, self.shape)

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

    def reshape(self, *shape: int) -> "View":
        rest = math.prod(self.shape) // -math.prod(shape) if -1 in shape else 0
        whole = tuple(rest if size == -1 else size for size in shape)
        if self.transposed or math.prod(whole) != math.prod(self.shape):
            raise ValueError(f"{self.source} has the unexpected shape {list(self.shape)}")
        return replace(self, shape=whole)

    def clone(self) -> "View":
        return self

    detach = contiguous = clone

    def __getitem__(self, index: Any) -> "View":
        first, *others = index if isinstance(index, tuple) else (index,)
        others += [slice(None)] * (self.ndim - 1 - len(others))
        pairs = list(zip(others, self.shape[1:], strict=True))
        keeps_columns = all(item == slice(None) or (item, size) == (0, 1) for item, size in pairs)
        if self.rows or self.transposed or not keeps_columns:
            raise ValueError(f"{self.source} has the unexpected shape {list(self.shape)}")
        start, stop, _ = first.indices(self.shape[0])
        shape = (stop - start, *(size for item, size in pairs if item != 0))
        return replace(self, shape=shape, rows=None if shape[0] == self.shape[0] else ((start, stop),))

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["View"]:
        if dim or sum(sizes) != self.shape[0]:
            raise ValueError(f"{self.source} has the unexpected shape {list(self.shape)}")
        return [self[sum(sizes[:index]) : sum(sizes[: index + 1])] for index in range(len(sizes))]

    def chunk(self, count: int, dim: int = 0) -> list["View"]:
        return self.split([math.ceil(self.shape[0] / count)] * count, dim)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function.__name__ != "cat":
            return getattr(args[0], function.__name__)(*args[1:], **kwargs or {})
        first, *_ = views = args[0]
        if (kwargs or {}).get("dim") or any(args[1:]):
            raise ValueError(f"{first.source} is joined to another tensor by its columns")
        if any(view.source != first.source or view.transposed for view in views):
            return tuple(views)
        rows = tuple(span for view in views for span in view.rows or ((0, view.shape[0]),))
        return replace(first, shape=(sum(view.shape[0] for view in views), *first.shape[1:]), rows=rows)


def run(request: ConvertRequest, folder: Path) -> dict[str, Any]:
    stored = {name: View(name, tuple(shape)) for name, shape in request.shapes.items()}
    try:
        views = request.convert(stored, request.config)
    except KeyError as absent:
        raise KilnError(
            f"It has no tensor {absent}, so it is only a part of such a model, or an unknown variant. "
            "Convert it to a diffusers folder with the tool that made it, and name that."
        ) from None
    except ValueError as error:
        raise KilnError(f"{error}. Convert the file to a diffusers folder, and name that.") from None
    joined = {name: view if isinstance(view, tuple) else [view] for name, view in views.items() if view is not None}
    return {
        "tensors": {name: list(map(astuple, pieces)) for name, pieces in joined.items()},
        # A converter gives None under its stored name for a tensor that the library discards on purpose.
        "dropped": [name for name, view in views.items() if view is None],
    }


def version_of(convert: Callable[..., Any], library: str) -> list[Any]:
    """Returns what identifies a converter's results, besides what it is given."""
    file = Path(inspect.getfile(convert if inspect.isroutine(convert) else type(convert)))
    own_code = code.digest("sources/convert.py", "models/files.py", file)
    return [convert.__name__, installed.version(library), own_code]


class Conversion:
    """Applies what a converter does, as the user cache remembers it or a worker finds it out."""

    def __init__(self, request: ConvertRequest, library: str, what: str) -> None:
        self._request, self._library, self._what = request, library, what
        self._answer: dict[str, Any] | None = None

    @cached_property
    def key(self) -> str:
        convert, shapes, config = self._request
        return digests.of_json([*version_of(convert, self._library), shapes, config])

    def _ask(self) -> None:
        log = answers.path_of(self.key).with_name("log")
        log.parent.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory() as folder:
                self._answer = launch.run_worker(__name__, self._request, Path(folder), log)
        except KilnError as error:
            raise KilnError(f"Cannot read {self._what}. {error}") from None
        answers.keep(self.key, self._answer)

    def applied_to(self, tensors: Mapping[str, Tensor], safe_to_ignore: Sequence[str] = ()) -> Contents:
        if (answer := self._answer or answers.recall(self.key)) is None:
            raise NotFetched(f"{self._what} has not been read yet", self._ask)
        named, taken = {}, set(answer["dropped"])
        for name, described in answer["tensors"].items():
            views = [View(*fields) for fields in described]
            pieces = [view.applied_to(tensors[view.source]) for view in views]
            named[name] = operations.joined(pieces) if len(pieces) > 1 else pieces[0]
            taken.update(view.source for view in views)
        return Contents(named, {name: tensor for name, tensor in tensors.items() if name not in taken}, safe_to_ignore)

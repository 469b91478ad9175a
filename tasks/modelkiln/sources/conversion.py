"""Gives stored tensors the names that a library's loader would. Which goes where depends on no value, so a worker
finds that out once."""

import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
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


class Converted(NamedTuple):
    """Says which rows of which stored tensor the converter made one of the module's tensors from, or a part of one."""

    source: str
    shape: tuple[int, ...]
    rows: tuple[tuple[int, int], ...] | None = None
    transposed: bool = False

    def applied_to(self, tensor: Tensor) -> Tensor:
        tensor = Rows(tensor, self.rows) if self.rows else tensor
        return Reshaped(Transposed(tensor) if self.transposed else tensor, self.shape)


def version_of(convert: Callable[..., Any], library: str) -> list[Any]:
    """Returns what identifies a converter's results, besides what it is given."""
    own_code = code.digest("sources/conversion.py", "sources/convert.py", Path(inspect.getfile(convert)))
    return [convert.__name__, installed.version(library), own_code]


class Conversion:
    def __init__(self, request: ConvertRequest, library: str, what: str) -> None:
        self._request, self._library, self._what = request, library, what
        self._answer: dict[str, Any] | None = None

    @cached_property
    def key(self) -> str:
        convert, shapes, config = self._request
        return digests.of_json([*version_of(convert, self._library), shapes, config])

    def _ask(self) -> None:
        (log := answers.path_of(self.key).with_name("log")).parent.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory() as folder:
                self._answer = launch.run_worker("modelkiln.sources.convert", self._request, Path(folder), log)
        except KilnError as error:
            raise KilnError(f"Cannot read {self._what}. {error}") from None
        answers.keep(self.key, self._answer)

    def applied_to(self, tensors: Mapping[str, Tensor], safe_to_ignore: Sequence[str] = ()) -> Contents:
        if (answer := self._answer or answers.recall(self.key)) is None:
            raise NotFetched(f"{self._what} has not been read yet", self._ask)
        named, taken = {}, set(answer["dropped"])
        for name, rows in answer["tensors"].items():
            pieces = [Converted(*each) for each in rows]
            first, *others = (each.applied_to(tensors[each.source]) for each in pieces)
            named[name] = operations.joined([first, *others]) if others else first
            taken.update(each.source for each in pieces)
        return Contents(named, {name: each for name, each in tensors.items() if name not in taken}, safe_to_ignore)

"""Finds the parts inside one file, by the formats that the families declare."""

import inspect
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import installed, launch
from modelkiln.checkpoints.index import header_of, stored_tensors
from modelkiln.checkpoints.parts import Contents, InFile, Part
from modelkiln.checkpoints.tensors import Reshaped, Rows, Stored, Tensor, Transposed
from modelkiln.checkpoints.trees import Location
from modelkiln.errors import KilnError, NotFetched
from modelkiln.models import registry
from modelkiln.models.spec import Config, Family, FileFormat, Shapes
from modelkiln.store import answers, code, digests, memo


class ConvertRequest(NamedTuple):
    convert: Callable[[dict[str, Any], Config], Any]
    shapes: Shapes
    config: Config


class Converted(NamedTuple):
    """Says which rows of which stored tensor the converter made one of the module's tensors from."""

    source: str
    shape: tuple[int, ...]
    rows: tuple[tuple[int, int], ...] | None = None
    transposed: bool = False

    def applied_to(self, tensor: Tensor) -> Tensor:
        tensor = Rows(tensor, self.rows) if self.rows else tensor
        return Reshaped(Transposed(tensor) if self.transposed else tensor, self.shape)


class FilePart(Part):
    """Holds a part of a single file. Where each tensor goes depends on no value, so that is asked once."""

    def __init__(
        self, location: Location, file_format: FileFormat, names: dict[str, str], shapes: Shapes, config: Config
    ) -> None:
        super().__init__(location, file_format.class_name, config, [location.path])
        self._names, self._shapes, self._convert = names, shapes, file_format.convert
        self._safe = file_format.safe_to_ignore(shapes)
        self._conversion: dict[str, Any] | None = None

    @cached_property
    def _key(self) -> str:
        assert self._convert
        version = code.digest("workers/convert.py", Path(inspect.getfile(self._convert)))
        return digests.of_json(
            [self._convert.__name__, self._shapes, self.config, installed.version("diffusers"), version]
        )

    def _run_converter(self) -> None:
        assert self._convert
        request, log = (
            ConvertRequest(self._convert, self._shapes, self.config),
            answers.path_of(self._key).with_name("log"),
        )
        log.parent.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory() as folder:
                self._conversion = launch.run_worker("convert", request, Path(folder), log)
        except KilnError as error:
            raise KilnError(f"Cannot read the {self.class_name} in {self.location}. {error}") from None
        answers.keep(self._key, self._conversion)

    def for_the_library(self) -> InFile:
        return InFile(self.files[0], self._names, self._convert, self.config)

    def reading_key(self) -> object:
        return [code.digest("checkpoints/single_file.py"), self._names, self._safe, self._convert and self._key]

    def _stored(self) -> dict[str, Stored]:
        stored = stored_tensors(self.files[0])
        tensors = {name: stored[in_file] for name, in_file in self._names.items() if in_file in stored}
        if {name: tensor.shape for name, tensor in tensors.items()} != self._shapes:
            raise memo.ChangedWhileRead(str(self.location))
        return tensors

    def read(self) -> Contents:
        if self._convert is None:
            return Contents(self._stored(), {}, self._safe)
        if (conversion := self._conversion or answers.recall(self._key)) is None:
            raise NotFetched(f"the {self.class_name} in {self.location} has not been read yet", self._run_converter)
        tensors, converted = self._stored(), {name: Converted(*each) for name, each in conversion.items()}
        named = {name: each.applied_to(tensors[each.source]) for name, each in converted.items()}
        taken = {each.source for each in converted.values()}
        return Contents(named, {name: each for name, each in tensors.items() if name not in taken}, self._safe)


class _Found(NamedTuple):
    format: FileFormat
    prefix: str
    shapes: Shapes


class SingleFile:
    def __init__(self, location: Location) -> None:
        self.location, self._header = location, header_of(location.path)
        self._shapes = {name: entry.shape for name, entry in sorted(self._header.tensors.items())}
        self.family, self.parts = self._recognize()
        for name, why in self.family.single_files.unsupported.items():
            if name in self._shapes:
                raise KilnError(f"{location} {why}")

    def _find(self, formats: tuple[FileFormat, ...]) -> dict[str, _Found]:
        found: dict[str, _Found] = {}
        roots = tuple(prefix.partition(".")[0] + "." for each in formats for prefix in each.prefixes if prefix)
        for each in formats:
            for prefix in each.prefixes:
                if each.part not in found and prefix + each.marker in self._shapes:
                    # A part with no prefix has all that is not in another part's place.
                    own = {
                        name.removeprefix(prefix): shape
                        for name, shape in self._shapes.items()
                        if (name.startswith(prefix) if prefix else not name.startswith(roots))
                    }
                    found[each.part] = _Found(each, prefix, own)
        return found

    def _recognize(self) -> tuple[Family, dict[str, _Found]]:
        for family in (*registry().families, registry().loose):
            found = self._find(family.single_files.formats)
            if family.single_files.recognize({part: each.shapes for part, each in found.items()}):
                return family, found
        known = [family.name for family in reversed(registry().families) if family.single_files.formats]
        is_lora = any("lora" in name for name in self._shapes)
        cure = "It is a LoRA: put it in `loras`." if is_lora else "Name a checkpoint of one of those."
        raise KilnError(f"{self.location} holds no part of {', '.join(known[:-1])} or {known[-1]}. {cure}")

    def prediction_type(self) -> str | None:
        return self.family.single_files.prediction_type(self.location.path, self._shapes, self._header.metadata)

    def has_library_names(self, part: str) -> bool:
        return not self.parts[part].format.convert and not self.parts[part].prefix

    def open(self, part: str, stated: Config | None, prediction_type: str | None, ema: bool) -> Part:
        """Opens a part with the config that is stated for it, or else the one that its shapes imply."""
        file_format, prefix, shapes = self.parts[part]
        try:
            config = file_format.infer(shapes) if stated is None else stated
        except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
            raise KilnError(
                f"The {part} in {self.location} is incomplete or not of a standard kind ({error}). "
                'Set base = "a diffusers folder or hub id" that has its config.'
            ) from None
        config = {**config, **file_format.amend(shapes, stated, prediction_type)}
        names = {name: prefix + name for name in shapes}
        if ema and file_format.ema_name:
            names = {name: file_format.ema_name(name) for name in shapes}
            if absent := [name for name in names.values() if name not in self._shapes]:
                raise KilnError(
                    f"ema is set, but {self.location} has no EMA weights ({absent[0]}). Remove the setting."
                )
        opened = FilePart(self.location, file_format, names, shapes, config)
        opened.is_ema = bool(ema and file_format.ema_name)
        return opened

"""Finds the parts inside one file, by the formats that the families declare."""

from collections.abc import Callable
from typing import NamedTuple

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.models import observed_families, other_files, registry
from modelkiln.models.any_pipeline import UNOBSERVED
from modelkiln.models.files import ARCHITECTURE, Config, FileFormat, Metadata, Shapes
from modelkiln.models.spec import Family
from modelkiln.sources.convert import Conversion, ConvertRequest
from modelkiln.sources.file_sets import FileSet
from modelkiln.sources.folder import SHARD
from modelkiln.sources.parts import ConfigOrigin, Contents, InFile, Part, renamer
from modelkiln.store import code, digests, memo
from modelkiln.store.files import read_yaml
from modelkiln.util.wording import quoted
from modelkiln.weights.expression import Stored, Tensor
from modelkiln.weights.formats import llama_cpp
from modelkiln.weights.formats.index import stored_tensors, values_of
from modelkiln.weights.formats.packed import dequantized


class _FoundPart(NamedTuple):
    format: FileFormat
    names: dict[str, str]
    """Each tensor's name in the file is listed under the name that the format knows."""
    shapes: Shapes


def _why_no_config(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return str(error) if isinstance(error, ValueError) else "its shapes fit no config"


class FilePart(Part):
    """Holds a part of a single file."""

    is_single_file = True

    def __init__(self, stored: FileSet, found: _FoundPart, config: Config) -> None:
        location = stored.files[0]
        super().__init__(location, found.format.class_name, config, [file.path for file in stored.files])
        self._stored, self._found, self.label = stored, found, stored.label
        self._safe = found.format.safe_to_ignore(found.shapes)
        self._conversion: Conversion | None = None
        if found.format.convert:
            request = ConvertRequest(found.format.convert, found.shapes, config)
            self._conversion = Conversion(request, "diffusers", f"the {self.class_name} in {location}")

    @property
    def cure(self) -> str:
        return f"{self._stored.lack} Otherwise: {super().cure}" if self._stored.lack else super().cure

    def for_the_library(self) -> InFile:
        file_format, names, _ = self._found
        restored = {}
        if file_format.is_of_llama_cpp:
            stored, named = self._in_files(), self.read().named
            names = {name: names[name] for name in named if name in names and named[name] == stored[names[name]]}
            restored = {name: tensor for name, tensor in named.items() if name not in names}
        return InFile(self.files, names, file_format.convert, self.config, restored)

    def reading_key(self) -> object:
        conversion = self._conversion
        renames = self._found.format.renames if self._found.format.is_of_llama_cpp else ()
        version = code.digest("sources/single_file.py")
        return [version, self._found.names, renames, self._safe, conversion and conversion.key]

    def _in_files(self) -> dict[str, Tensor]:
        stored: dict[str, Stored] = {}
        for file in reversed(self.files):
            stored |= stored_tensors(file)
        return dequantized(stored)

    def _from_llama_cpp(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        metadata, rename = self._stored.metadata, renamer(self._found.format.renames)
        try:
            restored = llama_cpp.restored(stored, metadata[ARCHITECTURE], metadata)
        except (LookupError, ValueError, ZeroDivisionError) as error:
            raise KilnError(
                f"{self.location} is not as llama.cpp writes such a model: {_why_no_config(error)}. Use another file."
            ) from None
        return {rename(name): tensor for name, tensor in restored.items()}

    def read(self) -> Contents:
        stored = self._in_files()
        tensors = {name: stored[in_file] for name, in_file in self._found.names.items() if in_file in stored}
        if {name: tensor.shape for name, tensor in tensors.items()} != self._found.shapes:
            raise memo.ChangedWhileRead(str(self.location))
        if self._found.format.is_of_llama_cpp:
            tensors = self._from_llama_cpp(stored)
        conversion = self._conversion
        return conversion.applied_to(tensors, self._safe) if conversion else Contents(tensors, {}, self._safe)


class SingleFile:
    """Finds a file's family and parts, and serves as the `SourceFile` from which their metadata is read."""

    def __init__(self, stored: FileSet, wanted: str | None, within: Family | None, ema: bool) -> None:
        """The user may have named the file as a `wanted` part `within` a family, whose formats then come first."""
        self._stored, self._wanted, self._ema = stored, wanted, ema
        self.location, self.path = stored.files[0], stored.files[0].path
        formats = within.single_files.formats if within else ()
        self._preferred = tuple(file_format for file_format in formats if file_format.part == wanted)
        self.shapes, self.metadata = stored.shapes, stored.metadata
        self.family, self.parts = self._recognize()

    def values(self, name: str) -> list[float]:
        return values_of(self.path, name)

    def yaml_beside(self) -> Config:
        for suffix in (".yaml", ".yml"):
            if (name := self.path.stem + suffix) in self.location.parent.names():
                file = (self.location.parent / name).fetched()
                version = digests.of_json([code.digest("store/files.py"), installed.version("pyyaml")])
                document: Config = memo.remembered(file, "yaml", read_yaml, version=version) if file.is_file() else {}
                return document
        return {}

    def _under(self, prefix: str, file_format: FileFormat, roots: tuple[str, ...]) -> _FoundPart:
        # A part with no prefix has all that is not under another part's prefix.
        names = {
            name.removeprefix(prefix): name
            for name in self.shapes
            if (name.startswith((prefix, *file_format.also)) if prefix else not name.startswith(roots))
        }
        if file_format.renames:
            # Where a tensor is there under both names, the variant keeps its own and so is not overlooked.
            rename = renamer(file_format.renames)
            names = {name if rename(name) in names else rename(name): in_file for name, in_file in names.items()}
        return _FoundPart(file_format, names, {name: self.shapes[in_file] for name, in_file in names.items()})

    def _find(self, formats: tuple[FileFormat, ...]) -> dict[str, _FoundPart]:
        found: dict[str, _FoundPart] = {}
        roots = {prefix.partition(".")[0] + "." for file_format in formats for prefix in file_format.prefixes if prefix}
        for file_format in formats:
            if file_format.architectures and self.metadata.get(ARCHITECTURE) not in file_format.architectures:
                continue
            part, markers = file_format.part, file_format.markers
            for prefix in file_format.prefixes:
                if part not in found and all(self.shapes.get(prefix + marker) for marker in markers):
                    other_roots = tuple(root for root in roots if not markers[0].startswith(root))
                    candidate = self._under(prefix, file_format, other_roots)
                    is_meant = part == self._wanted or file_format.is_usual(candidate.shapes)
                    if is_meant and candidate.shapes.keys().isdisjoint(file_format.unless):
                        found[part] = candidate
        return found

    def _of_observed_family(self) -> dict[str, _FoundPart]:
        """Returns the parts of a file that has the denoiser of a family that is built by observing."""
        candidates = (self._find(family.formats) for family in observed_families.families())
        return next((found for found in candidates if "transformer" in found), {})

    def _part_of_observed_family(self) -> str | None:
        """Says what a file is that has such a family's part, which does not build without its pipeline."""
        found = {family.name: self._find(family.formats) for family in observed_families.families()}
        if not (part := next((name for parts in found.values() for name in parts), None)):
            return None
        families = " or ".join(name for name, parts in found.items() if part in parts)
        return f"the {part} of {families}. Set source to such a pipeline, and {part} to this file."

    def _recognize(self) -> tuple[Family, dict[str, _FoundPart]]:
        for family in (*registry().families, registry().loose):
            if family is registry().loose and (found := self._of_observed_family()):
                return UNOBSERVED, found
            preferred = self._preferred if family is registry().loose else ()
            found = self._find(preferred + family.single_files.formats)
            if family.single_files.recognize({name: part.shapes for name, part in found.items()}):
                if family is not registry().loose and (what := other_files.look_alike(self.shapes)):
                    raise KilnError(f"{self.location} is {what}")
                return family, found
        if SHARD.search(self.path.name) and len(self._stored.files) == 1:
            raise KilnError(f"{self.location} is one shard of a checkpoint. Name the folder that has its config.json.")
        what = other_files.look_alike(self.shapes) or self._part_of_observed_family()
        if what := what or other_files.other_kind(self.shapes, self.metadata):
            raise KilnError(f"{self.location} is {what}")
        known = [family.name for family in reversed(registry().families) if family.single_files.formats]
        known += [family.name for family in observed_families.families()]
        examples = ", ".join(map(quoted, list(self.shapes)[:2])) + (" and more" if len(self.shapes) > 2 else "")
        raise KilnError(
            f"{self.location} is an unknown kind of file: it holds no part of {', '.join(known[:-1])} or {known[-1]}. "
            f"It has {examples or 'no tensors'}. Name a checkpoint of one of those, or declare it as a module with "
            "[modules.NAME], as docs/extending.md shows."
        )

    def has_library_names(self, part: str) -> bool:
        file_format, names, _ = self.parts[part]
        return not file_format.convert and all(name == in_file for name, in_file in names.items())

    def _ema_names(self, found: _FoundPart) -> dict[str, str]:
        assert found.format.ema_name
        names = {name: found.format.ema_name(name) for name in found.shapes}
        if absent := [name for name in names.values() if name not in self.shapes]:
            raise KilnError(f"ema is set, but {self.location} has no EMA weights ({absent[0]}). Remove the setting.")
        return names

    def open(
        self, part: str, stated: Config | None, origin: ConfigOrigin, predicts: Callable[[Metadata], str | None]
    ) -> Part:
        """Opens a part with the config that is `stated` for it, or else the one that its shapes imply.

        Given the file's metadata, `predicts` gives the prediction type, unless the stated config is for the same one.
        """
        file_format, _, shapes = found = self.parts[part]
        try:
            metadata = file_format.read_metadata(self, shapes)
            config = file_format.infer(shapes) if stated is None else stated
            if origin != "own":
                config = {**config, **file_format.amend(shapes, stated, predicts(metadata))}
                config = file_format.restate(config, shapes, self.metadata)
        except (LookupError, ValueError, ZeroDivisionError) as error:
            raise KilnError(
                f"The {part} in {self.location} is incomplete or not of a standard kind: {_why_no_config(error)}. "
                'If diffusers runs it, set base = "a diffusers folder or hub id" that has its config.'
            ) from None
        is_ema = bool(self._ema and file_format.ema_name)
        opened = FilePart(self._stored, found._replace(names=self._ema_names(found)) if is_ema else found, config)
        opened.is_ema, opened.metadata, opened.config_origin = is_ema, metadata, origin
        return opened

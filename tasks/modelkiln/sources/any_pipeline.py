"""Opens the parts of a pipeline that has no family, as its index lists them."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from modelkiln.config.settings import ModelSettings, Source
from modelkiln.errors import KilnError, once
from modelkiln.models.any_pipeline import ADDED_PARTS, UNOBSERVED
from modelkiln.models.files import TOKENIZER_FILES, Config, class_in
from modelkiln.models.library import LIBRARIES
from modelkiln.models.observed_families import DENOISERS, of_denoiser
from modelkiln.sources import folder
from modelkiln.sources.file_sets import FileSet, file_set
from modelkiln.sources.library import LibraryPart
from modelkiln.sources.locate import Locator
from modelkiln.sources.observed_families import family_in, located, part_in_file, task_of
from modelkiln.sources.parts import Part
from modelkiln.sources.pipeline import Pipeline, index_in, read_index
from modelkiln.sources.single_file import SingleFile
from modelkiln.sources.trees import Location
from modelkiln.store.layout import INDEX, SCHEDULER_CONFIG
from modelkiln.util.wording import quoted

SCHEDULER = "scheduler"
_OTHER_FILES = (*TOKENIZER_FILES, "tokenizer.model", "vocab.txt", SCHEDULER_CONFIG, "config.json", "guider_config.json")
_NAME = re.compile(r"[A-Za-z_]\w{0,99}", re.ASCII)
_NAMED_BY = {"AutoTokenizer": "tokenizer_class", "AutoProcessor": "processor_class"}
_READS_TEXT = re.compile(r"(Tokenizer(Fast)?|Processor)$")


class FilesPart(Part):
    """Holds a tokenizer, a processor or a scheduler, which the library's class reads from its files."""

    def __init__(self, location: Location, library: str, class_name: str) -> None:
        names = [name for name in _OTHER_FILES if name in location.names()]
        super().__init__(location, class_name, {}, [(location / name).path for name in names])
        self.library = library
        if not names:
            raise KilnError(f"{location} has no files of a {class_name}. Download that folder.")


def _is_part(entry: Any) -> bool:
    return (
        isinstance(entry, list)
        and len(entry) in (2, 3)
        and all(item is None or isinstance(item, str) for item in entry[:2])
    )


def options_in(index: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of an index that the pipeline is made with besides its parts."""
    named = {key: value for key, value in index.items() if key[:1] != "_" or key == "_blocks_class_name"}
    return {key: value for key, value in named.items() if not _is_part(value)}


def _open(location: Location, library: str | None, class_name: str | None, variant: str | None) -> Part:
    """Opens a part. Where no index gives its class, its config does."""
    if not location.names():
        location.tree.require_whole_list(f"what {location} holds", "name a local folder")
        raise KilnError(
            f"{location} is missing, empty or a single file. A pipeline of no family needs a part's folder."
        )
    config = location.json("config.json") or {}
    if library and f"{library}.py" in location.names():
        raise KilnError(
            f"{location} has its own code for {quoted(class_name)}, and modelkiln never runs a checkpoint's code. "
            "Use a checkpoint whose classes are diffusers' and transformers'."
        )
    if not library or not class_name:
        library, class_name = LIBRARIES["_class_name" in config], class_in(config) or "AutoTokenizer"
    if key := _NAMED_BY.get(class_name):
        class_name = str((location.json("tokenizer_config.json") or {}).get(key, class_name))
    if not (_NAME.fullmatch(library) and _NAME.fullmatch(class_name)):
        raise KilnError(f"The class of {location} is given as {quoted([library, class_name])}. Restore its index.")
    # diffusers names a class that one of its pipelines defines by that pipeline's package.
    library = library if library in LIBRARIES else f"diffusers.pipelines.{library}"
    # A processor may lie in its network's folder.
    if (folder.weight_files(location) or "architectures" in config) and not _READS_TEXT.search(class_name):
        return LibraryPart(folder.network_part(location, variant), library, class_name)
    return FilesPart(location, library, class_name)


def _spec_of(entry: list[Any]) -> dict[str, Any]:
    return entry[2] if entry[2:] and isinstance(entry[2], dict) else {}


def _origin_of(entry: list[Any]) -> Any:
    return _spec_of(entry).get("pretrained_model_name_or_path") or _spec_of(entry).get("repo")


def _class_of(entry: list[Any]) -> tuple[str | None, str | None]:
    """Returns the library and the class that an entry of an index gives."""
    hint = _spec_of(entry).get("type_hint")
    library, class_name = (hint if hint and not entry[1] and _is_part(hint) else entry)[:2]
    return library, class_name


def _listed_at(name: str, entry: list[Any], top: Location, locator: Locator) -> Location:
    """Finds a part of an index. A modular pipeline's may lie in another repository."""
    spec = _spec_of(entry)
    subfolder = spec.get("subfolder") or ""
    if not spec or (subfolder or name) in top.names():
        return top / (subfolder or name)
    return locator.locate(Source(str(_origin_of(entry)), top.path, subfolder or None, spec.get("revision")))


class _Parts:
    """Opens the parts of one model: those of its index, those in its source's file, and those that it names."""

    def __init__(self, pipeline: Pipeline, model: ModelSettings, locator: Locator) -> None:
        self._model, self._locator, self._file = model, locator, pipeline.file
        self.top = pipeline.location or (locator.locate(model.base) if model.base else None)
        self.index = pipeline.model_index
        if self.top and not pipeline.location:
            if not index_in(self.top):
                raise KilnError(f"The base {self.top} has no {INDEX}. Name the top folder of a diffusers checkpoint.")
            self.index = read_index(self.top)
        self.entries = {name: entry for name, entry in self.index.items() if name[:1] != "_" and _is_part(entry)}
        listed = (of_denoiser(_class_of(self.entries[name])[1]) for name in DENOISERS if name in self.entries)
        self.family = next(filter(None, listed), None)
        alone = [located(name, model, locator) for name in DENOISERS if name in model.parts and not self.top]
        for location in [self._file] if self._file else alone:
            found = family_in(location, locator)
            if self.top and found is not self.family:
                raise KilnError(
                    f"{location} is {found and found.name}, and its base is not. Set base to a pipeline of that."
                )
            self.family = found

    def _usual_config(self, name: str) -> Config | None:
        if not self.top or name not in self.entries:
            return None
        return _listed_at(name, self.entries[name], self.top, self._locator).json("config.json")

    def listed(self, name: str) -> Part:
        assert self.top
        entry, source = self.entries[name], self._model.base if self._file else self._model.source
        location = _listed_at(name, entry, self.top, self._locator)
        variant = _spec_of(entry).get("variant") or (
            source.variant if source and folder.weight_files(location) else None
        )
        return _open(location, *_class_of(entry), variant)

    def _single_file(self, location: Location | None) -> FileSet | None:
        if not (self.family and location) or folder.is_of_a_library(location):
            return None
        return file_set(location, self._locator) if location.is_file() or folder.weight_files(location) else None

    def _single_file_of(self, name: str) -> FileSet | None:
        """Returns the single file that the settings name for a part, or for the denoiser as the source."""
        in_source = self._file if name == DENOISERS[0] else None
        return self._single_file(located(name, self._model, self._locator) if name in self._model.parts else in_source)

    @property
    def _among_denoisers(self) -> dict[str, tuple[str, ...]]:
        """Returns, by part, how the names begin of those tensors that its authors keep among the denoiser's."""
        return {known.part: known.also for known in self.family.formats if known.also} if self.family else {}

    def _has_some_of(self, name: str, stored: FileSet | None) -> bool:
        return bool(stored and any(key.startswith(self._among_denoisers[name]) for key in stored.shapes))

    def scattered(self) -> list[str]:
        """Returns the parts that the settings do not name, and that the denoiser's single file has some of."""
        unnamed = self._among_denoisers.keys() - self._model.parts.keys() if self.top else ()
        return [name for name in unnamed if self._has_some_of(name, self._single_file_of(DENOISERS[0]))]

    def gathered(self, name: str) -> Part:
        """Opens such a part. The rest of it must be in one of the model's other single files."""
        named = map(self._single_file_of, [DENOISERS[0], *self._model.parts])
        files = list(filter(None, [*named, self._single_file(self._file)]))
        for stored in files:
            if name in SingleFile(stored.joined(files[0]), None, None, False).parts:
                return self._in_file(name, stored)
        raise KilnError(
            f"{files[0].files[0]} has only some of the {name}. Set {name} to the file that has the rest of them, "
            "or to the pipeline's folder if its own are those of this denoiser."
        )

    def _in_file(self, name: str, stored: FileSet) -> Part:
        assert self.family
        is_short = name in self._among_denoisers and not self._has_some_of(name, stored)
        if is_short and (denoiser := self._single_file_of(DENOISERS[0])):
            stored = stored.joined(denoiser)
        return part_in_file(name, stored, self.family, partial(self._usual_config, name))

    def at(self, name: str, location: Location, variant: str | None = None) -> Part:
        if stored := self._single_file(location):
            return self._in_file(name, stored)
        # A network's config names its class, and a tokenizer is taken to be like the one that it replaces.
        is_listed = name in self.entries and not folder.weight_files(location)
        library, class_name = _class_of(self.entries[name]) if is_listed else (None, None)
        return _open(location, library, class_name, variant)

    def named(self, name: str) -> Part:
        part = self.at(name, located(name, self._model, self._locator), self._model.parts[name].variant)
        if self.family and name in DENOISERS and getattr(part, "listed_class", None) != self.family.denoiser:
            raise KilnError(f"{part.location} holds no {name} of {self.family.name}. Name one, or another source.")
        return part

    def in_source(self, denoiser: str) -> dict[str, Callable[[], Part]]:
        """Returns what opens each part of a source that is one file or one part's folder."""
        if not self._file or not self._model.source:
            return {}
        kinds = SingleFile(stored, None, None, False).parts if (stored := self._single_file(self._file)) else ()
        names = [denoiser, *(kind for kind in kinds if kind not in DENOISERS)]
        return {name: partial(self.at, name, self._file, self._model.source.variant) for name in names}


def _is_present(entry: list[Any]) -> bool:
    return bool(entry[1] or _origin_of(entry))


def _check_index(found: _Parts) -> None:
    top = found.top
    if top and not isinstance(found.index.get("_class_name"), str):
        raise KilnError(
            f"{top / str(index_in(top))} names no pipeline class of diffusers under "
            "`_class_name`, and modelkiln never runs a checkpoint's own code. Restore the index, or use another model."
        )
    if odd := next((name for name in found.entries if not _NAME.fullmatch(name)), None):
        raise KilnError(f"The index of {top} lists a part called {quoted(odd)}, which is no name. Restore the index.")


def _check_named_parts(model: ModelSettings, found: _Parts, task: str | None) -> None:
    """Refuses a part that the settings name or remove, and that the pipeline cannot have."""
    added = (*ADDED_PARTS, *(found.family.added_parts if found.family and task else ()))
    known = (*found.entries, *added) if found.top else DENOISERS
    if stranger := next((name for name in (*model.parts, *model.removed) if name not in known), None):
        if not found.top:
            raise KilnError(f"{stranger} is set, and only a denoiser builds alone. Set base to the whole pipeline.")
        raise KilnError(f"{stranger} is set, but {found.index['_class_name']} has no such part. Remove that setting.")


def opened(pipeline: Pipeline, model: ModelSettings, locator: Locator) -> Pipeline:
    """Returns the pipeline with what opens each part that the model's task runs."""
    found = _Parts(pipeline, model, locator)
    _check_index(found)
    top, entries, family = found.top, found.entries, found.family
    task = task_of(model, family, found.index.get("_class_name"))
    _check_named_parts(model, found, task)
    without = family.workflows[task].without if family and task else ()
    parts: dict[str, Callable[[], Part]] = {
        name: partial(found.listed, name) for name, entry in entries.items() if _is_present(entry)
    }
    denoiser = next(name for name in DENOISERS if name not in without)
    if denoiser not in model.parts and (idle := next((name for name in without if name in model.parts), None)):
        raise KilnError(f"{idle} can have no effect on {task}, which runs the {denoiser}. Set that, or another task.")
    in_source, notice = found.in_source(denoiser), None
    if not top and (others := [name for name in in_source if name != denoiser]):
        notice = (
            f"Only the {denoiser} builds alone. For the file's {', '.join(others)}, set base to the whole pipeline."
        )
        in_source = {denoiser: in_source[denoiser]}
    parts |= in_source | {name: partial(found.gathered, name) for name in found.scattered()}
    parts |= {name: partial(found.named, name) for name in model.parts}
    kept = {name: once(open_part) for name, open_part in parts.items() if name not in (*model.removed, *without)}
    if task and denoiser not in kept:
        raise KilnError(f'{task} needs a {denoiser}, which model {model.name!r} lacks. Set {denoiser} = "a path".')
    return Pipeline(UNOBSERVED, kept, top, found.index, notice)

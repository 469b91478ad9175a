"""Opens the parts of a pipeline that has no family, as its index lists them."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from modelkiln.config.settings import ModelSettings, Source
from modelkiln.errors import KilnError, once
from modelkiln.models.any_pipeline import ADDED_PARTS, UNOBSERVED
from modelkiln.models.files import TOKENIZER_FILES, class_in
from modelkiln.models.library import LIBRARIES
from modelkiln.sources import folder
from modelkiln.sources.library import LibraryPart
from modelkiln.sources.locate import Locator
from modelkiln.sources.parts import Part
from modelkiln.sources.pipeline import Pipeline
from modelkiln.sources.trees import Location
from modelkiln.store.layout import INDEX, MODULAR_INDEX, SCHEDULER_CONFIG
from modelkiln.util.wording import quoted

SCHEDULER = "scheduler"
_OTHER_FILES = (*TOKENIZER_FILES, "tokenizer.model", "vocab.txt", SCHEDULER_CONFIG, "config.json", "guider_config.json")
_NAME = re.compile(r"[A-Za-z_]\w{0,99}", re.ASCII)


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
    if not (_NAME.fullmatch(library) and _NAME.fullmatch(class_name)):
        raise KilnError(f"The class of {location} is given as {quoted([library, class_name])}. Restore its index.")
    # diffusers names a class that one of its pipelines defines by that pipeline's package.
    library = library if library in LIBRARIES else f"diffusers.pipelines.{library}"
    if folder.weight_files(location) or "architectures" in config:
        return LibraryPart(location, library, class_name, variant)
    return FilesPart(location, library, class_name)


def _listed(name: str, entry: list[Any], top: Location, model: ModelSettings, locator: Locator) -> Part:
    """Opens a part of an index. A modular pipeline's may lie in another repository."""
    assert model.source
    spec = entry[2] if entry[2:] and isinstance(entry[2], dict) else {}
    library, class_name = (spec["type_hint"] if not entry[1] and _is_part(spec.get("type_hint")) else entry)[:2]
    subfolder, origin = spec.get("subfolder") or "", spec.get("pretrained_model_name_or_path") or spec.get("repo")
    if not spec or (subfolder or name) in top.names():
        location = top / (subfolder or name)
    else:
        location = locator.locate(Source(str(origin), top.path, subfolder or None, spec.get("revision")))
    variant = spec.get("variant") or (model.source.variant if folder.weight_files(location) else None)
    return _open(location, library, class_name, variant)


def _named(name: str, source: Source, listed: list[Any] | None, locator: Locator) -> Part:
    location = locator.locate(source)
    location = location / name if name in location.names() else location
    # A network's config names its class, and a tokenizer is taken to be like the one that it replaces.
    library, class_name = listed[:2] if listed and not folder.weight_files(location) else (None, None)
    return _open(location, library, class_name, source.variant)


def opened(pipeline: Pipeline, model: ModelSettings, locator: Locator) -> Pipeline:
    top, index = pipeline.location, pipeline.model_index
    assert top
    if not isinstance(index.get("_class_name"), str):
        raise KilnError(
            f"{top / (INDEX if INDEX in top.names() else MODULAR_INDEX)} names no pipeline class of diffusers under "
            "`_class_name`, and modelkiln never runs a checkpoint's own code. Restore the index, or use another model."
        )

    def is_present(entry: list[Any]) -> bool:
        spec = entry[2] if entry[2:] and isinstance(entry[2], dict) else {}
        return bool(entry[1] or spec.get("pretrained_model_name_or_path") or spec.get("repo"))

    entries = {name: entry for name, entry in index.items() if name[:1] != "_" and _is_part(entry)}
    if odd := next((name for name in entries if not _NAME.fullmatch(name)), None):
        raise KilnError(f"The index of {top} lists a part called {quoted(odd)}, which is no name. Restore the index.")
    if stranger := next(
        (name for name in (*model.parts, *model.removed) if name not in (*entries, *ADDED_PARTS)), None
    ):
        raise KilnError(f"{stranger} is set, but {index['_class_name']} has no such part. Remove that setting.")
    parts = {
        name: partial(_listed, name, entry, top, model, locator) for name, entry in entries.items() if is_present(entry)
    }
    parts |= {name: partial(_named, name, source, entries.get(name), locator) for name, source in model.parts.items()}
    kept = {name: once(open_part) for name, open_part in parts.items() if name not in model.removed}
    return pipeline._replace(family=UNOBSERVED, parts=kept)

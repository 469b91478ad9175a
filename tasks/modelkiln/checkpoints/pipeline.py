"""Finds a model's family and parts, from its source and the parts that replace or add to it."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from modelkiln.checkpoints import folder
from modelkiln.checkpoints.locate import Locator
from modelkiln.checkpoints.parts import OwnPart, Part
from modelkiln.checkpoints.trees import Location
from modelkiln.config.settings import ModelSettings, ModuleSettings, Source
from modelkiln.errors import KilnError, once
from modelkiln.models import registry
from modelkiln.models.spec import Config, Family
from modelkiln.store.files import read_json

INDEX, SCHEDULER_CONFIG = "model_index.json", "scheduler_config.json"
Openers = Mapping[str, Callable[[], Part]]


class Pipeline(NamedTuple):
    family: Family
    parts: Openers
    """Each is opened by itself, so that a damaged part stops only what needs it."""
    location: Location | None = None
    """The model_index.json and the scheduler are here."""
    prediction_type: str | None = None
    """The settings or a single file state this. It overrides the scheduler's."""
    notice: str | None = None

    def read_index(self) -> dict[str, Any]:
        return read_json((self.location / INDEX).path) if self.location else {}

    def scheduler_config(self) -> dict[str, Any] | None:
        for each in (self.location / "scheduler", self.location) if self.location else ():
            if SCHEDULER_CONFIG in each.names():
                return read_json((each / SCHEDULER_CONFIG).path)
        return None

    def stated_prediction_type(self) -> str | None:
        with contextlib.suppress(KilnError):
            if not self.prediction_type and (scheduler := self.scheduler_config()) is not None:
                return stated if isinstance(stated := scheduler.get("prediction_type"), str) else "epsilon"
        return self.prediction_type


def _open_folder(name: str, location: Location, variant: str | None, listed_class: str | None = None) -> Part:
    if not location.names():
        raise KilnError(f'{location} is missing or empty. Download that folder, or set {name} = "a path or hub id".')
    return (
        folder.tokenizer_part(location)
        if registry().is_tokenizer(name)
        else folder.network_part(location, variant, listed_class)
    )


def _whole(location: Location, variant: str | None) -> Pipeline:
    index, families = read_json((location / INDEX).path), registry().families
    if (family := next((each for each in families if index.get("_class_name") in each.pipelines), None)) is None:
        known = ", ".join(pipeline for each in families for pipeline in each.pipelines)
        raise KilnError(
            f"{location / INDEX} names the pipeline class {index.get('_class_name')!r}, which modelkiln does not know. "
            f"It knows: {known}."
        )
    classes = {
        name: str(entry[1])
        for name in family.parts
        if isinstance(entry := index.get(name), list) and len(entry) == 2 and entry[1]
    }
    # The oldest pipelines have one network, whose files lie beside the index.
    is_flat = len(classes) == 1 and not classes.keys() & (names := location.names()) and "config.json" in names
    parts = {
        name: partial(_open_folder, name, location if is_flat else location / name, variant, listed_class)
        for name, listed_class in classes.items()
    }
    return Pipeline(family, parts, location)


def _lone_folder(location: Location, variant: str | None) -> Pipeline:
    part = folder.network_part(location, variant)
    for family in (registry().loose, *registry().families) if part.class_name else ():
        for name, component in family.parts.items():
            if component.network_for(part.class_name):
                return Pipeline(registry().loose, {name: lambda: part})
    raise KilnError(f"{location} holds a {part.class_name}, which is no part of a known pipeline. Name another.")


def _single_file(location: Location, variant: str | None, model: ModelSettings, locator: Locator) -> Pipeline:
    from modelkiln.checkpoints.single_file import SingleFile

    if variant:
        raise KilnError(f"variant chooses among a folder's files, and {location} is a single file. Remove it.")
    file = SingleFile(locator.on_disk(location))
    base = locator.locate(model.base) if model.base else None
    pipeline = Pipeline(file.family, {})
    if base and INDEX in base.names():
        if file.family in ((whole := _whole(base, None)).family, registry().loose):
            pipeline = whole
        elif "base" in model.meant_for_it:
            raise KilnError(f"{location} is {file.family.name}, but its base is {whole.family.name}. Change base.")
        else:
            base = None  # It is there for the project's other models.
    elif base and "config.json" not in base.names():
        raise KilnError(f"The base {base} has no {INDEX}. Name the top folder of a diffusers checkpoint.")
    pipeline = pipeline._replace(prediction_type=model.prediction_type or file.prediction_type())

    def stated_config(name: str) -> Config | None:
        if file.has_library_names(name) and (beside := folder.config_beside(file.location)):
            return beside
        holders = [each for each in ((base / name, base) if base else ()) if "config.json" in each.names()]
        return read_json((holders[0] / "config.json").path) if holders else None

    def open_part(name: str) -> Part:
        return file.open(name, stated_config(name), pipeline.stated_prediction_type(), model.ema)

    # A base may be configs and tokenizers alone.
    parts = {
        n: p for n, p in pipeline.parts.items() if base and (registry().is_tokenizer(n) or folder.has_weights(base / n))
    }
    return pipeline._replace(parts=parts | {name: partial(open_part, name) for name in file.parts})


def _replacement(name: str, source: Source, model: ModelSettings, locator: Locator) -> Part:
    location = locator.locate(source)
    if INDEX in (names := location.names()):
        parts = _whole(location, source.variant).parts
    elif name in names or "config.json" in names or registry().is_tokenizer(name):
        return _open_folder(name, location / name if name in names else location, source.variant)
    else:
        parts = _single_file(folder.sole_file(location), source.variant, model, locator).parts
    if name not in parts:
        raise KilnError(f"{location} has no {name}, only {', '.join(parts)}. Name a checkpoint that has one.")
    return parts[name]()


def _source(source: Source, model: ModelSettings, locator: Locator) -> Pipeline:
    location = locator.locate(source)
    if INDEX not in (names := location.names()) and "config.json" not in names:
        return _single_file(folder.sole_file(location), source.variant, model, locator)
    if "base" in model.meant_for_it and not model.parts:
        raise KilnError(f"base completes a single file, and {location} is a folder. Remove it.")
    return _whole(location, source.variant) if INDEX in names else _lone_folder(location, source.variant)


def _own_part(module: ModuleSettings, locator: Locator) -> Part:
    file = folder.sole_file(locator.locate(module.source))
    return OwnPart(file, None, module.arguments, [file.path])


def _family_of_loose_parts(parts: Openers) -> Family:
    """Returns the first family that has all these parts, and if possible their classes too."""

    def misfits(family: Family) -> int:
        count = 0
        for name, open_part in parts.items():
            with contextlib.suppress(KilnError, OSError):
                count += not registry().is_tokenizer(name) and not family.parts[name].network_for(
                    open_part().class_name
                )
        return count

    candidates = [each for each in (registry().loose, *registry().families) if parts.keys() <= each.parts.keys()]
    return min(candidates, key=misfits, default=registry().loose)


def _require_ema(parts: Openers) -> None:
    formats = (each for family in registry().families for each in family.single_files.formats)
    names = {each.part for each in formats if each.ema_name} & parts.keys()
    if not any(parts[name]().is_ema for name in names):
        found = f"{parts[min(names)]().location} is a folder" if names else "this model has no denoiser with them"
        raise KilnError(f"ema chooses the EMA weights within a single file, and {found}. Remove it; see `variant`.")


def open_pipeline(model: ModelSettings, locator: Locator) -> Pipeline:
    if model.source:
        pipeline = _source(model.source, model, locator)
    elif model.parts or model.modules:
        pipeline = Pipeline(registry().loose, {})
    elif "base" in model.meant_for_it:
        raise KilnError("base completes a single file, and no source is set. Set source.")
    else:
        from modelkiln.checkpoints.miniature import MiniatureTree
        from modelkiln.models.miniature import NOTICE

        pipeline = _whole(Location(MiniatureTree()), None)._replace(notice=NOTICE)
    replacements: Openers = {
        name: partial(_replacement, name, source, model, locator) for name, source in model.parts.items()
    }
    parts = {name: once(open_part) for name, open_part in {**pipeline.parts, **replacements}.items()}
    family = _family_of_loose_parts(parts) if pipeline.family is registry().loose else pipeline.family
    if stranger := next((name for name in model.parts if name not in family.parts), None):
        raise KilnError(f"{stranger} is set, but {family.name} has no such part. Remove that setting.")
    if model.ema:
        _require_ema(parts)
    parts |= {name: once(partial(_own_part, module, locator)) for name, module in model.modules.items()}
    return pipeline._replace(
        family=family, parts=parts, prediction_type=model.prediction_type or pipeline.prediction_type
    )

"""A model's family and parts, from its source and the parts that replace or add to it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from modelkiln.checkpoints import folder, miniature
from modelkiln.checkpoints.files import read_json
from modelkiln.checkpoints.locate import Locator
from modelkiln.checkpoints.parts import Part
from modelkiln.checkpoints.trees import Place
from modelkiln.config.settings import Model, Source
from modelkiln.errors import KilnError
from modelkiln.models import FAMILIES, LOOSE_PARTS
from modelkiln.models.declaration import Family


@dataclass
class Pipeline:
    family: Family
    openers: dict[str, Callable[[], Part]] = field(default_factory=dict)
    """Opened one by one, so that a damaged part stops only what needs it."""
    notice: str | None = None


def _family(index: Place) -> tuple[Family, dict[str, str]]:
    """With the class of each part that the pipeline has."""
    document = read_json(index.path)
    classes = {
        part: str(entry[1])
        for part, entry in document.items()
        if isinstance(entry, list) and len(entry) == 2 and entry[1]
    }
    name = document.get("_class_name")
    for family in FAMILIES:
        if name in family.pipelines:
            return family, classes
    known = ", ".join(pipeline for family in FAMILIES for pipeline in family.pipelines)
    raise KilnError(f"{index} names the pipeline class {name!r}, which modelkiln does not know. It knows: {known}.")


def _open_folder(name: str, place: Place, variant: str | None, listed_class: str | None = None) -> Part:
    if not place.names():
        raise KilnError(f'{place} is missing or empty. Download that folder, or set {name} = "a path or hub id".')
    if name.startswith("tokenizer"):
        return folder.tokenizer_part(place)
    return folder.network_part(place, variant, listed_class)


def _whole(place: Place, variant: str | None) -> Pipeline:
    if "model_index.json" not in place.names():
        raise KilnError(f"{place} has no model_index.json. Name the top folder of a diffusers checkpoint.")
    family, classes = _family(place / "model_index.json")
    openers: dict[str, Callable[[], Part]] = {
        name: functools.partial(_open_folder, name, place / name, variant, listed_class)
        for name, listed_class in classes.items()
        if any(component.part == name for component in family.components)
    }
    return Pipeline(family, openers)


def _replacement(name: str, source: Source, locator: Locator) -> Part:
    place = locator.locate(source)
    if "model_index.json" in place.names():
        pipeline = _whole(place, source.variant)
        if name not in pipeline.openers:
            raise KilnError(f"{place} has no {name}. Name a checkpoint that has one.")
        return pipeline.openers[name]()
    inner = "config.json" not in place.names() and name in place.names()
    return _open_folder(name, place / name if inner else place, source.variant)


def open_pipeline(model: Model, locator: Locator) -> Pipeline:
    if model.source:
        pipeline = _whole(locator.locate(model.source), model.source.variant)
    elif model.parts:
        pipeline = Pipeline(LOOSE_PARTS)
    else:
        pipeline = _whole(Place(miniature.MiniatureTree()), None)
        pipeline.notice = miniature.NOTICE
    for name, source in model.parts.items():
        if not any(component.part == name for component in pipeline.family.components):
            raise KilnError(f"{name} is set, but {pipeline.family.name} has no such part. Remove that setting.")
        pipeline.openers[name] = functools.partial(_replacement, name, source, locator)
    return pipeline

"""A model's family and parts, from its source and the parts that replace or add to it."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from modelkiln.checkpoints import folder, inferred, miniature, prediction
from modelkiln.checkpoints.files import read_json
from modelkiln.checkpoints.locate import Locator
from modelkiln.checkpoints.parts import OwnPart, Part
from modelkiln.checkpoints.single_file import SingleFile
from modelkiln.checkpoints.trees import Place
from modelkiln.config.settings import Model, Module, Source
from modelkiln.errors import KilnError
from modelkiln.models import FAMILIES, LOOSE_PARTS, flux, sdxl, stable_diffusion
from modelkiln.models.declaration import Family

_INDEX = "model_index.json"


@dataclass
class Pipeline:
    family: Family
    openers: dict[str, Callable[[], Part]] = field(default_factory=dict)
    """Opened one by one, so that a damaged part stops only what needs it."""
    prediction_type: str | None = None
    notice: str | None = None
    folder: Place | None = None
    """Where its model_index.json and scheduler are."""


def _family(index: Place) -> tuple[Family, dict[str, str]]:
    """With the class of each part that the pipeline has."""
    document = read_json(index.path)
    pairs = {part: entry for part, entry in document.items() if isinstance(entry, list) and len(entry) == 2}
    name = document.get("_class_name")
    for family in FAMILIES:
        if name in family.pipelines:
            return family, {part: str(entry[1]) for part, entry in pairs.items() if entry[1] and family.has(part)}
    known = ", ".join(pipeline for family in FAMILIES for pipeline in family.pipelines)
    raise KilnError(f"{index} names the pipeline class {name!r}, which modelkiln does not know. It knows: {known}.")


def _open_folder(name: str, place: Place, variant: str | None, listed_class: str | None = None) -> Part:
    if not place.names():
        raise KilnError(f'{place} is missing or empty. Download that folder, or set {name} = "a path or hub id".')
    if name.startswith("tokenizer"):
        return folder.tokenizer_part(place)
    return folder.network_part(place, variant, listed_class)


def _whole(place: Place, variant: str | None) -> Pipeline:
    family, classes = _family(place / _INDEX)
    pipeline = Pipeline(family, folder=place)
    for name, listed_class in classes.items():
        pipeline.openers[name] = functools.partial(_open_folder, name, place / name, variant, listed_class)
    with contextlib.suppress(KilnError):
        pipeline.prediction_type = prediction.in_folder(place)
    return pipeline


def _lone_folder(place: Place, variant: str | None) -> Pipeline:
    part = folder.network_part(place, variant)
    fitting = [each.part for each in LOOSE_PARTS.components if each.network_for(part.class_name)]
    if not fitting or part.class_name is None:
        raise KilnError(f"{place} holds a {part.class_name}, which is no part of a known pipeline. Name another.")
    return Pipeline(LOOSE_PARTS, {fitting[0]: lambda: part})


def _family_of_file(file: SingleFile) -> Family:
    if "transformer" in file.parts:
        return flux.FAMILY
    if denoiser := next((part for part in ("unet", "controlnet") if part in file.parts), None):
        has_added_inputs = {"label_emb.0.0.weight", "add_embedding.linear_1.weight"} & set(file.shapes(denoiser))
        return sdxl.FAMILY if has_added_inputs else stable_diffusion.FAMILY
    return LOOSE_PARTS


def _config_in(base: Place | None, name: str) -> dict[str, Any] | None:
    for place in (base / name, base) if base else ():
        if "config.json" in place.names():
            return read_json((place / "config.json").path)
    return None


def _part_of_file(file: SingleFile, name: str, base: Place | None, ema: bool, predicts: str | None) -> Part:
    config = None if file.is_original(name) else folder.config_beside(file.place)
    config = config or _config_in(base, name)
    if config is None:
        config = file.inferred_config(name)
        # SD 2.x comes as a 768-pixel model that predicts v and a 512-pixel one that does not.
        if name == "unet" and config["cross_attention_dim"] == 1024 and predicts != "epsilon":
            config["sample_size"] = 96
    elif name == "unet":
        # An inpainting model's base is usually the plain one.
        with contextlib.suppress(KeyError):
            config["in_channels"] = inferred.in_channels(file.shapes(name))
    return file.open(name, config, ema)


def _single_file(place: Place, model: Model, locator: Locator, ema: bool) -> Pipeline:
    file = SingleFile(locator.on_disk(place))
    base = locator.locate(model.base) if model.base else None
    pipeline = Pipeline(_family_of_file(file))
    if base and _INDEX in base.names():
        offered = _whole(base, None)
        if pipeline.family not in (offered.family, LOOSE_PARTS):
            raise KilnError(f"{place} is {pipeline.family.name}, but its base is {offered.family.name}. Change base.")
        pipeline = Pipeline(offered.family, prediction_type=offered.prediction_type, folder=base)
        # A base may be configs and tokenizers alone.
        pipeline.openers = {
            name: opener
            for name, opener in offered.openers.items()
            if name.startswith("tokenizer") or folder.has_weights(base / name)
        }
    elif base and "config.json" not in base.names():
        raise KilnError(f"The base {base} has no {_INDEX}. Name the top folder of a diffusers checkpoint.")
    pipeline.prediction_type = model.prediction_type or prediction.marked_in(file) or pipeline.prediction_type
    for name in file.parts:
        pipeline.openers[name] = functools.partial(_part_of_file, file, name, base, ema, pipeline.prediction_type)
    return pipeline


def _replacement(name: str, source: Source, model: Model, locator: Locator) -> Part:
    place = locator.locate(source)
    if _INDEX in place.names():
        pipeline = _whole(place, source.variant)
    elif "config.json" in place.names() or name.startswith("tokenizer"):
        return _open_folder(name, place / name if name in place.names() else place, source.variant)
    elif name in place.names():
        return _open_folder(name, place / name, source.variant)
    else:
        pipeline = _single_file(folder.sole_file(place), model, locator, model.ema)
    if name not in pipeline.openers:
        raise KilnError(f"{place} has no {name}, only {', '.join(pipeline.openers)}. Name a checkpoint that has one.")
    return pipeline.openers[name]()


def _source(source: Source, model: Model, locator: Locator) -> Pipeline:
    place = locator.locate(source)
    if _INDEX not in place.names() and "config.json" not in place.names():
        return _single_file(folder.sole_file(place), model, locator, model.ema)
    if model.ema and "unet" not in model.parts:
        raise KilnError(f"ema chooses within a single file, and {place} is a folder. Remove it; see `variant`.")
    return _whole(place, source.variant) if _INDEX in place.names() else _lone_folder(place, source.variant)


def _own_part(module: Module, locator: Locator) -> Part:
    file = folder.sole_file(locator.locate(module.source))
    return OwnPart(file, None, module.arguments, [file.path])


def open_pipeline(model: Model, locator: Locator) -> Pipeline:
    if model.source:
        pipeline = _source(model.source, model, locator)
    elif model.parts or model.modules:
        pipeline = Pipeline(LOOSE_PARTS)
    else:
        pipeline = _whole(Place(miniature.MiniatureTree()), None)
        pipeline.notice = miniature.NOTICE
    if pipeline.family is LOOSE_PARTS and "transformer" in {*pipeline.openers, *model.parts}:
        pipeline.family = flux.FAMILY
    for name, source in model.parts.items():
        if not pipeline.family.has(name):
            raise KilnError(f"{name} is set, but {pipeline.family.name} has no such part. Remove that setting.")
        pipeline.openers[name] = functools.partial(_replacement, name, source, model, locator)
    for name, module in model.modules.items():
        pipeline.openers[name] = functools.partial(_own_part, module, locator)
    pipeline.prediction_type = model.prediction_type or pipeline.prediction_type
    return pipeline

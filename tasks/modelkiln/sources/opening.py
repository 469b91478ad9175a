"""Finds a model's family and parts, from its source and the parts that replace or add to it."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

from modelkiln.config.settings import ModelSettings, ModuleSettings, Source
from modelkiln.errors import KilnError, once
from modelkiln.models import observed_families, other_files, registry
from modelkiln.models.any_pipeline import ADDED_PARTS, UNOBSERVED
from modelkiln.models.files import Config, Metadata, class_in
from modelkiln.models.sampling import DENOISERS
from modelkiln.models.spec import Family
from modelkiln.sources import folder
from modelkiln.sources.authors import with_authors_parts
from modelkiln.sources.locate import Locator
from modelkiln.sources.parts import ConfigOrigin, OwnPart, Part
from modelkiln.sources.pipeline import (
    Openers,
    Pipeline,
    index_in,
    lone_folder,
    open_folder,
    open_subfolder,
    whole_pipeline,
)
from modelkiln.sources.schedules import prediction_type_of, scheduler_in
from modelkiln.sources.training.runs import EMA_SUFFIX, trained_parts
from modelkiln.sources.trees import Location, Unavailable
from modelkiln.store.layout import INDEX


def _predicts(name: str) -> bool:
    components = [family.parts[name] for family in (registry().loose, *registry().families) if name in family.parts]
    return any(network.prediction_type for component in components for network in component.networks)


def _with_its_scheduler(name: str, part: Part) -> Part:
    """Notes a denoiser's noise schedule, if its folder lies in a pipeline that has one."""
    if (name in DENOISERS or _predicts(name)) and not part.location.is_file():
        is_subfolder = part.location.path.resolve().name.removesuffix(EMA_SUFFIX) == name
        above = part.location.enclosing if is_subfolder and INDEX not in part.location.names() else part.location
        read_scheduler = cache(partial(scheduler_in, above))
        if INDEX in above.names() and (stated := prediction_type_of(read_scheduler)):
            scheduler = read_scheduler() or {}
            if _predicts(name):
                scheduler["prediction_type"] = stated
            part.metadata = Metadata(scheduler=scheduler, pipeline_index=above.json(INDEX) or {})
    return part


def _replaced(name: str, pipeline: Pipeline) -> tuple[Config | None, Metadata]:
    """Returns the stated config and the metadata of a part that is being replaced, as far as they can be read."""
    with contextlib.suppress(KilnError, OSError, KeyError):
        part = pipeline.parts[name]()
        return part.config if part.config_origin != "shapes" else None, part.metadata
    try:
        return (pipeline.location / name).json("config.json") if pipeline.location else None, Metadata()
    except Unavailable:
        raise
    except (KilnError, OSError):
        return None, Metadata()


def _differ(family: Family, part: str, *classes: str | None) -> bool:
    """Says whether these are unlike classes that the part can each have, so that one's config is not for the other."""
    networks = [family.parts[part].network_for(name) for name in classes] if part in family.parts else []
    # Those of transformers may share a config.
    return len({found.architecture.config_class or found.architecture.name for found in networks if found}) > 1


def _refuse_as_misnamed(name: str, file: Location, parts: Openers, family: Family) -> None:
    """Says what the only part in a file is, and which setting is for that."""
    if len(parts) != 1 or name not in family.parts:
        return
    ((usual, open_part),) = parts.items()
    class_name = open_part().class_name
    right = [part for part, known in family.parts.items() if part != name and known.network_for(class_name)]
    if right := sorted(right, key=lambda part: part != usual):
        raise KilnError(f"{file} has no {name}, as it holds a {class_name}. Set {right[0]} to it instead.")
    expected = " or ".join(dict.fromkeys(network.architecture.name for network in family.parts[name].networks))
    raise KilnError(f"{file} has no {name}, as it holds a {class_name}. Name a file that holds a {expected}.")


class _Sources:
    """Opens one model's sources: its own, its base, and those of the parts that it names."""

    def __init__(self, model: ModelSettings, locator: Locator) -> None:
        self._model, self._locator = model, locator

    def _base(self, family: Family, what: str) -> tuple[Location | None, Pipeline]:
        """Returns the model's base and the pipeline in it, unless that is there for the project's other models."""
        base = self._locator.locate(self._model.base) if self._model.base else None
        if base and INDEX in base.names():
            whole = whole_pipeline(base, None)
            if family is whole.family or (family is registry().loose and whole.family is not UNOBSERVED):
                # A base may be configs and tokenizers alone.
                kept = [
                    name for name in whole.parts if registry().is_tokenizer(name) or folder.has_weights(base / name)
                ]
                return base, whole._replace(parts={name: whole.parts[name] for name in kept})
            if "base" in self._model.must_apply:
                raise KilnError(
                    f"{what} is {family.name}, but its base is {whole.family.name}. Set base to a diffusers folder or "
                    f"hub id of {family.name}, or remove it."
                )
            return None, Pipeline(family, {})
        if base and "config.json" not in base.names():
            raise KilnError(f"The base {base} has no {INDEX}. Name the top folder of a diffusers checkpoint.")
        return base, Pipeline(family, {})

    def _single_file(self, named: Location, source: Source, wanted: str | None, within: Pipeline | None) -> Pipeline:
        from modelkiln.sources.file_sets import file_set
        from modelkiln.sources.single_file import SingleFile

        location = named if named.is_file() else folder.first_file(named)
        if source.variant:
            raise KilnError(
                f"variant chooses among a folder's files, and {location} is a single file. Remove `variant`."
            )
        file = SingleFile(file_set(location, self._locator), wanted, within.family if within else None, self._model.ema)
        if file.family is UNOBSERVED:
            return Pipeline(UNOBSERVED, {}, file=file.location)
        # A file that may be of any family must not take its config from a base that is there for other models.
        is_shared = within and file.family is registry().loose and "base" not in self._model.must_apply
        base, pipeline = self._base(within.family if within and is_shared else file.family, str(location))

        if file.family is registry().loose and not wanted and other_files.unknown_denoiser(file.shapes):
            text = f"{location} has a denoiser of an unknown kind, which cannot be built."
            if pipeline.location:
                raise KilnError(f"{text} To use its other parts with the base's, name the file as each of them.")
            pipeline = pipeline._replace(notice=f"{text} Its other parts can.")

        def stated_config(name: str) -> tuple[Config | None, ConfigOrigin]:
            if (beside := folder.config_beside(file.location)) and file.has_library_names(name):
                return beside, "own"
            stated = (base / name).json("config.json") if base else None
            class_name = file.parts[name].format.class_name
            if stated is not None and not _differ(pipeline.family, name, class_in(stated), class_name):
                return stated, "base"
            # A base that is one part's folder says nothing about the file's other parts.
            lone = base.json("config.json") if base else None
            if lone is not None and (len(file.parts) == 1 or class_in(lone) in (None, class_name)):
                return lone, "base"
            return None, "shapes"

        def open_part(name: str) -> Part:
            config, origin = stated_config(name)

            def predicts(metadata: Metadata) -> str | None:
                own = self._model.prediction_type or metadata.scheduler.get("prediction_type")
                usual = prediction_type_of(partial(scheduler_in, (within or pipeline).location))
                if config is None:
                    return own or usual
                return own if own != usual else None

            return file.open(name, config, origin, predicts)

        # A file that is named for one part must have that part itself.
        others = {} if wanted else pipeline.parts
        return pipeline._replace(parts={**others, **{name: partial(open_part, name) for name in file.parts}})

    def _trained_parts(self, location: Location, source: Source) -> Pipeline | None:
        """Opens a trainer's checkpoint, which has a folder for each part that it trains. The base has the rest."""
        if not (names := trained_parts(location)):
            return None
        base, pipeline = self._base(registry().loose, str(location))
        if base and not (pipeline.location and pipeline.family.parts.keys() >= set(names)):
            if "base" in self._model.must_apply:
                raise KilnError(
                    f"{location} has {', '.join(names)}, and its base is no pipeline with those. Set base to the "
                    "model that the training started from."
                )
            pipeline = Pipeline(registry().loose, {})
        trained = {name: partial(open_subfolder, name, location, source.variant, self._model.ema) for name in names}
        return pipeline._replace(parts={**pipeline.parts, **trained})

    def source(self, source: Source) -> Pipeline:
        location = self._locator.locate(source)
        if not index_in(location) and not folder.is_of_a_library(location):
            trained = self._trained_parts(location, source)
            return trained or self._single_file(location, source, None, None)
        if "base" in self._model.must_apply and not self._model.parts:
            raise KilnError(
                f"base completes a single file or a trainer's checkpoint, and {location} is neither. Remove `base`."
            )
        if index_in(location):
            return whole_pipeline(location, source.variant, self._model.ema)
        pipeline = lone_folder(location, source.variant)
        for name, open_part in pipeline.parts.items():
            _with_its_scheduler(name, open_part())
        return pipeline

    def _named_part(self, name: str, source: Source, pipeline: Pipeline) -> Part:
        location = self._locator.locate(source)
        if INDEX in (names := location.names()):
            parts = whole_pipeline(location, source.variant, self._model.ema).parts
        elif name in names:
            return open_subfolder(name, location, source.variant, self._model.ema)
        elif folder.is_of_a_library(location) or registry().is_tokenizer(name):
            return open_folder(name, location, source.variant)
        else:
            found = self._single_file(location, source, name, pipeline)
            if found.file:
                raise KilnError(f"{location} is of another family than {pipeline.family.name}. Name it as source.")
            if name not in (parts := found.parts):
                _refuse_as_misnamed(name, location, parts, pipeline.family)
        if name not in parts:
            raise KilnError(f"{location} has no {name}, only {', '.join(parts)}. Name a checkpoint that has one.")
        return parts[name]()

    def replacement(self, name: str, source: Source, pipeline: Pipeline) -> Part:
        if (kind := registry().kind(name)) != name or pipeline.family.only_attaches(name):
            # This part replaces none, so the model's base and its `ema` say nothing about it.
            alone = _Sources(self._model._replace(base=None, ema=False), self._locator)
            return _with_its_scheduler(kind, alone._named_part(kind, source, Pipeline(pipeline.family, {})))
        part = self._named_part(name, source, pipeline)
        if registry().is_tokenizer(name):
            return part
        config, metadata = _replaced(name, pipeline)
        is_alike = not _differ(pipeline.family, name, part.class_name, class_in(config or {}))
        if config is not None and name in pipeline.family.parts and is_alike:
            inherited = pipeline.family.parts[name].inherit(part.config, config, part.config_origin == "own")
            part.config = {**part.config, **inherited}
        _with_its_scheduler(name, part)
        if "prediction_type" in metadata.scheduler and "prediction_type" not in part.metadata.scheduler:
            # A folder has no way to say, and has most likely been trained from the part that it replaces.
            guess = {"prediction_type": "It does not say what it predicts, as the file whose part it replaces does."}
            kept = part.metadata if part.location.is_file() else metadata
            part.metadata = kept._replace(guesses={**part.metadata.guesses, **guess})
        return part

    def own_part(self, module: ModuleSettings) -> Part:
        location = self._locator.locate(module.source)
        if isinstance(library := module.module.origin, str):
            from modelkiln.sources.library import LibraryPart

            if location.is_file():
                raise KilnError(
                    f"{library} loads a folder with a config.json, and {location} is a file. Name its folder."
                )
            stored = folder.network_part(location, module.source.variant)
            return LibraryPart(stored, library, module.module.class_name, module.arguments)
        file = folder.sole_file(location)
        return OwnPart(file, None, module.arguments, [file.path])


def _fits(family: Family, name: str, open_part: Callable[[], Part], if_unreadable: bool) -> bool:
    """Says whether a part has a class that the family can build."""
    with contextlib.suppress(KilnError, OSError):
        return registry().is_tokenizer(name) or bool(family.parts[name].network_for(open_part().class_name))
    return if_unreadable


def _family_of_loose_parts(parts: Openers) -> Family:
    """Returns the first family that has all these parts, and if possible their classes too."""

    def misfits(family: Family) -> int:
        return sum(not _fits(family, name, open_part, if_unreadable=True) for name, open_part in parts.items())

    candidates = [family for family in (registry().loose, *registry().families) if parts.keys() <= family.parts.keys()]
    return min(candidates, key=misfits, default=registry().loose)


def _require_ema(parts: Openers) -> None:
    denoisers = [parts[name]() for name in sorted(parts) if _predicts(name)]
    for open_part in parts.values():
        with contextlib.suppress(KilnError, OSError):
            if open_part().is_ema:
                return
    found = "this model has no denoiser with them"
    if denoisers:
        found = f"{denoisers[0].location} is a folder with none beside it"
    raise KilnError(
        f"ema chooses the EMA weights of a single file or a trainer's checkpoint, and {found}. "
        'Remove `ema`. Files such as diffusion_pytorch_model.ema.safetensors are chosen with variant = "ema".'
    )


def _without_a_source(model: ModelSettings) -> Pipeline:
    if model.parts or model.modules:
        has_file = any(source.text.endswith(folder.WEIGHT_SUFFIXES) for source in model.parts.values())
        notice = (
            f"Model {model.name!r} has no source, so it has only the parts that it names: base adds none. "
            "To replace parts of a pipeline, name that pipeline as source."
        )
        return Pipeline(registry().loose, {}, notice=notice if "base" in model.must_apply and not has_file else None)
    if "base" in model.must_apply:
        raise KilnError(
            "base completes a single file, and no source is set. Set source to that file, or rename base to source."
        )
    from modelkiln.models.miniature import NOTICE
    from modelkiln.sources.seed import MiniatureTree

    return whole_pipeline(Location(MiniatureTree()), None)._replace(notice=NOTICE)


def _check_named_parts(model: ModelSettings, family: Family, parts: Openers) -> None:
    for names in registry().lists.values():
        if stray := next((name for before, name in pairwise(names) if name in parts and before not in parts), None):
            raise KilnError(f"{stray} is set, and the one before it is not. Give them all as a list: {names[0]} = […].")
    if stranger := next((name for name in (*model.parts, *model.removed) if name not in family.parts), None):
        raise KilnError(f"{stranger} is set, but {family.name} has no such part. Remove that setting.")


def _check_module_names(model: ModelSettings, family: Family, parts: Openers) -> None:
    built_in = {known.name for known in family.components if parts.keys() >= {known.part, *known.needs}}
    built_in |= {*parts, *(known.part for known in family.components if not known.like)}
    if clash := built_in & model.modules.keys():
        raise KilnError(
            f"{min(clash)!r} cannot name a module, as {family.name} has a component of that name. Rename it."
        )


def _is_to_be_observed(pipeline: Pipeline, model: ModelSettings) -> bool:
    """Says whether a pipeline has no family, or is whole and is given a ControlNet that its family does not take."""
    is_beyond_family = any(part in model.parts and part not in pipeline.family.parts for part in ADDED_PARTS)
    is_whole = pipeline.location and not model.base and pipeline.family.loras
    return pipeline.family is UNOBSERVED or bool(is_beyond_family and is_whole)


def _names_lone_denoiser(model: ModelSettings, locator: Locator) -> bool:
    """Says whether a model has no source, and names the denoiser of a family that is built by observing."""
    if model.source:
        return False
    for name in model.parts.keys() & observed_families.DENOISERS:
        from modelkiln.sources.observed_families import family_in, located

        with contextlib.suppress(KilnError, OSError):  # It is reported when it is built.
            return bool(family_in(located(name, model, locator), locator))
    return False


def open_pipeline(model: ModelSettings, locator: Locator) -> Pipeline:
    """Returns a model's family, and what opens each of its parts."""
    model = with_authors_parts(model, locator)
    sources = _Sources(model, locator)
    pipeline = sources.source(model.source) if model.source else _without_a_source(model)
    modules = {name: once(partial(sources.own_part, module)) for name, module in model.modules.items()}
    if _is_to_be_observed(pipeline, model) or _names_lone_denoiser(model, locator):
        from modelkiln.sources import any_pipeline

        found = any_pipeline.opened(pipeline, model, locator)
        if model.ema:
            _require_ema({})
        return found._replace(parts={**modules, **found.parts})
    replacements: Openers = {
        name: partial(sources.replacement, name, source, pipeline) for name, source in model.parts.items()
    }
    parts = {name: once(open_part) for name, open_part in {**pipeline.parts, **replacements}.items()}
    family = _family_of_loose_parts(parts) if pipeline.family is registry().loose else pipeline.family
    _check_named_parts(model, family, parts)
    for name, source in model.parts.items():
        # The family that the parts have turned out to be of may have its own way to read a file.
        if family is not pipeline.family and not _fits(family, name, parts[name], if_unreadable=False):
            parts[name] = once(partial(sources.replacement, name, source, pipeline._replace(family=family)))
    gone = {*model.removed, *(known.part for known in family.components if known.feeds in model.removed)}
    parts = {name: open_part for name, open_part in parts.items() if name not in gone}
    if model.ema:
        _require_ema(parts)
    _check_module_names(model, family, parts)
    return pipeline._replace(family=family, parts=parts | modules)

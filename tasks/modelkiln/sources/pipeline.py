"""Opens the folders that diffusers saves: a whole pipeline, or one part of one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models import observed_families, registry
from modelkiln.models.any_pipeline import UNOBSERVED
from modelkiln.models.spec import Family
from modelkiln.sources import folder
from modelkiln.sources.parts import Part
from modelkiln.sources.training.runs import EMA_SUFFIX
from modelkiln.sources.trees import Location
from modelkiln.store.files import read_json
from modelkiln.store.layout import INDEX, MODULAR_INDEX
from modelkiln.util.wording import shortened

Openers = Mapping[str, Callable[[], Part]]


class Pipeline(NamedTuple):
    family: Family
    parts: Openers
    """Each part is opened by itself, so that a damaged part stops only what needs it."""
    location: Location | None = None
    """This folder has the model_index.json and the scheduler."""
    model_index: Mapping[str, Any] = {}
    notice: str | None = None
    file: Location | None = None
    """The source is this file or this folder, which has the denoiser of a family that is built by observing."""


def open_folder(name: str, location: Location, variant: str | None, listed_class: str | None = None) -> Part:
    if not location.names():
        location.tree.require_whole_list(f"what {location} holds", f'set {name} = "a path"')
        raise KilnError(f'{location} is missing or empty. Download that folder, or set {name} = "a path or hub id".')
    if registry().is_tokenizer(name):
        return folder.tokenizer_part(location)
    return folder.network_part(location, variant, listed_class)


def open_subfolder(name: str, above: Location, variant: str | None, ema: bool, listed_class: str | None = None) -> Part:
    """Opens the part in the folder of its name, or with `ema` the average that a trainer has saved beside that."""
    is_ema = ema and name + EMA_SUFFIX in above.names()
    part = open_folder(name, above / (name + EMA_SUFFIX if is_ema else name), variant, listed_class)
    part.is_ema = is_ema
    return part


def index_in(location: Location) -> str | None:
    """Returns the name of a pipeline's index, if a folder has one."""
    return next((name for name in (INDEX, MODULAR_INDEX) if name in location.names()), None)


def read_index(location: Location) -> dict[str, Any]:
    index = read_json((location / (index_in(location) or INDEX)).fetched())
    # Only a modular pipeline's own index says where each part lies.
    is_modular = str(index.get("_class_name")).endswith("ModularPipeline") and MODULAR_INDEX in location.names()
    return read_json((location / MODULAR_INDEX).fetched()) if is_modular else index


def whole_pipeline(location: Location, variant: str | None, ema: bool = False) -> Pipeline:
    index = read_index(location)
    family = next((known for known in registry().families if index.get("_class_name") in known.pipelines), UNOBSERVED)
    # A family can take a part from a pipeline that has none.
    names = registry().parts if family is UNOBSERVED else family.parts
    entries = {name: entry for name in names if isinstance(entry := index.get(name), list)}
    classes = {name: str(entry[1]) for name, entry in entries.items() if len(entry) == 2 and entry[1]}
    # The oldest pipelines have one network, whose files lie beside the index.
    is_flat = len(classes) == 1 and not classes.keys() & location.names() and "config.json" in location.names()
    open_part = open_folder if is_flat else partial(open_subfolder, ema=ema)
    parts = {name: partial(open_part, name, location, variant, listed_class=listed) for name, listed in classes.items()}
    return Pipeline(family, parts, location, index)


def lone_folder(location: Location, variant: str | None) -> Pipeline:
    part = folder.network_part(location, variant)
    for family in (registry().loose, *registry().families) if part.class_name else ():
        for name, component in family.parts.items():
            if component.network_for(part.class_name):
                return Pipeline(registry().loose, {name: lambda: part})
    if observed_families.of_denoiser(part.class_name):
        return Pipeline(UNOBSERVED, {}, file=location)
    found = f"a model of the class {shortened(part.class_name)}" if part.class_name else "an unknown kind of model"
    raise KilnError(
        f"{location} holds {found}, which is no part of a known family. Set source to its whole pipeline, or declare "
        "it as a module with [modules.NAME], as docs/extending.md shows."
    )

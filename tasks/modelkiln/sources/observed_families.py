"""Finds the observed family of a file or a folder, the parts in its single files, and a model's workflow."""

from collections.abc import Callable

from modelkiln.config.settings import ModelSettings
from modelkiln.errors import KilnError
from modelkiln.models.any_pipeline import UNOBSERVED
from modelkiln.models.files import Config, SingleFiles, class_in
from modelkiln.models.library import LIBRARIES
from modelkiln.models.observed_families import DENOISERS, ObservedFamily, of_denoiser
from modelkiln.models.tasks import choose_task
from modelkiln.sources import folder
from modelkiln.sources.file_sets import FileSet, file_set
from modelkiln.sources.library import LibraryPart
from modelkiln.sources.locate import Locator
from modelkiln.sources.parts import Part
from modelkiln.sources.single_file import SingleFile
from modelkiln.sources.trees import Location


def part_in_file(name: str, stored: FileSet, family: ObservedFamily, usual: Callable[[], Config | None]) -> Part:
    """Opens a part of a single file. Its config is the `usual` one, but for what its tensors show."""
    kind, file = _kind(name), stored.files[0]
    single = SingleFile(stored, kind, UNOBSERVED._replace(single_files=SingleFiles(family.formats)), ema=False)
    if kind not in single.parts or single.parts[kind].format not in family.formats:
        raise KilnError(f"{file} holds no {name} of {family.name}. Name the file that was published for it.")
    if (other := family.variant_words.get(name)) and other in stored.label:
        raise KilnError(
            f"By its name, {file} is {family.name}'s {other} model, which is not the {name} that this task runs. "
            "Name the other model's file, or set another task. If the name misleads, rename the file."
        )
    class_name, stated = single.parts[kind].format.class_name, usual()
    if stated and "_class_name" in stated and stated["_class_name"] != class_name:
        raise KilnError(
            f"{file} holds a {class_name}, and the pipeline has a {stated['_class_name']}. Set base to the pipeline of "
            "the file's own model and version."
        )
    part = single.open(kind, stated, "base" if stated else "shapes", lambda _: None)
    part.config = {**part.config, **part.metadata.configs.get(kind, {})}
    is_diffusers = "architectures" not in part.config
    return LibraryPart(part, LIBRARIES[is_diffusers], class_in(part.config) or class_name)


def _kind(name: str) -> str:
    return DENOISERS[0] if name in DENOISERS else name


def located(name: str, model: ModelSettings, locator: Locator) -> Location:
    """Finds a part that the settings name, perhaps by the pipeline that has it."""
    location = locator.locate(model.parts[name])
    return location / name if name in location.names() else location


def family_in(location: Location, locator: Locator) -> ObservedFamily | None:
    """Returns the family that is built by observing, if a part's folder or a single file holds the denoiser of one."""
    if folder.is_of_a_library(location):
        return of_denoiser(class_in(location.json("config.json") or {}))
    file = SingleFile(file_set(location, locator), None, None, ema=False)
    return of_denoiser(file.parts[DENOISERS[0]].format.class_name) if file.family is UNOBSERVED else None


def task_of(model: ModelSettings, family: ObservedFamily | None, pipeline: str | None) -> str | None:
    """Returns the one of its family's workflows that a model is built for, if its pipeline is one of the family's."""
    if not family or (pipeline and pipeline not in family.pipelines):
        return None

    def is_stated(task: str) -> bool:
        workflow = family.workflows[task]
        is_named = not pipeline and any(name in model.parts for name in DENOISERS if name not in workflow.without)
        return is_named or (bool(pipeline) and workflow.pipeline == pipeline)

    return choose_task(model, *sorted(family.workflows, key=lambda task: not is_stated(task)))

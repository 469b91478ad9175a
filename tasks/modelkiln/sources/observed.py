"""Opens a model whose pipeline has no family. Observing that takes seconds, so the record is remembered."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from modelkiln import installed, launch
from modelkiln.config import unused
from modelkiln.config.settings import ONNX_COMPONENT, SIZES, ModelSettings
from modelkiln.errors import KilnError
from modelkiln.models import for_each_call, observed, pictures
from modelkiln.models.any_pipeline import FRAMES, PICTURES, Record, family_of, in_pytorch_notice, lenders_in, network_in
from modelkiln.models.dims import BATCH, SEQUENCE, SIDES
from modelkiln.models.limits import check_config
from modelkiln.models.observed_families import DENOISERS, ObservedFamily, of_denoiser
from modelkiln.models.spec import Component, ComponentSpec, ObservedNetwork, SampleSettings
from modelkiln.observe import VALUES, ObserveRequest, PartRequest
from modelkiln.sources.any_pipeline import SCHEDULER, FilesPart, options_in
from modelkiln.sources.configs import ConfigResolver
from modelkiln.sources.library import LibraryPart
from modelkiln.sources.locate import Locator
from modelkiln.sources.model import OpenModel
from modelkiln.sources.observed_families import task_of
from modelkiln.sources.parts import Part
from modelkiln.sources.pipeline import Pipeline
from modelkiln.sources.schedules import scheduler_in
from modelkiln.store import answers, code, digests, folders, keys, open_files
from modelkiln.store.keys import File
from modelkiln.util import progress
from modelkiln.util.values import Range

_CODE = (
    *("observe/*.py", "util/modules.py"),
    *(f"graph/{name}.py" for name in ("fallback", "recorder/*", "tracers", "wrapper")),
    *(f"models/{name}.py" for name in ("any_pipeline", "dims", "library", "nesting", "observed", "processors", "spec")),
    *("models/networks/causal_vae.py", "util/formulas.py"),
    *(f"runtime/{name}.py" for name in ("any_pipeline", "schedulers", "tokenizers")),
)


def _part_request(part: Part) -> PartRequest:
    assert isinstance(part, LibraryPart | FilesPart)
    if isinstance(part, LibraryPart):
        try:
            check_config(part.config)
        except KilnError as error:
            raise KilnError(f"Cannot read {part.location}: {error}") from None
        return PartRequest(part.library, part.listed_class, part.config, {})
    if part.location.tree.awaits(part.files):
        part.location.tree.fetch(part.files)
    files = {file.name: File(file, digests.of_file(file)) for file in part.files}
    return PartRequest(part.library, str(part.class_name), None, files)


def _scheduler_config(pipeline: Pipeline) -> dict[str, Any] | None:
    if SCHEDULER not in pipeline.parts:
        return None
    part = pipeline.parts[SCHEDULER]()
    return (scheduler_in(part.location) or {}) | {"_class_name": part.class_name}


def _require_distilled(settings: ModelSettings, pipeline: Pipeline, family: ObservedFamily) -> None:
    """Refuses to take a pipeline's word for how to run a denoiser that comes from a single file."""
    if family.has_distilled and settings.distilled is None and pipeline.location:
        location = pipeline.parts[DENOISERS[0]]().location
        if location.is_file():
            raise KilnError(
                f"Nothing in {location} says whether its weights are distilled, and {family.name} is run differently "
                "if they are. Set distilled to true or false."
            )


def _family_of(parts: Mapping[str, PartRequest]) -> ObservedFamily | None:
    return next(filter(None, (of_denoiser(parts[name].class_name) for name in DENOISERS if name in parts)), None)


def _request(settings: ModelSettings, pipeline: Pipeline, has_fixed_shapes: Callable[[], bool]) -> ObserveRequest:
    build, sample = settings.builds[ONNX_COMPONENT], settings.sample
    sizes = {axis: build.sizes[axis] for axis in (*SIDES, FRAMES) if axis in build.sizes}
    variants = list({str(sides): sizes | dict(sides) for sides in build.options.get(SIZES, [{}])}.values())
    length, scheduler = build.sizes.get(SEQUENCE.name), _scheduler_config(pipeline)
    # A pipeline scales a mask and a hint to the size that it draws at.
    given: dict[str, Any] = {name: [] for setting, name in PICTURES.items() if getattr(sample, setting)}
    given |= {PICTURES["image"]: list(map(pictures.size_of, sample.image))} if sample.image else {}
    own = [name for name in pipeline.parts if name != SCHEDULER and name not in settings.modules]
    parts = {name: _part_request(pipeline.parts[name]()) for name in own}
    class_name = pipeline.model_index.get("_class_name", "")
    family = _family_of(parts)
    if family and (task := task_of(settings, family, class_name)):
        name = PICTURES["image"]
        given = {name: given.get(name, [])} if family.workflows[task].has_pictures else {}
        sample = sample._replace(task=task)
        _require_distilled(settings, pipeline, family)
    return ObserveRequest(
        class_name,
        options_in(pipeline.model_index),
        parts,
        scheduler,
        (sample.scheduler or scheduler["_class_name"]) if scheduler else None,
        sample.task,
        variants,
        length and length.max,
        sorted(settings.must_apply & {*SIDES, FRAMES, SEQUENCE.name}),
        given,
        settings.call,
        sorted(settings.in_pytorch),
        family and family.denoiser,
        settings.distilled,
        bool(family and family.fronts and has_fixed_shapes()),
    )


def _observation(request: ObserveRequest) -> tuple[Record, Any]:
    """Returns the record of a pipeline, and the file that has the values of its examples."""
    libraries = installed.versions("torch", "diffusers", "transformers")
    key = digests.of_json([keys.inputs_of(request, []), libraries, code.digest(*_CODE, *observed.FAMILY_CODE)])
    values = answers.path_of(key).with_name(VALUES)

    def recalled() -> Record | None:
        record: Record | None = answers.recall(key)
        return record if record and values.is_file() and values.stat().st_size == record["bytes"] else None

    if not (record := recalled()):
        with folders.claimed(values.parent) as staging:
            if not (record := recalled()):  # Another process may have held the folder for the same purpose.
                progress.info(f"observing {request.pipeline or request.family}")
                found = launch.run_worker("modelkiln.observe.observe", request, staging, values.with_name("log"))
                record = found | {"bytes": (staging / VALUES).stat().st_size}
                folders.sync(staging / VALUES)
                open_files.replace(staging / VALUES, values)
        answers.keep(key, record)
    return record, values


def _sharing_weights(settings: ModelSettings, record: Record) -> ModelSettings:
    """Gives runtime weights by default to a family's denoiser of several graphs, which would each hold a copy."""
    name = record["denoiser"]
    build = settings.build_of(name)
    if not record.get("family") or not record["components"][name]["calls"][1:] or "runtime_weights" in build.given:
        return settings
    return settings._replace(builds={**settings.builds, name: build._replace(runtime_weights=True)})


class ObservedModel(OpenModel):
    def __init__(
        self,
        settings: ModelSettings,
        pipeline: Pipeline,
        locator: Locator,
        resolver: ConfigResolver,
        has_fixed_shapes: Callable[[], bool],
    ) -> None:
        self._record, self._values = _observation(_request(settings, pipeline, has_fixed_shapes))
        settings = _sharing_weights(settings, self._record)
        parts = dict(pipeline.parts)
        for name in self._record["in_pytorch"]:
            whole = parts[name]()
            assert isinstance(whole, LibraryPart)
            parts[name] = whole.as_files
        in_pytorch = [in_pytorch_notice(*pair) for pair in self._record["in_pytorch"].items()]
        notices = " ".join(filter(None, [pipeline.notice, *in_pytorch]))
        family = family_of(self._record)
        if settings.loras and (lenders := lenders_in(self._record)):
            raise KilnError(
                f"{family.name} shares layers of its {min(lenders)} with another network, so it takes no LoRAs. "
                "Remove `loras`."
            )
        if clash := family.parts.keys() & settings.modules.keys():
            raise KilnError(
                f"{min(clash)!r} cannot name a module, as {family.name} has a part of that name. Rename it."
            )
        super().__init__(settings, pipeline._replace(family=family, parts=parts, notice=notices), locator, resolver)
        self.stored_scheduler = lambda: _scheduler_config(pipeline)  # type: ignore[assignment]

    def drawing(self, sample: SampleSettings, sizes: Mapping[str, Range] | None = None) -> OpenModel:
        built = self._record["sizes"][0]
        if other_size := next((axis for axis, size in (sizes or {}).items() if list(size) != built.get(axis)), None):
            raise KilnError(f"{self.family.name} is run only at the sizes that it is built for. Remove {other_size}.")
        other = copy.copy(self)
        other.sample, other.settings = sample, self.settings._replace(sample=sample)
        return other

    def has_axis(self, axis: str) -> bool:
        return axis in self._record["sizes"][0]

    def scheduler_config(self, denoiser: str | None = None) -> dict[str, Any] | None:
        return (stored := self.stored_scheduler()) and stored | self._record.get("scheduler", {})

    def _resolve(self, component: Component) -> list[ComponentSpec]:
        if component.name in self.settings.modules:
            return super()._resolve(component)
        build, config = self.settings.build_of(component.name), self.config(component.part)
        network = network_in(self._record, component.name, self._values)
        first, specs = observed.module_of(network, config), []
        for module in for_each_call(first):
            assert isinstance(module.network, ObservedNetwork)
            for profile in module.network.call.profiles:
                sizes = {axis: Range(*size) for axis, size in profile.items()}
                if BATCH.name in sizes.keys() & build.sizes.keys():
                    sizes[BATCH.name] = build.sizes[BATCH.name]
                precision = build.precision or component.precision or self.family.precision
                specs.append(ComponentSpec(component.name, component.part, module, config, sizes, precision, None))
        has_batch = any(BATCH.name in spec.sizes for spec in specs)
        unused.check_network(build, component, component.networks[0], [BATCH.name] if has_batch else [])
        if component.name == self._record["denoiser"] and BATCH.name in self.settings.must_apply and not has_batch:
            raise KilnError(f"batch can have no effect on {component.name}, whose graph has one batch size. Remove it.")
        return specs

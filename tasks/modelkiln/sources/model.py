"""Applies a family's declarations to one model's configs and settings, which gives each component's spec."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.config import unused
from modelkiln.config.settings import SIZES, ModelSettings
from modelkiln.errors import KilnError, once
from modelkiln.models import find_network, registry, with_modules
from modelkiln.models.dims import BATCH, SEQUENCE, Limit
from modelkiln.models.files import Metadata, Provenance
from modelkiln.models.pictures import PictureError
from modelkiln.models.sampling import DENOISERS
from modelkiln.models.spec import Architecture, Component, ComponentSpec, Config, ModuleSpec, Network, SampleSettings
from modelkiln.sources.configs import ConfigResolver, Question, Resolved
from modelkiln.sources.locate import Locator
from modelkiln.sources.parts import Contents, Part
from modelkiln.sources.pipeline import Pipeline
from modelkiln.sources.schedules import prediction_type_of, schedule_of, scheduler_in
from modelkiln.store.keys import Flat
from modelkiln.util.values import Range
from modelkiln.util.wording import count
from modelkiln.weights import embeddings
from modelkiln.weights.embeddings import Embedding
from modelkiln.weights.loras import Lora, files_in
from modelkiln.weights.recipe import AddBase, Attach, MendIdle, MergeLoras, Read, Recipe, WeightStep
from modelkiln.weights.summary import Tensors

# A config with a wrong or missing value makes a declaration raise these.
_MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError, ZeroDivisionError)
_USUAL_SIZES = {"height": 512, "width": 512, "sequence_length": 77}


class OpenModel:
    """Opens each part when it is first needed. This is the `Model` that declarations are given."""

    def __init__(self, settings: ModelSettings, pipeline: Pipeline, locator: Locator, resolver: ConfigResolver) -> None:
        self.name, self.sample, self.settings, self._resolver = settings.name, settings.sample, settings, resolver
        self.pipeline, self.distilled = pipeline, settings.distilled
        self.family = with_modules(pipeline.family, settings.modules, pipeline.parts)
        modules = [Component(name, name, (find_network(own.module),)) for name, own in settings.modules.items()]
        self._by_part = self.family.parts | {module.part: module for module in modules}
        present = [known for known in self.family.components if all(map(self.has, (known.part, *known.needs)))]
        self.components = {component.name: component for component in (*present, *modules)}
        unused.check_model(settings, self.family, self.components.values())
        if settings.loras and self.family.loras and not any(t.part in pipeline.parts for t in self.family.loras):
            raise KilnError(f"Model {self.name!r} has no part that a LoRA can change. Remove `loras`.")
        self._all_loras = once(
            lambda: [
                Lora(file, lora, self.family, self.config_if_sound)
                for lora in settings.loras
                for file in files_in(locator.locate(lora.source))
            ]
        )
        if settings.embeddings and not any(component.token_table for component in present):
            raise KilnError(f"Model {self.name!r} has no part that takes textual inversion. Remove `embeddings`.")
        self._all_embeddings = once(lambda: self._read_embeddings(locator))
        self.stored_scheduler = functools.cache(lambda: scheduler_in(self.pipeline.location))
        self._configs: dict[str, Resolved] = {}
        self._specs: dict[str, list[ComponentSpec]] = {}

    def drawing(self, sample: SampleSettings, sizes: Mapping[str, Range] | None = None) -> "OpenModel":
        """Returns the same model with other settings for `sample`, and with these sizes or else the family's own."""
        other, builds = copy.copy(self), self.settings.builds
        if sizes is not None:
            builds = {name: build.with_sizes(sizes) for name, build in builds.items()}
        other.sample, other._specs = sample, {}
        other.settings = self.settings._replace(sample=sample, builds=builds)
        vars(other).pop("_default_sizes", None)
        return other

    @functools.cached_property
    def index(self) -> Config:
        index, keys = self.pipeline.model_index, self.family.denoiser_keys
        if not (index and keys):
            return index
        for name in self.settings.parts.keys() & DENOISERS:
            with contextlib.suppress(KilnError, OSError):  # It is reported when it is built.
                if (own := self.part(name).metadata.pipeline_index).get("_class_name") in self.family.pipelines:
                    index = {key: value for key, value in index.items() if key not in keys}
                    index |= {key: own[key] for key in keys if key in own}
        return index

    def has(self, part: str) -> bool:
        return part in self.pipeline.parts and part not in self.settings.modules

    def document(self, path: str) -> Config | None:
        file = self.pipeline.location and self.pipeline.location / path
        return file.parent.json(file.path.name) if file else None

    def part(self, name: str) -> Part:
        if name not in self.pipeline.parts:
            raise KilnError(f'Model {self.name!r} has no {name}. Set {name} = "a path or hub id".')
        return self.pipeline.parts[name]()

    def _network(self, component: Component) -> Network:
        part = self.part(component.part)
        if network := component.network_for(part.class_name, self.has):
            return network
        expected = " or ".join(dict.fromkeys(network.architecture.name for network in component.networks))
        raise KilnError(
            f"{part.location} holds the class {part.class_name}, but the {component.name} of {self.family.name} "
            f"must be {expected}. Set {component.part} to a path or hub id that holds that. A network of no family "
            "builds when source is its whole pipeline."
        )

    def _questions(self) -> Iterator[Question]:
        for name, component in self._by_part.items():
            with contextlib.suppress(KilnError, OSError):
                if component.networks and not (architecture := self._network(component).architecture).is_own:
                    yield Question.about(architecture, self.part(name).config)

    def _usual(self, name: str) -> Metadata:
        part = self.part(name)
        return self.family.usual(name, part.config, self) if part.config_origin == "shapes" else Metadata()

    def overrides(self, name: str) -> dict[str, Any]:
        """Returns the keys that files' metadata and the settings put in a part's config."""
        component = self._by_part[name]
        found = dict(self.part(name).metadata.configs.get(registry().kind(name), {}))
        if component.metadata_from and self._network(component) is component.networks[0]:
            for other in component.metadata_from:
                with contextlib.suppress(KilnError, OSError):
                    found |= self.part(other).metadata.configs.get(name, {})
        given = (setting.name for setting in component.overrides if setting.name in self.settings.overrides)
        return found | {key: self._override(name, key) for key in given}

    def _override(self, part: str, key: str) -> Any:
        """Returns the setting of a config's key. For a part that is given as a list, it has a value for each item."""
        value, kind = self.settings.overrides[key], registry().kind(part)
        if kind not in registry().lists:
            return value
        parts = list(filter(self.has, registry().lists[kind]))
        if len(value) != len(parts):
            raise KilnError(
                f"{key} has {count(len(value), 'value')}, and model {self.name!r} has {count(len(parts), kind)}. "
                "Give a list with one value for each, in their order."
            )
        return value[parts.index(part)]

    def _as_stored(self, name: str) -> Resolved:
        if name not in self._configs:
            architecture = self._network(self._by_part[name]).architecture
            config = {**self._usual(name).configs.get(name, {}), **self.part(name).config, **self.overrides(name)}
            try:
                self._configs[name] = self._resolver.resolve(architecture, config, self._questions)
            except KilnError as error:
                raise KilnError(f"Cannot read {self.part(name).location}: {error}") from None
        return self._configs[name]

    def _resolved(self, name: str) -> Resolved:
        stored = self._as_stored(name)
        if not (added := self.embeddings(name)):
            return stored
        larger = {"vocab_size": self.first_added_token(name) + embeddings.added_rows(added)}
        return Resolved({**stored.full, **larger}, {**stored.essential, **larger})

    def _read_embeddings(self, locator: Locator) -> dict[str, list[Embedding]]:
        readers = {
            component.part: embeddings.Reader(component.token_table[0], width)
            for component in self.components.values()
            if component.token_table and (width := self._as_stored(component.part).full.get("hidden_size"))
        }
        loras = self._all_loras() if self.family.loras else []
        return embeddings.read_all(self.settings.embeddings, locator, readers, loras)

    def embeddings(self, part: str) -> Sequence[Embedding]:
        takes_them = (self.settings.embeddings or self.settings.loras) and self._by_part[part].token_table
        return self._all_embeddings().get(part, []) if takes_them else []

    def first_added_token(self, part: str) -> int:
        return int(self._as_stored(part).full["vocab_size"])

    def config(self, part: str) -> Config:
        return self._resolved(part).full

    def config_if_sound(self, part: str) -> Config:
        try:
            return self.config(part) if self.has(part) else {}
        except (KilnError, OSError):
            return {}

    def provenance(self, part: str) -> Provenance | None:
        if not self.has(part) or not (found := self.part(part)).is_single_file or found.config_origin == "own":
            return None
        return Provenance(str(found.location), found.label, self.overrides(part).keys(), found.config_origin == "base")

    def given_size(self, component: str, axis: str) -> Range | None:
        return self.settings.build_of(component).sizes.get(axis)

    def has_axis(self, axis: str) -> bool:
        return axis in self._default_sizes

    def require(self, *components: str) -> None:
        if absent := [name for name in components if name not in self.components]:
            raise KilnError(
                f"A picture needs {', '.join(absent)}, which model {self.name!r} lacks. "
                "Set base to a whole pipeline, which supplies the missing parts."
            )

    def loras(self, part: str) -> list[Lora]:
        if self.settings.loras and not self.family.loras:
            raise KilnError(f"{self.family.name} takes no LoRAs. Remove `loras`.")
        return self._all_loras() if any(target.part == part for target in self.family.loras) else []

    def merge(self, spec: ComponentSpec) -> MergeLoras:
        """Returns the step that merges the model's LoRAs into a component."""
        return MergeLoras(self.loras(spec.part), spec.part, self.settings.build_of(spec.name).ignore_tensors)

    def parts_of(self, spec: ComponentSpec) -> list[Part]:
        return [self.part(name) for name in (spec.part, *spec.module.attached, *self._added_to(spec.part))]

    def files_of(self, spec: ComponentSpec) -> list[Path]:
        """Returns the files that a component's `contents` are read from."""
        stored = [file for part in self.parts_of(spec) for file in part.files]
        return stored + [embedding.file for embedding in self.embeddings(spec.part)]

    def _added_to(self, name: str) -> list[str]:
        if (other := self.part(name).metadata.difference_from) and not self.has(other):
            raise KilnError(
                f"{self.part(name).location} holds only its difference from a {other}, and model {self.name!r} has "
                f"none to add it to. Set source or {other}."
            )
        return [other] if other else []

    def recipe(self, spec: ComponentSpec) -> Recipe:
        """Returns the recipe for all of a component's stored tensors, by the names that its module gives them."""
        network, part = find_network(spec.module.network), self.part(spec.part)
        steps: list[WeightStep] = [Read(part, network.architecture)]
        for other in self._added_to(spec.part):
            base = Read(self.part(other), self._network(self._by_part[other]).architecture)
            steps.append(AddBase(str(part.location), spec.part, other, base))
        steps += [Attach(name, Read(self.part(name), architecture)) for name, architecture in network.attached.items()]
        if idle := network.idle_weights(spec.full_config):
            steps.append(MendIdle(str(part.location), idle))
        if (added := self.embeddings(spec.part)) and (table := self._by_part[spec.part].token_table):
            steps.append(embeddings.AddEmbeddings(table[1], spec.full_config["hidden_size"], added))
        return Recipe(*steps)

    def contents(self, spec: ComponentSpec) -> Contents:
        return self.recipe(spec).apply()

    def tensors(self, spec: ComponentSpec) -> Tensors:
        return self.recipe(spec).tensors()

    def _stated_prediction_type(self, name: str) -> str | None:
        """Returns what a denoiser is said to predict. The setting and the pipeline speak only of the first denoiser."""
        own: str | None = self.part(name).metadata.scheduler.get("prediction_type")
        if self._by_part[name].like:
            return own
        return self.settings.prediction_type or own or prediction_type_of(self.stored_scheduler)

    def _is_prediction_unknown(self, spec: ComponentSpec) -> bool:
        """Says whether denoisers like this one differ in what they predict, and nothing tells about this one."""
        if not find_network(spec.module.network).prediction_varies(spec.full_config):
            return False
        part = self.part(spec.part)
        if part.location.is_file():  # A base is no evidence about a file.
            return not (self.settings.prediction_type or "prediction_type" in part.metadata.scheduler)
        return not self._stated_prediction_type(spec.part)

    def guesses(self, spec: ComponentSpec) -> list[str]:
        """Says what has been assumed about a component that nothing states, and which setting settles it."""
        part = self.part(spec.part)
        stated = {**part.config, **self.overrides(spec.part)}
        found = {key: text for key, text in self._usual(spec.part).guesses.items() if key not in stated}
        found |= part.metadata.guesses
        if self._is_prediction_unknown(spec):
            found.setdefault("prediction_type", "Nothing says what it predicts.")
        if "prediction_type" in found:
            found["prediction_type"] += f" It is taken to be {spec.prediction_type}, which no engine depends on."
        settled = {*self.settings.overrides, *(["prediction_type"] if self.settings.prediction_type else [])}
        unsettled = (name for name in found if name not in settled)
        return [f"{part.location}: {found[name]} Set {name} to settle that." for name in unsettled]

    @functools.cached_property
    def _default_sizes(self) -> dict[str, int | Range]:
        return {**_USUAL_SIZES, **self.family.sizes(self)}

    def _size(self, component: Component, axis: str, limit: Limit, default_batch: int = 1) -> Range:
        build = self.settings.build_of(component.name)
        if axis in build.from_own_table:
            return build.sizes[axis]
        if axis in component.own_axes and limit.max:
            return Range.fixed(limit.max)
        if axis not in (*build.sizes, *self._default_sizes, BATCH.name):
            raise KilnError(f"its inputs depend on {axis}, which has no default. Set {axis}.")
        size = build.sizes.get(axis) or (default_batch if axis == BATCH.name else self._default_sizes[axis])
        size = size if isinstance(size, Range) else Range.fixed(size)
        if axis != SEQUENCE.name:
            return size
        # A longer prompt goes through its encoder in pieces, and reaches the denoiser whole.
        return Range(*(min(value, limit.max or value) for value in size))

    def token_count(self, tokenizer: str) -> int:
        """Returns the length to which a tokenizer pads, which is one that its encoder takes."""
        component, limit = self.components[tokenizer], Limit()
        with contextlib.suppress(KilnError, OSError, *_MALFORMED):
            if encoder := self.components.get(component.feeds or ""):
                limit = self._network(encoder).signature(self.config(encoder.part), self).limit(SEQUENCE.name)
        with self._reading(component):
            return self._size(component, SEQUENCE.name, limit).max

    @contextlib.contextmanager
    def _reading(self, component: Component) -> Iterator[None]:
        location = self.part(component.part).location
        try:
            yield
        except PictureError:
            raise
        except KilnError as error:
            raise KilnError(f"Cannot build {component.name} from {location}: {error}") from None
        except _MALFORMED as error:
            raise KilnError(
                f"The config of {location}, or of a part beside it, has a wrong or missing value "
                f"({type(error).__name__}: {error}). Restore the config.json that came with the weights."
            ) from None

    def _resolve(self, component: Component) -> list[ComponentSpec]:
        network, build = self._network(component), self.settings.build_of(component.name)
        full, essential = self._resolved(component.part)
        with self._reading(component):
            signature = network.signature(full, self)
            attached = {part: self._resolved(part).essential for part in network.attached}
            limits = {axis: signature.limit(axis) for axis in signature.axes}
            sizes = {axis: self._size(component, axis, limit, network.default_batch) for axis, limit in limits.items()}
            precision = build.precision or component.precision or self.family.precision
            if component.overflows_fp16(full) and precision == "fp16" and "precision" not in build.from_own_table:
                precision = "fp32"
            predicts = network.prediction_type and (
                self._stated_prediction_type(component.part) or network.prediction_type(full)
            )
        for axis in (axis.name for axis in self.family.axes if axis.name in self.settings.must_apply):
            if not self.has_axis(axis):
                raise KilnError(f"{axis} can have no effect on model {self.name!r}, which has no such size. Remove it.")
        unused.check_network(build, component, network, sizes)
        variants: list[dict[str, Range]] = []
        for sides in build.options.get(SIZES, [{}]):
            if (variant := {axis: sides.get(axis, size) for axis, size in sizes.items()}) not in variants:
                variants.append(variant)
        for axis, size in (pair for variant in variants for pair in variant.items()):
            for value in set(size):
                limits[axis].check(component.name, axis, value)
        options = Flat[Any]({option.name: build.options.get(option.name, option.default) for option in network.options})
        own = self.settings.modules.get(component.name)
        module = ModuleSpec(own.module if own else network.name, essential, attached, signature, options)
        spec = ComponentSpec(component.name, component.part, module, full, sizes, precision, predicts)
        return [spec._replace(sizes=variant) for variant in variants]

    def spec(self, component: str) -> ComponentSpec:
        return self.specs(component)[0]

    def specs(self, component: str) -> list[ComponentSpec]:
        if component not in self._specs:
            self._specs[component] = self._resolve(self.components[component])
        return self._specs[component]

    def scheduler_config(self, denoiser: str | None = None) -> dict[str, Any] | None:
        """Returns the scheduler's config for a denoiser, which is by default the model's first."""
        denoiser = denoiser or next((name for name in DENOISERS if name in self.components), None)
        if (stored := self.stored_scheduler()) is None or denoiser is None:
            return stored
        spec = self.spec(denoiser)
        part, is_first = self.part(spec.part), not self._by_part[spec.part].like
        if self._is_prediction_unknown(spec):
            raise KilnError(
                f"Nothing says what {part.location} predicts, and models of its kind differ. Set prediction_type to "
                "v_prediction or to epsilon, as its authors state."
            )

        def defaults_of(class_name: str) -> Config:
            return self._resolver.resolve(Architecture(class_name, "diffusers"), {}).full

        return schedule_of(part, spec.prediction_type, stored, is_first, defaults_of)

    def require_optional_parts(self) -> None:
        """Refuses to draw without a part that the pipeline lists, unless the settings have removed it."""
        for name, component in self.family.parts.items():
            if not (component.is_optional and component.networks) or name in self.settings.removed:
                continue
            entry = self.index.get(name)
            is_listed = self.has(name) or (isinstance(entry, list) and any(entry))
            if is_listed and not self.config_if_sound(name):
                raise KilnError(
                    f"Model {self.name!r} lists a {name} that is missing or cannot be read. Download its folder, or "
                    f'set {name} = "none" to draw without it.'
                )

"""Shows a bundle to its family as a model, so that the family chooses its pipeline as it does in a project."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import find_family, find_network, registry
from modelkiln.models.dims import Signature
from modelkiln.models.files import class_in
from modelkiln.models.sampling import sampling_of
from modelkiln.models.spec import ComponentSpec, Config, ModuleSpec, SampleSettings
from modelkiln.runtime.assembly import Assembly, Built
from modelkiln.runtime.bundles import Bundle, Choice
from modelkiln.store.keys import File, Flat
from modelkiln.store.layout import HOST_WEIGHTS, INDEX, SCHEDULER_CONFIG, WEIGHTS, Region
from modelkiln.util import progress
from modelkiln.util.values import Range

_SET_BASE = 'Bundle a whole pipeline. For a single file, set base = "a diffusers folder or hub id".'


def _narrowed(variants: Sequence[dict[str, Range]], wanted: Mapping[str, Range]) -> Sequence[dict[str, Range]]:
    """Returns the sizes that are left once a caller has chosen some sides. An engine may take any size."""
    sides = {side: size for side, size in wanted.items() if side in variants[0]}
    covering = [sizes for sizes in variants if all(sizes[side].covers(size) for side, size in sides.items())]
    return [sizes | sides for sizes in covering or variants[:1]]


class BundledModel:
    """Implements the `Model` that a family's `sampling` is given."""

    def __init__(self, bundle: Bundle, sample: SampleSettings, choice: Choice) -> None:
        self.name, self.sample, self._bundle, self._choice = bundle.name, sample, bundle, choice
        self._configs: dict[str, Config] = {}
        if bundle.document.get("layout") == "triton":
            raise KilnError(f"{bundle.folder} is laid out for Triton. For a pipeline, bundle without layout=triton.")
        family = next((each for each in registry().families if self.index.get("_class_name") in each.pipelines), None)
        if family is None:
            raise KilnError(f"{bundle.folder} has no {INDEX} of a known pipeline. {_SET_BASE}")
        self.family = find_family(bundle.document.get("family", family.name))
        # A user's own module may have any name that the model leaves free.
        entries = {name: each for name, each in bundle.components.items() if each.get("network", True)}
        self._declared = {each.name: each for each in self.family.components if each.name in entries}
        self._entries = {
            name: entries[name] if "network" in entries[name] else self._of_first_release(name)
            for name, each in self._declared.items()
            if each.networks
        }

    def _of_first_release(self, name: str) -> dict[str, Any]:
        """Works out a component's entry, which the first release did not record. Its `options` are a guess."""
        component, config = self._declared[name], self._config(name)
        network = component.network_for(class_in(config)) or component.networks[0]
        built = next(iter(self._bundle.keys(name).values()))
        return {
            "network": network.name,
            "options": {each.name: each.default for each in network.options},
            "sizes": [{axis: Range.parse(built[axis]) for axis in registry().axes if axis in built}],
            "attached": {},
        }

    @cached_property
    def index(self) -> Config:
        return self._bundle.json(INDEX) or {}

    def _config(self, component: str) -> Config:
        if component not in self._configs:
            self._configs[component] = self._bundle.json(f"{component}/config.json") or {}
        return self._configs[component]

    def _attached(self) -> dict[str, Config]:
        return {part: config for entry in self._entries.values() for part, config in entry["attached"].items()}

    def has(self, part: str) -> bool:
        return any(each.part == part for each in self._declared.values()) or part in self._attached()

    def document(self, path: str) -> Config | None:
        return self._bundle.json(path)

    def config(self, part: str) -> Config:
        names = [name for name in self._entries if self._declared[name].part == part]
        return self._config(names[0]) if names else self._attached()[part]

    def config_if_sound(self, part: str) -> Config:
        return self.config(part) if self.has(part) else {}

    def scheduler_config(self, denoiser: str | None = None) -> Config | None:
        own = self.document(f"{denoiser}/{SCHEDULER_CONFIG}") if denoiser else None
        return own or self.document(f"scheduler/{SCHEDULER_CONFIG}")

    def given_size(self, component: str, axis: str) -> Range | None:
        size = component in self._entries and self._entries[component]["sizes"][0].get(axis)
        return Range(*size) if size else None

    def has_axis(self, axis: str) -> bool:
        return any(axis in entry["sizes"][0] for entry in self._entries.values())

    def require(self, *components: str) -> None:
        if absent := [name for name in components if name not in self._declared]:
            raise KilnError(f"A picture needs {', '.join(absent)}, which {self._bundle.folder} lacks. {_SET_BASE}")

    @cached_property
    def _usual_sizes(self) -> dict[str, Range]:
        """Returns the family's default sizes for a bundle of the first release, whose engines may record none."""
        if "model" in self._bundle.document:
            return {}
        usual = {"sequence_length": 77, **self.family.sizes(self)}
        return {axis: size if isinstance(size, Range) else Range.fixed(size) for axis, size in usual.items()}

    def spec(self, component: str) -> ComponentSpec:
        return self.specs(component)[0]

    def specs(self, component: str) -> Sequence[ComponentSpec]:
        entry, config = self._entries[component], self._config(component)
        module = ModuleSpec(entry["network"], config, entry["attached"], Signature((), ()), Flat(entry["options"]))
        variants = [self._usual_sizes | {axis: Range(*size) for axis, size in each.items()} for each in entry["sizes"]]
        variants = [chosen for wanted in self._choice.sizes for chosen in _narrowed(variants, wanted)] or variants
        precision = self._bundle.components[component]["artifact"].rpartition("_")[2]
        part = self._declared[component].part
        return [ComponentSpec(component, part, module, config, sizes, precision, None) for sizes in variants]

    def _built(self, component: str, read: list[str]) -> Built:
        bundle, choice, entry = self._bundle, self._choice, self._bundle.components[component]
        engines, host = bundle.chosen(component, choice), [Region(**each) for each in entry.get("host_weights", ())]
        read += bundle.needed_by(component, engines)
        weights = None
        if host:
            read.append(name := f"{component}/{HOST_WEIGHTS}")
            weights = bundle.file(name)
        elif bundle.keys(component)[engines[0]].get("runtime_weights"):
            weights = bundle.file(f"{entry['folder']}/{WEIGHTS}")
        return Built(list(map(bundle.file, engines)), weights, host, bundle.run_options(component, choice))

    def assembly(self) -> tuple[Assembly, list[str]]:
        """Returns the pipeline that the settings ask for, and the bundle's files that it reads."""
        bundle, sampling, read = self._bundle, sampling_of(self.family, self), list[str]()
        if self.scheduler_config() is None:
            raise KilnError(f"{bundle.folder} has no scheduler. {_SET_BASE}")
        names = [name for name in dict.fromkeys((*sampling.components, *sampling.spare)) if name in self._entries]
        bundle.require_effect(names, self._choice, "engines")
        unknown = {each.name for name in names for each in find_network(self._entries[name]["network"]).options}
        if unknown and "model" not in bundle.document:
            progress.warn(
                f"{bundle.folder} is from the first release, which did not record {' or '.join(sorted(unknown))}. "
                "The pipeline assumes the default. If the model had another value, bundle it again."
            )

        def vocabulary(component: str) -> Mapping[str, File]:
            read.extend(own := bundle.files_in(bundle.components[component]["folder"]))
            return {name.rpartition("/")[2]: bundle.file(name) for name in own}

        networks = {name: self._built(name, read) for name in names}
        return Assembly.of(self.family, self, sampling, networks, vocabulary), read

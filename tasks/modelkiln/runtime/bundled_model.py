"""Shows a bundle's record to its family as a model, so that the family chooses a pipeline as it does in a project."""

from collections.abc import Mapping, Sequence
from functools import cache

from modelkiln.errors import KilnError
from modelkiln.models import find_family, registry
from modelkiln.models.any_pipeline import network_in
from modelkiln.models.dims import Signature
from modelkiln.models.sampling import sampling_of
from modelkiln.models.spec import ComponentSpec, Config, ModuleSpec, SampleSettings
from modelkiln.runtime import old_bundles
from modelkiln.runtime.assembly import Assembly, Built
from modelkiln.runtime.bundles import Bundle, Choice
from modelkiln.store.keys import File, Flat
from modelkiln.store.layout import HOST_WEIGHTS, INDEX, SCHEDULER_CONFIG, Region
from modelkiln.util.values import Range

_SET_BASE = 'Bundle a whole pipeline. For a single file, set base = "a diffusers folder or hub id".'


def _narrowed(variants: Sequence[dict[str, Range]], wanted: Mapping[str, Range]) -> Sequence[dict[str, Range]]:
    """Returns the sizes that are left once a caller has chosen some sides. An engine may take any size."""
    sides = {side: size for side, size in wanted.items() if side in variants[0]}
    covering = [sizes for sizes in variants if all(sizes[side].covers(size) for side, size in sides.items())]
    return [sizes | sides for sizes in covering or variants[:1]]


class BundledModel:
    """Implements the `Model` that a family's `sampling` is given."""

    distilled: bool | None = None

    def __init__(self, bundle: Bundle, sample: SampleSettings, choice: Choice) -> None:
        self.name, self.sample, self._bundle, self._choice = bundle.name, sample, bundle, choice
        self._json = cache(bundle.json)
        if bundle.document["layout"] == "triton":
            raise KilnError(f"{bundle.folder} is laid out for Triton. For a pipeline, bundle without layout=triton.")
        old_bundles.add_model(bundle, self)
        name, self._record = bundle.document.get("family"), bundle.record
        if not self._record and not (self.index and any(family.name == name for family in registry().families)):
            raise KilnError(f"{bundle.folder} has no {INDEX} of a known pipeline. {_SET_BASE}")
        self.family = find_family(str(name), self._record)

    @property
    def _networks(self) -> dict[str, Config]:
        """Returns the entries of the family's networks. A user's own module names none, and is in no pipeline."""
        observed = (self._bundle.record or {}).get("components", ())
        return {name: own for name, own in self._bundle.components.items() if own.get("network") or name in observed}

    @property
    def _components(self) -> dict[str, Config]:
        return self._networks | {name: own for name, own in self._bundle.components.items() if own["is_tokenizer"]}

    @property
    def index(self) -> Config:
        return self.document(INDEX) or {}

    def _config(self, component: str) -> Config:
        return self.document(f"{component}/config.json") or {}

    def _attached(self) -> dict[str, Config]:
        return {part: config for entry in self._networks.values() for part, config in entry["attached"].items()}

    def has(self, part: str) -> bool:
        return any(entry["part"] == part for entry in self._components.values()) or part in self._attached()

    def document(self, path: str) -> Config | None:
        return self._json(path)

    def config(self, part: str) -> Config:
        names = [name for name, entry in self._networks.items() if entry["part"] == part]
        return self._config(names[0]) if names else self._attached()[part]

    def provenance(self, part: str) -> None:
        """Says that nothing is in doubt, as the build has settled that."""

    def config_if_sound(self, part: str) -> Config:
        return self.config(part) if self.has(part) else {}

    def scheduler_config(self, denoiser: str | None = None) -> Config | None:
        own = self.document(f"{denoiser}/{SCHEDULER_CONFIG}") if denoiser else None
        return own or self.document(f"scheduler/{SCHEDULER_CONFIG}")

    def given_size(self, component: str, axis: str) -> Range | None:
        size = component in self._networks and self._networks[component]["sizes"][0].get(axis)
        return Range(*size) if size else None

    def has_axis(self, axis: str) -> bool:
        return any(axis in entry["sizes"][0] for entry in self._networks.values())

    def require(self, *components: str) -> None:
        if absent := [name for name in components if name not in self._components]:
            raise KilnError(f"A picture needs {', '.join(absent)}, which {self._bundle.folder} lacks. {_SET_BASE}")

    def spec(self, component: str) -> ComponentSpec:
        return self.specs(component)[0]

    def specs(self, component: str) -> Sequence[ComponentSpec]:
        entry, config = self._networks[component], self._config(component)
        network = entry["network"] or network_in(self._record or {}, component)
        module = ModuleSpec(network, config, entry["attached"], Signature((), ()), Flat(entry["options"]))
        variants = [{axis: Range(*size) for axis, size in sizes.items()} for sizes in entry["sizes"]]
        variants = [chosen for wanted in self._choice.sizes for chosen in _narrowed(variants, wanted)] or variants
        part, precision = entry["part"], entry["precision"]
        return [ComponentSpec(component, part, module, config, sizes, precision, None) for sizes in variants]

    def _built(self, component: str, read: list[str]) -> Built:
        bundle, choice, entry = self._bundle, self._choice, self._bundle.components[component]
        engines = bundle.chosen(component, choice)
        host = [Region(**region) for region in entry.get("host_weights", ())]
        read += bundle.needed_by(component, engines)
        weights = None
        if host:
            read.append(name := f"{component}/{HOST_WEIGHTS}")
            weights = bundle.file(name)
        elif bundle.has_runtime_weights(component):
            weights = bundle.file(bundle.weights(component))
        return Built(list(map(bundle.file, engines)), weights, host, bundle.run_options(component, engines[0], choice))

    def assembly(self) -> tuple[Assembly, list[str]]:
        """Returns the pipeline that the settings ask for, and the bundle's files that it reads."""
        bundle, sampling = self._bundle, sampling_of(self.family, self)
        if self.scheduler_config() is None and not self._record:
            raise KilnError(f"{bundle.folder} has no scheduler. {_SET_BASE}")
        names = [name for name in dict.fromkeys((*sampling.components, *sampling.spare)) if name in self._networks]
        bundle.require_effect(names, self._choice, "engines")
        read: list[str] = []

        def vocabulary(component: str) -> Mapping[str, File]:
            own = bundle.files_in(bundle.components[component]["folder"])
            read.extend(own)
            return {name.rpartition("/")[2]: bundle.file(name) for name in own}

        networks = {name: self._built(name, read) for name in names}
        return Assembly.of(self.family, self, sampling, networks, vocabulary), read

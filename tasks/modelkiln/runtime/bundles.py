"""Loads engines from a folder that `bundle` made."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from modelkiln.backends import all_backends
from modelkiln.backends.base import WEIGHTS_MEMORY
from modelkiln.backends.placement import first_runnable
from modelkiln.errors import KilnError, suggest
from modelkiln.runtime import old_bundles
from modelkiln.runtime.engine import Engine, manifest_of, no_graph, open_sizes, open_tokenizer
from modelkiln.store import bundle_folders, manifest, memo
from modelkiln.store.files import read_json
from modelkiln.store.keys import File
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, DIFFERENCE, LAYOUT, WEIGHTS
from modelkiln.util.values import Range

T = TypeVar("T")
_PAUSES = (0, 0.01, 0.03, 0.1, 0.3, 1, 3, 5)
"""A reader waits for these seconds before its attempts, so that a replacement has time to finish."""
_FIELDS_WITH_FILES = ("configs", "files", "graphs", "excerpts")
"""These fields of a bundle's request, and so of its manifest's inputs, have the bundle's files as their keys."""


def _lists_its_files(record: manifest.Manifest) -> bool:
    """Says whether a bundle's manifest has the names that the bundle was made with.

    A wrong size or digest shows when its file is read. A wrong name would only make a file seem absent, and a bundle
    may lack some files, such as a tokenizer's special tokens.
    """
    fields = [record.inputs.get(field) for field in _FIELDS_WITH_FILES]
    return all(isinstance(files, dict) and files.keys() <= record.outputs.keys() for files in fields)


def _covers(taken: Mapping[str, Sequence[int]], wanted: Mapping[str, Range]) -> bool:
    """Says whether an engine takes a size. Along an axis that it was not built for, it takes any."""
    return all(Range(*taken[axis]).covers(size) for axis, size in wanted.items() if axis in taken)


def _main_components(document: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: {"folder": name, **entry} for name, entry in document["components"].items()}


class Choice(NamedTuple):
    """Says which of a bundle's engines to open, and how to run them. With no size or target, any will do."""

    run_options: Mapping[str, Any] = {}
    """These take the place of those that an engine was bundled with."""
    sizes: tuple[Mapping[str, Range], ...] = ()
    targets: tuple[str, ...] = ()


class Bundle:
    """Shows one model of a bundle: by default the one whose engines it has."""

    def __init__(self, folder: Path) -> None:
        folder = bundle_folders.readable(folder)
        record = manifest.read(manifest.path_for(folder / BUNDLE))
        if record is None or not (folder / BUNDLE).is_file():
            raise KilnError(
                f"{folder} is not a whole bundle: its {BUNDLE}, or that file's manifest, is missing or damaged. "
                "Give the folder that `modelkiln bundle` wrote, or copy all of it again."
            )
        self.folder, self._record = folder, record
        self._records: dict[str, dict[str, manifest.Manifest]] = {}
        with self.checked([BUNDLE]):
            stored = read_json(folder / BUNDLE)
        if stored["format"] > BUNDLE_FORMAT:
            raise KilnError(
                f"{folder} is in a newer format ({stored['format']}) than this modelkiln reads "
                f"(up to {BUNDLE_FORMAT}). Upgrade modelkiln."
            )
        self.document = old_bundles.migrated(stored, record)
        self.name: str = self.document["model"]
        self.components = _main_components(self.document)
        if not (_lists_its_files(record) if "model" in stored else old_bundles.fits_layout(record, self.components)):
            raise KilnError(f"{manifest.path_for(folder / BUNDLE)} is damaged. Copy the bundle again.")
        self._root = ""

    @property
    def models(self) -> list[str]:
        """Returns the name of the main model, and those of the included ones."""
        return [self.document["model"], *self.document.get("models", {})]

    @property
    def networks(self) -> list[str]:
        """Returns the names of the components that are not tokenizers."""
        return [name for name, entry in self.components.items() if not entry["is_tokenizer"]]

    def of_model(self, model: str | None) -> "Bundle":
        """Returns the same bundle, showing one of its models."""
        shown, others = copy.copy(self), self.document.get("models", {})
        shown.name, shown._root = self.document["model"], ""
        shown.components = _main_components(self.document)
        if model and (own := others.get(model)):
            shown.name, shown._root = model, f"{own['folder']}/"
            shown.components = {name: shown.components[name] | entry for name, entry in own["components"].items()}
        elif model not in (None, "default", shown.name):
            raise KilnError(f"{self.folder} has no model {model!r}. {suggest(str(model), self.models)}")
        return shown

    @property
    def record(self) -> Mapping[str, Any] | None:
        """Returns the record of the pipeline's observation, if it is of no family."""
        return self.document.get("observed")

    def _listed(self, name: str) -> str:
        if name not in self._record.outputs:
            raise KilnError(f"The manifest of the bundle in {self.folder} does not list {name}. Copy the bundle again.")
        return name

    @contextlib.contextmanager
    def checked(self, names: Iterable[str]) -> Iterator[None]:
        """Checks that these files are listed and undamaged, and stay so in the block. A server may lack others."""
        wanted = [self._listed(name) for name in names]
        homes = {name: bundle_folders.home_of(name, self.folder) for name in wanted}
        with memo.unchanged(home / name for name, home in homes.items()):
            for name, home in homes.items():
                if damage := self._record.damage(home, [name]):
                    raise KilnError(f"In {home}, {damage}. Copy the bundle again.")
            yield

    def file(self, name: str) -> File:
        digest = self._record.outputs[self._listed(name)]["digest"]
        return File(bundle_folders.home_of(name, self.folder) / name, digest)

    def names(self) -> list[str]:
        return list(self._record.outputs)

    def files_in(self, folder: str) -> list[str]:
        return [name for name in self._record.outputs if name.rpartition("/")[0] == folder]

    def json(self, path: str) -> dict[str, Any] | None:
        """Returns one of the model's JSON files, if it has it."""
        if (name := self._root + path) not in self._record.outputs:
            return None
        with self.checked([name]):
            return read_json(self.file(name).path)

    def configs(self) -> dict[str, Any]:
        """Returns the JSON files that an included model has as a pipeline's folder does, by their paths there."""
        own = (name for name in self._record.inputs["configs"] if name.startswith(self._root))
        return {path: self.json(path) for path in (name.removeprefix(self._root) for name in own)}

    def component(self, name: str) -> str:
        """Returns the component that a component's or an artifact's name stands for."""
        by_artifact = {entry["artifact"]: component for component, entry in self.components.items()}
        if name not in by_artifact and name not in self.components:
            raise KilnError(f"{self.folder} has no {name!r}. {suggest(name, by_artifact)}")
        return by_artifact.get(name, name)

    def _weights_folder(self, component: str) -> str:
        entry = self.components[component]
        return str(entry.get("difference_from", entry["folder"]))

    def weights(self, component: str) -> str:
        """Returns the name of a component's runtime weights, to which its `difference` has yet to be applied."""
        return f"{self._weights_folder(component)}/{WEIGHTS}"

    def difference(self, component: str) -> str | None:
        """Returns the name of the file by which the model's weights differ from those, if they do."""
        entry = self.components[component]
        return f"{entry['folder']}/{DIFFERENCE}" if "difference_from" in entry else None

    def weights_records(self, component: str) -> list[str]:
        """Returns the files against which runtime weights are checked as they are read."""
        return [f"{self._weights_folder(component)}/{name}" for name in (LAYOUT, WEIGHTS + manifest.SUFFIX)]

    def has_runtime_weights(self, component: str) -> bool:
        return any(built.get("runtime_weights") for built in self.keys(component).values())

    def records(self, component: str) -> dict[str, manifest.Manifest]:
        """Returns the manifest of each of a component's engines, by its path."""
        if component not in self._records:
            engines = self.components[component]["engines"]
            with self.checked(path + manifest.SUFFIX for path in engines):
                self._records[component] = {path: manifest_of(self.file(path).path) for path in engines}
        return self._records[component]

    def keys(self, component: str) -> dict[str, Mapping[str, Any]]:
        """Returns what each of those was built from."""
        return {path: record.inputs for path, record in self.records(component).items()}

    def chosen(self, component: str, choice: Choice) -> list[str]:
        """Returns the engines to open, which are those of the first target that can run here."""
        keys = self.keys(component)
        sizes = self.components[component].get("engine_sizes") or old_bundles.engine_sizes(self, component)
        on_target = [path for path, built in keys.items() if not choice.targets or built["target"] in choice.targets]
        for_each_size = [[path for path in on_target if _covers(sizes[path], size)] for size in choice.sizes or [{}]]
        if not all(for_each_size):
            present = ", ".join(path.partition("/")[2] for path in self.components[component]["engines"])
            raise KilnError(
                f"{self.folder} has no {component} for that size and target. It has {present}. Ask for one of those, "
                "or bundle the model again with the sizes= and target= that you need."
            )
        admitted = [path for path in on_target if any(path in paths for paths in for_each_size)]
        return first_runnable(admitted, keys.__getitem__)[0]

    def files_of(self, component: str, engine: str) -> list[str]:
        """Returns an engine's files, with its manifest."""
        folder = engine.rpartition("/")[0]
        return [*(f"{folder}/{name}" for name in self.records(component)[engine].outputs), engine + manifest.SUFFIX]

    def needed_by(self, component: str, engines: Iterable[str]) -> list[str]:
        """Returns the files that are checked before these engines are opened."""
        needed = [name for engine in engines for name in self.files_of(component, engine)]
        return needed + (self.weights_records(component) if self.has_runtime_weights(component) else [])

    def run_options(self, component: str, engine: str, choice: Choice) -> dict[str, Any]:
        entry = self.components[component]
        own = entry.get("engine_run_options", {}).get(engine, entry.get("run_options", {}))
        return {**own, **choice.run_options}

    def require_effect(self, components: Iterable[str], choice: Choice, what: str) -> None:
        keys = [built for name in components if name in self.networks for built in self.keys(name).values()]
        backends = [all_backends().get(built["backend"]) for built in keys]
        for name, value in choice.run_options.items():
            if name == WEIGHTS_MEMORY.name and not any(built.get("split") for built in keys):
                raise KilnError(f"{name} is for split engines, and this bundle's {what} has none. Leave it out.")
            # An engine whose backend is not here is refused for that, if it is chosen.
            if value and not any(backend is None or backend.chosen_run_options({name: value}) for backend in backends):
                raise KilnError(f"{name} can have no effect on this bundle's {what}. Leave it out.")

    def load(self, component: str, choice: Choice) -> Engine:
        """Opens a tokenizer, or a network's engines as `open` does."""
        if not (found := self.components[component])["engines"]:
            raise no_graph(component, self.folder / found["folder"])
        self.require_effect([component], choice, component)
        if found["is_tokenizer"]:
            graph = found["folder"] + found["engines"][0].removeprefix(component)
            with self.checked([graph]):
                return open_tokenizer(self.file(graph).path)
        return self.open(component, self.chosen(component, choice), choice)

    def open(self, component: str, engines: Sequence[str], choice: Choice) -> Engine:
        """Opens some engines as one, with their `weights`. It takes `live` to apply a difference to those."""
        with self.checked(self.needed_by(component, engines)):
            paths = [self.file(path).path for path in engines]
            weights = self.file(self.weights(component)).path.parent if self.has_runtime_weights(component) else None
            return open_sizes(paths, self.run_options(component, engines[0], choice), weights)


def read(folder: Path, model: str | None, use: Callable[[Bundle], T]) -> T:
    """Returns what `use` makes of one bundle. If another takes its place meanwhile, it starts again on that."""
    for pause in _PAUSES:
        time.sleep(pause)
        watched = [home / bundle_folders.MANIFEST for home in (folder, bundle_folders.readable(folder))]
        with contextlib.suppress(memo.ChangedWhileRead), memo.unchanged([folder / BUNDLE, *watched]):
            return use(Bundle(folder).of_model(model))
    raise KilnError(f"{folder} keeps changing while it is read. Wait until the new bundle is there.")

"""Loads engines from a folder that `bundle` made."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.backends import all_backends
from modelkiln.errors import KilnError, suggest
from modelkiln.runtime.engine import Engine, manifest_of, no_graph, open_first_runnable, open_tokenizer
from modelkiln.store import manifest, memo
from modelkiln.store.files import read_json
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, GRAPH, LAYOUT, WEIGHTS


class Bundle:
    def __init__(self, folder: Path) -> None:
        record = manifest.read(manifest.path_for(folder / BUNDLE))
        if record is None or not (folder / BUNDLE).is_file():
            raise KilnError(f"{folder} is not a whole bundle. Copy the folder that the `bundle` task wrote.")
        self.folder, self._record = folder, record
        with self.checked([BUNDLE]):
            self.document = read_json(folder / BUNDLE)
        if self.document["format"] > BUNDLE_FORMAT:
            raise KilnError(f"{folder} is in a newer format than this modelkiln reads. Upgrade modelkiln.")
        self.components: dict[str, dict[str, Any]] = self.document["components"]

    @contextlib.contextmanager
    def checked(self, names: Sequence[str]) -> Iterator[None]:
        """Vouches for some of its files while they are read. A server may be given only those that it needs."""
        wanted = [name for name in names if name in self._record.outputs]
        with memo.unchanged(self.folder / name for name in wanted):
            if damage := self._record.damage(self.folder, only=wanted):
                raise KilnError(f"In {self.folder}, {damage}. Copy the bundle again.")
            yield

    def component(self, name: str) -> str:
        """Returns the component that a component's or an artifact's name stands for."""
        by_artifact = {each["artifact"]: component for component, each in self.components.items()}
        if name not in by_artifact and name not in self.components:
            raise KilnError(f"{self.folder} has no {name!r}. {suggest(name, by_artifact)}")
        return by_artifact.get(name, name)

    def weights_records(self, component: str) -> list[str]:
        """Returns the files against which runtime weights are checked as they are read."""
        return [f"{component}/{name}" for name in (LAYOUT, WEIGHTS + manifest.SUFFIX)]

    def load(self, component: str, run_options: Mapping[str, Any]) -> Engine:
        """Opens a component's engine. These run options take the place of those that it was bundled with."""
        if not (found := self.components[component])["engines"]:
            raise no_graph(component, self.folder / component)
        own = [file for file in self._record.outputs if file.startswith(tuple(found["engines"]))]
        with self.checked([*own, *self.weights_records(component)]):
            engines = [self.folder / path for path in found["engines"]]
            is_tokenizer = engines[0] == self.folder / found["artifact"] / GRAPH  # Its graph is its engine.
            backends = [] if is_tokenizer else [all_backends()[manifest_of(each).inputs["backend"]] for each in engines]
            for name, value in run_options.items():
                if value and not any(backend.chosen_run_options({name: value}) for backend in backends):
                    raise KilnError(f"{name} can have no effect on this bundle's {component}. Leave it out.")
            if is_tokenizer:
                return open_tokenizer(engines[0])
            return open_first_runnable(engines, {**found.get("run_options", {}), **run_options})


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Bundle]:
    # A new bundle starts by removing bundle.json.
    with memo.unchanged([folder / BUNDLE, manifest.path_for(folder / BUNDLE)]):
        yield Bundle(folder)

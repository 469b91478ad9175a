"""Migrates the bundle.json of an earlier release to today's record. No other code knows what those releases left out.

Most of it needs no other file. The rest is worked out only when it is used, as a server may have only some components.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from modelkiln.models import registry
from modelkiln.models.files import class_in
from modelkiln.models.spec import Model
from modelkiln.store import manifest
from modelkiln.store.layout import BUNDLE, GRAPH, INDEX, SCHEDULER_CONFIG
from modelkiln.util import progress
from modelkiln.util.values import Range

if TYPE_CHECKING:
    from modelkiln.runtime.bundles import Bundle


def migrated(document: Mapping[str, Any], record: manifest.Manifest) -> dict[str, Any]:
    """Returns a bundle.json with the fields that every reader needs."""
    components = {}
    for name, entry in document["components"].items():
        # A tokenizer lists as its engines only its graph, or nothing.
        is_tokenizer = all(
            path.endswith(f"/{GRAPH}") and path + manifest.SUFFIX not in record.outputs for path in entry["engines"]
        )
        usual = {"part": name} if is_tokenizer else {"precision": entry["artifact"].rpartition("_")[2]}
        components[name] = {"is_tokenizer": is_tokenizer, **usual, **entry}
    return {"model": "default", "layout": "optimum", **document, "components": components}


def fits_layout(record: manifest.Manifest, components: Mapping[str, Any]) -> bool:
    """Says whether a manifest of the first release has the right names. Its inputs name no files to compare with."""
    networks = {name: entry["engines"] for name, entry in components.items() if not entry["is_tokenizer"]}
    required = {BUNDLE, *(f"{name}/config.json" for name in networks)}
    required |= {path + manifest.SUFFIX for engines in networks.values() for path in engines}

    def belongs(name: str) -> bool:
        is_at_the_top = name in (BUNDLE, INDEX, f"scheduler/{SCHEDULER_CONFIG}")
        return is_at_the_top or name.rpartition("/")[0] in components or name.partition("/")[0] in networks

    return required <= record.outputs.keys() and all(map(belongs, record.outputs))


def engine_sizes(bundle: "Bundle", component: str) -> dict[str, dict[str, Range]]:
    """Returns a component's `engine_sizes`, from the keys of its engines. Those have "64" or "64-96-128"."""

    def parsed(text: str) -> Range:
        numbers = list(map(int, text.split("-")))
        return Range(*numbers) if len(numbers) > 1 else Range.fixed(numbers[0])

    return {
        path: {axis: parsed(built[axis]) for axis in registry().axes if axis in built}
        for path, built in bundle.keys(component).items()
    }


def add_model(bundle: "Bundle", model: Model) -> None:
    """Adds the family and how each network is called, which the first release did not record."""
    family = next((known for known in registry().families if model.index.get("_class_name") in known.pipelines), None)
    if "family" in bundle.document or family is None:
        return
    bundle.document["family"] = family.name
    entries = []
    for component in family.components:
        if component.networks and (entry := bundle.components.get(component.name)):
            config = bundle.json(f"{component.name}/config.json") or {}
            network = component.network_for(class_in(config)) or component.networks[0]
            options = {option.name: option.default for option in network.options}
            entry |= {"part": component.part, "network": network.name, "options": options, "attached": {}}
            entry["sizes"] = [next(iter(engine_sizes(bundle, component.name).values()))]
            entries.append(entry)
    # An engine that takes any size has none in its key.
    usual = {"sequence_length": 77, **family.sizes(model)}
    ranges = {axis: size if isinstance(size, Range) else Range.fixed(size) for axis, size in usual.items()}
    for entry in entries:
        entry["sizes"] = [ranges | entry["sizes"][0]]
    if guessed := sorted({name for entry in entries for name in entry["options"]}):
        progress.warn(
            f"{bundle.folder} is from the first release, which did not record {' or '.join(guessed)}. "
            "The pipeline assumes the default. If the model had another value, bundle it again."
        )

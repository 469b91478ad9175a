"""Reads an included model back from the bundle that is being replaced, for when it cannot be built any more."""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.runtime.bundles import Bundle
from modelkiln.stages.bundle.gate import Excerpt, Proof
from modelkiln.stages.bundle.included import IncludedComponent, IncludedModel, Shipped
from modelkiln.store import bundle_folders
from modelkiln.store.keys import File
from modelkiln.store.layout import BUNDLE
from modelkiln.store.manifest import Inputs
from modelkiln.store.provenance import COMPILED_AGAIN

_PLACED = ("folder", "difference_from", "verified", "answers")


def _files(bundle: Bundle, names: Iterable[str]) -> dict[str, File]:
    with bundle.checked(names := list(names)):
        return {PurePosixPath(name).name: bundle.file(name) for name in names}


def _takes(new: Inputs, old: Mapping[str, Any], weights: str) -> bool:
    """Says whether an engine runs weights of this digest, given its key and that of one that did."""
    is_alike = all(old.get(name) == new.get(name) for name in ("graph", "layout", "runtime_weights"))
    return is_alike and new.get("weights", weights) == weights


def _proof(bundle: Bundle, component: str, keys: Mapping[str, Inputs]) -> Proof:
    entry, old = bundle.document["models"][bundle.name]["components"][component], bundle.keys(component)
    verdicts = {
        path: verdict if keys[path] == old[path] else verdict | COMPILED_AGAIN
        for path, verdict in entry.get("verified", {}).items()
        if path in keys
    }
    answers = {
        path: {name: Excerpt(file) for name, file in _files(bundle, names).items()}
        for path, names in entry.get("answers", {}).items()
        if path in keys
    }
    return Proof(verdicts, answers)


def _network(bundle: Bundle, name: str, entry: Mapping[str, Any], keys: Mapping[str, Inputs]) -> IncludedComponent:
    olds = bundle.keys(name).values()
    if not keys or not all(any(_takes(new, old, entry["digest"]) for old in olds) for new in keys.values()):
        raise KilnError(
            f"Model {bundle.name!r} cannot be built, and the new engines of its {name} cannot run the weights that it "
            "had. The bundle is left as it was. Mend that model, or take it out of `include`."
        )
    files = {}
    if bundle.has_runtime_weights(name):
        files = _files(bundle, [bundle.weights(name), *bundle.weights_records(name)])
    changes = _files(bundle, filter(None, [bundle.difference(name)]))
    return IncludedComponent(entry, files, next(iter(changes.values()), None), _proof(bundle, name, keys))


def last_good(folder: Path, model: str, shipped: Shipped, scan: Scan) -> IncludedModel | None:
    """Returns a model as the bundle in a folder has it, if that does."""
    if not (bundle_folders.readable(folder) / BUNDLE).is_file():
        return None
    if (listed := (bundle := Bundle(folder)).document.get("models", {}).get(model)) is None:
        return None
    bundle, components = bundle.of_model(model), {}
    for name, own in listed["components"].items():
        entry = {field: value for field, value in own.items() if field not in _PLACED}
        if bundle.components[name]["is_tokenizer"]:
            components[name] = IncludedComponent(entry, _files(bundle, bundle.files_in(own["folder"])))
        else:
            keys = {path: scan.action(engine.step).inputs for path, engine in shipped.get(name, {}).items()}
            components[name] = _network(bundle, name, entry, keys)
    return IncludedModel(bundle.configs(), components)

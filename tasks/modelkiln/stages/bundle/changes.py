"""Says which models come, go and change when one bundle replaces another."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from modelkiln.store import bundle_folders, manifest
from modelkiln.store.files import read_own_json
from modelkiln.store.layout import ANSWERS, BUNDLE, INCLUDED_MODELS
from modelkiln.util.wording import first_few

_MOST_NAMED = 20


def _is_of_main_model(name: str) -> bool:
    """Says whether a file has a part in the main model's pictures. A manifest also says how long a build took."""
    *folders, _ = PurePosixPath(name).parts
    return name != BUNDLE and not name.endswith(manifest.SUFFIX) and {INCLUDED_MODELS, ANSWERS}.isdisjoint(folders)


def _models(document: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, object]:
    """Returns for each model something that differs if the model does."""
    found: dict[str, object] = {
        document.get("model", "default"): {name: digests[name] for name in filter(_is_of_main_model, digests)}
    }
    for name, model in document.get("models", {}).items():
        found[name] = {component: entry.get("digest") for component, entry in model["components"].items()}
    return found


def changes(folder: Path, document: Mapping[str, Any], digests: Mapping[str, str]) -> Iterator[str]:
    """Yields lines about the bundle in a folder, given the next one's bundle.json and the digests of its files."""
    record = manifest.read(folder / bundle_folders.MANIFEST)
    if record is None or record.damage(folder, [BUNDLE]):
        return
    before = _models(read_own_json(folder / BUNDLE), {name: file["digest"] for name, file in record.outputs.items()})
    after = _models(document, digests)
    groups = {
        "adds": [name for name in after if name not in before],
        "removes": [name for name in before if name not in after],
        "changes": [name for name in after if name in before and before[name] != after[name]],
    }
    yield from (f"{verb} {first_few(names, _MOST_NAMED)}" for verb, names in groups.items() if names)
    if not any(groups.values()):
        yield "changes no model"

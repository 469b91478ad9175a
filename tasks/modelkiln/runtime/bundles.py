"""Loads engines from a folder that `bundle` made."""

from pathlib import Path

from modelkiln.errors import KilnError, suggest
from modelkiln.runtime.engine import Engine, open_first_runnable, open_tokenizer
from modelkiln.store import manifest, memo
from modelkiln.store.files import read_json
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, GRAPH


def load_from_bundle(name: str, folder: Path) -> Engine:
    # A new bundle starts by removing bundle.json.
    with memo.unchanged([folder / BUNDLE, manifest.path_for(folder / BUNDLE)]):
        return _load(name, folder)


def _load(name: str, folder: Path) -> Engine:
    record = manifest.read(manifest.path_for(folder / BUNDLE))
    if record is None or not (folder / BUNDLE).is_file():
        raise KilnError(f"{folder} is not a whole bundle. Copy the folder that the `bundle` task wrote.")
    if damage := record.damage(folder, only=[BUNDLE]):
        raise KilnError(f"In {folder}, {damage}. Copy the bundle again.")
    document = read_json(folder / BUNDLE)
    if document["format"] > BUNDLE_FORMAT:
        raise KilnError(f"{folder} is in a newer format than this modelkiln reads. Upgrade modelkiln.")
    components = document["components"]
    by_name = {each["artifact"]: each for each in components.values()}
    if (found := by_name.get(name) or components.get(name)) is None:
        raise KilnError(f"{folder} has no {name!r}. {suggest(name, by_name)}")

    # A server may be given only the engines, so only they are checked.
    wanted = [file for file in record.outputs if file.startswith(tuple(found["engines"]))]
    with memo.unchanged(folder / file for file in wanted):
        if damage := record.damage(folder, only=wanted):
            raise KilnError(f"In {folder}, {damage}. Copy the bundle again.")
        engines = [folder / path for path in found["engines"]]
        if engines[0] == folder / found["artifact"] / GRAPH:  # Only a tokenizer's graph is its engine.
            return open_tokenizer(engines[0])
        return open_first_runnable(engines)

"""Tells whether a bundle's manifest lists the files that the bundle was made with.

A wrong size or digest shows when its file is read. A wrong name would only make a file seem absent, and a bundle may
lack some files, such as a tokenizer's special tokens. The names are therefore compared with the rest of the record.
"""

from collections.abc import Mapping
from typing import Any

from modelkiln.store import manifest
from modelkiln.store.layout import BUNDLE, GRAPH, INDEX, SCHEDULER_CONFIG

_FIELDS_WITH_FILES = ("configs", "files", "graphs", "excerpts")
"""These fields of the request, and so of the manifest's inputs, have the bundle's files as their keys."""


def _fits_first_release(record: manifest.Manifest, components: Mapping[str, Any]) -> bool:
    """Judges by the layout, as the first release's inputs name no files."""
    required, tokenizers = {BUNDLE}, set()
    for component, entry in components.items():
        if entry["engines"] == [f"{component}/{GRAPH}"]:
            tokenizers.add(component)
        else:
            required |= {f"{component}/config.json", *(path + manifest.SUFFIX for path in entry["engines"])}
    networks = components.keys() - tokenizers

    def has_a_place(name: str) -> bool:
        is_at_the_top = name in (BUNDLE, INDEX, f"scheduler/{SCHEDULER_CONFIG}")
        return is_at_the_top or name.rpartition("/")[0] in tokenizers or name.partition("/")[0] in networks

    return required <= record.outputs.keys() and all(map(has_a_place, record.outputs))


def is_listing_sound(record: manifest.Manifest, document: Mapping[str, Any]) -> bool:
    """Says whether a manifest has the right names, given the bundle's bundle.json."""
    if "model" not in document:
        return _fits_first_release(record, document["components"])
    fields = [record.inputs.get(field) for field in _FIELDS_WITH_FILES]
    return all(isinstance(files, dict) and files.keys() <= record.outputs.keys() for files in fields)

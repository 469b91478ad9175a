"""Reads the settings that say what a model is made of."""

import re
from collections.abc import Sequence
from typing import Any

from modelkiln.config.modules import read_modules
from modelkiln.config.settings import EmbeddingSettings, LoraSettings, ModelSettings, Source
from modelkiln.config.table import Table, source_text
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.util import values
from modelkiln.util.values import settings_of
from modelkiln.util.wording import is_url

# The command line's form is ink.safetensors:0.8:0.5,paper.safetensors, and each may end in @ and a part.
_LORA_WORD = r"(?s)(?P<source>.*?)(?::(?P<scale>-?[\d.]+)(?::(?P<text_scale>-?[\d.]+))?)?(?:@(?P<part>{}))?"


def weight_keys() -> list[str]:
    sources = ["source", "base", "loras", "embeddings", *registry().parts]
    return [*sources, *settings_of(Source), *settings_of(ModelSettings), *registry().overrides]


def _refuse_urls(table: Table, key: str) -> None:
    """Refuses a URL before its list is split, as the pieces of a password or a query would not be seen as secrets."""
    if isinstance(listed := table.entries[key], str) and is_url(listed):
        table.read(key, source_text)


def _item(table: Table, key: str, item: Any, record: Any) -> Any:
    """Reads one item of a list of sources as a record. The item may be a table that has the record's settings too."""
    alone, declared = table._replace(entries={key: item}), settings_of(record)
    source = alone.source(key, also=declared)
    return record(source, **alone.table(key).settings(declared)) if isinstance(item, dict) else record(source)


def read_loras(table: Table) -> tuple[LoraSettings, ...]:
    _refuse_urls(table, "loras")
    listed = table.entries["loras"]
    if isinstance(listed, str):
        pattern = _LORA_WORD.format("|".join(registry().parts))
        groups = [match.groupdict() for item in listed.split(",") if item and (match := re.fullmatch(pattern, item))]
        listed = [{key: text for key, text in group.items() if text is not None} for group in groups]
    items = listed if isinstance(listed, list) else [listed]
    return tuple(_item(table, "loras", item, LoraSettings) for item in items)


def _embeddings(table: Table) -> tuple[EmbeddingSettings, ...]:
    def items(listed: Any) -> Sequence[Any]:
        return values.words(listed) if isinstance(listed, str) else values.one_or_more(listed or [])

    _refuse_urls(table, "embeddings")
    return tuple(_item(table, "embeddings", item, EmbeddingSettings) for item in table.read("embeddings", items))


def _listed_parts(table: Table, part: str) -> dict[str, Source]:
    """Returns the parts that a setting names: one or, where it may be a list, one for each item."""
    if part not in registry().lists:
        return {part: table.source(part)}
    _refuse_urls(table, part)
    names, items = registry().lists[part], values.one_or_more(table.entries[part])
    if not 0 < len(items) <= len(names):
        raise KilnError(f"{table.place}: {part} has {len(items)} items. Name from 1 to {len(names)}.")
    if twice := next((name for name in names[1 : len(items)] if name in table.entries), None):
        raise KilnError(f"{table.place}: {twice} is set, and is an item of {part} too. Remove one.")
    return {name: table._replace(entries={part: item}).source(part) for name, item in zip(names, items, strict=False)}


def _removes(table: Table, key: str) -> bool:
    return key in registry().optional_parts and str(table.entries[key]).lower() in ("none", "false")


def names_own_weights(table: Table) -> bool:
    return any(key in table.entries and not _removes(table, key) for key in ("source", "modules", *registry().parts))


def read_weights(tables: Sequence[Table]) -> dict[str, Any]:
    """Returns the fields of ModelSettings that say what the model is made of. A later table overrides."""
    found: dict[str, Any] = {"source": None, "parts": {}, "modules": {}, "overrides": {}, "removed": frozenset()}
    for table in tables:
        if "source" in table.entries:
            found["source"] = table.source("source")
        if options := table.settings(settings_of(Source)):
            if found["source"] is None:
                option = next(iter(options))
                raise KilnError(
                    f'{table.place}: {option} is set but source is not. Add source = "a path or hub id", or give it to '
                    f'one part, as in PART = {{ source = "…", {option} = "…" }}.'
                )
            found["source"] = found["source"]._replace(**options)
        found |= table.settings(settings_of(ModelSettings))
        found["overrides"] |= table.settings(registry().overrides)
        if "base" in table.entries:
            found["base"] = table.source("base")
        if "loras" in table.entries:
            found["loras"] = read_loras(table)
        if "embeddings" in table.entries:
            found["embeddings"] = _embeddings(table)
        for part in (part for part in registry().parts if part in table.entries):
            if _removes(table, part):
                found["removed"] |= {part}
                found["parts"].pop(part, None)
            else:
                found["removed"] -= {part}
                replaced = registry().lists.get(part, ())
                kept = {name: source for name, source in found["parts"].items() if name not in replaced}
                found["parts"] = kept | _listed_parts(table, part)
        found["modules"] |= read_modules(table.table("modules"))
    return found

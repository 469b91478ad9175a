"""Writes out what `inspect` finds in a bundle or an engine file."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from modelkiln.cli import tables
from modelkiln.cli.commands.base import as_json
from modelkiln.store import bundle_folders
from modelkiln.store.layout import BUNDLE
from modelkiln.store.provenance import Report

_SHOWN_DIGITS = 12


def _named(entry: Mapping[str, Any]) -> str:
    words = [entry["source"], *([f"× {entry['scale']:g}"] if "scale" in entry else [])]
    words += [f"({name} {entry[name][:_SHOWN_DIGITS]})" for name in ("commit", "digest") if entry.get(name)]
    return " ".join(words)


def _listed(values: Mapping[str, Any], separator: str) -> str:
    given = {name: value for name, value in values.items() if value not in (None, []) and value is not False}
    return ", ".join(
        f"{name}{separator}{value if isinstance(value, str) else json.dumps(value)}" for name, value in given.items()
    )


def weight_rows(weights: Report) -> Iterator[tuple[str, str]]:
    if "sources" not in weights:
        yield "source", "not recorded"
    for label, field in (("source", "sources"), ("LoRA", "loras"), ("embedding", "embeddings")):
        yield from ((label, _named(entry)) for entry in weights.get(field, ()))
    for label, field in (("checkpoint", "checkpoint_digest"), ("weights", "digest")):
        if weights.get(field):
            yield label, f"digest {weights[field][:_SHOWN_DIGITS]}"


def _verdict(verified: Report | None) -> str:
    return "; ".join(f"{what} {found['result']} ({found['why']})" for what, found in (verified or {}).items()) or "no"


def _engine_rows(engine: Report) -> Iterator[tuple[str, str]]:
    yield "settings", _listed(engine["settings"], "=")
    yield "versions", _listed(engine["versions"], " ")
    yield "verified", _verdict(engine["verified"])


def _lines(rows: Iterator[tuple[str, str]], indent: str) -> list[str]:
    return [tables.wrapped(text, f"{indent}{label:12}", indent + " " * 12) for label, text in rows]


def _bundle_lines(report: Report) -> Iterator[str]:
    maker = f"modelkiln {report['modelkiln']}" if report["modelkiln"] else "a release that did not record its version"
    yield f"A bundle of the model {report['model']}, in format {report['format']}, made by {maker}"
    for component in report["components"].values():
        yield from ["", component["artifact"], *_lines(weight_rows(component["weights"]), "  ")]
        for path, engine in component["engines"].items():
            yield from [f"  {path}", *_lines(_engine_rows(engine), "    ")]
    for model, components in report["models"].items():
        yield from ["", f"The model {model}"]
        own = {
            name: found
            for name, found in components.items()
            if found["weights"] != report["components"][name]["weights"]
        }
        for name, found in own.items():
            verdicts = (("verified", _verdict(verdict)) for verdict in found["verified"].values() or [None])
            yield from [f"  {name}", *_lines(weight_rows(found["weights"]), "    "), *_lines(verdicts, "    ")]
        if len(own) < len(components):
            yield f"  {'Its other' if own else 'All its'} components are those of {report['model']}."


def _engine_lines(report: Report) -> Iterator[str]:
    yield report["engine"] + (f", an engine of {report['component']}" if report["component"] else "")
    yield from _lines(weight_rows(report["weights"]), "  ")
    yield from _lines(_engine_rows(report), "  ")


def is_built(path: Path) -> bool:
    """Says whether a word on the command line names a file or a bundle. An artifact may share a folder's name."""
    with contextlib.suppress(OSError):
        return path.is_file() or (bundle_folders.readable(path) / BUNDLE).is_file()
    return False


def described(path: Path, in_json: bool) -> str:
    from modelkiln.runtime import audit  # It imports NumPy, which `inspect` of an artifact does without.

    is_bundle = path.is_dir()
    report = audit.of_bundle(path) if is_bundle else audit.of_engine(path)
    if in_json:
        return as_json(report)
    return "\n".join(_bundle_lines(report) if is_bundle else _engine_lines(report))

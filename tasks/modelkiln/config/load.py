"""Reads modelkiln.toml and the command line's `key=value` words into a Project."""

import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modelkiln.config import values
from modelkiln.config.settings import (
    BUILD_READERS,
    DEFAULT_MODEL,
    ONNX_COMPONENT,
    PARTS,
    PICTURE_READERS,
    PROJECT_READERS,
    SOURCE_OPTIONS,
    WEIGHT_READERS,
    Build,
    Model,
    Picture,
    Project,
    Source,
)
from modelkiln.errors import KilnError, suggest
from modelkiln.models import COMPONENT_NAMES

FILE_NAME = "modelkiln.toml"
FORMAT = 1
_MODEL_NAME = re.compile(r"\w[\w.+ -]{0,99}(?<![. ])")
_WEIGHT_KEYS = ("source", "base", "loras", *PARTS, *SOURCE_OPTIONS, *WEIGHT_READERS)
_MODEL_KEYS = (*BUILD_READERS, *PICTURE_READERS, *_WEIGHT_KEYS, "components")
_TOP_KEYS = (*_MODEL_KEYS, *PROJECT_READERS, "models", "format")
_COMMAND_LINE_KEYS = (*BUILD_READERS, *PICTURE_READERS, *_WEIGHT_KEYS, *PROJECT_READERS, "config")


def expand(text: str, base: Path) -> Path:
    # Path.expanduser fails on a name such as "~draft", which is then an ordinary name.
    return base / os.path.expanduser(text)  # noqa: PTH111


@dataclass(frozen=True)
class _Table:
    """Some keys, and where they were written."""

    entries: Mapping[str, Any]
    origin: str
    base: Path
    path: tuple[str, ...] = field(default=())

    @property
    def place(self) -> str:
        return f"{self.origin}, [{'.'.join(self.path)}]" if self.path else self.origin

    def only(self, known: Collection[str], what: str = "setting") -> "_Table":
        for key in self.entries:
            if key in known:
                continue
            if what == "setting" and key in (*_TOP_KEYS, "config"):
                homes = "the top level of the file" + (" or a [models.NAME] table" if key in _MODEL_KEYS else "")
                home = "the command line" if key == "config" else homes
                raise KilnError(f"{self.place}: {key!r} cannot be set here. Move it to {home}.")
            raise KilnError(f"{self.place}: unknown {what} {key!r}. {suggest(key.lower(), known)}")
        return self

    def read(self, key: str, reader: Callable[[Any], Any]) -> Any:
        try:
            return reader(self.entries[key]) if key in self.entries else None
        except ValueError as expected:
            raise KilnError(f"{self.place}: {key} = {self.entries[key]!r}: {expected}") from None

    def read_all(self, readers: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
        return {key: self.read(key, readers[key]) for key in self.entries if key in readers}

    def table(self, key: str) -> "_Table":
        inner = replace(self, entries=self.entries.get(key, {}), path=(*self.path, key))
        if not isinstance(inner.entries, dict):
            raise KilnError(f"{self.place}: {key!r} must be a table. Write it as [{'.'.join(inner.path)}].")
        return inner

    def source_options(self) -> dict[str, Any]:
        return self.read_all(dict.fromkeys(SOURCE_OPTIONS, values.text))

    def source(self, key: str, also: Collection[str] = ()) -> Source:
        if not isinstance(self.entries[key], dict):
            return Source(self.read(key, values.text), self.base)
        table = self.table(key).only(("source", *SOURCE_OPTIONS, *also), "key")
        if "source" not in table.entries:
            raise KilnError(f'{table.place}: no source is named. Add source = "a path or hub id".')
        return Source(table.read("source", values.text), self.base, **table.source_options())

    def loras(self) -> tuple[tuple[Source, float], ...]:
        listed = self.entries["loras"]
        if isinstance(listed, str):
            # The command line's form: ink.safetensors:0.8,paper.safetensors
            matches = [re.fullmatch(r"(.*?)(?::(-?[\d.]+))?", item, re.DOTALL) for item in listed.split(",") if item]
            listed = [{"source": match[1], "scale": match[2] or 1} for match in matches if match]
        loras = []
        for item in listed if isinstance(listed, list) else [listed]:
            one = replace(self, entries={"loras": item})
            source = one.source("loras", also=["scale"])
            scale = one.table("loras").read("scale", values.number) if isinstance(item, dict) else None
            loras.append((source, 1.0 if scale is None else scale))
        return tuple(loras)

    def components(self) -> dict[str, dict[str, Any]]:
        tables = self.table("components").only(COMPONENT_NAMES, "component")
        return {name: tables.table(name).only(BUILD_READERS).read_all(BUILD_READERS) for name in tables.entries}


def _read_file(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # Windows PowerShell's `>` writes UTF-16.
        return tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise KilnError(f"Cannot read the settings file {path}: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError:
        raise KilnError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        backslashes = "\\" in data.decode(errors="replace")
        cure = "Correct that line" + ("; a path with backslashes goes in 'single quotes'." if backslashes else ".")
        raise KilnError(f"{path} is not valid TOML: {error}. {cure}") from None


def _model(name: str, weights: list[_Table], top: _Table, own: _Table, command_line: _Table) -> Model:
    source: Source | None = None
    parts: dict[str, Source] = {}
    more: dict[str, Any] = {}
    for table in weights:
        if "source" in table.entries:
            source = table.source("source")
        if options := table.source_options():
            if source is None:
                raise KilnError(f"{table.place}: {', '.join(options)} is set but source is not. Add a source.")
            source = replace(source, **options)
        more |= table.read_all(WEIGHT_READERS)
        if "base" in table.entries:
            more["base"] = table.source("base")
        if "loras" in table.entries:
            more["loras"] = table.loras()
        parts |= {part: table.source(part) for part in PARTS if part in table.entries}

    general = top.read_all(BUILD_READERS) | own.read_all(BUILD_READERS)
    shared, private, typed = top.components(), own.components(), command_line.read_all(BUILD_READERS)
    plain = Build(**general | typed)
    builds = dict.fromkeys((*COMPONENT_NAMES, ONNX_COMPONENT), plain)
    for component in {*shared, *private}:
        specific = shared.get(component, {}) | private.get(component, {})
        builds[component] = replace(plain, **specific | typed, for_this_component=frozenset(specific))
    picture: dict[str, Any] = {}
    for table in (top, own, command_line):
        picture |= table.read_all(PICTURE_READERS)
        if "hint" in table.entries:
            picture["hint"] = str(expand(picture["hint"], table.base))
    return Model(name, source, parts, builds, picture=Picture(**picture), **more)


def _check_names(models: _Table) -> None:
    seen = {DEFAULT_MODEL: DEFAULT_MODEL}
    for name in models.entries:
        if not _MODEL_NAME.fullmatch(name):
            raise KilnError(
                f"{models.place}: {name!r} cannot name a model, as it names a folder inside artifacts. "
                "Start with a letter or digit, and use only those, spaces and . _ + -"
            )
        if seen.setdefault(name.casefold(), name) != name:
            raise KilnError(
                f"{models.place}: {name!r} and {seen[name.casefold()]!r} would share a folder on some systems. "
                "Rename one."
            )


def find_project(here: Path) -> Path:
    """The nearest folder that has a settings file, or else this one."""
    return next((folder for folder in (here, *here.parents) if os.path.lexists(folder / FILE_NAME)), here)


def load_project(
    folder: Path, overrides: Mapping[str, Any], typed_in: Path | None = None, named: Collection[str] = ()
) -> Project:
    """`overrides` were typed in the folder `typed_in`; the weights among them go to the `named` models."""
    command_line = _Table(overrides, "Command line", typed_in or folder).only(_COMMAND_LINE_KEYS)
    chosen = command_line.read("config", values.text)
    path = expand(chosen, command_line.base) if chosen else folder / FILE_NAME
    present = chosen or path.exists() or path.is_symlink()
    top = _Table(_read_file(path) if present else {}, str(path), path.parent)
    if (top.read("format", values.whole(1, 10**6)) or FORMAT) > FORMAT:
        raise KilnError(f"{path} is in a newer format than this modelkiln reads. Upgrade modelkiln.")
    top.only(_TOP_KEYS)

    tables = top.table("models")
    _check_names(tables)
    typed_for = named or [DEFAULT_MODEL]
    has_default = (
        not tables.entries
        or any(key in top.entries for key in _WEIGHT_KEYS)
        or (DEFAULT_MODEL in typed_for and any(key in overrides for key in _WEIGHT_KEYS))
    )
    models = {}
    for name in dict.fromkeys([*([DEFAULT_MODEL] if has_default else []), *tables.entries]):
        own = tables.table(name).only(_MODEL_KEYS)
        weights = [
            *([top] if name == DEFAULT_MODEL else []),
            own,
            *([command_line] if name in typed_for else []),
        ]
        models[name] = _model(name, weights, top, own, command_line)

    settings = top.read_all(PROJECT_READERS) | command_line.read_all(PROJECT_READERS)
    artifacts = expand(settings.get("artifacts", "artifacts"), (command_line if "artifacts" in overrides else top).base)
    memory = math.ceil(settings["memory_gb"] * 1e9) if "memory_gb" in settings else None
    return Project(top.base, artifacts, models, settings.get("refresh", False), memory)

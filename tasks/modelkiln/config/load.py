"""Reads modelkiln.toml and the command line's `key=value` words into a Project."""

import math
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from modelkiln import values
from modelkiln.config.modules import read_modules
from modelkiln.config.settings import (
    DEFAULT_MODEL,
    ONNX_COMPONENT,
    PROJECT_READERS,
    SAMPLE_READERS,
    SOURCE_OPTIONS,
    WEIGHT_READERS,
    Build,
    CacheSettings,
    ClusterSettings,
    ModelSettings,
    ModuleSettings,
    Project,
    Source,
    build_readers,
)
from modelkiln.config.table import Table, expand
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.spec import SampleSettings

FILE_NAME = "modelkiln.toml"
FORMAT = 1
_MODEL_NAME = re.compile(r"\w[\w.+ -]{0,99}(?<![. ])")


def _weight_keys() -> list[str]:
    return ["source", "base", "loras", *registry().parts, *SOURCE_OPTIONS, *WEIGHT_READERS]


def _model_keys() -> list[str]:
    return [*build_readers(), *SAMPLE_READERS, *_weight_keys(), "components", "modules"]


def _top_keys() -> list[str]:
    return [*_model_keys(), *PROJECT_READERS, "models", "format"]


def command_line_keys() -> list[str]:
    return [*build_readers(), *SAMPLE_READERS, *_weight_keys(), *PROJECT_READERS, "config"]


def _only(table: Table, known: Collection[str]) -> Table:
    for key in table.entries:
        if key not in known and key in (*_top_keys(), "config"):
            homes = "the top level of the file" + (" or a [models.NAME] table" if key in _model_keys() else "")
            home = "the command line" if key == "config" else homes
            raise KilnError(f"{table.place}: {key!r} cannot be set here. Move it to {home}.")
    return table.only(known, "setting")


def _loras(table: Table) -> tuple[tuple[Source, float], ...]:
    listed = table.entries["loras"]
    if isinstance(listed, str):
        # The command line's form: ink.safetensors:0.8,paper.safetensors
        matches = [re.fullmatch(r"(.*?)(?::(-?[\d.]+))?", item, re.DOTALL) for item in listed.split(",") if item]
        listed = [{"source": match[1], "scale": match[2] or 1} for match in matches if match]
    loras = []
    for item in listed if isinstance(listed, list) else [listed]:
        one = table._replace(entries={"loras": item})
        source = one.source("loras", also=["scale"])
        scale = one.table("loras").read("scale", values.number) if isinstance(item, dict) else None
        loras.append((source, 1.0 if scale is None else scale))
    return tuple(loras)


def _components(table: Table, modules: Collection[str]) -> dict[str, dict[str, Any]]:
    tables = table.table("components").only((*registry().components, *modules), "component")
    return {name: _only(tables.table(name), build_readers()).read_all(build_readers()) for name in tables.entries}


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


def _model(
    name: str, weights: list[Table], top: Table, own: Table, command_line: Table, all_modules: Collection[str]
) -> ModelSettings:
    """Reads one model. The top level's [components] may be meant for any of `all_modules`, whichever model has it."""
    source: Source | None = None
    parts: dict[str, Source] = {}
    modules: dict[str, ModuleSettings] = {}
    more: dict[str, Any] = {}
    for table in weights:
        if "source" in table.entries:
            source = table.source("source")
        if options := table.source_options():
            if source is None:
                raise KilnError(f"{table.place}: {', '.join(options)} is set but source is not. Add a source.")
            source = source._replace(**options)
        more |= table.read_all(WEIGHT_READERS)
        if "base" in table.entries:
            more["base"] = table.source("base")
        if "loras" in table.entries:
            more["loras"] = _loras(table)
        parts |= {part: table.source(part) for part in registry().parts if part in table.entries}
        modules |= read_modules(table.table("modules"))

    general = top.read_all(build_readers()) | own.read_all(build_readers())
    shared, private, typed = (
        _components(top, all_modules),
        _components(own, modules),
        command_line.read_all(build_readers()),
    )
    plain = Build.of(general | typed)
    builds = dict.fromkeys((*registry().components, ONNX_COMPONENT, *modules), plain)
    for component in {*shared, *private}:
        specific = shared.get(component, {}) | private.get(component, {})
        builds[component] = Build.of(general | specific | typed, frozenset(specific))
    sample: dict[str, Any] = {}
    for table in (top, own, command_line):
        sample |= table.read_all(SAMPLE_READERS)
        if "hint" in table.entries:
            sample["hint"] = str(expand(sample["hint"], table.base))
    return ModelSettings(name, source, parts, builds, modules, SampleSettings(**sample), **more)


def _check_names(models: Table) -> None:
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


def _project(file: Path, models: Mapping[str, ModelSettings], top: Table, command_line: Table) -> Project:
    settings = top.read_all(PROJECT_READERS) | command_line.read_all(PROJECT_READERS)

    def folder(key: str, default: str = "") -> Path:
        return expand(settings.get(key, default), (command_line if key in command_line.entries else top).base)

    cache, cluster = None, None
    if url := settings.get("cache"):
        url = url if "://" in url else str(folder("cache"))
        cache = CacheSettings(url, settings.get("cache_read_only", False), settings.get("cache_timeout", 15))
    if settings.get("executor") == "ray":
        if cache is None or cache.read_only:
            raise KilnError(
                'With executor = "ray", files travel through the shared cache. Set cache = "s3://bucket/prefix" '
                "or another place that every node can reach, and not cache_read_only."
            )
        address = settings.get("ray_address") or os.environ.get("RAY_ADDRESS") or "auto"
        cluster = ClusterSettings(address, settings.get("ray_timeout", 60))
    memory = math.ceil(settings["memory_gb"] * 1e9) if "memory_gb" in settings else None
    return Project(
        file, folder("artifacts", "artifacts"), models, settings.get("refresh", False), memory, cache, cluster
    )


def find_project(here: Path) -> Path:
    """Returns the nearest folder that has a settings file, or else this one."""
    return next((folder for folder in (here, *here.parents) if os.path.lexists(folder / FILE_NAME)), here)


def load_project(
    folder: Path, overrides: Mapping[str, Any], typed_in: Path | None = None, named: Collection[str] = ()
) -> Project:
    """Reads the settings. `overrides` were typed in `typed_in`, and the weights among them go to `named` models."""
    command_line = _only(Table(overrides, "Command line", typed_in or folder), command_line_keys())
    chosen = command_line.read("config", values.text)
    path = expand(chosen, command_line.base) if chosen else folder / FILE_NAME
    present = chosen or path.exists() or path.is_symlink()
    top = Table(_read_file(path) if present else {}, str(path), path.parent)
    if (top.read("format", values.whole(1, 10**6)) or FORMAT) > FORMAT:
        raise KilnError(f"{path} is in a newer format than this modelkiln reads. Upgrade modelkiln.")
    _only(top, _top_keys())

    tables = top.table("models")
    _check_names(tables)
    typed_for = named or [DEFAULT_MODEL]
    has_default = (
        not tables.entries
        or any(key in top.entries for key in (*_weight_keys(), "modules"))
        or (DEFAULT_MODEL in typed_for and any(key in overrides for key in _weight_keys()))
    )
    all_modules = [name for each in (top, *map(tables.table, tables.entries)) for name in each.table("modules").entries]
    models = {}
    for name in dict.fromkeys([*([DEFAULT_MODEL] if has_default else []), *tables.entries]):
        own = _only(tables.table(name), _model_keys())
        weights = [
            *([top] if name == DEFAULT_MODEL else []),
            own,
            *([command_line] if name in typed_for else []),
        ]
        models[name] = _model(name, weights, top, own, command_line, all_modules)

    return _project(path, models, top, command_line)

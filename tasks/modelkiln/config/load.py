"""Reads modelkiln.toml and the command line's `key=value` words into a Project."""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.config.file import read_settings_file
from modelkiln.config.settings import (
    DEFAULT_MODEL,
    ONNX_COMPONENT,
    SIZES,
    Build,
    BundleSettings,
    CacheSettings,
    ClusterSettings,
    ModelSettings,
    Project,
    ProjectSettings,
    build_settings,
)
from modelkiln.config.table import Table, expand
from modelkiln.config.weights import names_own_weights, read_weights, weight_keys
from modelkiln.errors import KilnError, newer_format, suggest
from modelkiln.models import registry
from modelkiln.models.dims import SIDES
from modelkiln.models.sample_settings import PICTURES, SampleSettings
from modelkiln.quantize.schemes import schemes
from modelkiln.store.path_limits import refuse_device_name
from modelkiln.util import values
from modelkiln.util.values import settings_of
from modelkiln.util.wildcards import matching
from modelkiln.util.wording import quoted

FILE_NAME = "modelkiln.toml"
FORMAT = 1
_MODEL_NAME = re.compile(r"\w[\w.+ -]{0,99}(?<![. ])")


def _common_keys() -> list[str]:
    return [*build_settings(), *settings_of(SampleSettings), *settings_of(BundleSettings), *weight_keys()]


def _model_keys() -> list[str]:
    return [*_common_keys(), "components", "modules"]


def _top_keys() -> list[str]:
    return [*_model_keys(), *settings_of(ProjectSettings), "models", "format"]


def command_line_keys() -> list[str]:
    return [*_common_keys(), *settings_of(ProjectSettings), "config"]


def _only(table: Table, known: Collection[str]) -> Table:
    for key in table.entries:
        if key not in known and key in (*_top_keys(), "config"):
            homes = "the top level of the file" + (" or a [models.NAME] table" if key in _model_keys() else "")
            home = "the command line" if key == "config" else homes
            raise KilnError(f"{table.place}: {key!r} cannot be set here. Move it to {home}.")
    return table.only(known, "setting")


def read_building(table: Table) -> dict[str, Any]:
    found = table.settings(build_settings())
    for side in SIDES:
        if SIZES in found and side in found:
            raise KilnError(f"{table.place}: {SIZES} and {side} are both set. Remove one.")
    if found.get("precision") in schemes():
        asked = found.pop("precision")
        if found.setdefault("quantization", asked) != asked:
            raise KilnError(
                f"{table.place}: precision and quantization name two quantizations, {asked} and "
                f"{found['quantization'] or 'none'}. Remove one of the two settings."
            )
    return found


def read_sample(table: Table) -> dict[str, Any]:
    found = table.settings(settings_of(SampleSettings))
    return found | {key: tuple(str(expand(path, table.base)) for path in found[key]) for key in found.keys() & PICTURES}


def _overridden(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Joins settings for building, of which the later win. A later side leaves only the first of earlier `sizes`."""
    found: dict[str, Any] = {}
    for table in tables:
        if SIZES in found and not table.keys().isdisjoint(SIDES):
            found |= found.pop(SIZES)[0]
        found |= table
    return found


def _components(table: Table, modules: Collection[str], unlisted: dict[str, str] | None) -> dict[str, dict[str, Any]]:
    """Reads the `components` tables. A name that only the model's source can have goes into `unlisted`, if given."""
    tables = table.table("components")
    for name, entries in tables.entries.items():
        try:
            tables._replace(entries={name: entries}).only(
                (*registry().components, *modules), "component", "docs/models.md"
            )
        except KilnError as refusal:
            if unlisted is None:
                raise
            unlisted[name] = str(refusal)
    return {name: read_building(_only(tables.table(name), build_settings())) for name in tables.entries}


class _Tables(NamedTuple):
    top: Table
    command_line: Table
    all_modules: Collection[str]
    """The top level's [components] may be meant for any of these, whichever model has it."""
    has_one_model: bool
    names_one_model: bool


def _model(name: str, own: Table, tables: _Tables, is_named: bool) -> ModelSettings:
    top, command_line = tables.top, tables.command_line
    inherited = top
    if name != DEFAULT_MODEL and names_own_weights(own):
        inherited = top._replace(entries={key: value for key, value in top.entries.items() if key == "base"})
    weights = read_weights([inherited, own, command_line] if is_named else [inherited, own])

    # The file was written for its own source, and the command line can change a precision but unset nothing.
    has_other_source = is_named and "source" in command_line.entries
    general = _overridden(read_building(top), read_building(own))
    unlisted: dict[str, str] | None = {} if weights["source"] else None
    shared = _components(top, tables.all_modules, unlisted if tables.has_one_model else None)
    private = _components(own, weights["modules"], unlisted)
    typed = read_building(command_line)
    usual = Build.of(_overridden(general, typed))
    builds = dict.fromkeys((*registry().components, ONNX_COMPONENT, *weights["modules"]), usual)
    for component in {*shared, *private}:
        specific = _overridden(shared.get(component, {}), private.get(component, {}))
        for_this_model = specific if tables.has_one_model else private.get(component, {})
        build = Build.of(_overridden(general, specific, typed), frozenset(specific))
        builds[component] = build if has_other_source else build._replace(must_apply=frozenset(for_this_model))
    sample = read_sample(top) | read_sample(own) | read_sample(command_line)
    written = {*own.entries, *(top.entries if tables.has_one_model else ())}
    keys = frozenset(written & {"precision"} if has_other_source else written)
    if tables.has_one_model or (is_named and tables.names_one_model):
        keys |= frozenset(command_line.entries)
    return ModelSettings(
        name, builds=builds, sample=SampleSettings(**sample), must_apply=keys, unlisted=unlisted or {}, **weights
    )


def _bundle(name: str, tables: Sequence[tuple[Table, bool]], models: Collection[str]) -> BundleSettings:
    """Reads how a model is bundled. Only the tables marked as its own say where that goes and what else it holds."""
    found: dict[str, Any] = {}
    for table, is_own in tables:
        given = table.settings(settings_of(BundleSettings))
        out, patterns = given.pop("out", None), given.pop("include", None)
        if (merged := given.pop("merge", None)) is not None and is_own:
            found["merge"] = tuple(Path(os.path.normpath(expand(path, table.base).absolute())) for path in merged)
            if len(set(found["merge"])) < 2:
                raise KilnError(f"{table.place}: merge takes two bundles or more, as in merge=first,second.")
        found |= given
        if out and is_own:
            found["out"] = Path(os.path.normpath(out.absolute()))
        if patterns is not None and is_own:
            if idle := next((pattern for pattern in patterns if not matching(models, pattern)), None):
                raise KilnError(
                    f"{table.place}: include names {quoted(idle)}, which is no model. {suggest(idle, models)}"
                )
            matched = dict.fromkeys(model for pattern in patterns for model in matching(models, pattern))
            found["include"] = tuple(model for model in matched if model != name)
    return BundleSettings(**found)


def _check_bundles(models: Mapping[str, ModelSettings], top: Table) -> None:
    for key in ("out", "include", "merge"):
        if key in top.entries and DEFAULT_MODEL not in models:
            raise KilnError(
                f"{top.place}: {key} is for one model, and the top level has none. Move it to [models.NAME]."
            )
    owners: dict[Path, str] = {}
    for name, model in models.items():
        if (out := model.bundle.out) and owners.setdefault(out, name) != name:
            raise KilnError(
                f"The bundles of {owners[out]!r} and {name!r} would both go to {out}. Give each its own `out`, or make "
                f"one bundle of both with include={name}."
            )


def _check_merging(typed: Collection[str]) -> None:
    allowed = ("merge", "out", "verified", "config", *settings_of(ProjectSettings))
    if idle := next((key for key in typed if key not in allowed), None):
        raise KilnError(f"The bundles in `merge` are already built, so {idle} cannot apply. Leave it out.")


def _check_names(models: Table) -> None:
    seen = {DEFAULT_MODEL: DEFAULT_MODEL}
    for name in models.entries:
        if not _MODEL_NAME.fullmatch(name):
            raise KilnError(
                f"{models.place}: {quoted(name)} cannot name a model, as it names a folder inside artifacts. "
                "Start with a letter or digit, and use at most 100 of those, spaces and . _ + -"
            )
        refuse_device_name(name, models.place)
        if seen.setdefault(name.casefold(), name) != name:
            raise KilnError(
                f"{models.place}: {name!r} and {seen[name.casefold()]!r} would share a folder on some systems. "
                "Rename one."
            )


def _project(file: Path, models: Mapping[str, ModelSettings], top: Table, command_line: Table) -> Project:
    declared = settings_of(ProjectSettings)
    settings = ProjectSettings(**top.settings(declared) | command_line.settings(declared))

    def folder(key: str) -> Path:
        return expand(getattr(settings, key), (command_line if key in command_line.entries else top).base)

    cache, cluster = None, None
    if settings.cache:
        url = settings.cache if "://" in settings.cache else str(folder("cache"))
        cache = CacheSettings(url, settings.cache_read_only, settings.cache_timeout)
    if settings.executor == "ray":
        if cache is None or cache.read_only:
            raise KilnError(
                'With executor = "ray", files travel through the shared cache. Set cache = "s3://bucket/prefix" '
                "or another place that every node can reach, and not cache_read_only."
            )
        cluster = ClusterSettings(settings.ray_address or os.environ.get("RAY_ADDRESS") or "auto", settings.ray_timeout)
    memory = math.ceil(settings.memory_gb * 1e9) if settings.memory_gb else None
    return Project(file, folder("artifacts"), models, settings.refresh, memory, cache, cluster)


def working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise KilnError("The working folder has been deleted. Change to one that exists.") from None


def find_project(here: Path) -> Path:
    """Returns the nearest folder that has a settings file, or else this one."""
    return next((folder for folder in (here, *here.parents) if os.path.lexists(folder / FILE_NAME)), here)


def load_project(
    folder: Path, overrides: Mapping[str, Any], typed_in: Path | None = None, named: Collection[str] = ()
) -> Project:
    """Reads the settings. `overrides` were typed in `typed_in`, and their weights go to the `named` models."""
    command_line = _only(Table(overrides, "Command line", typed_in or folder), command_line_keys())
    if "merge" in overrides:
        _check_merging(overrides)
    given = command_line.read("config", values.text)
    path = expand(given, command_line.base) if given else folder / FILE_NAME
    present = given or path.exists() or path.is_symlink()
    top = Table(read_settings_file(path) if present else {}, str(path), path.parent)
    if (top.read("format", values.whole(1, 10**6)) or FORMAT) > FORMAT:
        raise newer_format(path)
    _only(top, _top_keys())

    tables = top.table("models")
    _check_names(tables)
    typed_weights = [key for key in weight_keys() if key in overrides]
    patterns = named or [DEFAULT_MODEL]
    has_default = (
        not tables.entries
        or any(key in top.entries for key in (*weight_keys(), "modules") if key != "base")
        or (DEFAULT_MODEL in patterns and names_own_weights(command_line))
    )
    names = list(dict.fromkeys([DEFAULT_MODEL, *tables.entries] if has_default else tables.entries))
    # The default model's name is not in its tasks' names, so no pattern for a name matches it.
    others = [name for name in names if name != DEFAULT_MODEL]
    chosen = {name for pattern in patterns for name in (matching(others, pattern) if "*" in pattern else [pattern])}
    holders = [top, *map(tables.table, tables.entries)]
    all_modules = [name for table in holders for name in table.table("modules").entries]
    common = _Tables(top, command_line, all_modules, len(names) == 1, len(chosen) == 1)
    models = {}
    for name in names:
        own = _only(tables.table(name), _model_keys())
        model = _model(name, own, common, is_named=name in chosen and bool(named or typed_weights))
        read = [(top, name == DEFAULT_MODEL), (own, True), (command_line, name in chosen)]
        models[name] = model._replace(bundle=_bundle(name, read, names))
    _check_bundles(models, top)
    return _project(path, models, top, command_line)._replace(typed_weights=dict.fromkeys(typed_weights, chosen))

"""Holds the table of settings.

Each annotated field of a record here is a row, `name: Annotated[type, reader, scope] = default`. The record says where
the setting may be written. Reading it, listing it and refusing it where it has no effect all derive from the row.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from modelkiln.backends import all_backends
from modelkiln.models import registry
from modelkiln.models.any_pipeline import ARGUMENTS, PICTURES
from modelkiln.models.dims import SEQUENCE, SIDES
from modelkiln.models.spec import OwnModule, SampleSettings
from modelkiln.quantize.schemes import schemes
from modelkiln.util import values
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.util.values import Range, Scope, Setting, settings_of

DEFAULT_MODEL = "default"
ONNX_COMPONENT = "model"
"""A model whose source is an ONNX file has this one component."""
SIZES = "sizes"
"""This setting takes the place of the `SIDES`."""


# Plugins add backends and quantizations, so these readers ask for the choices when they are called.
def _backend(value: Any) -> str:
    return values.one_of(["auto", *all_backends()])(value)


def _precision(value: Any) -> str:
    return values.one_of([*PRECISIONS, *schemes()], values.PRECISION_ALIASES)(value)


def _quantization(value: Any) -> str | None:
    return values.one_of(list(schemes()))(value) if values.text_or_none(value) else None


def _split(value: Any) -> str | None:
    return values.one_of(("blocks", "none"))(value) if values.text_or_none(value) else None


def _call(value: Any) -> dict[str, Any]:
    settings = {name: setting for setting, name in ARGUMENTS.items() if setting in (*registry().axes, *PICTURES)}
    for name in (arguments := values.json_table(value)):
        if name in (*SIDES, *settings):
            raise ValueError(f"{name} has a setting of its own. Set {settings.get(name, name)} outside this table.")
        if name in ("generator", "output", "output_type", "return_dict"):
            raise ValueError(f"{name} changes no engine. Give it in the pipeline's call.")
    return arguments


class Build(NamedTuple):
    """Says how one component is built. None, or a missing entry, leaves the choice to the family or the backend."""

    sizes: Mapping[str, Range]
    options: Mapping[str, Any]
    """These are the settings that networks and backends declare."""
    from_own_table: frozenset[str]
    """These settings came from a `components` table."""
    must_apply: frozenset[str] = frozenset()
    """Of those, these are in a table that no other model reads, so they must apply to this component."""
    given: frozenset[str] = frozenset()
    """These settings are not at their defaults by omission."""
    backend: Annotated[str, _backend, Scope.ENGINE] = "auto"
    target: Annotated[tuple[str, ...], values.targets, Scope.ENGINE] = ("auto",)
    precision: Annotated[str | None, _precision, Scope.ENGINE] = None
    tolerance: Annotated[float | None, values.positive, Scope.ENGINE] = None
    opset: Annotated[int | None, values.whole(18, 22), Scope.NETWORK] = None
    runtime_weights: Annotated[bool, values.flag, Scope.NETWORK] = False
    split: Annotated[str | None, _split, Scope.NETWORK] = None
    keep_fp32: Annotated[tuple[str, ...] | None, values.words, Scope.NETWORK] = None
    ignore_tensors: Annotated[tuple[str, ...], values.words, Scope.NETWORK] = ()
    quantization: Annotated[str | None, _quantization, Scope.QUANTIZED] = None
    keep_float: Annotated[tuple[str, ...], values.words, Scope.QUANTIZED] = ()
    calibration_prompts: Annotated[Path | None, values.text_or_none, Scope.QUANTIZED] = None
    calibration: Annotated[Path | None, values.text_or_none, Scope.CALIBRATED] = None
    padding: Annotated[bool, values.flag, Scope.TOKENIZER] = True
    offsets: Annotated[bool, values.flag, Scope.TOKENIZER] = False
    shapes: Annotated[Mapping[str, Any] | None, values.shapes, Scope.ONNX] = None

    @classmethod
    def of(cls, given: Mapping[str, Any], from_own_table: frozenset[str] = frozenset()) -> "Build":
        sizes = {name: size for name, size in given.items() if name in registry().axes}
        if SIZES in given:
            sizes |= given[SIZES][0]
            if SIZES in from_own_table:
                from_own_table |= set(SIDES)
        common = {name: value for name, value in given.items() if name in settings_of(Build)}
        options = {name: value for name, value in given.items() if name not in sizes and name not in common}
        if common.get("split"):
            common.setdefault("runtime_weights", True)
        return cls(sizes, options, from_own_table, given=frozenset(given), **common)

    def value_of(self, setting: Setting) -> Any:
        if setting.name in settings_of(Build):
            return getattr(self, setting.name)
        return self.sizes.get(setting.name) or self.options.get(setting.name, setting.default)

    def with_sizes(self, sizes: Mapping[str, Range]) -> "Build":
        """Returns the build with other sizes. The length of a prompt changes what is drawn, and so it stays."""
        kept = {axis: size for axis, size in self.sizes.items() if axis == SEQUENCE.name}
        options = {name: value for name, value in self.options.items() if name != SIZES}
        own = self.from_own_table & kept.keys()
        return self._replace(sizes={**kept, **sizes}, options=options, from_own_table=frozenset(own))


@functools.cache
def build_settings() -> dict[str, Setting]:
    """Returns the rows of `Build`, with one for each size and for each setting that a network or a backend declares."""
    rows = [Setting(name, functools.partial(values.size, lowest=axis.lowest)) for name, axis in registry().axes.items()]
    rows += [Setting(SIZES, values.resolutions), *settings_of(Build).values(), *registry().options.values()]
    for backend in all_backends().values():
        # Backends may differ in a setting's default, and `compile` refuses one that the chosen backend lacks.
        rows += [Setting(option.name, option.read, scope=Scope.ENGINE) for option in backend.settings()]
    return {row.name: row for row in rows}


class Source(NamedTuple):
    """Holds a path or a hub id as the user wrote it. A relative path starts from `base`."""

    text: str
    base: Path
    subfolder: Annotated[str | None, values.text] = None
    revision: Annotated[str | None, values.text] = None
    variant: Annotated[str | None, values.text] = None


class LoraSettings(NamedTuple):
    source: Source
    scale: Annotated[float, values.number] = 1.0
    text_scale: Annotated[float | None, values.number] = None
    """The text encoders get this scale instead, if it is set."""
    part: Annotated[str | None, values.text] = None
    """Keys that fit several parts are for this one."""


class EmbeddingSettings(NamedTuple):
    source: Source
    token: Annotated[str | None, values.text] = None
    """Prompts call the embedding this, if not by the name that its file gives."""


class BundleSettings(NamedTuple):
    out: Annotated[Path | None, values.text] = None
    include: Annotated[tuple[str, ...], values.words] = ()
    """The bundle has the weights of these other models too."""
    engines_only: Annotated[bool, values.flag] = False
    layout: Annotated[str, values.one_of(("optimum", "triton"))] = "optimum"
    verified: Annotated[bool, values.flag] = False
    merge: Annotated[Sequence[Path], values.words] = ()
    """The bundle is made of these others, and nothing is built."""


class ModuleSettings(NamedTuple):
    module: OwnModule
    source: Source
    arguments: Mapping[str, Any]


class ModelSettings(NamedTuple):
    """Says what a model is made of and how it is built. Its rows are inherited and overridden as its `source` is."""

    name: str
    source: Source | None
    parts: Mapping[str, Source]
    builds: Mapping[str, Build]
    """Each component of any family has an entry."""
    modules: Mapping[str, ModuleSettings]
    sample: SampleSettings
    must_apply: frozenset[str]
    """These settings were given for this model in particular, so they must apply to it."""
    bundle: BundleSettings = BundleSettings()
    base: Source | None = None
    embeddings: tuple[EmbeddingSettings, ...] = ()
    loras: tuple[LoraSettings, ...] = ()
    removed: frozenset[str] = frozenset()
    """The model goes without these optional parts."""
    ema: Annotated[bool, values.flag] = False
    prediction_type: Annotated[str | None, values.prediction_type] = None
    overrides: Mapping[str, Any] = {}
    """These settings take the place of the keys of the same names in its parts' configs."""
    call: Annotated[Mapping[str, Any], _call] = {}
    in_pytorch: Annotated[tuple[str, ...], values.words] = ()
    distilled: Annotated[bool | None, values.flag] = None
    unlisted: Mapping[str, str] = {}
    """These `components` tables name no component of any family. Each has its refusal, should the model lack it too."""

    def build_of(self, component: str) -> Build:
        return self.builds.get(component, self.builds[ONNX_COMPONENT])

    @property
    def sources(self) -> list[Source]:
        """Returns every source that the model's weights come from."""
        named = [self.source, self.base, *self.parts.values(), *(lora.source for lora in self.loras)]
        named += [embedding.source for embedding in self.embeddings]
        return [source for source in named if source] + [module.source for module in self.modules.values()]


class ProjectSettings(NamedTuple):
    """Holds the settings that only the top level and the command line have, as they were written."""

    artifacts: Annotated[str, values.text] = "artifacts"
    memory_gb: Annotated[float | None, values.positive] = None
    refresh: Annotated[bool, values.flag] = False
    cache: Annotated[str | None, values.text_or_none] = None
    cache_read_only: Annotated[bool, values.flag] = False
    cache_timeout: Annotated[float, values.positive] = 15
    executor: Annotated[str, values.one_of(("local", "ray"))] = "local"
    ray_address: Annotated[str | None, values.text] = None
    ray_timeout: Annotated[float, values.positive] = 60


class CacheSettings(NamedTuple):
    url: str
    """This may also be the absolute path of a folder."""
    read_only: bool
    timeout: float


class ClusterSettings(NamedTuple):
    address: str
    timeout: float


class Project(NamedTuple):
    file: Path
    """This is the settings file, which need not exist."""
    artifacts: Path
    models: Mapping[str, ModelSettings]
    refresh: bool = False
    memory: int | None = None
    cache: CacheSettings | None = None
    cluster: ClusterSettings | None = None
    typed_weights: Mapping[str, Collection[str]] = {}
    """Each setting of weights on the command line went to these models."""

    @property
    def folder(self) -> Path:
        return self.file.parent

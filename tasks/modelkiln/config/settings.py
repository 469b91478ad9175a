"""Defines every setting: its name, its default, how it is read and where it may stand."""

import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.backends import all_backends
from modelkiln.models import registry
from modelkiln.models.dims import SIDES
from modelkiln.models.spec import OwnModule, SampleSettings
from modelkiln.quantize.schemes import schemes
from modelkiln.util import values
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.util.values import Range

DEFAULT_MODEL = "default"
ONNX_COMPONENT = "model"
"""A model whose source is an ONNX file has this one component."""
SIZES = "sizes"
"""This setting takes the place of the `SIDES`."""
Readers = dict[str, Callable[[Any], Any]]


class Build(NamedTuple):
    """Says how one component is built. None, or a missing entry, leaves the choice to the family or the backend."""

    sizes: Mapping[str, Range]
    options: Mapping[str, Any]
    """These are the settings that networks and backends declare."""
    from_own_table: frozenset[str]
    """These settings came from a `components` table."""
    must_apply: frozenset[str]
    """Of those, these are in a table that no other model reads, so they must apply to this component."""
    backend: str = "auto"
    target: tuple[str, ...] = ("auto",)
    precision: str | None = None
    opset: int | None = None
    runtime_weights: bool = False
    keep_fp32: tuple[str, ...] | None = None
    quantization: str | None = None
    keep_float: tuple[str, ...] = ()
    calibration: Path | None = None
    calibration_prompts: Path | None = None
    ignore_tensors: tuple[str, ...] = ()
    tolerance: float | None = None
    padding: bool = True
    offsets: bool = False
    shapes: Mapping[str, Any] | None = None

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        from_own_table: frozenset[str] = frozenset(),
        must_apply: frozenset[str] = frozenset(),
    ) -> "Build":
        sizes = {name: size for name, size in given.items() if name in registry().axes}
        if SIZES in given:
            sizes |= given[SIZES][0]
            from_own_table |= set(SIDES if SIZES in from_own_table else ())
        common = {name: value for name, value in given.items() if name in cls._field_defaults}
        options = {name: value for name, value in given.items() if name not in sizes and name not in common}
        return cls(sizes, options, from_own_table, must_apply, **common)

    def with_sizes(self, sizes: Mapping[str, Range], keeping: Collection[str]) -> "Build":
        """Drops its sizes, but for some, and takes these."""
        kept = {axis: size for axis, size in self.sizes.items() if axis in keeping}
        options = {name: value for name, value in self.options.items() if name != SIZES}
        own = self.from_own_table & kept.keys()
        return self._replace(sizes={**kept, **sizes}, options=options, from_own_table=frozenset(own))


@functools.cache
def build_readers() -> Readers:
    options = [
        *registry().options.values(),
        *(each for backend in all_backends().values() for each in backend.settings()),
    ]
    return {
        "backend": values.one_of(["auto", *all_backends()]),
        "target": values.targets,
        "precision": values.one_of([*PRECISIONS, *schemes()], values.PRECISION_ALIASES),
        **{name: functools.partial(values.size, lowest=axis.lowest) for name, axis in registry().axes.items()},
        SIZES: values.resolutions,
        "opset": values.whole(18, 22),
        "runtime_weights": values.flag,
        "keep_fp32": values.words,
        "quantization": lambda value: values.place_or_none(value) and values.one_of(list(schemes()))(value),
        "keep_float": values.words,
        "calibration": values.place_or_none,
        "calibration_prompts": values.place_or_none,
        "ignore_tensors": values.words,
        "tolerance": values.positive,
        "padding": values.flag,
        "offsets": values.flag,
        "shapes": values.shapes,
        **{option.name: option.read for option in options},
    }


BUNDLE_READERS: Readers = {
    "out": values.text,
    "include": values.words,
    "engines_only": values.flag,
    "layout": values.one_of(("optimum", "triton")),
}
PROJECT_READERS: Readers = {
    "artifacts": values.text,
    "memory_gb": values.positive,
    "refresh": values.flag,
    "cache": values.place_or_none,
    "cache_read_only": values.flag,
    "cache_timeout": values.positive,
    "executor": values.one_of(("local", "ray")),
    "ray_address": values.text,
    "ray_timeout": values.positive,
}
WEIGHT_READERS: Readers = {"ema": values.flag, "prediction_type": values.prediction_type}
SOURCE_OPTIONS = ("subfolder", "revision", "variant")


class Source(NamedTuple):
    """Holds a path or a hub id as the user wrote it. A relative path starts from `base`."""

    text: str
    base: Path
    subfolder: str | None = None
    revision: str | None = None
    variant: str | None = None


class LoraSettings(NamedTuple):
    source: Source
    scale: float = 1.0
    text_scale: float | None = None
    """It is the scale in the parts that read text, if that is another."""
    part: str | None = None
    """Keys that fit several parts are for this one."""


class EmbeddingSettings(NamedTuple):
    source: Source
    token: str | None = None
    """Prompts call it this, if not by the name that its file gives."""


class BundleSettings(NamedTuple):
    out: Path | None = None
    include: tuple[str, ...] = ()
    """The bundle has the weights of these other models too."""
    engines_only: bool = False
    layout: str = "optimum"


class ModuleSettings(NamedTuple):
    module: OwnModule
    source: Source
    arguments: Mapping[str, Any]


class ModelSettings(NamedTuple):
    name: str
    source: Source | None
    parts: Mapping[str, Source]
    builds: Mapping[str, Build]
    """It has an entry for each component."""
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
    ema: bool = False
    prediction_type: str | None = None
    overrides: Mapping[str, Any] = {}
    """These settings take the place of the keys of the same names in its parts' configs."""

    @property
    def sources(self) -> list[Source]:
        """Returns every place that the model's weights come from."""
        named = [self.source, self.base, *self.parts.values(), *(lora.source for lora in self.loras)]
        named += [embedding.source for embedding in self.embeddings]
        return [source for source in named if source] + [module.source for module in self.modules.values()]


class CacheSettings(NamedTuple):
    url: str
    """It may also be the absolute path of a folder."""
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
    """It gives, for each setting of weights on the command line, the models that it went to."""

    @property
    def folder(self) -> Path:
        return self.file.parent

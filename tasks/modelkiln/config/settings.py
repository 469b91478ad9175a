"""Every setting: its name, its default, how it is read and where it may stand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.backends import BACKENDS
from modelkiln.config import values
from modelkiln.config.values import Range

DEFAULT_MODEL = "default"
ONNX_COMPONENT = "model"
"""The one component of a model whose source is an ONNX file."""
PARTS = (
    "unet",
    "transformer",
    "vae",
    "text_encoder",
    "text_encoder_2",
    "controlnet",
    "image_encoder",
    "safety_checker",
    "tokenizer",
    "tokenizer_2",
)


def _setting(read: Callable[[Any], Any], default: Any = None) -> Any:
    return field(default=default, metadata={"read": read})


@dataclass(frozen=True)
class Build:
    """How one component is built. None leaves the choice to the model's family."""

    backend: str = _setting(values.one_of(["auto", *BACKENDS]), "auto")
    target: tuple[str, ...] = _setting(values.targets, ("auto",))
    precision: str | None = _setting(values.precision)
    batch: Range | None = _setting(values.size)
    height: Range | None = _setting(values.size)
    width: Range | None = _setting(values.size)
    sequence_length: Range | None = _setting(values.size)
    opset: int | None = _setting(values.whole(18, 22))
    keep_fp32: tuple[str, ...] | None = _setting(values.words)
    clip_skip: int | None = _setting(values.whole(0, 64))
    exhaustive_tune: bool = _setting(values.flag, False)
    optimization_level: int | None = _setting(values.whole(0, 5))
    workspace_gb: float | None = _setting(values.positive)
    version_compatible: bool = _setting(values.flag, False)
    hardware_compatibility: str | None = _setting(values.one_of(("ampere-plus", "same-compute-capability")))
    refit: bool = _setting(values.flag, False)
    offload_copy: bool = _setting(values.flag, True)
    fast_math: bool = _setting(values.flag, True)
    quantize: bool = _setting(values.flag, False)
    tolerance: float | None = _setting(values.positive)
    padding: bool = _setting(values.flag, True)
    offsets: bool = _setting(values.flag, False)
    shapes: Mapping[str, Any] | None = _setting(values.shapes)
    for_this_component: frozenset[str] = frozenset()
    """The settings that came from a `components` table."""


@dataclass(frozen=True)
class Picture:
    """What `sample` draws. None leaves the choice to diffusers' pipeline."""

    prompt: str | None = _setting(values.any_text)
    negative_prompt: str | None = _setting(values.any_text)
    seed: int = _setting(values.whole(0, 2**63 - 1), 0)
    steps: int | None = _setting(values.whole(1, 1000))
    guidance: float | None = _setting(values.number)
    scheduler: str | None = _setting(values.text)
    hint: str | None = _setting(values.text)
    conditioning_scale: float = _setting(values.number, 1.0)


PICTURE_READERS: dict[str, Callable[[Any], Any]] = {each.name: each.metadata["read"] for each in fields(Picture)}
BUILD_READERS: dict[str, Callable[[Any], Any]] = {
    each.name: each.metadata["read"] for each in fields(Build) if each.metadata
}
PROJECT_READERS: dict[str, Callable[[Any], Any]] = {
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


@dataclass(frozen=True)
class Source:
    """A path or a hub id, as the user wrote it."""

    text: str
    base: Path
    """The folder that a relative path starts from."""
    subfolder: str | None = None
    revision: str | None = None
    variant: str | None = None


SOURCE_OPTIONS = ("subfolder", "revision", "variant")
WEIGHT_READERS: dict[str, Callable[[Any], Any]] = {"ema": values.flag, "prediction_type": values.prediction_type}


class Module(NamedTuple):
    """A PyTorch module of the user's own."""

    declaration: Mapping[str, Any]
    """What `models.custom` takes."""
    source: Source
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Model:
    name: str
    source: Source | None
    parts: Mapping[str, Source]
    builds: Mapping[str, Build]
    """For each component."""
    base: Source | None = None
    loras: tuple[tuple[Source, float], ...] = ()
    ema: bool = False
    prediction_type: str | None = None
    modules: Mapping[str, Module] = field(default_factory=dict)
    picture: Picture = Picture()

    @property
    def sources(self) -> list[Source]:
        """Every place that its weights come from."""
        named = [self.source, self.base, *self.parts.values(), *(lora for lora, _ in self.loras)]
        return [source for source in named if source] + [module.source for module in self.modules.values()]


class Cache(NamedTuple):
    url: str
    """Or the absolute path of a folder."""
    read_only: bool
    timeout: float


class Cluster(NamedTuple):
    address: str
    timeout: float


@dataclass(frozen=True)
class Project:
    file: Path
    """Of its settings. It need not exist."""
    artifacts: Path
    models: Mapping[str, Model]
    refresh: bool = False
    memory: int | None = None
    cache: Cache | None = None
    cluster: Cluster | None = None

    @property
    def folder(self) -> Path:
        return self.file.parent

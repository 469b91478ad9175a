"""Declares the families that are built by observing their pipelines. Each adds only what observing cannot tell."""

import functools
import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from modelkiln.models.dims import Limit
from modelkiln.models.files import Config, FileFormat, LoraTarget

if TYPE_CHECKING:
    from modelkiln.models.fronts import Front

_MODULES = {
    "Krea2Transformer2DModel": "krea2",
    "QwenImage21Transformer2DModel": "qwen_image21",
    "LTX2VideoTransformer3DModel": "ltx2",
    "MiniMaxH3Transformer3DModel": "minimax_h3",
    "Flux3Transformer2DModel": "flux3",
}
"""A family is known by the class of its denoiser."""
OPTIONAL_PARTS = ("latent_upsampler", "prompt_upsampler")
PARTS = ("audio_vae", "connectors", "transformer_ref", "vocoder", *OPTIONAL_PARTS)
"""Only these families have such parts. Reading the settings needs their names, and imports no family."""
DENOISERS = ("transformer", "transformer_ref")


class Workflow(NamedTuple):
    pipeline: str | None = None
    """This class takes the place of the one that the index names."""
    has_pictures: bool = False
    without: tuple[str, ...] = ()
    """It calls none of these parts, which need not be on the disk."""


class Checkpoint(NamedTuple):
    """Tells a family what a model's files and settings say."""

    pipeline: str
    options: Mapping[str, Any]
    """These are the entries of its index that name no part."""
    configs: Mapping[str, Config | None]
    """Each part has an entry, which for a network is its config."""
    scheduler: Config
    distilled: bool | None


class Running(NamedTuple):
    """Says how a pipeline is made and called, where that departs from its index and from diffusers' defaults."""

    pipeline: str | None = None
    options: Mapping[str, Any] = {}
    scheduler: Mapping[str, Any] = {}
    defaults: Mapping[str, Any] = {}
    sizes: Mapping[str, int] = {}
    sequence_length: int | None = None
    probing: Mapping[str, Any] = {}
    """These arguments, or keys of the pipeline's config, keep its calls small where they only show what varies."""
    probe_frames: Sequence[int] = ()


class Sketch(NamedTuple):
    """Describes a pipeline around a denoiser that came alone, which is observed to see how that is called."""

    pipeline: str
    parts: Mapping[str, tuple[str, Config | None]]
    """Each part has its class, and a network its config. Tokenizers and processors are made up."""
    options: Mapping[str, Any] = {}
    scheduler: Mapping[str, Any] = {}


class ObservedFamily(NamedTuple):
    name: str
    denoiser: str
    pipelines: tuple[str, ...]
    """Its `workflows`, `running`, `limits` and `around` are for these classes. The rest goes with the denoiser."""
    workflows: Mapping[str, Workflow]
    running: Callable[[Checkpoint], Running]
    limits: Callable[[Any, Collection[str]], Mapping[str, Limit]]
    """Given the pipeline and the names of its parts, this function gives the sizes that it draws at as they are."""
    sketch: Callable[[Config], Sketch]
    formats: tuple[FileFormat, ...]
    loras: tuple[LoraTarget, ...]
    around: Callable[[Callable[..., Any], dict[str, Any], Mapping[str, Any]], Any] | None = None
    """This function makes each call of the pipeline, given the library's own, its arguments and the parts."""
    fronts: Mapping[str, "Front"] = {}
    """These are listed by the class that each is for."""
    keep_float: tuple[str, ...] = ()
    """Besides all that lies outside its blocks, the denoiser's layers whose names end so are never quantized."""
    precisions: Mapping[str, str] = {}
    added_parts: tuple[str, ...] = ()
    """The settings may name these parts though the index lists none."""
    writers: tuple[str, ...] = ()
    """These parts generate text, and stay in PyTorch. A model without one goes without the block of its name."""
    has_distilled: bool = False
    """Its distilled weights are laid out as its others are."""
    variant_words: Mapping[str, str] = {}
    """A file whose name has such a word holds the twin of that denoiser, which no shape tells from it."""
    picture_mode: str = "RGB"
    """`sample` gives the pipeline its pictures in this mode."""
    latent_output: str = "latent"
    """A run that ends with the denoiser asks for this `output_type`."""
    variants: Mapping[str, Callable[[Any, Any], None]] = {}
    """A config with one of these keys asks for what diffusers lacks. Given the value, this changes the module."""


@functools.cache
def of_denoiser(class_name: str | None) -> ObservedFamily | None:
    return importlib.import_module(f"{__name__}.{_MODULES[class_name]}").FAMILY if class_name in _MODULES else None


def families() -> list[ObservedFamily]:
    return list(filter(None, map(of_denoiser, _MODULES)))


def variants_in(config: Config) -> dict[str, Callable[[Any, Any], None]]:
    return {key: change for family in families() for key, change in family.variants.items() if config.get(key)}

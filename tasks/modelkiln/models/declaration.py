"""The vocabulary in which a model family is declared."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Config = Mapping[str, Any]
AXES = ("batch", "height", "width", "sequence_length")


@dataclass(frozen=True)
class Dim:
    """A symbolic dimension: the product of some axes, each divided and then halved."""

    name: str
    axes: tuple[str, ...]
    divisor: int = 1
    halvings: int = 0
    round_up: bool = True

    def size(self, sizes: Mapping[str, int]) -> int:
        rounding = math.ceil if self.round_up else math.floor
        return math.prod(rounding(sizes[axis] // self.divisor / 2**self.halvings) for axis in self.axes)


BATCH = Dim("batch", ("batch",))
SEQUENCE = Dim("sequence_length", ("sequence_length",))
PIXELS = (Dim("height", ("height",)), Dim("width", ("width",)))


def latents(factor: int) -> tuple[Dim, Dim]:
    return Dim("latent_height", ("height",), factor), Dim("latent_width", ("width",), factor)


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | Dim, ...]
    dtype: str | None = None
    """None is the artifact's precision."""

    def sized(self, sizes: Mapping[str, int]) -> list[int]:
        return [dim.size(sizes) if isinstance(dim, Dim) else dim for dim in self.shape]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    size_step: int = 1
    """Heights and widths are multiples of this."""
    longest_sequence: int | None = None

    @property
    def axes(self) -> list[str]:
        dims = [dim for tensor in self.inputs for dim in tensor.shape if isinstance(dim, Dim)]
        return [axis for axis in AXES if any(axis in dim.axes for dim in dims)]


@dataclass(frozen=True)
class Architecture:
    """A class of diffusers or transformers."""

    name: str
    module: str
    config_class: str | None = None
    """The dotted name of the class that holds the config's defaults, where it is another."""
    renames: tuple[tuple[str, str], ...] = ()
    """Patterns and replacements that turn a name on disk into the module's, as the library's loader does."""
    part_of: tuple[str, ...] = ()
    """Classes whose checkpoints hold this one's tensors among their own."""

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def libraries(self) -> list[str]:
        """diffusers' safety checker is made of transformers' layers."""
        return [self.library, *([self.config_class.partition(".")[0]] if self.config_class else [])]

    def load(self) -> Any:
        """The class itself. This imports torch, so planning never calls it."""
        return getattr(importlib.import_module(self.module), self.name)

    def instantiate(self, config: Config) -> Any:
        model_class = self.load()
        if self.config_class is None:
            return model_class.from_config(dict(config)).eval()
        return model_class(model_class.config_class.from_dict(dict(config))).eval()


@dataclass(frozen=True)
class Network:
    """One way to call an architecture, and so one kind of graph."""

    name: str
    architecture: Architecture
    signature: Callable[[Config, int], Signature]
    """Takes the config and the number of pixels to a latent."""
    forward: Callable[..., Sequence[Any]]
    """Takes the module, then the inputs and `options` by name; returns the outputs in order."""
    options: tuple[str, ...] = ()
    """The settings that change this graph."""
    default_batch: int = 1
    keep_fp32_in_fp16: tuple[str, ...] = ()
    declaration: Mapping[str, Any] | None = None
    """Of a user's own module."""

    @property
    def handle(self) -> str | Mapping[str, Any]:
        """What a worker passes to `find_network`."""
        return self.declaration or self.name


@dataclass(frozen=True)
class Component:
    """What a user builds. One with no networks is a tokenizer."""

    name: str
    part: str
    networks: tuple[Network, ...] = ()
    """The one whose architecture the part has is taken."""
    needs: str | None = None
    """Another part without which this one is of no use."""
    own_length: bool = False
    """Whether it ignores a `sequence_length` that is set for the whole model."""

    def network_for(self, class_name: str | None) -> Network | None:
        if class_name is None and len(self.networks) == 1:
            return self.networks[0]
        return next((n for n in self.networks if class_name in (n.architecture.name, *n.architecture.part_of)), None)


@dataclass(frozen=True)
class Family:
    name: str
    pipelines: tuple[str, ...]
    """Values of `_class_name` in model_index.json."""
    components: tuple[Component, ...]
    image_size: int
    """In pixels, where no config states it."""
    precision: str = "fp16"
    controlled_pipeline: str | None = None
    """What draws a picture with a ControlNet; the first of `pipelines` draws one without."""
    sequence_length: Callable[[Mapping[str, Config]], int] = field(default=lambda configs: 77)
    """Takes each part's config."""
    wide_vae: Callable[[Config], bool] = field(default=lambda config: False)
    """Whether the VAE with this config needs more range than fp16 has."""

    def has(self, part: str) -> bool:
        return any(component.part == part for component in self.components)

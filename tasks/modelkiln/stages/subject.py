"""A component of one model, with every choice made that its settings left open."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from modelkiln.checkpoints import defaults, loras
from modelkiln.checkpoints.loras import Lora
from modelkiln.checkpoints.parts import Part
from modelkiln.checkpoints.pipeline import Pipeline
from modelkiln.checkpoints.tensors import Stored
from modelkiln.config.settings import Build
from modelkiln.config.values import Range
from modelkiln.errors import KilnError
from modelkiln.models import unet, vae
from modelkiln.models.declaration import Component, Config, Network, Signature
from modelkiln.stages.step import Pending

# What a config with a wrong or missing value makes a declaration raise.
_MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError)


def network_for(component: Component, part: Part) -> Network:
    if network := component.network_for(part.class_name):
        return network
    expected = " or ".join(network.architecture.name for network in component.networks)
    raise KilnError(f"{part.place} holds a {part.class_name}, and {component.name} must be a {expected}. Name another.")


class Context:
    """What a model's components need to know of one another."""

    def __init__(self, pipeline: Pipeline, open_loras: Callable[[], list[Lora]]) -> None:
        self.family, self.folder, self._openers = pipeline.family, pipeline.folder, pipeline.openers
        self._stated_prediction = pipeline.prediction_type
        self.loras = functools.cache(open_loras)
        self._parts: dict[str, Part] = {}

    def has(self, part: str) -> bool:
        return part in self._openers

    def part(self, name: str) -> Part:
        if name not in self._parts:
            self._parts[name] = self._openers[name]()
        return self._parts[name]

    def config(self, name: str) -> Config:
        component = next(each for each in self.family.components if each.part == name)
        part = self.part(name)
        return defaults.filled(network_for(component, part).architecture, part.config)

    @cached_property
    def configs(self) -> dict[str, Config]:
        """Of the parts that decide sizes. A damaged one is left out: it is reported when it is built."""
        found = {}
        for name in filter(self.has, ("unet", "transformer", "vae")):
            try:
                found[name] = self.config(name)
            except (KilnError, OSError):
                continue
        return found

    @cached_property
    def latent_factor(self) -> int:
        return vae.latent_factor(self.configs["vae"]) if "vae" in self.configs else 8

    def prediction_type(self, unet: Config) -> str:
        is_sd2 = unet["cross_attention_dim"] == 1024 and unet["sample_size"] == 96
        return self._stated_prediction or ("v_prediction" if is_sd2 else "epsilon")

    def image_size(self, axis: str) -> int:
        latents = self.configs.get("unet", {}).get("sample_size")
        if isinstance(latents, list):
            latents = latents[axis == "width"]
        return int(latents) * self.latent_factor if latents else self.family.image_size

    def sequence_length(self, component: Component, build: Build, longest: int | None) -> Range:
        if "sequence_length" in build.for_this_component and build.sequence_length:
            return build.sequence_length
        if component.own_length and longest:
            return Range.fixed(longest)
        lengths = build.sequence_length or Range.fixed(self.family.sequence_length(self.configs))
        # A longer prompt goes through CLIP in pieces, and reaches the UNet whole.
        return Range(*(min(length, longest or length) for length in lengths))

    def token_count(self, tokenizer: Component, build: Build) -> int:
        """The length that the tokenizer's own text encoder takes."""
        encoder, longest = tokenizer.part.replace("tokenizer", "text_encoder"), None
        with contextlib.suppress(KilnError, OSError):
            longest = self.config(encoder).get("max_position_embeddings") if self.has(encoder) else None
        return self.sequence_length(tokenizer, build, longest if isinstance(longest, int) else None).most


@dataclass(frozen=True)
class Subject:
    component: Component
    build: Build
    part: Part
    network: Network
    config: dict[str, Any]
    """Only what can change the graph."""
    latent_factor: int
    signature: Signature
    sizes: dict[str, Range]
    safe_precision: str
    loras: Sequence[Lora]
    prediction_type: str | None

    @property
    def full_config(self) -> dict[str, Any]:
        return defaults.filled(self.network.architecture, self.part.config)

    def tensors(self) -> dict[str, Stored]:
        if self.part.is_awaited():
            raise Pending("its weights have not been read yet")
        return self.part.tensors(self.network.architecture)


def _check_sizes(component: Component, signature: Signature, sizes: dict[str, Range]) -> None:
    step, longest = signature.size_step, signature.longest_sequence
    for axis, size in sizes.items():
        for value in size:
            if axis in ("height", "width") and value % step:
                below = value - value % step
                raise KilnError(
                    f"{axis} = {value} is not a multiple of {step}, as {component.name} needs. "
                    f"Use {f'{below} or ' if below else ''}{below + step}."
                )
            if axis == "sequence_length" and longest and value > longest:
                raise KilnError(f"sequence_length = {value}, but {component.name} takes at most {longest}. Lower it.")


def describe(component: Component, build: Build, context: Context) -> Subject:
    part = context.part(component.part)
    network = network_for(component, part)
    config = defaults.filled(network.architecture, part.config)
    try:
        factor = context.latent_factor
        signature = network.signature(config, factor)
        if component.part == "controlnet" and context.has("unet"):
            unet.check_fit(config, context.config("unet"), factor)
        choices = {
            "batch": build.batch or Range.fixed(network.default_batch),
            "height": build.height or Range.fixed(context.image_size("height")),
            "width": build.width or Range.fixed(context.image_size("width")),
            "sequence_length": context.sequence_length(component, build, signature.longest_sequence),
        }
        needs_range = component.part == "vae" and context.family.wide_vae(config)
    except KilnError as error:
        raise KilnError(f"Cannot build {component.name} from {part.place}: {error}") from None
    except _MALFORMED as error:
        raise KilnError(
            f"The config of {part.place}, or of the UNet or VAE beside it, has a wrong or missing value "
            f"({type(error).__name__}: {error}). Restore the config.json that came with the weights."
        ) from None
    precision = build.precision or context.family.precision
    if needs_range and precision == "fp16" and "precision" not in build.for_this_component:
        precision = "fp32"
    sizes = {axis: choices[axis] for axis in signature.axes}
    _check_sizes(component, signature, sizes)
    adapters = context.loras() if component.part in loras.PARTS else []
    predicts = context.prediction_type(config) if component.part == "unet" else None
    essential = defaults.essential(network.architecture, part.config)
    return Subject(component, build, part, network, essential, factor, signature, sizes, precision, adapters, predicts)

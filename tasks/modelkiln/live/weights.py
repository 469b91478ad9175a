"""Implements an engine's `set_weights` and `set_loras`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.config.load import working_folder
from modelkiln.config.settings import LoraSettings
from modelkiln.config.table import Table
from modelkiln.config.weights import read_loras
from modelkiln.errors import KilnError
from modelkiln.live import origins, reported
from modelkiln.live.changes import StagedWeights, commit
from modelkiln.live.origins import Origin
from modelkiln.quantize.expressions import Quantize
from modelkiln.quantize.schemes import find_scheme
from modelkiln.runtime import bundles
from modelkiln.runtime.engine import Folder
from modelkiln.runtime.weights import BoundWeights, WeightsFile
from modelkiln.sources.parts import Contents
from modelkiln.sources.trees import Location
from modelkiln.store import memo
from modelkiln.util import progress
from modelkiln.weights.difference import Difference
from modelkiln.weights.expression import Held, Tensor
from modelkiln.weights.held import held_tensors
from modelkiln.weights.recipe import MergeLoras, Recipe


class State(NamedTuple):
    """Says what an engine's weights are made of. Each of the last three is merged into what comes before it."""

    file: WeightsFile
    origin: Origin
    difference: Difference | None = None
    """A bundle's model differs by this from the file."""
    with_own_loras: Mapping[str, Tensor] = {}
    """These are the tensors that `set_loras` has changed."""
    adapters: Sequence[tuple[Location, LoraSettings]] = ()
    """These are the LoRAs that a pipeline's `load_lora_weights` has added."""

    def contents(self, changed: Mapping[str, Tensor]) -> Contents:
        """Returns every tensor in float: the file's own, but for those that are `changed` already."""
        held = held_tensors(self.file)
        own = self.difference.applied_to(held) if self.difference else self._floats(held)
        return Contents({**held, **own, **changed}, {}, self.origin.safe_to_ignore)

    def _floats(self, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns what the quantized weights were made from, or for a bundle what their codes stand for."""
        layers = self.file.layout.quantized.layers
        if self.origin.floats:
            return {layer.weight: self.origin.floats[layer.weight] for layer in layers}
        return {layer.weight: find_scheme(layer.quantization).dequantized(layer, held) for layer in layers}

    def tensors(self) -> Mapping[str, Tensor]:
        merge = MergeLoras(
            [self.origin.lora(*adapter) for adapter in self.adapters], self.origin.part, self.origin.ignored
        )
        unchanged = self.contents({})
        recipe = Recipe(merge, _KeepCodes(self, unchanged), Quantize(self.file.layout))
        return recipe.apply(unchanged.updated(self.with_own_loras)).named


class _KeepCodes(NamedTuple):
    """Gives each unchanged layer the file's codes. The others are quantized again."""

    state: State
    unchanged: Contents

    def apply(self, contents: Contents) -> Contents:
        origin, layers = self.state.origin, self.state.file.layout.quantized.layers
        held = held_tensors(self.state.file)
        floats = {layer.weight: self.unchanged.named[layer.weight] for layer in layers}
        kept = {name: held[name] for name, weight in floats.items() if contents.named[name].digest == weight.digest}
        is_calibrated = any(layer.input_of for layer in layers)
        if len(kept) < len(floats) and is_calibrated and not origin.floats:
            raise KilnError(
                f"A LoRA is merged before {origin.artifact} is calibrated, and a bundle has no float weights. "
                "Give a model those `loras`, bundle it with `include`, and call set_weights with its name."
            )
        return contents.updated(kept)


def _read(loras: Sequence[Any]) -> Sequence[LoraSettings]:
    fields = ("source", "scale", "text_scale")
    if not isinstance(loras, list | tuple) or any(
        isinstance(lora, list | tuple) and not 0 < len(lora) <= len(fields) for lora in loras
    ):
        raise KilnError('set_loras takes a list of sources with their scales, such as [("ink.safetensors", 0.8)].')
    tables = [dict(zip(fields, lora, strict=False)) if isinstance(lora, list | tuple) else lora for lora in loras]
    return read_loras(Table({"loras": tables}, "set_loras", working_folder()))


class LiveWeights:
    """Changes the weights of one engine."""

    def __init__(self, bound: BoundWeights, origin: Origin) -> None:
        self.bound, self.state = bound, State(bound.file, origin)
        self._loaded_by = origin.request

    def set_weights(
        self, model: str | None, bundle: Folder | None, build: bool | None, settings: Mapping[str, Any]
    ) -> None:
        now = self.state.origin if build is None else self.state.origin._replace(may_build=build)
        with reported():
            if bundle is None:
                request = origins.next_request(self._loaded_by, now, model, settings)
                state = State(*origins.from_project(now, self.bound, request), adapters=self.state.adapters)
            elif settings:
                raise KilnError(
                    f"A bundle is already built, so {', '.join(settings)} cannot apply. Leave settings out."
                )
            else:
                find = partial(self.state_in, may_build=now.may_build)
                state = bundles.read(Path(bundle).expanduser(), now.included_model if model is None else model, find)
            change({self: state})

    def state_in(self, bundle: bundles.Bundle, may_build: bool | None = None) -> State:
        """Returns the state in which the engine has the weights of a bundle's model."""
        now, component = self.state, bundle.component(self.state.origin.artifact)
        file = origins.from_bundle(self.bound, bundle, component)
        may_build = now.origin.may_build if may_build is None else may_build
        origin, difference = origins.of_bundle(bundle, component, may_build, working_folder()), None
        if name := bundle.difference(component):
            with bundle.checked([name]):
                difference = Difference(*bundle.file(name))
        return State(file, origin, difference, adapters=now.adapters)

    def change_to(self, bundle: bundles.Bundle) -> None:
        """Gives the engine the weights of a bundle's model."""
        change({self: self.state_in(bundle)})

    def set_loras(self, loras: Sequence[Any]) -> None:
        origin = self.state.origin
        with reported():
            asked = _read(loras)
            if asked and not origin.takes_loras:
                raise KilnError(
                    f"The {origin.part} of {origin.family.name} takes no LoRAs. Give them to another engine."
                )
            if any(target.has_twin for target in origin.family.loras if target.part == origin.part):
                asked = [lora._replace(part=lora.part or origin.part) for lora in asked]
            found = [[origin.lora(file, lora) for file in origin.locate(lora.source)] for lora in asked]
            merge = MergeLoras([lora for files in found for lora in files], origin.part, origin.ignored)
            merged = merge.apply(self.state.contents(origin.unmerged)).named
            for lora in merge.loras:
                if lora.has_effect:
                    origin.require_built_in(lora)
            changed = {name: tensor for name, tensor in merged.items() if not isinstance(tensor, Held)}
            change({self: self.state._replace(with_own_loras=changed)})
            for files in found:
                if not any(origin.part in lora.parts() for lora in files):
                    progress.warn(f"{files[0].location} has no keys for the {origin.part}, and so does not change it.")


def change(states: Mapping[LiveWeights, State]) -> None:
    """Brings some engines into new states together."""
    changes = []
    for live, state in states.items():
        tensors = state.tensors()
        try:
            changes.append(StagedWeights(live.bound, state.file, tensors))
        except (memo.ChangedWhileRead, FileNotFoundError):
            state.origin.require_checkpoint()
            raise
    commit(changes)
    for live, state in states.items():
        live.state = state

"""Implements an engine's `set_weights` and `set_loras`."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.config.load import working_folder
from modelkiln.config.settings import LoraSettings
from modelkiln.config.table import Table
from modelkiln.config.weights import read_loras
from modelkiln.errors import KilnError
from modelkiln.live import origins
from modelkiln.live.changes import Change, commit, held_tensors, unread
from modelkiln.live.embeddings import require_built_in
from modelkiln.live.origins import Origin
from modelkiln.live.project import reported
from modelkiln.quantize.expressions import slots_of
from modelkiln.runtime import bundles
from modelkiln.runtime.engine import Engine
from modelkiln.runtime.weights import BoundWeights, WeightsFile
from modelkiln.sources.parts import Contents
from modelkiln.sources.trees import Location
from modelkiln.stages.weights import with_loras
from modelkiln.store import memo
from modelkiln.util import progress
from modelkiln.weights.expression import Held, Tensor
from modelkiln.weights.loras import Lora


class State(NamedTuple):
    """Says what an engine's weights are made of. Each of the last two is merged into what comes before it."""

    file: WeightsFile
    origin: Origin
    with_own_loras: Mapping[str, Tensor] = {}
    """These are the tensors that `set_loras` has changed."""
    adapters: Sequence[tuple[Location, LoraSettings]] = ()
    """These are the LoRAs that a pipeline's `load_lora_weights` has added."""

    def merged(self, loras: Sequence[Lora], changed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns every tensor, with LoRAs merged into the file's own and those that are `changed` already."""
        named = {**held_tensors(self.file), **self._floats(), **changed}
        return named | with_loras(loras, self.origin.part, Contents(named, {}, self.origin.safe_to_ignore))

    def _floats(self) -> dict[str, Tensor]:
        """Returns what the quantized weights were made from. A bundle has only their shapes."""
        return {
            layer.weight: self.origin.floats.get(layer.weight) or unread(self.file, layer.weight, layer.shape)
            for layer in self.file.quantized.layers
        }

    def quantized(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Quantizes the layers that differ from the file's. A LoRA added to the codes would be rounded away."""
        found, floats, held = dict(tensors), self._floats(), held_tensors(self.file)
        for layer in self.file.quantized.layers:
            if tensors[layer.weight].digest == floats[layer.weight].digest:
                found[layer.weight] = held[layer.weight]
            elif self.origin.floats:
                found |= slots_of(layer, tensors)
            else:
                raise KilnError(
                    f"A LoRA is merged before {self.origin.artifact} is quantized, and a bundle has no float weights. "
                    "Give a model those `loras`, bundle it with `include`, and call set_weights with its name."
                )
        return found


def _read(loras: Sequence[Any]) -> Sequence[LoraSettings]:
    fields = ("source", "scale", "text_scale")
    if not isinstance(loras, list | tuple) or any(
        isinstance(each, list | tuple) and not 0 < len(each) <= len(fields) for each in loras
    ):
        raise KilnError('set_loras takes a list of sources with their scales, such as [("ink.safetensors", 0.8)].')
    tables = [dict(zip(fields, each, strict=False)) if isinstance(each, list | tuple) else each for each in loras]
    return read_loras(Table({"loras": tables}, "set_loras", working_folder()))


class LiveWeights:
    """Changes the weights of one engine. It implements `Changer`."""

    def __init__(self, bound: BoundWeights, origin: Origin) -> None:
        self.bound, self.state = bound, State(bound.file, origin)
        self._loaded_by = origin.call

    def set_weights(
        self, model: str | None, bundle: str | os.PathLike[str] | None, build: bool | None, settings: Mapping[str, Any]
    ) -> None:
        now = self.state.origin if build is None else self.state.origin._replace(may_build=build)
        with reported():
            if bundle is None:
                found = origins.from_project(now, self.bound, origins.next_call(self._loaded_by, now, model, settings))
            elif settings:
                raise KilnError(
                    f"A bundle is already built, so {', '.join(settings)} cannot apply. Leave settings out."
                )
            else:
                find = partial(origins.from_bundle, now, self.bound)
                found = bundles.read(Path(bundle).expanduser(), now.included_model if model is None else model, find)
            change({self: State(*found, adapters=self.state.adapters)})

    def set_loras(self, loras: Sequence[Any]) -> None:
        origin = self.state.origin
        with reported():
            asked = _read(loras)
            if asked and not origin.takes_loras:
                raise KilnError(
                    f"The {origin.part} of {origin.family.name} takes no LoRAs. Give them to another engine."
                )
            if any(each.has_twin for each in origin.family.loras if each.part == origin.part):
                asked = [each._replace(part=each.part or origin.part) for each in asked]
            found = [[origin.lora(file, each) for file in origin.locate(each.source)] for each in asked]
            merged = self.state.merged([lora for files in found for lora in files], origin.unmerged)
            for lora in (lora for files in found for lora in files if lora.has_effect):
                require_built_in(lora, origin.embedding_files)
            changed = {name: each for name, each in merged.items() if not isinstance(each, Held)}
            change({self: self.state._replace(with_own_loras=changed)})
            for files in found:
                if not any(origin.part in lora.parts() for lora in files):
                    progress.warn(f"{files[0].location} has no keys for the {origin.part}, and so does not change it.")


def change(states: Mapping[LiveWeights, State]) -> None:
    """Brings some engines into new states together."""
    changes = []
    for live, state in states.items():
        tensors = state.merged([state.origin.lora(*each) for each in state.adapters], state.with_own_loras)
        try:
            changes.append(Change(live.bound, state.file, state.quantized(tensors)))
        except (memo.ChangedWhileRead, FileNotFoundError):
            state.origin.require_checkpoint()
            raise
    commit(changes)
    for live, state in states.items():
        live.state = state


def make_changeable(engine: Engine, origin: Callable[[], Origin]) -> Engine:
    """Lets an engine take new weights, if it takes them at run time."""
    if engine.bound:
        engine.changer = LiveWeights(engine.bound, origin())
    return engine

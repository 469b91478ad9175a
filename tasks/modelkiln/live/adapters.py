"""Gives a pipeline of engines the LoRA methods of diffusers, which here merge into the engines' runtime weights."""

import itertools
import os
import posixpath
import reprlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch

from modelkiln.config.load import working_folder
from modelkiln.config.settings import LoraSettings, Source
from modelkiln.config.table import Table
from modelkiln.errors import KilnError, suggest
from modelkiln.live import reported
from modelkiln.live.origins import Origin
from modelkiln.live.weights import LiveWeights, change
from modelkiln.runtime.assembly import Assembly
from modelkiln.sources.trees import Location, Tree
from modelkiln.store import copies
from modelkiln.store.files import require_file
from modelkiln.util import values
from modelkiln.util.arrays import is_tensor
from modelkiln.util.wording import count

_MERGE_THEM = "With loras=…, modelkiln.pipeline() merges LoRAs as it builds."
Scales = Mapping[str, Mapping[str, float]]
"""Gives, for each part, its active adapters with their scales."""


class _Copy(Tree):
    """Holds a copy of an adapter's files, as diffusers lets the originals go once they are loaded."""

    def __init__(self, original: str) -> None:
        self._original, self._folder = original, tempfile.TemporaryDirectory(prefix="modelkiln-")
        super().__init__(Path(self._folder.name))

    def label(self, relative: str) -> str:
        return self._original


class _Adapter(NamedTuple):
    source: Source
    files: Sequence[Location]
    parts: Sequence[str]
    twin: str | None


def _saved(tensors: Mapping[str, Any]) -> Location:
    if not all(isinstance(name, str) and is_tensor(tensor) for name, tensor in tensors.items()):
        raise KilnError("A LoRA's state dict must give torch tensors by name. Give that, or the LoRA's file.")
    file = Location(_Copy("the state dict"), "lora.safetensors")
    on_host = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(on_host, file.path)
    return file


def _copied(location: Location, source: Source, origin: Origin) -> Location:
    # The name of its folder may say which part it is for.
    folder = Location(_Copy(str(location)), location.path.parent.name)
    folder.path.mkdir(exist_ok=True)
    for file in origin.lora(location, LoraSettings(source)).files:
        require_file(file)
        copies.clone(file, folder.path / file.name)
    return folder / location.path.name


def _scale(weight: Any) -> float:
    try:
        return 1.0 if weight is None else values.number(weight)
    except ValueError:
        raise KilnError(
            f"An adapter's weight is a number, or one for each part, and not {reprlib.repr(weight)}. "
            "Weights for single blocks are not supported."
        ) from None


class Adapters:
    """Holds a pipeline's adapters. Its public methods become the pipeline's."""

    def __init__(self, changers: Mapping[str, Callable[[], Any] | None], assembly: Assembly) -> None:
        self._engines: dict[str, LiveWeights] = {}
        self._obstacles: dict[str, str] = {}
        """This says why each of the other parts cannot change."""
        for name, member in assembly.networks.items():
            if changer := changers[name]:
                if changer().state.origin.takes_loras:
                    self._engines[member.part] = changer()
            elif why := member.built.why_not_run:
                self._obstacles[member.part] = f"its engine cannot run here, as {why}. {_MERGE_THEM}"
            else:
                why = "its engine has embedded weights. Set runtime_weights = true."
                self._obstacles[member.part] = f"{why} {_MERGE_THEM}"
        self._loaded: Mapping[str, _Adapter] = {}
        self._scales: Scales = {part: {} for part in self._engines}
        self._is_enabled = True

    def _apply(self, loaded: Mapping[str, _Adapter], scales: Scales, is_enabled: bool) -> None:
        states = {}
        for part, live in self._engines.items():
            # A scale of 0 changes nothing, and still has every key checked.
            adapters = [
                (file, LoraSettings(loaded[name].source, scale if is_enabled else 0.0, part=loaded[name].twin))
                for name, scale in scales[part].items()
                if part in loaded[name].parts
                for file in loaded[name].files
            ]
            states[live] = live.state._replace(adapters=adapters)
        try:
            with reported():
                change(states)
        except KilnError as error:
            message = str(error)
            for copy in (file for adapter in loaded.values() for file in adapter.files):
                message = message.replace(str(copy.path), str(copy))
            raise KilnError(message) from None
        self._loaded, self._scales, self._is_enabled = loaded, scales, is_enabled

    def _known(self, names: str | Sequence[str]) -> list[str]:
        listed = [names] if isinstance(names, str) else list(names)
        for name in listed:
            if name not in self._loaded:
                hint = suggest(str(name), self._loaded) or "Call load_lora_weights first."
                raise KilnError(f"The pipeline has no adapter {name!r}. {hint}")
        return listed

    def _read(self, given: Any, within: Mapping[str, Any], others: Mapping[str, Any]) -> _Adapter:
        if not self._engines:
            why = next(iter(self._obstacles.values()), "none of its parts takes one. Leave it out.")
            raise KilnError(f"This pipeline cannot load a LoRA: {why}")
        origin = next(iter(self._engines.values())).state.origin
        # As in diffusers, an adapter goes into the first of two like parts, unless an argument names the second.
        twins = [target.part for target in origin.family.loras if target.has_twin]
        choices = {f"load_into_{part}": part for part in twins[1:]}
        if unknown := next((name for name in others if name not in choices), None):
            raise KilnError(f"`{unknown}` can have no effect on a LoRA that goes into engines. Leave it out.")
        twin = next((part for name, part in choices.items() if others.get(name)), twins[0] if twins else None)
        if isinstance(given, Mapping):
            if within:
                raise KilnError(f"{next(iter(within))} can have no effect on a state dict. Leave it out.")
            source, files = Source("", working_folder()), [_saved(given)]
        else:
            source = Table({"LoRA": {"source": given, **within}}, "load_lora_weights", working_folder()).source("LoRA")
            files = [_copied(file, source, origin) for file in origin.locate(source)]
        loras = [origin.lora(file, LoraSettings(source, part=twin)) for file in files]
        parts = [part for lora in loras for part in lora.parts()]
        if fixed := next((part for part in parts if part not in self._engines), None):
            raise KilnError(
                f"{files[0]} changes the {fixed}, and {self._obstacles.get(fixed, 'the pipeline has none.')}"
            )
        for lora in loras:
            origin.require_built_in(lora)
        return _Adapter(source, files, parts, twin)

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        *,
        weight_name: str | None = None,
        subfolder: str | None = None,
        revision: str | None = None,
        **others: Any,
    ) -> None:
        unused = (f"default_{n}" for n in itertools.count(len(self._loaded)))
        name = adapter_name or next(candidate for candidate in unused if candidate not in self._loaded)
        if hotswap:
            self._known(name)
        elif name in self._loaded:
            raise KilnError(f"The adapter name {name!r} is in use. Choose another, or give hotswap=True.")
        inside = posixpath.join(*map(os.fspath, filter(None, (subfolder, weight_name))), "").rstrip("/")
        within = {key: value for key, value in (("subfolder", inside), ("revision", revision)) if value}
        with reported():
            adapter = self._read(pretrained_model_name_or_path_or_dict, within, others)
        scales = dict(self._scales)
        for part in adapter.parts:
            if not hotswap:  # As in diffusers, it becomes the only active one there.
                scales[part] = {name: 1.0}
            elif name in self.get_active_adapters():
                scales[part] = {**scales[part], name: scales[part].get(name, 1.0)}
        self._apply({**self._loaded, name: adapter}, scales, self._is_enabled)

    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Any = None) -> None:
        names = self._known(adapter_names)
        weights = adapter_weights if isinstance(adapter_weights, list | tuple) else [adapter_weights] * len(names)
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise KilnError(f"The adapter {twice!r} is named more than once. Name it once.")
        if len(weights) != len(names):
            given = f"{count(len(weights), 'weight')} for {count(len(names), 'adapter')}"
            raise KilnError(f"set_adapters was given {given}. Give one for each, or one number for all.")
        scales: dict[str, dict[str, float]] = {part: {} for part in self._engines}
        for name, weight in zip(names, weights, strict=True):
            by_part = weight if isinstance(weight, dict) else dict.fromkeys(self._loaded[name].parts, weight)
            if idle := next((part for part in by_part if part not in self._loaded[name].parts), None):
                raise KilnError(f"The adapter {name!r} has no keys for {idle!r}. Leave that weight out.")
            for part in scales:
                scales[part][name] = _scale(by_part.get(part))
        self._apply(self._loaded, scales, self._is_enabled)

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        gone = self._known(adapter_names)
        loaded = {name: adapter for name, adapter in self._loaded.items() if name not in gone}
        scales = {part: {name: own[name] for name in own if name in loaded} for part, own in self._scales.items()}
        self._apply(loaded, scales, self._is_enabled)

    def unload_lora_weights(self) -> None:
        self._apply({}, {part: {} for part in self._engines}, True)

    def enable_lora(self) -> None:
        self._apply(self._loaded, self._scales, True)

    def disable_lora(self) -> None:
        self._apply(self._loaded, self._scales, False)

    def get_active_adapters(self) -> list[str]:
        return list(dict.fromkeys(name for own in self._scales.values() for name in own))

    def get_list_adapters(self) -> dict[str, list[str]]:
        loaded = self._loaded.items()
        found = {part: [name for name, adapter in loaded if part in adapter.parts] for part in self._engines}
        return {part: names for part, names in found.items() if names}

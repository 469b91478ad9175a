"""Merges a LoRA file, of any of the forms that go by that name, into the expressions of one part's tensors."""

import fnmatch
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln.config.settings import LoraSettings
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.files import Config, LoraTarget
from modelkiln.models.loras import LayerNames
from modelkiln.models.spec import Family
from modelkiln.sources import folder
from modelkiln.sources.parts import Contents
from modelkiln.sources.trees import Location
from modelkiln.store import code, digests, memo
from modelkiln.store.files import read_json
from modelkiln.util import progress
from modelkiln.util.wording import count, shortened
from modelkiln.weights.expression import Tensor
from modelkiln.weights.formats.index import header_of, readers_version
from modelkiln.weights.loras import keys, peft
from modelkiln.weights.loras.layers import Layers, LoraLayer, Stray, read_layers
from modelkiln.weights.loras.merging import Merge, is_among
from modelkiln.weights.selection import how_to_ignore

SAVED_AS = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors", "pytorch_lora_weights.bin")
# diffusers loads tensors in these roles. It leaves a `dora_scale` out, with no more than a warning.
_PLAIN_ROLES = {"down", "up", "alpha", "up_bias", "lora_magnitude_vector"}


def files_in(location: Location) -> list[Location]:
    """Returns a LoRA's file, or for a folder in which PEFT has saved each part by itself, the file of each."""
    names = location.names()
    if saved := next((name for name in SAVED_AS if name in names), None):
        return [location / saved]
    parts = [location / name for name in registry().parts if name in names and peft.CONFIG in (location / name).names()]
    if not (parts or location.is_file() or folder.weight_files(location)):
        raise KilnError(f"{location} holds no LoRA. {folder.pattern_hint(location) or 'Name its file, or its folder.'}")
    if parts and not folder.weight_files(location):
        return [folder.sole_file(part) for part in parts]
    return [folder.sole_file(location)]


def _all_match(patterns: Sequence[str], names: Sequence[str]) -> bool:
    return all(any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns) for name in names)


class Lora:
    """Holds one LoRA file with its settings, and reads its layers when they are first needed."""

    def __init__(
        self, location: Location, settings: LoraSettings, family: Family, config_of: Callable[[str], Config]
    ) -> None:
        """`config_of` gives the config of any part of the model, and nothing for one that it lacks."""
        self.location, self.settings, self._family, self._config_of = location, settings, family, config_of
        self.files = [location.path]
        self._known: dict[memo.Stamp | None, Layers] = {}
        self._has_left_out = False
        self.is_peft_folder = self.files[0].stem == "adapter_model" and peft.CONFIG in location.parent.names()
        if self.is_peft_folder:
            self.files.append(location.path.with_name(peft.CONFIG))

    def _target(self, part: str) -> LoraTarget:
        return next(target for target in self._family.loras if target.part == part)

    def scale(self, part: str) -> float:
        own = self.settings.text_scale if self._target(part).reads_text else None
        return self.settings.scale if own is None else own

    @property
    def has_effect(self) -> bool:
        return bool(self.settings.scale or self.settings.text_scale)

    def key(self) -> object:
        """Returns all that `merged` depends on besides the content of its `files`, which must be on the disk."""
        self.location.tree.require(self.files, self.location)
        targets = self._family.loras
        declared = [[field for field in target if not callable(field)] for target in targets]
        # A `LayerNames` counts by its tables, and a function by the code of its file.
        callables = [
            field
            for target in targets
            for field in (target.modules, target.is_swapped, target.spare, target.cure_for_misfit)
        ]
        tables = [vars(field) for field in callables if isinstance(field, LayerNames)]
        declared_in = sorted({Path(inspect.getfile(field)) for field in callables if not isinstance(field, LayerNames)})
        version = code.digest("weights/loras/*.py", "weights/selection.py", "models/loras.py", *declared_in)
        configs = [self._config_of(target.part) for target in targets]
        names = [file.parts[-2:] for file in self.files]
        return [self.settings[1:], names, self._family.name, declared, tables, version, configs]

    def _read(self) -> Layers:
        self.location.tree.require(self.files, self.location)
        if (stamp := memo.stamp_if_present(self.files[0])) not in self._known:
            self._known[stamp] = read_layers(self.location, self._family, self._config_of, self.settings.part)
        return self._known[stamp]

    def _layers(self, part: str) -> Sequence[LoraLayer]:
        return self._read().by_part.get(part, [])

    def parts(self) -> list[str]:
        """Returns the parts that the LoRA has keys for."""

        def read(_: Path) -> list[str]:
            return [target.part for target in self._family.loras if self._layers(target.part)]

        # A bundle asks this of every customer's LoRA, even when it has nothing to do.
        version = digests.of_json([self.key(), readers_version()])
        return memo.remembered(self.files[0], "parts", read, self.files[1:], version=version)

    def is_for_twin_of(self, part: str) -> bool:
        """Says whether the LoRA is for another part than this one, though its keys would fit."""
        return self._target(part).has_twin and part not in self.parts()

    def changes_text(self) -> bool:
        return any(self._target(part).reads_text for part in self.parts())

    def _metadata_alpha(self, part: str) -> str | None:
        if not self._target(part).reads_metadata_alpha or self.is_peft_folder:
            return None
        metadata = header_of(self.files[0]).metadata
        has_own = "lora_adapter_metadata" in metadata or any("alpha" in layer.tensors for layer in self._layers(part))
        return None if has_own else metadata.get("alpha")

    def _stated_for(self, part: str) -> dict[str, Any]:
        """Returns a part's settings from diffusers' metadata, which may have them under another name for the part."""
        by_prefix: dict[str, dict[str, Any]] = {}
        for key, value in json.loads(header_of(self.files[0]).metadata.get("lora_adapter_metadata", "{}")).items():
            prefix, _, name = key.rpartition(".")
            by_prefix.setdefault(prefix, {})[name] = value
        prefix = next(iter(by_prefix)) if len(by_prefix) == len(self.parts()) == 1 else part
        return by_prefix.get("", {}) | by_prefix.get(prefix, {})

    def _peft_settings(self, part: str) -> peft.AdapterConfig:
        try:
            if self.is_peft_folder:
                return peft.AdapterConfig(read_json(self.files[1]))
            if alpha := self._metadata_alpha(part):
                return peft.AdapterConfig({"lora_alpha": float(alpha)})
            return peft.AdapterConfig(self._stated_for(part))
        except (ValueError, TypeError, AttributeError, RecursionError, re.error) as error:
            raise KilnError(
                f"The PEFT settings of {self.location} are damaged ({shortened(str(error))}). Save the LoRA again."
            ) from None

    def is_for_the_libraries(self, part: str) -> bool:
        """Says whether diffusers or PEFT, if it loads the file at all, makes the same of it as `merged` has."""
        if self._has_left_out:
            return False
        if self._peft_settings(part).subtracted:
            # PEFT scales the update and not what it has subtracted, which gives noise at any other scale.
            return self.is_peft_folder and self.scale(part) == 1
        if self._metadata_alpha(part):
            return False  # diffusers is given the tensors alone.
        roles = {role for layer in self._layers(part) for role in layer.tensors}
        return (self.is_peft_folder and roles.isdisjoint(keys.WHOLE)) or roles <= _PLAIN_ROLES

    def _leave_out(self, strays: Sequence[Stray], part: str, ignored: Sequence[str]) -> None:
        """Refuses keys that cannot be applied, unless they are `ignored` or known to be spare."""
        others = {*self._read().keys} - {key for stray in strays for key in stray.keys}
        if not others:
            raise KilnError(strays[0].message)
        strays = [stray for stray in strays if not (_all_match(ignored, stray.keys) or is_among(stray.module, ignored))]
        spare = self._target(part).spare(self._config_of(part))
        if wrong := [stray for stray in strays if not is_among(stray.module, spare)]:
            unused = [key for stray in wrong for key in stray.keys]
            raise KilnError(
                f"{wrong[0].message} To go without {count(len(unused), 'key')} of its {len(self._read().keys):,}, "
                f"set {how_to_ignore(unused, others, ignored)}."
            )
        if unused := [key for stray in strays for key in stray.keys]:
            progress.warn_once(
                f"{self.location} has {count(len(unused), 'key')} for layers that only other versions of "
                f"{self._family.name} have, such as {shortened(unused[0])}. Its other keys are applied."
            )
        self._has_left_out = True

    def merged(
        self, part: str, original: Contents, current: Mapping[str, Tensor], ignored: Sequence[str] = ()
    ) -> dict[str, Tensor]:
        """Returns each tensor that this LoRA changes. Earlier ones have made the `current` from the `original`."""
        changed, strays = dict[str, Tensor](), list[Stray]()
        if layers := self._layers(part):
            settings = self._peft_settings(part)
            if why := settings.why_unsupported():
                raise KilnError(f"{self.location} {why}")
            merge = Merge(self._target(part), self._config_of(part), original, current, self.scale(part), settings)
            # At any scale, every key is checked.
            changed, strays = merge.changed_by(layers, partial(_all_match, ignored))
        if strays := [*self._read().strays, *strays]:
            self._leave_out(strays, part, ignored)
        return changed if self.scale(part) else {}

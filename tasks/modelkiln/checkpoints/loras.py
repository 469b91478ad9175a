"""A LoRA file, as the updates that it makes to one part's tensors."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from modelkiln.checkpoints import folder, lora_names
from modelkiln.checkpoints.files import read_json
from modelkiln.checkpoints.index import header_of, stored_tensors
from modelkiln.checkpoints.tensors import FLOATS, ITEM_SIZES, Stored
from modelkiln.checkpoints.trees import Place
from modelkiln.errors import KilnError
from modelkiln.models.declaration import Config, Family
from modelkiln.progress import Say

PARTS = ("unet", "transformer", "text_encoder", "text_encoder_2")
_PEFT_CONFIG = "adapter_config.json"


class Update(NamedTuple):
    """A weight gains scale × alpha × up × down."""

    scale: float
    up: Stored
    down: Stored
    alpha: Stored | None

    @property
    def identity(self) -> list[Any]:
        return [self.scale, self.up.identity, self.down.identity, self.alpha and self.alpha.identity]


class Lora:
    def __init__(self, place: Place, scale: float, family: Family) -> None:
        self.place, self.scale, self._family = folder.sole_file(place), scale, family
        self.files = [self.place.path]
        self.is_peft_folder = self.place.path.stem == "adapter_model" and _PEFT_CONFIG in self.place.parent.names()
        if self.is_peft_folder:
            self.files.append(self.place.path.with_name(_PEFT_CONFIG))

    def is_awaited(self) -> bool:
        return self.place.tree.awaits(self.files)

    def fetch(self, say: Say) -> None:
        if self.is_awaited():
            self.place.tree.fetch(self.files, say)

    def _layers(self, part: str) -> dict[str, dict[str, tuple[str, Stored]]]:
        """Layer → role → the key and its tensor."""
        layers: dict[str, dict[str, tuple[str, Stored]]] = {}
        for name, tensor in stored_tensors(self.place.path).items():
            if (key := lora_names.parse(name)) is None:
                kinds = [kind for kind, marks in lora_names.KINDS.items() if any(mark in name for mark in marks)]
                what = f"belongs to {kinds[0]}, which is not supported" if kinds else "is not a key of a LoRA"
                raise KilnError(f"{name} in {self.place} {what}. Use a plain LoRA, or merge this one beforehand.")
            if key.part != lora_names.DENOISER and not self._family.has(key.part):
                raise self._stranger(name, f"is for a {key.part}, which {self._family.name} does not have")
            if key.part == (lora_names.DENOISER if part in ("unet", "transformer") else part):
                if key.role in layers.setdefault(key.layer, {}):
                    raise self._stranger(name, f"is for the same layer as {layers[key.layer][key.role][0]}")
                layers[key.layer][key.role] = (name, tensor)
        return layers

    def _stranger(self, key: str, why: str) -> KilnError:
        return KilnError(f"{key} in {self.place} {why}. Use a LoRA that was trained for this model's family.")

    def _peft_settings(self, part: str) -> dict[str, Any]:
        """PEFT keeps alpha out of the tensors: in a config beside them, or in the file's metadata."""
        if self.is_peft_folder:
            return read_json(self.files[1])
        stated = json.loads(header_of(self.place.path)["metadata"].get("lora_adapter_metadata", "{}"))
        return {key.removeprefix(f"{part}."): value for key, value in stated.items()}

    @staticmethod
    def _peft_factor(settings: Mapping[str, Any], module: str, rank: int) -> float:
        patterns = (settings.get("alpha_pattern") or {}).items()
        own = [
            alpha
            for pattern, alpha in patterns
            if re.fullmatch(rf"(.*\.)?({pattern})", f"text_model.{module}") or re.fullmatch(pattern, module)
        ]
        alpha = own[0] if own else settings.get("lora_alpha", rank)
        return float(alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))

    def updates(self, part: str, config: Config, tensors: Mapping[str, Stored]) -> dict[str, Update]:
        """By the name of the tensor that each changes."""
        try:
            return self._updates(part, config, tensors, self._peft_settings(part))
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise KilnError(f"The PEFT settings of {self.place} are damaged ({error}). Save the LoRA again.") from None

    def _updates(
        self, part: str, config: Config, tensors: Mapping[str, Stored], peft: Mapping[str, Any]
    ) -> dict[str, Update]:
        by_flat_name = {
            lora_names.flatten(name.removeprefix("text_model.").removesuffix(".weight")): name
            for name in tensors
            if name.endswith(".weight")
        }
        updates = {}
        for layer, roles in self._layers(part).items():
            key = (roles.get("down") or next(iter(roles.values())))[0]
            if "down" not in roles or "up" not in roles:
                raise KilnError(f"{key} in {self.place} lacks the other half of its pair. Download the LoRA again.")
            names = [by_flat_name.get(module, "") for module in lora_names.modules_for(layer, config)]
            if not all(names):
                raise self._stranger(key, f"matches no layer of the {part}")
            up, down, alpha = roles["up"][1], roles["down"][1], roles["alpha"][1] if "alpha" in roles else None
            shapes = [tensors[name].shape for name in names]
            if not _fits(up, down, alpha, shapes):
                raise self._stranger(
                    key, f"has shapes {up.shape} and {down.shape}, which do not fit {names[0]}, {shapes[0]}"
                )
            rank, start = down.shape[0], 0
            for name, (rows, *_) in zip(names, shapes, strict=True):
                ranges = (
                    [[rows // 2, rows], [0, rows // 2]]
                    if layer == lora_names.SWAPPED_HALVES
                    else [[start, start + rows]]
                )
                factor = 1 / rank if alpha else self._peft_factor(peft, name.removesuffix(".weight"), rank)
                updates[name] = Update(self.scale * factor, up.moved([rows, rank], [["rows", ranges]]), down, alpha)
                start += rows
        return updates if self.scale else {}


def _fits(up: Stored, down: Stored, alpha: Stored | None, shapes: list[Any]) -> bool:
    return (
        min(len(up.shape), len(down.shape), *map(len, shapes)) >= 2
        and up.dtype in FLOATS
        and down.dtype in FLOATS
        and up.shape[0] == sum(shape[0] for shape in shapes)
        and up.shape[1] == math.prod(up.shape[1:]) == down.shape[0] > 0
        and all(down.shape[1] == shape[1] and math.prod(down.shape[1:]) == math.prod(shape[1:]) for shape in shapes)
        and (alpha is None or (alpha.dtype in ITEM_SIZES and math.prod(alpha.shape) == 1))
    )

"""Reads a LoRA file as the updates that it makes to one part's tensors.

kohya writes underscores for dots, which cannot be undone, so layers are compared with all dots flattened.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.checkpoints import folder
from modelkiln.checkpoints.index import header_of, stored_tensors
from modelkiln.checkpoints.tensors import LowRank, Rows, Stored, Tensor
from modelkiln.checkpoints.trees import Location
from modelkiln.dtypes import DTYPES, FLOATS
from modelkiln.errors import KilnError
from modelkiln.models.spec import Config, Family, LoraTarget
from modelkiln.store.files import read_json

_PEFT_CONFIG = "adapter_config.json"
_KEY = re.compile(
    r"(?P<layer>.+?)("
    r"[._](lora|lora_linear_layer)[._](?P<role>down|up|A|B)(\.[\w-]+)?\.weight"
    r"|\.(?P<alpha>alpha))"
)
_KINDS = {
    "DoRA": ("dora_scale", "magnitude"),
    "LoHa": ("hada_",),
    "LoKr": ("lokr_",),
    "a Tucker decomposition": ("lora_mid",),
    "OFT": ("oft_",),
    "a plain difference": (".diff",),
    "a LoRA with biases": (".bias",),
}


class Key(NamedTuple):
    """Says what a tensor of a LoRA is for. Its role is down, up or alpha."""

    target: LoraTarget
    layer: str
    role: str


def _flatten(name: str) -> str:
    return name.replace(".", "_")


def parse(key: str, targets: Sequence[LoraTarget]) -> Key | None:
    """Reads a key in kohya's, diffusers' or PEFT's spelling."""
    if not (match := _KEY.fullmatch(key)):
        return None
    role = match["alpha"] or {"A": "down", "B": "up"}.get(match["role"], match["role"])
    layer = _flatten(match["layer"].removeprefix("base_model.model."))
    layer = re.sub(r"_to_out$", "_to_out_0", layer.replace("_processor_", "_"))
    for target in targets:
        if match["layer"].removeprefix("base_model.model.").startswith(f"{target.part}."):
            return Key(target, layer.removeprefix(f"{target.part}_"), role)
    for target in targets:
        for prefix in target.prefixes:
            if layer.startswith(prefix):
                return Key(target, layer.removeprefix(prefix), role)
    return next((Key(target, layer, role) for target in targets if layer.startswith(target.bare)), None)


class Lora:
    def __init__(self, location: Location, scale: float, family: Family) -> None:
        self.location, self.scale, self._family = folder.sole_file(location), scale, family
        self.files = [self.location.path]
        self.is_peft_folder = self.files[0].stem == "adapter_model" and _PEFT_CONFIG in self.location.parent.names()
        if self.is_peft_folder:
            self.files.append(self.location.path.with_name(_PEFT_CONFIG))

    def _layers(self, part: str) -> dict[str, dict[str, tuple[str, Stored]]]:
        """Returns each key of this part with its tensor, by layer and role."""
        layers: dict[str, dict[str, tuple[str, Stored]]] = {}
        parts = self._family.parts
        for name, tensor in stored_tensors(self.location.path).items():
            if (key := parse(name, self._family.loras)) is None:
                kinds = [kind for kind, marks in _KINDS.items() if any(mark in name for mark in marks)]
                what = f"belongs to {kinds[0]}, which is not supported" if kinds else "is not a key of a LoRA"
                raise KilnError(f"{name} in {self.location} {what}. Use a plain LoRA, or merge this one beforehand.")
            if key.target.part not in parts:
                raise self._stranger(name, f"is for a {key.target.part}, which {self._family.name} does not have")
            if key.target.part == part:
                if key.role in layers.setdefault(key.layer, {}):
                    raise self._stranger(name, f"is for the same layer as {layers[key.layer][key.role][0]}")
                layers[key.layer][key.role] = (name, tensor)
        return layers

    def _stranger(self, key: str, why: str) -> KilnError:
        return KilnError(f"{key} in {self.location} {why}. Use a LoRA that was trained for this model's family.")

    def _peft_settings(self, part: str) -> dict[str, Any]:
        """Reads the alphas that PEFT keeps in a config beside the tensors, or in the file's metadata."""
        if self.is_peft_folder:
            return read_json(self.files[1])
        stated = json.loads(header_of(self.location.path).metadata.get("lora_adapter_metadata", "{}"))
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

    def updates(self, part: str, config: Config, tensors: Mapping[str, Tensor]) -> dict[str, LowRank]:
        """Returns each update under the name of the tensor that it changes."""
        self.location.tree.require(self.files, self.location)
        target = next(each for each in self._family.loras if each.part == part)
        try:
            return self._updates(target, config, tensors, self._peft_settings(part))
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise KilnError(
                f"The PEFT settings of {self.location} are damaged ({error}). Save the LoRA again."
            ) from None

    def _updates(
        self, target: LoraTarget, config: Config, tensors: Mapping[str, Tensor], peft: Mapping[str, Any]
    ) -> dict[str, LowRank]:
        by_flat_name = {
            _flatten(name.removeprefix("text_model.").removesuffix(".weight")): name
            for name in tensors
            if name.endswith(".weight")
        }
        updates = {}
        for layer, roles in self._layers(target.part).items():
            key = (roles.get("down") or next(iter(roles.values())))[0]
            if "down" not in roles or "up" not in roles:
                raise KilnError(f"{key} in {self.location} lacks the other half of its pair. Download the LoRA again.")
            names = [by_flat_name.get(module, "") for module in target.modules(layer, config)]
            if not all(names):
                raise self._stranger(key, f"matches no layer of the {target.part}")
            up, down, alpha = roles["up"][1], roles["down"][1], roles["alpha"][1] if "alpha" in roles else None
            shapes = [tensors[name].shape for name in names]
            if not _fits(up, down, alpha, shapes):
                raise self._stranger(
                    key, f"has shapes {up.shape} and {down.shape}, which do not fit {names[0]}, {shapes[0]}"
                )
            rank, start = down.shape[0], 0
            for name, (rows, *_) in zip(names, shapes, strict=True):
                if name in updates:
                    raise self._stranger(key, f"changes {name}, as another of its keys does")
                ranges = [[rows // 2, rows], [0, rows // 2]] if layer in target.swapped else [[start, start + rows]]
                factor = 1 / rank if alpha else self._peft_factor(peft, name.removesuffix(".weight"), rank)
                updates[name] = LowRank(self.scale * factor, alpha, Rows(up, ranges), down)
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
        and (alpha is None or (alpha.dtype in DTYPES and math.prod(alpha.shape) == 1))
    )

"""Loads a component in PyTorch, in fp32, and gives it its LoRAs, all by the libraries' own code."""

import json
import re
from typing import Any

import torch

from modelkiln.checkpoints import loras
from modelkiln.checkpoints.index import header_of, stored_tensors
from modelkiln.checkpoints.parts import InFile, InFolder
from modelkiln.checkpoints.tensors import Stored
from modelkiln.errors import KilnError
from modelkiln.models import find_family, find_network
from modelkiln.models.custom import OwnArchitecture
from modelkiln.models.spec import Architecture, ModuleSpec
from modelkiln.requests import LoraFile, ReferenceSource
from modelkiln.workers.weights.evaluate import whole


def _tensor(stored: Stored) -> torch.Tensor:
    return torch.from_numpy(whole(stored).astype("float32"))


def _from_file(architecture: Architecture, source: InFile) -> Any:
    """Loads through the library's converter. Its single-file loader wants the network, and refuses many pickles."""
    from accelerate import init_empty_weights

    state = {name: _tensor(stored) for name, stored in source.tensors.items() if stored.length}
    state = source.convert(state, source.config) if source.convert else state
    for pattern, replacement in architecture.renames:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    with init_empty_weights(include_buffers=False):
        model = architecture.instantiate(source.config)
    unused = model.load_state_dict(state, strict=False, assign=True).unexpected_keys
    if unused and isinstance(architecture, OwnArchitecture):
        raise KilnError(f"{architecture.name} has no place for the weight {unused[0]}. Correct its `arguments`.")
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    return model


def _load(architecture: Architecture, source: InFolder | InFile) -> Any:
    if isinstance(source, InFile):
        return _from_file(architecture, source)
    options = {"variant": source.variant, "use_safetensors": not source.is_pickle, "dtype": torch.float32}
    return architecture.load().from_pretrained(str(source.folder), **options)


def _load_lora(model: Any, source: ReferenceSource, lora: LoraFile, name: str) -> bool:
    """Adds a LoRA as an adapter, and says whether it touches this part."""
    targets = find_family(source.family).loras
    tensors = {
        key: _tensor(tensor)
        for key, tensor in stored_tensors(lora.path).items()
        if (parsed := loras.parse(key, targets)) and parsed.target.part == source.part
    }
    if not tensors:
        return False
    if lora.is_peft_folder:
        import peft

        peft.PeftModel.from_pretrained(model, lora.path.parent, adapter_name=name)
    else:
        metadata = json.loads(header_of(lora.path).metadata.get("lora_adapter_metadata", "null"))
        next(each for each in targets if each.part == source.part).load(model, source.part, tensors, name, metadata)
    return True


class Reference:
    def __init__(self, module: ModuleSpec, source: ReferenceSource) -> None:
        self._network, self._options = find_network(module.network), module.options
        self.model = _load(self._network.architecture, source.weights)
        for part, architecture in self._network.attached.items():
            self.model.add_module(part, _load(architecture, source.attached[part]))
        self.model.eval()
        named = {f"lora{index}": lora for index, lora in enumerate(source.loras)}
        scales = {name: lora.scale for name, lora in named.items() if _load_lora(self.model, source, lora, name)}
        if scales:
            from diffusers.utils import set_weights_and_activate_adapters

            set_weights_and_activate_adapters(self.model, list(scales), list(scales.values()))

    def __call__(self, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad():
            return list(self._network.forward(self.model, **inputs, **self._options))

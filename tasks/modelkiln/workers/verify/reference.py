"""A component in PyTorch, in fp32, loaded and given its LoRAs by the libraries' own code."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from modelkiln.checkpoints import lora_names
from modelkiln.checkpoints.index import header_of, stored_tensors
from modelkiln.checkpoints.tensors import Stored
from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.models.custom import OwnArchitecture
from modelkiln.models.declaration import Architecture
from modelkiln.workers.weights.reading import whole


def _tensor(stored: Stored) -> torch.Tensor:
    return torch.from_numpy(whole(stored).astype("float32"))


def _from_folder(architecture: Architecture, folder: str, variant: str | None, is_pickle: bool) -> Any:
    return architecture.load().from_pretrained(
        folder, variant=variant, use_safetensors=not is_pickle, dtype=torch.float32
    )


def _from_file(architecture: Architecture, tensors: dict[str, Any], converter: str | None, config: Any) -> Any:
    """The libraries' single-file loaders want the network, and refuse what training leaves in a pickle."""
    from accelerate import init_empty_weights

    from modelkiln.workers.convert import CONVERTERS

    state = {name: _tensor(Stored(*stored)) for name, stored in tensors.items() if stored[4]}
    state = CONVERTERS[converter](state, config) if converter else state
    for pattern, replacement in architecture.renames:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    with init_empty_weights(include_buffers=False):
        model = architecture.instantiate(config)
    unused = model.load_state_dict(state, strict=False, assign=True).unexpected_keys
    if unused and isinstance(architecture, OwnArchitecture):
        raise KilnError(f"{architecture.name} has no place for the weight {unused[0]}. Correct its `arguments`.")
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    return model


def _load_lora(model: Any, part: str, file: Path, is_peft_folder: bool, name: str) -> bool:
    """Whether it touches this part."""
    import diffusers
    import peft

    wanted = lora_names.DENOISER if part in ("unet", "transformer") else part
    state = {
        key: _tensor(tensor)
        for key, tensor in stored_tensors(file).items()
        if (parsed := lora_names.parse(key)) and parsed.part == wanted
    }
    if not state:
        return False
    if is_peft_folder:
        peft.PeftModel.from_pretrained(model, file.parent, adapter_name=name)
        return True
    loader = diffusers.FluxPipeline if part == "transformer" else diffusers.StableDiffusionXLPipeline
    options = {"return_alphas": True} if part == "transformer" else {"unet_config": model.config}
    state, alphas = loader.lora_state_dict(state, **options)
    metadata = json.loads(header_of(file)["metadata"].get("lora_adapter_metadata", "null"))
    if wanted == lora_names.DENOISER:
        prefix = part if any(key.startswith(f"{part}.") for key in state) else None
        model.load_lora_adapter(state, prefix=prefix, network_alphas=alphas, adapter_name=name, metadata=metadata)
    else:
        loader.load_lora_into_text_encoder(state, alphas, model, prefix=part, adapter_name=name, metadata=metadata)
    return True


class Reference:
    def __init__(
        self, network: Any, part: str, weights: dict[str, Any], loras: list[Any], options: dict[str, Any]
    ) -> None:
        self._network, self._options = find_network(network), options
        self.model = (_from_folder if "folder" in weights else _from_file)(self._network.architecture, **weights).eval()
        scales = {
            f"lora{index}": scale
            for index, (file, is_peft_folder, scale) in enumerate(loras)
            if _load_lora(self.model, part, Path(file), is_peft_folder, f"lora{index}")
        }
        if scales:
            from diffusers.utils import set_weights_and_activate_adapters

            set_weights_and_activate_adapters(self.model, list(scales), list(scales.values()))

    def __call__(self, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad():
            return list(self._network.forward(self.model, **inputs, **self._options))

"""Loads a component in PyTorch, in fp32, gives it its LoRAs and calls it, all by the libraries' own code."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from modelkiln.checkpoints.parts import InFile, InFolder
from modelkiln.errors import KilnError
from modelkiln.models import find_family, find_network
from modelkiln.models.spec import Architecture, ModuleSpec, returning_by_name
from modelkiln.requests import LoraFile, ReferenceSource
from modelkiln.workers.verify.files import read_metadata, read_tensors


def _from_file(architecture: Architecture, source: InFile, scratch: Path) -> Any:
    """Converts with the library's converter and loads the result as a folder.

    diffusers' own loader of single files drops tensors of some parts, and knows others only at full size.
    """
    state = read_tensors(source.file, source.names and list(source.names.values()))
    state = {name: state[stored] for name, stored in source.names.items()} if source.names else state
    if not architecture.libraries:
        (model := architecture.instantiate(source.config)).float().load_state_dict(state, strict=False)
        return model
    state = source.convert(state, source.config) if source.convert else state
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        Path(name, "config.json").write_text(json.dumps(source.config), encoding="utf-8")
        stem = "model" if architecture.config_class else "diffusion_pytorch_model"
        copies = {key: state.pop(key).contiguous().clone() for key in list(state) if state[key] is not None}
        save_file(copies, Path(name, f"{stem}.safetensors"), {"format": "pt"})
        del copies
        return _load(architecture, InFolder(Path(name), None, False), scratch)


def _load(architecture: Architecture, source: InFolder | InFile, scratch: Path) -> Any:
    if isinstance(source, InFile):
        return _from_file(architecture, source, scratch)
    options = {"variant": source.variant, "use_safetensors": not source.is_pickle, "dtype": torch.float32}
    return returning_by_name(architecture.load().from_pretrained(str(source.folder), **options))


def _fits(model: Any, tensors: Mapping[str, Any]) -> bool:
    """Says whether an adapter whose keys name no part was made for this module."""
    widths = {name.removeprefix("text_model."): each.shape[1:2] for name, each in model.named_parameters()}
    pattern = r"(?:base_model\.model\.)?(?:text_model\.)?(.+?)(?:\.processor(\.to_\w+?))?[._]lora[._](?:A|down)\b.*"
    matches = ((re.fullmatch(pattern, key), tensor) for key, tensor in tensors.items())
    layers = ((match[1] + (match[2] or ""), tensor) for match, tensor in matches if match)
    return any(
        tensor.shape[1:2] in (widths.get(f"{layer}.weight"), widths.get(f"{layer}.base_layer.weight"))
        for layer, tensor in layers
    )


def _load_lora(model: Any, source: ReferenceSource, lora: LoraFile, name: str) -> None:
    """Hands the library the whole file, so that it is the library that decides which keys are this part's."""
    tensors, target = (
        read_tensors(lora.path),
        next(t for t in find_family(source.family).loras if t.part == source.part),
    )
    if lora.is_peft_folder:
        import peft

        if _fits(model, tensors):
            peft.PeftModel.from_pretrained(model, lora.path.parent, adapter_name=name)
        return
    metadata = json.loads(read_metadata(lora.path).get("lora_adapter_metadata", "null"))
    if _fits(model, tensors):
        tensors = {f"{source.part}.{key.removeprefix('base_model.model.')}": each for key, each in tensors.items()}
        metadata = metadata and {f"{source.part}.{key}": value for key, value in metadata.items()}
    target.load(model, source.part, tensors, name, metadata)


class Reference:
    def __init__(self, module: ModuleSpec, source: ReferenceSource, scratch: Path) -> None:
        self._network, self._module = find_network(module.network), module
        self.model = _load(self._network.architecture, source.weights, scratch)
        for part, architecture in self._network.attached.items():
            self.model.add_module(part, _load(architecture, source.attached[part], scratch))
        scales = {f"lora{index}": lora.scale for index, lora in enumerate(source.loras)}
        for name, lora in zip(scales, source.loras, strict=True):
            try:
                _load_lora(self.model, source, lora, name)
            except Exception as error:
                cause = " ".join(str(error).split())[:200]
                raise KilnError(
                    f"diffusers cannot load {lora.path} ({type(error).__name__}: {cause}), "
                    "so there is nothing to compare with. Verify without that LoRA."
                ) from error
        if scales:
            from diffusers.utils import set_weights_and_activate_adapters

            set_weights_and_activate_adapters(self.model, list(scales), list(scales.values()))
        self.model.eval()

    def __call__(self, inputs: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        network, arguments = self._network, {**inputs, **self._module.options}
        with torch.no_grad():
            if network.reference:
                return network.reference(self.model, **arguments)
            return dict(zip(self._module.signature.outputs, network.forward(self.model, **arguments), strict=True))

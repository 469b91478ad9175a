"""Gives a component in PyTorch its LoRAs and calls it, all by the libraries' own code."""

import json
import re
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from modelkiln.checking.comparison import Comparison, LoraFile, ReferenceSource
from modelkiln.checking.files import lacks_reader, read_metadata, read_tensors
from modelkiln.checking.loading import as_torch, load, shaped_like
from modelkiln.models import find_family, find_network, observed_families
from modelkiln.models.loras import by_own_names
from modelkiln.models.spec import ModuleSpec
from modelkiln.sources.parts import InFile
from modelkiln.util import progress
from modelkiln.util.modules import replace_tensors
from modelkiln.util.wildcards import matching
from modelkiln.weights.loras.keys import EMBEDDINGS

_OUR_MERGE = (
    "not checked: the merging of the weights, as neither diffusers nor PEFT loads these files whole. "
    "PyTorch was given modelkiln's result."
)
_OUR_READING = (
    "not checked: the reading of the quantized file, which diffusers loads only with comfy-kitchen. PyTorch was given "
    "modelkiln's result. To check that too, run: pip install comfy-kitchen"
)


def _fits(model: Any, tensors: Mapping[str, Any]) -> bool:
    """Says whether an adapter whose keys name no part was made for this module."""
    widths = {name.removeprefix("text_model."): weight.shape[1:2] for name, weight in model.named_parameters()}
    pattern = r"(?:base_model\.model\.)?(?:text_model\.)?(.+?)(?:\.processor(\.to_\w+?))?[._]lora[._](?:A|down)\b.*"
    matches = ((re.fullmatch(pattern, key), tensor) for key, tensor in tensors.items())
    shapes = [(match[1] + (match[2] or ""), tensor.shape[1:2]) for match, tensor in matches if match]
    return any(width == widths.get(layer + end) for layer, width in shapes for end in (".weight", ".base_layer.weight"))


def _load_lora(model: Any, source: ReferenceSource, lora: LoraFile, name: str) -> None:
    """Hands the library the whole file, so that it is the library that decides which keys are this part's."""
    tensors = {key: tensor for key, tensor in read_tensors([lora.path]).items() if not key.startswith(EMBEDDINGS)}
    declared = observed_families.of_denoiser(type(model).__name__)
    targets = (
        find_family(source.family).loras
        if source.family
        else [*(declared.loras if declared else ()), by_own_names(source.part)]
    )
    target = next(target for target in targets if target.part == source.part)
    if lora.is_peft_folder:
        import peft

        if _fits(model, tensors):
            peft.PeftModel.from_pretrained(model, lora.path.parent, adapter_name=name)
        return
    metadata = json.loads(read_metadata(lora.path).get("lora_adapter_metadata", "null"))
    if _fits(model, tensors):
        tensors = {f"{source.part}.{key.removeprefix('base_model.model.')}": tensor for key, tensor in tensors.items()}
        metadata = metadata and {f"{source.part}.{key}": value for key, value in metadata.items()}
    target.load(model, source.part, tensors, name, metadata)


def _with_loras(model: Any, source: ReferenceSource) -> bool:
    """Has the libraries add the LoRAs. Says whether they have found every layer that modelkiln has."""
    from diffusers.utils import set_weights_and_activate_adapters
    from peft.tuners.tuners_utils import BaseTunerLayer

    scales = {f"lora{index}": lora.scale for index, lora in enumerate(source.loras)}
    try:
        for name, lora in zip(scales, source.loras, strict=True):
            _load_lora(model, source, lora, name)
        set_weights_and_activate_adapters(model, list(scales), list(scales.values()))
    except Exception:
        traceback.print_exc()
        return False
    adapted = {name for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
    # A layer that only the library has adapted is a fault of modelkiln's, which the comparison will show.
    return not adapted < {name.rpartition(".")[0] for name in source.merged}


def _replace(model: Any, names: Collection[str], make: Callable[[str, Any], Any]) -> None:
    """Gives some parameters the values that a function makes of each one's name and old values."""

    def replaced(name: str, old: Any) -> Any:
        is_named = name in names and isinstance(old, torch.nn.Parameter)
        return torch.nn.Parameter(make(name, old), requires_grad=False) if is_named else old

    replace_tensors(model, replaced)


class Reference:
    """Holds the library's own model, and gives the results that a graph should give."""

    def __init__(self, module: ModuleSpec, source: ReferenceSource, scratch: Path) -> None:
        self._network, self._module, self._source = find_network(module.network), module, source
        self.model, is_ours = self._load(scratch), source.has_no_loader
        if source.loras and not is_ours and not _with_loras(self.model, source):
            self.model = None  # Two models may not fit in memory.
            self.model, is_ours = self._load(scratch), True
        self.unchecked = (
            [_OUR_READING] if isinstance(source.weights, InFile) and lacks_reader(source.weights.files) else []
        )
        """These lines say what a comparison with this model cannot show."""
        if is_ours and source.merged:
            self.unchecked.append(_OUR_MERGE)
            _replace(
                self.model,
                source.merged,
                lambda name, old: shaped_like(as_torch(source.merged[name], source.by_layer), old),
            )
        self.model.eval()

    def _load(self, scratch: Path) -> Any:
        by_layer = self._source.by_layer
        model = load(self._network.architecture, self._source.weights, scratch, by_layer)
        parameters, patterns = dict(model.named_parameters()), self._network.idle_weights(self._module.config)
        idle = {name for pattern in patterns for name in matching(parameters, pattern)}
        _replace(model, idle, lambda _, old: old.detach().nan_to_num(0, 0, 0))
        for part, architecture in self._network.attached.items():
            if isinstance(source := self._source.attached[part], InFile) and architecture.load_into:
                architecture.load_into(model, read_tensors(source.files))
            else:
                model.add_module(part, load(architecture, source, scratch, by_layer))
        return model

    def __call__(self, inputs: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        with torch.no_grad():
            return self._network.reference(self.model, self._module, inputs)

    def results(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes and gives NumPy arrays. The module gets copies, as it may change its inputs in place."""
        results = self({name: torch.tensor(values) for name, values in inputs.items()})
        return {name: result.numpy() for name, result in results.items()}


def results_of(asked: Comparison, calls: Sequence[Mapping[str, Any]], scratch: Path) -> tuple[list[Any], list[str]]:
    """Returns the library's results for some calls, and what a comparison with them leaves unchecked."""
    progress.phase("running PyTorch" + (", a layer at a time" if asked.reference.value.by_layer else ""))
    reference = Reference(asked.module, asked.reference.value, scratch)
    return [reference.results(inputs) for inputs in calls], reference.unchecked

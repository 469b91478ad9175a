"""Loads one part of a pipeline in PyTorch, in fp32, with its library's own loader and converter."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from modelkiln.checking.deferred import computed, deferred, widening_later
from modelkiln.checking.files import deferred_tensors, read_tensors
from modelkiln.models import observed_families
from modelkiln.models.spec import Architecture, returning_by_name
from modelkiln.sources.parts import InFile, InFolder
from modelkiln.weights.evaluate import whole
from modelkiln.weights.expression import Tensor, is_stored_form

_SHARD_BYTES = 10**9


def _unpadded(stored: Any, parameter: Any) -> Any:
    """Cuts off what a format in blocks has added to a matrix. `export` has refused any other misfit."""
    return stored[: parameter.shape[0], : parameter.shape[1]] if stored.ndim == parameter.ndim == 2 else stored


def shaped_like(stored: Any, parameter: Any) -> Any:
    return stored.reshape(parameter.shape) if is_stored_form(stored.shape, parameter.shape) else stored


def as_torch(tensor: Tensor, by_layer: bool) -> Any:
    """Returns the values that modelkiln computes for a tensor, in fp32."""

    def compute() -> Any:
        return torch.tensor(whole(tensor).astype("float32"))

    return deferred(torch.empty(list(tensor.shape), device="meta"), compute) if by_layer else compute()


def _save_shards(state: dict[str, Any], folder: Path, stem: str) -> None:
    """Writes tensors as the libraries do, and lets go of each shard's once that is written."""
    shards, size = [list[str]()], 0
    for name, tensor in state.items():
        if (size := size + tensor.nbytes) > _SHARD_BYTES:
            shards, size = [*shards, []], tensor.nbytes
        shards[-1].append(name)
    files = {f"{stem}-{number}.safetensors": names for number, names in enumerate(shards) if names}
    for file, names in files.items():
        save_file(
            {name: computed(state.pop(name)).contiguous().clone() for name in names}, folder / file, {"format": "pt"}
        )
    index = {"metadata": {}, "weight_map": {name: file for file, names in files.items() for name in names}}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")


def _from_file(architecture: Architecture, source: InFile, scratch: Path, by_layer: bool) -> Any:
    """Converts with the library's converter and loads the result as a folder.

    diffusers' own loader of single files drops tensors of some parts, and knows others only at full size.
    """
    names, files = source.names and list(source.names.values()), contextlib.ExitStack()
    state = deferred_tensors(source.files, names, files) if by_layer else read_tensors(source.files, names)
    state = {name: state[stored] for name, stored in source.names.items()} if source.names else state
    state |= {name: as_torch(tensor, by_layer) for name, tensor in source.restored.items()}
    state = source.convert(state, source.config) if source.convert else state
    state = {name: tensor for name, tensor in state.items() if tensor is not None}
    model = architecture.without_weights(source.config)
    for name, empty in model.state_dict().items():
        if name in state:
            state[name] = _unpadded(shaped_like(state[name], empty), empty)
    if not architecture.libraries or observed_families.variants_in(source.config):
        # A user's module may compute anything from its weights as it is made.
        model = model if by_layer and architecture.libraries else architecture.instantiate(source.config)
        model.float().load_state_dict(state, strict=False, assign=by_layer)
        return model
    # Windows keeps the file for as long as the model maps it.
    with files, tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
        Path(name, "config.json").write_text(json.dumps(source.config), encoding="utf-8")
        _save_shards(state, Path(name), "model" if architecture.config_class else "diffusion_pytorch_model")
        return load(architecture, InFolder(Path(name), None, False, {}), scratch, by_layer)


def load(architecture: Architecture, source: InFolder | InFile, scratch: Path, by_layer: bool) -> Any:
    if isinstance(source, InFile):
        return _from_file(architecture, source, scratch, by_layer)
    options = {"variant": source.variant, "use_safetensors": not source.is_pickle, "dtype": torch.float32}
    with widening_later() if by_layer else contextlib.nullcontext():
        model = architecture.load().from_pretrained(str(source.folder), **options, **source.overrides)
    return returning_by_name(model)

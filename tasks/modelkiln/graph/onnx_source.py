"""Reads somebody else's ONNX file, and gathers its weights, wherever they are, into one weights.pb."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from modelkiln.errors import KilnError
from modelkiln.store import open_files
from modelkiln.store.files import refuse_impostor
from modelkiln.store.keys import File
from modelkiln.store.layout import CHECKPOINT, CHECKPOINT_FORMAT, GRAPH, WEIGHTS
from modelkiln.util.dtypes import PRECISIONS

# Smaller tensors are mostly shapes and axes, which the optimizer must be able to read.
_LARGEST_INLINE = 256


def _load(source: Path) -> ir.Model:
    with open_files.open_shared(source) as file:
        refuse_impostor(source, file.read(256))
    try:
        model = ir.load(source, format="protobuf")
    except DecodeError:
        raise KilnError(f"{source} is truncated, or not an ONNX file. Download or export it again.") from None
    if not len(model.graph) or not model.opset_imports:
        raise KilnError(f"{source} holds no ONNX graph. Download or export it again.")
    for graph_pass in (
        common.InlinePass(),
        common.RemoveInitializersFromInputsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=False, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
    ):
        graph_pass(model)
    # Before version 4, every initializer had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    return model


def _external(source: Path, model: ir.Model) -> Iterator[tuple[ir.Value, ir.ExternalTensor]]:
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            location = PurePosixPath(str(tensor.location).replace("\\", "/"))
            if location.is_absolute() or ".." in location.parts:
                raise KilnError(
                    f"{source} points outside its folder, to {tensor.location}. Get it from a source that you trust."
                )
            yield value, tensor


def _lazily(file: Path, tensor: ir.ExternalTensor) -> ir.LazyTensor:
    """Reads a tensor on demand. onnx_ir would map the whole file, and refuses the links in the hub's cache."""

    def read() -> Any:
        with open_files.open_shared(file) as data:
            data.seek(tensor.offset or 0)
            raw = data.read(tensor.nbytes)
        proto = onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=raw)
        return ir.serde.deserialize_tensor(proto)

    if (tensor.offset or 0) + tensor.nbytes > file.stat().st_size:
        raise KilnError(f"{file} is truncated: {tensor.name} lies past its end. Download it again.")
    return ir.LazyTensor(read, tensor.dtype, tensor.shape, name=tensor.name)


def _precision(model: ir.Model) -> str | None:
    """Returns the precision that most of a model's weights have, or with none, that of its inputs."""
    known = {dtype.name: name for name, dtype in PRECISIONS.items()}
    counts = Counter[str]()
    for value in (*model.graph.initializers.values(), *model.graph.inputs):
        tensor = value.const_value
        dtype = value.dtype if tensor is None else tensor.dtype
        if dtype and dtype.is_floating_point():
            counts[dtype.numpy().name] += 1 if tensor is None else tensor.size
    return known.get(counts.most_common(1)[0][0]) if counts else None


def _dimensions(value: ir.Value) -> list[int | str | None]:
    return [dim if isinstance(dim, int) and dim >= 0 else getattr(dim, "value", None) for dim in value.shape or ()]


def describe(path: Path, folder: Path) -> None:
    """Writes down a file's inputs, data files, precision and size."""
    model = _load(path)
    tensors = [value.const_value for value in model.graph.initializers.values()]
    findings = {
        "inputs": {str(value.name): _dimensions(value) for value in model.graph.inputs},
        "files": sorted({str(tensor.location) for _, tensor in _external(path, model)}),
        "precision": _precision(model),
        "bytes": sum(tensor.nbytes for tensor in tensors if tensor is not None),
    }
    (folder / CHECKPOINT).write_text(json.dumps({"format": CHECKPOINT_FORMAT, **findings}), encoding="utf-8")


def gather(path: Path, data_files: Mapping[str, File], folder: Path) -> None:
    """Writes a file's graph, with all its weights in one weights.pb."""
    model = _load(path)
    for value, tensor in _external(path, model):
        value.const_value = _lazily(data_files[str(tensor.location)].path, tensor)
    ir.save(model, folder / GRAPH, external_data=WEIGHTS, size_threshold_bytes=_LARGEST_INLINE)
    (folder / WEIGHTS).touch()

"""Declares a network of an observed pipeline, from the record of the calls that the pipeline was seen to make."""

import operator
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import fronts, nesting
from modelkiln.models.call import Call
from modelkiln.models.dims import Axis, Input, Signature, Sizes
from modelkiln.models.library import LibraryArchitecture
from modelkiln.models.spec import Config, ModuleSpec, Network, ObservedCall, ObservedNetwork, Quantizing
from modelkiln.store import digests, open_files
from modelkiln.store.keys import Flat

TENSOR, SCALAR, COMPLEX, NUMBER, SIZE = "tensor", "scalar", "complex", "number", "size"
"""These are the kinds of a graph's inputs. A `SIZE` is the length of its input, which holds nothing."""
CODERS = {"decode": "decoder", "encode": "encoder"}
"""Each of these methods is a component of its own, whose name ends in that word."""
RESULT = "out"
"""The names of a graph's outputs begin with this."""
FAMILY_CODE = ("models/fronts.py", "models/observed_families/**/*.py")


def as_input(kind: str, value: Any) -> Any:
    """Returns the tensor that a graph takes for one of the library's arguments."""
    import torch

    if kind == SIZE:
        return torch.zeros(value, dtype=torch.int32)
    if kind == NUMBER:
        return torch.tensor([value])
    if kind == COMPLEX:
        return torch.view_as_real(value)
    return value.reshape(1) if kind == SCALAR else value


def _as_argument(kind: str, tensor: Any) -> Any:
    import torch

    if kind == SIZE:
        return tensor.shape[0]
    if kind == COMPLEX:
        return torch.view_as_complex(tensor.float())
    if kind == NUMBER and type(tensor) is torch.Tensor:
        return tensor.item()
    return tensor if kind == TENSOR else tensor[0]


def results_of(call: ObservedCall, module: Any, inputs: Mapping[str, Any]) -> nesting.Leaves:
    """Makes the library's call with a graph's inputs, and returns every tensor in its result."""
    for name, value in call.attributes.items():
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, value)
    for name, lender in call.borrowed.items():
        vars(module)[name] = getattr(getattr(module, lender), name)
    given = {name: _as_argument(call.inputs[name][0], tensor) for name, tensor in inputs.items()}
    arguments = nesting.rebuild(call.arguments, {**call.constants, **given}.__getitem__)
    if graph := fronts.graph_named(call.method):
        method = partial(graph, module)
    else:
        # Calling a module runs its hooks too.
        method = operator.attrgetter(re.sub(r"forward$", "__call__", call.method))(module)
    leaves: nesting.Leaves = {}
    nesting.describe(method(*arguments.pop("args", ()), **arguments), RESULT, leaves)
    return leaves


def _outputs(call: ObservedCall, module: Any, /, **inputs: Any) -> list[Any]:
    import torch

    leaves = results_of(call, module, inputs)
    return [
        torch.view_as_real(leaves[name]) if kind == COMPLEX else leaves[name] for name, kind in call.outputs.items()
    ]


def signature(call: ObservedCall) -> Signature:
    def dims(shape: Sequence[int | str]) -> tuple[int | Axis, ...]:
        return tuple(Axis(dim, "") if isinstance(dim, str) else dim for dim in shape)

    inputs = (Input(name, dims(shape), dtype) for name, (_, dtype, shape) in call.inputs.items())
    return Signature(tuple(inputs), tuple(call.outputs))


def stored_values(file: Path, keys: Mapping[str, str]) -> dict[str, Any]:
    """Returns the arrays that some inputs were seen with, given the digest of each."""
    import safetensors.numpy

    with open_files.open_shared(file) as opened:
        arrays = safetensors.numpy.load(opened.read())
    for key in keys.values():
        if key not in arrays or digest_of(arrays[key]) != key:
            raise KilnError(f"{file} is damaged. Delete it, and build again.")
    return {name: arrays[key] for name, key in keys.items()}


def digest_of(array: Any) -> str:
    return digests.of_json([str(array.dtype), array.shape, digests.of_bytes(array.tobytes())])


def _example(network: ObservedNetwork, name: str, random: Any, shape: list[int], _: Any, sizes: Sizes) -> Any:
    """Returns the values that an input was seen with at the nearest sizes, or noise if they came of other noise."""
    import numpy as np

    def distance(example: Mapping[str, Any]) -> int:
        return sum(size != sizes[axis] for axis, size in example["sizes"].items())

    keys = min(network.call.examples, key=distance)["values"]
    if name in keys:
        return np.resize(stored_values(network.values, {name: keys[name]})[name], shape)
    is_float = network.call.inputs[name][1] in (None, "float32")
    return random.standard_normal(shape) if is_float else np.ones(shape)


def module_of(network: ObservedNetwork, config: Config) -> ModuleSpec:
    lenders = {part: entry[2] for part, entry in network.facts.get("lenders", {}).items()}
    return ModuleSpec(network, config, lenders, signature(network.call), Flat())


def network(observed: ObservedNetwork) -> Network:
    call, facts = observed.call, observed.facts
    keep_float = facts.get("keep_float")
    return Network(
        observed.name,
        LibraryArchitecture.of(observed.library, observed.class_name),
        lambda *_: signature(call),
        Call(partial(_outputs, call)),
        attached={part: LibraryArchitecture.of(*entry[:2]) for part, entry in facts.get("lenders", {}).items()},
        keep_fp32=tuple(facts.get("keep_fp32", ())),
        keep_fp32_in_fp16=tuple(facts.get("keep_fp32_in_fp16", ())),
        quantizing=None if keep_float is None else Quantizing(tuple(keep_float), facts["is_denoiser"]),
        examples={name: partial(_example, observed, name) for name in call.inputs},
        host_weights=tuple(facts.get("host_weights", ())),
    )

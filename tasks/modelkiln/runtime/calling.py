"""Runs an engine on what a pipeline gives, which is fp32 and of any batch."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from modelkiln.errors import KilnError
from modelkiln.models import EXAMPLE_ARTIFACT, find_network
from modelkiln.models.dims import BATCH
from modelkiln.runtime.assembly import Built, Member
from modelkiln.runtime.engine import Engine
from modelkiln.util.arrays import numpy_dtype, to_torch


def _is_unset(value: Any) -> bool:
    # A LoRA's scale of 1 is how its engine was built.
    is_plain_scale = isinstance(value, dict) and value.keys() <= {"scale"} and value.get("scale", 1) == 1
    return value is None or value is False or is_plain_scale


def run_any_batch(engine: Engine, inputs: dict[str, Any], as_is: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """Runs a family's engine on a call's arguments, and refuses any that is not one of its inputs."""
    if extra := [name for name, value in inputs.items() if name not in engine.inputs and not _is_unset(value)]:
        raise KilnError(
            f"The pipeline gave {extra[0]}, for which {engine.path} has no input. Leave out what causes it. A hint "
            "needs a pipeline that was made with controlled=True, and an adapter must be among the model's settings."
        )
    if absent := [name for name in engine.inputs if inputs.get(name) is None]:
        raise KilnError(
            f"The pipeline gave no {absent[0]}, which {engine.path} needs. Give it in the call, or make the pipeline "
            "without the setting that added that input."
        )
    batched = [name for name, dims in engine.dims.items() if dims[:1] == [BATCH.name]]
    device, tensors = inputs[next(iter(engine.inputs))].device, {}
    for name, accepted in engine.inputs.items():
        tensor = torch.as_tensor(inputs[name]).to(device)
        tensors[name] = tensor.reshape(-1) if len(accepted.min) == 1 else tensor
    return run_in_batches(engine, tensors, batched, as_is)


def _in_pieces(engine: Engine, tensors: dict[str, Any], batched: Sequence[str]) -> dict[str, torch.Tensor]:
    """Splits a batch that is too large for the engine, and pads one that is too small."""
    accepted, pieces = engine.inputs[batched[0]], []
    count, fewest, most = len(tensors[batched[0]]), accepted.min[0] or 1, accepted.max[0]
    if not count:
        raise KilnError(
            "The pipeline gave an empty batch, as it does when `strength` leaves it no step. "
            "Raise `strength` or `num_inference_steps`."
        )
    for start in range(0, count, most or count):
        rows, feed = min(most or count, count - start), dict(tensors)
        for name in batched:
            piece = tensors[name].expand(count, *tensors[name].shape[1:])[start : start + rows]
            feed[name] = torch.cat([piece, *[piece[-1:]] * (fewest - rows)]) if rows < fewest else piece
        pieces.append({name: result[:rows] for name, result in engine(**feed).items()})
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]} if pieces[1:] else pieces[0]


def run_in_batches(
    engine: Engine, inputs: dict[str, Any], batched: Sequence[str], as_is: Collection[str] | None = None
) -> dict[str, torch.Tensor]:
    """Returns an engine's results in fp32, but for those to be left `as_is`: by default, all that are no floats."""
    tensors = {name: inputs[name].to(getattr(torch, accepted.dtype)) for name, accepted in engine.inputs.items()}
    results = _in_pieces(engine, tensors, batched) if batched else engine(**tensors)
    if as_is is None:
        as_is = [name for name, result in results.items() if not result.is_floating_point()]
    floats = {name: results[name].float() for name in engine.outputs if name not in as_is}
    # A sum is finite only if its terms are. One look at all of them waits for a GPU once.
    is_in_doubt = floats and not torch.stack([result.sum() for result in floats.values()]).isfinite().all()
    if is_in_doubt and (wrong := next((name for name, result in floats.items() if not result.isfinite().all()), None)):
        raise KilnError(
            f"{engine.path} gave values that are not finite (NaN or infinity) in {wrong}. To find the cause, run its "
            f"`verify` task in the project, as in: modelkiln verify:{EXAMPLE_ARTIFACT}"
        )
    return results | floats


class HostWeights:
    """Holds the few weights of a network that a pipeline computes with itself."""

    def __init__(self, engine: Engine, built: Built) -> None:
        self._engine, self._stored = engine, {}
        for region in built.host_weights:
            assert built.weights
            dtype, size = numpy_dtype(region.dtype), math.prod(region.shape)
            values = np.fromfile(built.weights.path, dtype, size, offset=region.offset)
            self._stored[region.name] = to_torch(values.reshape(region.shape), "cpu")

    def read(self, name: str) -> Any:
        """Returns a weight's current values, in fp32."""
        if read := self._engine.read_weight:
            return to_torch(read(name), self._engine.device).float()
        if name not in self._stored:
            raise KilnError(
                f"This call reads the weight {name}, which a bundle of the first release lacks. Bundle the model again."
            )
        return self._stored[name].float()


class Caller:
    """Runs an engine for a stand-in. It implements `RunEngine`."""

    def __init__(self, engine: Engine, member: Member, offered: dict[str, Callable[..., Any]]) -> None:
        self._engine, self.options, self.attached = engine, member.graph_options, member.attached
        self.inputs: Collection[str] = engine.inputs.keys()
        self.call = find_network(member.network).call_for([*engine.inputs, *engine.outputs])
        self._offered, self._weights = offered, HostWeights(engine, member.built)
        self._constants: tuple[object, dict[str, torch.Tensor]] | None = None

    def __call__(self, inputs: dict[str, Any], as_is: Collection[str] = ()) -> dict[str, Any]:
        return run_any_batch(self._engine, self.call.without_constants(inputs), as_is)

    def lengths(self, name: str) -> tuple[int, int | None]:
        return self._engine.inputs[name].min[1] or 1, self._engine.inputs[name].max[1]

    def zeros(self, name: str) -> Any:
        return torch.zeros([1, *(size or 1 for size in self._engine.sizes[0][name].min[1:])])

    def constant(self, name: str) -> Any:
        weights = self._engine.bound and dict(self._engine.bound.digests)
        if self._constants is None or self._constants[0] != weights:
            results = self({key: self.zeros(key).to(self._engine.device) for key in self.inputs})
            self._constants = weights, {key: result[0] for key, result in results.items() if result.ndim <= 2}
        return self._constants[1][name]

    def weight(self, name: str) -> Any:
        return self._weights.read(name)

    def offer(self, name: str, method: Callable[..., Any]) -> None:
        self._offered[name] = method

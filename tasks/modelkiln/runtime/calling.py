"""Runs an engine on what a pipeline gives, which is fp32 and of any batch."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from modelkiln.errors import KilnError
from modelkiln.models.dims import BATCH
from modelkiln.runtime.engine import Engine


def _is_unset(value: Any) -> bool:
    # A LoRA's scale of 1 is how its engine was built.
    return (
        value is None
        or value is False
        or (isinstance(value, dict) and value.keys() <= {"scale"} and value.get("scale", 1) == 1)
    )


def run_any_batch(engine: Engine, inputs: dict[str, Any], as_is: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """Splits a batch that is too large for the engine, and pads one that is too small."""
    if extra := [name for name, value in inputs.items() if name not in engine.inputs and not _is_unset(value)]:
        raise KilnError(
            f"The pipeline gave {extra[0]}, for which {engine.path} has no input. Leave out what causes it. To draw "
            "under control, give controlled=True to modelkiln.pipeline()."
        )
    if absent := [name for name in engine.inputs if inputs.get(name) is None]:
        raise KilnError(f"The pipeline gave no {absent[0]}, which {engine.path} needs.")
    first = next(iter(engine.inputs))
    count, fewest, most = len(inputs[first]), engine.inputs[first].min[0] or 1, engine.inputs[first].max[0]
    batched = [name for name, dims in engine.dims.items() if dims[:1] == [BATCH.name]]
    tensors = {}
    for name, accepted in engine.inputs.items():
        tensor = torch.as_tensor(inputs[name]).to(inputs[first].device, getattr(torch, accepted.dtype))
        tensors[name] = tensor.reshape(-1) if len(accepted.min) == 1 else tensor
    pieces = []
    for start in range(0, count, most or count):
        rows, feed = min(most or count, count - start), dict(tensors)
        for name in batched:
            piece = tensors[name].expand(count, *tensors[name].shape[1:])[start : start + rows]
            feed[name] = torch.cat([piece, *[piece[-1:]] * (fewest - rows)]) if rows < fewest else piece
        pieces.append({name: result[:rows] for name, result in engine(**feed).items()})
    results = (
        pieces[0] if len(pieces) == 1 else {name: torch.cat([each[name] for each in pieces]) for name in pieces[0]}
    )
    for name in (name for name in engine.outputs if name not in as_is):
        results[name] = results[name].float()
        if not results[name].isfinite().all():
            raise KilnError(
                f"{engine.path} gave values that are not finite in {name}. Its `verify` task names the cause."
            )
    return results


class Caller:
    """Is the `RunEngine` that a stand-in is given."""

    def __init__(self, engine: Engine, options: Mapping[str, Any], device: torch.device) -> None:
        self._engine, self.options, self._device = engine, options, device
        self._constants: dict[str, tuple[object, torch.Tensor]] = {}

    def __call__(self, inputs: dict[str, Any], as_is: Collection[str] = ()) -> dict[str, Any]:
        return run_any_batch(self._engine, inputs, as_is)

    def lengths(self, name: str) -> tuple[int, int | None]:
        return self._engine.inputs[name].min[1] or 1, self._engine.inputs[name].max[1]

    def constant(self, name: str) -> Any:
        weights = self._engine.bound and dict(self._engine.bound.digests)
        if name not in self._constants or self._constants[name][0] != weights:
            shapes = {key: [size or 1 for size in each.min] for key, each in self._engine.inputs.items()}
            zeros = {key: torch.zeros(shape, device=self._device) for key, shape in shapes.items()}
            self._constants[name] = weights, self(zeros)[name][0]
        return self._constants[name][1]

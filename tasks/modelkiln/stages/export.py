"""export: weights.pb, streamed from the checkpoint into the layout that trace defined."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.checkpoints.tensors import FLOATS, Stored
from modelkiln.errors import KilnError
from modelkiln.stages.step import Say, Step
from modelkiln.stages.trace import Trace
from modelkiln.store import folders
from modelkiln.store.layout import WEIGHTS, Slot, total_size
from modelkiln.store.manifest import Inputs
from modelkiln.store.memo import ChangedWhileRead

_MEMORY = 300_000_000


class Export(Step):
    stage = "export"

    def __init__(self, folder: Path, trace: Trace) -> None:
        super().__init__(folder, [folder / WEIGHTS], [trace])
        self.subject, self.trace = trace.subject, trace

    def sources(self) -> Sequence[Path]:
        return [*super().sources(), *self.subject.part.files]

    def _match(self, slots: list[Slot]) -> list[Stored]:
        tensors, place = self.subject.tensors(), self.subject.part.place
        cure = "Its config.json and its weights must come from one checkpoint."
        if absent := [slot.name for slot in slots if slot.name not in tensors]:
            more = f" and {len(absent) - 1} more tensors" if len(absent) > 1 else ""
            raise KilnError(f"{place} lacks {absent[0]}{more}. {cure}")
        for slot in slots:
            tensor = tensors[slot.name]
            if tensor.dtype not in FLOATS:
                raise KilnError(
                    f"{slot.name} in {place} is stored as {tensor.dtype}. Quantized checkpoints cannot be built: "
                    "use the fp16, bf16 or fp32 original."
                )
            if tensor.shape != slot.shape:
                raise KilnError(f"{slot.name} in {place} has shape {tensor.shape}, not {slot.shape}. {cure}")
        return [tensors[slot.name] for slot in slots]

    def inputs(self) -> Inputs:
        digest, slots = self.trace.layout()
        return {
            "layout": digest,
            "tensors": {slot.name: tensor.identity for slot, tensor in zip(slots, self._match(slots), strict=True)},
            "recipe": installed.recipe("workers/weights/*.py"),
        }

    def size(self) -> int:
        return total_size(self.trace.layout()[1])

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        slots = self.trace.layout()[1]
        tensors = self._match(slots)
        if [tensor.identity for tensor in tensors] != list(inputs["tensors"].values()):
            raise ChangedWhileRead(str(self.subject.part.place))
        folders.require_space(staging, self.size(), WEIGHTS)
        return self.work("weights", {"slots": slots, "tensors": tensors}, staging, _MEMORY, say)

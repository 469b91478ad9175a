"""export: weights.pb, streamed from the checkpoint into the layout that trace defined."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.checkpoints import defaults
from modelkiln.checkpoints.loras import Update
from modelkiln.checkpoints.tensors import FLOATS, Stored
from modelkiln.errors import KilnError
from modelkiln.progress import Say
from modelkiln.stages.exported import Exported, Shapes
from modelkiln.stages.step import Pending
from modelkiln.stages.trace import Trace
from modelkiln.store import digests, folders
from modelkiln.store.layout import WEIGHTS, Slot, total_size
from modelkiln.store.manifest import Inputs
from modelkiln.store.memo import ChangedWhileRead

_MEMORY = 300_000_000
# The worker has threads of its own, and a product's last bit may depend on how it is divided.
_ONE_BLAS_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Export(Exported):
    def __init__(self, folder: Path, trace: Trace) -> None:
        super().__init__(folder, [folder / WEIGHTS], [trace])
        self.subject, self.trace = trace.subject, trace
        self._last: tuple[str, dict[str, Stored], Inputs] | None = None
        self.build, self.precision, self.sizes = self.subject.build, trace.precision, self.subject.sizes

    def input_shapes(self) -> Shapes:
        corners = [{axis: size[corner] for axis, size in self.sizes.items()} for corner in range(3)]
        return {tensor.name: [tensor.sized(corner) for corner in corners] for tensor in self.subject.signature.inputs}

    def sources(self) -> Sequence[Path]:
        return [*super().sources(), *self.subject.part.files, *(f for lora in self.subject.loras for f in lora.files)]

    def fetch(self, say: Say) -> None:
        for lora in self.subject.loras:
            lora.fetch(say)

    def _updates(self, slots: list[Slot]) -> dict[str, list[Update]]:
        subject, updates = self.subject, {}
        if any(lora.is_awaited() for lora in subject.loras):
            raise Pending("a LoRA has not been downloaded yet")
        config = defaults.filled(subject.network.architecture, subject.config)
        found = [lora.updates(subject.component.part, config, subject.tensors()) for lora in subject.loras]
        for slot in slots if found else ():
            if own := [each[slot.name] for each in found if slot.name in each]:
                updates[slot.name] = own
        return updates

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
        (layout, slots), tensors = self.trace.layout(), self.subject.tensors()
        # A part gives the very same dictionary for as long as its files are unchanged.
        if self.subject.loras or not self._last or self._last[0] != layout or self._last[1] is not tensors:
            self._last = layout, tensors, self._inputs(slots, self._match(slots), self._updates(slots))
        return self._last[2]

    def _inputs(self, slots: list[Slot], tensors: list[Stored], updates: dict[str, list[Update]]) -> Inputs:
        merged = {name: [update.identity for update in own] for name, own in updates.items()}
        return {
            "layout": self.trace.layout()[0],
            "tensors": {slot.name: tensor.identity for slot, tensor in zip(slots, tensors, strict=True)},
            "LoRAs": digests.of_json(merged) if merged else None,
            "recipe": installed.recipe("workers/weights/*.py", "arrays.py"),
        }

    def size(self) -> int:
        return total_size(self.trace.layout()[1])

    def disk_needed(self) -> int:
        try:
            return self.size()
        except Pending:
            # Before the first trace. Both halves of a VAE count, as their tensors cannot be told apart yet.
            values = sum(math.prod(tensor.shape) for tensor in self.subject.tensors().values())
            return values * (4 if self.precision == "fp32" else 2)

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        slots = self.trace.layout()[1]
        tensors, updates = self._match(slots), self._updates(slots)
        if self._inputs(slots, tensors, updates) != inputs:
            raise ChangedWhileRead(str(self.subject.part.place))
        folders.require_space(staging, self.size(), WEIGHTS)
        request = {"slots": slots, "tensors": tensors, "updates": updates}
        return self.work("weights", request, staging, _MEMORY, say, _ONE_BLAS_THREAD)

"""Says how much of a GPU's memory an engine takes, and with which settings it would take less."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from modelkiln.backends.base import FEWER_WEIGHTS
from modelkiln.util.wording import human_size


class Memory(NamedTuple):
    weight_bytes: int
    least_weight_bytes: int
    """A split engine can run with this much of them on the device, and any other needs them all."""
    activation_bytes: int | None
    """This is for the largest of its sizes, and is None if the compiler does not report it."""

    @classmethod
    def of(cls, weight_bytes: int, stats: Mapping[str, Any]) -> "Memory":
        return cls(weight_bytes, stats.get("least_weight_bytes", weight_bytes), stats.get("activation_bytes"))

    @property
    def least_bytes(self) -> int:
        return self.least_weight_bytes + (self.activation_bytes or 0)

    def __str__(self) -> str:
        text = human_size(self.weight_bytes + (self.activation_bytes or 0))
        if self.least_weight_bytes < self.weight_bytes:
            text += f" with all its weights, and at least {human_size(self.least_bytes)}"
        return text if self.activation_bytes is not None else f"{text}, besides activations"

    def why_too_large(self, room: int) -> str | None:
        """Says that the engine cannot fit a GPU of this size, and what would."""
        if self.least_bytes <= room:
            return None
        activations = self.activation_bytes or 0
        if activations >= room:
            cure = f"Its activations alone take {human_size(activations)}. Lower the batch or the largest sizes."
        elif self.least_weight_bytes < self.weight_bytes:
            cure = "Lower the batch or the largest sizes, or build a quantization."
        else:
            cure = FEWER_WEIGHTS
        return f"The engine takes {human_size(self.least_bytes)}, and this machine's GPU has {human_size(room)}. {cure}"

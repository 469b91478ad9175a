"""Gets an engine its GPU and its stream from torch, which serves both vendors under the name "cuda"."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from modelkiln.errors import KilnError


def why_unusable(vendor: str) -> str | None:
    """Says why torch cannot use the GPUs of "NVIDIA" or "AMD", and what to do about it."""
    toolkit, version = ("ROCm", torch.version.hip) if vendor == "AMD" else ("CUDA", torch.version.cuda)
    if not version:
        return f"torch {torch.__version__} cannot use an {vendor} GPU. Install its build for {toolkit}."
    if not torch.cuda.is_available():
        return (
            f"torch {torch.__version__} finds no {vendor} GPU. Check that the driver is new enough for "
            f"{toolkit} {version}, and that this user or container may use the GPU."
        )
    return None


def _architecture(properties: Any) -> str:
    return str(properties.gcnArchName).split(":")[0] if torch.version.hip else f"sm{properties.major}{properties.minor}"


def choose(vendor: str, fits: Callable[[str], bool], model: str | None = None) -> str:
    """Returns a device whose architecture fits. It prefers the model that built the engine, and then the current one.

    It asks torch, since the vendors' tools may number the GPUs in another order.
    """
    if problem := why_unusable(vendor):
        raise KilnError(problem)
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if not (able := [index for index, gpu in enumerate(gpus) if fits(_architecture(gpu))]):
        raise KilnError(
            f"The engine fits none of the GPUs that torch sees ({', '.join(map(_architecture, gpus))}). "
            "Check CUDA_VISIBLE_DEVICES, or build an engine for one of them."
        )
    index = min(able, key=lambda index: (gpus[index].name != model, index != torch.cuda.current_device()))
    return f"cuda:{index}" if len(gpus) > 1 else "cuda"


class OwnStream:
    """Gives an engine a stream that is never the null one, on which some releases of MIGraphX do not synchronise."""

    def __init__(self, device: str) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[int]:
        """Gives the stream's handle. What is put on it runs after the caller's earlier work, and before the later.

        So a tensor that was made before this may be dropped right after it, though the GPU has not yet read it.
        """
        with torch.cuda.device(self.device):
            callers = torch.cuda.current_stream()
            self.stream.wait_stream(callers)
            try:
                yield self.stream.cuda_stream
            finally:
                callers.wait_stream(self.stream)

"""Describes what `verify` and `bench` compare, as plain data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.graph import GraphFiles
from modelkiln.models.spec import ModuleSpec
from modelkiln.sources.parts import InFile, InFolder
from modelkiln.store.keys import File, Flat, Unkeyed
from modelkiln.weights.expression import Tensor

# These bound the relative L2 error. bf16 has three bits fewer than fp16, so its bound is eight times fp16's.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}


class LoraFile(NamedTuple):
    path: Path
    is_peft_folder: bool
    scale: float


class ReferenceSource(NamedTuple):
    """Tells the libraries how to load the weights that a graph has."""

    family: str | None
    """A network of no family takes LoRAs in its own names."""
    part: str
    weights: InFolder | InFile
    attached: Mapping[str, InFolder | InFile]
    loras: Sequence[LoraFile]
    merged: Mapping[str, Tensor]
    """These are the tensors that modelkiln has changed by its own arithmetic, for where no library can."""
    has_no_loader: bool
    """Neither diffusers nor PEFT makes the right weights of these files."""
    by_layer: bool = False
    """The model is too large for the machine in fp32, so each weight is read when it is used."""


class Candidate(NamedTuple):
    """Names the optimized graph and the engine that are to be judged, and the file for the findings."""

    files: GraphFiles
    engine: File | None
    why_not_run: str | None
    run_options: Flat[Any]
    output: str
    difference: File | None = None
    """The weights are those of the `files` with this applied."""

    @property
    def runnable_engine(self) -> Path | None:
        return self.engine.path if self.engine and not self.why_not_run else None


class Comparison(NamedTuple):
    """Sets a candidate beside the PyTorch module that it was made from."""

    candidate: Candidate
    module: ModuleSpec
    sizes: Flat[int]
    reference: Unkeyed[ReferenceSource]
    embedded: File | None = None
    """`bench` also times this engine, which holds the weights that the candidate takes at run time."""


class Tolerances(NamedTuple):
    tolerance: float
    engine_tolerance: float | None
    """An engine that computes more coarsely than its graph, as with TF32, has a tolerance of its own."""

    @property
    def for_engine(self) -> float:
        return self.engine_tolerance or self.tolerance

    def heading(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value}

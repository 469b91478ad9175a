"""Describes runs of a pipeline in PyTorch as plain data. `eager` carries them out."""

from collections.abc import Sequence
from typing import NamedTuple

from modelkiln.models.spec import ModuleSpec
from modelkiln.runtime.assembly import PipelineCall
from modelkiln.store import digests
from modelkiln.store.keys import Flat, inputs_of
from modelkiln.weights.summary import Tensors


class FloatNetwork(NamedTuple):
    """Holds all that is needed to run a network in PyTorch."""

    module: ModuleSpec
    tensors: Tensors | None
    """With None, a run ends where it would call this network."""

    def key(self) -> str:
        return digests.of_json([inputs_of(self.module, []), self.tensors and self.tensors.summary.digest])


class Runs(NamedTuple):
    """Holds the calls that draw one picture, and each seed and prompt that they are made with."""

    calls: Sequence[PipelineCall]
    draws: Sequence[tuple[int, str | None]]


class Denoising(NamedTuple):
    """Says how to run pipelines in PyTorch, as far as they call one of their components."""

    component: str
    module: ModuleSpec
    tensors: Tensors
    others: Flat[FloatNetwork]
    prompts: Sequence[Runs]

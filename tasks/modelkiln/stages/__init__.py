"""Defines what a stage is. Each has a module here, with its request, its step and the `run` of its worker."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

CHAIN = ("checkpoint", "trace", "export", "optimize", "compile")
"""These stages lead to an engine. All others run only when they are asked for or needed."""
CALIBRATE = "calibrate"
COMPARISONS = ("verify", "bench")
"""The findings of these stages lie beside the engine that they are about."""

Kind = Literal["component", "float", "quantized", "tokenizer", "onnx", "model"]
"""It says what a stage works on. A "component" is a network at no precision, and a "model" is no artifact."""
NETWORKS: Collection[Kind] = ("float", "quantized")


class Stage(NamedTuple):
    """Declares one stage. Its tasks, and the order in which they run, derive from the steps that it makes."""

    name: str
    kinds: Collection[Kind]
    steps: Callable[[Any], Any]
    """It is given an `Artifact`, or the `ModelContext` for the kind "model". It returns a `Step` or a list of them."""
    notices: Callable[[Any], Sequence[str]] = lambda artifact: ()
    """A user who asks for the task is told these."""

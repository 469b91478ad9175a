"""Defines what a stage is. Each has a module here, with its request, its step and the `run` of its worker."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

CHAIN = ("checkpoint", "trace", "export", "optimize", "compile")
"""These stages lead to an engine. All others run only when they are asked for or needed."""
CALIBRATE, INCLUDE = "calibrate", "include"
COMPARISONS = ("verify", "bench")
"""The findings of these stages lie beside the engine that they are about."""

Kind = Literal["component", "float", "quantized", "tokenizer", "onnx", "model"]
"""A stage works on these kinds of artifact, or on a whole "model". A "component" is a network at no precision."""
NETWORKS: Collection[Kind] = ("float", "quantized")


class Stage(NamedTuple):
    """Declares one stage. Its tasks, and the order in which they run, derive from the steps that it makes."""

    name: str
    kinds: Collection[Kind]
    steps: Callable[[Any], Any]
    """This function returns a `Step` or a list of them, given an `Artifact` or, for a "model", its `ModelContext`."""
    notices: Callable[[Any], Sequence[str]] = lambda artifact: ()
    """This function returns the lines that a user who asks for the task is told."""

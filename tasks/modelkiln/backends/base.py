"""Defines the shape that every backend has."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from modelkiln import values
from modelkiln.backends.devices import Gpu
from modelkiln.backends.machines import HERE, Machine
from modelkiln.errors import KilnError
from modelkiln.store.layout import Slot
from modelkiln.values import Setting

EXHAUSTIVE_TUNE = Setting("exhaustive_tune", values.flag, False)
Shapes = dict[str, list[list[int]]]
"""It gives each input's min, opt and max shape."""


class Target(NamedTuple):
    name: str
    gpu: Gpu | None = None
    """The compile occupies this GPU, if it needs one."""


class Job(NamedTuple):
    graph: Path
    engine: Path
    target: str
    shapes: Shapes
    options: dict[str, Any]
    gpu: str | None = None
    with_old_weights: Path | None = None
    """This engine differs from the wanted one only in its weights."""
    weights: Collection[str] = ()
    """These inputs of the graph are weights, which `Binding.bind` supplies."""


class Runner(Protocol):
    device: str
    """On "cpu" it takes and gives NumPy arrays; elsewhere, torch tensors."""

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]: ...


class Binding(Runner, Protocol):
    """Runs an engine that takes its weights at run time."""

    def bind(self, slots: Sequence[Slot]) -> Mapping[str, Any]:
        """Gives the weights their memory, once. Returns by name an array of each slot's shape, to be written to."""


class Backend(ABC):
    """Wraps one compiler. All but `compile` and `open` run while planning, and must be quick."""

    name: str
    recipe_version: int
    """Raise it whenever `compile` would make another engine from the same job. tests/test_versions.py checks that."""
    suffix: str
    how_to_install: str
    targets: str
    """`auto` knows the backend's targets by this pattern."""
    sized = True
    """An engine is made for particular sizes."""
    has_profiles = False
    """One engine can serve a range of sizes."""
    binds_weights = False
    """It builds engines that take their weights at run time, and opens each as a `Binding`."""
    precisions: tuple[str, ...] = ("fp32", "fp16", "bf16")
    default_precision: str | None = None
    options: tuple[Setting, ...] = ()
    """It honours these settings. Any other backend's are refused."""
    memory_per_weight_byte = 4

    @abstractmethod
    def version(self) -> str | None:
        """Returns the compiler's version, or None if it is not installed."""

    @abstractmethod
    def target(self, asked: str, machine: Machine = HERE) -> Target:
        """Resolves `auto`, and refuses what cannot be built there."""

    @abstractmethod
    def compile(self, job: Job) -> str | None:
        """Builds the engine, in a child process. May return a note for the user."""

    @abstractmethod
    def open(self, engine: Path, built: Mapping[str, Any], outputs: list[str]) -> Runner:
        """Loads an engine. `built` is what its manifest gives as its inputs."""

    def resolve_options(self, given: Mapping[str, Any], precision: str) -> dict[str, Any]:
        """Returns the value of each of its options, for an engine of this precision. An ONNX source's is empty."""
        return {option.name: given.get(option.name, option.default) for option in self.options}

    def with_runtime_weights(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns these settings with the defaults that such an engine needs, and refuses those that it cannot have."""
        if not self.binds_weights:
            raise KilnError(f"{self.name} cannot take weights at run time. Remove runtime_weights.")
        return given

    def graph_precision(self, options: Mapping[str, Any], precision: str) -> str:
        """Returns the precision of the graph that it compiles into an engine of `precision`."""
        return precision

    def refits(self, options: Mapping[str, Any]) -> bool:
        """Says whether it can put new weights into an old engine. That takes a GPU."""
        return False

    def check(self, options: Mapping[str, Any], machine: Machine) -> None:  # noqa: B027
        """Refuses options that do not go together, or not on that machine."""

    def why_not_runnable(self, built: Mapping[str, Any]) -> str | None:
        if (version := self.version()) != built["compiler version"]:
            return (
                f"it was built with {self.name} {built['compiler version']}, and this machine has {version or 'none'}"
            )
        return None

    def device(self, target: str) -> str:
        """Returns torch's name for the device on which its engines compute."""
        return "cpu"

    def files(self, engine: Path) -> list[Path]:
        return [engine]

    def is_installed(self) -> bool:
        return self.version() is not None

    def absence(self) -> KilnError:
        return KilnError(f"The {self.name} backend is not installed. {self.how_to_install}")

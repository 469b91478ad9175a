"""The shape that every backend has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from modelkiln import installed
from modelkiln.backends.devices import Gpu
from modelkiln.backends.machines import HERE, Machine
from modelkiln.errors import KilnError


@dataclass(frozen=True)
class Target:
    name: str
    gpu: Gpu | None = None
    """The GPU that the compile occupies, where it needs one."""


@dataclass(frozen=True)
class Job:
    graph: Path
    engine: Path
    target: str
    shapes: dict[str, list[list[int]]]
    """Each input's smallest, best and largest shape."""
    options: dict[str, Any]
    gpu: str | None = None
    with_old_weights: str | None = None
    """The path of an engine that differs from the wanted one only in its weights."""


class Runner(Protocol):
    device: str
    """On "cpu" it takes and gives NumPy arrays; elsewhere, torch tensors."""

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]: ...


class Backend(ABC):
    """All but `compile` and `open` run while planning, and must be quick."""

    name: str
    suffix: str
    how_to_install: str
    targets: str
    """A pattern for the names of its targets, by which `auto` knows them."""
    sized = True
    """Whether an engine is made for particular sizes."""
    has_profiles = False
    """Whether one engine can serve a range of sizes."""
    precisions: tuple[str, ...] = ("fp32", "fp16", "bf16")
    default_precision: str | None = None
    options: ClassVar[tuple[str, ...]] = ()
    """The settings that it honours. Any other backend's are refused."""
    memory_per_weight_byte = 4
    helpers: tuple[str, ...] = ()
    """Our other modules whose code shapes its engines."""

    @abstractmethod
    def version(self) -> str | None:
        """None where the compiler is not installed."""

    @abstractmethod
    def target(self, asked: str, machine: Machine = HERE) -> Target:
        """Resolves `auto`, and refuses what cannot be built there."""

    @abstractmethod
    def compile(self, job: Job) -> str | None:
        """Runs in a child process. May return a note for the user."""

    @abstractmethod
    def open(self, engine: Path, built: Mapping[str, Any], outputs: list[str]) -> Runner:
        """`built` is what the engine's manifest gives as its inputs."""

    def check(self, options: Mapping[str, Any], machine: Machine) -> None:  # noqa: B027
        """Refuses options that do not go together, or not on that machine."""

    def why_not_runnable(self, built: Mapping[str, Any]) -> str | None:
        if (version := self.version()) != built["compiler version"]:
            return (
                f"it was built with {self.name} {built['compiler version']}, and this machine has {version or 'none'}"
            )
        return None

    def device(self, target: str) -> str:
        """Where its engines compute, by torch's name."""
        return "cpu"

    def files(self, engine: Path) -> list[Path]:
        return [engine]

    def recipe(self) -> str:
        return installed.recipe(*map(installed.source_file, (type(self).__module__, *self.helpers)))

    def is_installed(self) -> bool:
        return self.version() is not None

    def absence(self) -> KilnError:
        return KilnError(f"The {self.name} backend is not installed. {self.how_to_install}")

"""The shape that every backend has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.backends.devices import Gpu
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


class Backend(ABC):
    """All but `compile` run while planning, and must be quick."""

    name: str
    suffix: str
    how_to_install: str
    sized = True
    """Whether an engine is made for particular sizes."""
    has_profiles = False
    """Whether one engine can serve a range of sizes."""
    precisions: tuple[str, ...] = ("fp32", "fp16", "bf16")
    default_precision: str | None = None
    options: tuple[str, ...] = ("exhaustive_tune",)
    memory_per_weight_byte = 4

    @abstractmethod
    def version(self) -> str | None:
        """None where the compiler is not installed."""

    @abstractmethod
    def target(self, asked: str) -> Target:
        """Resolves `auto`, and refuses what cannot be built here."""

    @abstractmethod
    def compile(self, job: Job) -> None:
        """Runs in a child process."""

    def files(self, engine: Path) -> list[Path]:
        return [engine]

    def is_installed(self) -> bool:
        return self.version() is not None

    def required_version(self) -> str:
        if (version := self.version()) is None:
            raise KilnError(f"The {self.name} backend is not installed. {self.how_to_install}")
        return version

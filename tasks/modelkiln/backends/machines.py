"""Describes what decides whether a machine can compile for a target."""

import functools
import os
import sys
from typing import TYPE_CHECKING

from modelkiln.backends import devices
from modelkiln.backends.devices import Gpu

if TYPE_CHECKING:
    from modelkiln.backends.base import Backend


class Machine:
    @functools.cached_property
    def platform(self) -> str:
        """Returns the system and the kind of CPU, since a TensorRT plan is for one of each."""
        machine = os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_ARCHITECTURE", "")
        return f"{sys.platform}-{machine.lower()}"

    def nvidia_gpus(self) -> list[Gpu]:
        return devices.nvidia_gpus()

    def amd_gpus(self) -> list[Gpu]:
        return devices.amd_gpus()

    def version_of(self, backend: "Backend") -> str | None:
        return backend.version()


HERE = Machine()

"""Describes a node of the cluster, and the jobs that it is sent."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln import installed
from modelkiln.backends import all_backends, devices
from modelkiln.backends.base import Backend
from modelkiln.backends.devices import HERE, Gpu, Machine
from modelkiln.config.settings import CacheSettings
from modelkiln.store import code
from modelkiln.store.manifest import Inputs, Manifest

_GRAPH_LIBRARIES = ("torch", "diffusers", "transformers", "onnx", "onnx-ir", "onnxscript")


class RemoteJob(NamedTuple):
    """Asks a node to take the outputs of `needs` from the cache, run a worker, and store its `outputs` there."""

    stage: str
    worker: str
    request: tuple[Any, ...]
    inputs: Inputs
    needs: Sequence[Manifest]
    outputs: Sequence[str]
    memory: int
    needs_gpu: bool
    cache: CacheSettings


def our_code() -> str:
    return code.digest("**/*.py")


def software() -> dict[str, Any]:
    return {
        "code": our_code(),
        "platform": HERE.platform,
        "compilers": {name: backend.version() for name, backend in all_backends().items()},
        "libraries": installed.versions(*_GRAPH_LIBRARIES),
    }


def describe_this_machine() -> dict[str, Any]:
    gpus = {"nvidia": list(map(Gpu._asdict, HERE.nvidia_gpus())), "amd": list(map(Gpu._asdict, HERE.amd_gpus()))}
    return {"software": software(), **gpus}


class ClusterNode(Machine):
    def __init__(self, report: Mapping[str, Any]) -> None:
        """Takes Ray's facts about a node, with either a `problem` or what `describe_this_machine` gave there."""
        self.id: str = report["id"]
        self.name: str = report["name"]
        self.software: dict[str, Any] = report.get("software", {})
        self.platform = self.software.get("platform", "")
        self._report = report

    @property
    def problem(self) -> str | None:
        if "problem" in self._report:
            return str(self._report["problem"])
        if self.software["code"] != our_code():
            return "it has another version of modelkiln than this machine"
        return None if self._report["resources"].get("CPU") else "it offers Ray no CPU"

    def nvidia_gpus(self) -> list[Gpu]:
        return [Gpu(**gpu) for gpu in self._report.get("nvidia", ())]

    def amd_gpus(self) -> list[Gpu]:
        return [Gpu(**gpu) for gpu in self._report.get("amd", ())]

    def version_of(self, backend: Backend) -> str | None:
        version: str | None = self.software.get("compilers", {}).get(backend.name)
        return version

    def has_libraries_of(self, inputs: Mapping[str, Any]) -> bool:
        return all(inputs.get(name, version) == version for name, version in self.software["libraries"].items())

    @property
    def gpus_to_reserve(self) -> float:
        """Returns the GPUs that a compile takes. Ray cannot be asked for one kind among several, so then it is all."""
        offered: float = self._report["resources"].get("GPU", 0)
        return offered if len({gpu.model for gpu in self.nvidia_gpus() + self.amd_gpus()}) > 1 else min(offered, 1)

    def summary(self) -> str:
        compilers = [f"{name} {version}" for name, version in self.software.get("compilers", {}).items() if version]
        return self.problem or f"GPUs: {devices.describe(self.nvidia_gpus() + self.amd_gpus())}; {', '.join(compilers)}"

"""Describes a machine: its system, and the GPUs that this process may use. It loads no GPU library."""

import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from modelkiln.errors import KilnError
from modelkiln.util.wording import quoted

if TYPE_CHECKING:
    from modelkiln.backends.base import Backend


KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


class Gpu(NamedTuple):
    architecture: str
    model: str
    identity: str
    selector: tuple[tuple[str, str], ...]
    """In this environment a compiler sees the GPU as its first."""
    memory: int | None = None
    """An AMD GPU has this many bytes, if it says so. nvidia-smi is asked only by `largest_memory`."""


def _visible(gpus: list[Gpu], variable: str, slices: Mapping[str, Gpu] = {}) -> list[Gpu]:
    if variable not in os.environ:
        return gpus
    chosen, by_number = [], {str(index): gpu for index, gpu in enumerate(gpus)}
    for word in os.environ[variable].replace(" ", "").split(","):
        by_identity = (gpu for gpu in gpus if word[:4] == "GPU-" and gpu.identity.startswith(word))
        if not (gpu := slices.get(word) or by_number.get(word) or next(by_identity, None)):
            break  # As in the vendors' runtimes, an invalid entry ends the list.
        chosen.append(gpu)
    return chosen


def _nvidia_smi(*arguments: str) -> str:
    if (program := shutil.which("nvidia-smi")) is None:
        return ""
    try:
        return subprocess.run([program, *arguments], capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _mig_slices(gpus: list[Gpu]) -> dict[str, Gpu]:
    """Returns the slices of GPUs that CUDA_VISIBLE_DEVICES names by their MIG ids."""
    if not (words := re.findall(r"MIG-[\w/-]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))):
        return {}
    # Each GPU's line is followed by those of its slices.
    blocks, slices = re.split(r"^(?=GPU )", _nvidia_smi("-L"), flags=re.MULTILINE), {}
    for word, gpu in itertools.product(words, gpus):
        # The older form of id, MIG-GPU-uuid/1/0, holds its GPU's.
        if gpu.identity in word or any(gpu.identity in block and word in block for block in blocks):
            slices[word] = gpu._replace(identity=word.replace("/", "-"), selector=(("CUDA_VISIBLE_DEVICES", word),))
    return slices


@functools.cache
def all_nvidia_gpus() -> list[Gpu]:
    report = _nvidia_smi("--query-gpu=uuid,compute_cap,name", "--format=csv,noheader")
    rows = [line.split(", ", 2) for line in report.splitlines() if line.count(", ") >= 2]
    return [
        Gpu(f"sm{capability.replace('.', '')}", model.strip(), uuid, (("CUDA_VISIBLE_DEVICES", uuid),))
        for uuid, capability, model in rows
    ]


@functools.cache
def nvidia_gpus() -> list[Gpu]:
    return _visible(all_nvidia_gpus(), "CUDA_VISIBLE_DEVICES", _mig_slices(all_nvidia_gpus()))


def has_uncertain_order() -> bool:
    """Says whether CUDA may take a number in CUDA_VISIBLE_DEVICES for another GPU than nvidia-smi does."""
    is_by_number = any(word.strip().isdigit() for word in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    is_fastest_first = os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    return is_by_number and is_fastest_first and len({gpu.model for gpu in all_nvidia_gpus()}) > 1


def _amd_architecture(version: int, node: int) -> str:
    """Returns the architecture that ROCm's runtime reports for a node, which the user may have overridden."""
    major, minor, step = version // 10000, version // 100 % 100, version % 100
    variables = (f"HSA_OVERRIDE_GFX_VERSION_{node}", "HSA_OVERRIDE_GFX_VERSION")
    if variable := next(filter(os.environ.__contains__, variables), None):
        if not (match := re.fullmatch(r"\s*(\d{1,2})\.(\d{1,3})\.(\d{1,3})", os.environ[variable])):
            raise KilnError(
                f"{variable} is {quoted(os.environ[variable])}, with which ROCm finds no GPU. "
                "Give it three numbers, such as 11.0.0 for gfx1100, or unset it."
            )
        major, minor, step = map(int, match.groups())
    return f"gfx{major}{minor:x}{step:x}"


def _properties(file: Path) -> dict[str, str]:
    return dict(line.split(maxsplit=1) for line in file.read_text("ascii").splitlines())


def _amd_memory(node: Path) -> int | None:
    try:
        return int(_properties(node / "mem_banks" / "0" / "properties")["size_in_bytes"])
    except (OSError, ValueError, KeyError):
        return None


@functools.cache
def amd_gpus() -> list[Gpu]:
    gpus: list[Gpu] = []
    # The runtime numbers the nodes that it can use, those of CPUs too.
    numbers = itertools.count()
    for node in sorted(KFD_NODES.glob("[0-9]*"), key=lambda node: int(node.name)):
        try:
            properties = _properties(node / "properties")
        except (OSError, ValueError):
            continue  # A container cannot read the nodes that it was not given.
        number = next(numbers)
        if version := int(properties.get("gfx_target_version", 0)):
            architecture = _amd_architecture(version, number)
            model = f"device {int(properties.get('device_id', 0)):#x}, {properties.get('simd_count')} SIMDs"
            unique = int(properties.get("unique_id", 0))
            selector = (("ROCR_VISIBLE_DEVICES", str(len(gpus))), ("HIP_VISIBLE_DEVICES", "0"))
            identity = f"GPU-{unique:016x}" if unique else f"amd{node.name}"
            gpus.append(Gpu(architecture, model, identity, selector, _amd_memory(node)))
    hip_variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    return _visible(_visible(gpus, "ROCR_VISIBLE_DEVICES"), hip_variable)


def largest_memory(target: str) -> int | None:
    """Returns the memory of the largest GPU here that an engine for a target is meant for, if it reports that."""
    meant = {gpu.identity for gpu in nvidia_gpus() if target == "portable" or gpu.architecture in target.split("+")}
    report = _nvidia_smi("--query-gpu=uuid,memory.total", "--format=csv,noheader") if meant else ""
    sizes = [
        int(size) * 2**20 for uuid, size in re.findall(r"^(\S+), (\d+) MiB", report, re.MULTILINE) if uuid in meant
    ]
    sizes += [gpu.memory for gpu in amd_gpus() if gpu.architecture == target and gpu.memory]
    return max(sizes, default=None)


def pick(gpus: list[Gpu], asked: str) -> Gpu | None:
    return next((gpu for gpu in gpus if asked in ("auto", gpu.architecture)), None)


def require(gpus: list[Gpu], asked: str, backend: str, vendor: str, alternative: str) -> Gpu:
    if (gpu := pick(gpus, asked)) is None:
        raise KilnError(
            f"{backend} builds on the GPU that will run the engine, and none here fits target={asked} "
            f"({vendor} GPUs found: {describe(gpus)}). Build on that GPU, or use {alternative}."
        )
    return gpu


def describe(gpus: list[Gpu]) -> str:
    return ", ".join(dict.fromkeys(gpu.architecture for gpu in gpus)) or "none"


class Machine:
    @functools.cached_property
    def platform(self) -> str:
        """Returns the system and the kind of CPU, since a TensorRT plan is for one of each."""
        machine = os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_ARCHITECTURE", "")
        return f"{sys.platform}-{machine.lower()}"

    def nvidia_gpus(self) -> list[Gpu]:
        return nvidia_gpus()

    def amd_gpus(self) -> list[Gpu]:
        return amd_gpus()

    def version_of(self, backend: "Backend") -> str | None:
        return backend.version()


HERE = Machine()

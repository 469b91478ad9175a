"""Finds the GPUs that this process may use, without loading a GPU library."""

import functools
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from modelkiln.errors import KilnError

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


class Gpu(NamedTuple):
    architecture: str
    model: str
    identity: str
    selector: tuple[tuple[str, str], ...]
    """In this environment a compiler sees the GPU as its first."""


def _visible(gpus: list[Gpu], variable: str) -> list[Gpu]:
    if variable not in os.environ:
        return gpus
    chosen = []
    for word in os.environ[variable].replace(" ", "").split(","):
        matches = [
            gpu
            for index, gpu in enumerate(gpus)
            if word == str(index) or (word[:4] == "GPU-" and gpu.identity.startswith(word))
        ]
        if not matches:
            break  # As in the vendors' runtimes, an invalid entry ends the list.
        chosen.append(matches[0])
    return chosen


@functools.cache
def nvidia_gpus() -> list[Gpu]:
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    command = [program, "--query-gpu=uuid,compute_cap,name", "--format=csv,noheader"]
    try:
        report = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.split(", ", 2) for line in report.splitlines() if line.count(", ") >= 2]
    gpus = [
        Gpu(f"sm{capability.replace('.', '')}", model.strip(), uuid, (("CUDA_VISIBLE_DEVICES", uuid),))
        for uuid, capability, model in rows
    ]
    return _visible(gpus, "CUDA_VISIBLE_DEVICES")


@functools.cache
def amd_gpus() -> list[Gpu]:
    gpus: list[Gpu] = []
    for node in sorted(KFD_NODES.glob("[0-9]*"), key=lambda node: int(node.name)):
        try:
            properties = dict(line.split(maxsplit=1) for line in (node / "properties").read_text().splitlines())
        except (OSError, ValueError):
            continue  # A container cannot read the nodes that it was not given.
        if version := int(properties.get("gfx_target_version", 0)):
            architecture = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            model = f"device {int(properties.get('device_id', 0)):#x}, {properties.get('simd_count')} SIMDs"
            unique = int(properties.get("unique_id", 0))
            selector = (("ROCR_VISIBLE_DEVICES", str(len(gpus))), ("HIP_VISIBLE_DEVICES", "0"))
            gpus.append(Gpu(architecture, model, f"GPU-{unique:016x}" if unique else f"amd{node.name}", selector))
    hip_variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    return _visible(_visible(gpus, "ROCR_VISIBLE_DEVICES"), hip_variable)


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

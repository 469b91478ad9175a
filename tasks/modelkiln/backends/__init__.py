"""The compilers. Importing this package imports none of their libraries."""

from modelkiln.backends import devices
from modelkiln.backends.base import Backend
from modelkiln.backends.migraphx import MIGraphX
from modelkiln.backends.onnxruntime import OnnxRuntime
from modelkiln.backends.tensorrt import TensorRT, TensorRTRTX

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (TensorRT(), TensorRTRTX(), MIGraphX(), OnnxRuntime())
}


def choose_backend() -> tuple[Backend, str]:
    """What `auto` stands for on this machine, and why."""
    candidates = []
    if devices.amd_gpus():
        candidates.append(("migraphx", "an AMD GPU is here"))
    if devices.nvidia_gpus():
        candidates.append(("tensorrt", "an NVIDIA GPU is here"))
    candidates.append(("tensorrt-rtx", "it is installed and needs no GPU to build"))
    for name, why in candidates:
        if BACKENDS[name].is_installed():
            return BACKENDS[name], why
    return BACKENDS["onnxruntime"], f"{' and '.join(name for name, _ in candidates)} not installed"

"""The compilers. Importing this package imports none of their libraries."""

from modelkiln.backends.base import Backend
from modelkiln.backends.migraphx import MIGraphX
from modelkiln.backends.onnxruntime import OnnxRuntime
from modelkiln.backends.tensorrt import TensorRT, TensorRTRTX

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (TensorRT(), TensorRTRTX(), MIGraphX(), OnnxRuntime())
}

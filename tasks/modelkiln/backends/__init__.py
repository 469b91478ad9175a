"""Lists the compilers. Importing this package imports none of their libraries."""

import functools

from modelkiln import plugins
from modelkiln.backends.base import Backend
from modelkiln.backends.migraphx.backend import MIGraphX
from modelkiln.backends.onnxruntime.backend import OnnxRuntime
from modelkiln.backends.tensorrt.backend import TensorRT
from modelkiln.backends.tensorrt.rtx import TensorRTRTX


@functools.cache
def all_backends() -> dict[str, Backend]:
    built_in = (TensorRT(), TensorRTRTX(), MIGraphX(), OnnxRuntime())
    return {backend.name: backend for backend in (*built_in, *plugins.declared("BACKEND"))}

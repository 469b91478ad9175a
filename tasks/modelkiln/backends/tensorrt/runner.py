"""Runs a plan. torch provides the GPU's memory and the stream."""

import contextlib
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from modelkiln.backends import buffers
from modelkiln.backends.tensorrt import files
from modelkiln.backends.tensorrt.log import Log
from modelkiln.backends.torch_gpu import OwnStream
from modelkiln.store import digests, folders
from modelkiln.store.cache import cache_folder
from modelkiln.store.layout import Slot
from modelkiln.util import progress

_ALIGNMENT = 256
_TYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
# The rest of the free memory is left for inputs, outputs and the other engines' activations.
_STREAMING_SHARE = 0.9


class _CallTensors(NamedTuple):
    """Holds the tensors whose addresses the context has."""

    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    activations: Any


def _release(stream: OwnStream, held: dict[str, Any]) -> None:
    """Frees TensorRT's objects once the GPU is done with them, each before the one that made it."""
    with contextlib.suppress(RuntimeError):  # After a fork or a fault, there is nothing to wait for.
        stream.stream.synchronize()
    while held:
        held.popitem()


def _readable(tensor: Any) -> Any:
    """Returns an input as a plan reads it: aligned, and in fp32 where the graph has doubles."""
    if tensor.dtype == torch.float64:
        return tensor.float()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


class PlanRunner:
    def __init__(self, trt: Any, path: Path, built: Mapping[str, Any], outputs: list[str], device: str) -> None:
        self.device, self._trt, self._built, self._outputs = device, trt, built, outputs
        self._log = Log(trt, "WARNING")
        self._stream, self._lock = OwnStream(device), threading.Lock()
        self._weights: dict[str, Any] = {}
        self._captured: tuple[_CallTensors, Any] | None = None
        self._held: dict[str, Any] = {"log": self._log}
        weakref.finalize(self, _release, self._stream, self._held)
        with torch.cuda.device(device):
            loaded = files.load(trt, self._log, path, bool(built.get("version_compatible")))
            self._held["runtime"], self._held["engine"] = loaded
            if built.get("weight_streaming"):
                self._set_weight_budget()
            self._held["context"] = self._log.require(self._new_context(), "start")

    @property
    def _engine(self) -> Any:
        return self._held["engine"]

    @property
    def _context(self) -> Any:
        return self._held["context"]

    def _set_weight_budget(self) -> None:
        """Keeps on the GPU as many weights as fit. TensorRT's own choice reaches Python cut to 32 bits."""
        engine = self._engine
        engine.weight_streaming_budget_v2 = 0
        torch.cuda.empty_cache()
        room = int(_STREAMING_SHARE * torch.cuda.mem_get_info()[0]) - engine.device_memory_size_v2
        engine.weight_streaming_budget_v2 = max(0, min(room, engine.streamable_weights_size))

    def _new_context(self) -> Any:
        return self._engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)

    def bind(self, slots: Sequence[Slot], shared: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        names = set(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
        tensors = shared or buffers.on_device(slots, self.device)
        self._weights = {name: tensor for name, tensor in tensors.items() if name in names}
        self._point_at(self._weights)
        return tensors

    def _point_at(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            self._log.require(self._context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")

    def _activation_bytes(self) -> int:
        """Returns the memory that the context needs for the shapes that it has been given."""
        most: int = self._engine.device_memory_size_v2
        needed: int = self._context.update_device_memory_size_for_shapes()
        if not needed:  # That is also how it reports an error.
            return most
        if self._built.get("weight_streaming"):
            # Only the engine's own figure is documented to include the room for weights on their way in.
            return min(most, needed + int(self._engine.weight_streaming_scratch_memory_size))
        return needed

    def _prepare(self, inputs: Mapping[str, Any]) -> _CallTensors:
        context, outputs = self._context, {}
        inputs = {name: _readable(tensor) for name, tensor in inputs.items()}
        for name, tensor in inputs.items():
            # A plan may have a weight's bytes under another shape than layout.json gives them.
            if name not in self._built.get("weight_inputs", ()):
                self._log.require(context.set_input_shape(name, tuple(tensor.shape)), f"take the shape of {name}")
        for name in self._outputs:
            kind = self._engine.get_tensor_dtype(name).name
            dtype = getattr(torch, _TYPES.get(kind, kind.lower()))
            outputs[name] = torch.empty(tuple(context.get_tensor_shape(name)), dtype=dtype, device=self.device)
        self._point_at(inputs | outputs)
        # This goes back to torch's allocator after the call, and so serves every engine of a pipeline in turn.
        activations = torch.empty(self._activation_bytes(), dtype=torch.uint8, device=self.device)
        context.set_device_memory(activations.data_ptr(), len(activations))
        return _CallTensors(inputs, outputs, activations)

    def _enqueue(self) -> None:
        self._log.require(self._context.execute_async_v3(self._stream.stream.cuda_stream), "run the engine")

    def _capture(self) -> Any:
        """Returns the prepared call as a CUDA graph, or None if the library makes its own."""
        self._enqueue()  # The first call after a change of shape does work that cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream.stream, capture_error_mode="thread_local"):
            self._enqueue()
        return graph

    def _replay(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Runs as a CUDA graph, whose addresses are fixed. Other shapes are captured afresh."""
        if not self._captured or any(x.shape != inputs[name].shape for name, x in self._captured[0].inputs.items()):
            # An earlier call from another stream may still use the tensors that are dropped here.
            self._stream.stream.synchronize()
            self._captured = None
            with torch.inference_mode(False):  # A later call may come from outside that mode.
                call = self._prepare({name: tensor.detach().clone() for name, tensor in inputs.items()})
            with self._stream.in_order():
                self._captured = call, self._capture()
        call, graph = self._captured
        results = [torch.empty_like(output) for output in call.outputs.values()]
        # Every call shares the graph's tensors, so they are written and read on the engine's stream alone.
        with self._stream.in_order(), torch.cuda.stream(self._stream.stream):
            for name, tensor in inputs.items():
                call.inputs[name].copy_(tensor.detach())
            if graph:
                graph.replay()
            else:
                self._enqueue()
            for result, output in zip(results, call.outputs.values(), strict=True):
                result.copy_(output)
        return results

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        with self._lock, torch.cuda.device(self.device):
            if self._built.get("cuda_graphs"):
                return self._replay(inputs)
            call = self._prepare(inputs)
            with self._stream.in_order():
                self._enqueue()
            return list(call.outputs.values())


def _store(cache: Any, file: Path) -> None:
    # A server's cache may be read-only, which costs only time.
    with contextlib.suppress(OSError):
        if (data := cache.serialize()) is not None:
            with folders.claimed(file.parent) as staging:
                files.replace_cache(file, data, staging)


class RtxRunner(PlanRunner):
    """Runs a plan of TensorRT-RTX, which compiles kernels when it starts and captures its own CUDA graphs."""

    def _new_context(self) -> Any:
        trt, config = self._trt, self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._built.get("cuda_graphs"):
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        # New weights need the same kernels.
        key = [trt.__version__, torch.cuda.get_device_name(self.device), self._built["graph"], self._built["shapes"]]
        file, cache = cache_folder("kernels") / digests.of_json(key) / "runtime.cache", config.create_runtime_cache()
        with contextlib.suppress(OSError):
            cache.deserialize(file.read_bytes())  # It checks the data, and stays empty if they are of no use.
        self._log.require(config.set_runtime_cache(cache), "use its runtime cache")
        self._held.update(config=config, cache=cache)
        context = self._log.require(self._engine.create_execution_context(config), "start")
        # The plan was built with every kernel's details, which would now be sent to profilers at each call.
        context.nvtx_verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        _store(cache, file)
        # It goes on to compile kernels for the shapes that it is given.
        weakref.finalize(self, _store, cache, file)
        return context

    def _capture(self) -> None:
        if not self._context.is_stream_capturable(self._stream.stream.cuda_stream):
            progress.warn(
                "TensorRT-RTX cannot capture this plan as a CUDA graph, and runs it without one. Remove cuda_graphs, "
                "or build the plan again if an earlier modelkiln built it."
            )

"""Runs an .mxr through MIGraphX's C API, which every installation has and which, unlike its Python
module, takes bf16. As a program, it serves a process that cannot load that library itself."""

import contextlib
import ctypes
import math
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.backends import buffers
from modelkiln.errors import KilnError
from modelkiln.store.layout import Slot, total_size
from modelkiln.util.arrays import is_tensor, numpy_dtype

LIBRARY = "libmigraphx_c.so.3"
# migraphx_shape_datatype_t, from ROCm 7.1 on. Before that each code is one lower, under the same soname.
_TYPES = {2: "bool", 3: "float16", 4: "float32", 5: "float64", 6: "uint8", 7: "int8", 8: "uint16", 9: "int16"}
_TYPES |= {10: "int32", 11: "int64", 12: "uint32", 13: "uint64", 17: "bfloat16"}
CHANNELS_FIRST = ".channels_first"
"""This ends the name of an input that takes a convolution's weight with its channels first, unlike weights.pb."""


class _Weights(dict[str, Any]):
    """Holds an array of each slot's shape. Those named in `turned` are views of memory that has its channels first."""

    def __init__(self, arrays: Mapping[str, Any], turned: Iterable[str]) -> None:
        super().__init__(arrays)
        self.turned = sorted(turned)
        for name in self.turned:
            rows, *kernel, channels = self[name].shape
            memory = self[name].reshape(rows, channels, *kernel)
            self[name] = memory.movedim(1, -1) if is_tensor(memory) else np.moveaxis(memory, 1, -1)


class Program:
    """Runs an engine that takes and gives the host's memory."""

    device = "cpu"

    def __init__(self, library: str, engine: Path) -> None:
        try:
            self._library = ctypes.CDLL(library)
        except OSError as error:
            raise KilnError(
                f"Cannot load MIGraphX's C library: {error}. Set ROCM_PATH to the folder where ROCm is installed, or "
                f"add the folder that has {LIBRARY} to LD_LIBRARY_PATH."
            ) from None
        with contextlib.ExitStack() as made:
            self._types = self._type_names(made)
            self._program = self._get("load", c_char_p(os.fsencode(engine)), self._create(made, "file_options"))
        shapes = self._get("program_get_parameter_shapes", self._program)
        weakref.finalize(self, self._library.migraphx_program_destroy, self._program)
        weakref.finalize(self, self._library.migraphx_program_parameter_shapes_destroy, shapes)
        names = (c_char_p * self._get("program_parameter_shapes_size", shapes, kind=c_size_t).value)()
        self._call("program_parameter_shapes_names", names, shapes)
        self._shapes = {key.decode(): self._get("program_parameter_shapes_get", shapes, c_char_p(key)) for key in names}
        self._described = {name: self._describe(shape) for name, shape in self._shapes.items()}
        self._lock = threading.Lock()
        self._parameters = self._get("program_parameters_create")
        weakref.finalize(self, self._library.migraphx_program_parameters_destroy, self._parameters)
        self._weights: Mapping[str, Any] = {}

    def _call(self, name: str, *arguments: Any) -> None:
        if getattr(self._library, f"migraphx_{name}")(*arguments):
            raise KilnError(f"MIGraphX failed in migraphx_{name}; it printed the reason. Build the engine again.")

    def _get(self, name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
        self._call(name, byref(result := kind()), *arguments)
        return result

    def _create(self, made: contextlib.ExitStack, kind: str, *arguments: Any) -> Any:
        handle = self._get(f"{kind}_create", *arguments)
        made.callback(self._call, f"{kind}_destroy", handle)
        return handle

    def _type_names(self, made: contextlib.ExitStack) -> Mapping[int, str]:
        """Asks the library how it numbers its types: 3 is either float16 or float32."""
        shape = self._get("shape_create_scalar", c_int(3))
        made.callback(self._call, "shape_destroy", shape)
        is_old = self._get("shape_bytes", shape, kind=c_size_t).value == 4
        return {code - is_old: name for code, name in _TYPES.items()}

    def _describe(self, shape: Any) -> tuple[str, list[int], list[int]]:
        """Returns a shape's type, lengths and strides."""
        lists = []
        for name in ("shape_lengths", "shape_strides"):
            items, count = POINTER(c_size_t)(), c_size_t()
            self._call(name, byref(items), byref(count), shape)
            lists.append(list(items[: count.value]))
        if (code := self._get("shape_type", shape, kind=c_int).value) not in self._types:
            raise KilnError(f"The engine has an input or output of MIGraphX's type {code}. Cast it in the graph.")
        return self._types[code], lists[0], lists[1]

    def _point_at(self, arrays: Mapping[str, Any]) -> None:
        """Has the parameters of these names read these arrays, until they are given others."""
        with contextlib.ExitStack() as made:
            for name in arrays.keys() & self._shapes.keys():
                array, (dtype, lengths, _) = arrays[name], self._described[name]
                # MIGraphX takes a bare address, and would read whatever lies there.
                if (str(array.dtype).removeprefix("torch."), math.prod(array.shape)) != (dtype, math.prod(lengths)):
                    raise KilnError(
                        f"The engine takes {name} as {dtype}{lengths}, not {array.dtype}{list(array.shape)}. "
                        "Build it again."
                    )
                address = array.data_ptr() if is_tensor(array) else array.ctypes.data
                argument = self._create(made, "argument", self._shapes[name], c_void_p(address))
                self._call("program_parameters_add", self._parameters, c_char_p(name.encode()), argument)

    def turned(self, slots: Sequence[Slot]) -> list[str]:
        return sorted(slot.name for slot in slots if slot.name + CHANNELS_FIRST in self._shapes)

    def bind(self, slots: Sequence[Slot], shared: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        turned = self.turned(slots)
        if not isinstance(shared, _Weights) or shared.turned != turned:
            arrays = buffers.on_host(slots) if self.device == "cpu" else buffers.on_device(slots, self.device)
            shared = _Weights(arrays, turned)
        self._weights = {**shared, **{name + CHANNELS_FIRST: shared[name] for name in turned}}
        self._point_at(self._weights)
        return shared

    def _to_array(self, argument: Any) -> Any:
        shape = self._get("argument_shape", argument)
        name, lengths, strides = self._describe(shape)
        size, dtype = self._get("shape_bytes", shape, kind=c_size_t).value, numpy_dtype(name)
        data = (ctypes.c_char * size).from_address(self._get("argument_buffer", argument).value)
        return np.ndarray(lengths, dtype, data, strides=[stride * dtype.itemsize for stride in strides]).copy()

    def _results(self, made: contextlib.ExitStack, call: str, *arguments: Any) -> list[Any]:
        results = self._get(call, self._program, self._parameters, *arguments)
        made.callback(self._call, "arguments_destroy", results)
        count = self._get("arguments_size", results, kind=c_size_t).value
        return [self._get("arguments_get", results, c_size_t(index)) for index in range(count)]

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        with self._lock, contextlib.ExitStack() as made:
            self._point_at(inputs)
            return [self._to_array(result) for result in self._results(made, "program_run")]


class GpuProgram(Program):
    """Runs an engine that was built without offload copy. Its buffers are torch's."""

    def __init__(self, library: str, engine: Path, device: str) -> None:
        import torch

        from modelkiln.backends.torch_gpu import OwnStream

        self.device, self._stream = device, OwnStream(device)
        with torch.cuda.device(device):
            super().__init__(library, engine)
        # The last of these to be made is the first to be called, so the GPU is done before the program goes.
        weakref.finalize(self, self._stream.stream.synchronize).atexit = False

    def _to_tensor(self, argument: Any, tensors: Iterable[Any]) -> Any:
        """Returns a result, which is a view of any of the parameters, and need not have that one's shape."""
        import torch

        name, lengths, strides = self._describe(self._get("argument_shape", argument))
        address, dtype = self._get("argument_buffer", argument).value or 0, getattr(torch, name)
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if 0 <= (offset := address - storage.data_ptr()) < storage.nbytes():
                result = torch.empty(0, dtype=dtype, device=self.device)
                return result.set_(storage, offset // dtype.itemsize, lengths, strides)
        raise KilnError("MIGraphX left a result in memory of its own. Build the engine with offload_copy = true.")

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        import torch

        outputs = {
            name: torch.empty_strided(lengths, strides, dtype=getattr(torch, dtype), device=self.device)
            for name, (dtype, lengths, strides) in self._described.items()
            if name not in inputs and name not in self._weights
        }
        with self._lock, contextlib.ExitStack() as made:
            self._point_at({**inputs, **outputs})
            with self._stream.in_order() as stream:
                results = self._results(made, "program_run_async", c_void_p(stream), c_char_p(b"ihipStream_t"))
            return [self._to_tensor(result, [*outputs.values(), *inputs.values()]) for result in results]


class ProgramInChild:
    """Runs an engine in a child process, which may have another C library, or see other GPUs."""

    device = "cpu"

    def __init__(self, wrapper: Sequence[str], library: str, engine: Path, environment: Mapping[str, str]) -> None:
        self._memory = buffers.memory_file()
        weakref.finalize(self, os.close, self._memory)
        command = [*wrapper, sys.executable, "-P", "-m", __name__, library, str(engine), str(self._memory)]
        variables, pipe = {**os.environ, **environment}, subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[self._memory], env=variables)
        weakref.finalize(self, _stop, self._child)
        # Until the child has read the file, a build could put another in its place.
        if not self._child.stdout or not self._child.stdout.read(1):
            raise KilnError(f"MIGraphX could not load {engine}; it printed the reason. Build the engine again.")

    def bind(self, slots: Sequence[Slot], shared: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        os.ftruncate(self._memory, total_size(slots) or 1)
        return _Weights(buffers.on_host(slots, self._memory), self._ask(list(slots)))

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self._ask(inputs)

    def _ask(self, message: Mapping[str, Any] | list[Slot]) -> list[Any]:
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump(message, self._child.stdin)
            self._child.stdin.flush()
            return list(pickle.load(self._child.stdout))
        except (EOFError, OSError):
            raise KilnError(
                "MIGraphX stopped while running the engine; it printed the reason. Load the engine again."
            ) from None


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), child:
        child.kill()


def _serve(library: str, engine: Path, memory: int) -> None:
    with os.fdopen(os.dup(1), "wb") as replies, contextlib.suppress(EOFError):
        os.dup2(2, 1)
        program = Program(library, engine)
        os.write(replies.fileno(), b"\n")
        while True:
            message = pickle.load(sys.stdin.buffer)
            if isinstance(message, list):
                weights = _Weights(buffers.on_host(message, memory), program.turned(message))
                program.bind(message, weights)
                pickle.dump(weights.turned, replies)
            else:
                pickle.dump(program(message), replies)
            replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))

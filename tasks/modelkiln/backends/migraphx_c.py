"""Runs an .mxr through MIGraphX's C API, which every installation has and which, unlike its Python
module, takes bf16. As a program, it serves a process that cannot load that library itself."""

import contextlib
import ctypes
import os
import pickle
import re
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.arrays import numpy_dtype
from modelkiln.backends import buffers
from modelkiln.errors import KilnError
from modelkiln.store.layout import Slot, total_size

LIBRARY = "libmigraphx_c.so.3"
# migraphx_shape_datatype_t
_TYPES = {2: "bool", 3: "float16", 4: "float32", 5: "float64", 6: "uint8", 7: "int8", 8: "uint16", 9: "int16"}
_TYPES |= {10: "int32", 11: "int64", 12: "uint32", 13: "uint64", 17: "bfloat16"}


class Program:
    def __init__(self, library: str, engine: Path, on_gpu: bool) -> None:
        """Loads an engine. `on_gpu` is for an engine built without offload copy, whose buffers are the caller's."""
        self.device, self._library = "cuda" if on_gpu else "cpu", ctypes.CDLL(library)
        with contextlib.ExitStack() as made:
            self._program = self._get("load", c_char_p(os.fsencode(engine)), self._create(made, "file_options"))
        shapes = self._get("program_get_parameter_shapes", self._program)
        weakref.finalize(self, self._library.migraphx_program_destroy, self._program)
        weakref.finalize(self, self._library.migraphx_program_parameter_shapes_destroy, shapes)
        names = (c_char_p * self._get("program_parameter_shapes_size", shapes, kind=c_size_t).value)()
        self._call("program_parameter_shapes_names", names, shapes)
        self._shapes = {n.decode(): self._get("program_parameter_shapes_get", shapes, c_char_p(n)) for n in names}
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

    def _describe(self, shape: Any) -> tuple[str, list[int], list[int]]:
        """Returns a shape's type, lengths and strides."""
        lists = []
        for name in ("shape_lengths", "shape_strides"):
            self._call(name, byref(items := POINTER(c_size_t)()), byref(count := c_size_t()), shape)
            lists.append(list(items[: count.value]))
        return _TYPES[self._get("shape_type", shape, kind=c_int).value], lists[0], lists[1]

    def _point_at(self, arrays: Mapping[str, Any]) -> None:
        """Has the parameters of these names read these arrays, until they are given others."""
        with contextlib.ExitStack() as made:
            for name in arrays.keys() & self._shapes.keys():
                address = arrays[name].ctypes.data if self.device == "cpu" else arrays[name].data_ptr()
                argument = self._create(made, "argument", self._shapes[name], c_void_p(address))
                self._call("program_parameters_add", self._parameters, c_char_p(name.encode()), argument)

    def bind(self, slots: Sequence[Slot], descriptor: int = -1) -> Mapping[str, Any]:
        is_host = self.device == "cpu"
        self._weights = buffers.on_host(slots, descriptor) if is_host else buffers.on_device(slots, self.device)
        self._point_at(self._weights)
        return self._weights

    def _to_array(self, argument: Any) -> Any:
        shape = self._get("argument_shape", argument)
        name, lengths, strides = self._describe(shape)
        size, dtype = self._get("shape_bytes", shape, kind=c_size_t).value, numpy_dtype(name)
        data = (ctypes.c_char * size).from_address(self._get("argument_buffer", argument).value)
        return np.ndarray(lengths, dtype, data, strides=[stride * dtype.itemsize for stride in strides]).copy()

    def _run_on_gpu(self, made: contextlib.ExitStack, inputs: Mapping[str, Any]) -> list[Any]:
        import torch

        outputs = {}
        for name in sorted(
            self._shapes.keys() - {*inputs, *self._weights}, key=lambda name: int(re.split(r"\D", name)[-1] or 0)
        ):
            dtype, lengths, strides = self._describe(self._shapes[name])
            outputs[name] = torch.empty_strided(lengths, strides, dtype=getattr(torch, dtype), device=self.device)
        self._point_at({**inputs, **outputs})
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        results = self._get("program_run_async", self._program, self._parameters, stream, c_char_p(b"ihipStream_t"))
        made.callback(self._call, "arguments_destroy", results)
        return [tensor for name, tensor in outputs.items() if "#output_" in name]

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        with contextlib.ExitStack() as made:
            if self.device != "cpu":
                return self._run_on_gpu(made, inputs)
            self._point_at(inputs)
            results = self._get("program_run", self._program, self._parameters)
            made.callback(self._call, "arguments_destroy", results)
            count = self._get("arguments_size", results, kind=c_size_t).value
            return [self._to_array(self._get("arguments_get", results, c_size_t(index))) for index in range(count)]


class ProgramInChild:
    """Runs an engine in a child process, for the MIGraphX of scripts/setup-migraphx, which needs its own C library."""

    device = "cpu"

    def __init__(self, wrapper: Path, engine: Path) -> None:
        self._memory = os.memfd_create("weights")
        weakref.finalize(self, os.close, self._memory)
        command = [str(wrapper), sys.executable, "-P", "-m", __name__, str(engine), str(self._memory)]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[self._memory])
        weakref.finalize(self, _stop, self._child)
        # Until the child has read the file, a build could put another in its place.
        if not self._child.stdout or not self._child.stdout.read(1):
            raise KilnError(f"MIGraphX could not load {engine}; it printed the reason. Build the engine again.")

    def bind(self, slots: Sequence[Slot]) -> Mapping[str, Any]:
        os.ftruncate(self._memory, total_size(slots) or 1)
        self._ask(list(slots))
        return buffers.on_host(slots, self._memory)

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self._ask(inputs)

    def _ask(self, message: Mapping[str, Any] | list[Slot]) -> list[Any]:
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump(message, self._child.stdin)
            self._child.stdin.flush()
            return list(pickle.load(self._child.stdout))
        except (EOFError, OSError):
            raise KilnError("MIGraphX stopped while running the engine; it printed the reason.") from None


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), child:
        child.kill()


def _serve(engine: Path, memory: int) -> None:
    with os.fdopen(os.dup(1), "wb") as replies, contextlib.suppress(EOFError):
        os.dup2(2, 1)
        program = Program(LIBRARY, engine, on_gpu=False)
        os.write(replies.fileno(), b"\n")
        while True:
            message = pickle.load(sys.stdin.buffer)
            pickle.dump(list(program.bind(message, memory)) if isinstance(message, list) else program(message), replies)
            replies.flush()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))

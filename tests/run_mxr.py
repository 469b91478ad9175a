"""Loads an .mxr through MIGraphX's C API and runs it: run_mxr.py ENGINE INPUTS.npz OUTPUTS.npz."""

import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

import ml_dtypes
import numpy as np

library = ctypes.CDLL("libmigraphx_c.so.3")
# The values of migraphx_shape_datatype_t.
DTYPES = {2: np.bool_, 3: np.float16, 4: np.float32, 10: np.int32, 17: ml_dtypes.bfloat16}


def call(name, *arguments):
    assert getattr(library, f"migraphx_{name}")(*arguments) == 0, name


def get(name, *arguments, kind=c_void_p):
    call(name, byref(result := kind()), *arguments)
    return result


def numbers(name, shape):
    call(name, byref(items := POINTER(c_size_t)()), byref(count := c_size_t()), shape)
    return items[: count.value]


def dtype_of(shape):
    return np.dtype(DTYPES[get("shape_type", shape, kind=c_int).value])


def to_array(argument):
    shape = get("argument_shape", argument)
    data = ctypes.string_at(get("argument_buffer", argument), get("shape_bytes", shape, kind=c_size_t).value)
    strides = [stride * dtype_of(shape).itemsize for stride in numbers("shape_strides", shape)]
    return np.ndarray(numbers("shape_lengths", shape), dtype_of(shape), data, strides=strides).astype(np.float32)


def main(engine, inputs, outputs):
    program = get("load", c_char_p(engine.encode()), get("file_options_create"))
    shapes, parameters, alive = get("program_get_parameter_shapes", program), get("program_parameters_create"), []
    for name, values in np.load(inputs).items():
        shape = get("program_parameter_shapes_get", shapes, c_char_p(name.encode()))
        assert numbers("shape_lengths", shape) == list(values.shape), name
        alive.append(np.ascontiguousarray(values, dtype_of(shape)))
        argument = get("argument_create", shape, c_void_p(alive[-1].ctypes.data))
        call("program_parameters_add", parameters, c_char_p(name.encode()), argument)
    results = get("program_run", program, parameters)
    count = get("arguments_size", results, kind=c_size_t).value
    np.savez(outputs, *(to_array(get("arguments_get", results, c_size_t(index))) for index in range(count)))


if __name__ == "__main__":
    main(*sys.argv[1:])

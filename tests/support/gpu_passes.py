"""Applies the passes of MIGraphX's GPU target that need no device, and runs what they leave on its CPU target.

As a program, it is the process that runs it. MIGraphX 2.14 cannot load a compiled `quant_dot`, so it compiles there.
"""

import pickle
import subprocess
import sys
from ctypes import c_char_p
from pathlib import Path

import numpy as np

from modelkiln.backends.migraphx import backend as migraphx
from modelkiln.backends.migraphx import c_api
from modelkiln.util.arrays import numpy_dtype

# These are in the order of gpu/target.cpp. Only a MIGraphX without rocMLIR has rewrite_quantization there.
PASSES = """normalize_ops eliminate_identity simplify_qdq rewrite_quantization simplify_reshapes eliminate_pad
inline_module rewrite_pooling rewrite_gelu optimize_module simplify_reshapes optimize_module"""


def passed(job, has_mlir=True):
    """Returns the program that the passes leave of a job's graph, and saves it as the job's engine."""
    from modelkiln.backends.migraphx.passes import parse

    driver = migraphx.find_driver().driver
    names = [name for name in PASSES.split() if not (has_mlir and name == "rewrite_quantization")]
    options = [word for name in names for word in ("-p", name, "-p", "dead_code_elimination")]
    command = [driver, "read", job.graph, *migraphx._input_dims(job), *options, "--binary", "-o", job.engine]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return parse(subprocess.check_output([driver, "read", job.engine, "--migraphx"], text=True).splitlines())


def run(job, inputs, slots=(), weights=b""):
    """Returns the results of the program that `passed` has saved."""
    wrapper = Path(migraphx.find_driver().driver).resolve().with_name("with-migraphx")
    command = [*([wrapper] if wrapper.exists() else []), sys.executable, __file__, job.engine]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps((inputs, slots, weights))))


def fill(runner, slots, weights):
    arrays = runner.bind(slots)
    for slot in slots:
        values = np.frombuffer(weights[slot.offset :][: slot.length], numpy_dtype(slot.dtype))
        arrays[slot.name][...] = values.reshape(arrays[slot.name].shape)


class Uncompiled(c_api.Program):
    def _get(self, name, *arguments, **kind):
        result = super()._get(name, *arguments, **kind)
        if name == "load":
            target, options = self._get("target_create", c_char_p(b"ref")), self._get("compile_options_create")
            self._call("program_compile", result, target, options)
        return result


if __name__ == "__main__":
    given, bound, data = pickle.load(sys.stdin.buffer)
    fill(program := Uncompiled(c_api.LIBRARY, Path(sys.argv[1])), bound, data)
    pickle.dump(program(given), sys.stdout.buffer)

"""Finds the environment variables that change what MIGraphX compiles, and sets them for a compile."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from modelkiln.errors import KilnError
from modelkiln.store import digests

# Any other may change the result, also one that a later release adds.
_HARMLESS = re.compile(
    r"MIGRAPHX_((TRACE|TIME|DEBUG|LOG|VERIFY)_.*|.*_DUMP.*|VALIDATE_MATCHES|GPU_COMPILE_PARALLEL|PROBLEM_CACHE"
    r"|MLIR_TUNING_CFG)"
)
_TUNING_FILE = "MIGRAPHX_MLIR_TUNING_DB"
_OPERATIONS = "MIGRAPHX_MLIR_USE_SPECIFIC_OPS"
_BY_THE_USER = "attention forced"
"""In a key, it tells the user's own request for fused attention from our default, which may be withdrawn."""
# rocMLIR fuses attention only with matrix instructions. Instinct GPUs have them for every type, and RDNA 3 and 4 for
# fp16 and bf16.
_FUSES_ANY_TYPE = re.compile(r"gfx9(08|0a|[45].)")
_FUSES_16_BITS = re.compile(r"gfx1[12]..")
# MIOpen, rocBLAS, hipBLASLt and Composable Kernel choose their kernels on the GPU, and rocMLIR does not.
_WITHOUT_A_GPU = ("convolution", "convolution_backwards", "dot", "fused")
_NEED_A_GPU = ("MIGRAPHX_DISABLE_MLIR", "MIGRAPHX_ENABLE_CK", "MIGRAPHX_ENABLE_MIOPEN_POOLING")


def _here() -> dict[str, str]:
    found = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("MIGRAPHX_") and not _HARMLESS.fullmatch(name)
    }
    if (file := Path(found.get(_TUNING_FILE, ""))).is_file():
        found[_TUNING_FILE] = digests.of_file(file)
    return found


def is_enabled(variables: Mapping[str, str], name: str) -> bool:
    return variables.get(name) in ("1", "enable", "enabled", "yes", "true")


def wanted(target: str) -> dict[str, str]:
    """Returns the user's variables, with a request for fused attention, which MIGraphX makes on few GPUs by itself."""
    variables = _here()
    if _FUSES_16_BITS.fullmatch(target) and variables.get(_OPERATIONS) == "attention":
        return variables | {_BY_THE_USER: "true"}
    if _FUSES_16_BITS.fullmatch(target) or _FUSES_ANY_TYPE.fullmatch(target):
        return {_OPERATIONS: "attention"} | variables
    return variables


def must_unfuse_fp32(variables: Mapping[str, str], target: str) -> bool:
    """Says whether our request for fused attention would break a graph that has attention in fp32."""
    is_ours = variables.get(_OPERATIONS) == "attention" and _BY_THE_USER not in variables
    return is_ours and bool(_FUSES_16_BITS.fullmatch(target))


def unfused(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name != _OPERATIONS}


def for_absent_gpu(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with every product left to rocMLIR, and refuses any that asks for another library."""
    operations = list(filter(None, variables.get(_OPERATIONS, "").split(",")))
    others = [name for name in _NEED_A_GPU if is_enabled(variables, name)]
    if variables.get("MIGRAPHX_SET_GEMM_PROVIDER"):
        others.append("MIGRAPHX_SET_GEMM_PROVIDER")
    if any(operation[0] in "~!" and operation[1:] != "attention" for operation in operations):
        others.append(_OPERATIONS)
    if others:
        raise KilnError(f"{others[0]} asks for kernels that are chosen on the GPU. Unset it, or build on that GPU.")
    return {**variables, _OPERATIONS: ",".join(dict.fromkeys([*operations, *_WITHOUT_A_GPU]))}


def apply(variables: Mapping[str, str]) -> None:
    """Gives this process just these, so that a cluster's node builds what the key says."""
    here = _here()
    if _TUNING_FILE in variables and here.get(_TUNING_FILE) != variables[_TUNING_FILE]:
        raise KilnError(
            f"On the machine that compiles the engine, {_TUNING_FILE} is unset or names another file than on the one "
            "that asked for it. Copy the file there, and set the variable to the copy."
        )
    for name in here.keys() - variables.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in variables.items() if name not in (_TUNING_FILE, _BY_THE_USER)})

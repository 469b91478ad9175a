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
# By itself, MIGraphX fuses attention only on gfx94x.
_ON_A_GPU = {"MIGRAPHX_MLIR_USE_SPECIFIC_OPS": "attention"}


def _here() -> dict[str, str]:
    found = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("MIGRAPHX_") and not _HARMLESS.fullmatch(name)
    }
    if (file := Path(found.get(_TUNING_FILE, ""))).is_file():
        found[_TUNING_FILE] = digests.of_file(file)
    return found


def wanted(target: str) -> dict[str, str]:
    return _here() if target == "ref" else _ON_A_GPU | _here()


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
    os.environ.update({name: value for name, value in variables.items() if name != _TUNING_FILE})

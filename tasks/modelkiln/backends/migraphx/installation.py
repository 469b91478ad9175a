"""Finds the installed MIGraphX, which is its Python module where that imports, and otherwise migraphx-driver."""

import contextlib
import functools
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln.store import digests, memo
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_own_json

DRIVER_VARIABLE = "MODELKILN_MIGRAPHX_DRIVER"
# PyPI has an empty package of the same name.
_MODULE_PROBE = "import migraphx; migraphx.parse_onnx; print('MIGraphX Version:', migraphx.__version__)"


class Installation(NamedTuple):
    version: str
    driver: str | None
    folders: Sequence[Path] = ()
    """Its module or driver, and the libraries that those load, lie in these."""


def rocm() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"))


def _stamps(paths: list[str]) -> list[list[int]]:
    return [list(memo.stamp(Path(path))) for path in paths]


def _probe(command: list[str], program: str) -> Installation | None:
    """Returns the version that `command` prints and the folders of the program and its libraries, with no driver.

    That takes longer than a whole build with nothing to do, so it is remembered for as long as the program and the
    MIGraphX libraries that it loaded stay the same.
    """
    entry = cache_folder("compilers") / digests.of_json([command, program, os.environ.get("LD_LIBRARY_PATH")])
    with contextlib.suppress(OSError, ValueError, TypeError):
        version, files, stamps = read_own_json(entry)
        if _stamps(files) == stamps:
            return Installation(version, None, [Path(file).parent for file in files])
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=120,
            stdin=subprocess.DEVNULL, env={**os.environ, "LD_DEBUG": "files"},
        )  # fmt: skip
    except (OSError, subprocess.SubprocessError):
        return None
    if not (match := re.search(r"MIGraphX Version: (\S+)", done.stdout + done.stderr)):
        return None
    # The module writes 2.14.0.dev+abc where the driver writes 2.14.0.abc.
    version = re.sub(r"dev\+?", "", match[1]).rstrip(".")
    files = [program, *re.findall(r"calling init: (.*libmigraphx.*)", done.stderr)]
    if len(files) > 1:
        with contextlib.suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(json.dumps([version, files, _stamps(files)]), encoding="utf-8")
    return Installation(version, None, [Path(file).parent for file in files])


@functools.cache
def find() -> Installation | None:
    if sys.platform == "win32":
        return None
    module = importlib.util.find_spec("migraphx")
    if module and module.origin and (probed := _probe([sys.executable, "-P", "-c", _MODULE_PROBE], module.origin)):
        return probed
    return find_driver()


def find_driver() -> Installation | None:
    named = os.environ.get(DRIVER_VARIABLE)
    names = [Path(named).expanduser()] if named else [Path("migraphx-driver"), rocm() / "bin" / "migraphx-driver"]
    paths = (shutil.which(str(name)) for name in names)
    driver = next((str(Path(found).absolute()) for found in paths if found), None)
    probed = _probe([driver, "--version"], driver) if driver else None
    return probed._replace(driver=driver) if probed else None

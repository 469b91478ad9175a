"""Hands an optimized graph to a backend."""

from pathlib import Path
from typing import Any

from modelkiln.backends import BACKENDS
from modelkiln.backends.base import Job
from modelkiln.errors import KilnError


def run(folder: Path, backend: str, graph: str, engine: str, **job: Any) -> dict[str, Any]:
    output = folder / engine
    note = BACKENDS[backend].compile(Job(Path(graph), output, **job))
    if not output.exists() or not output.stat().st_size:
        raise KilnError(f"{backend} reported success but wrote no engine.")
    return {"note": note}

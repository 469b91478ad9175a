"""Hands an optimized graph to a backend."""

from pathlib import Path
from typing import Any

from modelkiln.backends import all_backends
from modelkiln.backends.base import ENGINE_FIGURES, Backend, Job
from modelkiln.errors import KilnError
from modelkiln.requests import CompileRequest, GraphAlone
from modelkiln.store import manifest
from modelkiln.util import progress


def _without_weights(job: Job, folder: Path, backend: Backend) -> Job:
    """Returns the job for a copy of its graph that takes the weights as inputs."""
    import onnx_ir as ir

    from modelkiln.backends.four_bits import take_as_bytes
    from modelkiln.graph.optimize import hide_weights

    model, graph = ir.load(job.graph), folder / job.graph.name
    weights = {str(weight.name) for weight in hide_weights(model.graph)}
    if not backend.binds_four_bits:
        take_as_bytes(model)
    ir.save(model, graph)
    return job._replace(graph=graph, weights=weights)


def run(request: CompileRequest, folder: Path) -> dict[str, Any]:
    engine, toolchain = folder / request.output, request.toolchain
    backend = all_backends()[toolchain["backend"]]
    graph, old = request.files.graph.path, request.with_old_weights.value
    job = Job(graph, engine, toolchain["target"], request.shapes, request.options, toolchain["GPU"], old)
    job = job._replace(is_traced=request.is_traced.value, variables=request.variables)
    job = _without_weights(job, folder, backend) if isinstance(request.files, GraphAlone) else job
    # An engine that is refitted keeps its kernels.
    before = manifest.read(manifest.path_for(old)) if old else None
    stats = {name: before.stats[name] for name in ENGINE_FIGURES if before and name in before.stats}
    stats |= {"note": None, **(backend.compile(job) or {})}
    if stats["note"]:
        progress.info(stats["note"])
    if not engine.exists() or not engine.stat().st_size:
        raise KilnError(
            f"{toolchain['backend']} reported success but wrote no engine. Check its installation with `doctor`."
        )
    stats |= {"calibration": origin} if (origin := request.calibration.value) else {}
    return {**stats, "interface": request.interface.value}

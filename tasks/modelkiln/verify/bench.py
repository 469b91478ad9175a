"""Times an engine and PyTorch, each alone in a process."""

import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from modelkiln.backends import all_backends
from modelkiln.requests import BenchRequest
from modelkiln.runtime.engine import manifest_of, open_engine, open_graph
from modelkiln.runtime.examples import cast_for, example_inputs
from modelkiln.util import progress
from modelkiln.util.arrays import to_torch
from modelkiln.util.units import human_size

FORMAT = 1
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 3, 3, 200
Call = Callable[[], Any]


def _ours(request: BenchRequest, inputs: dict[str, Any], device: str, scratch: Path) -> Call:
    engine = (
        open_engine(request.engine.path, request.run_options)
        if request.engine and not request.why_not_run
        else open_graph(request.files.graph.path)
    )
    feed = {
        name: each if device == "cpu" else to_torch(each, device) for name, each in cast_for(engine, inputs).items()
    }
    return lambda: engine(**feed)


def _embedded(request: BenchRequest, inputs: dict[str, Any], device: str, scratch: Path) -> Call:
    return _ours(request._replace(engine=request.embedded), inputs, device, scratch)


def _pytorch(request: BenchRequest, inputs: dict[str, Any], device: str, scratch: Path) -> Call:
    import torch

    from modelkiln.verify.reference import Reference

    module = Reference(request.module, request.reference.value, scratch)
    types = {
        name: dtype for name, (dtype, _) in manifest_of(request.files.graph.path).stats["interface"]["inputs"].items()
    }
    # A CPU is slow in the narrow types, so there PyTorch has the advantage of fp32.
    narrow = next((getattr(torch, name) for name in types.values() if name.endswith("float16")), None)
    dtype = narrow if narrow and device != "cpu" else torch.float32
    module.model.to(device, dtype)
    tensors = {name: to_torch(value, device) for name, value in inputs.items()}
    tensors = {
        name: tensor.to(dtype) if types[name].endswith("float16") else tensor for name, tensor in tensors.items()
    }
    return lambda: module(tensors)


def _memory(device: str) -> int:
    if device == "cpu":
        process = psutil.Process()
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    import torch

    free, total = torch.cuda.mem_get_info(device)
    return int(total - free)


def _finish(device: str) -> None:
    if device != "cpu":
        import torch

        torch.cuda.synchronize(device)


def _measure(
    prepare: Callable[[BenchRequest, dict[str, Any], str, Path], Call],
    request: BenchRequest,
    device: str,
    scratch: Path,
) -> dict[str, Any]:
    idle = 0 if device == "cpu" else _memory(device)
    call = prepare(request, example_inputs(request.module, request.sizes), device, scratch)
    call()  # The first call allocates and tunes.
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (sum(times) < _SECONDS and len(times) < _MOST_RUNS):
        _finish(device)
        started = time.perf_counter()
        call()
        _finish(device)
        times.append(time.perf_counter() - started)
    milliseconds = {"median_ms": 1e3 * statistics.median(times), "min_ms": 1e3 * min(times), "max_ms": 1e3 * max(times)}
    return {**milliseconds, "runs": len(times), "device": device, "memory_bytes": _memory(device) - idle}


def run(request: BenchRequest, folder: Path) -> dict[str, Any]:
    name, device, others = "optimized ONNX", "cpu", {}
    if request.engine and not request.why_not_run:
        built = manifest_of(request.engine.path).inputs
        name, device = built["backend"], all_backends()[built["backend"]].device(built)
        if request.embedded:
            others[f"{name}, embedded weights"] = _embedded
        elif built.get("runtime_weights"):
            progress.info("build it once with runtime_weights=false, and that engine is measured beside this one")
    else:
        progress.info(
            f"the engine cannot run here ({request.why_not_run}), so this measures the optimized ONNX on the CPU"
        )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        contenders = {name: _ours, **others, "PyTorch": _pytorch}
        results = {
            each: pool.submit(_measure, prepare, request, device, folder).result()
            for each, prepare in contenders.items()
        }
    document = {"format": FORMAT, "sizes": request.sizes, "results": results}
    (folder / request.output).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8", newline="\n")
    summary = [
        f"{name:{max(map(len, results))}} {each['median_ms']:9.1f} ms {human_size(each['memory_bytes']):>8} "
        f"on {device}, {results['PyTorch']['median_ms'] / each['median_ms']:.2f}× PyTorch's speed "
        f"(median of {each['runs']})"
        for name, each in results.items()
    ]
    return {"results": results, "summary": summary}

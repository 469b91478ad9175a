"""Times an engine, PyTorch and torch.compile, each alone in a process."""

import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import psutil

from modelkiln.backends import all_backends
from modelkiln.checking.comparison import Comparison
from modelkiln.errors import KilnError
from modelkiln.runtime.engine import manifest_of, open_engine, open_graph
from modelkiln.runtime.examples import cast_for, example_inputs
from modelkiln.util import progress
from modelkiln.util.arrays import to_torch
from modelkiln.util.wording import one_line

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 3, 3, 200
PYTORCH, _COMPILED = "PyTorch", "torch.compile"
_OFF_SWITCHES = ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE")
Inference = Callable[[], Any]
Prepare = Callable[[Comparison, dict[str, Any], str, Path], Inference]
"""Loads a contender, given the request, the inputs, the device and a scratch folder."""


def _ours(request: Comparison, inputs: dict[str, Any], device: str, scratch: Path) -> Inference:
    candidate = request.candidate
    if path := candidate.runnable_engine:
        engine = open_engine(path, candidate.run_options)
    else:
        engine = open_graph(candidate.files.graph.path)
    feed = cast_for(engine, inputs)
    if device != "cpu":
        feed = {name: to_torch(values, device) for name, values in feed.items()}
    return lambda: engine(**feed)


def _pytorch(request: Comparison, inputs: dict[str, Any], device: str, scratch: Path) -> Inference:
    import torch

    from modelkiln.checking.reference import Reference

    module = Reference(request.module, request.reference.value._replace(by_layer=False), scratch)
    interface = manifest_of(request.candidate.files.graph.path).stats["interface"]
    types = {name: dtype for name, (dtype, _) in interface["inputs"].items()}
    # A CPU is slow in the narrow types, so there PyTorch has the advantage of fp32.
    narrow = next((getattr(torch, name) for name in types.values() if name.endswith("float16")), None)
    dtype = narrow if narrow and device != "cpu" else torch.float32
    module.model.to(device, dtype)
    tensors = {name: to_torch(value, device) for name, value in inputs.items()}
    tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items() if types[name].endswith("float16")}
    return lambda: module(tensors)


def _compiled(request: Comparison, inputs: dict[str, Any], device: str, scratch: Path) -> Inference:
    import torch

    compiled: Inference = torch.compile(_pytorch(request, inputs, device, scratch))
    return compiled


def _memory(device: str) -> int:
    if device == "cpu":
        process = psutil.Process()
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    import torch

    free, total = torch.cuda.mem_get_info(device)
    return int(total - free)


def _synchronize(device: str) -> None:
    if device != "cpu":
        import torch

        torch.cuda.synchronize(device)


def _measure(prepare: Prepare, request: Comparison, device: str, scratch: Path) -> dict[str, Any]:
    idle = 0 if device == "cpu" else _memory(device)
    call = prepare(request, example_inputs(request.module, request.sizes), device, scratch)
    started = time.perf_counter()
    call()  # The first call allocates, tunes or compiles.
    _synchronize(device)
    first = time.perf_counter() - started
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (sum(times) < _SECONDS and len(times) < _MOST_RUNS):
        _synchronize(device)
        started = time.perf_counter()
        call()
        _synchronize(device)
        times.append(time.perf_counter() - started)
    milliseconds = {"median_ms": 1e3 * statistics.median(times), "min_ms": 1e3 * min(times), "max_ms": 1e3 * max(times)}
    milliseconds["first_ms"] = 1e3 * first
    return {**milliseconds, "runs": len(times), "device": device, "memory_bytes": _memory(device) - idle}


def _in_a_process(prepare: Prepare, request: Comparison, device: str, scratch: Path) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare, request, device, scratch).result()


def _with_pytorch(request: Comparison, device: str, scratch: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Measures PyTorch, which may not fit where a split engine does, and torch.compile, which needs a compiler."""
    results, missing = {}, {}
    for name, prepare in ((PYTORCH, _pytorch), (_COMPILED, _compiled)):
        if name == _COMPILED and (variable := next((key for key in _OFF_SWITCHES if os.environ.get(key) == "1"), None)):
            missing[name] = f"{variable} turns it off"
        elif missing:
            missing[name] = "PyTorch was not"
        else:
            try:
                results[name] = _in_a_process(prepare, request, device, scratch)
            except KilnError:
                raise
            except BrokenProcessPool:
                missing[name] = "its process died, probably for lack of memory"
            except Exception as error:
                traceback.print_exc()
                missing[name] = one_line(f"it failed with {type(error).__name__}: {error}")
    return results, missing


def timings(request: Comparison, scratch: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns by its name the time and memory of each contender, and why each of the others was not measured."""
    name, device, others = "optimized ONNX", "cpu", {}
    if path := request.candidate.runnable_engine:
        built = manifest_of(path).inputs
        name, device = built["backend"], all_backends()[built["backend"]].device(built)
        if request.embedded:
            embedded = request._replace(candidate=request.candidate._replace(engine=request.embedded))
            others[f"{name}, embedded weights"] = embedded
        elif built.get("runtime_weights"):
            progress.info(
                "build it once with runtime_weights=false and no split, and that engine is measured beside this one"
            )
    else:
        why = request.candidate.why_not_run
        progress.info(f"the engine cannot run here ({why}), so this measures the optimized ONNX on the CPU")
    ours = {label: _in_a_process(_ours, own, device, scratch) for label, own in {name: request, **others}.items()}
    theirs, missing = _with_pytorch(request, device, scratch)
    return ours | theirs, missing

"""Times one contender, an engine or PyTorch, alone in its process."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from modelkiln.arrays import to_torch
from modelkiln.runtime.engine import open_engine, open_graph
from modelkiln.runtime.examples import cast_for, example_inputs

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 3, 3, 200


def _pytorch(
    reference: dict[str, Any], inputs: dict[str, Any], types: dict[str, str], device: str
) -> Callable[[], Any]:
    import torch

    from modelkiln.workers.verify.reference import Reference

    module = Reference(**reference)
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

    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def _finish(device: str) -> None:
    if device != "cpu":
        import torch

        torch.cuda.synchronize()


def run(
    folder: Path, example: dict[str, Any], device: str, path: str | None = None, is_engine: bool = False, **pytorch: Any
) -> dict[str, Any]:
    inputs, idle = example_inputs(**example), 0 if device == "cpu" else _memory(device)
    if path is None:
        call = _pytorch(pytorch["reference"], inputs, pytorch["types"], device)
    else:
        engine = (open_engine if is_engine else open_graph)(Path(path))
        feed = {n: v if device == "cpu" else to_torch(v, device) for n, v in cast_for(engine, inputs).items()}

        def call() -> Any:
            return engine(**feed)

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

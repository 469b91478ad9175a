"""Builds each of diffusers' transformers and autoencoders from one observed call, and prints docs/models.md's table.

    python benchmarks/sweep.py SCRATCH_FOLDER [CLASS…]

Each is compared with PyTorch in ONNX Runtime in fp32, compiled by TensorRT-RTX in bf16, and run by MIGraphX's `ref`.
A result that is in the folder already is not worked out again.
"""

import json
import multiprocessing
import os
import pkgutil
import re
import shutil
import signal
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from descriptions import PUBLISHED
from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.graph import export  # noqa: F401 (each fork would import it again)
from modelkiln.graph.optimize import write_optimized
from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.models import nesting, observed
from modelkiln.models.spec import ObservedNetwork
from modelkiln.observe import VALUES, PartRequest
from modelkiln.observe.observe import Recorder
from modelkiln.observe.setup import watched
from modelkiln.observe.valueless import Valueless, WithoutNoise
from modelkiln.runtime.engine import Engine
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.stages import trace
from modelkiln.store.keys import Flat, Unkeyed
from modelkiln.store.layout import GRAPH, LAYOUT, OPTIMIZED_GRAPH, WEIGHTS, parse_layout
from modelkiln.util.arrays import numpy_dtype
from modelkiln.util.seeding import seeded_values
from scale import IS_MINIATURE

KINDS = ("transformers", "autoencoders")
STEPS = ("onnx", "plan", "mxr")
TOLERANCE = 1e-4
SECONDS = {"onnx": 300, "plan": 300, "mxr": 60}
"""MIGraphX's `ref` computes one value at a time, so a step that takes longer than this is given up."""
MINIATURE = {
    "class": "DiTTransformer2DModel",
    "kind": "transformers",
    "config": {"sample_size": 4, "num_layers": 1, "attention_head_dim": 4, "num_attention_heads": 2},
    "call": {
        "hidden_states": {"tensor": {"shape": [1, 4, 4, 4], "dtype": "float32"}},
        "timestep": {"tensor": {"shape": [1], "dtype": "int64", "fill": 500}},
        "class_labels": {"tensor": {"shape": [1], "dtype": "int64", "values": [3]}},
    },
}


def arguments(value: Any, noise: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        # JSON has made lists of the tuples of sizes.
        items = [arguments(item, noise) for item in value]
        return tuple(items) if all(isinstance(item, int) for item in items) else items
    if isinstance(value, str) and (path := re.fullmatch(r"<([\w.]+) object at \w+>", value)):
        return pkgutil.resolve_name(path[1])(num_layers=64)
    if not isinstance(value, dict):
        return value
    if "tensor" not in value:
        return {int(key) if key.isdigit() else key: arguments(item, noise) for key, item in value.items()}
    shape, dtype = value["tensor"]["shape"], getattr(torch, value["tensor"]["dtype"])
    if "values" in value["tensor"]:
        return torch.tensor(value["tensor"]["values"], dtype=dtype).reshape(shape)
    if "fill" in value["tensor"]:
        return torch.full(shape, value["tensor"]["fill"], dtype=dtype)
    return noise(torch.randn(shape).to(dtype))


class Model:
    def __init__(self, row: dict[str, Any], folder: Path) -> None:
        self.folder, part = folder, PartRequest("diffusers", row["class"], row["config"], {})
        if list(row["call"]) == ["sample"]:  # One picture or video takes an autoencoder long enough.
            row["call"]["sample"]["tensor"]["shape"][0] = 1
        network = watched("model", part)
        with torch.no_grad(), WithoutNoise():
            network.module(**arguments(row["call"], Valueless))
        recorder = Recorder({"model": part}, [{}], folder)
        (self.call,) = recorder.calls(network, network.sightings, is_denoiser=True)
        recorder.save([self.call])
        found = ObservedNetwork("model", "diffusers", row["class"], [self.call], {}, str(time.time()), folder / VALUES)
        self.spec = observed.module_of(found, row["config"])

        torch.manual_seed(0)
        self.module = getattr(diffusers, row["class"]).from_config(row["config"]).eval()
        for name, tensor in self.module.named_parameters():
            tensor.data = torch.as_tensor(seeded_values(name, tuple(tensor.shape), 0)).to(tensor.dtype)
        given, leaves, results = arguments(row["call"], lambda noise: noise), {}, {}
        nesting.describe(given, "", leaves)
        inputs = {name: observed.as_input(kind, leaves[name]) for name, (kind, *_) in self.call.inputs.items()}
        self.inputs = {
            name: tensor.numpy().astype(self.call.inputs[name][1] or "float32") for name, tensor in inputs.items()
        }
        with torch.no_grad():
            nesting.describe(self.module(**given), observed.RESULT, results)
        self.expected = {name: results[name].numpy() for name in self.call.outputs}
        self.shapes = {name: [list(values.shape)] * 3 for name, values in self.inputs.items()}

    def graph(self, precision: str) -> tuple[Path, dict[str, Any]]:
        """Returns the optimized graph, with the module's weights beside it, and its interface."""
        (folder := self.folder / precision).mkdir(exist_ok=True)
        opset = 22 if precision == "bf16" else 18
        trace.run(trace.TraceRequest(self.spec, precision, (), opset, False, Flat(), Unkeyed(None)), folder)
        state = self.module.state_dict()
        with (folder / WEIGHTS).open("wb") as file:
            for slot in parse_layout(json.loads((folder / LAYOUT).read_text(encoding="utf-8"))):
                file.seek(slot.offset)
                file.write(state[slot.name].numpy().astype(numpy_dtype(slot.dtype)).tobytes())
        return folder / OPTIMIZED_GRAPH, write_optimized(folder / GRAPH, True, folder)["interface"]

    def compiled(self, name: str, target: str, precision: str) -> tuple[Path, dict[str, Any], dict[str, Any]]:
        (graph, interface), backend = self.graph(precision), all_backends()[name]
        options, engine = backend.resolve_options({}, precision), self.folder / f"model{backend.suffix}"
        backend.compile(Job(graph, engine, target, self.shapes, options, is_traced=True))
        assert engine.stat().st_size
        return engine, interface, options | {"target": target}

    def require_match(self, engine: Engine) -> None:
        for name, actual in engine(**self.inputs).items():
            error = np.linalg.norm(actual - self.expected[name]) / np.linalg.norm(self.expected[name])
            assert error < TOLERANCE, f"{name} has a relative L2 error of {error:.1e}"

    def onnx(self) -> str:
        graph, interface = self.graph("fp32")
        self.require_match(engine := Engine(graph, interface, (RoundingRunner(graph), {})))
        return "guarded" if engine.guards.get("values") else "yes"

    def plan(self) -> str:
        self.compiled("tensorrt-rtx", "sm89", "bf16")
        return "yes"

    def mxr(self) -> str:
        path, interface, built = self.compiled("migraphx", "ref", "fp32")
        runner = all_backends()["migraphx"].open(path, built, list(interface["outputs"]))
        self.require_match(Engine(path, interface, (runner, {})))
        return "yes"


def attempt(row: dict[str, Any], step: str, result: Path) -> None:
    """Runs in a process of its own, which a compiler may crash."""
    os.setsid()
    for descriptor in (1, 2):
        os.dup2(os.open(result.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    (folder := result.with_suffix(".files")).mkdir(exist_ok=True)
    try:
        outcome = getattr(Model(row, folder), step)()
    except Exception as error:
        traceback.print_exc()
        outcome = f"no: {error if isinstance(error, NotRecordable) else ' '.join(str(error).split())[:200]}"
    result.write_text(outcome, encoding="utf-8")


def outcome_of(row: dict[str, Any], step: str, scratch: Path) -> str:
    if not (result := scratch / f"{row['class']}.{step}.txt").exists():
        (process := multiprocessing.get_context("fork").Process(target=attempt, args=(row, step, result))).start()
        process.join(SECONDS[step])
        if is_slow := process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
        if not result.exists():
            result.write_text(f"no: over {SECONDS[step]} s" if is_slow else "no: it crashes", encoding="utf-8")
        shutil.rmtree(result.with_suffix(".files"), ignore_errors=True)
    return result.read_text(encoding="utf-8")


def main(scratch: Path, only: list[str]) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    os.environ["MODELKILN_CACHE_DIR"] = str(scratch / "cache")
    lines = [] if IS_MINIATURE else (PUBLISHED / "small-configs.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [row for row in map(json.loads, lines) if row["kind"] in KINDS and row["class"] in (only or [row["class"]])]
    # This imports, once for all forks, what the libraries only import when they need it.
    Model(MINIATURE, scratch)
    passed, counts, notes = defaultdict(int), defaultdict(int), []
    for row in rows or [MINIATURE]:
        counts[row["kind"]] += 1
        for step in STEPS:
            outcome = outcome_of(row, step, scratch)
            passed[row["kind"], step] += not outcome.startswith("no")
            if outcome != "yes":
                notes.append(f"| `{row['class']}` | {step} | {outcome} |")
            if outcome.startswith("no") and step == "onnx":
                break
    print(
        "| Classes | Tried | Match PyTorch in ONNX Runtime | Build a `.plan` | Run as an `.mxr` |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for kind, count in counts.items():
        print(f"| {kind.capitalize()} | {count} | {' | '.join(str(passed[kind, step]) for step in STEPS)} |")
    print("\n| Class | Step | Outcome |\n|---|---|---|", *notes, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])

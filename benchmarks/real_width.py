"""Runs two blocks of each transformer at its real width beside PyTorch, on seeded weights and over 4,096 tokens.

Usage: python benchmarks/real_width.py SCRATCH_FOLDER [NAME…]

The truth is the library's own model in fp32. The bf16 graph has every result rounded, as `verify` runs it, and its
error may be at most twice that of the library's model loaded in bf16. The exit status says whether all have passed.
"""

import argparse
import gc
import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

import checkpoints
import descriptions
from modelkiln.checking.comparison import TOLERANCES
from modelkiln.config.load import load_project
from modelkiln.models import find_network
from modelkiln.models.files import class_in
from modelkiln.models.library import LibraryArchitecture
from modelkiln.plan import Plan
from modelkiln.runtime.engine import open_graph
from modelkiln.runtime.examples import cast_for, example_inputs
from modelkiln.store.layout import OPTIMIZED_GRAPH, of_call
from modelkiln.util.seeding import seeded_values
from observed_configs import MODELS
from scale import scratch_folder, sized


class Case(NamedTuple):
    published: str | None
    """With None, it is the one of this name among the families that are built by observing."""
    depth: Mapping
    sizes: Mapping = {"height": 1024, "width": 1024}
    bias: float = 1
    """The biases of its queries and keys are multiplied by this."""


_TWO, _ONE_OF_EACH = {"num_layers": 2}, {"num_layers": 1, "num_single_layers": 1}
_WITHOUT_NORMS = _TWO | {"qk_norm": None, "dual_attention_layers": []}
CASES = {
    "Krea 2": Case(None, _TWO | {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}),
    "Qwen-Image 2.1": Case(None, _TWO),
    "LTX-2.3": Case(None, _TWO, {"height": 512, "width": 768, "frames": 81, "distilled": True}),
    "MiniMax H3": Case(None, _TWO | {"num_refiner_layers": 1}, {"height": 320, "width": 352}),
    "FLUX 3 klein": Case(None, _ONE_OF_EACH),
    "FLUX.1": Case("flux-schnell", _ONE_OF_EACH),
    "FLUX.2 klein 4B": Case("flux2-klein-4b", _ONE_OF_EACH),
    "Qwen-Image": Case("qwen-image", _TWO),
    "Z-Image": Case("z-image", {"n_layers": 2, "n_refiner_layers": 1}),
    "Wan 2.2 5B": Case("wan22-ti2v-5b", _TWO, {"height": 704, "width": 1280, "frames": 17}),
    "SD 3.5 Large": Case("sd35-large", _TWO),
    "SD 3.5 Medium, no norms, large biases": Case("sd35-medium", _WITHOUT_NORMS, bias=200),
}


def write(name: str, project: Path, is_whole: bool = False) -> dict:
    """Writes the denoiser in bf16, as it is published, and returns the settings that build it."""
    case, folder = CASES[name], project / "model" / "transformer"
    config = (
        descriptions.config_of(f"{case.published}/transformer") if case.published else MODELS[name].parts["transformer"]
    )
    config = config if is_whole else config | sized(case.depth, {})
    empty = LibraryArchitecture.of("diffusers", class_in(config)).without_weights(config).state_dict()

    def seeded(key: str) -> torch.Tensor:
        factor = case.bias if key.endswith(("to_q.bias", "to_k.bias")) else 1
        return torch.as_tensor(factor * seeded_values(key, tuple(empty[key].shape), 0)).bfloat16()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tensors = dict(zip(empty, pool.map(seeded, empty), strict=True))
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(tensors, folder / checkpoints.WEIGHTS, {"format": "pt"})
    settings = {"backend": "onnxruntime", **sized(case.sizes, {"height": 64, "width": 64})}
    if not case.published:
        return settings | {"transformer": str(folder)}
    checkpoints.sparse_part(f"{case.published}/vae", folder.with_name("vae"))
    shutil.copy(descriptions.folder_of(case.published) / "model_index.json", folder.parent)
    return settings | {"source": str(folder.parent), "batch": 1}


def inputs_of(spec) -> dict:
    """Returns `verify`'s inputs at a timestep that bf16 holds exactly. Rounding that would swamp PyTorch's error."""
    inputs = example_inputs(spec.module, spec.opt_sizes)
    for name in inputs.keys() & {"timestep", "target_timestep", "sigma"}:
        inputs[name] = np.full_like(inputs[name], 500 if inputs[name].max() > 1 else 0.5)
    return inputs


def by_library(module, folder: Path, inputs: Mapping, dtype: torch.dtype, device: str = "cpu") -> dict:
    network = find_network(module.network)
    model = network.architecture.load().from_pretrained(folder, dtype=dtype, device_map=device)
    tensors = {given.name: torch.tensor(inputs[given.name], device=device) for given in module.signature.inputs}
    tensors |= {given.name: tensors[given.name].to(dtype) for given in module.signature.inputs if not given.dtype}
    with torch.no_grad():
        results = network.reference(model, module, tensors)
    return {name: result.float().cpu().numpy() for name, result in results.items()}


def _ours(graph: Path, inputs: Mapping) -> dict:
    engine = open_graph(graph)
    return engine(**cast_for(engine, inputs))


def error_of(results: Mapping, truth: Mapping) -> float:
    """Returns the relative L2 error of the worst result."""
    gc.collect()
    differences = {name: results[name].astype(np.float64) - truth[name] for name in truth}
    return max(float(np.linalg.norm(differences[name]) / np.linalg.norm(truth[name])) for name in truth)


def reported(name: str, number: int, exact: float, ours: float, theirs: float, *more: str) -> bool:
    """Prints the errors of one graph, and says whether they are within the bounds."""
    label = f"{name}, graph {number + 1}" if number else name
    cells = [label, *more, f"{exact:.1e}", f"{ours:.1e}", f"{theirs:.1e}", f"{ours / theirs:.2f}×"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return exact <= TOLERANCES["fp32"] and ours <= 2 * theirs


def passes(name: str, project: Path) -> bool:
    settings = write(name, project)
    tasks = [f"optimize:transformer_{precision}" for precision in ("fp32", "bf16")]
    plan = Plan(load_project(project, settings), words=tasks)
    plan.executor.build([plan.tasks[task] for task in tasks])
    weights, verdicts = project / "model" / "transformer", []
    for spec in plan.models["default"].open().specs("transformer"):
        number, inputs = getattr(spec.module.network, "number", 0), inputs_of(spec)
        wide, narrow = (plan.tasks[task].folder / of_call(OPTIMIZED_GRAPH, number) for task in tasks)
        truth = by_library(spec.module, weights, inputs, torch.float32)
        exact, ours = (error_of(_ours(graph, inputs), truth) for graph in (wide, narrow))
        theirs = error_of(by_library(spec.module, weights, inputs, torch.bfloat16), truth)
        verdicts.append(reported(name, number, exact, ours, theirs))
    return all(verdicts)


def main(judge: Callable[[str, Path], bool]) -> None:
    """Judges the cases that the command line names, or all, each in a new project."""
    parser = argparse.ArgumentParser()
    parser.add_argument("scratch")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    arguments, failed = parser.parse_args(), []
    for name in arguments.names or CASES:
        (project := scratch_folder(arguments.scratch) / "real-width").mkdir()
        try:
            failed += [] if judge(name, project) else [name]
        finally:
            shutil.rmtree(project)
    sys.exit(f"Too far off: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main(passes)

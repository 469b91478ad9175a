"""Runs whole transformers at their real size on a GPU beside PyTorch, on seeded weights and over 4,096 tokens.

Usage: python benchmarks/whole_networks.py SCRATCH_FOLDER [NAME…]

Our optimized graphs are computed node by node with torch, so this checks the graphs and weights.pb, and no compiler.
The truth and the bounds are those of real_width.py. The GPU must hold the weights in fp32.
"""

from collections.abc import Mapping
from pathlib import Path

import torch

from modelkiln.builder.task import Task
from modelkiln.config.load import load_project
from modelkiln.plan import Plan
from modelkiln.runtime.engine import open_graph
from modelkiln.runtime.examples import cast_for
from modelkiln.store.layout import OPTIMIZED_GRAPH, of_call
from real_width import by_library, error_of, inputs_of, main, reported, write
from support.torch_graph import TorchGraph

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _build_graphs(plan: Plan) -> None:
    """Builds both graphs, and only the narrow one's weights.pb. It has the same values as the wide one's would."""
    plan.executor.build([plan.tasks["trace:transformer_fp32"], plan.tasks["optimize:transformer_bf16"]])
    steps = plan.tasks["optimize:transformer_fp32"].steps
    plan.executor.run(Task("optimize", "", plan.project.artifacts, "", lambda: steps, task_of=None, earlier=()))


def _ours(narrow: Path, wide: Path, inputs: Mapping) -> list[dict]:
    graph, results = TorchGraph(narrow, DEVICE), []
    for path in (narrow, wide):
        engine = open_graph(path, graph if path == narrow else TorchGraph(path, DEVICE, graph.weights))
        results.append(engine(**cast_for(engine, inputs)))
    return results


def passes(name: str, project: Path) -> bool:
    tasks = [f"optimize:transformer_{precision}" for precision in ("bf16", "fp32")]
    plan = Plan(load_project(project, write(name, project, is_whole=True)), words=tasks)
    _build_graphs(plan)
    weights, verdicts = project / "model" / "transformer", []
    size = sum(file.stat().st_size for file in weights.iterdir()) / 2e9
    for spec in plan.models["default"].open().specs("transformer"):
        number, inputs = getattr(spec.module.network, "number", 0), inputs_of(spec)
        truth = by_library(spec.module, weights, inputs, torch.float32, DEVICE)
        theirs = error_of(by_library(spec.module, weights, inputs, torch.bfloat16, DEVICE), truth)
        graphs = (plan.tasks[task].folder / of_call(OPTIMIZED_GRAPH, number) for task in tasks)
        ours, exact = (error_of(results, truth) for results in _ours(*graphs, inputs))
        torch.cuda.empty_cache()
        verdicts.append(reported(name, number, exact, ours, theirs, f"{size:.1f} B"))
    return all(verdicts)


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    main(passes)

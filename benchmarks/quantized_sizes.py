"""Measures quantized artifacts at real size: the trained T5's error, SD 1.5's plans, and the export of FLUX.

Usage: python benchmarks/quantized_sizes.py SCRATCH [t5] [sd15] [flux]
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import checkpoints
import modelkiln
from measure import measure
from modelkiln.backends.base import ENGINE_FIGURES
from modelkiln.models.prompts import FOR_CALIBRATION
from modelkiln.runtime.engine import open_graph
from project import BIN

T5 = "google/flan-t5-base"


def _stats(output: Path) -> dict:
    return json.loads(Path(f"{output}.manifest.json").read_text())["stats"]


def t5() -> None:
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(T5), transformers.T5EncoderModel.from_pretrained(T5)
    ids = tokenizer(list(FOR_CALIBRATION), padding="max_length", max_length=77, truncation=True, return_tensors="pt")
    with torch.no_grad():
        expected = model(ids.input_ids)[0].numpy()
    for precision in ("fp32", "fp16", "bf16"):
        cells = []
        for suffix in (precision, "w8", "w4"):
            (graph,) = modelkiln.build(f"optimize:text_encoder_2_{suffix}", text_encoder_2=T5, precision=precision)
            (actual,) = open_graph(graph)(ids.input_ids.int().numpy()).values()
            error = np.linalg.norm(actual.astype(np.float32) - expected) / np.linalg.norm(expected)
            cells.append(f"{error:.2g}, {graph.with_name('weights.pb').stat().st_size / 1e6:.0f} MB")
        print(f"| {precision} | {' | '.join(cells)} |", flush=True)


def sd15() -> None:
    checkpoints.seeded_sd15(Path("sd15"))
    # The kernels and sizes do not depend on the ranges, so one small picture will do.
    Path("few.toml").write_text("prompts = ['a lighthouse']\nsteps = 2\nheight = 128\nwidth = 128\n")
    settings = {"source": "sd15", "backend": "tensorrt-rtx", "target": "sm89", "calibration_prompts": "few.toml"}
    sizes = {}
    for suffix, at_run_time in [
        *((each, False) for each in ("fp16", "int8", "fp8", "w8", "w4")),
        ("int8", True),
        ("fp8", True),
    ]:
        plan, *_ = modelkiln.build(f"unet_{suffix}", runtime_weights=at_run_time, **settings)
        stats, size = _stats(plan), sizes.setdefault((suffix, at_run_time), plan.stat().st_size)
        graph, seconds = _stats(plan.parents[1] / "model.onnx"), _stats(plan.parents[1] / "weights.pb")["seconds"]
        print(
            f"| {suffix}{', runtime weights' * at_run_time} | {size / 1e6:,.0f} MB | "
            f"{size / sizes['fp16', False]:.2f} | "
            f"{graph.get('quantized_layers', 0)} | {stats['kernels']} | {stats.get('quantized_kernels', 0)} | "
            f"{stats['fused_attention']} ({graph.get('fp8_attention', 0)}) | "
            f"{stats['activation_bytes'] / 1e6:,.0f} MB | {seconds:.0f} s |",
            flush=True,
        )
        shutil.rmtree(plan.parents[1])


def flux() -> None:
    size = checkpoints.sparse_part("flux-dev/transformer", Path("flux"))
    for suffix in ("w8", "w4"):
        task = [BIN / "modelkiln", "transformer=flux", "backend=tensorrt-rtx", "target=sm89", "runtime_weights=true"]
        measure([*task, "checkpoint:transformer", f"trace:transformer_{suffix}"], Path.cwd(), sync=False)
        cost = measure([*task, f"export:transformer_{suffix}"], Path.cwd())
        folder = Path(f"artifacts/default/transformer_{suffix}")
        sizes = f"{size / 1e9:.1f} GB to {(folder / 'weights.pb').stat().st_size / 1e9:.1f} GB"
        print(f"{suffix}: {sizes} in {cost.seconds:.0f} s and {cost.memory / 1e6:.0f} MB", flush=True)
        measure([*task, f"compile:transformer_{suffix}"], Path.cwd(), sync=False)
        stats = _stats(next(folder.glob("*/*.plan")))
        print("Its plan:", {name: stats.get(name) for name in ENGINE_FIGURES}, flush=True)
        shutil.rmtree(folder)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    for section in (each for each in (t5, sd15, flux) if each.__name__ in sys.argv[2:] or not sys.argv[2:]):
        section()

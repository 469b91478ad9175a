"""Measures quantized artifacts at real size: the trained T5's error, SD 1.5's plans, and the export of FLUX.

Usage: python benchmarks/quantized_sizes.py SCRATCH [t5] [sd15] [flux]
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

import checkpoints
import modelkiln
from measure import measure
from modelkiln.backends.base import ENGINE_FIGURES
from modelkiln.config.prompts import CALIBRATION_PROMPTS
from modelkiln.runtime.engine import open_graph
from project import BIN, manifest_of
from scale import IS_MINIATURE, run_sections, sized

# Each is an artifact's suffix, and whether its plan takes its weights at run time.
PLANS = sized(
    [("fp16", False), ("int8", False), ("fp8", False), ("w8", False), ("w4", False), ("int8", True), ("fp8", True)],
    [("fp16", False), ("fp8", True)],
)


def _stats(output: Path) -> dict:
    return manifest_of(output)["stats"]


def _t5_source() -> str:
    if not IS_MINIATURE:
        return "google/flan-t5-base"
    from support import miniatures, vocabularies

    folder = vocabularies.write_t5(Path("t5").absolute())
    config = miniatures.FLUX["text_encoder_2"] | {"vocab_size": len(transformers.AutoTokenizer.from_pretrained(folder))}
    return str(miniatures.write_part(folder, config))


def t5() -> None:
    source = _t5_source()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.T5EncoderModel.from_pretrained(source)
    ids = tokenizer(
        list(CALIBRATION_PROMPTS), padding="max_length", max_length=77, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = model(ids.input_ids)[0].numpy()
    for precision in sized(("fp32", "fp16", "bf16"), ("fp16",)):
        cells = []
        for suffix in (precision, "w8", "w4"):
            # Four bits would be refused at the usual tolerance.
            settings = {"text_encoder_2": source, "precision": precision, "tolerance": 1}
            (graph,) = modelkiln.build(f"optimize:text_encoder_2_{suffix}", **settings)
            (actual,) = open_graph(graph)(ids.input_ids.int().numpy()).values()
            error = np.linalg.norm(actual.astype(np.float32) - expected) / np.linalg.norm(expected)
            cells.append(f"{error:.2g}, {graph.with_name('weights.pb').stat().st_size / 1e6:.0f} MB")
        print(f"| {precision} | {' | '.join(cells)} |", flush=True)


def sd15() -> None:
    checkpoints.seeded_sd15(Path("sd15"))
    # The kernels and sizes do not depend on the ranges, so one small picture will do.
    Path("few.toml").write_text("prompts = ['a lighthouse']\nsteps = 2\nheight = 128\nwidth = 128\n", encoding="utf-8")
    settings = {"source": "sd15", "backend": "tensorrt-rtx", "target": "sm89", "calibration_prompts": "few.toml"}
    sizes = {}
    for suffix, at_run_time in PLANS:
        plan, *_ = modelkiln.build(f"unet_{suffix}", runtime_weights=at_run_time, **settings)
        size = sizes[suffix, at_run_time] = plan.stat().st_size
        stats = _stats(plan)
        graph = _stats(plan.parents[1] / "model.onnx")
        seconds = _stats(plan.parents[1] / "weights.pb")["seconds"]
        case = f"{suffix}, runtime weights" if at_run_time else suffix
        print(
            f"| {case} | {size / 1e6:,.0f} MB | "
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
    shutil.rmtree("flux")


SECTIONS = {section.__name__: section for section in (t5, sd15, flux)}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)

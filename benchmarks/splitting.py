"""Measures split engines beside whole ones: compiling, kernels, weights read, streaming, and what fits a 12 GB card.

Usage: python benchmarks/splitting.py SCRATCH [plans] [mxrs] [streaming] [fitting]
"""

import contextlib
import json
import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import checkpoints
import modelkiln
import observing
import real_size
from measure import Cost, measure
from modelkiln.backends.fitting import Memory
from observed_configs import SETTINGS
from project import BIN, manifest_of, step_alone, toml_of
from scale import run_sections, sized

H3 = "MiniMax H3"
PUBLISHED = {"FLUX.1": "flux-schnell", "Qwen-Image": "qwen-image"}
RTX = {"backend": "tensorrt-rtx", "target": "sm89"}
WHOLE, SPLIT = {"runtime_weights": True}, {"split": "blocks"}
# It times some steps of a schedule that it has been through before, and keeps the last one's result.
STEPS = """
import json, sys, time
import numpy as np
import modelkiln
settings, sizes = map(json.loads, sys.argv[1:3])
engine, random, times = modelkiln.load("transformer_fp32", build=False, **settings), np.random.default_rng(0), []
inputs = {name: random.random([sizes.get(dim, dim) for dim in dims], np.float32) for name, dims in engine.dims.items()}
for _ in range(4):
    inputs["hidden_states"] = random.standard_normal(inputs["hidden_states"].shape, np.float32)
    started = time.perf_counter()
    (result,) = engine(**inputs).values()
    times.append(time.perf_counter() - started)
np.savez("steps.npz", times=times, result=result)
"""


@contextlib.contextmanager
def _project(name: str) -> Iterator[dict]:
    """Works in a new folder that has a real model's headers and no data. Gives its settings."""
    (folder := Path("splitting").absolute()).mkdir()
    os.environ["MODELKILN_CACHE_DIR"] = str(folder / "cache")
    try:
        if name == H3:
            observing.write_model(name, folder / "model")
        else:
            real_size.write_model(PUBLISHED[name], "transformer", folder / "model")
        with contextlib.chdir(folder):
            yield {"source": "model", **SETTINGS.get(name, sized({}, {"height": 64, "width": 64}))}
    finally:
        shutil.rmtree(folder)


def _compile(artifact: str, settings: dict) -> tuple[Cost, dict, Memory]:
    """Returns what compiling costs once the graph is there, and the figures of the engine that needs most memory."""
    Path("modelkiln.toml").write_text(toml_of(settings), encoding="utf-8")
    measure([BIN / "modelkiln", f"trace:{artifact}"], Path.cwd(), sync=False)
    step_alone(f"optimize:{artifact}", Path.cwd())
    cost = step_alone(f"compile:{artifact}", Path.cwd())
    folder = Path("artifacts", "default", artifact)
    engines = folder.glob(f"*/*{'blocks' if 'split' in settings else 'rw'}*.manifest.json")
    figures = [manifest_of(Path(str(file).removesuffix(".manifest.json")))["stats"] for file in engines]
    stats = max(figures, key=lambda stats: stats.get("activation_bytes", 0))
    slots = json.loads((folder / "layout.json").read_text(encoding="utf-8"))["tensors"]
    return cost, stats, Memory.of(sum(slot["length"] for slot in slots), stats)


def _compare(backend: dict) -> None:
    for name in sized([*PUBLISHED, H3], ["FLUX.1"]):
        with _project(name) as settings:
            whole, theirs, _ = _compile("transformer_bf16", settings | backend | WHOLE)
            split, ours, memory = _compile("transformer_bf16", settings | backend | SPLIT)
        cells = [name, whole.cell(1), split.cell(1), f"{whole.seconds / split.seconds:.1f}×"]
        if "kernels" in ours:
            counts = (ours["kernels"], ours["kernels"] + ours["kept_kernels"])
            cells += [f"{ours['pieces']}", f"{theirs['kernels']:,}"]
            cells += [f"{count / theirs['kernels']:.2f}×" for count in counts]
            cells.append(f"{ours['kept_weight_bytes'] / memory.weight_bytes:.0%}")
        print(f"| {' | '.join(cells)} |", flush=True)


def plans() -> None:
    _compare(RTX)


def mxrs() -> None:
    _compare({"backend": "migraphx", "target": "ref"})


def _steps(settings: dict) -> tuple[float, float, int, np.ndarray]:
    """Returns the time of the first step and of a later one, the process's peak memory, and a result."""
    modelkiln.build("transformer_fp32", **settings)
    side = settings["height"] // 8
    sizes = {"batch": 1, "text_tokens": sized(154, 8), "latent_height": side, "latent_width": side}
    cost = measure([sys.executable, "-c", STEPS, json.dumps(settings), json.dumps(sizes)], Path.cwd())
    with np.load("steps.npz") as found:
        return found["times"][0], statistics.median(found["times"][1:]), cost.memory, found["result"]


def streaming() -> None:
    """Runs SD 3.5 Medium in fp32 at 512×512."""
    checkpoints.seeded_part("sd35-medium/transformer", Path("sd35"), dtype="float16")
    settings = {"transformer": "sd35", "backend": "onnxruntime", **dict.fromkeys(("height", "width"), sized(512, 64))}
    engine, *_ = modelkiln.build("transformer_fp32", **settings | SPLIT)
    size, least = (engine.parents[1] / "weights.pb").stat().st_size, manifest_of(engine)["stats"]["least_weight_bytes"]
    print(f"The weights take {size / 1e9:.1f} GB.")
    budget = sized(1, least / 1e9)
    cases = {"Whole": WHOLE, "Split": SPLIT | {"weights_memory_gb": 16}}
    cases[f"Split, `weights_memory_gb = {budget}`"] = SPLIT | {"weights_memory_gb": budget}
    found = {name: _steps(settings | case) for name, case in cases.items()}
    _, whole, _, expected = found["Whole"]
    for name, (first, later, memory, result) in found.items():
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        cells = f"{later:.1f} s | {later / whole:.2f}× | {first:.1f} s | {memory / 1e9:.2f} GB | {memory / size:.2f}×"
        print(f"| {name} | {cells} | {error:.0e} |", flush=True)
    for folder in ("artifacts", "sd35"):
        shutil.rmtree(folder)


def fitting() -> None:
    """Gives each network that MiniMax H3 draws a video with, at its default size and length."""
    artifacts = ["transformer_w8a8", "text_encoder_w8a8", "vae_decoder_bf16", "audio_vae_decoder_fp32"]
    with _project(H3) as settings:
        for artifact in sized(artifacts, artifacts[:1]):
            _, _, memory = _compile(artifact, settings | RTX | SPLIT)
            sizes = (memory.weight_bytes, memory.least_weight_bytes, memory.activation_bytes, memory.least_bytes)
            print(f"| `{artifact}` | {' | '.join(f'{size / 1e9:.1f} GB' for size in sizes)} |", flush=True)


SECTIONS = {section.__name__: section for section in (plans, mxrs, streaming, fitting)}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)

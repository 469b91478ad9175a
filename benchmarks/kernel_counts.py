"""Counts the kernels that TensorRT-RTX makes of our graph and of the peers'. It needs no GPU."""

import json
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx

import checkpoints
from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.errors import KilnError
from project import HERE, Bench, manifest_of
from scale import IS_MINIATURE

# Each has its published part, its artifact, and any changes to its config.
CASES = {
    "FLUX, 2 + 2 blocks": ("flux-schnell/transformer", "transformer_bf16", {"num_layers": 2, "num_single_layers": 2}),
    "SD 1.5 UNet": ("sd15/unet", "unet_fp16", {}),
    "SD 2.1 UNet": ("sd21/unet", "unet_fp16", {}),
    "VAE decoder": ("sd15/vae", "vae_decoder_fp16", {}),
    "SDXL UNet": ("sdxl/unet", "unet_fp16", {}),
}
if IS_MINIATURE:
    # SDXL's UNet takes all the inputs that the other two take.
    del CASES["SD 1.5 UNet"], CASES["SD 2.1 UNet"]


def _count(graph: Path, shapes: dict) -> dict | None:
    """Builds a graph as it is, with modelkiln's builder settings. Returns None if the compiler refuses it."""
    inputs = onnx.load(graph, load_external_data=False).graph.input
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in inputs}
    shapes = {name: [corner[:rank] for corner in shapes[name]] for name, rank in ranks.items()}
    backend = all_backends()["tensorrt-rtx"]
    try:
        return backend.compile(Job(graph, graph.with_name("plan"), "sm89", shapes, backend.resolve_options({}, "")))
    except KilnError as error:
        print(error, file=sys.stderr)
        return None


def _cell(stats: dict | None) -> str:
    if stats is None:
        return "does not build"
    return f"{stats['kernels']}, {stats['fused_attention']}, {stats['activation_bytes'] / 1e6:.0f} MB"


def _ours(bench: Bench, artifact: str, *settings: str) -> dict:
    bench.remove("artifacts")
    bench.doit(f"compile:{artifact}", *settings)
    (plan,) = bench.built.glob(f"{artifact}/*/*.plan")
    return manifest_of(plan)


def _peers(bench: Bench, peer: str, python: Path | str, part: Path, artifact: str, ours: dict) -> dict | None:
    out = bench.project / "peer"
    inputs = json.dumps(ours["stats"]["interface"]["inputs"])
    with (bench.scratch / "peer.log").open("wb") as log:
        command = [python, HERE / "peer_export.py", peer, part, out, artifact[-4:], inputs]
        subprocess.run(command, check=True, stdout=log, stderr=log)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        stats = pool.submit(_count, out / "model.onnx", ours["inputs"]["shapes"]).result()
    shutil.rmtree(out)
    return stats


def kernels(bench: Bench) -> None:
    """Each cell gives kernels, fused attention and activation memory."""
    peers = {"script": sys.executable}
    headings = ["Component", "modelkiln", "The script"]
    if optimum := bench.optimum():
        peers["optimum"] = optimum / "python"
        headings.append("optimum")
    headings.append("modelkiln, runtime weights")
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name, (published, artifact, changes) in CASES.items():
        part = checkpoints.seeded_part(published, bench.project / "part", dtype="float16", changes=changes).parent
        bench.settings(f"{published.partition('/')[2]} = '{part}'\nbackend = 'tensorrt-rtx'\ntarget = 'sm89'\n")
        ours = _ours(bench, artifact)
        weightless = _ours(bench, artifact, "runtime_weights=true")
        bench.remove("artifacts")
        theirs = [_peers(bench, peer, python, part, artifact, ours) for peer, python in peers.items()]
        print(f"| {name} | {' | '.join(map(_cell, [ours['stats'], *theirs, weightless['stats']]))} |", flush=True)
        shutil.rmtree(part)

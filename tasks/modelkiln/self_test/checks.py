"""Defines the self-test's checks. As a program, it runs those of one backend, from a given one on."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch

from modelkiln import api
from modelkiln.backends import all_backends
from modelkiln.checking.compare import judged
from modelkiln.checking.comparison import TOLERANCES
from modelkiln.errors import KilnError
from modelkiln.models import wide
from modelkiln.runtime.engine import manifest_of
from modelkiln.runtime.examples import cast_for
from modelkiln.self_test import Finding
from modelkiln.self_test.harness import OTHER_SOURCE, SOURCE, Harness, write_project
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_json
from modelkiln.util.arrays import to_torch

_HALF = f"{wide.DENOISER}_fp16"
Check = Callable[[], str]


def _misaligned(harness: Harness, **settings: Any) -> str:
    """Gives each input as a view that starts one value into its memory, as `timesteps[i : i + 1]` is."""

    def view_of(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten().repeat(2).roll(1)[1 : tensor.numel() + 1].view_as(tensor)

    engine = harness.load(_HALF, **settings)
    for inputs, _ in harness.expected(_HALF, **settings).cases:
        tensors = {name: to_torch(values, engine.device) for name, values in cast_for(engine, inputs).items()}
        views = {name: view_of(tensor) for name, tensor in tensors.items()}
        shifted, aligned = engine(**views), engine(**tensors)
        # Kernels that add up in any order need not repeat their last bits.
        if not all(torch.allclose(shifted[name], aligned[name], 1e-2, 1e-2) for name in aligned):
            raise KilnError("Views give other results than tensors of the same values.")
    return "views give what whole tensors give"


def _large_values(harness: Harness) -> str:
    """Gives values whose squares a norm could not add up in fp16."""
    return harness.expected(_HALF, gain=200).check(harness.load(_HALF))


def _first_of_batch(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: values[:1] for name, values in tensors.items()}


def _cuda_graphs(harness: Harness) -> str:
    settings: dict[str, Any] = {"cuda_graphs": True, "batch": [1, 2, 2]}
    engine, expected = harness.load(_HALF, **settings), harness.expected(_HALF, **settings)
    halves = [(_first_of_batch(inputs), _first_of_batch(results)) for inputs, results in expected.cases]
    return expected._replace(cases=[*expected.cases, *halves, *expected.cases]).check(engine)


def _runtime_cache(harness: Harness) -> str:
    harness.load(_HALF)
    if not any(file.stat().st_size for file in cache_folder("kernels").glob("*/runtime.cache")):
        raise KilnError("No runtime cache was stored.")
    return harness.compare(_HALF)


def _refit(harness: Harness) -> str:
    harness.load(_HALF, refit=True)
    engine = harness.load(_HALF, refit=True, source=OTHER_SOURCE)
    if not (note := manifest_of(engine.path).stats["note"] or "built afresh").startswith("refitted"):
        raise KilnError(f"It was {note}.")
    return harness.expected(_HALF, refit=True, source=OTHER_SOURCE).check(engine)


def _runtime_weights(harness: Harness, **settings: Any) -> str:
    """Changes the weights and changes them back, with a call of another engine in between."""
    settings |= {"runtime_weights": True}
    engine, other = harness.load(_HALF, **settings), harness.load(_HALF, **settings)
    first = harness.expected(_HALF, **settings)
    found = first.check(engine)
    for source in (OTHER_SOURCE, SOURCE):
        engine.set_weights(source=source)
        found = harness.expected(_HALF, source=source, **settings).check(engine)
        first.check(other)
    return found


def _streamed(harness: Harness) -> str:
    """Copies every block in while the one before it runs, behind other work and from one stream after another."""
    name = f"{wide.IN_BLOCKS}/{wide.LOOSE[wide.IN_BLOCKS][0]}_fp16"
    least = manifest_of(harness.load(name, split="blocks").path).stats["least_weight_bytes"]
    engine = harness.load(name, split="blocks", weights_memory_gb=least / 1e9)
    expected = harness.expected(name, split="blocks")
    found = expected.check(engine)
    for _ in range(0 if engine.device == "cpu" else 4):
        with torch.cuda.stream(torch.cuda.Stream(engine.device)):
            # A copy that did not wait for the GPU would overwrite weights which it has yet to read.
            torch.ones(4096, 4096, device=engine.device).matrix_power(64)
            expected.check(engine)
    return found


def _pipeline(harness: Harness, **settings: Any) -> str:
    def drawn(pipeline: Any) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)
        result = pipeline("the", **wide.SIZES, num_inference_steps=2, generator=generator, output_type="np")
        return {"the picture": result.images}

    ours = api.pipeline(**harness.settings, precision="fp32", **settings)
    found = judged([drawn(ours)], [drawn(diffusers.DiffusionPipeline.from_pretrained(SOURCE))], TOLERANCES["fp32"])
    if found["result"] != "passed":
        raise KilnError(f"It does not match diffusers: {found['why']}.")
    return f"{found['why']}, with tensors on {ours.device}"


def _quantized(harness: Harness, quantization: str) -> str:
    """Calibrates on this machine's GPU if it has one, and runs `verify` for what it says of the engine."""
    lines = ["prompts = ['the', 'an']", "steps = 3", *(f"{axis} = {size}" for axis, size in wide.SIZES.items())]
    prompts = Path("calibration.toml")
    prompts.write_text("\n".join(lines), encoding="utf-8")
    settings: dict[str, Any] = {"calibration_prompts": prompts, "precision": "fp16", "tolerance": 1}
    (findings,) = api.build(f"verify:{wide.DENOISER}_{quantization}", **harness.settings, **settings)
    found = read_json(findings)
    return str(found.get("single_layers", found["engine"])["why"])


def checks(harness: Harness) -> Iterator[tuple[str, Check]]:
    """Yields the checks that apply to a backend, each under its name."""
    backend, compare = harness.backend, harness.compare
    has = {setting.name for setting in backend.settings()}
    for precision in backend.precisions:
        yield f"{wide.DENOISER}_{precision}", partial(compare, f"{wide.DENOISER}_{precision}")
    for model, (component, _) in wide.LOOSE.items():
        yield f"{model}/{component}_fp16", partial(compare, f"{model}/{component}_fp16")
    yield "large values", partial(_large_values, harness)
    yield "misaligned inputs", partial(_misaligned, harness)
    yield "pipeline", partial(_pipeline, harness)
    if backend.binds_weights:
        yield "runtime weights", partial(_runtime_weights, harness)
        yield "split, streamed", partial(_streamed, harness)
    by_setting: dict[str, Check] = {
        "tf32": partial(compare, f"{wide.DENOISER}_fp32", tf32=True),
        "cuda_graphs": partial(_cuda_graphs, harness),
        "weight_streaming": partial(compare, _HALF, weight_streaming=True),
        "refit": partial(_refit, harness),
        "low_vram": partial(_pipeline, harness, low_vram=True),
    }
    yield from ((name, check) for name, check in by_setting.items() if name in has)
    if "low_vram" in has and backend.binds_weights:
        yield "low_vram, new weights", partial(_runtime_weights, harness, low_vram=True)
    if "offload_copy" in has and harness.target != backend.cpu_target:
        yield "pipeline on the GPU", partial(_pipeline, harness, offload_copy=False)
        yield "views on the GPU", partial(_misaligned, harness, offload_copy=False)
    # On a CPU these would take minutes, and the test suite runs them there.
    if harness.target not in (backend.cpu_target, "cpu"):
        if backend.binds_weights:
            yield "split, new weights", partial(_runtime_weights, harness, split="blocks")
        for name in backend.quantizations(harness.target, {}):
            yield f"{wide.DENOISER}_{name}", partial(_quantized, harness, name)
    if backend.has_runtime_cache:
        yield "runtime cache", partial(_runtime_cache, harness)


def main(backend: str, target: str, first: str) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        write_project()
        for name, check in list(checks(Harness(all_backends()[backend], target)))[int(first) :]:
            print(json.dumps(name), file=replies)
            try:
                finding = Finding(name, f"passed: {check()}")
            except Exception as error:
                traceback.print_exc()
                finding = Finding(name, str(error) if isinstance(error, KilnError) else repr(error), True)
            print(json.dumps(finding), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])

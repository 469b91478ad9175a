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
import numpy as np
import torch

from modelkiln import api
from modelkiln.arrays import to_torch
from modelkiln.backends import all_backends
from modelkiln.errors import KilnError
from modelkiln.models import wide
from modelkiln.runtime.engine import manifest_of
from modelkiln.runtime.examples import cast_for
from modelkiln.self_test import Outcome
from modelkiln.self_test.subject import OTHER_SOURCE, SOURCE, Subject, write_project
from modelkiln.stages.comparison import TOLERANCES
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_json

_HALF = f"{wide.DENOISER}_fp16"
Check = Callable[[], str]


def _misaligned(subject: Subject, **settings: Any) -> str:
    """Gives each input as a view that starts one value into its memory, as `timesteps[i : i + 1]` is."""
    engine = subject.load(_HALF, **settings)
    for inputs, _ in subject.truth(_HALF, **settings).cases:
        tensors = {name: to_torch(each, engine.device) for name, each in cast_for(engine, inputs).items()}
        views = {
            name: each.flatten().repeat(2).roll(1)[1 : each.numel() + 1].view_as(each) for name, each in tensors.items()
        }
        shifted, aligned = engine(**views), engine(**tensors)
        # Kernels that add up in any order need not repeat their last bits.
        if not all(torch.allclose(shifted[name], aligned[name], 1e-2, 1e-2) for name in aligned):
            raise KilnError("Views give other results than tensors of the same values.")
    return "views give what whole tensors give"


def _large_values(subject: Subject) -> str:
    """Gives values whose squares a norm could not add up in fp16."""
    return subject.truth(_HALF, gain=200).check(subject.load(_HALF))


def _cuda_graphs(subject: Subject) -> str:
    settings: dict[str, Any] = {"cuda_graphs": True, "batch": [1, 2, 2]}
    engine, truth = subject.load(_HALF, **settings), subject.truth(_HALF, **settings)
    halves = [({n: v[:1] for n, v in given.items()}, {n: v[:1] for n, v in due.items()}) for given, due in truth.cases]
    return truth._replace(cases=[*truth.cases, *halves, *truth.cases]).check(engine)


def _runtime_cache(subject: Subject) -> str:
    subject.load(_HALF)
    if not any(file.stat().st_size for file in cache_folder("kernels").glob("*/runtime.cache")):
        raise KilnError("No runtime cache was stored.")
    return subject.compare(_HALF)


def _refit(subject: Subject) -> str:
    subject.load(_HALF, refit=True)
    engine = subject.load(_HALF, refit=True, source=OTHER_SOURCE)
    if not (note := manifest_of(engine.path).stats["note"] or "built afresh").startswith("refitted"):
        raise KilnError(f"It was {note}.")
    return subject.truth(_HALF, refit=True, source=OTHER_SOURCE).check(engine)


def _runtime_weights(subject: Subject, **settings: Any) -> str:
    """Changes the weights and changes them back, with a call of another engine in between."""
    settings |= {"runtime_weights": True}
    engine, other = subject.load(_HALF, **settings), subject.load(_HALF, **settings)
    found = (first := subject.truth(_HALF, **settings)).check(engine)
    for source in (OTHER_SOURCE, SOURCE):
        engine.set_weights(source=source)
        found = subject.truth(_HALF, source=source, **settings).check(engine)
        first.check(other)
    return found


def _pipeline(subject: Subject, **settings: Any) -> str:
    def picture(pipeline: Any) -> Any:
        generator = torch.Generator().manual_seed(0)
        return pipeline("the", **wide.SIZES, num_inference_steps=2, generator=generator, output_type="np").images

    ours = api.pipeline(**subject.settings, precision="fp32", **settings)
    actual, expected = picture(ours), picture(diffusers.DiffusionPipeline.from_pretrained(SOURCE))
    error, tolerance = np.linalg.norm(actual - expected) / np.linalg.norm(expected), TOLERANCES["fp32"]
    found = f"relative L2 error {error:.1e} in the picture, against a tolerance of {tolerance:g}"
    if not error <= tolerance:
        raise KilnError(f"It does not match diffusers: {found}.")
    return f"{found}, with tensors on {ours.device}"


def _quantized(subject: Subject, quantization: str) -> str:
    """Calibrates on this machine's GPU if it has one, and runs `verify` for what it says of the engine."""
    lines = ["prompts = ['the', 'an']", "steps = 3", *(f"{axis} = {size}" for axis, size in wide.SIZES.items())]
    (prompts := Path("calibration.toml")).write_text("\n".join(lines), encoding="utf-8")
    settings: dict[str, Any] = {"calibration_prompts": prompts, "precision": "fp16", "tolerance": 1}
    (findings,) = api.build(f"verify:{wide.DENOISER}_{quantization}", **subject.settings, **settings)
    found = read_json(findings)
    return str(found.get("single_layers", found["engine"])["why"])


def checks(subject: Subject) -> Iterator[tuple[str, Check]]:
    """Yields those that apply to a backend, each under its name."""
    backend, compare = subject.backend, subject.compare
    has = {setting.name for setting in backend.settings()}
    for precision in backend.precisions:
        yield f"{wide.DENOISER}_{precision}", partial(compare, f"{wide.DENOISER}_{precision}")
    for model, (component, _) in wide.LOOSE.items():
        yield f"{model}/{component}_fp16", partial(compare, f"{model}/{component}_fp16")
    yield "large values", partial(_large_values, subject)
    yield "misaligned inputs", partial(_misaligned, subject)
    yield "pipeline", partial(_pipeline, subject)
    if backend.binds_weights:
        yield "runtime weights", partial(_runtime_weights, subject)
    by_setting: dict[str, Check] = {
        "tf32": partial(compare, f"{wide.DENOISER}_fp32", tf32=True),
        "cuda_graphs": partial(_cuda_graphs, subject),
        "weight_streaming": partial(compare, _HALF, weight_streaming=True),
        "refit": partial(_refit, subject),
        "low_vram": partial(_pipeline, subject, low_vram=True),
    }
    yield from ((name, check) for name, check in by_setting.items() if name in has)
    if "low_vram" in has and backend.binds_weights:
        yield "low_vram, new weights", partial(_runtime_weights, subject, low_vram=True)
    if "offload_copy" in has and subject.target != backend.cpu_target:
        yield "pipeline on the GPU", partial(_pipeline, subject, offload_copy=False)
        yield "views on the GPU", partial(_misaligned, subject, offload_copy=False)
    # On a CPU these would take minutes, and the test suite runs them there.
    for name in backend.quantizations(subject.target, {}) if subject.target not in (backend.cpu_target, "cpu") else ():
        yield f"{wide.DENOISER}_{name}", partial(_quantized, subject, name)
    if backend.has_runtime_cache:
        yield "runtime cache", partial(_runtime_cache, subject)


def main(backend: str, target: str, first: str) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        write_project()
        for name, check in list(checks(Subject(all_backends()[backend], target)))[int(first) :]:
            print(json.dumps(name), file=replies)
            try:
                outcome = Outcome(name, f"passed: {check()}")
            except Exception as error:
                traceback.print_exc()
                outcome = Outcome(name, str(error) if isinstance(error, KilnError) else repr(error), True)
            print(json.dumps(outcome), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])

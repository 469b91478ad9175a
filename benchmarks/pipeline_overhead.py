"""Measures what a pipeline from a bundle adds to its engines' own time.

python benchmarks/pipeline_overhead.py SCRATCH_FOLDER
"""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
from PIL import Image

import checkpoints
import modelkiln
from inference import best_of
from scale import scratch_folder, sized

SIDE = sized(256, 64)
STEPS = sized(4, 2)
ROUNDS = sized(3, 1)
PICTURE = Image.effect_noise((SIDE, SIDE), 64).convert("RGB")
SIZE = {"height": SIDE, "width": SIDE}
CASES = {
    "text2img": ({}, SIZE),
    "img2img": ({"task": "img2img"}, {"image": PICTURE, "strength": 1}),
    "inpaint": ({"task": "inpaint"}, {"image": PICTURE, "mask_image": PICTURE, **SIZE}),
    "text2img under a ControlNet": ({"controlled": True}, {"image": PICTURE, **SIZE}),
}


def timed(runner, spent: list[float]):
    def run(inputs):
        started = time.perf_counter()
        results = runner(inputs)
        spent.append(time.perf_counter() - started)
        return results

    return run


def pipeline_with(bundle: Path, choice: dict, wrap):
    pipe = modelkiln.pipeline(bundle=bundle, **choice)
    pipe.set_progress_bar_config(disable=True)
    engines = [engine for module in pipe.components.values() for engine in getattr(module, "engines", {}).values()]
    assert engines, "The pipeline's modules no longer show their engines."
    for engine in engines:
        engine._runners = [wrap(runner) for runner in engine._runners]
    return pipe


def measure(bundle: Path, choice: dict, arguments: dict) -> tuple[float, float]:
    """Returns the medians of the seconds inside the backend's own calls, and of all others, for one picture."""
    spent, rounds = [], []
    pipe = pipeline_with(bundle, choice, lambda runner: timed(runner, spent))
    for _ in range(1 + ROUNDS):
        spent.clear()
        started = time.perf_counter()
        pipe("a lighthouse at dawn", num_inference_steps=STEPS, generator=torch.Generator(), **arguments)
        rounds.append((sum(spent), time.perf_counter() - started - sum(spent)))
    inside, outside = zip(*rounds[1:], strict=True)
    return statistics.median(inside), statistics.median(outside)


def with_instant_engines(bundle: Path) -> float:
    """Returns the seconds of a 512×512 picture of 20 steps whose engines repeat their first answer at once."""

    def repeating(runner):
        answers = []

        def run(inputs):
            if not answers:
                answers.append(runner(inputs))
            return answers[0]

        return run

    pipe = pipeline_with(bundle, {}, repeating)
    return best_of([lambda: pipe("a lighthouse at dawn", height=512, width=512, num_inference_steps=20)], 6)[0]


def main(scratch: Path) -> None:
    os.chdir(scratch)
    checkpoints.seeded_part("controlnet-canny", scratch / "controlnet")
    sources = {"source": checkpoints.seeded_sd15(scratch / "sd15"), "controlnet": scratch / "controlnet"}
    bundle = modelkiln.build("bundle", backend="onnxruntime", engines_only=True, **sources, **SIZE)[0].parent
    for name, case in CASES.items():
        inside, outside = measure(bundle, *case)
        print(f"{name}: {inside:.2f} s in the engines, {outside * 1000:.0f} ms outside, {outside / inside:.2%}")
    print(f"with engines that take no time: {with_instant_engines(bundle) * 1000:.0f} ms")


if __name__ == "__main__":
    main(scratch_folder(sys.argv[1]))

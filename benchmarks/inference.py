"""Measures the latency of several exports of one component in ONNX Runtime, and the error of ours."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from scale import TEXT_WIDTH, pause, sized

_RANDOM = np.random.default_rng(0)
INPUTS = {
    "text_encoder": {"input_ids": _RANDOM.integers(0, sized(49000, 500), (1, 77), np.int32)},
    "unet": {
        "sample": _RANDOM.standard_normal((1, 4, 64, 64), np.float32),
        "timestep": np.array([981], np.float32),
        "encoder_hidden_states": _RANDOM.standard_normal((1, 77, TEXT_WIDTH), np.float32),
    },
    "vae_decoder": {"latent_sample": _RANDOM.standard_normal((1, 4, 32, 32), np.float32)},
    "vae_encoder": {"sample": _RANDOM.standard_normal((1, 3, 256, 256), np.float32)},
}


def best_of(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Returns each call's best time. The calls take turns, and each one's first run is not counted."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(sized(rounds, 2)):
        for call, own in zip(calls, times, strict=True):
            # The last session's threads spin for a while.
            pause(0.2)
            started = time.perf_counter()
            call()
            own.append(time.perf_counter() - started)
    return [min(own[1:]) for own in times]


def best_seconds(component: str, graphs: list[Path]) -> list[float]:
    calls = []
    for session in map(onnxruntime.InferenceSession, graphs):
        feed = {}
        for wanted in session.get_inputs():
            value = INPUTS[component][wanted.name]
            value = value.astype(np.int64) if wanted.type == "tensor(int64)" else value
            feed[wanted.name] = value if wanted.shape else value.reshape(())
        calls.append(functools.partial(session.run, None, feed))
    return best_of(calls, 40 if component == "text_encoder" else 4)


def errors_of_unet(checkpoint: Path, graphs: list[Path]) -> list[float]:
    """Returns each graph's relative L2 error against PyTorch, at 520×392."""
    import torch
    from diffusers import UNet2DConditionModel

    inputs = INPUTS["unet"] | {"sample": _RANDOM.standard_normal((1, 4, 65, 49), np.float32)}
    with torch.no_grad():
        expected = UNet2DConditionModel.from_pretrained(checkpoint)(*map(torch.from_numpy, inputs.values()))[0].numpy()
    results = (onnxruntime.InferenceSession(graph).run(None, inputs)[0] for graph in graphs)
    return [np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual in results]

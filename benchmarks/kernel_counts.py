"""Counts the kernels of a TensorRT-RTX plan, from what its builder logs. It needs no GPU."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from modelkiln.backends import all_backends, tensorrt
from modelkiln.backends.base import Job
from modelkiln.workers.compile import _without_weights

SD15_UNET = {"sample": [2, 4, 64, 64], "timestep": [2], "encoder_hidden_states": [2, 77, 768]}


class Count(NamedTuple):
    kernels: int
    activation_bytes: int

    def beside(self, other: "Count") -> str:
        return (
            f"{self.kernels} against {other.kernels} ({self.kernels / other.kernels:.2f}×), with "
            f"{self.activation_bytes / 1e6:.0f} MB of activations against {other.activation_bytes / 1e6:.0f} MB"
        )


def count(graph: Path, shapes: Mapping[str, Sequence[int]], runtime_weights: bool) -> Count:
    import tensorrt_rtx as trt

    backend, lines = all_backends()["tensorrt-rtx"], []
    configure = backend.configure

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            lines.append(message)

    def in_detail(trt: Any, config: Any, job: Job) -> None:
        configure(trt, config, job)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(backend, "configure", in_detail),
        mock.patch.object(tensorrt, "_logger", lambda *_: Logger()),
    ):
        profile = {name: [list(shape)] * 3 for name, shape in shapes.items()}
        job = Job(graph, Path(folder) / "plan", "sm89", profile, backend.resolve_options({}, "fp16"))
        backend.compile(_without_weights(job, Path(folder)) if runtime_weights else job)
    log = "\n".join(lines)
    kinds = re.findall(r"^Name: .*?, LayerType: (\w+)", log, re.MULTILINE)
    memory = re.findall(r"Total Activation Memory: (\d+)", log)
    return Count(sum(kind not in ("signal", "wait") for kind in kinds), int(memory[-1]))

"""NVIDIA's TensorRT and TensorRT-RTX, which share a builder API."""

import importlib
import sys
from typing import Any

from modelkiln import installed
from modelkiln.backends import devices
from modelkiln.backends.base import Backend, Job, Target
from modelkiln.errors import KilnError, suggest

_HIGHEST_OPTIMIZATION_LEVEL = 5


def _logger(trt: Any, errors: list[str]) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message)
            if int(severity) <= int(trt.ILogger.Severity.INFO):
                print(f"[{severity.name}] {message}", file=sys.stderr)

    return Logger()


class TensorRT(Backend):
    name = "tensorrt"
    module = "tensorrt"
    suffix = ".plan"
    how_to_install = 'In the modelkiln checkout, run: pip install ".[tensorrt]"'
    has_profiles = True

    def version(self) -> str | None:
        return installed.version("tensorrt", "tensorrt-cu13", "tensorrt-cu12")

    def target(self, asked: str) -> Target:
        if (gpu := devices.pick(devices.nvidia_gpus(), asked)) is None:
            raise KilnError(
                f"tensorrt builds on the GPU that will run the engine, and none here fits target={asked} "
                f"(NVIDIA GPUs found: {devices.describe(devices.nvidia_gpus())}). "
                "Build on that GPU, or use backend=tensorrt-rtx, which needs none."
            )
        return Target(gpu.architecture, gpu)

    def configure(self, trt: Any, config: Any, job: Job) -> None:
        # On by default, it would round the operands of an fp32 graph to 10 bits.
        config.clear_flag(trt.BuilderFlag.TF32)

    def compile(self, job: Job) -> None:
        trt = importlib.import_module(self.module)
        errors: list[str] = []
        logger = _logger(trt, errors)
        builder = trt.Builder(logger)
        # The graph's own types decide the precision: the one way that TensorRT 10, 11 and RTX all have.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        if not parser.parse_from_file(str(job.graph)):
            cause = parser.get_error(0).desc() if parser.num_errors else "it gave no reason"
            raise KilnError(f"{self.name} cannot read the graph: {cause}")

        config = builder.create_builder_config()
        profile = builder.create_optimization_profile()
        for index in range(network.num_inputs):
            tensor = network.get_input(index)
            if -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *job.shapes[tensor.name])
        config.add_optimization_profile(profile)
        if job.options["exhaustive_tune"]:
            config.builder_optimization_level = _HIGHEST_OPTIMIZATION_LEVEL
        self.configure(trt, config, job)

        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise KilnError(f"{self.name} could not build the engine: {errors[-1] if errors else 'no reason given'}")
        with job.engine.open("wb") as file:
            file.write(memoryview(plan))


class TensorRTRTX(TensorRT):
    name = "tensorrt-rtx"
    module = "tensorrt_rtx"
    how_to_install = 'In the modelkiln checkout, on x86-64 Linux or Windows, run: pip install ".[rtx]"'
    architectures = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")

    def version(self) -> str | None:
        return installed.version("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12")

    def target(self, asked: str) -> Target:
        if asked == "auto":
            present = [gpu.architecture for gpu in devices.nvidia_gpus()]
            asked = next((each for each in present if each in self.architectures), "portable")
        if asked == "portable":
            return Target(asked)
        for architecture in asked.split("+"):
            if architecture not in self.architectures:
                raise KilnError(
                    f"tensorrt-rtx has no target {architecture!r}. It builds for {', '.join(self.architectures)} "
                    f"and 'portable'; other NVIDIA GPUs need backend=tensorrt. "
                    + suggest(architecture, (*self.architectures, "portable"), otherwise=())
                )
        return Target("+".join(each for each in self.architectures if each in asked.split("+")))

    def configure(self, trt: Any, config: Any, job: Job) -> None:
        # With none named, the plan is for every RTX GPU from Ampere on.
        if job.target != "portable":
            architectures = job.target.split("+")
            config.num_compute_capabilities = len(architectures)
            for index, architecture in enumerate(architectures):
                if not config.set_compute_capability(getattr(trt.ComputeCapability, architecture.upper()), index):
                    raise KilnError(f"This tensorrt-rtx cannot build for {architecture}. Upgrade it.")

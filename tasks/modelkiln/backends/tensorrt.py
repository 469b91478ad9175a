"""Compiles with NVIDIA's TensorRT and TensorRT-RTX, which share their API."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln import installed, progress, values
from modelkiln.backends import devices
from modelkiln.backends.base import EXHAUSTIVE_TUNE, Backend, Job, Runner, Target
from modelkiln.backends.machines import HERE, Machine
from modelkiln.errors import KilnError, suggest
from modelkiln.store import digests, folders
from modelkiln.store.cache import cache_folder
from modelkiln.store.layout import Slot
from modelkiln.values import Setting

_HIGHEST_OPTIMIZATION_LEVEL = 5
_COMMON_OPTIONS = (
    EXHAUSTIVE_TUNE,
    Setting("optimization_level", values.whole(0, _HIGHEST_OPTIMIZATION_LEVEL)),
    Setting("workspace_gb", values.positive),
    Setting("refit", values.flag, False),
)
_TYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


def _logger(trt: Any, errors: list[str], shown: str = "INFO") -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message)
            if int(severity) <= int(getattr(trt.ILogger.Severity, shown)):
                print(f"[{severity.name}] {message}", file=sys.stderr)

    return Logger()


def _monitor(trt: Any) -> Any:
    """Passes on the builder's phases, which nest, and which it reports from its own threads."""
    listener = progress.listener()
    counts: dict[str, list[int]] = {}

    def report() -> None:
        phases = [f"{name} {done}/{steps}" if steps > 1 else name for name, (done, steps) in list(counts.items())]
        listener(progress.Update(": ".join(phases[-2:]) or "building"))

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            counts[phase_name] = [0, num_steps]
            report()

        def step_complete(self, phase_name: str, step: int) -> bool:
            counts.get(phase_name, [0])[0] = step + 1
            report()
            return True

        def phase_finish(self, phase_name: str) -> None:
            counts.pop(phase_name, None)

    return Monitor()


class _Plan:
    """Runs a loaded engine. torch provides the GPU's memory and the stream."""

    device = "cuda"

    def __init__(self, trt: Any, path: Path, has_host_code: bool, outputs: list[str]) -> None:
        self._errors: list[str] = []
        self._logger, self._outputs = _logger(trt, self._errors, "WARNING"), outputs
        self._runtime = trt.Runtime(self._logger)
        self._runtime.engine_host_code_allowed = has_host_code
        self.engine = self._require(self._runtime.deserialize_cuda_engine(path.read_bytes()), f"load {path}")
        self._context: Any = None
        self._weights: dict[str, Any] = {}

    def _require(self, result: Any, what: str) -> Any:
        if not result:
            raise KilnError(f"TensorRT could not {what}: {self._errors[-1] if self._errors else 'no reason given'}")
        return result

    def _started(self) -> Any:
        self._context = self._context or self._require(self.engine.create_execution_context(), "start")
        return self._context

    def bind(self, slots: Sequence[Slot]) -> Mapping[str, Any]:
        from modelkiln.backends.buffers import on_device

        names = set(map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)))
        self._weights = {name: each for name, each in on_device(slots, self.device).items() if name in names}
        for name, tensor in self._weights.items():
            self._require(self._started().set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        return self._weights

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        import torch

        context = self._started()
        for name, tensor in inputs.items():
            self._require(context.set_input_shape(name, tuple(tensor.shape)), f"take the shape of {name}")
        outputs = {}
        for name in self._outputs:
            kind = self.engine.get_tensor_dtype(name).name
            dtype = getattr(torch, _TYPES.get(kind, kind.lower()))
            outputs[name] = torch.empty(tuple(context.get_tensor_shape(name)), dtype=dtype, device=self.device)
        for name, tensor in {**inputs, **outputs}.items():
            context.set_tensor_address(name, tensor.data_ptr())
        self._require(context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "run the engine")
        return list(outputs.values())


class TensorRT(Backend):
    name = "tensorrt"
    module = "tensorrt"
    suffix = ".plan"
    targets = r"sm\d+"
    how_to_install = 'In the modelkiln checkout, run: pip install ".[tensorrt]"'
    has_profiles = True
    binds_weights = True
    recipe_version = 1
    options: tuple[Setting, ...] = (
        *_COMMON_OPTIONS,
        Setting("version_compatible", values.flag, False),
        Setting("hardware_compatibility", values.one_of(("ampere-plus", "same-compute-capability"))),
    )

    def version(self) -> str | None:
        return installed.version("tensorrt", "tensorrt-cu13", "tensorrt-cu12")

    def target(self, asked: str, machine: Machine = HERE) -> Target:
        gpu = devices.require(
            machine.nvidia_gpus(), asked, self.name, "NVIDIA", "backend=tensorrt-rtx, which needs none"
        )
        return Target(gpu.architecture, gpu)

    def check(self, options: Mapping[str, Any], machine: Machine) -> None:
        if options["exhaustive_tune"] and options["optimization_level"] not in (None, _HIGHEST_OPTIMIZATION_LEVEL):
            raise KilnError("exhaustive_tune means the highest optimization_level. Set only one of the two.")
        if options["refit"] and not machine.nvidia_gpus():
            raise KilnError(f"{self.name} can build a refittable engine only where there is a GPU. Remove refit.")

    def with_runtime_weights(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if given.get("refit"):
            raise KilnError("With runtime_weights, an engine holds no weights to refit. Remove refit.")
        return given

    def refits(self, options: Mapping[str, Any]) -> bool:
        return bool(options["refit"])

    def fits(self, architecture: str, built: Mapping[str, Any]) -> bool:
        if built["target"] == "portable" or built.get("hardware_compatibility") == "ampere-plus":
            return int(architecture.removeprefix("sm")) >= 80
        return architecture in built["target"].split("+")

    def why_not_runnable(self, built: Mapping[str, Any]) -> str | None:
        gpus = devices.nvidia_gpus()
        if not any(self.fits(gpu.architecture, built) for gpu in gpus):
            return f"it is for the NVIDIA target {built['target']}, and the GPUs here are: {devices.describe(gpus)}"
        return None if built.get("version_compatible") and self.is_installed() else super().why_not_runnable(built)

    def device(self, target: str) -> str:
        return _Plan.device

    def open(self, engine: Path, built: Mapping[str, Any], outputs: list[str]) -> Runner:
        return _Plan(importlib.import_module(self.module), engine, bool(built.get("version_compatible")), outputs)

    def configure(self, trt: Any, config: Any, job: Job) -> None:
        options = job.options
        # On by default, it would round the operands of an fp32 graph to 10 bits.
        config.clear_flag(trt.BuilderFlag.TF32)
        level = _HIGHEST_OPTIMIZATION_LEVEL if options["exhaustive_tune"] else options["optimization_level"]
        if level is not None:
            config.builder_optimization_level = level
        if options["workspace_gb"]:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, round(options["workspace_gb"] * 1e9))
        for option, flag in (("refit", "REFIT"), ("version_compatible", "VERSION_COMPATIBLE")):
            if options.get(option):
                config.set_flag(getattr(trt.BuilderFlag, flag))
        if asked := options.get("hardware_compatibility"):
            if (
                compatibility := getattr(trt.HardwareCompatibilityLevel, asked.upper().replace("-", "_"), None)
            ) is None:
                raise KilnError(f"This TensorRT has no hardware_compatibility = {asked!r}. Upgrade it.")
            config.hardware_compatibility_level = compatibility

    def build(self, builder: Any, network: Any, config: Any, job: Job) -> Any:
        """Builds with the kernel timings of earlier builds on this kind of GPU."""
        folder = cache_folder("timings") / digests.of_json([self.version(), job.target, job.gpu])
        file = folder / "timing.cache"

        def stored() -> Any:
            return config.create_timing_cache(file.read_bytes() if file.exists() else b"")

        timings = stored()
        if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
            config.set_timing_cache(timings := config.create_timing_cache(b""), ignore_mismatch=False)
        plan = builder.build_serialized_network(network, config)
        with folders.claimed(folder) as staging:
            # Another build may have added to it in the meantime.
            if (latest := stored()) is not None:
                timings.combine(latest, ignore_mismatch=False)
            (staging / file.name).write_bytes(memoryview(timings.serialize()))
            folders.sync(staging / file.name)
            (staging / file.name).replace(file)
        return plan

    def _refit(self, trt: Any, job: Job, old: Path) -> Any:
        errors: list[str] = []
        logger, loaded = _logger(trt, errors), _Plan(trt, old, bool(job.options.get("version_compatible")), [])
        refitter = trt.Refitter(loaded.engine, logger)
        parser = trt.OnnxParserRefitter(refitter, logger)
        # A weight that the file does not supply would keep its old value.
        if not parser.refit_from_file(str(job.graph)) or refitter.get_missing_weights():
            raise KilnError(errors[-1] if errors else "some weights have no place in the engine")
        if not refitter.refit_cuda_engine() or (plan := loaded.engine.serialize()) is None:
            raise KilnError(errors[-1] if errors else "no reason given")
        return plan

    def _build_from_graph(self, trt: Any, job: Job) -> Any:
        errors: list[str] = []
        logger = _logger(trt, errors)
        builder = trt.Builder(logger)
        # The graph's own types decide the precision: the one way that TensorRT 10, 11 and RTX all have.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        if job.options.get("version_compatible") or job.options.get("hardware_compatibility"):
            # The plugin that the parser would use otherwise is not compatible in either way.
            parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
        progress.phase("reading the graph")
        formats: Mapping[str, str] = {}
        if job.weights:
            from modelkiln.backends.tensorrt_formats import with_formats

            graph, formats = with_formats(job.graph, job.weights)
        if not (parser.parse(graph) if job.weights else parser.parse_from_file(str(job.graph))):
            cause = parser.get_error(0).desc() if parser.num_errors else "it gave no reason"
            raise KilnError(f"{self.name} cannot read the graph: {cause}")

        config = builder.create_builder_config()
        profile = builder.create_optimization_profile()
        for index in range(network.num_inputs):
            tensor = network.get_input(index)
            if -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *job.shapes[tensor.name])
            if tensor.name in formats:
                tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, formats[tensor.name]))
        config.add_optimization_profile(profile)
        self.configure(trt, config, job)
        config.progress_monitor = _monitor(trt)
        progress.phase("building")
        if (plan := self.build(builder, network, config, job)) is None:
            raise KilnError(f"{self.name} could not build the engine: {errors[-1] if errors else 'no reason given'}")
        return plan

    def compile(self, job: Job) -> str | None:
        trt, plan, note = importlib.import_module(self.module), None, None
        if job.options["refit"] and job.with_old_weights:
            try:
                plan, note = (
                    self._refit(trt, job, job.with_old_weights),
                    "refitted the engine with the new weights",
                )
            except (KilnError, RuntimeError) as error:
                note = f"built afresh, as the engine could not be refitted: {error}"
        plan = self._build_from_graph(trt, job) if plan is None else plan
        progress.phase("writing the engine")
        with job.engine.open("wb") as file:
            file.write(memoryview(plan))
        return note


class TensorRTRTX(TensorRT):
    name = "tensorrt-rtx"
    module = "tensorrt_rtx"
    how_to_install = 'In the modelkiln checkout, on x86-64 Linux or Windows, run: pip install ".[rtx]"'
    recipe_version = 1
    options = _COMMON_OPTIONS
    targets = r"sm\d+(\+sm\d+)*|portable"
    architectures = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")

    def version(self) -> str | None:
        return installed.version("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12")

    def target(self, asked: str, machine: Machine = HERE) -> Target:
        if asked == "auto":
            present = [gpu.architecture for gpu in machine.nvidia_gpus()]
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

    def fits(self, architecture: str, built: Mapping[str, Any]) -> bool:
        return architecture in self.architectures and super().fits(architecture, built)

    def configure(self, trt: Any, config: Any, job: Job) -> None:
        super().configure(trt, config, job)
        # With none named, the plan is for every RTX GPU from Ampere on.
        if job.target != "portable":
            architectures = job.target.split("+")
            config.num_compute_capabilities = len(architectures)
            for index, architecture in enumerate(architectures):
                if not config.set_compute_capability(getattr(trt.ComputeCapability, architecture.upper()), index):
                    raise KilnError(f"This tensorrt-rtx cannot build for {architecture}. Upgrade it.")

    def build(self, builder: Any, network: Any, config: Any, job: Job) -> Any:
        # It times no kernels, so it has no timing cache.
        return builder.build_serialized_network(network, config)

"""Compiles with NVIDIA's TensorRT. TensorRT-RTX shares its API, and most of this code."""

import gc
import importlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.backends import devices
from modelkiln.backends.base import EXHAUSTIVE_TUNE, LOW_VRAM, Backend, EngineKind, Job, Runner, Shapes, Stats, Target
from modelkiln.backends.devices import HERE, Machine
from modelkiln.backends.tensorrt import files
from modelkiln.backends.tensorrt.log import Log, monitor
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes import Scheme, schemes
from modelkiln.store import digests, folders
from modelkiln.store.cache import cache_folder
from modelkiln.util import progress, values
from modelkiln.util.values import Setting

_HIGHEST_OPTIMIZATION_LEVEL = 5
COMMON_OPTIONS = (
    EXHAUSTIVE_TUNE,
    Setting("optimization_level", values.whole(0, _HIGHEST_OPTIMIZATION_LEVEL)),
    Setting("workspace_gb", values.positive),
    Setting("refit", values.flag, False),
    Setting("tf32", values.flag, False),
    Setting("weight_streaming", values.flag, False),
)
_FLAGS = ("refit", "version_compatible", "tf32", "weight_streaming")
_AMPERE = 80
_FIRST_WITH_RESIZING, _FIRST_TO_BIND_BLOCKS = (10, 10), (10, 13)


def has_range(shapes: Shapes) -> bool:
    return any(smallest != largest for smallest, _, largest in shapes.values())


def _oldest(target: str) -> int:
    return _AMPERE if target == "portable" else min(int(name.removeprefix("sm")) for name in target.split("+"))


def _has_ampere(target: str) -> bool:
    """Says whether every GPU of a target has bf16 and TF32."""
    return _oldest(target) >= _AMPERE


def _take_exponents(trt: Any, network: Any, weights: Collection[str]) -> None:
    """Gives MXFP8's runtime scales their own type. The parser takes that for constants alone, and bytes for inputs."""
    for layer in map(network.get_layer, range(network.num_layers)):
        scales = layer.get_input(1) if layer.type == trt.LayerType.DEQUANTIZE else None
        if scales is not None and scales.name in weights and scales.dtype == trt.DataType.UINT8:
            name, scales.name = scales.name, f"{scales.name} as bytes"
            layer.set_input(1, network.add_input(name, trt.DataType.E8M0, scales.shape))
            network.remove_tensor(scales)


class TensorRT(Backend):
    name = "tensorrt"
    module = "tensorrt"
    suffix = ".plan"
    targets = r"sm\d+"
    how_to_install = 'In the modelkiln checkout, run: pip install ".[tensorrt]"'
    has_profiles = True
    binds_weights = binds_four_bits = True
    triton_backend = "tensorrt"
    recipe_version = 2
    run_options = (Setting("cuda_graphs", values.flag, False), LOW_VRAM)
    binds_any_scale = False
    """Every version takes at run time the scales of blocks and of channels."""
    keeps_norms_wide = False
    """Its group norm accumulates in fp32, whatever type it is given."""
    options: tuple[Setting, ...] = (
        *COMMON_OPTIONS,
        Setting("version_compatible", values.flag, False),
        Setting("hardware_compatibility", values.one_of(("ampere-plus", "same-compute-capability"))),
    )

    def version(self) -> str | None:
        return installed.version("tensorrt", "tensorrt-cu13", "tensorrt-cu12")

    def target(self, asked: str, machine: Machine = HERE) -> Target:
        instead = "backend=tensorrt-rtx, which needs none"
        gpu = devices.require(machine.nvidia_gpus(), asked, self.name, "NVIDIA", instead)
        return Target(gpu.architecture, gpu)

    def check(self, options: Mapping[str, Any], target: str, machine: Machine) -> None:
        if options["tf32"] and not _has_ampere(target):
            raise KilnError(f"tf32 needs a GPU from sm{_AMPERE} on, and the target is {target}. Remove tf32.")
        if options["exhaustive_tune"] and options["optimization_level"] not in (None, _HIGHEST_OPTIMIZATION_LEVEL):
            raise KilnError("exhaustive_tune means the highest optimization_level. Set only one of the two.")
        if options["refit"] and not machine.nvidia_gpus():
            raise KilnError(f"{self.name} can build a refittable engine only where there is a GPU. Remove refit.")

    def with_runtime_weights(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        for name, verb in (("refit", "refit"), ("weight_streaming", "stream")):
            if given.get(name):
                raise KilnError(f"With runtime_weights, an engine holds no weights to {verb}. Remove {name}.")
        return given

    def quantizations(self, target: str, given: Mapping[str, Any]) -> list[str]:
        oldest = _AMPERE if given.get("hardware_compatibility") == "ampere-plus" else _oldest(target)
        return [name for name in super().quantizations(target, given) if oldest >= schemes()[name].oldest_nvidia]

    def check_scheme(self, scheme: Scheme, version: str | None, has_runtime_weights: bool) -> None:
        if installed.release(version) < scheme.oldest_tensorrt:
            first = ".".join(map(str, scheme.oldest_tensorrt))
            raise KilnError(f"{self.name} {version} has no {scheme.name}. Upgrade to TensorRT {first} or later.")
        if has_runtime_weights and scheme.block and installed.release(version) < _FIRST_TO_BIND_BLOCKS:
            raise KilnError(
                f"{self.name} {version} dequantizes {scheme.name} weights only if the engine holds them. "
                "Remove runtime_weights, or upgrade to TensorRT 10.13 or later."
            )

    def _refuse_bound_channel_scales(self, graph: Any, job: Job) -> None:
        """Refuses runtime weights with a scale for each channel, which TensorRT documents only for constants."""
        for node in graph:
            is_per_channel = node.op_type == "DequantizeLinear" and len(node.inputs[1].shape or ()) == 1
            if is_per_channel and node.inputs[1].name in job.weights:
                layer = node.inputs[0].name.removesuffix(".weight")
                raise KilnError(
                    f"In {job.scheme.name if job.scheme else 'this graph'}, {layer} has 8-bit weights, which "
                    f"{self.name} dequantizes only if the engine holds them. "
                    "Remove runtime_weights, or name such layers in keep_float."
                )

    def sizes_activations(self, shapes: Shapes, options: Mapping[str, Any], version: str | None) -> bool:
        """Says whether a plan is built so that each call can be given just the memory that its shapes need."""
        return has_range(shapes) and installed.release(version) >= _FIRST_WITH_RESIZING

    def recipe_for(self, engine: EngineKind) -> int:
        if self.sizes_activations(engine.shapes, engine.options, engine.compiler_version):
            return self.recipe_version + 1
        return self.recipe_version

    def where_else(self, scheme: Scheme) -> str:
        if self.name in scheme.backends:
            first = self.first_target(scheme)
            return f", or build only for GPUs from {first} on, as with target={first}"
        if "tensorrt-rtx" in scheme.backends:
            return ", or use backend=tensorrt-rtx, which has it for RTX GPUs"
        if "tensorrt" in scheme.backends:
            return f", or use backend=tensorrt on a GPU from sm{scheme.oldest_nvidia} on"
        return super().where_else(scheme)

    def first_target(self, scheme: Scheme) -> str:
        return f"sm{scheme.oldest_nvidia}"

    def check_run(self, options: Mapping[str, Any]) -> None:
        if options.get("cuda_graphs") and options.get("weight_streaming"):
            raise KilnError("An engine with weight_streaming is not run as a CUDA graph. Remove cuda_graphs.")
        if options.get("cuda_graphs") and options.get("split"):
            raise KilnError("A CUDA graph cannot take one block's weights after another. Remove cuda_graphs or split.")

    def refits(self, options: Mapping[str, Any]) -> bool:
        return bool(options["refit"])

    def fits(self, architecture: str, built: Mapping[str, Any]) -> bool:
        if built["target"] == "portable" or built.get("hardware_compatibility") == "ampere-plus":
            return int(architecture.removeprefix("sm")) >= _AMPERE
        return architecture in built["target"].split("+")

    def why_not_runnable(self, built: Mapping[str, Any]) -> str | None:
        gpus = devices.nvidia_gpus()
        if not any(self.fits(gpu.architecture, built) for gpu in gpus):
            reason = f"it is for the NVIDIA target {built['target']}, and the GPUs here are: {devices.describe(gpus)}"
            return f"{reason}, which only backend=tensorrt builds for" if self.misfit(HERE) else reason
        return None if built.get("version_compatible") and self.is_installed() else super().why_not_runnable(built)

    def device(self, built: Mapping[str, Any]) -> str:
        from modelkiln.backends import torch_gpu

        return torch_gpu.choose("NVIDIA", lambda architecture: self.fits(architecture, built), built.get("GPU"))

    def open(self, engine: Path, built: Mapping[str, Any], outputs: list[str]) -> Runner:
        from modelkiln.backends.tensorrt.runner import PlanRunner, RtxRunner

        runner = RtxRunner if self.has_runtime_cache else PlanRunner
        return runner(importlib.import_module(self.module), engine, built, outputs, self.device(built))

    def configure(self, trt: Any, config: Any, job: Job) -> None:
        options = job.options
        # On by default, it would round the operands of an fp32 graph to 10 bits.
        config.clear_flag(trt.BuilderFlag.TF32)
        level = _HIGHEST_OPTIMIZATION_LEVEL if options["exhaustive_tune"] else options["optimization_level"]
        if level is not None:
            config.builder_optimization_level = level
        if options["workspace_gb"]:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, round(options["workspace_gb"] * 1e9))
        for flag in filter(options.get, _FLAGS):
            config.set_flag(getattr(trt.BuilderFlag, flag.upper()))
        if asked := options.get("hardware_compatibility"):
            compatibility = getattr(trt.HardwareCompatibilityLevel, asked.upper().replace("-", "_"), None)
            if compatibility is None:
                raise KilnError(
                    f"{self.name} {self.version()} has no hardware_compatibility = {asked!r}. "
                    "Upgrade it, or remove that setting."
                )
            config.hardware_compatibility_level = compatibility
        if self.sizes_activations(job.shapes, options, self.version()):
            self.ask_for_sizing(trt, config)

    def ask_for_sizing(self, trt: Any, config: Any) -> None:
        # Without it, fused layers keep the memory of the profile's largest shapes.
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)

    def build(self, trt: Any, builder: Any, network: Any, config: Any, job: Job, log: Log) -> bool:
        """Builds with the kernel timings of earlier builds on this kind of GPU."""
        folder = cache_folder("timings") / digests.of_json([self.version(), job.target, job.gpu])
        file = folder / "timing.cache"

        def stored() -> Any:
            return config.create_timing_cache(file.read_bytes() if file.exists() else b"")

        timings = stored()
        if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
            config.set_timing_cache(timings := config.create_timing_cache(b""), ignore_mismatch=False)
        is_built = files.build_into(trt, builder, network, config, job.engine)
        with folders.claimed(folder) as staging:
            # Another build may have added to it in the meantime.
            if (latest := stored()) is not None:
                timings.combine(latest, ignore_mismatch=False)
            files.replace_cache(file, timings.serialize(), staging)
        return is_built

    def graph_for(self, job: Job) -> tuple[bytes, Mapping[str, str]]:
        """Returns the graph as this compiler does best with it, and the TensorFormat of each input that has one."""
        import onnx_ir as ir

        from modelkiln.backends.tensorrt.formats import raise_ranks, take_formats
        from modelkiln.backends.tensorrt.lowering import lower

        model = ir.load(job.graph)
        if not self.binds_any_scale:
            self._refuse_bound_channel_scales(model.graph, job)
        if job.is_traced:
            lower(model, narrow_norms=self.keeps_norms_wide, has_bf16=_has_ampere(job.target))
            if job.weights:
                raise_ranks(model, job.weights, job.shapes)
        formats = take_formats(model, job.weights)
        return ir.to_proto(model).SerializeToString(), formats

    def _refit(self, trt: Any, job: Job, old: Path) -> None:
        log = Log(trt)
        _runtime, engine = files.load(trt, log, old, bool(job.options.get("version_compatible")))
        refitter = trt.Refitter(engine, log.logger)
        parser = trt.OnnxParserRefitter(refitter, log.logger)
        log.require(parser.refit_from_bytes(self.graph_for(job)[0], str(job.graph)), "read the new weights")
        # A weight that the file does not supply would keep its old value.
        log.require(not refitter.get_missing_weights(), "place every weight")
        log.require(refitter.refit_cuda_engine(), "refit")
        job.engine.write_bytes(memoryview(log.require(engine.serialize(), "write the plan")))

    def _build_from_graph(self, trt: Any, job: Job) -> Stats:
        log = Log(trt)
        builder = trt.Builder(log.logger)
        # The graph's own types decide the precision: the one way that TensorRT 10, 11 and RTX all have.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, log.logger)
        if job.options.get("version_compatible") or job.options.get("hardware_compatibility"):
            # The plugin that the parser would use otherwise is not compatible in either way.
            parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
        progress.phase("reading the graph")
        graph, formats = self.graph_for(job)
        gc.collect()  # A graph's nodes refer to each other, and would stay in memory beside the compiler's.
        if not parser.parse(graph, str(job.graph)):
            cause = parser.get_error(0).desc() if parser.num_errors else "it gave no reason"
            raise KilnError(f"{self.name} cannot read the graph: {log.why_too_large() or cause}")
        if job.weights and job.scheme:
            _take_exponents(trt, network, job.weights)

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
        config.progress_monitor = monitor(trt)
        progress.phase("building")
        log.require(self.build(trt, builder, network, config, job, log), "build the engine")
        return log.stats()

    def compile(self, job: Job) -> Stats:
        trt, note = importlib.import_module(self.module), None
        if job.options["refit"] and job.with_old_weights:
            try:
                self._refit(trt, job, job.with_old_weights)
                return {"note": "refitted the engine with the new weights"}
            except (KilnError, RuntimeError) as error:
                note = f"built afresh, as the engine could not be refitted: {error}"
        return {"note": note, **self._build_from_graph(trt, job)}

"""Compiles with NVIDIA's TensorRT-RTX, which has TensorRT's API and builds without a GPU."""

import re
from collections.abc import Mapping
from typing import Any

from modelkiln import installed
from modelkiln.backends.base import Job, Shapes, Target
from modelkiln.backends.devices import HERE, Machine
from modelkiln.backends.tensorrt import files
from modelkiln.backends.tensorrt.backend import COMMON_OPTIONS, TensorRT, has_range
from modelkiln.backends.tensorrt.log import Log
from modelkiln.errors import KilnError, suggest
from modelkiln.quantize.schemes import Scheme


class TensorRTRTX(TensorRT):
    name = "tensorrt-rtx"
    triton_warning = (
        "Triton's own tensorrt backend loads classic TensorRT's plans, and not TensorRT-RTX's. Unless your server has "
        "a backend that was built for those, bundle with backend=tensorrt."
    )
    module = "tensorrt_rtx"
    how_to_install = 'In the modelkiln checkout, on x86-64 Linux or Windows, run: pip install ".[rtx]"'
    recipe_version = 2
    binds_any_scale = True
    keeps_norms_wide = True
    has_runtime_cache = True
    options = COMMON_OPTIONS
    targets = r"sm\d+(\+sm\d+)*|portable"
    architectures = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")

    def version(self) -> str | None:
        return installed.version("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12")

    def target(self, asked: str, machine: Machine = HERE) -> Target:
        if asked == "auto":
            present = [gpu.architecture for gpu in machine.nvidia_gpus()]
            asked = next((name for name in present if name in self.architectures), "portable")
        for architecture in asked.split("+"):
            if asked != "portable" and architecture not in self.architectures:
                # sm90 is no misspelling of sm80, whose plans would not run on that GPU.
                is_real = re.fullmatch(TensorRT.targets, architecture)
                hint = "" if is_real else suggest(architecture, (*self.architectures, "portable"), otherwise=())
                raise KilnError(
                    f"tensorrt-rtx has no target {architecture!r}. It builds for {', '.join(self.architectures)} "
                    f"and 'portable'; other NVIDIA GPUs need backend=tensorrt. {hint}".rstrip()
                )
        return Target(asked)

    def check_scheme(self, scheme: Scheme, version: str | None, has_runtime_weights: bool) -> None:
        """Refuses nothing, as every version that modelkiln takes has all of its quantizations."""

    def first_target(self, scheme: Scheme) -> str:
        return next(name for name in self.architectures if scheme.name in self.quantizations(name, {}))

    def fits(self, architecture: str, built: Mapping[str, Any]) -> bool:
        return architecture in self.architectures and super().fits(architecture, built)

    def sizes_activations(self, shapes: Shapes, options: Mapping[str, Any], version: str | None) -> bool:
        # A plan for one size is the same either way, and the builder refuses the flag with weight streaming.
        return has_range(shapes) and not options.get("weight_streaming")

    def ask_for_sizing(self, trt: Any, config: Any) -> None:
        # Without it, a plan whose profile has a tensor of 2³² elements allocates its activations itself.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)

    def misfit(self, machine: Machine) -> str | None:
        if not (gpus := machine.nvidia_gpus()) or any(gpu.architecture in self.architectures for gpu in gpus):
            return None
        return (
            f"tensorrt-rtx's plans cannot run on this machine's {gpus[0].model} ({gpus[0].architecture}). "
            f"For that GPU, use backend=tensorrt. {TensorRT.how_to_install}"
        )

    def configure(self, trt: Any, config: Any, job: Job) -> None:
        super().configure(trt, config, job)
        # Only then does it list its kernels.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        # With none named, the plan is for every RTX GPU from Ampere on.
        if job.target != "portable":
            architectures = job.target.split("+")
            config.num_compute_capabilities = len(architectures)
            for index, architecture in enumerate(architectures):
                if not config.set_compute_capability(getattr(trt.ComputeCapability, architecture.upper()), index):
                    raise KilnError(
                        f"{self.name} {self.version()} cannot build for {architecture}. "
                        "Run: pip install --upgrade tensorrt-rtx"
                    )

    def build(self, trt: Any, builder: Any, network: Any, config: Any, job: Job, log: Log) -> bool:
        # It times no kernels, so it has no timing cache.
        if files.build_into(trt, builder, network, config, job.engine):
            return True
        if log.why_too_large() or not config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION):
            return False
        # If a shape in the graph depends on the values of a tensor, only the plan itself can allocate for it.
        config.clear_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        return files.build_into(trt, builder, network, config, job.engine)

"""Compiles with AMD's MIGraphX, through its Python module where that imports, else through migraphx-driver."""

import contextlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.backends import devices
from modelkiln.backends.base import EXHAUSTIVE_TUNE, LOW_VRAM, Backend, EngineKind, Job, Runner, Stats, Target
from modelkiln.backends.devices import HERE, Machine
from modelkiln.backends.migraphx import variables
from modelkiln.backends.migraphx.installation import DRIVER_VARIABLE, find, find_driver, rocm
from modelkiln.errors import KilnError
from modelkiln.installed import release
from modelkiln.launch import describe_exit
from modelkiln.util import gpu_names, progress, values
from modelkiln.util.values import Setting

if TYPE_CHECKING:
    import onnx_ir as ir

_BUILDS_WITHOUT_A_GPU = (2, 16)
# MIGraphX assumes 120 compute units and one chiplet. rocMLIR refuses fewer units than an architecture's GPUs have.
_UNITS_AND_CHIPLETS = {"gfx90a": (104, 1), "gfx942": (304, 8), "gfx950": (256, 8)}
_DRIVER_OPTIONS = {"gpu_arch": "--gpu-arch", "gpu_num_cu": "--gpu-num-cus", "gpu_num_chiplets": "--gpu-num-chiplets"}
_MISREAD = {"Cast", "ConvTranspose", "Equal", "Pad", "Resize", "Upsample"}
"""MIGraphX gives wrong results for some forms of these operators, unless they are rewritten."""


@contextlib.contextmanager
def _checked_output(engine: Path) -> Iterator[int]:
    """Gives a descriptor whose data go to `engine`.

    MIGraphX reports success when it cannot write, so it writes to a pipe and the writing that can fail is done here.
    """
    from concurrent.futures import ThreadPoolExecutor

    source, sink = os.pipe()

    def copy() -> None:
        with os.fdopen(source, "rb") as pipe, engine.open("wb") as file:
            shutil.copyfileobj(pipe, file, 2**20)

    with ThreadPoolExecutor(1) as pool:
        copied = pool.submit(copy)
        try:
            yield sink
        finally:
            os.close(sink)
            copied.result()


def _follow(output: Iterable[str]) -> str | None:
    """Logs what the driver prints and reports its phases. Returns the cause of a failure, if it gave one."""
    cause = None
    for line in output:
        sys.stderr.write(line)
        if phase := re.match(r"(Reading|Quantizing|Compiling)\b", line):
            progress.phase(phase[1].lower())
        elif failure := re.search(r"what\(\):\s*(.*)", line):
            cause = cause or failure[1]
    return cause


def _absent_gpu(job: Job) -> dict[str, Any]:
    """Describes a job's GPU in the arguments of MIGraphX's module. It is empty unless that GPU is not here."""
    if job.target == "ref" or job.gpu is not None:
        return {}
    return dict(zip(_DRIVER_OPTIONS, (job.target, *_UNITS_AND_CHIPLETS.get(job.target, ())), strict=False))


def _input_dims(job: Job) -> list[str]:
    """Returns the driver's arguments that give the shapes of a job's inputs."""
    arguments = []
    for name, (_, shape, _) in job.shapes.items():
        arguments += ["--input-dim", f"@{name}", *map(str, shape)]
    return arguments


def _driver_failure(code: int, cause: str | None) -> KilnError:
    return KilnError(f"migraphx-driver {describe_exit(code)}{f': {cause}' if cause else '.'}")


def _compile_with_driver(driver: str, job: Job) -> None:
    command = [driver, "compile", str(job.graph), "--onnx", "--ref" if job.target == "ref" else "--gpu"]
    command += _input_dims(job)
    for name, value in _absent_gpu(job).items():
        command += [_DRIVER_OPTIONS[name], str(value)]
    flags = {
        "--enable-offload-copy": job.options["offload_copy"],
        "--disable-fast-math": not job.options["fast_math"],
        "--exhaustive-tune": job.options["exhaustive_tune"],
        f"--{job.options['quantize']}": job.options["quantize"],
    }
    command += [flag for flag, wanted in flags.items() if wanted]
    with _checked_output(job.engine) as sink:
        command += ["--binary", "-o", f"/dev/fd/{sink}"]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, errors="replace", pass_fds=[sink],
        ) as process:  # fmt: skip
            cause = _follow(process.stdout or ())
    if process.returncode != 0:
        raise _driver_failure(process.returncode, cause)


def _compile_with_module(job: Job) -> None:
    migraphx = importlib.import_module("migraphx")
    absent_gpu = _absent_gpu(job)
    try:
        shapes = {name: shape for name, (_, shape, _) in job.shapes.items()}
        progress.phase("reading")
        program = migraphx.parse_onnx(str(job.graph), map_input_dims=shapes)
        if precision := job.options["quantize"]:
            getattr(migraphx, f"quantize_{precision}")(program)
        progress.phase("compiling")
        # By keyword: the order of these arguments differs between ROCm releases.
        options = {name: job.options[name] for name in ("offload_copy", "fast_math", "exhaustive_tune")}
        program.compile(migraphx.get_target("ref" if job.target == "ref" else "gpu", **absent_gpu), **options)
        progress.phase("writing the engine")
        if absent_gpu:
            # The check below would need the GPU.
            job.engine.write_bytes(migraphx.save_buffer(program))
            return
        migraphx.save(program, str(job.engine))
        # `save` holds the GIL, so it cannot write to a checked pipe; a file cut short does not load.
        del program
        migraphx.load(str(job.engine))
    except RuntimeError as error:
        raise KilnError(f"MIGraphX failed: {error}") from error


def _count(job: Job, graph: "ir.Graph") -> Stats:
    """Counts a quantized graph's products and weights after MIGraphX's passes, which only its driver can apply."""
    from modelkiln.backends.migraphx import passes

    found, compiler = find_driver(), find()
    if not (found and found.driver and compiler) or release(found.version)[:2] != release(compiler.version)[:2]:
        progress.info("Its quantized layers are not counted, as that takes the migraphx-driver of the same release.")
        return {}
    progress.phase("counting quantized layers")
    command = [found.driver, "read", str(job.graph), "--onnx", *_input_dims(job)]
    command += [word for name in passes.PASSES for word in ("--apply-pass", name)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode != 0:
        raise _driver_failure(done.returncode, _follow(done.stderr.splitlines(keepends=True)))
    program = passes.parse(done.stdout.splitlines())
    passes.require_quantized(program, graph)
    return passes.figures(program)


def _lowered(job: Job, folder: Path) -> tuple[Job, Stats]:
    """Writes a rewritten copy of a job's graph into a folder. Returns the job for that copy, and its figures."""
    import onnx_ir as ir

    from modelkiln.backends.migraphx import lowering
    from modelkiln.backends.migraphx.c_api import CHANNELS_FIRST

    model, lowered = ir.load(job.graph), job._replace(graph=folder / job.graph.name)
    lowering.lower(model, job)
    ir.save(model, lowered.graph)
    # MIGraphX looks for the weights beside the graph.
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    for file in {tensor.location for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}:
        (folder / file).symlink_to(job.graph.absolute().parent / file)
    figures = _count(lowered, model.graph) if job.scheme else {}
    if turned := sum(str(value.name).endswith(CHANNELS_FIRST) for value in model.graph.inputs):
        figures["weights_channels_first"] = turned
    if job.scheme and job.target == "ref":
        lowering.multiply_in_int32(model)
        ir.save(model, lowered.graph)
    return lowered, figures


def _set_variables(job: Job) -> str | None:
    """Gives this process a job's variables. Returns a note if its attention cannot be fused."""
    wanted, note = job.variables, None
    if variables.must_unfuse_fp32(wanted, job.target) and not job.options["quantize"]:
        from modelkiln.backends.migraphx.attention import has_fp32_attention

        if has_fp32_attention(job.graph):
            wanted = variables.unfused(wanted)
            note = f"attention is not fused, as some of it is in fp32, which {job.target} cannot fuse"
    variables.apply(variables.for_absent_gpu(wanted) if _absent_gpu(job) else wanted)
    return note


class MIGraphX(Backend):
    name = "migraphx"
    suffix = ".mxr"
    targets = r"gfx\w+|ref"
    cpu_target = "ref"
    binds_weights = True
    recipe_version = 1
    run_options = (LOW_VRAM,)
    options = (
        EXHAUSTIVE_TUNE,
        Setting("offload_copy", values.flag, True),
        Setting("fast_math", values.flag, True),
        Setting("quantize", values.flag, False),
    )

    @property
    def how_to_install(self) -> str:  # type: ignore[override]
        if sys.platform == "win32":
            return "modelkiln uses it only on Linux."
        if named := os.environ.get(DRIVER_VARIABLE):
            return f"{DRIVER_VARIABLE} names {named}, which does not run as migraphx-driver. Correct or unset it."
        return (
            f"Install ROCm's migraphx package, or set {DRIVER_VARIABLE} to a migraphx-driver; "
            "scripts/setup-migraphx in the modelkiln checkout unpacks one."
        )

    def version(self) -> str | None:
        found = find()
        return found.version if found else None

    def target(self, asked: str, machine: Machine = HERE) -> Target:
        if asked == "ref":
            return Target(asked)
        gpus, instead = machine.amd_gpus(), "target=ref for MIGraphX's slow CPU target"
        if asked.startswith("gfx") and asked in gpu_names.by_architecture() and not devices.pick(gpus, asked):
            if release(machine.version_of(self)) >= _BUILDS_WITHOUT_A_GPU:
                return Target(asked, is_tuned=False)
            instead = f"MIGraphX 2.16 or later, which builds without it, or {instead}"
        gpu = devices.require(gpus, asked, self.name, "AMD", instead)
        return Target(gpu.architecture, gpu)

    def resolve_options(self, given: Mapping[str, Any], precision: str) -> dict[str, Any]:
        options = super().resolve_options(given, precision)
        if options["quantize"] and precision:
            options["quantize"] = precision != "fp32" and precision
        return options

    def variables(self, target: str) -> dict[str, str]:
        return variables.wanted(target)

    def recipe_for(self, engine: EngineKind) -> int:
        # The families' graphs have these only in forms that MIGraphX has always read right.
        if engine.is_users_own and _MISREAD.intersection(engine.operators):
            return self.recipe_version + 2
        scheme = engine.scheme
        is_rewritten = scheme and (scheme.block or scheme.has_activations or not engine.has_runtime_weights)
        has_turned_weights = engine.has_runtime_weights and "Conv" in engine.operators
        may_lose_factors = engine.target != "ref" and engine.precision != "fp32"
        if is_rewritten or has_turned_weights or may_lose_factors:
            return self.recipe_version + 1
        return self.recipe_version

    def with_runtime_weights(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        for name, cost in (("offload_copy", "copy every weight to the GPU"), ("quantize", "convert every weight")):
            if given.get(name):
                raise KilnError(f"With runtime_weights, {name} would {cost} at every call. Remove {name}.")
        return {**given, "offload_copy": False}

    def graph_precision(self, options: Mapping[str, Any], precision: str) -> str:
        return "fp32" if precision and options.get("quantize") else precision

    def check(self, options: Mapping[str, Any], target: str, machine: Machine) -> None:
        if options["quantize"] is True:
            raise KilnError("quantize needs a precision, and an ONNX source has only its own. Remove it.")
        if not self.target(target, machine).is_tuned:
            if options["exhaustive_tune"]:
                raise KilnError(
                    f"exhaustive_tune times kernels on the GPU, and there is no {target} here. "
                    "Build on that GPU, or remove exhaustive_tune."
                )
            variables.for_absent_gpu(self.variables(target))

    def why_not_runnable(self, built: Mapping[str, Any]) -> str | None:
        # An .mxr records no architecture, and MIGraphX only warns of another version.
        if built["target"] != "ref" and not devices.pick(gpus := devices.amd_gpus(), built["target"]):
            return f"it is for the AMD target {built['target']}, and the GPUs here are: {devices.describe(gpus)}"
        return super().why_not_runnable(built)

    def device(self, built: Mapping[str, Any]) -> str:
        if built["target"] == "ref":
            return "cpu"
        from modelkiln.backends import torch_gpu

        return torch_gpu.choose("AMD", lambda architecture: architecture == built["target"])

    def open(self, engine: Path, built: Mapping[str, Any], outputs: list[str]) -> Runner:
        from modelkiln.backends.migraphx.c_api import LIBRARY, GpuProgram, Program, ProgramInChild

        found, is_for_gpu = find(), built["target"] != "ref"
        gpus = devices.amd_gpus() if is_for_gpu else []
        beside = Path(found.driver).resolve().parent if found and found.driver else rocm() / "bin"
        on_gpu, gpu = is_for_gpu and not built["offload_copy"], devices.pick(gpus, built["target"])
        selector = dict(gpu.selector) if gpu else {}
        if (wrapper := beside / "with-migraphx").is_file():
            if on_gpu:
                raise KilnError(
                    f"{engine} keeps its tensors on the GPU, which the MIGraphX of scripts/setup-migraphx cannot share "
                    "with this process. Install ROCm's migraphx package."
                )
            return ProgramInChild([str(wrapper)], LIBRARY, engine, selector)
        files = (folder / LIBRARY for folder in (*(found.folders if found else ()), beside.parent / "lib"))
        library = next((str(file) for file in files if file.exists()), LIBRARY)
        if on_gpu:
            return GpuProgram(library, engine, self.device(built))
        # MIGraphX loads onto the current GPU, whichever an engine was made for.
        is_mixed = len({other.architecture for other in gpus}) > 1
        return ProgramInChild([], library, engine, selector) if is_mixed else Program(library, engine)

    def compile(self, job: Job) -> Stats:
        if (found := find()) is None:
            raise self.absence()
        notes = [_set_variables(job)]
        if _absent_gpu(job):
            notes.append(f"its kernels are not tuned, as it was built without a {job.target} GPU")
        with tempfile.TemporaryDirectory(dir=job.engine.parent) as folder:
            job, figures = _lowered(job, Path(folder))
            if found.driver:
                _compile_with_driver(found.driver, job)
            else:
                _compile_with_module(job)
        return {"note": "; ".join(filter(None, notes)) or None, **figures}

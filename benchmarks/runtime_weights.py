"""Measures engines that take their weights at run time."""

import contextlib
import functools
import time
from collections.abc import Callable

import checkpoints
import inference
import modelkiln
from measure import Cost, medians, report, settle
from project import Bench, manifest_of, read_into_cache, weight_files

ON = "runtime_weights=true"
RTX, REF = ["backend=tensorrt-rtx", "target=sm89"], ["backend=migraphx", "target=ref"]


def runnable(bench: Bench) -> None:
    def update(*arguments: str) -> Cost:
        bench.swap_weights()
        return bench.doit(*arguments)

    def first_copy() -> Cost:
        bench.remove("artifacts", "copy")
        return bench.copy(*weight_files(bench.sd15))

    def fine_tune() -> Cost:
        bench.remove("artifacts", "copy")
        cost = update(*RTX, ON)
        for name in ("model.onnx", "*/*.plan"):
            outputs = list(bench.built.glob(f"*_fp*/{name}"))
            assert outputs and all(manifest_of(output)["stats"]["cached"] for output in outputs)
        return cost

    bench.copy(bench.unet)
    task = "compile:unet_fp16"
    for suffix, where in ((".plan", RTX), (".mxr", REF)):
        bench.doit("optimize:unet_fp16")
        embedded = update(task, *where)
        bench.doit(task, *where, ON)
        ours, copy = medians(3, functools.partial(update, task, *where, ON), lambda: bench.copy(bench.unet))
        report(f"New weights to a runnable `{suffix}`, UNet, fp16", ours, ("`cp`", copy), ("embedded", embedded))
    bench.doit(*RTX, ON)
    copy, ours = medians(3, first_copy, fine_tune)
    report("New fine-tune, whole pipeline to `.plan` files", ours, ("`cp`", copy))


def _timed(call: Callable[[], object]) -> Cost:
    settle()
    started = time.perf_counter()
    call()
    return Cost(time.perf_counter() - started, 0)


def live(bench: Bench) -> None:
    """It uses ONNX Runtime, in this process."""
    lora = checkpoints.kohya_lora(bench.unet, bench.project / "lora.safetensors")
    bench.settings(f"source = '{bench.sd15}'\nbackend = 'onnxruntime'\n")

    def compare(artifact: str) -> None:
        scales = (step / 10 for step in range(1, 10))
        engine = modelkiln.load(artifact, runtime_weights=True, artifacts="runtime")
        modelkiln.build(artifact)
        read_into_cache(bench.unet)
        ours, theirs = medians(
            3,
            lambda: _timed(lambda: engine.set_loras([(lora, next(scales))])),
            lambda: _timed(lambda: modelkiln.load(artifact, loras=f"{lora}:{next(scales)}")),
        )
        ratio = (
            f"{ours.seconds / theirs.seconds:.3f}× a rebuild and reload with embedded weights ({theirs.seconds:.1f} s)"
        )
        print(f"| `set_loras`, rank 32, {artifact} | {ours.seconds:.2f} s | | {ratio} |", flush=True)

    with contextlib.chdir(bench.project):
        for artifact in ("unet_fp32", "unet_fp16"):
            compare(artifact)
            bench.remove("artifacts", "runtime")


def running(bench: Bench) -> None:
    with contextlib.chdir(bench.project):
        for component, inputs in inference.INPUTS.items():
            engines = [
                modelkiln.load(f"{component}_fp32", backend="onnxruntime", runtime_weights=at_run_time)
                for at_run_time in (False, True)
            ]
            calls = [functools.partial(engine, **inputs) for engine in engines]
            theirs, ours = inference.best_of(calls, 40 if component == "text_encoder" else 6)
            ratio = f"{ours / theirs:.2f}× embedded ({theirs:.3f} s)"
            print(f"| Inference, {component} | {ours:.3f} s | | {ratio} |", flush=True)


def large_engines(bench: Bench) -> None:
    flux = bench.project / "flux"
    checkpoints.sparse_part("flux-schnell/transformer", flux)
    bench.settings(f"transformer = '{flux}'")
    bench.doit("optimize:transformer_bf16", ON)
    for suffix, where in ((".plan", RTX), (".mxr", REF)):
        cost = bench.doit("compile:transformer_bf16", *where, ON)
        (engine,) = bench.built.glob(f"transformer_bf16/*/*{suffix}")
        report(f"FLUX transformer, bf16, to a `{suffix}` of {engine.stat().st_size / 1e6:.0f} MB", cost)


SECTIONS = (runnable, live, running, large_engines)

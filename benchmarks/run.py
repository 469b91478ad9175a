"""Measures modelkiln at real size, beside its peers: run.py SCRATCH_FOLDER [SECTION ...].

Prints the rows of docs/performance.md. Needs 50 GB of disk and the published configs (but see `scale`).
"""

import compileall
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import checkpoints
import inference
import modelkiln
import runtime_weights
import shipping
from kernel_counts import kernels
from measure import Cost, measure, medians, report
from project import BIN, HERE, Bench, read_into_cache, weight_files
from scale import TEXT_WIDTH, pause, scratch_folder, sized


def updates(bench: Bench) -> None:
    def update(task: str) -> Cost:
        bench.swap_weights()
        return bench.doit(task)

    bench.copy(bench.unet)
    for precision in sized(("fp32", "fp16"), ("fp16",)):
        task = f"optimize:unet_{precision}"
        bench.remove("artifacts", "cache")
        script = bench.script(precision)
        report(f"Cold, UNet, {precision}", bench.doit(task), script)
        ours, copy = medians(3, functools.partial(update, task), lambda: bench.copy(bench.unet))
        report(f"Weight update, UNet, {precision}", ours, ("`cp`", copy), script)

    lora = checkpoints.kohya_lora(bench.unet, bench.project / "lora.safetensors")
    scales = iter([0.6, 0.7, 0.8])
    (ours,) = medians(3, lambda: bench.doit("optimize:unet_fp16", f"loras={lora}:{next(scales)}"))
    report("LoRA scale change, UNet, fp16", ours, bench.script("fp16", lora, 0.8))


def adapters(bench: Bench) -> None:
    def export(*settings: str) -> Cost:
        (bench.built / "unet_fp16" / "weights.pb").unlink()
        read_into_cache(bench.unet, *files.values(), fp8, blocks)
        return bench.doit("export:unet_fp16", *settings)

    axes = {"LoRA": None, "DoRA by output": 0, "DoRA by input": 1}
    files = {
        name: checkpoints.kohya_lora(bench.unet, bench.project / f"{axis}.sft", 32, axis) for name, axis in axes.items()
    }
    fp8, blocks = bench.project / "fp8.sft", bench.project / "q4.gguf"
    checkpoints.quantized(bench.unet, fp8, blocks)
    bench.doit("export:unet_fp16")
    lora, *doras = medians(3, *(functools.partial(export, f"loras={file}:0.8") for file in files.values()))
    for name, cost in zip(list(files)[1:], doras, strict=True):
        report(f"Export with a {name}, UNet, fp16, rank 32", cost, ("a plain LoRA", lora))
    plain, *others = medians(3, export, *(functools.partial(export, f"unet={file}") for file in (fp8, blocks)))
    for name, cost in zip(("scaled fp8", "GGUF Q4_0"), others, strict=True):
        report(f"Export from {name}, UNet, fp16", cost, ("from fp32", plain))


def fine_tune(bench: Bench) -> None:
    def build() -> Cost:
        bench.remove("artifacts", "copy")
        bench.swap_weights()
        return bench.doit("optimize", "precision=fp32")

    def first_copy() -> Cost:
        bench.remove("artifacts", "copy")
        return bench.copy(*weight_files(bench.sd15))

    bench.doit("-n", "2", "optimize", "precision=fp32")
    copy, ours = medians(3, first_copy, build)
    report("New fine-tune, whole pipeline, fp32", ours, ("`cp`", copy))


def pipeline(bench: Bench) -> None:
    peers = []
    if optimum := bench.optimum():
        command = [optimum / "optimum-cli", "export", "onnx", "--task", "text-to-image", "--model", bench.sd15]
        read_into_cache(*weight_files(bench.sd15))
        peers.append(("optimum", measure([*command, "optimum"], bench.project)))
    read_into_cache(*weight_files(bench.sd15))
    report("Cold, whole pipeline, fp32", bench.doit("optimize", "precision=fp32"), *peers)

    bench.doit("backend=onnxruntime")
    for component in inference.INPUTS:
        folder = bench.built / f"{component}_fp32"
        graphs = [folder / "model.opt.onnx", folder / "onnxruntime-cpu" / "model_fp32.onnx"]
        # Without optimum, our graph from before its optimization is the baseline.
        if optimum:
            baseline, their_graph = "optimum's export", bench.project / "optimum" / component / "model.onnx"
        else:
            baseline, their_graph = "model.onnx", folder / "model.onnx"
        graph, engine, theirs = inference.best_seconds(component, [*graphs, their_graph])
        ratios = f"{graph / theirs:.2f}× {baseline} ({theirs:.3f} s); the `onnxruntime` engine {engine / theirs:.2f}×"
        print(f"| Inference, {component} | {graph:.3f} s | | {ratios} |", flush=True)
    graphs = [
        bench.built / "unet_fp32" / name for name in ("model.onnx", "model.opt.onnx", "onnxruntime-cpu/model_fp32.onnx")
    ]
    for graph, error in zip(graphs, inference.errors_of_unet(bench.unet.parent, graphs), strict=True):
        print(f"Relative L2 error of the fp32 UNet's {graph.name} at 520×392: {error:.1e}", flush=True)


def no_op(bench: Bench) -> None:
    def timer(*arguments: str) -> Callable[[], Cost]:
        return lambda: bench.doit(*arguments, sync=False)

    count = sized(100, 3)
    bare = bench.project / "bare"
    bare.mkdir()
    (bare / "dodo.py").write_text("def task_nothing():\n    return {'actions': None}\n", encoding="utf-8")
    one = f"source = '{bench.sd15}'\nbackend = 'onnxruntime'\nprecision = 'fp16'\n"
    bench.settings(one)
    bench.doit("-n", "2")
    # A hundred models would not fit on the disk, so they share their files; each is still checked by itself.
    names = [f"m{number}" for number in range(count - 1)]
    others = "".join(f"[models.{name}]\nsource = '{bench.sd15}'\n" for name in names)
    (bench.project / "many.toml").write_text(one + others, encoding="utf-8")
    for name in names:
        shutil.copytree(bench.built, bench.built.with_name(name), copy_function=os.link)
    pause(2)
    bench.doit("config=many.toml")

    doit, unet, build, listing, many_builds, many_listings = medians(
        15,
        lambda: measure([BIN / "doit", "list"], bare, sync=False),
        timer("compile:unet_fp16"),
        timer(),
        timer("list"),
        timer("config=many.toml"),
        timer("list", "config=many.toml"),
    )
    report("Nothing to do, `doit compile:unet_fp16`", unet, ("bare doit", doit))
    report("Nothing to do, `doit`", build, ("bare doit", doit))
    report("`doit list`", listing, ("bare doit", doit))
    report(f"Nothing to do, {count} models", many_builds, ("one model", build))
    report(f"`doit list`, {count} models", many_listings, ("one model", listing))


def engines(bench: Bench) -> None:
    def alone(command: list[object]) -> Cost:
        cost = measure(command, bench.project)
        (bench.project / "engine").unlink()
        return cost

    def build(backend: str, target: str) -> Cost:
        cost = bench.doit("compile:unet_fp16", f"backend={backend}", f"target={target}")
        shutil.rmtree(graph.with_name(f"{backend}-{target}"))
        return cost

    bench.doit("optimize:unet_fp16")
    graph = bench.built / "unet_fp16" / "model.opt.onnx"
    driver = [os.environ.get("MODELKILN_MIGRAPHX_DRIVER", "migraphx-driver"), "compile", graph, "--ref", "--binary"]
    shapes = f"--input-dim @sample 2 4 64 64 @timestep 2 @encoder_hidden_states 2 77 {TEXT_WIDTH}"
    for backend, target, bare in (
        ("tensorrt-rtx", "sm89", [sys.executable, HERE / "bare_rtx.py", graph, "engine"]),
        ("migraphx", "ref", [*driver, *shapes.split(), "-o", "engine"]),
    ):
        theirs, ours = medians(3, functools.partial(alone, bare), functools.partial(build, backend, target))
        report(f"Compile, UNet, fp16, {backend} `{target}`", ours, ("the bare call", theirs))


def shared(bench: Bench) -> None:
    """Each run starts with no artifacts and an empty user cache. The S3 server shares this machine's cores and disk."""
    from support.servers import S3

    def build(*settings: str) -> Cost:
        bench.remove("artifacts", "cache")
        read_into_cache(bench.unet)
        return bench.doit("compile:unet_fp16", "backend=tensorrt-rtx", "target=sm89", *settings)

    folder = bench.project / "s3"
    folder.mkdir()
    server = S3(folder)
    try:
        os.environ.update(server.environment())
        caches = {"S3": "cache=s3://bucket/kiln", "a folder": "cache=shared"}
        filling = [build(setting) for setting in caches.values()]
        cold, *hits = medians(3, build, *(functools.partial(build, setting) for setting in caches.values()))
        for name, first, hit in zip(caches, filling, hits, strict=True):
            report(f"Cold, UNet to a `.plan`, stored in {name}", first, ("cold with no cache", cold))
            report(f"Empty workspace, that engine from {name}", hit, ("cold with no cache", cold))
    finally:
        server.kill()


def single_file(bench: Bench) -> None:
    file = checkpoints.control_sd15(bench.project / "control_sd15_canny.pth")
    bench.settings(f"source = '{file}'\nbackend = 'tensorrt-rtx'\ntarget = 'sm89'\nheight = 256\nwidth = 384\n")
    components = ("text_encoder", "controlnet", "unet_controlled", "vae_decoder")
    os.environ["HF_HUB_OFFLINE"] = "1"
    cost = bench.doit(*(f"compile:{name}_fp16" for name in components))
    report("Cold, `control_sd15_canny.pth` to four `.plan` files at 256×384, offline", cost)


def large(bench: Bench) -> None:
    def stages(name: str, part: str, precision: str, folder: Path) -> None:
        bench.settings(f"{part} = '{folder}'")
        report(f"{name}: `checkpoint`", bench.doit(f"checkpoint:{part}"))
        for stage in ("trace", "export", "optimize"):
            report(f"{name}: `{stage}`", bench.doit(f"{stage}:{part}_{precision}"))
        shutil.rmtree(folder)
        bench.remove("artifacts")

    sdxl = checkpoints.seeded_part("sdxl/unet", bench.project / "sdxl", dtype="float16").parent
    stages("SDXL UNet, fp16, 5.1 GB", "unet", "fp16", sdxl)
    flux = bench.project / "flux"
    checkpoints.sparse_part("flux-schnell/transformer", flux)
    stages("FLUX transformer, bf16, 23.8 GB", "transformer", "bf16", flux)


def fleet(bench: Bench) -> None:
    """The models differ only by a LoRA of the UNet."""
    count = sized(20, 2)
    lora = checkpoints.kohya_lora(bench.unet, bench.project / "lora.safetensors")
    models = "".join(f"[models.m{number}]\nloras = '{lora}:{(number + 1) / count}'\n" for number in range(count))
    bench.settings(f"source = '{bench.sd15}'\nbackend = 'tensorrt-rtx'\ntarget = 'sm89'\n{models}")

    def build(pattern: str) -> Cost:
        bench.remove("artifacts")
        return bench.doit(f"compile:{pattern}/text_encoder_fp16", f"compile:{pattern}/vae_decoder_fp16")

    build("m0")
    one = build("m0")
    many = build("m*")
    report(f"Text encoder and VAE decoder of {count} models to `.plan` files", many, ("one model", one))
    plans = [file.stat() for file in bench.project.glob("artifacts/*/*/*/*.plan")]
    total = sum(plan.st_size for plan in plans)
    stored = sum({plan.st_ino: plan.st_size for plan in plans}.values())
    print(f"{len(plans)} plans of {total / 1e6:.0f} MB take {stored / 1e6:.0f} MB.")


SECTIONS = {
    section.__name__: section
    for section in (updates, adapters, fine_tune, pipeline, no_op, engines, shared, single_file, large, fleet, kernels)
} | {section.__name__: section for section in (*runtime_weights.SECTIONS, *shipping.SECTIONS)}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(SECTIONS):
        sys.exit(f"{__doc__}Sections: {', '.join(SECTIONS)}")
    # As pip does for the peers when it installs them.
    compileall.compile_dir(Path(modelkiln.__file__).parent, quiet=1)
    scratch = scratch_folder(sys.argv[1])
    print("| Case | Time | Peak memory | Time as a ratio |\n|---|---|---|---|")
    for section in sys.argv[2:] or SECTIONS:
        bench = Bench(scratch)
        SECTIONS[section](bench)
        shutil.rmtree(bench.project)

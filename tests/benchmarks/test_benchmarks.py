"""Each benchmark runs on miniatures and reports its figures. Nothing here looks at what a figure says."""

import importlib
import os
import re
import subprocess
import sys

import pytest

from support import miniatures
from support.forks import ForkServers
from support.workspace import CHECKOUT

FOLDER = CHECKOUT / "benchmarks"
RTX, MIGRAPHX = pytest.mark.backend("tensorrt-rtx"), pytest.mark.backend("migraphx")
COMPONENTS = ("text_encoder", "unet", "vae_decoder", "vae_encoder")


def row(case, *others):
    """A row of run.py's table. In all these patterns, # stands for a number."""
    ratios = "; ".join(f"#× {other} (# s, # MB)" for other in others)
    return f"| {case} | # s | # MB | {ratios} |"


def network_row(name):
    return f"| {name} | # GB | {'# s, # MB | ' * 4}# of # | # GB |"


def run(command, marks, *lines):
    return pytest.param(command, lines, id=" ".join(command), marks=marks)


def section(name, marks, *lines):
    return run(["run.py", name], marks, *lines)


RUNS = [
    section(
        "updates",
        [],
        row("Cold, UNet, fp16", "the script"),
        row("Weight update, UNet, fp16", "`cp`", "the script"),
        row("LoRA scale change, UNet, fp16", "the script"),
    ),
    section(
        "adapters",
        [],
        *(row(f"Export with a DoRA by {axis}, UNet, fp16, rank 32", "a plain LoRA") for axis in ("output", "input")),
        *(row(f"Export from {kind}, UNet, fp16", "from fp32") for kind in ("scaled fp8", "GGUF Q4_0")),
    ),
    section("fine_tune", [], row("New fine-tune, whole pipeline, fp32", "`cp`")),
    section(
        "pipeline",
        [],
        row("Cold, whole pipeline, fp32"),
        *(f"| Inference, {name} | # s | | #× model.onnx (# s); the `onnxruntime` engine #× |" for name in COMPONENTS),
        *(
            f"Relative L2 error of the fp32 UNet's {name} at 520×392: #"
            for name in ("model.onnx", "model.opt.onnx", "model_fp32.onnx")
        ),
    ),
    section(
        "no_op",
        [],
        row("Nothing to do, `doit compile:unet_fp16`", "bare doit"),
        row("Nothing to do, `doit`", "bare doit"),
        row("`doit list`", "bare doit"),
        row("Nothing to do, # models", "one model"),
        row("`doit list`, # models", "one model"),
    ),
    section(
        "engines",
        [RTX, MIGRAPHX],
        row("Compile, UNet, fp16, tensorrt-rtx `sm89`", "the bare call"),
        row("Compile, UNet, fp16, migraphx `ref`", "the bare call"),
    ),
    section(
        "shared",
        [RTX, pytest.mark.s3],
        *(row(f"Cold, UNet to a `.plan`, stored in {cache}", "cold with no cache") for cache in ("S3", "a folder")),
        *(row(f"Empty workspace, that engine from {cache}", "cold with no cache") for cache in ("S3", "a folder")),
    ),
    section("single_file", [RTX], row("Cold, `control_sd15_canny.pth` to four `.plan` files at 256×384, offline")),
    section(
        "large",
        [],
        *(
            row(f"{model}: `{stage}`")
            for model in ("SDXL UNet, fp16, # GB", "FLUX transformer, bf16, # GB")
            for stage in ("checkpoint", "trace", "export", "optimize")
        ),
    ),
    section(
        "fleet",
        [RTX],
        row("Text encoder and VAE decoder of # models to `.plan` files", "one model"),
        "# plans of # MB take # MB.",
    ),
    section(
        "kernels",
        [RTX],
        *(f"| {name} |{' #, #, # MB |' * 3}" for name in ("FLUX, 2 + 2 blocks", "VAE decoder", "SDXL UNet")),
    ),
    section(
        "runnable",
        [RTX, MIGRAPHX],
        *(row(f"New weights to a runnable `{kind}`, UNet, fp16", "`cp`", "embedded") for kind in (".plan", ".mxr")),
        row("New fine-tune, whole pipeline to `.plan` files", "`cp`"),
    ),
    section(
        "live",
        [],
        *(
            f"| `set_loras`, rank 32, unet_{precision} | # s | | #× a rebuild and reload with embedded weights (# s) |"
            for precision in ("fp32", "fp16")
        ),
    ),
    section("running", [], *(f"| Inference, {name} | # s | | #× embedded (# s) |" for name in COMPONENTS)),
    section(
        "large_engines",
        [RTX, MIGRAPHX],
        *(row(f"FLUX transformer, bf16, to a `{kind}` of # MB") for kind in (".plan", ".mxr")),
    ),
    section(
        "customers",
        [],
        row("Updating one of them", "`cp` of whole weights", "nothing to do"),
        "The bundle takes # GB, which is #× the base and the LoRA files.",
        "4 models draw 4 different pictures.",
    ),
    section("too_large", [RTX], row("`verify` of FLUX's transformer, which has # GB in fp32")),
    run(
        ["pipeline_overhead.py"],
        [],
        *(
            f"{task}: # s in the engines, # ms outside, #%"
            for task in ("text2img", "img2img", "inpaint", "text2img under a ControlNet")
        ),
        "with engines that take no time: # ms",
    ),
    run(
        ["quantized_ddpm.py", "--sheet", "sheet.png"],
        [],
        *(f"| {name} | # dB | # dB |" for name in ("fp32", "w8", "w4", "int8", "fp8", "quantize_static")),
        "batch 8: " + ", ".join(f"{name} # ms (#×)" for name in ("fp32", "w8", "w4", "int8", "fp8", "quantize_static")),
    ),
    run(["quantized_sizes.py", "t5"], [], f"| fp16 |{' #, # MB |' * 3}"),
    run(
        ["quantized_sizes.py", "sd15"],
        [RTX],
        *(f"| {name} | # MB | # | # | # | # | # (#) | # MB | # s |" for name in ("fp16", "fp8, runtime weights")),
    ),
    run(["quantized_sizes.py", "flux"], [RTX], *(f"{name}: # GB to # GB in # s and # MB" for name in ("w8", "w4"))),
    run(
        ["real_size.py", "Wan 2.1 1.3B"],
        [RTX],
        network_row("Wan 2.1 1.3B"),
        network_row("Wan 2.1 1.3B, embedded"),
    ),
    run(["splitting.py", "plans"], [RTX], "| FLUX.# | # s, # MB | # s, # MB | #× | # | # | #× | #× | #% |"),
    run(["splitting.py", "mxrs"], [MIGRAPHX], "| FLUX.# | # s, # MB | # s, # MB | #× |"),
    run(
        ["splitting.py", "streaming"],
        [],
        *(f"| {name} | # s | #× | # s | # GB | #× | # |" for name in ("Whole", "Split")),
    ),
    run(["splitting.py", "fitting"], [RTX], f"| `transformer_w#a#` |{' # GB |' * 4}"),
    run(["low_bits.py", "trained"], [], "| flan-t#-base | # | # | #× |"),
    run(["low_bits.py", "lora"], [], "| #% | # | # | #× |"),
    run(["low_bits.py", "kernels"], [RTX], *(f"| {name}, runtime weights |{' # |' * 6}" for name in ("w8a8", "nvfp4"))),
    run(["low_bits.py", "speed"], [], "w8a8 is #× as fast as fp32 (# s and # s)"),
    run(["low_bits.py", "export"], [], row("From bf#", "the float export"), row("From a ConvRot file", "`cp`")),
    run(["gguf_encoder.py"], [], row("Reading the header", "the gguf library"), row("`export` from Q#_#", "from bf#")),
    run(["video_memory.py"], [], *(row(f"{name}, # frames of #×#", "# frames") for name in ("Wan", "LTX-2"))),
    run(
        ["observing.py", "Qwen-Image 2.1"],
        [pytest.mark.backend("tensorrt-rtx")],
        "| Qwen-Image 2.1, # B | observing | # s, # MB | | |",
        "| | `transformer_bf16` | # s, # MB | # s, # MB | # of # |",
        "A build with nothing to do takes #× as long as one of a written family.",
    ),
    run(
        ["real_width.py", "Qwen-Image 2.1", "FLUX.1"],
        [],
        *(f"| {name} | # | # | # | #× |" for name in ("Qwen-Image 2.1", "Qwen-Image 2.1, graph 2", "FLUX.1")),
    ),
    run(["whole_networks.py", "FLUX.1"], [], "| FLUX.1 | # B | # | # | # | #× |"),
    run(
        ["sweep.py"],
        [pytest.mark.backend(name) for name in ("tensorrt-rtx", "migraphx")],
        "| Transformers | 1 | 1 | 1 | 1 |",
    ),
]
# The sections start these scripts.
PEERS = {"bare_rtx.py", "peer_export.py", "usual_script.py"}
LIBRARIES = {
    "checkpoints",
    "descriptions",
    "inference",
    "kernel_counts",
    "measure",
    "observed_configs",
    "project",
    "runtime_weights",
    "scale",
    "shipping",
}


@pytest.fixture(scope="module")
def environment():
    with ForkServers(HF_HUB_OFFLINE="1") as servers:
        yield servers.environment | {"BENCHMARK_MINIATURE": "1"}


@pytest.mark.slow
@pytest.mark.parametrize(("command", "lines"), RUNS)
def test_it_reports_its_figures(environment, tmp_path, command, lines):
    script, *arguments = command
    result = subprocess.run(
        [sys.executable, FOLDER / script, "scratch", *arguments],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for line in lines:
        pattern = r"-?\d[\d,]*(\.\d+)?(e[-+]\d+)?".join(map(re.escape, line.split("#")))
        assert re.search(f"^{pattern}$", result.stdout, re.MULTILINE), f"{line}\nis not in\n{result.stdout}"


def test_every_script_is_run():
    scripts = {case.values[0][0] for case in RUNS}
    libraries = {f"{name}.py" for name in LIBRARIES}
    assert {file.name for file in FOLDER.glob("*.py")} == scripts | PEERS | libraries
    for name in libraries:
        assert "__main__" not in (FOLDER / name).read_text(encoding="utf-8"), f"{name} has become a script"


@pytest.mark.parametrize("script", ["run.py", "quantized_sizes.py", "low_bits.py", "splitting.py"])
def test_every_section_is_run(monkeypatch, script):
    monkeypatch.syspath_prepend(FOLDER)
    sections = importlib.import_module(script.removesuffix(".py")).SECTIONS
    commands = [case.values[0] for case in RUNS]
    assert {command[1] for command in commands if command[0] == script} == set(sections)


def test_every_published_model_has_a_miniature(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    names = importlib.import_module("descriptions").MINIATURES
    assert set(names.values()) <= set(miniatures.PIPELINES)
    assert {published for published, _ in importlib.import_module("real_size").CASES.values()} <= set(names)

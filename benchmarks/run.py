"""Measures modelkiln at real size, beside its peers: run.py SCRATCH_FOLDER [SECTION ...].

Prints the rows of docs/performance.md. Needs 50 GB of disk and the published configs (see `checkpoints`).
"""

import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import checkpoints
from measure import Cost, measure, medians, report

BIN, HERE = Path(sys.executable).parent, Path(__file__).parent


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.project = scratch, scratch / "project"
        shutil.rmtree(self.project, ignore_errors=True)
        self.project.mkdir(parents=True)
        for name in ("dodo.py", "pyproject.toml"):
            shutil.copy(HERE.parent / name, self.project)
        os.environ["MODELKILN_CACHE_DIR"] = str(self.project / "cache")
        self.sd15 = checkpoints.seeded_sd15(scratch / "sd15")
        self.unet = self.sd15 / "unet" / checkpoints.WEIGHTS
        self.settings(f"source = '{self.sd15}'")

    def settings(self, text: str) -> None:
        (self.project / "modelkiln.toml").write_text(text)

    def doit(self, *arguments: object, sync: bool = True) -> Cost:
        return measure([BIN / "doit", *arguments], self.project, sync)

    def forget_everything(self) -> None:
        for name in ("artifacts", "cache"):
            shutil.rmtree(self.project / name, ignore_errors=True)

    def copy(self, *files: Path) -> Cost:
        (target := self.project / "copy").mkdir()
        cost = measure(["cp", "--reflink=never", "--backup=numbered", *files, target], self.project)
        shutil.rmtree(target)
        return cost

    def script(self, *arguments: object) -> Cost:
        cost = measure([sys.executable, HERE / "usual_script.py", self.sd15, "script", *arguments], self.project)
        shutil.rmtree(self.project / "script")
        return cost


def updates(bench: Bench) -> None:
    other = checkpoints.seeded_sd15(bench.scratch / "sd15-tuned", seed=1) / "unet" / checkpoints.WEIGHTS

    def update(task: str) -> Cost:
        # Every value changes. A rename changes a file's stamp, so nothing remembered of it is used.
        spare = bench.unet.rename(bench.scratch / "spare")
        other.rename(bench.unet)
        spare.rename(other)
        time.sleep(2)
        return bench.doit(task)

    for precision in ("fp32", "fp16"):
        task = f"optimize:unet_{precision}"
        bench.forget_everything()
        script = ("the script", bench.script(precision))
        report(f"Cold, UNet, {precision}", bench.doit(task), script)
        ours, copy = medians(4, lambda task=task: update(task), lambda: bench.copy(bench.unet))
        report(f"Weight update, UNet, {precision}", ours, ("`cp`", copy), script)


def no_op(bench: Bench) -> None:
    (bare := bench.project / "bare").mkdir(exist_ok=True)
    (bare / "dodo.py").write_text("def task_nothing():\n    return {'actions': None}\n")
    for _ in range(2):
        bench.doit("compile:unet_fp16")
        time.sleep(2)
    build, listing, doit = medians(
        15,
        lambda: bench.doit("compile:unet_fp16", sync=False),
        lambda: bench.doit("list", sync=False),
        lambda: measure([BIN / "doit", "list"], bare, sync=False),
    )
    report("Nothing to do: `doit compile:unet_fp16`", build, ("bare doit", doit))
    report("`doit list`", listing, ("bare doit", doit))


def engines(bench: Bench) -> None:
    bench.doit("optimize:unet_fp16")
    for backend, target in (("tensorrt-rtx", "sm89"), ("migraphx", "ref")):
        settings = ("compile:unet_fp16", f"backend={backend}", f"target={target}")
        report(f"Compile, UNet, fp16, {backend} `{target}`", bench.doit("-a", "-s", *settings))
        bench.doit("clean", *settings)


def accuracy(bench: Bench) -> None:
    import numpy as np
    import onnxruntime
    import torch
    from diffusers import UNet2DConditionModel

    bench.doit("optimize:unet_fp32")
    random = np.random.default_rng(0)
    inputs = {
        "sample": random.standard_normal((1, 4, 65, 49), np.float32),
        "timestep": np.array([981], np.float32),
        "encoder_hidden_states": random.standard_normal((1, 77, 768), np.float32),
    }
    with torch.no_grad():
        unet = UNet2DConditionModel.from_pretrained(bench.unet.parent)
        expected = unet(*map(torch.from_numpy, inputs.values())).sample.numpy()
    del unet
    for graph in ("model.onnx", "model.opt.onnx"):
        (actual,) = onnxruntime.InferenceSession(bench.project / "artifacts/default/unet_fp32" / graph).run(
            None, inputs
        )
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        print(f"Relative L2 error of the fp32 UNet's {graph} at 520×392: {error:.1e}", flush=True)


def large(bench: Bench) -> None:
    sdxl = checkpoints.seeded_part("sdxl/unet", bench.scratch / "sdxl-unet", dtype="float16").parent
    flux = checkpoints.sparse_flux(bench.scratch / "flux-transformer")
    for name, part, precision, folder in (("SDXL UNet", "unet", "fp16", sdxl), ("FLUX", "transformer", "bf16", flux)):
        bench.forget_everything()
        bench.settings(f"{part} = '{folder}'")
        for stage in ("checkpoint", "trace", "export", "optimize"):
            task = f"checkpoint:{part}" if stage == "checkpoint" else f"{stage}:{part}_{precision}"
            report(f"{name}, {precision}: `{stage}`", bench.doit(task))
        shutil.rmtree(folder)


SECTIONS: dict[str, Callable[[Bench], None]] = {
    each.__name__: each for each in (updates, no_op, engines, accuracy, large)
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(SECTIONS):
        sys.exit(f"{__doc__}Sections: {', '.join(SECTIONS)}")
    print("| Case | Time | Peak memory | Time as a ratio |\n|---|---|---|---|")
    for section in sys.argv[2:] or SECTIONS:
        SECTIONS[section](bench := Bench(Path(sys.argv[1]).absolute()))
        shutil.rmtree(bench.project)

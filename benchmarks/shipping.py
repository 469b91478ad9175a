"""The sections that measure bundles of many customers, and `verify` of a model that is larger than the memory."""

import time
from pathlib import Path

import torch

import checkpoints
import modelkiln
from measure import Cost, measure, medians, report
from project import BIN, Bench
from scale import pause, sized

CUSTOMERS, SIDE = sized(100, 3), 64


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _pictures(bundle: Path, names: list[str]) -> list[bytes]:
    pipe, pictures, seconds = modelkiln.pipeline(bundle=bundle), [], 0.0
    pipe.set_progress_bar_config(disable=True)
    for name in names:
        started = time.perf_counter()
        pipe.set_weights(name)
        seconds += time.perf_counter() - started
        call = {"num_inference_steps": 1, "guidance_scale": 1, "generator": torch.Generator().manual_seed(0)}
        pictures.append(pipe("a cat", **call).images[0].tobytes())
    print(f"A pipeline takes {seconds / len(names):.2f} s to go from one to the next.", flush=True)
    return pictures


def customers(bench: Bench) -> None:
    """Each has a LoRA of rank 32. The engines are ONNX Runtime's in fp16, so that they can draw here."""
    names, seeds = [f"c{number}" for number in range(CUSTOMERS)], iter(range(0, 10**6, 2))
    (loras := bench.project / "loras").mkdir()
    served, artifacts = bench.project / "served", bench.project / "artifacts"

    def update() -> Cost:
        checkpoints.kohya_lora(bench.unet, loras / "c1.safetensors", seed=next(seeds))
        pause(2)
        return bench.doit("bundle")

    def whole() -> Cost:
        """With whole weights, an update exports one weights.pb, and copies each model's into the new bundle."""
        bench.remove("copy")
        cost = bench.copy(served / "unet" / "weights.pb")
        return cost._replace(seconds=cost.seconds * (CUSTOMERS + 2))

    top = f"source = '{bench.sd15}'\nbackend = 'onnxruntime'\nprecision = 'fp16'\nruntime_weights = true\n"
    top += f"height = {SIDE}\nwidth = {SIDE}\nengines_only = true\nout = 'served'\n"
    bench.settings(top)
    bench.doit("-n", 2, "bundle")
    bases = [_bytes_in(served), _bytes_in(artifacts)]
    for name in names:
        checkpoints.kohya_lora(bench.unet, loras / f"{name}.safetensors", seed=next(seeds))
    tables = "".join(f"[models.{name}]\nloras = 'loras/{name}.safetensors'\n" for name in names)
    bench.settings(f"{top}include = ['*']\n{tables}")
    report(f"Adding {CUSTOMERS} customers to a bundle", bench.doit("-n", 2, "bundle"))
    for what, folder, base in zip(("The bundle", "`artifacts`"), (served, artifacts), bases, strict=True):
        size, least = _bytes_in(folder), base + _bytes_in(loras)
        print(
            f"{what} takes {size / 1e9:.2f} GB, which is {size / least:.3f}× the base and the LoRA files.", flush=True
        )
    ours, copies, nothing = medians(3, update, whole, lambda: bench.doit("bundle"))
    report("Updating one of them", ours, ("`cp` of whole weights", copies), ("nothing to do", nothing))
    pictures = _pictures(served, ["default", *names, names[0]])
    assert pictures[1] == pictures[-1]
    print(f"{len(pictures) - 1} models draw {len(set(pictures))} different pictures.", flush=True)


def too_large(bench: Bench) -> None:
    """The weights are zeros, which shows the memory and nothing of the numbers."""
    size = checkpoints.sparse_part("flux-schnell/transformer", flux := bench.project / "flux")
    sizes = "height = 128\nwidth = 128\nsequence_length = 32\n"
    bench.settings(f"transformer = '{flux}'\nbackend = 'tensorrt-rtx'\ntarget = 'sm89'\nsplit = 'blocks'\n{sizes}")
    bench.doit("compile:transformer_bf16")
    cost = measure([BIN / "doit", "verify:transformer_bf16"], bench.project, counts_files=False)
    report(f"`verify` of FLUX's transformer, which has {2 * size / 1e9:.0f} GB in fp32", cost)


SECTIONS = (customers, too_large)

"""Draws with the trained DDPM in each quantization, beside ONNX Runtime's quantizer and NVIDIA's, if that is installed.

Usage: python benchmarks/quantized_ddpm.py SCRATCH [--sheet PICTURE.png]
"""

import argparse
import copy
import importlib.util
import json
import os
import statistics
import time
from pathlib import Path

import diffusers
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnxruntime import quantization
from PIL import Image, ImageDraw

import modelkiln
from modelkiln.backends.onnxruntime.lowering import fuse_attention
from scale import IS_MINIATURE, pause, scratch_folder, sized

STEPS = sized(20, 2)
PICTURES = sized(32, 2)
# At real size, these are what `calibrate` draws by default.
CALIBRATION_SEEDS = range(1_000_000, 1_000_000 + sized(16, 2))


def source() -> str:
    if not IS_MINIATURE:
        return "google/ddpm-cifar10-32"
    from support import miniatures

    return str(miniatures.write_pipeline(Path("ddpm").absolute(), "ddpm"))


def calibration_inputs(pipe) -> list[dict]:
    seen = []

    def note(_, given) -> None:
        seen.append({"sample": given[0].numpy().copy(), "timestep": np.array([given[1]], np.float32)})

    with pipe.unet.register_forward_pre_hook(note):
        for seed in CALIBRATION_SEEDS:
            pipe(generator=torch.Generator().manual_seed(seed), num_inference_steps=STEPS)
    return seen


def draw(denoise, scheduler) -> np.ndarray:
    """Returns DDIM's pictures for the seeds from 0 on."""
    scheduler.set_timesteps(STEPS)
    noise = [torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in range(PICTURES)]
    sample = torch.cat(noise)
    for step in scheduler.timesteps:
        with torch.no_grad():
            predicted = denoise(sample, torch.full([PICTURES], float(step)))
        sample = scheduler.step(torch.as_tensor(predicted), step, sample).prev_sample
    return ((sample / 2 + 0.5).clamp(0, 1) * 255).round().permute(0, 2, 3, 1).numpy().astype(np.uint8)


def of_engine(engine):
    return lambda sample, timestep: engine(sample, timestep)["out_sample"]


def of_module(module):
    return lambda sample, timestep: module(sample, timestep).sample


def by_onnxruntime(graph: Path, layers: list[str], inputs: list[dict], out: Path):
    """Quantizes the same layers of the same graph, with a scale for each channel of a weight."""

    class Reader(quantization.CalibrationDataReader):
        left = iter(inputs)

        def get_next(self):
            return next(self.left, None)

    model = ir.external_data.load_to_model(ir.load(graph))
    fuse_attention(model)
    ir.save(model, out)
    # It takes only a weight that a product reads directly.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    folded = out.with_suffix(".folded")
    options.optimized_model_filepath = str(folded)
    onnxruntime.InferenceSession(out, options)
    nodes = [node for node in onnx.load(folded).graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    names = [node.name for node in nodes if node.name.partition("/")[0] in layers]
    assert len(names) == len(layers)
    quantization.quantize_static(folded, out, Reader(), per_channel=True, nodes_to_quantize=names)
    session = onnxruntime.InferenceSession(out)
    return lambda sample, timestep: session.run(None, {"sample": sample.numpy(), "timestep": timestep.numpy()})[0]


def by_model_optimizer(unet, layers: list[str], inputs: list[dict], recipe: str):
    import modelopt.torch.quantization as mtq

    def run(module) -> None:
        for feed in inputs:
            module(*map(torch.tensor, feed.values()))

    config = copy.deepcopy(getattr(mtq, recipe))
    if "SMOOTHQUANT" in recipe:
        config["algorithm"] = {"method": "smoothquant", "alpha": 0.8}
    with torch.no_grad():
        quantized = mtq.quantize(copy.deepcopy(unet), config, run)
    mtq.disable_quantizer(quantized, lambda name: name.rpartition(".")[0] not in layers)
    return of_module(quantized)


def milliseconds(contenders: dict, batch: int) -> dict[str, float]:
    """Takes turns, so that a slow moment of the machine falls on all of them."""
    given = (torch.randn(batch, 3, 32, 32), torch.full([batch], 500.0))
    times = {name: [] for name in contenders}
    for _ in range(sized(7, 1)):
        for name, denoise in contenders.items():
            pause(0.3)  # The threads of the last one spin for a while.
            for _ in range(sized(6, 1)):
                started = time.perf_counter()
                denoise(*given)
                times[name].append(time.perf_counter() - started)
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def write_sheet(pictures: dict[str, np.ndarray], path: Path) -> None:
    side, margin, shown = 96, 48, 8
    sheet = Image.new("RGB", (margin + shown * side, len(pictures) * side), "white")
    for row, (name, images) in enumerate(pictures.items()):
        ImageDraw.Draw(sheet).text((6, row * side + side // 2 - 8), name, "black", font_size=15)
        for column, image in enumerate(images[:shown]):
            enlarged = Image.fromarray(image).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(enlarged, (margin + column * side, row * side))
    sheet.save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--sheet", type=Path)
    arguments = parser.parse_args()
    sheet = arguments.sheet and arguments.sheet.absolute()
    os.chdir(scratch_folder(arguments.scratch))
    settings = {"source": source(), "backend": "onnxruntime"}
    pipe = diffusers.DDPMPipeline.from_pretrained(settings["source"])
    pipe.set_progress_bar_config(disable=True)
    scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    inputs = calibration_inputs(pipe)

    ours = {name: of_engine(modelkiln.load(f"unet_{name}", **settings)) for name in ("fp32", "w8", "w4", "int8", "fp8")}
    layout = json.loads(Path("artifacts/default/unet_int8/layout.json").read_text(encoding="utf-8"))
    layers = [layer["name"] for layer in layout["quantized"]["layers"]]
    graph = Path("artifacts/default/unet_fp32/model.opt.onnx")
    peers = {"quantize_static": by_onnxruntime(graph, layers, inputs, Path("static.onnx"))}
    if importlib.util.find_spec("modelopt"):
        for recipe in ("INT8_DEFAULT_CFG", "INT8_SMOOTHQUANT_CFG", "FP8_DEFAULT_CFG"):
            peers[f"Model Optimizer, {recipe}"] = by_model_optimizer(pipe.unet, layers, inputs, recipe)

    truth = draw(of_module(pipe.unet), scheduler).astype(float)
    pictures = {}
    print("| Contender | Mean PSNR | Worst picture |\n|---|---|---|")
    for name, denoise in (ours | peers).items():
        pictures[name] = draw(denoise, scheduler)
        quality = 10 * np.log10(255**2 / np.maximum(np.square(pictures[name] - truth).mean((1, 2, 3)), 1e-4))
        print(f"| {name} | {quality.mean():.1f} dB | {quality.min():.1f} dB |", flush=True)
    if sheet:
        write_sheet({name: pictures[name] for name in ours}, sheet)
    for batch in (1, 8):
        times = milliseconds(ours | {"quantize_static": peers["quantize_static"]}, batch)
        cells = [f"{name} {spent:.0f} ms ({times['fp32'] / spent:.2f}×)" for name, spent in times.items()]
        print(f"batch {batch}: {', '.join(cells)}")


if __name__ == "__main__":
    main()

"""Measures the quantizations that need no calibration: their error, their kernels, their speed and their export.

Usage: python benchmarks/low_bits.py SCRATCH [trained] [lora] [kernels] [speed] [export]
"""

import json
import math
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import checkpoints
import descriptions
import modelkiln
from measure import measure, report
from modelkiln.backends.onnxruntime.vnni import has_exact_signed_products
from modelkiln.config.prompts import CALIBRATION_PROMPTS
from modelkiln.runtime.engine import open_graph
from modelkiln.sources.seed import stored_shapes
from project import BIN, HERE, manifest_of, read_into_cache
from scale import IS_MINIATURE, run_sections, sized
from support import miniatures, originals

_TEXT = "inputs = { input_ids = { shape = ['batch', 'sequence_length'], dtype = 'int32' } }"
_PICTURE = "inputs = { pixel_values = ['batch', 3, 224, 224] }"
# Each has its class, its source, its inputs, and the tensors that the class lacks.
TRAINED = {
    "flan-t5-base": ("T5EncoderModel", "google/flan-t5-base", _TEXT, ["decoder.*", "lm_head.*"]),
    "SmolLM2 135M": ("LlamaModel", "HuggingFaceTB/SmolLM2-135M-Instruct", _TEXT, []),
    "DINOv2 small": ("Dinov2Model", "facebook/dinov2-small", _PICTURE, []),
}
QUANTIZATIONS = sized(("w8", "w8a8", "mxfp8", "w4", "nvfp4"), ("w8", "w8a8"))
BLOCKS = {"num_layers": 1, "num_single_layers": 2}


def _module(name: str) -> tuple[torch.nn.Module, list[np.ndarray]]:
    """Writes the settings that build a trained model. Returns that, and inputs of the kind that it was trained on."""
    class_name, source, inputs, ignored = TRAINED[name]
    if IS_MINIATURE:
        source = str(miniatures.write_part(Path("t5").absolute(), miniatures.FLUX["text_encoder_2"]))
        cases = [np.arange(9, dtype=np.int32)[None]]
    elif inputs == _TEXT:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        cases = [np.array([tokenizer(prompt).input_ids], np.int32) for prompt in CALIBRATION_PROMPTS]
    else:
        sheet = Image.open(HERE.parent / "docs" / "quantized.png").convert("RGB")
        pixels = np.array(sheet.crop((sheet.width - sheet.height, 0, *sheet.size)).resize((224, 224)), np.float32)
        cases = [(pixels.transpose(2, 0, 1)[None] / 255 - 0.45) / 0.225]
    lines = ["backend = 'onnxruntime'", "[modules.net]", f"class = 'transformers:{class_name}'", f"source = '{source}'"]
    lines += [inputs, "outputs = ['last_hidden_state']", "[components.net]", "tolerance = 9"]
    lines += [f"ignore_tensors = {ignored}"] if ignored else []
    Path("modelkiln.toml").write_text("\n".join(lines), encoding="utf-8")
    return getattr(transformers, class_name).from_pretrained(source, dtype=torch.float32), cases


def _tokens(network, cases: list[np.ndarray]) -> np.ndarray:
    """Returns a row for each token of each case."""
    if isinstance(network, torch.nn.Module):
        with torch.no_grad():
            return np.concatenate([network(torch.tensor(case)).last_hidden_state[0].numpy() for case in cases])
    return np.concatenate([network(case)["last_hidden_state"][0] for case in cases])


def _median_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)))


def trained() -> None:
    for name in sized(TRAINED, ["flan-t5-base"]):
        model, cases = _module(name)
        expected, errors = _tokens(model, cases), {}
        for quantization in QUANTIZATIONS:
            (graph,) = modelkiln.build(f"optimize:net_{quantization}")
            errors[quantization] = _median_error(_tokens(open_graph(graph), cases), expected)
        cells = " | ".join(f"{error:.3f}" for error in errors.values())
        print(f"| {name} | {cells} | {errors['w8a8'] / errors['w8']:.2f}× |", flush=True)
        shutil.rmtree("artifacts")


def lora() -> None:
    """Sets a LoRA that is merged before quantizing beside one that a bundle's engine takes."""
    model, cases = _module("flan-t5-base")
    layers = {name: layer.weight for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    unmerged, random, tensors = {name: w.detach().clone() for name, w in layers.items()}, torch.manual_seed(0), {}
    for name, weight in unmerged.items():
        down, up = torch.randn(8, weight.shape[1], generator=random), torch.randn(len(weight), 8, generator=random)
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up * weight.norm() / (up @ down).norm()}
    save_file(tensors, "lora.safetensors")
    settings = {"runtime_weights": True, "quantization": "w8a8"}
    modelkiln.build("bundle", out="shipped", **settings)
    engines = modelkiln.load("net_w8a8", **settings), modelkiln.load("net", bundle="shipped")
    for share in sized((0.002, 0.01, 0.05), (0.05,)):
        for name, weight in layers.items():
            weight.data = unmerged[name] + share * tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
        expected, errors = _tokens(model, cases), []
        for engine in engines:
            engine.set_loras([("lora.safetensors", share)])
            errors.append(_median_error(_tokens(engine, cases), expected))
        print(f"| {share:.1%} | {errors[0]:.3f} | {errors[1]:.3f} | {errors[1] / errors[0]:.2f}× |", flush=True)
    for folder in ("artifacts", "shipped"):
        shutil.rmtree(folder)


def _blocks(backend: str) -> dict:
    """Returns the settings that build a few of FLUX.1's blocks."""
    Path("modelkiln.toml").unlink(missing_ok=True)
    checkpoints.seeded_part("flux-schnell/transformer", Path("blocks"), dtype="bfloat16", changes=BLOCKS)
    return {"transformer": "blocks", "backend": backend, "batch": 1}


def kernels() -> None:
    settings = _blocks("tensorrt-rtx") | {"target": "sm120"}
    for at_run_time in sized((False, True), (True,)):
        for suffix in ("bf16", "w8a8", "nvfp4"):
            plan, *_ = modelkiln.build(f"transformer_{suffix}", runtime_weights=at_run_time, **settings)
            stats, graph = manifest_of(plan)["stats"], manifest_of(plan.parents[1] / "model.opt.onnx")["stats"]
            if suffix == "bf16":
                in_float = stats["kernels"]
                continue
            layers = manifest_of(plan.parents[1] / "model.onnx")["stats"]["quantized_layers"]
            inputs = sum(graph["operators"].get(name, 0) for name in ("QuantizeLinear", "TRT_FP4DynamicQuantize"))
            case, added = f"{suffix}, runtime weights" if at_run_time else suffix, stats["kernels"] - in_float
            counts = (layers, inputs, stats["quantized_kernels"], in_float, stats["kernels"])
            print(f"| {case} | {' | '.join(map(str, counts))} | {added / layers:.2f} |", flush=True)
    shutil.rmtree("artifacts")


def speed() -> None:
    settings = _blocks("onnxruntime") | sized({"height": 512, "width": 512}, {"height": 64, "width": 64})
    engines = [modelkiln.load(f"transformer_{suffix}", **settings) for suffix in ("fp32", "w8a8")]
    sizes = {"batch": 1, "image_tokens": settings["height"] ** 2 // 256, "sequence_length": sized(256, 8)}
    random, times = np.random.default_rng(0), ([], [])
    inputs = {
        name: random.random([sizes.get(dim, dim) for dim in dims], np.float32) for name, dims in engines[0].dims.items()
    }
    for _ in range(sized(6, 2)):
        for engine, own in zip(engines, times, strict=True):
            started = time.perf_counter()
            engine(**inputs)
            own.append(time.perf_counter() - started)
    wide, narrow = (statistics.median(own[1:]) for own in times)
    kind = "with" if has_exact_signed_products() else "without"
    print(f"On a CPU {kind} VNNI:\nw8a8 is {wide / narrow:.2f}× as fast as fp32 ({narrow:.2f} s and {wide:.2f} s)")
    shutil.rmtree("artifacts")


def _write_convrot(file: Path) -> None:
    """Writes FLUX.1 dev as ComfyUI's ConvRot files have it, with random codes."""
    config = descriptions.config_of("flux-dev/transformer")
    empty = {name: torch.empty(shape, device="meta") for name, shape in stored_shapes(config).items()}
    entries, layers, end = {}, {}, 0
    # diffusers reads the original names only at the real width.
    for name, tensor in sized(lambda: originals.flux(empty, config), lambda: empty)().items():
        stored = {name: ("BF16", 2, tensor.shape)}
        if "blocks." in name and tensor.ndim == 2:
            stored = {name: ("I8", 1, tensor.shape), f"{name}_scale": ("F32", 4, (len(tensor), 1))}
            rotation = {"convrot": True, "convrot_groupsize": sized(256, 16)}
            layers[name.removesuffix(".weight")] = {"format": "int8_tensorwise", **rotation}
        for key, (dtype, size, shape) in stored.items():
            start, end = end, end + size * math.prod(shape)
            entries[key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"_quantization_metadata": json.dumps({"layers": layers})}, **entries}).encode()
    # Such bytes are finite in each of the three types.
    noise = np.random.default_rng(0).integers(0, 64, 2**24, np.uint8).tobytes()
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(noise)):
            opened.write(noise[: end - start])


def _export(source: Path, suffix: str):
    command = [BIN / "modelkiln", f"transformer={source}", "runtime_weights=true"]
    measure([*command, "checkpoint:transformer", f"trace:transformer_{suffix}"], Path.cwd(), sync=False)
    cost = measure([*command, f"export:transformer_{suffix}"], Path.cwd())
    shutil.rmtree(f"artifacts/default/transformer_{suffix}")
    return cost


def export() -> None:
    Path("modelkiln.toml").unlink(missing_ok=True)
    checkpoints.sparse_part("flux-dev/transformer", folder := Path("flux"))
    report("From bf16", _export(folder, "w8a8"), ("the float export", _export(folder, "bf16")))
    (folder / checkpoints.WEIGHTS).unlink()
    _write_convrot(file := folder / checkpoints.WEIGHTS if IS_MINIATURE else Path("convrot.safetensors"))
    read_into_cache(file)
    copying = measure(["cp", "--reflink=never", file, "copy"], Path.cwd())
    Path("copy").unlink()
    report("From a ConvRot file", _export(sized(file, folder), "w8a8"), ("`cp`", copying))
    file.unlink()
    shutil.rmtree(folder)


SECTIONS = {section.__name__: section for section in (trained, lora, kernels, speed, export)}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)

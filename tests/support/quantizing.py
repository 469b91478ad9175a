"""What the tests of quantized artifacts share. The arithmetic here is PyTorch's, and none of modelkiln's."""

import json

import numpy as np
import onnx_ir as ir
import torch

from support import miniatures

SMALL = {"backend": "onnxruntime", "height": 64, "width": 64}
PROMPTS = ["the cat", "a quiet harbour in the evening, with fishing boats and gulls on the wet stones"]
LIMITS = {"w8": (-127, 127), "w4": (-8, 7), "int8": (-127, 127), "fp8": (-448, 448)}
DYNAMIC = ("w8a8", "nvfp4", "mxfp8")


def few_prompts(folder, name="sd2", **more):
    """Returns settings under which a miniature calibrates in a moment."""
    own = miniatures.settings(name)
    sizes = {"height": 64, "width": 64} | {key: own[key] for key in own.keys() & {"height", "width", "frames"}}
    keys = {"steps": 3, **sizes, **({} if name == "ddpm" else {"prompts": PROMPTS}), **more}
    keys |= {"steps": 2, "height": 16, "width": 16} if name == "ddpm" else {}
    (file := folder / "prompts.toml").write_text("".join(f"{key} = {json.dumps(each)}\n" for key, each in keys.items()))
    return SMALL | own | {"calibration_prompts": file}


def slots(folder):
    graph = ir.load(folder / "model.onnx").graph
    return {
        name: torch.tensor(each.const_value.numpy().astype(np.float32)) for name, each in graph.initializers.items()
    }


def layers(folder):
    return {each["name"]: each for each in json.loads((folder / "layout.json").read_text())["quantized"]["layers"]}


def on_grid(values, quantization, is_input=False):
    lowest, highest = LIMITS[quantization]
    values = values.clamp(-128 if is_input and quantization == "int8" else lowest, highest)
    return values.to(torch.float8_e4m3fn).float() if quantization == "fp8" else values.round()


def rounded_weight(weight, quantization):
    """Returns a weight as it is after quantizing, with a scale for each row or block that clips nothing."""
    blocks, (lowest, highest) = (
        weight.reshape(-1, 64 if quantization == "w4" else weight[0].numel()),
        LIMITS[quantization],
    )
    scales = torch.maximum(blocks.amax(1, True) / highest, blocks.amin(1, True) / lowest)
    taps = (blocks / scales).reshape(-1, weight[0, 0].numel())
    places = torch.cartesian_prod(*(torch.arange(float(size)) for size in weight.shape[2:] or (1, 1)))
    likeness = 0.7 ** torch.cdist(places, places)
    for tap in range(len(places)):
        error = taps[:, tap] - on_grid(taps[:, tap], quantization)
        taps[:, tap] -= error
        # The later taps take on what least squares predicts of this one's pixel from theirs.
        shares = torch.linalg.solve(likeness[tap + 1 :, tap + 1 :], likeness[tap + 1 :, tap])
        taps[:, tap + 1 :] += error[:, None] * (shares * 1024).round() / 1024
    return (on_grid(taps.reshape(blocks.shape), quantization) * scales).reshape(weight.shape)


def findings(step):
    return json.loads(step.outputs[0].read_text())

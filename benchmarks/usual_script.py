"""Exports a UNet as most projects' scripts do: usual_script.py CHECKPOINT OUT fp32|fp16 [LORA SCALE]."""

import shutil
import sys
from pathlib import Path

import onnx
import torch
from diffusers import StableDiffusionPipeline, UNet2DConditionModel


def export(modules: list[torch.nn.Module], example: dict, axes: dict, out: Path, **kwargs: object) -> None:
    """Takes the module out of its list, so that it can be freed before the graph is loaded again."""
    scattered = out / "scattered"
    shutil.rmtree(out, ignore_errors=True)
    scattered.mkdir(parents=True)
    with torch.no_grad():
        torch.onnx.export(
            modules.pop(),
            tuple(example.values()),
            str(scattered / "model.onnx"),
            kwargs=kwargs,
            input_names=list(example),
            output_names=["out_sample"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load(scattered / "model.onnx")
    shutil.rmtree(scattered)
    onnx.save(model, out / "model.onnx", save_as_external_data=True, location="weights.pb")


def load(checkpoint: str, dtype: torch.dtype, lora: list[str]) -> torch.nn.Module:
    unet = UNet2DConditionModel.from_pretrained(checkpoint, subfolder="unet")
    if lora:
        tensors, alphas = StableDiffusionPipeline.lora_state_dict(lora[0])
        unet.load_lora_adapter(tensors, network_alphas=alphas, prefix="unet")
        unet.fuse_lora(lora_scale=float(lora[1]))
        unet.unload_lora()
    return unet.to(dtype)


if __name__ == "__main__":
    checkpoint, out, precision, *lora = sys.argv[1:]
    dtype = torch.float16 if precision == "fp16" else torch.float32
    modules = [load(checkpoint, dtype, lora)]
    # Tiny inputs, in the script's favour: it runs the model, and a CPU is slow in fp16.
    example = {
        "sample": torch.randn(2, 4, 8, 8, dtype=dtype),
        "timestep": torch.ones(2),
        "encoder_hidden_states": torch.randn(2, 77, modules[0].config.cross_attention_dim, dtype=dtype),
    }
    axes = {
        "sample": {0: "batch", 2: "height", 3: "width"},
        "timestep": {0: "batch"},
        "encoder_hidden_states": {0: "batch", 1: "sequence"},
    }
    export(modules, example, axes, Path(out), return_dict=False)

"""The export script that most projects have: usual_script.py CHECKPOINT OUT fp32|fp16 [LORA SCALE]."""

import shutil
import sys
from pathlib import Path

import onnx
import torch
from diffusers import StableDiffusionPipeline, UNet2DConditionModel

checkpoint, out, precision, *lora = sys.argv[1:]
dtype = torch.float16 if precision == "fp16" else torch.float32
unet = UNet2DConditionModel.from_pretrained(checkpoint, subfolder="unet")
if lora:
    tensors, alphas = StableDiffusionPipeline.lora_state_dict(lora[0])
    unet.load_lora_adapter(tensors, network_alphas=alphas, prefix="unet")
    unet.fuse_lora(lora_scale=float(lora[1]))
    unet.unload_lora()
unet.to(dtype)

scattered = Path(out, "scattered")
shutil.rmtree(out, ignore_errors=True)
scattered.mkdir(parents=True)
# Tiny inputs, in the script's favour: it runs the model, and a CPU is slow in fp16.
example = (torch.randn(2, 4, 8, 8, dtype=dtype), torch.ones(2), torch.randn(2, 77, 768, dtype=dtype))
axes = {
    "sample": {0: "batch", 2: "height", 3: "width"},
    "timestep": {0: "batch"},
    "encoder_hidden_states": {0: "batch", 1: "sequence"},
}
with torch.no_grad():
    torch.onnx.export(
        unet,
        example,
        str(scattered / "model.onnx"),
        kwargs={"return_dict": False},
        input_names=list(axes),
        output_names=["out_sample"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
del unet
model = onnx.load(scattered / "model.onnx")
shutil.rmtree(scattered)
onnx.save(model, Path(out, "model.onnx"), save_as_external_data=True, location="weights.pb")

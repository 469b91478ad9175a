"""Exports one component as a peer does: peer_export.py script|optimum PART_FOLDER OUT fp16|bf16 INTERFACE_JSON."""

import json
import sys
from pathlib import Path

import diffusers
import torch

import usual_script

ADDED = ("text_embeds", "time_ids")


class ByName(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> tuple:
        named = dict(zip(self.names, inputs, strict=True))
        if "latent_sample" in named:
            return self.model.decode(*inputs, return_dict=False)
        if added := {name: named.pop(name) for name in ADDED if name in named}:
            named["added_cond_kwargs"] = added
        return self.model(**named, return_dict=False)


def rms_norm(x: torch.Tensor, shape: list[int], weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Stands in for torch's own, which this exporter cannot translate."""
    return (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def unflatten(x: torch.Tensor, dim: int, sizes: tuple[int, ...]) -> torch.Tensor:
    """Stands in for torch's own, after which this exporter takes the example's sizes for fixed ones."""
    assert dim == -1
    return x.reshape(*x.shape[:-1], *sizes)


def side(model: torch.nn.Module) -> int:
    """The example is small, as both peers run the model, and a CPU is slow in the narrow types."""
    return 2 if isinstance(model, diffusers.AutoencoderKL) else 8


def by_script(model: torch.nn.Module, out: Path, inputs: dict) -> None:
    def size(dim: int | str) -> int:
        if isinstance(dim, int):
            return dim
        return 2 if dim == "batch" else side(model)

    example, axes = {}, {}
    for name, (dtype, dims) in inputs.items():
        example[name] = torch.ones([size(dim) for dim in dims], dtype=getattr(torch, dtype))
        axes[name] = {axis: dim for axis, dim in enumerate(dims) if isinstance(dim, str)}
    usual_script.export([ByName(model, list(inputs)).eval()], example, axes, out)


def by_optimum(model: torch.nn.Module, out: Path, precision: str) -> None:
    """Does for one component what optimum-cli does for each of a pipeline's."""
    from optimum.exporters.onnx import export, model_configs

    model.register_to_config(sample_size=side(model))
    if isinstance(model, diffusers.AutoencoderKL):
        model.forward = lambda latent_sample: model.decode(z=latent_sample)
        kind = "VaeDecoder"
    elif isinstance(model, diffusers.UNet2DConditionModel):
        model.register_to_config(text_encoder_projection_dim=1280, requires_aesthetics_score=False)
        kind = "UNet"
    else:
        model.register_to_config(text_encoder_projection_dim=768, requires_aesthetics_score=False)
        kind = "FluxTransformer"
    config = getattr(model_configs, f"{kind}OnnxConfig")(
        model.config, task="semantic-segmentation", float_dtype=precision
    )
    export(model, config, out / "model.onnx", input_shapes={"height": 8, "width": 8}, disable_dynamic_axes_fix=True)


if __name__ == "__main__":
    peer, folder, out, precision, interface = sys.argv[1:]
    torch.nn.functional.rms_norm = rms_norm
    torch.Tensor.unflatten = unflatten
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    model = getattr(diffusers, config["_class_name"]).from_pretrained(folder, torch_dtype=dtype)
    if peer == "script":
        by_script(model, Path(out), json.loads(interface))
    else:
        by_optimum(model, Path(out), precision)

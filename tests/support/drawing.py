"""Draws with diffusers' own pipelines and with ours, and writes the files that they draw from."""

import json
import shutil

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image, ImageSequence
from safetensors.torch import save_file

from support import miniatures
from support.reference import psnr
from support.workspace import edit_json

SIZE = {"height": 64, "width": 96}
ORT = {"backend": "onnxruntime", **SIZE}
QUICK = {"height": 64, "width": 64, "num_inference_steps": 2}
LAYERS = {"text_encoder_out_layers": miniatures.newer.LAYERS}


def write_pictures():
    random = np.random.default_rng(0)
    shapes = {
        "a": (64, 128, 3),
        "b": (64, 128, 3),
        "c": (64, 96, 3),
        "mask": (64, 96),
        "d": (64, 96, 3),
        "e": (64, 96, 3),
    }
    for name, shape in shapes.items():
        coarse = random.integers(0, 255, (shape[0] // 8, shape[1] // 8, *shape[2:]), np.uint8)
        Image.fromarray(coarse).resize(shape[1::-1]).save(f"{name}.png")


class Qwen2VLProcessor(transformers.Qwen2VLProcessor):
    """The whole one needs torchvision."""

    def __init__(self, image_processor, tokenizer):
        super().__init__(image_processor, tokenizer)


def theirs(folder, class_name=None, **parts):
    index = json.loads((folder / "model_index.json").read_text())
    if "processor" in index:
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor")
        parts["processor"] = Qwen2VLProcessor(images, transformers.AutoTokenizer.from_pretrained(folder / "processor"))
    if index["_class_name"] == "StableDiffusion3Pipeline" and "text_encoder_3" not in index:
        parts |= {"text_encoder_3": None, "tokenizer_3": None}
    if index["_class_name"].startswith("StableDiffusion") and "text_encoder_2" not in index:
        parts = {"safety_checker": None, "feature_extractor": None, "image_encoder": None} | parts
    if isinstance(nets := parts.get("controlnet"), list):
        is_flux = class_name.startswith("Flux")
        parts["controlnet"] = (diffusers.FluxMultiControlNetModel if is_flux else diffusers.MultiControlNetModel)(nets)
    pipe = getattr(diffusers, class_name or index["_class_name"]).from_pretrained(folder, dtype=torch.float32, **parts)
    if isinstance(getattr(pipe, "text_encoder", None), transformers.CLIPTextModel):
        # For clip_skip, diffusers looks for the last norm where transformers 4 had it.
        vars(pipe.text_encoder)["text_model"] = pipe.text_encoder
    pipe.set_progress_bar_config(disable=True)
    return pipe


def with_scheduler(folder, class_name, **config):
    (folder / "scheduler" / "scheduler_config.json").write_text(json.dumps({"_class_name": class_name, **config}))
    edit_json(folder / "model_index.json", scheduler=["diffusers", class_name])
    return folder


def drawn(pipe, prompt, **arguments):
    """Returns each picture or video as an array. An argument that is None is left out."""
    arguments = SIZE | {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(7)} | arguments
    arguments = {name: as_picture(each) for name, each in arguments.items() if each is not None}
    results = pipe(prompt=prompt, output_type="pil", return_dict=False, **arguments)[0]
    return np.array([np.array(each) for each in results])


def as_picture(value):
    if isinstance(value, list):
        return list(map(as_picture, value))
    return Image.open(value).convert("RGB") if isinstance(value, str) and value.endswith(".png") else value


def written(step):
    frames = np.array([np.array(each.convert("RGB")) for each in ImageSequence.Iterator(Image.open(step.outputs[-1]))])
    return frames[None] if len(step.outputs) > 1 else frames


def assert_same_picture(actual, expected, label=""):
    print(f"{label}: {psnr(actual, expected):.1f} dB")
    assert actual.shape == expected.shape
    assert expected.std() > 10
    assert psnr(actual, expected) >= 40, label


def shipped(build, tmp_path, source, **settings):
    """Returns a bundle of a checkpoint's copy, which is then deleted with everything else that was built."""
    copy, out = shutil.copytree(source, tmp_path / "checkpoint"), tmp_path / "shipped"
    build("bundle", source=copy, out=out, engines_only=True, **settings)
    for folder in (copy, tmp_path / "artifacts"):
        shutil.rmtree(folder)
    return out


def write_ip_adapter(file, unet, is_plus, seed=0):
    """Writes an adapter under the names of h94/IP-Adapter's files, for the miniature image encoder."""
    text, shapes = unet.config.cross_attention_dim, {}
    for index, name in enumerate(unet.attn_processors):
        if "attn2" in name:
            width = unet.get_submodule(name.removesuffix(".processor")).inner_dim
            shapes |= {f"ip_adapter.{index}.to_{kind}_ip.weight": (width, text) for kind in "kv"}
    layers = {"proj": (4 * text, 24), "norm": (text,)}
    if is_plus:
        layers = {"proj_in": (16, 32), "proj_out": (text, 16), "norm_out": (text,)}
        shapes["image_proj.latents"] = (1, 6, 16)
        plain = {"0.to_q": (128, 16), "0.to_kv": (256, 16), "0.to_out": (16, 128), "1.1": (64, 16), "1.3": (16, 64)}
        for depth in range(4):
            layers |= {f"layers.{depth}.{name}": (16,) for name in ("0.norm1", "0.norm2", "1.0")}
            shapes |= {f"image_proj.layers.{depth}.{name}.weight": shape for name, shape in plain.items()}
    for name, shape in layers.items():
        shapes |= {f"image_proj.{name}.weight": shape, f"image_proj.{name}.bias": shape[:1]}
    random, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=random)
        tensors[name] = noise * shape[-1] ** -0.5 if len(shape) > 1 else noise / 10 + name.endswith("weight")
    if file.suffix == ".safetensors":
        save_file(tensors, file)
    else:
        halves = {"image_proj": {}, "ip_adapter": {}}
        for name, tensor in tensors.items():
            halves[name.partition(".")[0]][name.partition(".")[2]] = tensor
        torch.save(halves, file)
    return file


def draw(pipe, **more):
    return pipe("the", **QUICK | more, generator=torch.Generator().manual_seed(0)).images[0]

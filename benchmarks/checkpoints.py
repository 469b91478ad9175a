"""Writes checkpoints with seeded weights, or with none, for the models that `descriptions` has."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import descriptions
from modelkiln.sources.seed import seeded_tensors, stored_shapes
from modelkiln.util.seeding import seeded_values

WEIGHTS = "diffusion_pytorch_model.safetensors"


def _weights_file(folder: Path, config: Mapping) -> Path:
    return folder / (WEIGHTS if "_class_name" in config else "model.safetensors")


def seeded_part(published: str, folder: Path, seed: int = 0, dtype: str = "float32", changes: Mapping = {}) -> Path:
    """Writes a published part with seeded weights, unless it is there already. Returns the weights file."""
    config = descriptions.config_of(published) | changes
    file = _weights_file(folder, config)
    if not file.exists():
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        tensors = seeded_tensors(config, seed)
        save_file({name: tensors.pop(name).astype(dtype, copy=False) for name in list(tensors)}, file, {"format": "pt"})
    return file


def seeded_sd15(folder: Path, seed: int = 0) -> Path:
    if not folder.exists():
        shutil.copytree(descriptions.folder_of("sd15"), folder, ignore=shutil.ignore_patterns("safety_checker"))
        index = json.loads((folder / "model_index.json").read_text(encoding="utf-8"))
        index["safety_checker"] = [None, None]
        (folder / "model_index.json").write_text(json.dumps(index), encoding="utf-8")
    for part in ("text_encoder", "unet", "vae"):
        seeded_part(f"sd15/{part}", folder / part, seed)
    return folder


def sparse_part(published: str, folder: Path) -> int:
    """Writes a published config beside a file of bf16 with its real header, and holes for data. Returns its size."""
    config = descriptions.config_of(published)
    return write_sparse(config, stored_shapes(config), folder)


def write_sparse(config: dict, shapes: dict, folder: Path) -> int:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    text = json.dumps(header).encode()
    with _weights_file(folder, config).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end


def kohya_lora(unet: Path, file: Path, rank: int = 32, dora_axis: int | None = None, seed: int = 0) -> Path:
    """Writes a LoRA or a DoRA on every layer of the UNet's transformer blocks, as kohya's trainer does by default."""
    tensors = {}
    with safe_open(unet, "np") as weights:
        for name in weights.keys():  # noqa: SIM118
            shape = weights.get_slice(name).get_shape()
            if ".attentions." in name and len(shape) > 1:
                key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
                down = seeded_values(key, (rank, *shape[1:]), seed)
                up = seeded_values(key, (shape[0], rank, *shape[2:]), seed + 1)
                tensors[f"{key}.lora_down.weight"] = down.astype(np.float16)
                tensors[f"{key}.lora_up.weight"] = up.astype(np.float16)
                tensors[f"{key}.alpha"] = np.array(rank / 2, np.float16)
                if dora_axis is not None:
                    magnitudes = [size if axis == dora_axis else 1 for axis, size in enumerate(shape)]
                    tensors[f"{key}.dora_scale"] = np.ones(magnitudes, np.float16)
    save_file(tensors, file)
    return file


def quantized(unet: Path, fp8: Path, blocks: Path) -> None:
    """Writes the UNet's matrices and kernels in ComfyUI's scaled fp8, and in GGUF's Q4_0."""
    tensors = {"scaled_fp8": np.zeros(0, np.float32)}
    writer = gguf.GGUFWriter(blocks, "sd1")
    for name, values in load_file(unet).items():
        if values.ndim < 2 or values.size % 256:
            tensors[name] = values
            writer.add_tensor(name, values)
            continue
        scale = np.array(np.abs(values).max() / 448)
        tensors[name.replace(".weight", ".scale_weight")] = scale
        tensors[name] = (values / scale).astype(ml_dtypes.float8_e4m3fn)
        writer.add_array(f"comfy.gguf.orig_shape.{name}", values.shape)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(name, gguf.quantize(values.reshape(-1, 256), kind), raw_dtype=kind)
    save_file(tensors, fp8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def control_sd15(file: Path) -> Path:
    """Writes the original ControlNet checkpoint: text encoder, UNet, ControlNet and VAE in one pickle."""
    shapes = descriptions.control_sd15_shapes()
    torch.save({name: torch.from_numpy(seeded_values(name, shape, 0)) for name, shape in shapes.items()}, file)
    return file

"""Checkpoints of the real size and structure, from the published configs."""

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

from modelkiln.sources.seed import seeded_tensors, seeded_values, stored_shapes

PUBLISHED = Path(__file__).parents[2] / "shared" / "published"
WEIGHTS = "diffusion_pytorch_model.safetensors"


def seeded_part(published: str, folder: Path, seed: int = 0, dtype: str = "float32", changes: Mapping = {}) -> Path:
    """Returns the weights file."""
    config = json.loads((PUBLISHED / published / "config.json").read_text()) | changes
    file = folder / (WEIGHTS if "_class_name" in config else "model.safetensors")
    if not file.exists():
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        tensors = seeded_tensors(config, seed)
        save_file({name: tensors.pop(name).astype(dtype, copy=False) for name in list(tensors)}, file, {"format": "pt"})
    return file


def seeded_sd15(folder: Path, seed: int = 0) -> Path:
    if not folder.exists():
        shutil.copytree(PUBLISHED / "sd15", folder, ignore=shutil.ignore_patterns("safety_checker"))
        index = json.loads((folder / "model_index.json").read_text())
        (folder / "model_index.json").write_text(json.dumps(index | {"safety_checker": [None, None]}))
    for part in ("text_encoder", "unet", "vae"):
        seeded_part(f"sd15/{part}", folder / part, seed)
    return folder


def sparse_part(published: str, folder: Path) -> int:
    """Writes a published config beside a file of bf16 with its real header, and holes for data. Returns its size."""
    config, header, end = json.loads((PUBLISHED / published / "config.json").read_text()), {}, 0
    for name, shape in stored_shapes(config).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / (WEIGHTS if "_class_name" in config else "model.safetensors")).open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end


def kohya_lora(unet: Path, file: Path, rank: int = 32, dora_axis: int | None = None) -> Path:
    """On every layer of the UNet's transformer blocks, as kohya's trainer makes by default, or a DoRA on the same."""
    tensors = {}
    with safe_open(unet, "np") as weights:
        for name in weights.keys():  # noqa: SIM118
            shape = weights.get_slice(name).get_shape()
            if ".attentions." in name and len(shape) > 1:
                key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
                tensors[f"{key}.lora_down.weight"] = seeded_values(key, (rank, *shape[1:]), 0).astype(np.float16)
                tensors[f"{key}.lora_up.weight"] = seeded_values(key, (shape[0], rank, *shape[2:]), 1).astype(
                    np.float16
                )
                tensors[f"{key}.alpha"] = np.array(rank / 2, np.float16)
                if dora_axis is not None:
                    magnitudes = [size if axis == dora_axis else 1 for axis, size in enumerate(shape)]
                    tensors[f"{key}.dora_scale"] = np.ones(magnitudes, np.float16)
    save_file(tensors, file)
    return file


def quantized(unet: Path, fp8: Path, blocks: Path) -> None:
    """The UNet's matrices and kernels in ComfyUI's scaled fp8, and in GGUF's Q4_0."""
    tensors, writer = {"scaled_fp8": np.zeros(0, np.float32)}, gguf.GGUFWriter(blocks, "sd1")
    for name, values in load_file(unet).items():
        if values.ndim < 2 or values.size % 256:
            writer.add_tensor(name, tensors.setdefault(name, values))
            continue
        tensors[name.replace(".weight", ".scale_weight")] = scale = np.array(np.abs(values).max() / 448)
        tensors[name] = (values / scale).astype(ml_dtypes.float8_e4m3fn)
        writer.add_array(f"comfy.gguf.orig_shape.{name}", values.shape)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(name, gguf.quantize(values.reshape(-1, 256), kind), raw_dtype=kind)
    save_file(tensors, fp8)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def control_sd15(file: Path) -> Path:
    """The original ControlNet checkpoint: text encoder, UNet, ControlNet and VAE in one pickle."""
    rows = [line.split("\t") for line in (PUBLISHED / "original" / "control_sd15.tensors.tsv").read_text().splitlines()]
    torch.save(
        {name: torch.from_numpy(seeded_values(name, tuple(map(int, dims.split("x"))), 0)) for name, dims in rows}, file
    )
    return file

"""Finds the configs, indexes and tokenizers of published models, or writes those of the miniatures in their place."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

from scale import IS_MINIATURE

PUBLISHED = Path(__file__).parents[2] / "shared" / "published"
MINIATURES = {
    "sd15": "sd1",
    "sd21": "sd2",
    "sdxl": "sdxl",
    "controlnet-canny": "sd1",
    "flux-schnell": "flux_schnell",
    "flux-dev": "flux_dev",
    "flux1-kontext-dev": "kontext",
    "flux1-fill-dev": "fill",
    "flux2-dev": "flux2_dev",
    "flux2-klein-4b": "flux2_klein",
    "flux2-klein-9b": "flux2_klein",
    "qwen-image": "qwen_image",
    "qwen-image-edit-plus": "qwen_edit_plus",
    "sd35-medium": "sd3",
    "sd35-large": "sd3",
    "wan21-t2v-1.3b": "wan",
    "wan22-ti2v-5b": "wan_5b",
    "wan22-t2v-a14b": "wan_a14b",
    "wan22-i2v-a14b": "wan_a14b_i2v",
    "z-image": "z_image",
}


@functools.cache
def folder_of(model: str) -> Path:
    """Returns a folder that describes a model, and has no weights."""
    if not IS_MINIATURE:
        return PUBLISHED / model
    from support import miniatures

    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    name = MINIATURES[model]
    if model == "sd15":
        return miniatures.write_description(folder, name, without=("controlnet", "image_encoder"))
    miniatures.write_description(folder, name)
    return folder / "controlnet" if model == "controlnet-canny" else folder


def config_of(published: str) -> dict:
    """Returns the config of MODEL or MODEL/PART."""
    model, _, part = published.partition("/")
    return json.loads((folder_of(model) / part / "config.json").read_text(encoding="utf-8"))


def control_sd15_shapes() -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in the original ControlNet checkpoint."""
    if IS_MINIATURE:
        return _miniature_control_sd15_shapes()
    listing = (PUBLISHED / "original" / "control_sd15.tensors.tsv").read_text(encoding="utf-8")
    rows = (line.split("\t") for line in listing.splitlines())
    return {name: tuple(map(int, dims.split("x"))) for name, dims in rows}


def _miniature_control_sd15_shapes() -> dict[str, tuple[int, ...]]:
    import torch

    from modelkiln.sources.seed import stored_shapes
    from support import miniatures, originals

    def tensors_of(part: str) -> dict:
        shapes = stored_shapes(miniatures.SD1_SINGLE_FILE[part])
        return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}

    tensors = originals.whole("sd1", tensors_of, miniatures.SD1_SINGLE_FILE)
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

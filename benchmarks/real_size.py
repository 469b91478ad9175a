"""Takes each published network to a TensorRT-RTX plan at its default sizes, from a file whose data is holes.

Usage: python benchmarks/real_size.py SCRATCH [--export-up-to GB] [NAME…]
"""

import argparse
import os
import shutil
from pathlib import Path

import checkpoints
import descriptions
from measure import Cost, measure
from project import BIN, manifest_of, step_alone
from scale import IS_MINIATURE, scratch_folder

# Each is a published model and one of its components.
CASES = {
    "Z-Image": ("z-image", "transformer"),
    "Wan 2.1 1.3B": ("wan21-t2v-1.3b", "transformer"),
    "Wan 2.2 5B": ("wan22-ti2v-5b", "transformer"),
    "Wan 2.2 A14B": ("wan22-t2v-a14b", "transformer"),
    "Wan 2.2 A14B from a picture": ("wan22-i2v-a14b", "transformer_2"),
    "Qwen-Image": ("qwen-image", "transformer"),
    "Qwen-Image-Edit": ("qwen-image-edit-plus", "transformer"),
    "FLUX.2 dev": ("flux2-dev", "transformer"),
    "FLUX.2 klein 4B": ("flux2-klein-4b", "transformer"),
    "FLUX.2 klein 9B": ("flux2-klein-9b", "transformer"),
    "FLUX.1 Kontext": ("flux1-kontext-dev", "transformer"),
    "FLUX.1 Fill": ("flux1-fill-dev", "transformer"),
    "SD 3.5 Medium": ("sd35-medium", "transformer"),
    "SD 3.5 Large": ("sd35-large", "transformer"),
    "Qwen3 4B": ("z-image", "text_encoder"),
    "UMT5": ("wan21-t2v-1.3b", "text_encoder"),
    "Qwen2.5-VL": ("qwen-image", "text_encoder"),
    "Its vision tower": ("qwen-image-edit-plus", "vision_encoder"),
    "Mistral Small": ("flux2-dev", "text_encoder"),
    "Wan 2.1's VAE decoder": ("wan21-t2v-1.3b", "vae_decoder"),
    "Wan 2.2's VAE decoder": ("wan22-ti2v-5b", "vae_decoder"),
    "Wan 2.1's VAE encoder": ("wan22-i2v-a14b", "vae_encoder"),
    "Qwen-Image's VAE decoder": ("qwen-image", "vae_decoder"),
}
EMBEDDED = "Wan 2.1 1.3B"
_PARTS = {"vision_encoder": "text_encoder", "vae_decoder": "vae", "vae_encoder": "vae"}


def write_model(published: str, part: str, folder: Path) -> int:
    """Writes the pipeline's index, with this part and the VAE, whose config the others' sizes depend on."""
    size = checkpoints.sparse_part(f"{published}/{part}", folder / part)
    if part != "vae":
        checkpoints.sparse_part(f"{published}/vae", folder / "vae")
    shutil.copy(descriptions.folder_of(published) / "model_index.json", folder)
    return size


def _stats(folder: Path, pattern: str) -> dict:
    return manifest_of(next(folder.glob(pattern)))["stats"]


def _row(name: str, size: int, costs: list[Cost | None], folder: Path, pattern: str) -> None:
    plan = _stats(folder, pattern)
    attention = _stats(folder, "model.opt.onnx")["operators"].get("Softmax", 0)
    figures = [f"{plan['fused_attention']} of {attention}", f"{plan['activation_bytes'] / 1e9:.1f} GB"]
    cells = [name, f"{size / 1e9:.1f} GB", *(cost.cell() if cost else "" for cost in costs), *figures]
    print(f"| {' | '.join(cells)} |", flush=True)


def run(name: str, project: Path, export_up_to: float) -> None:
    published, component = CASES[name]
    size = write_model(published, _PARTS.get(component, component), project / "model")
    settings = "source = 'model'\nbackend = 'tensorrt-rtx'\ntarget = 'sm89'\nruntime_weights = true\n"
    if IS_MINIATURE and published.startswith("flux2") and component == "text_encoder":
        settings += "text_encoder_out_layers = [1, 2]\n"  # The miniature lacks the usual ones.
    (project / "modelkiln.toml").write_text(settings, encoding="utf-8")
    precision = "fp32" if published.startswith("wan") and "vae" in component else "bf16"
    artifact = f"{component}_{precision}"
    folder = project / "artifacts" / "default" / artifact

    def build(*words: str) -> Cost:
        return measure([BIN / "modelkiln", *words], project, sync=False)

    build("plan", f"trace:{artifact}")  # It asks the libraries for their defaults, once for each version.
    traced = build(f"trace:{artifact}")
    assert _stats(folder, "model.onnx")["tracer"] == "recorder"
    optimized, compiled = (step_alone(f"{stage}:{artifact}", project) for stage in ("optimize", "compile"))
    fits = size <= min(export_up_to * 1e9, shutil.disk_usage(project).free - 5e9)
    exported = build(f"export:{artifact}") if fits else None
    _row(name, size, [traced, optimized, compiled, exported], folder, "*/*_rw*.plan")
    if name == EMBEDDED:
        traced, exported, optimized, compiled = [
            build(f"{stage}:{artifact}", "runtime_weights=false")
            for stage in ("trace", "export", "optimize", "compile")
        ]
        _row(f"{name}, embedded", size, [traced, optimized, compiled, exported], folder, "*/*_bf16.plan")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--export-up-to", type=float, default=float("inf"), metavar="GB")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    arguments = parser.parse_intermixed_args()
    print("| Network | Weights | `trace` | `optimize` | `compile` | `export` | Fused attention | Activations |")
    print("|---" * 8 + "|")
    project = scratch_folder(arguments.scratch) / "real-size"
    os.environ["MODELKILN_CACHE_DIR"] = str(project / "cache")
    for name in arguments.names or CASES:
        project.mkdir()
        try:
            run(name, project, arguments.export_up_to)
        finally:
            shutil.rmtree(project)

"""Observes a pipeline of no family at real size, from sparse files, and compiles its denoiser with runtime weights.

    python benchmarks/observing.py SCRATCH_FOLDER

The pipeline is Krea 2, with diffusers' default configs and a text encoder the size of Qwen3-VL 4B.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import checkpoints
from measure import Cost, measure, medians
from modelkiln.models.files import class_in
from modelkiln.models.library import LibraryArchitecture
from project import BIN, manifest_of
from real_size import STEP_ALONE
from scale import scratch_folder, sized
from support import any_pipelines
from support import miniature_transformers as newer

_TEXT = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "head_dim": 128}
_TEXT |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_TEXT["rope_scaling"] = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
REAL = {
    "text_encoder": {"architectures": ["Qwen3VLModel"], "text_config": _TEXT, "vision_config": _VISION},
    "transformer": {"_class_name": "Krea2Transformer2DModel"},
    "vae": {"_class_name": "AutoencoderKLQwenImage"},
}
SMALL = any_pipelines.MINIATURES["krea2"]


def write_model(folder: Path) -> int:
    """Returns the number of its parameters."""
    index, size = {"_class_name": "Krea2Pipeline", **sized({}, SMALL.options)}, 0
    for part in REAL:
        config = sized(REAL, SMALL.parts)[part]
        index[part] = ["diffusers" if "_class_name" in config else "transformers", class_in(config)]
        tensors = LibraryArchitecture.of(*index[part]).without_weights(config).state_dict()
        size += checkpoints.write_sparse(config, {name: one.shape for name, one in tensors.items()}, folder / part)
    index |= {"tokenizer": newer.write_tokenizer(folder / "tokenizer")}
    index |= {"scheduler": ["diffusers", SMALL.parts["scheduler"]["_class_name"]]}
    (folder / "scheduler").mkdir()
    (folder / "scheduler" / "scheduler_config.json").write_text(json.dumps(SMALL.parts["scheduler"]), encoding="utf-8")
    (folder / "model_index.json").write_text(json.dumps(index), encoding="utf-8")
    return size // 2


def report(case: str, cost: Cost, remark: str = "") -> None:
    print(f"| {case} | {cost.seconds:.1f} s | {cost.memory / 1e6:,.0f} MB | {remark} |", flush=True)


def main(project: Path) -> None:
    parameters, side = write_model(project / "model"), sized(1024, 32)
    settings = "backend = 'tensorrt-rtx'\ntarget = 'sm89'\nruntime_weights = true\n"
    (project / "modelkiln.toml").write_text(
        f"source = 'model'\nheight = {side}\nwidth = {side}\n{settings}", encoding="utf-8"
    )
    (project / "family.toml").write_text(settings, encoding="utf-8")

    def run(*words: str) -> Cost:
        return measure([BIN / "modelkiln", *words], project, sync=False)

    report("Observing", run("plan", "trace:transformer_bf16"), f"{parameters / 1e9:.1f} billion parameters")
    for component in ("transformer", "text_encoder", "vae_decoder"):
        artifact = f"{component}_bf16"
        report(f"`trace:{artifact}`", run(f"trace:{artifact}"))
        for stage in ("optimize", "compile"):
            cost = measure([sys.executable, "-c", STEP_ALONE, f"{stage}:{artifact}"], project, sync=False)
        folder = project / "artifacts" / "default" / artifact
        attention = manifest_of(folder / "model.opt.onnx")["stats"]["operators"].get("Softmax", 0)
        fused = manifest_of(next(folder.glob("*/*.plan")))["stats"]["fused_attention"]
        report(f"`compile:{artifact}`", cost, f"{fused} of {attention} attentions fused")
    run("trace:unet_bf16", "config=family.toml", "artifacts=family")
    observed, family = medians(
        15,
        lambda: run("trace:transformer_bf16"),
        lambda: run("trace:unet_bf16", "config=family.toml", "artifacts=family"),
    )
    report("Nothing to do", observed, f"{observed.seconds / family.seconds:.2f}× a model of a family")


if __name__ == "__main__":
    (folder := scratch_folder(sys.argv[1]) / "observing").mkdir()
    os.environ["MODELKILN_CACHE_DIR"] = str(folder / "cache")
    try:
        main(folder)
    finally:
        shutil.rmtree(folder)

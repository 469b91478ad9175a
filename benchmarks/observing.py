"""Takes the families that are built by observing to TensorRT-RTX plans at real size, from sparse files.

Usage: python benchmarks/observing.py SCRATCH_FOLDER [--all-networks] [NAME…]
"""

import argparse
import os
import shutil
from pathlib import Path

import checkpoints
from measure import Cost, measure, medians
from modelkiln.models.files import class_in
from modelkiln.models.library import LibraryArchitecture
from observed_configs import MODELS, SETTINGS
from project import BIN, manifest_of, step_alone, toml_of
from scale import scratch_folder
from support.observed_families import write_index

_BUILD = {"backend": "tensorrt-rtx", "target": "sm89", "runtime_weights": True}


def write_model(name: str, folder: Path) -> int:
    """Returns the number of its denoiser's parameters."""
    write_index(folder, MODELS[name])
    sizes = {}
    for part, config in MODELS[name].parts.items():
        if not part.endswith("scheduler"):
            library = "diffusers" if "_class_name" in config else "transformers"
            tensors = LibraryArchitecture.of(library, class_in(config)).without_weights(config).state_dict()
            sizes[part] = checkpoints.write_sparse(
                config, {key: one.shape for key, one in tensors.items()}, folder / part
            )
    return sizes["transformer"] // 2


def report(name: str, project: Path, has_all_networks: bool) -> None:
    parameters = write_model(name, project / "model")
    (project / "modelkiln.toml").write_text(toml_of({"source": "model", **SETTINGS[name], **_BUILD}), encoding="utf-8")

    def run(*words: str) -> Cost:
        return measure([BIN / "modelkiln", *words], project, sync=False)

    observing = run("plan", "trace:transformer_bf16")
    print(f"| {name}, {parameters / 1e9:.1f} B | observing | {observing.cell()} | | |", flush=True)
    artifacts = ["transformer_bf16"]
    if has_all_networks:
        artifacts += ["text_encoder_bf16", "vae_decoder_bf16"]
        more = {"connectors": "connectors_bf16", "audio_vae": "audio_vae_decoder_fp32", "vocoder": "vocoder_fp32"}
        artifacts += [artifact for part, artifact in more.items() if part in MODELS[name].parts]
    for artifact in artifacts:
        tracing = run(f"trace:{artifact}")
        step_alone(f"optimize:{artifact}", project)
        compiling = step_alone(f"compile:{artifact}", project)
        folder = project / "artifacts" / "default" / artifact
        attention = sum(
            manifest_of(graph)["stats"]["operators"].get("Softmax", 0) for graph in folder.glob("*.opt*.onnx")
        )
        fused = sum(manifest_of(plan)["stats"]["fused_attention"] for plan in folder.glob("*/*.plan"))
        print(f"| | `{artifact}` | {tracing.cell()} | {compiling.cell()} | {fused} of {attention} |", flush=True)


def report_idle(project: Path) -> None:
    """Compares a build that has nothing to do with one of a family that is written by hand."""
    (project / "family.toml").write_text(toml_of(_BUILD), encoding="utf-8")
    commands = ["trace:transformer_bf16"], ["trace:unet_bf16", "config=family.toml", "artifacts=family"]
    runs = [lambda words=words: measure([BIN / "modelkiln", *words], project, sync=False) for words in commands]
    runs[1]()
    observed, family = medians(15, *runs)
    print(
        f"A build with nothing to do takes {observed.seconds / family.seconds:.2f}× as long as one of a written family."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("scratch")
    parser.add_argument("--all-networks", action="store_true")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    arguments = parser.parse_intermixed_args()
    top = scratch_folder(arguments.scratch) / "observing"
    os.environ["MODELKILN_CACHE_DIR"] = str(top / "cache")
    try:
        for name in arguments.names or MODELS:
            (folder := top / name).mkdir(parents=True)
            report(name, folder, arguments.all_networks)
        report_idle(folder)
    finally:
        shutil.rmtree(top)

"""Draws with a model's own pipeline, and writes down how large the inputs of a denoiser's layers get."""

import math

from modelkiln import installed
from modelkiln.backends.machines import HERE
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Step
from modelkiln.errors import KilnError
from modelkiln.stages import versions
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.denoising import CODE, PipelineRuns
from modelkiln.stages.weights import layout_of
from modelkiln.store.layout import CALIBRATION

_BASE_MEMORY = 2_000_000_000


def calibration_runs(checkpoint: Artifact) -> PipelineRuns:
    if reused := checkpoint.build.calibration:
        raise KilnError(f"calibration names {reused}, which is used in place of a new one. Remove that setting.")
    try:
        return PipelineRuns(checkpoint.owner.in_float(checkpoint.component))
    except KilnError as error:
        raise KilnError(f"Cannot calibrate {checkpoint.component}: {error}") from None


def calibrate(checkpoint: Artifact) -> Step:
    runs, folder = checkpoint.get(calibration_runs), checkpoint.folder
    networks = [checkpoint.owner.in_float(checkpoint.component), *runs.others]

    def action(scan: Scan) -> Action:
        request, libraries = runs.request(scan), installed.versions("torch", "diffusers", "transformers")
        version = versions.of((*CODE, "quantize/calibrate.py"), *(each.spec.module.network for each in networks))
        values = sum(math.prod(place.shape) for each in networks for place in layout_of(each, scan).places)
        gpu = next((gpu.identity for gpu in (*HERE.nvidia_gpus(), *HERE.amd_gpus())), None)
        return Action("calibrate", version, request, libraries, Resources(_BASE_MEMORY + 4 * values, gpu=gpu))

    return Step("calibrate", folder, [folder / CALIBRATION], action, runs.needs, runs.sources, shared_as="graph")

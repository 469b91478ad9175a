"""Draws with a model's own pipeline, and writes down how large the inputs of a denoiser's layers get."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln import installed
from modelkiln.backends.devices import HERE
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.errors import KilnError
from modelkiln.stages import CALIBRATE, Stage, versions
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.weights import layout_of
from modelkiln.store.layout import CALIBRATION

if TYPE_CHECKING:
    from modelkiln.quantize.denoising import Denoising

_BASE_MEMORY = 2_000_000_000


def calibrate(component: Artifact) -> Step:
    # A build that quantizes nothing is spared this import.
    from modelkiln.stages.denoising import CODE, PipelineRuns

    if reused := component.build.calibration:
        raise KilnError(f"calibration names {reused}, which is used in place of a new one. Remove that setting.")
    in_float, folder = component.context.in_float(component.name), component.folder
    try:
        runs = PipelineRuns(in_float)
    except KilnError as error:
        raise KilnError(f"Cannot calibrate {component.name}: {error}") from None
    networks = [in_float, *runs.others]

    def action(scan: Scan) -> Action:
        request, libraries = runs.request(scan), installed.versions("torch", "diffusers", "transformers")
        version = versions.of((*CODE, "quantize/calibrate.py"), *(network.spec.module.network for network in networks))
        values = sum(math.prod(region.shape) for network in networks for region in layout_of(network, scan).regions)
        gpu = next((gpu.identity for gpu in (*HERE.nvidia_gpus(), *HERE.amd_gpus())), None)
        return Action(__name__, version, request, libraries, Resources(_BASE_MEMORY + 4 * values, gpu=gpu))

    outputs = [folder / CALIBRATION]
    return Step(CALIBRATE, folder, outputs, action, runs.needs, runs.sources, after=runs.checkpoints, shared_as="graph")


def run(request: "Denoising", folder: Path) -> Stats:
    from modelkiln.quantize.calibrate import write_calibration

    return write_calibration(request, folder / CALIBRATION)


STAGE = Stage(CALIBRATE, ["component"], calibrate)

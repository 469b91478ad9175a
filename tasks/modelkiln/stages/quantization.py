"""Decides which layers of an artifact are quantized, and where the ranges of their inputs come from."""

from pathlib import Path
from typing import Literal

from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.quantize import ranges
from modelkiln.quantize.layout import QuantizeRequest
from modelkiln.quantize.schemes import schemes
from modelkiln.stages.artifact import Artifact
from modelkiln.store.layout import CALIBRATION
from modelkiln.weights.expression import Tensor

Origin = Literal["calibrated", "reused", "the checkpoint's own"]


def origin_of_ranges(artifact: Artifact) -> Origin | None:
    if not artifact.quantization or not schemes()[artifact.quantization].has_activations:
        return None
    if artifact.build.calibration:
        return "reused"
    if artifact.quantization == "fp8" and not artifact.build.calibration_prompts:
        model, spec = artifact.model, artifact.spec
        # Anything that changes the weights or joins them changes the activations too.
        parts = model.parts_of(spec)
        if len(parts) == 1 and not model.loras(spec.part) and ranges.carries_input_scales(parts[0]):
            return "the checkpoint's own"
    return "calibrated"


def own_scales(artifact: Artifact) -> dict[str, Tensor]:
    return ranges.input_scales(artifact.model.part(artifact.spec.part), artifact.model.contents(artifact.spec).named)


def reused_file(artifact: Artifact) -> Path:
    """Returns the file that `calibration` names, which may be given by its component's or its model's folder."""
    given = artifact.build.calibration
    assert given
    places = (given, given / CALIBRATION, given / artifact.component / CALIBRATION)
    if found := next(filter(Path.is_file, places), None):
        return found
    raise KilnError(
        f"calibration names {given}, where there is none for {artifact.component}. Name the {CALIBRATION} that "
        f"calibrate:{artifact.component} wrote, or its model's folder."
    )


def quantize_request(artifact: Artifact) -> QuantizeRequest:
    way = find_network(artifact.spec.module.network).quantizing
    assert way and artifact.quantization
    origin, kept = artifact.get(origin_of_ranges), list(way.keep_float)
    kept += way.keep_float_with_activations(artifact.spec.full_config) if origin else []
    only = sorted(own_scales(artifact)) if origin == "the checkpoint's own" else None
    return QuantizeRequest(artifact.quantization, sorted(artifact.build.keep_float), kept, only)

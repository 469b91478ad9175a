"""Decides which layers of an artifact are quantized, and where the ranges of their inputs come from."""

from pathlib import Path
from typing import Literal

from modelkiln.checking.comparison import TOLERANCES
from modelkiln.errors import KilnError
from modelkiln.quantize import ranges
from modelkiln.quantize.expressions import Quantize, plugin_code
from modelkiln.quantize.layout import Layout, QuantizeRequest
from modelkiln.quantize.schemes import schemes
from modelkiln.stages.artifact import Artifact
from modelkiln.store.layout import CALIBRATION
from modelkiln.weights.recipe import WeightStep


def origin_of_ranges(artifact: Artifact) -> Literal["calibrated", "reused", "the checkpoint's own"] | None:
    if not artifact.quantization or not (scheme := schemes()[artifact.quantization]).needs_calibration:
        return None
    if artifact.build.calibration:
        return "reused"
    if scheme.takes_checkpoint_scales and not artifact.build.calibration_prompts:
        model, spec = artifact.model, artifact.spec
        # Anything that changes the weights or joins them changes the activations too.
        parts = model.parts_of(spec)
        if len(parts) == 1 and not model.loras(spec.part) and ranges.carries_input_scales(parts[0]):
            return "the checkpoint's own"
    return "calibrated"


def reused_file(artifact: Artifact) -> Path:
    """Returns the file that `calibration` names, which may be given by its component's or its model's folder."""
    given = artifact.build.calibration
    assert given
    candidates = (given, given / CALIBRATION, given / artifact.component / CALIBRATION)
    if found := next(filter(Path.is_file, candidates), None):
        return found
    raise KilnError(
        f"calibration names {given}, where there is none for {artifact.component}. Name the {CALIBRATION} that "
        f"calibrate:{artifact.component} wrote, or its model's folder."
    )


def tolerance_of(artifact: Artifact) -> float:
    """Returns how far a quantized artifact may be from its float model."""
    return artifact.build.tolerance or round(schemes()[artifact.suffix].tolerance + TOLERANCES[artifact.precision], 2)


def quantize_request(artifact: Artifact) -> QuantizeRequest:
    model, spec, scheme = artifact.model, artifact.spec, schemes()[artifact.suffix]
    way = artifact.network.quantizing
    assert way
    kept, only = list(way.keep_float), None
    if scheme.spares_outer_blocks:
        kept += way.keep_float_with_activations(spec.full_config)
    if artifact.get(origin_of_ranges) == "the checkpoint's own":
        only = sorted(ranges.input_scales(model.part(spec.part), model.contents(spec).named))
    return QuantizeRequest(scheme.name, sorted(artifact.build.keep_float), kept, only, plugin_code(scheme))


def weight_steps(artifact: Artifact, layout: Layout, calibration: Path | None = None) -> list[WeightStep]:
    """Returns the steps that quantize an artifact's float weights."""
    scheme = schemes()[artifact.suffix]
    quantize = Quantize(layout, plugin_code(scheme))
    if not scheme.needs_calibration:
        return [quantize]
    source = calibration or artifact.model.part(artifact.spec.part)
    return [ranges.AddGains(layout, scheme.name, source, artifact.network.architecture.name), quantize]

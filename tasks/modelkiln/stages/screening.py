"""Refuses to export in four bits a text encoder or a user's module that they would spoil.

Four bits spoil some trained encoders and hardly touch others, and only running one tells which.
"""

import math
from pathlib import Path
from typing import NamedTuple

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.errors import KilnError
from modelkiln.models.spec import ModuleSpec
from modelkiln.quantize.layout import Layout
from modelkiln.quantize.schemes import schemes
from modelkiln.stages import versions
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.quantization import tolerance_of
from modelkiln.stages.trace import trace
from modelkiln.stages.weights import float_recipe
from modelkiln.store.keys import File, Flat, Unkeyed
from modelkiln.store.layout import LAYOUT
from modelkiln.util import progress
from modelkiln.weights.export import ExportRequest
from modelkiln.weights.summary import Tensors

_CODE = ("stages/screening.py", "quantize/**/*.py", "checking/compare.py", "runtime/examples.py")
_RESOURCES = Resources(4_000_000_000)
_GRAIN = 0.05


class ScreeningRequest(NamedTuple):
    module: ModuleSpec
    sizes: Flat[int]
    layout: File
    floats: Tensors
    slots: Tensors
    tolerance: float
    component: Unkeyed[str]
    quantization: Unkeyed[str]


def screened(artifact: Artifact, export: Step) -> Step:
    """Returns a quantized artifact's `export`, with the check if it needs one."""
    way = artifact.network.quantizing
    if not schemes()[artifact.suffix].has_four_bits or (way and way.is_denoiser):
        return export
    spec, tolerance = artifact.spec, tolerance_of(artifact)

    def check(scan: Scan) -> Action:
        exporting = export.action(scan).request
        assert isinstance(exporting, ExportRequest)
        sizes = Flat({axis: size.opt for axis, size in spec.sizes.items()})
        layout, floats = scan.output(artifact.get(trace), LAYOUT), float_recipe(artifact, scan).tensors()
        names = Unkeyed(artifact.component), Unkeyed(artifact.suffix)
        module = spec.module._replace(config=spec.full_config)
        request = ScreeningRequest(module, sizes, layout, floats, exporting.tensors, tolerance, *names)
        libraries = installed.versions("torch", *artifact.network.architecture.libraries)
        return Action(__name__, versions.of(_CODE, spec.module.network), request, libraries, _RESOURCES)

    return export._replace(check=check, checked_for=f"tolerance = {tolerance:g}")


def run(request: ScreeningRequest, folder: Path) -> Stats:
    from modelkiln.checking import compare
    from modelkiln.quantize import screening
    from modelkiln.runtime.examples import example_inputs

    module, component = request.module, request.component.value
    inputs, layout = example_inputs(module, request.sizes), Layout(request.layout.path.read_bytes())
    progress.phase("measuring the error of four bits")
    expected = screening.in_float(module, request.floats.by_name, inputs)
    results = screening.quantized(module, layout, request.slots.by_name, inputs)
    verdict = compare.judged([results], [expected], request.tolerance)
    if verdict["result"] == "failed":
        enough = _GRAIN * math.ceil(compare.error_in(verdict) / _GRAIN + 1)
        raise KilnError(
            f"In {request.quantization.value}, {component} would be too far from its float model: {verdict['why']}. "
            f"Build {component}_w8 or {component}_w8a8, or accept that error with tolerance = {enough:g} under "
            f"[components.{component}]."
        )
    return {}

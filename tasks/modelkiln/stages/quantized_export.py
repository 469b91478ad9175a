"""Turns the step that exports float weights into one that quantizes them on their way."""

from collections.abc import Callable

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Step
from modelkiln.errors import Pending
from modelkiln.models import find_network
from modelkiln.quantize import ranges
from modelkiln.quantize.expressions import gains, slots_of
from modelkiln.requests import ExportRequest
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.calibrate import calibrate
from modelkiln.stages.quantization import origin_of_ranges, own_scales, reused_file
from modelkiln.stages.trace import trace
from modelkiln.stages.weights import Change, layout_of, tensors_of
from modelkiln.store import code, digests
from modelkiln.store.keys import Flat
from modelkiln.store.layout import LAYOUT
from modelkiln.weights.expression import Tensor

_CODE = ("quantize/expressions.py", "quantize/ranges.py", "quantize/layout.py")


def quantizing(artifact: Artifact, plain: Step, as_action: Callable[[ExportRequest], Action]) -> Step:
    origin, class_name = artifact.get(origin_of_ranges), find_network(artifact.spec.module.network).architecture.name
    earlier = [artifact.owner.checkpoints[artifact.component].get(calibrate)] if origin == "calibrated" else []
    reused = [reused_file(artifact)] if origin == "reused" else []
    files = [*reused, *(step.outputs[0] for step in earlier)]

    def action(scan: Scan) -> Action:
        quantized = layout_of(artifact, scan).quantized
        for step in earlier:
            if (file := scan.output(step)).digest != (file.path.is_file() and digests.of_file(file.path)):
                raise Pending(f"{step.stage} must run first: {file.path.name} is missing or was changed")

        def apply(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            if origin:
                found = (
                    ranges.in_calibration(files[0], class_name)
                    if files
                    else ranges.of_input_scales(own_scales(artifact))
                )
                tensors |= gains(quantized, found)
            return tensors | {name: slot for each in quantized.layers for name, slot in slots_of(each, tensors).items()}

        tensors = tensors_of(artifact, scan, Change(code.digest(*_CODE), apply, files))
        said = Flat[str]({"calibration": origin} if origin else {})
        return as_action(ExportRequest(scan.output(artifact.get(trace), LAYOUT), tensors, said))

    return plain._replace(action=action, needs=[*plain.needs, *earlier], sources=[*plain.sources, *reused])

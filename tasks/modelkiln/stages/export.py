"""Streams a component's weights from its checkpoint into weights.pb, in the layout that `trace` defined."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.errors import Pending
from modelkiln.models import find_network
from modelkiln.stages import NETWORKS, Stage
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.calibrate import calibrate
from modelkiln.stages.checkpoint import checkpoint
from modelkiln.stages.trace import trace
from modelkiln.stages.weights import Change, layout_of, lora_files, tensors_of
from modelkiln.store import code, digests
from modelkiln.store.keys import File, Flat
from modelkiln.store.layout import LAYOUT, WEIGHTS, total_size
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.weights.expression import Tensor
from modelkiln.weights.summary import Tensors

VERSION = 1
"""Raise it whenever the same request would give another weights.pb. A test checks that."""
# The worker has threads of its own, and a product's last bit may depend on how it is divided.
_RESOURCES = Resources(300_000_000, dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"))


class ExportRequest(NamedTuple):
    layout: File
    tensors: Tensors
    calibration: Flat[str] = Flat()
    """It says where the ranges of quantized activations came from."""


def _quantizing(artifact: Artifact, scan: Scan, calibrations: Sequence[Step], reused: Sequence[Path]) -> Change:
    """Returns the change that quantizes an artifact's float weights, given at most one source of ranges."""
    from modelkiln.quantize import ranges
    from modelkiln.quantize.expressions import gains, slots_of
    from modelkiln.stages.quantization import origin_of_ranges, own_scales

    quantized, files = layout_of(artifact, scan).quantized, [*reused, *(step.outputs[0] for step in calibrations)]
    for step in calibrations:
        file = scan.output(step)
        if not file.path.is_file() or digests.of_file(file.path) != file.digest:
            raise Pending(f"{step.stage} must run first: {file.path.name} is missing or was changed")

    def apply(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if files:
            class_name = find_network(artifact.spec.module.network).architecture.name
            tensors |= gains(quantized, ranges.in_calibration(files[0], class_name))
        elif artifact.get(origin_of_ranges):
            tensors |= gains(quantized, ranges.of_input_scales(own_scales(artifact)))
        return tensors | {name: slot for layer in quantized.layers for name, slot in slots_of(layer, tensors).items()}

    return Change(code.digest("quantize/expressions.py", "quantize/ranges.py", "quantize/layout.py"), apply, files)


def export(artifact: Artifact) -> Step:
    model, spec, traced = artifact.model, artifact.spec, artifact.get(trace)
    component = artifact.context.artifact(artifact.component)
    origin, calibrations, reused = None, [], []
    if artifact.quantization:
        # A build that quantizes nothing is spared this import.
        from modelkiln.stages import quantization

        origin = artifact.get(quantization.origin_of_ranges)
        calibrations = [component.get(calibrate)] if origin == "calibrated" else []
        reused = [quantization.reused_file(artifact)] if origin == "reused" else []

    def action(scan: Scan) -> Action:
        change = _quantizing(artifact, scan, calibrations, reused) if artifact.quantization else None
        tensors = tensors_of(artifact, scan, change)
        request = ExportRequest(scan.output(traced, LAYOUT), tensors, Flat({"calibration": origin} if origin else {}))
        return Action(__name__, VERSION, request, resources=_RESOURCES)

    def disk(scan: Scan) -> int:
        try:
            return total_size(layout_of(artifact, scan).regions)
        except Pending:
            # Before the first trace, the tensors that the graph will not use cannot be told from the others.
            size = 1 if artifact.quantization else PRECISIONS[artifact.precision].size
            return size * sum(math.prod(tensor.shape) for tensor in model.tensors(spec).by_name.values())

    return Step(
        "export",
        artifact.folder,
        [artifact.folder / WEIGHTS],
        action,
        needs=[traced, *calibrations],
        after=[component.get(checkpoint)],
        sources=[*model.files_of(spec), *lora_files(artifact), *reused],
        disk=disk,
        # The onnx library refuses a data file that has a second hard link.
        reuse="copy",
    )


def run(request: ExportRequest, folder: Path) -> Stats:
    from modelkiln.weights.write import write_weights

    return write_weights(request.layout.path, request.tensors.by_name, folder)


STAGE = Stage("export", NETWORKS, export)

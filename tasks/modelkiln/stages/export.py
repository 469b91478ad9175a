"""Streams a component's weights from its checkpoint into weights.pb, in the layout that `trace` defined."""

import math
from pathlib import Path

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Step
from modelkiln.errors import Pending
from modelkiln.stages import NETWORKS, Stage, provenance
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.calibrate import calibrate
from modelkiln.stages.checkpoint import checkpoint
from modelkiln.stages.trace import trace
from modelkiln.stages.weights import float_recipe, layout_of, weight_files
from modelkiln.store import digests
from modelkiln.store.keys import Flat
from modelkiln.store.layout import LAYOUT, WEIGHTS, total_size
from modelkiln.util.dtypes import PRECISIONS
from modelkiln.weights.export import ExportRequest

VERSION = 1
"""Raise it whenever the same request would give another weights.pb. A test checks that."""
# The worker has threads of its own, and a product's last bit may depend on how it is divided.
RESOURCES = Resources(300_000_000, dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"))


def _unchanged_output(step: Step, scan: Scan) -> Path:
    file = scan.output(step)
    if not file.path.is_file() or digests.of_file(file.path) != file.digest:
        raise Pending(f"{step.stage} must run first: {file.path.name} is missing or was changed")
    return file.path


def export(artifact: Artifact) -> Step:
    model, spec, traced = artifact.model, artifact.spec, artifact.get(trace)
    component = artifact.context.artifact(artifact.component)
    # A missing LoRA is found first, as the calibration would only add words to that message.
    sources = weight_files(artifact)
    origin, calibrations, reused = None, [], []
    if artifact.quantization:
        # A build that quantizes nothing is spared this import.
        from modelkiln.stages import quantization

        origin = artifact.get(quantization.origin_of_ranges)
        calibrations = [component.get(calibrate)] if origin == "calibrated" else []
        reused = [quantization.reused_file(artifact)] if origin == "reused" else []

    def action(scan: Scan) -> Action:
        recipe = float_recipe(artifact, scan)
        if artifact.quantization:
            files = reused or [_unchanged_output(step, scan) for step in calibrations]
            recipe = recipe.then(*quantization.weight_steps(artifact, layout_of(artifact, scan), *files))
        said = Flat[str]({"calibration": origin} if origin else {})
        request = ExportRequest(scan.output(traced, LAYOUT), recipe.tensors(), said)
        return Action(ExportRequest.__module__, VERSION, request, resources=RESOURCES)

    def disk(scan: Scan) -> int:
        try:
            return total_size(layout_of(artifact, scan).regions)
        except Pending:
            # Before the first trace, the tensors that the graph will not use cannot be told from the others.
            size = 1 if artifact.quantization else PRECISIONS[artifact.precision].size
            return size * sum(math.prod(tensor.shape) for tensor in model.tensors(spec).by_name.values())

    outputs, needs, after = [artifact.folder / WEIGHTS], [traced, *calibrations], [component.get(checkpoint)]
    # The onnx library refuses a data file that has a second hard link.
    step = Step("export", artifact.folder, outputs, action, needs, sources + reused, after, disk=disk, reuse="copy")
    step = step._replace(provenance=lambda _: {"weights_from": provenance.of_weights(artifact)})
    if not artifact.quantization:
        return step
    from modelkiln.stages.screening import screened

    return screened(artifact, step)


STAGE = Stage("export", NETWORKS, export)

"""Streams a component's weights from its checkpoint into weights.pb, in the layout that `trace` defined."""

import math

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Step
from modelkiln.errors import Pending
from modelkiln.requests import ExportRequest
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.trace import trace
from modelkiln.stages.weights import layout_of, lora_files, tensors_of
from modelkiln.store.layout import LAYOUT, WEIGHTS, total_size
from modelkiln.util.dtypes import PRECISIONS

VERSION = 1
"""Raise it whenever the same request would give another weights.pb. tests/builds/test_versions.py checks that."""
# The worker has threads of its own, and a product's last bit may depend on how it is divided.
_RESOURCES = Resources(300_000_000, dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"))


def export(artifact: Artifact) -> Step:
    model, spec, traced = artifact.model, artifact.spec, artifact.get(trace)

    def action(scan: Scan) -> Action:
        request = ExportRequest(scan.output(traced, LAYOUT), tensors_of(artifact, scan))
        return Action("weights", VERSION, request, resources=_RESOURCES)

    def disk(scan: Scan) -> int:
        try:
            return total_size(layout_of(artifact, scan).places)
        except Pending:
            # Before the first trace, the tensors that the graph will not use cannot be told from the others.
            size = 1 if artifact.quantization else PRECISIONS[artifact.precision].size
            return size * sum(math.prod(each.shape) for each in model.tensors(spec).by_name.values())

    sources, outputs = model.files_of(spec) + lora_files(artifact), [artifact.folder / WEIGHTS]
    # The onnx library refuses a data file that has a second hard link.
    step = Step("export", artifact.folder, outputs, action, [traced], sources, disk=disk, reuse="copy")
    if not artifact.quantization:
        return step
    # A build that quantizes nothing is spared this import.
    from modelkiln.stages.quantized_export import quantizing

    return quantizing(artifact, step, lambda request: Action("weights", VERSION, request, resources=_RESOURCES))

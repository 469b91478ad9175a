"""Streams a component's weights from its checkpoint into weights.pb, in the layout that `trace` defined."""

import json
import math
from collections.abc import Mapping, Sequence

from modelkiln.builder.action import Action, Resources, Step
from modelkiln.builder.scan import Scan
from modelkiln.checkpoints.loras import Lora
from modelkiln.checkpoints.parts import Contents, Selection
from modelkiln.checkpoints.selection import select
from modelkiln.checkpoints.tensors import Tensor
from modelkiln.dtypes import PRECISIONS
from modelkiln.errors import KilnError, Pending
from modelkiln.models import find_network
from modelkiln.requests import ExportRequest
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.trace import trace
from modelkiln.store import code
from modelkiln.store.layout import LAYOUT, WEIGHTS, Place, parse_layout, places, total_size

VERSION = 1
"""Raise it whenever the same request would give another weights.pb. tests/test_versions.py checks that."""
# The worker has threads of its own, and a product's last bit may depend on how it is divided.
_RESOURCES = Resources(300_000_000, dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
# By digest, since the models of one architecture share theirs.
_layouts: dict[str, list[Place]] = {}


def _places(traced: Step, scan: Scan) -> list[Place]:
    if (digest := scan.output(traced, LAYOUT).digest) not in _layouts:
        _layouts[digest] = places(parse_layout(json.loads(scan.content(traced, LAYOUT))))
    return _layouts[digest]


def host_places(artifact: Artifact, scan: Scan) -> list[Place]:
    """Returns where in weights.pb the tensors lie that a pipeline computes with itself."""
    names = find_network(artifact.spec.module.network).host_weights
    return [place for place in _places(artifact.get(trace), scan) if place.name in names] if names else []


def with_loras(loras: Sequence[Lora], part: str, original: Contents) -> dict[str, Tensor]:
    """Returns each tensor of a part that these LoRAs change."""
    changed: dict[str, Tensor] = {}
    for lora in loras:
        fellows = (each for each in loras if each.settings == lora.settings)
        if lora.settings.text_scale is not None and not any(each.changes_text() for each in fellows):
            raise KilnError(
                f"text_scale can have no effect on {lora.location}, which changes only the denoiser. Remove it."
            )
        changed |= lora.merged(part, original, {**original.named, **changed})
    return changed


def export(artifact: Artifact) -> Step:
    model, spec, traced = artifact.model, artifact.spec, artifact.get(trace)
    loras, parts = model.loras(spec.part), model.parts_of(spec)
    lora_files = [file for lora in loras for file in lora.files]

    def action(scan: Scan) -> Action:
        layout, ignored = scan.output(traced, LAYOUT), artifact.build.ignore_tensors
        slots, record = _places(traced, scan), scan.record(traced)
        assert record
        unreached = record.stats.get("unreached", ())

        def pick(contents: Contents) -> Mapping[str, Tensor]:
            source = " with ".join(str(part.location) for part in parts)
            selected = select(contents, slots, unreached, ignored, source, parts[0].cure)
            changed = with_loras(loras, spec.part, contents)
            return {name: changed.get(name, each) for name, each in selected.items()}

        key = [layout.digest, record.key, ignored, code.digest("checkpoints/selection.py"), *map(Lora.key, loras)]
        tensors = model.tensors(spec, Selection(key, pick, lora_files))
        return Action("weights", VERSION, ExportRequest(layout, tensors), resources=_RESOURCES)

    def disk(scan: Scan) -> int:
        try:
            return total_size(_places(traced, scan))
        except Pending:
            # Before the first trace, the tensors that the graph will not use cannot be told from the others.
            return (
                sum(math.prod(each.shape) for each in model.tensors(spec).by_name.values())
                * PRECISIONS[artifact.precision].size
            )

    def warnings() -> list[str]:
        return [warning for lora in loras for warning in lora.warnings()]

    sources = model.files_of(spec) + lora_files
    outputs = [artifact.folder / WEIGHTS]
    # The onnx library refuses a data file that has a second hard link.
    return Step(
        "export", artifact.folder, outputs, action, [traced], sources, disk=disk, warnings=warnings, reuse="copy"
    )

"""Writes the weights of an included model's component as their difference from those of the bundle's main model."""

from pathlib import Path
from typing import NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Stats, Step
from modelkiln.stages import INCLUDE
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.export import RESOURCES
from modelkiln.stages.trace import trace
from modelkiln.stages.weights import float_recipe, weight_files
from modelkiln.store.files import read_json
from modelkiln.store.keys import File, Unkeyed
from modelkiln.store.layout import LAYOUT, parse_layout, regions
from modelkiln.weights.summary import Tensors

VERSION = 1
"""Raise it whenever the same request would give a file that comes to other weights."""


class DifferenceRequest(NamedTuple):
    layout: File
    base: str
    """This is the digest of the main model's tensors."""
    tensors: Tensors
    base_tensors: Unkeyed[Tensors]
    output: Unkeyed[str]


def tensors_in_layout(artifact: Artifact, base: Artifact, scan: Scan) -> Tensors:
    """Returns an artifact's tensors as another's graph reads them, which spares it a trace of its own."""
    return float_recipe(artifact, scan, base).tensors()


def difference(base: Artifact, artifact: Artifact, output: Path) -> Step:
    traced = base.get(trace)

    def action(scan: Scan) -> Action:
        theirs, ours = (tensors_in_layout(each, base, scan) for each in (base, artifact))
        layout, unkeyed = scan.output(traced, LAYOUT), (Unkeyed(theirs), Unkeyed(output.name))
        return Action(
            __name__, VERSION, DifferenceRequest(layout, theirs.summary.digest, ours, *unkeyed), {}, RESOURCES
        )

    def disk(_: Scan) -> int:
        loras = artifact.model.loras(artifact.spec.part)
        return sum(file.stat().st_size for lora in loras for file in lora.files if file.is_file())

    return Step(INCLUDE, output.parent, [output], action, [traced], weight_files(artifact), disk=disk)


def run(request: DifferenceRequest, folder: Path) -> Stats:
    from modelkiln.weights.difference import write

    laid_out = regions(parse_layout(read_json(request.layout.path)))
    changed = write(
        folder / request.output.value, laid_out, request.base_tensors.value.by_name, request.tensors.by_name
    )
    return {"tensors": changed}

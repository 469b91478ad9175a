"""Works out which tensors go into an artifact's weights.pb, with its LoRAs merged."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.quantize.layout import Quantized
from modelkiln.sources.parts import Contents, Selection
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.trace import trace
from modelkiln.store import code
from modelkiln.store.layout import LAYOUT, Region, parse_layout, regions
from modelkiln.weights.expression import Tensor
from modelkiln.weights.loras import Lora
from modelkiln.weights.selection import select
from modelkiln.weights.summary import Tensors


class Layout(NamedTuple):
    regions: list[Region]
    quantized: Quantized


class Change(NamedTuple):
    """Makes other tensors of the module's. `key` and `files` identify all else that `apply` depends on."""

    key: object
    apply: Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
    files: Sequence[Path] = ()


# By digest, since the models of one architecture share theirs.
_layouts: dict[str, Layout] = {}


def layout_of(artifact: Artifact, scan: Scan) -> Layout:
    if (digest := scan.output(traced := artifact.get(trace), LAYOUT).digest) not in _layouts:
        document = json.loads(scan.content(traced, LAYOUT))
        _layouts[digest] = Layout(regions(parse_layout(document)), Quantized.parse(document))
    return _layouts[digest]


def host_regions(artifact: Artifact, scan: Scan) -> list[Region]:
    """Returns where in weights.pb the tensors lie that a pipeline computes with itself."""
    names = find_network(artifact.spec.module.network).host_weights
    return [region for region in layout_of(artifact, scan).regions if region.name in names] if names else []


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


def lora_files(artifact: Artifact) -> list[Path]:
    return [file for lora in artifact.model.loras(artifact.spec.part) for file in lora.files]


def tensors_of(artifact: Artifact, scan: Scan, change: Change | None = None) -> Tensors:
    """Returns the module's tensors that the graph reads, or what a `change` makes of them."""
    model, spec, traced = artifact.model, artifact.spec, artifact.get(trace)
    loras, parts, ignored = model.loras(spec.part), model.parts_of(spec), artifact.build.ignore_tensors
    layout, record = layout_of(artifact, scan), scan.record(traced)
    assert record

    def pick(contents: Contents) -> Mapping[str, Tensor]:
        source, slots = (
            " with ".join(str(part.location) for part in parts),
            layout.quantized.module_regions(layout.regions),
        )
        selected = select(contents, slots, record.stats.get("unreached", ()), ignored, source, parts[0].cure)
        changed = with_loras(loras, spec.part, contents)
        merged = {name: changed.get(name, each) for name, each in selected.items()}
        return change.apply(merged) if change else merged

    how = [code.digest("weights/selection.py"), *map(Lora.key, loras), change and change.key]
    key = [scan.output(traced, LAYOUT).digest, record.key, ignored, *how]
    return model.tensors(spec, Selection(key, pick, [*lora_files(artifact), *(change.files if change else ())]))

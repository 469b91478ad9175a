"""Works out which tensors go into an artifact's weights.pb, with its LoRAs merged."""

from pathlib import Path

from modelkiln.builder.scan import Scan
from modelkiln.quantize.layout import Layout
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.trace import trace
from modelkiln.store.layout import LAYOUT, Region
from modelkiln.weights.recipe import Recipe
from modelkiln.weights.selection import DropUnread, RequireFit

# By digest, since the models of one architecture share theirs.
_layouts: dict[str, Layout] = {}


def layout_of(artifact: Artifact, scan: Scan) -> Layout:
    traced = artifact.get(trace)
    if (digest := scan.output(traced, LAYOUT).digest) not in _layouts:
        _layouts[digest] = Layout(scan.content(traced, LAYOUT))
    return _layouts[digest]


def host_regions(artifact: Artifact, scan: Scan) -> list[Region]:
    """Returns where in weights.pb the tensors lie that a pipeline computes with itself."""
    names = artifact.network.host_weights
    return [region for region in layout_of(artifact, scan).regions if region.name in names] if names else []


def weight_files(artifact: Artifact) -> list[Path]:
    """Returns the user's files that `float_recipe` reads."""
    model, spec = artifact.model, artifact.spec
    return [*model.files_of(spec), *(file for lora in model.loras(spec.part) for file in lora.files)]


def float_recipe(artifact: Artifact, scan: Scan, graph_of: Artifact | None = None) -> Recipe:
    """Returns the recipe for those of the module's tensors that the graph reads, before any is quantized."""
    model, spec, graph_of = artifact.model, artifact.spec, graph_of or artifact
    merge, parts = model.merge(spec), model.parts_of(spec)
    layout, traced = layout_of(graph_of, scan), scan.record(graph_of.get(trace))
    assert traced
    source = " with ".join(str(part.location) for part in parts)
    unreached, is_exact = traced.stats.get("unreached", ()), not any(part.is_single_file for part in parts)
    fit = RequireFit(layout, unreached, artifact.build.ignore_tensors, source, parts[0].cure, is_exact)
    return model.recipe(spec).then(fit, merge, DropUnread(layout))

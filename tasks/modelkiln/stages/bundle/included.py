"""Gathers the files of a model's components, and all else that a bundle holds of an included one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from modelkiln.builder.scan import FRESH, Scan
from modelkiln.builder.step import Step
from modelkiln.errors import Pending
from modelkiln.stages import compile
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.bundle.gate import Proof, proof
from modelkiln.stages.bundle.record import configs_of
from modelkiln.stages.include import IncludeRequest, Inclusion
from modelkiln.stages.tokenizer import export_tokenizer, final_vocabulary, vocabulary_names
from modelkiln.store.keys import File
from modelkiln.store.layout import GRAPH, LAYOUT, WEIGHTS

Files = dict[str, Callable[[Scan], File]]
"""The names of these files are known before anything is built, and a function finds each one afterwards."""
Shipped = Mapping[str, Mapping[str, compile.PlannedEngine]]
"""This gives each network's engines, by their paths in the bundle."""


class IncludedComponent(NamedTuple):
    entry: Mapping[str, Any]
    """This says what it is made from."""
    files: Mapping[str, File]
    difference: File | None = None
    proof: Proof | None = None


class IncludedModel(NamedTuple):
    configs: Mapping[str, Any]
    components: Mapping[str, IncludedComponent]


def output_of(step: Step, name: str | None = None) -> Callable[[Scan], File]:
    return lambda scan: scan.output(step, name)


def manifest_of(step: Step) -> Callable[[Scan], File]:
    return lambda scan: File(step.manifest_path, scan.action(step).key)


def _vocabulary(tokenizer: Artifact, name: str) -> Callable[[Scan], File]:
    return lambda scan: final_vocabulary(tokenizer, scan)[name]


def own_files(artifact: Artifact, with_graph: bool = False) -> Files:
    """Returns the files that another model of the same architecture would have its own of."""
    if artifact.kind == "tokenizer":
        files = {name: _vocabulary(artifact, name) for name in vocabulary_names(artifact)}
        return files | ({GRAPH: output_of(artifact.get(export_tokenizer))} if artifact.declared.has_graph else {})
    graph = artifact.get(compile.engines)[0].graph
    files = {WEIGHTS: output_of(graph.export, WEIGHTS)} if with_graph or graph.layout else {}
    if graph.layout:
        files |= {LAYOUT: output_of(graph.layout, LAYOUT), graph.export.manifest_path.name: manifest_of(graph.export)}
    return files


def found(files: Files, scan: Scan) -> dict[str, File]:
    return {name: find(scan) for name, find in files.items()}


def _difference(inclusion: Inclusion, component: str, scan: Scan) -> File | None:
    """Returns a component's difference, unless that is empty, as it is with a scale of 0."""
    step = inclusion.differences.get(component)
    return scan.output(step) if step and (record := scan.record(step)) and record.stats["tensors"] else None


def current(
    inclusion: Inclusion, shipped: Shipped, ours: Mapping[str, Mapping[str, File]], scan: Scan
) -> IncludedModel:
    """Returns a model as its task has prepared it. `ours` has the files of each of the main model's components."""
    for step in (*inclusion.record.needs, *inclusion.steps):
        if (status := scan.status(step)) != FRESH:
            raise Pending(f"{step.stage} must run first for {inclusion.model.settings.name!r}: {status.reason}")
    request, components = scan.action(inclusion.record).request, {}
    assert isinstance(request, IncludeRequest)
    for name, entry in request.components.items():
        own = inclusion.model.defaults[name]
        files = found(own_files(own), scan) if inclusion.bases[name] is own else ours[name]
        checked = proof(own, entry["digest"], shipped[name], scan, inclusion) if name in shipped else None
        components[name] = IncludedComponent(entry, files, _difference(inclusion, name, scan), checked)
    return IncludedModel(configs_of(inclusion.model.open()), components)

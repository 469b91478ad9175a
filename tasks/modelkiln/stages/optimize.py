"""Makes a simpler graph over the same weights.pb, and describes the two for the stages that follow."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import installed
from modelkiln.backends.base import Shapes
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Remote, Resources, Stats, Step
from modelkiln.errors import KilnError
from modelkiln.graph import GraphFiles
from modelkiln.models import for_each_call, registry
from modelkiln.models.spec import ComponentSpec, ModuleSpec, ObservedNetwork, OwnModule
from modelkiln.stages import NETWORKS, Stage
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.export import VERSION as EXPORT_VERSION
from modelkiln.stages.export import export
from modelkiln.stages.trace import trace
from modelkiln.store import code
from modelkiln.store.keys import File, Unkeyed
from modelkiln.store.layout import LAYOUT, OPTIMIZED_GRAPH, of_call
from modelkiln.util.values import Range
from modelkiln.weights.export import ExportRequest

_RESOURCES = Resources(memory=600_000_000)


class OptimizeRequest(NamedTuple):
    graph: File
    portable: bool
    output: Unkeyed[str]


class GraphAlone(NamedTuple):
    """Identifies an optimized graph whose weights are to be the engine's inputs."""

    graph: File
    layout: str
    """This is the digest of layout.json."""
    runtime_weights: bool = True


def optimize_after(earlier: Step, portable: bool, index: int = 0) -> Step:
    """Follows the step that writes the graph. A graph that is not ours need not be `portable` to every compiler."""
    output = of_call(OPTIMIZED_GRAPH, index)

    def action(scan: Scan) -> Action:
        libraries = installed.versions("onnx", "onnx-ir", "onnxscript")
        # The graph of an ONNX source is stored with its weights, which are not worth sending to a node.
        remote = Remote() if earlier.shared_as else None
        request = OptimizeRequest(scan.output(earlier, earlier.outputs[index].name), portable, Unkeyed(output))
        version = code.digest("graph/optimize.py", "graph/passes.py", "graph/block_formats.py")
        return Action(__name__, version, request, libraries, _RESOURCES, remote)

    return Step("optimize", earlier.folder, [earlier.folder / output], action, [earlier], shared_as="graph")


def optimize(artifact: Artifact) -> list[Step]:
    module, traced = artifact.spec.module, artifact.get(trace)
    is_portable = not isinstance(module.network, OwnModule)
    steps = [optimize_after(traced, is_portable, index) for index in range(len(for_each_call(module)))]
    # The optimized graph refers to weights.pb, and whoever asks for it expects to be able to run it.
    try:
        exported = artifact.get(export)
    except KilnError:
        # A fault in the weights leaves the graph fresh. This step only names the task that will report the fault.
        exported = steps[0]._replace(stage="export")
    return [step._replace(after=[exported]) for step in steps]


def run(request: OptimizeRequest, folder: Path) -> Stats:
    from modelkiln.graph.optimize import write_optimized

    return write_optimized(request.graph.path, request.portable, folder, request.output.value)


STAGE = Stage("optimize", NETWORKS, optimize)


def _tensors_digest(exported: Step, scan: Scan) -> str:
    request = scan.action(exported).request
    assert isinstance(request, ExportRequest)
    return request.tensors.summary.digest


class PlannedGraph(NamedTuple):
    """Holds what a compiler needs to know of an optimized graph and its weights."""

    export: Step
    optimize: Step
    sizes: Mapping[str, Range]
    files: Callable[[Scan], GraphFiles]
    shapes: Callable[[Scan], Shapes]
    shapes_setting: Mapping[str, Any] | None = None
    layout: Step | None = None
    """With runtime weights, this is the step that writes layout.json."""
    module: ModuleSpec | None = None
    call: int = 0
    """The graph is for this one of its network's calls."""
    shape: int = 0
    """A pipeline makes that call with several shapes at these sizes, of which its engine is for this one."""

    @property
    def steps(self) -> list[Step]:
        """Returns the steps that it takes to run the graph."""
        return [self.export, *filter(None, [self.layout]), self.optimize]

    @property
    def runtime_needs(self) -> dict[Path, Step]:
        """Returns the files that the graph's engines need at run time."""
        return {self.layout.folder / LAYOUT: self.layout, self.export.outputs[0]: self.export} if self.layout else {}

    def weights_digest(self, scan: Scan) -> str:
        """Returns the digest of the tensors of a traced graph, which is known before they are exported."""
        return _tensors_digest(self.export, scan)

    def for_compiler(self, scan: Scan) -> GraphFiles | GraphAlone:
        if self.layout is None:
            return self.files(scan)
        return GraphAlone(scan.output(self.optimize), scan.output(self.layout, LAYOUT).digest)


def component_graphs(artifact: Artifact) -> list[PlannedGraph]:
    """Returns each of the component's graphs at each of its `sizes`."""
    graphs, seen = [], Counter[object]()
    for spec in artifact.model.specs(artifact.component):
        graph = _component_graph(artifact, spec)
        name = graph.call, *(size for axis, size in spec.sizes.items() if axis in registry().axes)
        graphs.append(graph._replace(shape=seen[name]))
        seen[name] += 1
    return graphs


def _component_graph(artifact: Artifact, spec: ComponentSpec) -> PlannedGraph:
    call = spec.module.network.number if isinstance(spec.module.network, ObservedNetwork) else 0
    exported, optimized = artifact.get(export), artifact.get(optimize)[call]

    def files(scan: Scan) -> GraphFiles:
        weights = File(exported.outputs[0], _tensors_digest(exported, scan))
        return GraphFiles(weights, EXPORT_VERSION, scan.output(optimized))

    def shapes(_: Scan) -> Shapes:
        corners = [{axis: size[corner] for axis, size in spec.sizes.items()} for corner in range(3)]
        return {tensor.name: [tensor.sized(corner) for corner in corners] for tensor in spec.module.signature.inputs}

    layout = artifact.get(trace) if artifact.build.runtime_weights else None
    return PlannedGraph(exported, optimized, spec.sizes, files, shapes, layout=layout, module=spec.module, call=call)

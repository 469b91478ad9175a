"""Makes a component's graph and the layout of its weights, from its config alone."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Remote, Resources, Stats, Step
from modelkiln.errors import KilnError
from modelkiln.models import find_network, for_each_call, registry
from modelkiln.models.spec import ModuleSpec, ObservedNetwork, OwnModule
from modelkiln.quantize.layout import QuantizeRequest
from modelkiln.quantize.schemes import schemes
from modelkiln.sources.own_code import code_of
from modelkiln.stages import NETWORKS, Stage, versions
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.own_module import knows_reads, own_code
from modelkiln.store import digests, manifest
from modelkiln.store.keys import File, Flat, Unkeyed
from modelkiln.store.layout import GRAPH, LAYOUT, OPTIMIZED_GRAPH, WEIGHTS, of_call
from modelkiln.util import progress

_CODE = (
    *(
        f"graph/{name}.py"
        for name in ("block_formats", "export", "fallback", "packing", "patterns", "tracers", "wrapper", "recorder/*")
    ),
    *(f"quantize/{name}.py" for name in ("layout", "rewrite", "schemes/*")),
    *("runtime/examples.py", "stages/trace.py", "store/layout.py", "util/dtypes.py", "checking/patches.py"),
    *("util/formulas.py", "util/modules.py", "util/wildcards.py", "weights/rotation.py"),
)
_OWN_CODE = (*_CODE, "graph/own.py", "graph/reads.py", "stages/own_module.py", "checking/sizes.py")
_OBSERVED_CODE = (*_CODE, "observe/compare.py", "observe/shrinking.py", "observe/valueless.py")
_RESOURCES, _COMPARING = Resources(memory=1_200_000_000), Resources(memory=3_000_000_000)


class TraceRequest(NamedTuple):
    module: ModuleSpec
    precision: str
    keep_fp32: Sequence[str]
    opset: int
    runtime_weights: bool
    own_code: Flat[Mapping[str, File]]
    reads_key: Unkeyed[str | None]
    """An own module's worker notes under this key the files that it was seen to read."""
    quantize: QuantizeRequest | None = None


def kept_in_fp32(artifact: Artifact) -> list[str]:
    if artifact.precision == "fp32":
        return []
    if artifact.build.keep_fp32 is not None:
        return sorted(artifact.build.keep_fp32)
    network = artifact.network
    return sorted(network.keep_fp32 + (network.keep_fp32_in_fp16 if artifact.precision == "fp16" else ()))


def trace(artifact: Artifact) -> Step:
    spec, precision, folder = artifact.spec, artifact.precision, artifact.folder
    module, network = spec.module, artifact.network
    calls = range(len(for_each_call(module)))
    least_opset = schemes()[artifact.quantization].opset if artifact.quantization else 18

    def action(scan: Scan) -> Action:
        files, imported, reads_key = own_code(module, scan.record(step))
        # ONNX defines bf16 convolutions only from opset 22.
        opset = artifact.build.opset or max(22 if precision == "bf16" else 0, least_opset)
        kept, at_run_time = kept_in_fp32(artifact), artifact.build.runtime_weights
        request = TraceRequest(module, precision, kept, opset, at_run_time, files, Unkeyed(reads_key))
        if artifact.quantization:
            from modelkiln.stages.quantization import quantize_request

            request = request._replace(quantize=quantize_request(artifact))
        architectures = (network.architecture, *network.attached.values())
        libraries = [name for architecture in architectures for name in architecture.libraries]
        found = {**imported, **installed.versions("torch", *libraries, "onnx-ir", "onnxscript")}
        has_plugin_scheme = request.quantize and request.quantize.plugin_code
        is_built_in = isinstance(module.network, str) and module.network in registry().built_in
        remote = Remote() if is_built_in and not has_plugin_scheme else None
        patterns = {OwnModule: _OWN_CODE, ObservedNetwork: _OBSERVED_CODE}.get(type(module.network), _CODE)
        version = versions.of(patterns, module.network)
        resources = _COMPARING if isinstance(module.network, ObservedNetwork) else _RESOURCES
        return Action(__name__, version, request, found, resources, remote)

    def displaced(staging: Path) -> list[Path]:
        last = manifest.read(step.manifest_path)
        names = [of_call(GRAPH, index) for index in range(len(last.outputs) - 1 if last else 1)]
        # A network may have had more calls.
        gone = [folder / name for name in names[len(calls) :]]
        # No graph may ever sit beside a weights.pb of another layout.
        layout = digests.read_whole(staging / LAYOUT)
        if (folder / LAYOUT).is_file() and digests.read_whole(folder / LAYOUT) == layout:
            return gone
        weights = manifest.read(manifest.path_for(folder / WEIGHTS))
        if weights and weights.inputs.get("layout") == layout and not weights.damage(folder):
            return gone
        optimized = [path.name for path in folder.glob(OPTIMIZED_GRAPH.replace(".", ".*", 1))]
        ours = [
            folder / name for name in optimized if name == OPTIMIZED_GRAPH or manifest.path_for(folder / name).exists()
        ]
        return [folder / WEIGHTS, *ours, *gone]

    why = network.why_refused(spec.full_config, module.options)
    if (artifact.build.opset or least_opset) < least_opset:
        why = f"a quantized graph needs an opset of {least_opset} or more. Raise opset, or remove it."
    origin = module.network.origin if isinstance(module.network, OwnModule) else None
    code = code_of(origin).files if isinstance(origin, Path) else {}
    outputs = [*(folder / of_call(GRAPH, index) for index in calls), folder / LAYOUT]
    sources = [file.path for file in code.values()]
    refusal = KilnError(f"Cannot build {spec.name}: {why}") if why else None
    step = Step("trace", folder, outputs, action, (), sources, refusal=refusal, shared_as="graph", displaced=displaced)
    return step


def run(request: TraceRequest, folder: Path) -> Stats:
    from modelkiln.graph.export import write_graphs
    from modelkiln.graph.wrapper import Wrapper

    network, modules = request.module.network, for_each_call(request.module)
    makers = [partial(Wrapper, module, request.precision, request.keep_fp32) for module in modules]
    write = partial(write_graphs, makers, request.opset, request.quantize, request.runtime_weights, folder)

    progress.phase("tracing")
    if isinstance(network, str):
        from modelkiln.checking.patches import require_faithful

        stats = write()
        if find_network(network).patches:
            require_faithful(request.module, versions.of(_CODE, network))
        return stats
    if isinstance(network, ObservedNetwork):
        from modelkiln.observe.compare import compare

        findings = [compare(module, versions.of(_OBSERVED_CODE, network)) for module in modules]
        warnings = dict.fromkeys(found["warning"] for found in findings if "warning" in found)
        stats = write([{"has_independent_rows": found.get("has_independent_rows")} for found in findings])
        return stats | ({"warning": " ".join(warnings)} if warnings else {})
    from modelkiln.checking import sizes
    from modelkiln.graph import reads

    with reads.noted() as read:
        makers[0]()
        if not knows_reads(request.own_code, request.reads_key.value, read, is_final=False):
            return {"again": True}
        stats = write()
        if not knows_reads(request.own_code, request.reads_key.value, read, is_final=True):
            return {"again": True}
    progress.phase("comparing the graph with the module")
    sizes.require_general(request.module, request.precision, folder / GRAPH)
    return stats


STAGE = Stage("trace", NETWORKS, trace)

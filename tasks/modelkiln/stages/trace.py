"""Makes a component's graph and the layout of its weights, from its config alone."""

from pathlib import Path

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Remote, Resources, Step
from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.models.spec import OwnModule
from modelkiln.requests import TraceRequest
from modelkiln.sources.own_code import code_of
from modelkiln.stages import versions
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.own_module import OwnCode, own_code
from modelkiln.store import digests, manifest
from modelkiln.store.keys import Flat, Unkeyed
from modelkiln.store.layout import GRAPH, LAYOUT, OPTIMIZED_GRAPH, WEIGHTS

_CODE = (
    *(f"graph/{name}.py" for name in ("export", "packing", "patterns", "tracers", "wrapper", "recorder/*")),
    *("quantize/layout.py", "quantize/rewrite.py", "store/layout.py", "util/dtypes.py"),
)
_OWN_CODE = (*_CODE, "graph/own/*.py", "verify/sizes.py")
_RESOURCES = Resources(memory=1_200_000_000)


def kept_in_fp32(artifact: Artifact) -> list[str]:
    precision, asked = artifact.precision, artifact.build.keep_fp32
    network = find_network(artifact.spec.module.network)
    by_default = network.keep_fp32 + network.keep_fp32_in_fp16 * (precision == "fp16")
    return [] if precision == "fp32" else sorted(by_default if asked is None else asked)


def trace(artifact: Artifact) -> Step:
    spec, precision, folder = artifact.spec, artifact.precision, artifact.folder
    module, network = spec.module, find_network(spec.module.network)
    # Blocks, four bits and narrow scales came with opset 21.
    least_opset = 21 if artifact.quantization else 18

    def action(scan: Scan) -> Action:
        files, imported, reads_key = OwnCode(Flat(), {}, None)
        if isinstance(module.network, OwnModule):
            files, imported, reads_key = own_code(module.network, module.config, scan.record(step))
        # ONNX defines bf16 convolutions only from opset 22.
        opset = artifact.build.opset or (22 if precision == "bf16" else least_opset)
        kept, at_run_time = kept_in_fp32(artifact), artifact.build.runtime_weights
        request = TraceRequest(module, precision, kept, opset, at_run_time, files, Unkeyed(reads_key))
        if artifact.quantization:
            from modelkiln.stages.quantization import quantize_request

            request = request._replace(quantize=quantize_request(artifact))
        libraries = [name for each in (network.architecture, *network.attached.values()) for name in each.libraries]
        found = {**imported, **installed.versions("torch", *libraries, "onnx-ir", "onnxscript")}
        remote = Remote() if versions.is_built_in(module.network) else None
        version = versions.of(_OWN_CODE if network.architecture.is_own else _CODE, module.network)
        return Action("trace", version, request, found, _RESOURCES, remote)

    def displaced(staging: Path) -> list[Path]:
        # No graph may ever sit beside a weights.pb of another layout.
        layout = digests.read_whole(staging / LAYOUT)
        weights = manifest.read(manifest.path_for(folder / WEIGHTS))
        fits = ((folder / LAYOUT).is_file() and digests.read_whole(folder / LAYOUT) == layout) or (
            weights and weights.inputs.get("layout") == layout and not weights.damage(folder)
        )
        return [] if fits else [folder / WEIGHTS, folder / OPTIMIZED_GRAPH]

    why = network.why_refused(spec.full_config, module.options)
    if (artifact.build.opset or least_opset) < least_opset:
        why = f"a quantized graph needs an opset of {least_opset} or more. Raise opset, or remove it."
    origin = module.network.origin if isinstance(module.network, OwnModule) else None
    code = code_of(origin).files if isinstance(origin, Path) else {}
    step = Step(
        "trace",
        folder,
        [folder / GRAPH, folder / LAYOUT],
        action,
        sources=[file.path for file in code.values()],
        refusal=KilnError(f"Cannot build {spec.name}: {why}") if why else None,
        shared_as="graph",
        displaced=displaced,
    )
    return step

"""Makes a component's graph and the layout of its weights, from its config alone."""

from collections.abc import Mapping
from pathlib import Path

from modelkiln import installed
from modelkiln.builder.action import Action, Remote, Resources, Step
from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.models.spec import OwnModule
from modelkiln.requests import TraceRequest
from modelkiln.stages import versions
from modelkiln.stages.artifact import Artifact
from modelkiln.store import digests, manifest
from modelkiln.store.keys import File, Flat
from modelkiln.store.layout import GRAPH, LAYOUT, OPTIMIZED_GRAPH, WEIGHTS

_CODE = ("workers/trace/*.py", "store/layout.py", "dtypes.py")
_RESOURCES = Resources(memory=1_200_000_000)


def kept_in_fp32(artifact: Artifact) -> list[str]:
    precision, asked = artifact.precision, artifact.build.keep_fp32
    by_default = find_network(artifact.spec.module.network).keep_fp32_in_fp16 if precision == "fp16" else ()
    return [] if precision == "fp32" else sorted(by_default if asked is None else asked)


def _own_code(network: str | OwnModule) -> tuple[Mapping[str, File], Mapping[str, str | None]]:
    if isinstance(network, str):
        return {}, {}
    from modelkiln.checkpoints.code import code_of

    return code_of(network.file)


def trace(artifact: Artifact) -> Step:
    spec, precision, folder = artifact.spec, artifact.precision, artifact.folder
    module, network = spec.module, find_network(spec.module.network)

    def action(_: Scan) -> Action:
        files, imported = _own_code(module.network)
        # ONNX defines bf16 convolutions only from opset 22.
        opset = artifact.build.opset or (22 if precision == "bf16" else 18)
        own_code = Flat({"the module's code": files} if files else {})
        request = TraceRequest(module, precision, kept_in_fp32(artifact), opset, own_code)
        libraries = [name for each in (network.architecture, *network.attached.values()) for name in each.libraries]
        found = {**imported, **installed.versions("torch", *libraries, "onnx-ir", "onnxscript")}
        remote = Remote() if versions.is_built_in(module.network) else None
        return Action("trace", versions.of(_CODE, module.network), request, found, _RESOURCES, remote)

    def displaced(staging: Path) -> list[Path]:
        # No graph may ever sit beside a weights.pb of another layout.
        layout = digests.read_whole(staging / LAYOUT)
        weights = manifest.read(manifest.path_for(folder / WEIGHTS))
        fits = ((folder / LAYOUT).is_file() and digests.read_whole(folder / LAYOUT) == layout) or (
            weights and weights.inputs.get("layout") == layout and not weights.damage(folder)
        )
        return [] if fits else [folder / WEIGHTS, folder / OPTIMIZED_GRAPH]

    why = network.why_refused(spec.full_config, module.options)
    return Step(
        "trace",
        folder,
        [folder / GRAPH, folder / LAYOUT],
        action,
        sources=[file.path for file in _own_code(module.network)[0].values()],
        refusal=KilnError(f"Cannot build {spec.name}: {why}") if why else None,
        shared_as="graph",
        displaced=displaced,
    )

"""Compiles an optimized graph into an engine for one backend, device and set of sizes."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.backends import all_backends, devices
from modelkiln.backends.base import EXHAUSTIVE_TUNE, WEIGHTS_MEMORY, Backend, EngineKind, Job, Shapes, figures_in
from modelkiln.backends.fitting import Memory
from modelkiln.backends.placement import Placement
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Remote, Resources, Stats, Step
from modelkiln.config import unused
from modelkiln.errors import KilnError
from modelkiln.graph import GraphFiles
from modelkiln.models import registry
from modelkiln.quantize.schemes import find_scheme, schemes
from modelkiln.stages import NETWORKS, Stage, onnx_source, provenance
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.optimize import GraphAlone, PlannedGraph, component_graphs
from modelkiln.stages.own_module import size_check
from modelkiln.stages.trace import trace
from modelkiln.store import chain, digests, manifest
from modelkiln.store.keys import Flat, Unkeyed
from modelkiln.util import progress

_BASE_MEMORY, _MEMORY_WITHOUT_WEIGHTS = 500_000_000, 1_500_000_000
_WITH_LESS_MEMORY = 'With split = "blocks", the compiler sees one block at a time and no weights, and takes under 1 GB.'
SPLIT_VERSION = 1
"""Raise it whenever a graph would be cut otherwise, or its pieces compiled otherwise. A test checks that."""


class CompileRequest(NamedTuple):
    files: GraphFiles | GraphAlone
    toolchain: Flat[Any]
    sizes: Flat[str]
    shapes: Shapes
    options: Flat[Any]
    variables: Flat[str]
    split: Flat[str]
    """This is empty for a whole engine."""
    output: str
    is_traced: Unkeyed[bool]
    quantization: Unkeyed[str | None]
    stats: Unkeyed[Stats]
    """The manifest has these from earlier steps: the interface, and where the ranges of activations came from."""
    with_old_weights: Unkeyed[Path | None] = Unkeyed(None)


class PlannedEngine(NamedTuple):
    step: Step
    graph: PlannedGraph
    placement: Placement
    run_options: Mapping[str, Any]
    source: Artifact
    """The engine is compiled from this artifact's graph."""

    @property
    def steps(self) -> list[Step]:
        """Returns the steps that it takes to run the engine."""
        return [*self.graph.steps, self.step]


def _check_ranges(backend: Backend, ranges: Mapping[str, Sequence[Any]]) -> None:
    for name, (smallest, _, largest) in ranges.items():
        if smallest != largest and not backend.has_profiles:
            raise KilnError(
                f"{backend.name} builds an engine for one size, and {name} is a range. Give it a single value."
            )


def _check_fixed(backend: Backend, component: str, sizes: Mapping[str, Sequence[int]]) -> None:
    """Refuses a network that a pipeline was seen to give many shapes, for a backend that takes one."""
    for name, (smallest, _, largest) in sizes.items():
        if smallest != largest and not backend.has_profiles:
            raise KilnError(
                f"{backend.name} builds an engine for one shape, and the pipeline gives {component} a {name} from "
                f"{smallest} to {largest}, as it does not pad its prompts. Choose another backend for {component}, "
                "or add it to in_pytorch."
            )


def why_lacks_types(artifact: Artifact, placement: Placement) -> str | None:
    """Says which of an artifact's types a target cannot compute in, and what to build instead."""
    backend, target = placement.backend, placement.target.name
    if artifact.precision and artifact.precision not in backend.precisions:
        return (
            f"{backend.name} cannot run {artifact.precision} on {target}. "
            f"Build {' or '.join(backend.precisions)}, or choose another backend."
        )
    if not (asked := artifact.quantization) or placement.refusal:
        return None
    if asked in (possible := backend.quantizations(target, artifact.build.options)):
        return None
    kinds = {name: (scheme.has_activations, scheme.needs_calibration) for name, scheme in schemes().items()}
    like = [name for name in possible if kinds[name] == kinds[asked]]
    instead = f"{artifact.component}_{next(iter(like), artifact.precision)}"
    return f"{backend.name} has no {asked} for {target}. Build {instead}{backend.where_else(schemes()[asked])}."


def _check_split(artifact: Artifact) -> None:
    build = artifact.build
    if build.split and artifact.precision and not build.runtime_weights:
        raise KilnError(
            "A split engine takes its weights at run time. Remove runtime_weights=false, or set split=none."
        )
    if not artifact.is_split:
        unused.check_whole_engine(artifact.context.settings, build, artifact.name, is_network=bool(artifact.precision))


def _check(artifact: Artifact, placement: Placement) -> None:
    backend, build = placement.backend, artifact.build
    if placement.refusal:
        raise placement.refusal
    if lacking := why_lacks_types(artifact, placement):
        raise KilnError(lacking)
    if artifact.quantization and build.options.get("quantize"):
        raise KilnError(
            f"{artifact.name} is quantized already, and quantize is for float graphs. "
            f"Set quantize = false under [components.{artifact.component}]."
        )
    _check_split(artifact)
    if artifact.has_runtime_weights:
        backend.with_runtime_weights(build.options)
    if artifact.quantization:
        backend.check_scheme(schemes()[artifact.quantization], placement.version, artifact.has_runtime_weights)
    # An option need be honoured for only one of the targets.
    honoured = {option.name for other in artifact.placements for option in other.backend.settings()}
    for name in build.options.keys() - honoured:
        owners = [
            other.name
            for other in all_backends().values()
            if any(option.name == name and option.default != build.options[name] for option in other.settings())
        ]
        if owners:
            raise KilnError(f"{backend.name} has no {name}. Remove it: it is a setting of {' and '.join(owners)}.")


def with_old_weights(engine: Path, action: Action) -> Path | None:
    """Returns the engine that is there now, if it differs from the wanted one in its weights alone."""
    old, weights = manifest.read(manifest.path_for(engine)), action.inputs["weights"]
    is_like = old and old.inputs.get("weights") != weights and old.inputs | {"weights": weights} == action.inputs
    return engine if old and is_like and not old.damage(engine.parent) else None


def source_of(artifact: Artifact, placement: Placement) -> Artifact:
    """Returns the artifact whose graph a backend compiles for this one, which may be at another precision."""
    if artifact.has_runtime_weights or artifact.quantization:
        return artifact
    options = placement.backend.resolve_options(artifact.build.options, artifact.precision)
    return artifact.at(placement.backend.graph_precision(options, artifact.precision))


def graphs_of(artifact: Artifact) -> list[PlannedGraph]:
    return artifact.get(component_graphs) if artifact.precision else [artifact.get(onnx_source.graph)]


def engines(artifact: Artifact) -> list[PlannedEngine]:
    """Returns an engine for each target and graph, and for each size unless one engine takes them all."""
    found = []
    for placement in artifact.placements:
        graphs = graphs_of(source_of(artifact, placement))
        if not placement.backend.sized:
            graphs = [graph for at, graph in enumerate(graphs) if all(one.call != graph.call for one in graphs[:at])]
        found += [_engine(artifact, placement, graph) for graph in graphs]
    return found


def compile_steps(artifact: Artifact) -> list[Step]:
    return [engine.step for engine in artifact.get(engines)]


def engine_path(artifact: Artifact, placement: Placement, graph: PlannedGraph, runtime_weights: bool) -> Path:
    """Names an engine by its sizes and precision, and by a digest of any options that are not at their defaults."""
    backend, target = placement.backend, placement.target
    options = backend.resolve_options(artifact.build.options, artifact.precision)
    others = {option.name: options[option.name] for option in backend.options if options[option.name] != option.default}
    others |= {"shapes": graph.shapes_setting} if backend.sized and graph.shapes_setting else {}
    axes = registry().axes if backend.sized else {}
    sizes = [axes[axis].letter + str(size) for axis, size in graph.sizes.items() if axis in axes]
    sizes += [f"{word}{number + 1}" for word, number in (("call", graph.call), ("shape", graph.shape)) if number]
    is_split = runtime_weights and artifact.is_split
    flags = {"blocks" if is_split else "rw": runtime_weights, "untuned": not target.is_tuned}
    flags["exh"] = others.pop(EXHAUSTIVE_TUNE.name, False)
    words = ["model", *sizes, artifact.suffix, *(word for word, is_set in flags.items() if is_set)]
    if others:
        words.append(digests.of_json(others)[:8])
    suffix = backend.suffix + chain.SUFFIX if is_split else backend.suffix
    return artifact.folder / f"{backend.name}-{target.name}" / ("_".join(filter(None, words)) + suffix)


def _engine_kind(artifact: Artifact, built: Mapping[str, Any], optimized: manifest.Manifest) -> EngineKind:
    target, version = str(built.get("target")), built.get("compiler version")
    scheme, is_weightless = schemes().get(artifact.suffix), bool(built.get("runtime_weights"))
    operators, shapes = optimized.stats.get("operators", ()), built.get("shapes", {})
    is_own = not artifact.precision or artifact.component in artifact.context.settings.modules
    return EngineKind(target, version, artifact.precision, scheme, is_weightless, operators, shapes, built, is_own)


def version_of(
    backend: Backend, artifact: Artifact, built: Mapping[str, Any], optimized: manifest.Manifest
) -> int | str:
    """Returns the version in an engine's key. `built` holds its toolchain, shapes and options, as that key does."""
    recipe = backend.recipe_for(_engine_kind(artifact, built, optimized))
    return f"{recipe}, split {SPLIT_VERSION}" if built.get("split") else recipe


def _engine(artifact: Artifact, placement: Placement, graph: PlannedGraph) -> PlannedEngine:
    source, precision = source_of(artifact, placement), artifact.precision
    backend, target = placement.backend, placement.target
    given, is_weightless = artifact.build.options, artifact.has_runtime_weights
    if is_weightless:
        with contextlib.suppress(KilnError):  # The step's refusal says it.
            given = backend.with_runtime_weights(given)
    options, run_options = backend.resolve_options(given, precision), backend.chosen_run_options(given)
    if not artifact.is_split:
        run_options.pop(WEIGHTS_MEMORY.name, None)
    path = engine_path(artifact, placement, graph, is_weightless)
    outputs = [path] if artifact.is_split else backend.files(path)
    ranges = graph.sizes if backend.sized else {}
    sizes = {axis: str(size) for axis, size in ranges.items()}
    split = {"split": str(artifact.build.split)} if artifact.is_split else {}

    def disk(scan: Scan) -> int:
        return 0 if is_weightless else graph.export.disk(scan)

    def action(scan: Scan) -> Action:
        files, shapes = graph.for_compiler(scan), graph.shapes(scan) if backend.sized else {}
        _check_ranges(backend, shapes)
        optimized = scan.record(graph.optimize)
        assert optimized
        base_memory = _MEMORY_WITHOUT_WEIGHTS if is_weightless else _BASE_MEMORY
        memory = base_memory + backend.memory_per_weight_byte * disk(scan)
        with_less = _WITH_LESS_MEMORY if precision and backend.binds_weights and not artifact.is_split else None
        resources = Resources(memory, placement.environment, placement.local_gpu_id, with_less)
        remote = Remote(placement, needs_gpu=target.gpu is not None or backend.refits(options))
        toolchain = placement.toolchain()
        built = toolchain | options | split | {"shapes": shapes, "runtime_weights": is_weightless}
        version = version_of(backend, artifact, built, optimized)
        stats = {"interface": optimized.stats["interface"]}
        if not is_weightless and (calibration := scan.action(graph.export).inputs.get("calibration")):
            stats["calibration"] = calibration
        request = CompileRequest(
            files=files,
            toolchain=Flat(toolchain),
            sizes=Flat(sizes),
            shapes=shapes,
            options=Flat(options),
            variables=Flat(backend.variables(target.name)),
            split=Flat(split),
            output=path.name,
            is_traced=Unkeyed(bool(precision)),
            quantization=Unkeyed(artifact.quantization),
            stats=Unkeyed(stats),
        )
        if backend.refits(options):
            old = with_old_weights(path, Action(__name__, version, request))
            request = request._replace(with_old_weights=Unkeyed(old))
        return Action(__name__, version, request, {}, resources, remote)

    def check(scan: Scan) -> Action:
        optimized, traced = scan.output(graph.optimize), scan.action(source.get(trace))
        spec = artifact.spec._replace(sizes=graph.sizes)
        return size_check(spec, source.precision, optimized, traced, takes_any_size=not backend.sized)

    def made_from(scan: Scan) -> Stats:
        weights = {} if is_weightless else {"weights_from": provenance.of_weights(source)}
        return weights | {"graph_from": provenance.of_graph(source, graph.optimize, scan)}

    is_own, refusal = artifact.component in artifact.context.settings.modules, None
    try:
        _check(artifact, placement)
        backend.check(options, target.name, placement.machine)
        backend.check_run(options | run_options | {"split": artifact.is_split})
        _check_ranges(backend, {axis: size for axis, size in ranges.items() if axis in registry().axes})
        _check_fixed(backend, artifact.component, ranges)
    except KilnError as error:
        refusal = error
    described_sizes = ", ".join(f"{axis} = {size}" for axis, size in graph.sizes.items())
    on_target = {"target": target.name, **sizes, **options, "runtime_weights": is_weightless or None, **split}
    step = Step(
        "compile",
        artifact.folder,
        outputs,
        action,
        [graph.optimize] if is_weightless else [graph.export, graph.optimize],
        refusal=refusal,
        shared_as="engine",
        variant=[{"backend": backend.name}, on_target],
        disk=disk,
        # With a hit in the shared cache, `export` does not get to say these.
        warnings=lambda: [*graph.export.warnings(), *filter(None, [placement.misfit])],
        check=check if is_own else None,
        # The sizes are not in this engine's key.
        checked_for=described_sizes if is_own and not backend.sized else None,
        runtime_needs=graph.runtime_needs,
        provenance=made_from,
        # An engine that holds its weights is all that is needed. An ONNX source's key needs its `export`.
        spares_earlier=bool(artifact.context.project.cache and precision) and not is_weightless,
        # A runtime may map an engine's data file, and the onnx library refuses one that has a second hard link.
        reuse="link" if len(outputs) == 1 else "copy",
    )
    return PlannedEngine(step, graph, placement, run_options, source)


def _without_weights(job: Job, folder: Path, backend: Backend) -> Job:
    """Returns the job for a copy of its graph that takes the weights as inputs."""
    import onnx_ir as ir

    from modelkiln.backends.four_bits import take_as_bytes
    from modelkiln.graph.optimize import hide_weights

    model, graph = ir.load(job.graph), folder / job.graph.name
    weights = {str(weight.name) for weight in hide_weights(model.graph)}
    if not backend.binds_four_bits:
        take_as_bytes(model)
    ir.save(model, graph)
    return job._replace(graph=graph, weights=weights)


def _compile(backend: Backend, job: Job, request: CompileRequest) -> Stats | None:
    if request.split:
        from modelkiln.backends.splitting import compile_split

        return compile_split(backend, job)
    if isinstance(request.files, GraphAlone):
        job = _without_weights(job, job.engine.parent, backend)
    return backend.compile(job)


def _warn_if_too_large(request: CompileRequest, engine: Path, stats: Stats) -> None:
    """Only warns, since the engine may be for a larger GPU of the same architecture."""
    if request.options.get("weight_streaming") or not (room := devices.largest_memory(request.toolchain["target"])):
        return
    weight_bytes = engine.stat().st_size
    if isinstance(request.files, GraphAlone):
        import onnx_ir as ir

        from modelkiln.graph.split.flow import is_weight

        initializers: Any = ir.load(request.files.graph.path).graph.initializers
        weight_bytes = sum(value.const_value.nbytes for value in initializers.values() if is_weight(value))
    if reason := Memory.of(weight_bytes, stats).why_too_large(room):
        progress.warn(reason)


def run(request: CompileRequest, folder: Path) -> Stats:
    engine, toolchain = folder / request.output, request.toolchain
    backend = all_backends()[toolchain["backend"]]
    graph, old = request.files.graph.path, request.with_old_weights.value
    job = Job(graph, engine, toolchain["target"], request.shapes, request.options, toolchain["GPU"], old)
    scheme = find_scheme(request.quantization.value) if request.quantization.value else None
    job = job._replace(is_traced=request.is_traced.value, variables=request.variables, scheme=scheme)
    # An engine that is refitted keeps its kernels.
    before = manifest.read(manifest.path_for(old)) if old else None
    stats = figures_in(before.stats) if before else {}
    stats |= {"note": None, **(_compile(backend, job, request) or {})}
    if stats["note"]:
        progress.info(stats["note"])
    backend.require_written(engine)
    _warn_if_too_large(request, engine, stats)
    return stats | request.stats.value | provenance.own_version()


def _notices(artifact: Artifact) -> list[str]:
    chosen = [placement for placement in artifact.placements if placement.why]
    return [f"Backend: {placement.backend.name} ({placement.why}); backend=NAME takes another." for placement in chosen]


STAGE = Stage("compile", [*NETWORKS, "onnx"], compile_steps, _notices)

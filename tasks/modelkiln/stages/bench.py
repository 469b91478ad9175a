"""Measures the time and memory of an engine beside PyTorch's and torch.compile's, and writes them down."""

import json
from pathlib import Path

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Stats, Step
from modelkiln.checking.comparison import Comparison
from modelkiln.stages import NETWORKS, Stage
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.comparing import Comparer, comparers
from modelkiln.stages.compile import PlannedEngine, engine_path
from modelkiln.store import manifest
from modelkiln.store.keys import File
from modelkiln.util.wording import human_size, human_time

FORMAT = 1


def _with_embedded_weights(artifact: Artifact, engine: PlannedEngine, scan: Scan) -> File | None:
    """Returns the engine that was built for the same weights and settings, but without runtime_weights."""
    path = engine_path(artifact, engine.placement, engine.graph, runtime_weights=False)
    theirs, ours = manifest.read(manifest.path_for(path)), scan.record(engine.step)
    if not (ours and theirs) or theirs.inputs.get("weights") != engine.graph.files(scan).weights.digest:
        return None
    is_like = all(theirs.inputs.get(name) == ours.inputs[name] for name in (*engine.placement.toolchain(), "shapes"))
    is_like &= theirs.stats.get("interface") == ours.stats["interface"]
    return File(path, theirs.outputs[path.name]["digest"]) if is_like and not theirs.damage(path.parent) else None


def bench(artifact: Artifact) -> list[Step]:
    def action(comparer: Comparer, scan: Scan) -> Action:
        request = comparer.comparison(scan)
        if artifact.has_runtime_weights:
            request = request._replace(embedded=_with_embedded_weights(artifact, comparer.engine, scan))
        return comparer.action(__name__, (), request, scan, takes_gpu=True)

    # Nobody asks for a measurement in order to see the last one again.
    return [comparer.step(action)._replace(always_runs=True) for comparer in comparers("bench", artifact)]


def run(request: Comparison, folder: Path) -> Stats:
    from modelkiln.checking.timing import PYTORCH, timings

    results, missing = timings(request, folder)
    document = {"format": FORMAT, "sizes": request.sizes, "results": results, "not_measured": missing}
    output = folder / request.candidate.output
    output.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8", newline="\n")
    summary, width = [], max(map(len, results))
    for name, timing in results.items():
        line = f"{name:{width}} {timing['median_ms']:9.1f} ms {human_size(timing['memory_bytes']):>8}"
        line += f" on {timing['device']}"
        if PYTORCH in results:
            line += f", {results[PYTORCH]['median_ms'] / timing['median_ms']:.2f}× PyTorch's speed"
        summary.append(f"{line} (median of {timing['runs']}; first call {human_time(timing['first_ms'] / 1e3)})")
    summary += [f"{name} was not measured, as {why}" for name, why in missing.items()]
    return {"results": results, "summary": summary}


STAGE = Stage("bench", NETWORKS, bench)

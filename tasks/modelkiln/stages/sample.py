"""Makes a picture, a video or a sound with diffusers' own pipeline, through what was built."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln import installed
from modelkiln.backends.placement import first_runnable
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.models.sample_settings import PICTURES, SampleSettings
from modelkiln.models.spec import Sampling
from modelkiln.runtime.assembly import Assembly, Built, PipelineCall
from modelkiln.sources.trees import ListedTree, Location
from modelkiln.stages import Stage, versions
from modelkiln.stages.artifact import Artifact, ModelContext
from modelkiln.stages.compile import PlannedEngine, engines
from modelkiln.stages.drawing import Drawing, own_drawing, pipeline_call, why_not_drawn
from modelkiln.stages.tokenizer import export_tokenizer, final_vocabulary
from modelkiln.stages.weights import host_regions
from modelkiln.store import digests

_CODE = ("runtime/*.py",)
_BASE_MEMORY = 1_500_000_000


class SampleRequest(NamedTuple):
    call: PipelineCall
    then: Sequence[PipelineCall]
    """Each of these is given the latents of the one before."""
    seed: int
    output: str
    frame_rate: float | None
    sample_rate: int | None


def _files(location: Location, files: Sequence[Path]) -> list[str]:
    """Identifies files by their content or, if they may not have been fetched yet, by their names in their commit."""
    if isinstance(location.tree, ListedTree):
        return [file.relative_to(location.tree.root.parent).as_posix() for file in files]
    return [digests.of_file(file) for file in files]


def _weights(artifact: Artifact) -> list[object]:
    """Identifies a network's weights, before anything is fetched or built."""
    model, spec = artifact.model, artifact.spec
    parts, found = model.parts_of(spec), list[object]([artifact.name])
    if any(isinstance(part.location.tree, ListedTree) or part.needs_converter for part in parts):
        found += [[_files(part.location, part.files), part.is_ema] for part in parts]
        found += [digests.of_file(embedding.file) for embedding in model.embeddings(spec.part)]
    else:
        found.append(model.tensors(spec).summary.digest)
    return found + [[_files(lora.location, lora.files), lora.settings[1:]] for lora in model.loras(spec.part)]


def stem_of(settings: SampleSettings, sizes: object, networks: Iterable[Artifact]) -> str:
    """Returns a picture's name: the words of its prompt, and a digest of its settings, pictures and weights."""
    given = {name: value for name, value in settings._asdict().items() if settings.is_set(name)}
    for name in given.keys() & PICTURES:
        given[name] = [digests.of_file(Path(path)) for path in given[name]]
    words = "-".join(re.findall(r"[a-z0-9]+", (settings.prompt or "").lower()))[:40] or "picture"
    return f"{words}-{digests.of_json([given, sizes, [_weights(network) for network in networks]])[:8]}"


def _runnable(artifact: Artifact, scan: Scan) -> tuple[list[PlannedEngine], str | None]:
    """Returns the engines of the first target that can run here, or else the first's and why they cannot."""
    return first_runnable(artifact.get(engines), lambda engine: scan.action(engine.step).inputs)


def _built(artifact: Artifact, scan: Scan) -> Built:
    chosen, why_not = _runnable(artifact, scan)
    first = chosen[0]
    files, host = first.graph.files(scan), host_regions(first.source, scan)
    opened = [engine.graph.files(scan).graph if why_not else scan.output(engine.step) for engine in chosen]
    weights = files.weights if why_not or host or first.step.runtime_needs else None
    return Built(list(dict.fromkeys(opened)), weights, host, first.run_options, why_not)


def assembly_of(drawn: Drawing, sampling: Sampling, scan: Scan, spare: Collection[str] = ()) -> Assembly:
    """Describes one of a model's pipelines, with the engines that have been built."""
    model, artifacts = drawn.model, drawn.context.defaults
    names = [name for name in (*sampling.components, *spare) if artifacts[name].precision]
    networks = {name: _built(artifacts[name], scan) for name in names}
    return Assembly.of(model.family, model, sampling, networks, lambda name: final_vocabulary(artifacts[name], scan))


def steps_to_run(artifact: Artifact) -> list[Step]:
    """Returns the steps that it takes to run a tokenizer, or all of a network's engines."""
    if artifact.kind == "tokenizer":
        return [artifact.get(export_tokenizer)]
    return [step for engine in artifact.get(engines) for step in engine.steps]


def sample(context: ModelContext) -> Step:
    drawn, folder = own_drawing(context), context.root / "sample"
    model, sampling = drawn.model, drawn.sampling
    networks = [context.defaults[name] for name in drawn.components if context.defaults[name].precision]
    refusal = why_not_drawn(sampling, model.sample)

    def paths() -> list[Path]:
        sizes = model.spec(sampling.denoiser).opt_sizes | dict(model.settings.call)
        stem = "picture" if refusal else stem_of(model.sample, sizes, networks)
        suffixes = (".mp4", ".png") if sampling.frame_rate else (".wav",) if sampling.sample_rate else (".png",)
        return [folder / f"{stem}{suffix}" for suffix in suffixes]

    outputs = paths()

    def action(scan: Scan) -> Action:
        # The name has the weights in it, and a user's own task may have trained them since the plan was made.
        outputs[:] = paths()
        calls = [pipeline_call(assembly_of(drawn, drawn_pass, scan), drawn_pass) for drawn_pass in drawn.passes]
        request = SampleRequest(
            calls[0], calls[1:], model.sample.seed, outputs[-1].name, sampling.frame_rate, sampling.sample_rate
        )
        memory = _BASE_MEMORY + 3 * sum(network.get(engines)[0].graph.export.disk(scan) for network in networks)
        resources = Resources(memory, _runnable(context.defaults[sampling.denoiser], scan)[0][0].placement.environment)
        version = versions.of(_CODE, *(member.network for call in calls for member in call.assembly.networks.values()))
        return Action(__name__, version, request, installed.versions("diffusers"), resources)

    used = [artifact for name, artifact in context.defaults.items() if name in drawn.components]
    needs = [step for artifact in used for step in steps_to_run(artifact)]
    return Step("sample", folder, outputs, action, needs, refusal=refusal)


def run(request: SampleRequest, folder: Path) -> Stats:
    from modelkiln.runtime.drawing import write_sample

    write_sample(
        [request.call, *request.then], request.seed, request.frame_rate, request.sample_rate, folder / request.output
    )
    return {}


STAGE = Stage("sample", ["model"], sample)

"""Observes a pipeline in a worker, and returns the record from which its family is declared."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import safetensors.numpy
import torch

from modelkiln import installed
from modelkiln.errors import KilnError, suggest
from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.graph.wrapper import without_weights
from modelkiln.models import observed, processors
from modelkiln.models.any_pipeline import PRODUCTS, choose_denoisers, workflows_of
from modelkiln.models.fronts import Front
from modelkiln.models.library import LibraryArchitecture
from modelkiln.models.observed_families import Checkpoint, ObservedFamily, Running, of_denoiser
from modelkiln.models.spec import ObservedCall, ObservedNetwork
from modelkiln.observe import VALUES, ObserveRequest, PartRequest, sketches
from modelkiln.observe.branches import recordable
from modelkiln.observe.fronts import check
from modelkiln.observe.graphs import Variants, graphs_of
from modelkiln.observe.runs import Runs, sequence_length_of
from modelkiln.observe.sightings import Sighting, Watched
from modelkiln.observe.valueless import Valueless, WithoutNoise
from modelkiln.runtime.any_pipeline import around_of, make_pipeline, pipeline_class, read_part
from modelkiln.runtime.guards import stay_in_float32
from modelkiln.runtime.schedulers import make_scheduler
from modelkiln.store import code, digests
from modelkiln.util import progress
from modelkiln.util.modules import full_config
from modelkiln.util.wording import quoted

_ROOT = re.compile(r"^[^.]+(?:\.[A-Za-z_]\w*(?=\.))?")
"""The first two names of a layer tell which network a LoRA is for. Both a VAE and T5 have an `encoder`."""
_SAMPLE_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")
_USUAL_FRAME_RATE = 16
_OTHER_CURE = "Use another pipeline of this model: docs/any-pipeline.md lists what cannot be built."


def watched(name: str, part: PartRequest, on_host: Collection[str] = ()) -> Watched:
    module = without_weights(LibraryArchitecture.of(part.library, part.class_name), part.config or {})
    if hasattr(module, "tie_weights"):
        module.tie_weights()
    stay_in_float32(module.float(), torch.device("cpu"))
    return Watched(name, module, on_host)


def _patterns(module: Any, fragments: Sequence[str] | None) -> list[str]:
    """Returns patterns for the layers and tables that a class names by a part of their names."""
    tables = (name for name, _ in module.named_parameters() if not name.endswith(("weight", "bias")))
    names = [
        name
        for name in (*dict(module.named_modules()), *tables)
        for end in fragments or ()
        if f".{name}".endswith(f".{end}")
    ]
    return sorted({re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in names})


def _outside_blocks(module: Any, path: str = "") -> list[str]:
    """Returns the largest layers that hold no list of blocks."""
    if isinstance(module, torch.nn.ModuleList):
        return []
    if path and not any(isinstance(layer, torch.nn.ModuleList) for layer in module.modules()):
        return [path]
    return [
        found
        for name, child in module.named_children()
        for found in _outside_blocks(child, f"{path}.{name}".lstrip("."))
    ]


def _facts(network: Watched, calls: Sequence[ObservedCall], is_denoiser: bool) -> dict[str, Any]:
    module = network.module
    wide = _patterns(module, getattr(module, "_keep_in_fp32_modules", None))
    # transformers keeps its list for fp16 alone, and has a second one for bf16 too.
    strict = _patterns(module, getattr(module, "_keep_in_fp32_modules_strict", None))
    is_diffusers = isinstance(module, diffusers.ModelMixin)
    facts = {"keep_fp32": wide if is_diffusers else strict, "keep_fp32_in_fp16": [] if is_diffusers else wide}
    facts["roots"] = sorted({_ROOT.findall(name)[0] for name in network.stored})
    reads_text = any("input_ids" in call.inputs for call in calls)
    return facts | (
        {"keep_float": _outside_blocks(module), "is_denoiser": is_denoiser} if is_denoiser or reads_text else {}
    )


class Recorder:
    """Finds the graphs of networks, by tracing what they were seen to be given."""

    def __init__(self, parts: Mapping[str, PartRequest], variants: Variants, folder: Path) -> None:
        self._parts, self._variants, self._file, self._values = parts, variants, folder / VALUES, dict[str, Any]()

    def lenders(self, network: Watched) -> dict[str, Any]:
        return {part: self._parts[part][:3] for part in sorted(set(network.borrowed.values()))}

    def calls(self, network: Watched, sightings: Sequence[Sighting], is_denoiser: bool) -> list[ObservedCall]:
        part, facts = self._parts[network.part], {"lenders": self.lenders(network)}

        def record(call: ObservedCall) -> ObservedCall:
            trial = call.trial and ObservedCall(*call.trial)._replace(borrowed=network.borrowed)
            self.save([call := call._replace(borrowed=network.borrowed, trial=trial)])
            found = ObservedNetwork(network.part, part.library, part.class_name, [call], facts, "", self._file)
            return recordable(observed.module_of(found, part.config or {}))

        return graphs_of(sightings, self._variants, self._values, record, is_denoiser)

    def save(self, calls: Sequence[ObservedCall]) -> None:
        """Writes the values of these calls' examples."""
        trials = [ObservedCall(*call.trial) for call in calls if call.trial]
        keys = {key for call in (*calls, *trials) for example in call.examples for key in example["values"].values()}
        self._file.write_bytes(safetensors.numpy.save({key: self._values[key] for key in keys}))


def _encode_what_was_decoded(network: Watched) -> bool:
    """Calls a VAE's encoder, if the pipeline has not, as the pipelines for pictures would. Says whether it has."""
    seen = network.sightings
    decoded = [sighting for sighting in seen if sighting.method == "decode"]
    if not hasattr(network.module, "encode") or any(sighting.method == "encode" for sighting in seen):
        return False
    for sighting in decoded:
        network.run = sighting.run
        with contextlib.suppress(Exception), torch.no_grad(), WithoutNoise():
            network.module.encode(Valueless(next(iter(sighting.made.values()))))
    return bool(decoded)


def _components(
    network: Watched, recorder: Recorder, is_denoiser: bool, family: ObservedFamily | None = None
) -> dict[str, dict[str, Any]]:
    """Returns the record of each of a part's components. It raises NotRecordable if one that is needed has no graph."""
    has_spare, by_name, found = _encode_what_was_decoded(network), defaultdict(list), {}
    for sighting in network.sightings:
        coder = observed.CODERS.get(sighting.outer)
        by_name[f"{network.part}_{coder}" if coder else network.part].append(sighting)
    on_host = sorted(network.read_weights)
    if odd := next((name for name in on_host if not network.stored[name].is_floating_point), None):
        raise NotRecordable(f"the pipeline reads its {odd}, which is not of a floating type")
    for name, sightings in by_name.items():
        progress.phase(f"tracing {name}")
        is_spare = has_spare and sightings[0].outer == "encode"
        try:
            calls = recorder.calls(network, sightings, is_denoiser)
        except NotRecordable:
            if is_spare:
                continue
            raise
        if calls:
            facts = _facts(network, calls, is_denoiser) | {"host_weights": [] if is_spare else on_host}
            facts["lenders"] = recorder.lenders(network)
            if family:
                facts["code"] = code.digest(*observed.FAMILY_CODE)
            if family and is_denoiser:
                facts["keep_float"] += _patterns(network.module, family.keep_float)
            on_host = on_host if is_spare else []
            # The engines' sizes are no part of a graph.
            graphs = [call._replace(profiles=()) for call in calls]
            digest = digests.of_json([graphs, facts, installed.versions("diffusers", "transformers")])
            found[name] = {"part": network.part, "calls": calls, "facts": facts, "digest": digest, "is_spare": is_spare}
    if on_host:
        raise NotRecordable(f"the pipeline only reads its weights, such as {on_host[0]}")
    return found


def _left_in_pytorch(request: ObserveRequest, networks: Mapping[str, Watched], denoisers: Sequence[str]) -> set[str]:
    parts = {
        f"{part}{end}": part for part in networks for end in ("", *(f"_{word}" for word in observed.CODERS.values()))
    }
    for name in request.in_pytorch:
        if name not in parts:
            raise KilnError(f"in_pytorch names {quoted(name)}, which is no network here. {suggest(name, networks)}")
        if parts[name] in denoisers:
            raise KilnError(f"in_pytorch names {name}, and a pipeline needs its denoiser to be an engine. Remove it.")
    return {parts[name] for name in request.in_pytorch}


def _rates(pipeline: Any, runs: Runs, networks: Mapping[str, Watched]) -> dict[str, Any]:
    """Returns how fast the frames and the sound of the pipeline's results are meant to be played."""
    given = runs.parameters | runs.defaults
    frame_rate = given.get("frame_rate") or given.get("fps") or getattr(pipeline, "fps", _USUAL_FRAME_RATE)
    configs = [network.module.config for network in networks.values()]
    rates = (getattr(holder, key, None) for key in _SAMPLE_RATES for holder in (*configs, pipeline))
    return {
        "frame_rate": frame_rate if PRODUCTS[1] in runs.products else None,
        "sample_rate": next(filter(None, rates), None) if PRODUCTS[2] in runs.products else None,
    }


def _running(request: ObserveRequest, family: ObservedFamily) -> Running:
    configs = {name: part.config for name, part in request.parts.items()}
    scheduler = request.scheduler_config or {}
    return family.running(Checkpoint(request.pipeline, request.options, configs, scheduler, request.distilled))


def _made(part: PartRequest) -> Any:
    if part.files:
        return read_part(part.library, part.class_name, part.files)
    return getattr(diffusers, part.class_name)() if part.library == "diffusers" else processors.made_up(part.class_name)


def _give_fronts(networks: Mapping[str, Watched], request: ObserveRequest, sequence_length: int) -> None:
    for name, network in networks.items():
        if front := _front_of(request, part := request.parts[name]):
            check(front, LibraryArchitecture.of(part.library, part.class_name), full_config(network.module))
            network.give_fronts(front, sequence_length, request.pads)


def _front_of(request: ObserveRequest, part: PartRequest) -> Front | None:
    return family.fronts.get(part.class_name) if (family := of_denoiser(request.family)) else None


def run(request: ObserveRequest, folder: Path) -> dict[str, Any]:
    progress.phase("observing the pipeline")
    family, is_alone, own_parts = of_denoiser(request.family), not request.pipeline, request.parts
    if family and is_alone:
        request = sketches.around_denoiser(request, family)
    # What a family says of its own pipelines need not hold for others that have its denoiser.
    runner = family if family and request.pipeline in family.pipelines else None
    if runner:
        running, workflows = _running(request, runner), dict[str, str]()
        name = runner.workflows[str(request.workflow)].pipeline or running.pipeline or request.pipeline
    else:
        running, stated = Running(), pipeline_class(request.pipeline)
        name, workflows = workflows_of(stated, request.parts, request.workflow, request.pictures)
    writers, options = family.writers if family else (), {**request.options, **running.options}
    networks = {
        part: watched(part, given, front.methods if (front := _front_of(request, given)) else ())
        for part, given in request.parts.items()
        if given.config is not None and part not in writers
    }
    _give_fronts(networks, request, sequence_length := sequence_length_of(request, running))
    parts = {name: network.module for name, network in networks.items()}
    parts |= {part: _made(given) for part, given in request.parts.items() if given.config is None}
    if request.scheduler_config:
        parts["scheduler"] = make_scheduler({**request.scheduler_config, **running.scheduler}, str(request.scheduler))
    pipeline = make_pipeline(name, options, parts, writers)
    for network in networks.values():
        network.note_loans(networks.values())
    for axis, limit in runner.limits(pipeline, parts).items() if runner else ():
        for value in {value for variant in request.sizes for value in variant.get(axis, ())}:
            limit.check(name, axis, value)
    runs = Runs(pipeline, request, list(networks.values()), running, partial(around_of(runner, parts), pipeline))
    runs.make_all()

    networks = {part: network for part, network in networks.items() if part in own_parts}
    denoisers = choose_denoisers({part: network.calls for part, network in networks.items()})
    left, recorder = _left_in_pytorch(request, networks, denoisers), Recorder(request.parts, runs.variants, folder)
    components: dict[str, dict[str, Any]] = {}
    in_pytorch = dict.fromkeys(sorted(left), "in_pytorch names it")
    in_pytorch |= {part: "it generates text" for part in writers if part in own_parts}
    for part, network in networks.items():
        try:
            components |= {} if part in left else _components(network, recorder, part in denoisers, family)
        except NotRecordable as reason:
            if part in denoisers:
                has_range = any(size.min != size.max for variant in runs.variants for size in variant.values())
                cure = "List single sizes in `sizes` in place of a range." if has_range else _OTHER_CURE
                raise KilnError(f"The {part} of {name} cannot be made a graph, because {reason}. {cure}") from None
            in_pytorch[part] = str(reason)
    recorder.save([call for component in components.values() for call in component["calls"]])
    return {
        "pipeline": name,
        "workflows": workflows,
        "options": options,
        "parameters": list(runs.parameters),
        "parts": {part: [given.library, given.class_name, given.config] for part, given in own_parts.items()},
        "components": components,
        "in_pytorch": in_pytorch,
        "denoiser": next(component for component in components if components[component]["part"] in denoisers),
        "sizes": runs.variants,
        "defaults": runs.defaults,
        "pictures": list(runs.pictures),
        "products": list(runs.products),
        **_rates(pipeline, runs, networks),
        **({"family": request.family, "sequence_length": sequence_length, "pads": request.pads} if family else {}),
        **({"task": request.workflow, "scheduler": running.scheduler, "is_alone": is_alone} if runner else {}),
        **({"has_distilled": True} if runner and runner.has_distilled else {}),
    }

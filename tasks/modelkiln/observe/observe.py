"""Observes a pipeline in a worker, and returns the record from which its family is declared."""

import contextlib
import re
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import onnx_ir as ir
import safetensors.numpy
import torch

from modelkiln import installed
from modelkiln.errors import KilnError, suggest
from modelkiln.graph import tracers
from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.graph.wrapper import Wrapper, without_weights
from modelkiln.models import observed
from modelkiln.models.any_pipeline import PRODUCTS, choose_denoisers, workflows_of
from modelkiln.models.library import LibraryArchitecture
from modelkiln.models.spec import ModuleSpec, ObservedCall, ObservedNetwork
from modelkiln.observe import VALUES, ObserveRequest, PartRequest
from modelkiln.observe.graphs import Variants, graphs_of
from modelkiln.observe.runs import Runs
from modelkiln.observe.sightings import Sighting, Watched
from modelkiln.observe.valueless import Valueless, WithoutNoise
from modelkiln.runtime.any_pipeline import make_pipeline, pipeline_class, read_part
from modelkiln.runtime.guards import stay_in_float32
from modelkiln.runtime.schedulers import make_scheduler
from modelkiln.store import digests
from modelkiln.store.keys import Flat
from modelkiln.util import progress
from modelkiln.util.wording import quoted

_OPSET, _MOST_BRANCHES = 18, 2
_SAMPLE_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")
_USUAL_FRAME_RATE = 16


def watched(name: str, part: PartRequest) -> Watched:
    module = without_weights(LibraryArchitecture.of(part.library, part.class_name), part.config or {})
    if hasattr(module, "tie_weights"):
        module.tie_weights()
    stay_in_float32(module.float(), torch.device("cpu"))
    return Watched(name, module)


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
    facts["roots"] = sorted({name.partition(".")[0] for name in network.stored})
    reads_text = any("input_ids" in call.inputs for call in calls)
    return facts | (
        {"keep_float": _outside_blocks(module), "is_denoiser": is_denoiser} if is_denoiser or reads_text else {}
    )


class Recorder:
    """Finds the graphs of networks, by tracing what they were seen to be given."""

    def __init__(self, variants: Variants, folder: Path) -> None:
        self._variants, self._file, self._values = variants, folder / VALUES, dict[str, Any]()

    def _record(self, name: str, part: PartRequest, call: ObservedCall) -> ObservedCall:
        """Traces a call, along both sides of each branch on which its examples disagree."""
        self.save([call])
        network = ObservedNetwork(name, part.library, part.class_name, [call], {}, "", self._file)
        module = ModuleSpec(network, part.config or {}, {}, observed.signature(call), Flat())
        waiting, graphs = [dict[Any, bool]()], []
        for sides in waiting:

            def choose(place: Any, sides: dict[Any, bool] = sides) -> bool:
                if place not in sides:
                    if len(sides) == _MOST_BRANCHES:
                        raise NotRecordable("a branch depends on an input's size")
                    waiting.append(sides | {place: True})
                return sides.setdefault(place, False)

            try:
                model, weights = tracers.record(Wrapper(module, "fp32", ()), _OPSET, choose)
            except NotRecordable:
                traceback.print_exc()
                raise
            for weight in weights:
                if weight.uses() and not ir.DataType(weight.dtype or 0).is_floating_point():
                    raise NotRecordable(f"it reads {weight.name}, which is stored and is not of a floating type")
            graphs.append(digests.of_bytes(ir.to_proto(model).graph.SerializeToString()) if waiting[1:] else "")
            if graphs[-1] != graphs[0]:
                raise NotRecordable("a branch depends on an input's size")
        return call._replace(has_idle_branches=len(graphs) > 1)

    def calls(
        self, name: str, part: PartRequest, sightings: Sequence[Sighting], is_denoiser: bool
    ) -> list[ObservedCall]:
        return graphs_of(
            sightings, self._variants, self._values, lambda call: self._record(name, part, call), is_denoiser
        )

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
    network: Watched, part: PartRequest, recorder: Recorder, is_denoiser: bool
) -> dict[str, dict[str, Any]]:
    """Returns the record of each of a part's components. It raises NotRecordable if one that is needed has no graph."""
    has_spare, by_name, found = _encode_what_was_decoded(network), defaultdict(list), {}
    for sighting in network.sightings:
        coder = observed.CODERS.get(sighting.method)
        by_name[f"{network.part}_{coder}" if coder else network.part].append(sighting)
    on_host = sorted(network.read_weights)
    if odd := next((name for name in on_host if not network.stored[name].is_floating_point), None):
        raise NotRecordable(f"the pipeline reads its {odd}, which is not of a floating type")
    for name, sightings in by_name.items():
        progress.phase(f"tracing {name}")
        is_spare = has_spare and sightings[0].method == "encode"
        try:
            calls = recorder.calls(name, part, sightings, is_denoiser)
        except NotRecordable:
            if is_spare:
                continue
            raise
        if calls:
            facts = _facts(network, calls, is_denoiser) | {"host_weights": [] if is_spare else on_host}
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
    frame_rate = given.get("frame_rate") or given.get("fps") or _USUAL_FRAME_RATE
    configs = [network.module.config for network in networks.values()]
    rates = (getattr(holder, key, None) for key in _SAMPLE_RATES for holder in (*configs, pipeline))
    return {
        "frame_rate": frame_rate if PRODUCTS[1] in runs.products else None,
        "sample_rate": next(filter(None, rates), None) if PRODUCTS[2] in runs.products else None,
    }


def run(request: ObserveRequest, folder: Path) -> dict[str, Any]:
    progress.phase("observing the pipeline")
    name, workflows = workflows_of(pipeline_class(request.pipeline), request.parts, request.workflow, request.pictures)
    networks = {name: watched(name, part) for name, part in request.parts.items() if part.config is not None}
    parts = {name: network.module for name, network in networks.items()}
    for other, part in request.parts.items():
        if other not in networks:
            parts[other] = read_part(part.library, part.class_name, part.files)
    if request.scheduler_config:
        parts["scheduler"] = make_scheduler(request.scheduler_config, str(request.scheduler))
    pipeline = make_pipeline(name, request.options, parts)
    runs = Runs(pipeline, request, list(networks.values()))
    runs.make_all()

    denoisers = choose_denoisers({part: network.calls for part, network in networks.items()})
    left, recorder = _left_in_pytorch(request, networks, denoisers), Recorder(runs.variants, folder)
    components: dict[str, dict[str, Any]] = {}
    in_pytorch = dict.fromkeys(sorted(left), "in_pytorch names it")
    for part, network in networks.items():
        try:
            components |= {} if part in left else _components(network, request.parts[part], recorder, part in denoisers)
        except NotRecordable as reason:
            if part in denoisers:
                has_range = any(size.min != size.max for variant in runs.variants for size in variant.values())
                cure = "List single sizes in `sizes` in place of a range." if has_range else "Please report this model."
                raise KilnError(f"The {part} of {name} cannot be made a graph, because {reason}. {cure}") from None
            in_pytorch[part] = str(reason)
    recorder.save([call for component in components.values() for call in component["calls"]])
    return {
        "pipeline": name,
        "workflows": workflows,
        "options": request.options,
        "parameters": list(runs.parameters),
        "parts": {part: [given.library, given.class_name, given.config] for part, given in request.parts.items()},
        "components": components,
        "in_pytorch": in_pytorch,
        "denoiser": next(component for component in components if components[component]["part"] in denoisers),
        "sizes": runs.variants,
        "defaults": runs.defaults,
        "pictures": list(runs.pictures),
        "products": list(runs.products),
        **_rates(pipeline, runs, networks),
    }

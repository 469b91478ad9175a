"""Observes a pipeline in a worker, and returns the record from which its family is declared."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import safetensors.numpy
import torch

from modelkiln import installed
from modelkiln.errors import KilnError, suggest
from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.models import observed
from modelkiln.models.any_pipeline import PRODUCTS, choose_denoisers
from modelkiln.models.observed_families import ObservedFamily
from modelkiln.models.spec import ObservedCall, ObservedNetwork
from modelkiln.observe import VALUES, ObserveRequest, PartRequest
from modelkiln.observe.branches import recordable
from modelkiln.observe.graphs import Variants, graphs_of
from modelkiln.observe.runs import Runs
from modelkiln.observe.setup import Setup
from modelkiln.observe.sightings import Sighting, Watched
from modelkiln.observe.valueless import Valueless, WithoutNoise
from modelkiln.store import code, digests
from modelkiln.util import progress
from modelkiln.util.wording import quoted

_ROOT = re.compile(r"^[^.]+(?:\.[A-Za-z_]\w*(?=\.))?")
"""The first two names of a layer tell which network a LoRA is for. Both a VAE and T5 have an `encoder`."""
_SAMPLE_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")
_USUAL_FRAME_RATE = 16
_OTHER_CURE = "Use another pipeline of this model: docs/any-pipeline.md lists what cannot be built."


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
    """Calls a VAE's encoder as the pipelines for pictures would, if this one has not. Says whether it tried to."""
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


def run(request: ObserveRequest, folder: Path) -> dict[str, Any]:
    progress.phase("observing the pipeline")
    runs = (setup := Setup(request)).runs()
    runs.make_all()

    # The other networks are a sketch's.
    networks = {part: network for part, network in setup.networks.items() if part in request.parts}
    denoisers = choose_denoisers({part: network.calls for part, network in networks.items()})
    left, recorder = _left_in_pytorch(request, networks, denoisers), Recorder(request.parts, runs.variants, folder)
    components: dict[str, dict[str, Any]] = {}
    in_pytorch = dict.fromkeys(sorted(left), "in_pytorch names it")
    in_pytorch |= {part: "it generates text" for part in setup.writers if part in request.parts}
    for part, network in networks.items():
        if part in left:
            continue
        try:
            components |= _components(network, recorder, part in denoisers, setup.family)
        except NotRecordable as reason:
            if part in denoisers:
                has_range = any(size.min != size.max for variant in runs.variants for size in variant.values())
                cure = "List single sizes in `sizes` in place of a range." if has_range else _OTHER_CURE
                raise KilnError(
                    f"The {part} of {setup.name} cannot be made a graph, because {reason}. {cure}"
                ) from None
            in_pytorch[part] = str(reason)
    recorder.save([call for component in components.values() for call in component["calls"]])
    return {
        "pipeline": setup.name,
        "workflows": setup.workflows,
        "options": setup.options,
        "parameters": list(runs.parameters),
        "parts": {part: [given.library, given.class_name, given.config] for part, given in request.parts.items()},
        "components": components,
        "in_pytorch": in_pytorch,
        "denoiser": next(component for component in components if components[component]["part"] in denoisers),
        "sizes": runs.variants,
        "defaults": runs.defaults,
        "pictures": list(runs.pictures),
        "products": list(runs.products),
        **_rates(setup.pipeline, runs, networks),
        **setup.family_entries(),
    }

"""Puts engines into diffusers' own pipelines.

Each is dressed as its library's class, with no layers, so that a pipeline finds every config and attribute
that it looks for. To the pipeline, everything is fp32 on the engines' device.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from modelkiln import progress
from modelkiln.errors import KilnError, suggest
from modelkiln.models import find_family, find_network
from modelkiln.models.sampling import short_scheduler_name
from modelkiln.models.spec import Component, Config
from modelkiln.runtime.assembly import Assembly, Member
from modelkiln.runtime.calling import Caller
from modelkiln.runtime.engine import Engine, manifest_of, open_engine, open_graph
from modelkiln.runtime.guards import guard_module, guard_pipeline


def _dressed(members: Mapping[str, Member], engines: Mapping[str, Engine], device: torch.device) -> Any:
    """Returns the module of one part, which answers from the engine of each of these components."""
    name, first = next(iter(members.items()))
    module = find_network(first.network).architecture.without_weights(first.config)
    module.engine, module.engines = engines[name], {name: engines[name] for name in members}
    for name, member in members.items():
        if (network := find_network(member.network)).stand_in is None:
            raise KilnError(f"The network {network.name} declares no `stand_in`, so a pipeline cannot call it.")
        network.stand_in(module, Caller(engines[name], member.graph_options, device))
    guard_module(module, device)
    return module


def _tokenizer(component: Component, folder: Path) -> Any:
    try:
        return (component.read_files or transformers.AutoTokenizer.from_pretrained)(folder)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise KilnError(f"transformers cannot read {folder}: {cause} Download that folder again.") from error


def _scheduler(config: Config) -> Any:
    known = {name.lower().removesuffix("scheduler"): name for name in dir(diffusers) if name.endswith("Scheduler")}
    asked = str(config.get("_class_name"))
    short = short_scheduler_name(asked)
    if (name := known.get(short) or known.get(short + "discrete") or known.get(short + "multistep")) is None:
        hint = (
            suggest(asked, known.values(), otherwise=()) or "Name one of its classes, such as EulerDiscreteScheduler."
        )
        raise KilnError(f"diffusers has no scheduler {asked!r}. {hint}")
    return getattr(diffusers, name).from_config({**config, "_class_name": name})


def _built(member: Member) -> Mapping[str, Any]:
    return {} if member.why_not_run else manifest_of(member.file.path).inputs


def assemble(assembly: Assembly, tell: Callable[[str], None] = progress.info) -> Any:
    """Returns the pipeline, and tells which of its networks run without their engines."""
    members, parts = assembly.networks, {"scheduler": _scheduler(assembly.scheduler_config)}
    for reason in dict.fromkeys(member.why_not_run for member in members.values() if member.why_not_run):
        names = ", ".join(name for name, member in members.items() if member.why_not_run == reason)
        tell(f"using the optimized ONNX for {names}, as the engine cannot run here: {reason}")
    engines = {
        name: open_graph(each.file.path) if each.why_not_run else open_engine(each.file.path, each.run_options)
        for name, each in sorted(members.items(), key=lambda item: bool(_built(item[1]).get("weight_streaming")))
    }  # An engine that streams its weights takes the memory that the others have left.
    device = torch.device(next((engine.device for engine in engines.values() if engine.device != "cpu"), "cpu"))
    if any(_built(each).get("offload_copy") and _built(each)["target"] != "ref" for each in members.values()):
        tell("tensors go through the host at every step; with offload_copy=false they stay on the GPU")
    for part in dict.fromkeys(each.part for each in members.values()):
        parts[part] = _dressed({name: each for name, each in members.items() if each.part == part}, engines, device)
    for name, files in assembly.tokenizers.items():
        parts[name] = _tokenizer(find_family(assembly.family).parts[name], next(iter(files.values())).path.parent)
    pipeline = getattr(diffusers, assembly.pipeline)(**parts, **assembly.pipeline_options)
    guard_pipeline(pipeline, assembly.call_defaults)
    return pipeline

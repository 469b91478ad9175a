"""Puts engines into diffusers' own pipelines.

Each stands in as its library's class, with no layers, so that a pipeline finds every config and attribute
that it looks for. To the pipeline, everything is fp32 on the engines' device.
"""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import diffusers
import torch

from modelkiln.errors import KilnError
from modelkiln.models import find_family, find_network
from modelkiln.models.any_pipeline import declared_in, in_pytorch_notice, lenders_in
from modelkiln.models.spec import WeightlessPart
from modelkiln.runtime.assembly import Assembly, Member
from modelkiln.runtime.calling import Caller
from modelkiln.runtime.engine import Engine, manifest_of, open_graph, open_sizes
from modelkiln.runtime.guards import Additions, guard_joined, guard_module, guard_new_pipelines, guard_pipeline
from modelkiln.runtime.prompts import refuse_to_cut
from modelkiln.runtime.schedulers import make_scheduler
from modelkiln.runtime.tokenizers import read_tokenizer
from modelkiln.util import progress


class Assembled(NamedTuple):
    pipeline: Any
    engines: Mapping[str, Engine]


def _stand_in(
    members: Mapping[str, Member], engines: Mapping[str, Engine], device: torch.device, additions: Additions
) -> Any:
    """Returns the module of one part, which answers from the engine of each of these components."""
    name, first = next(iter(members.items()))
    module = find_network(first.network).architecture.without_weights(first.config)
    module.engine, module.engines = engines[name], {name: engines[name] for name in members}
    for name, member in members.items():
        network, run = find_network(member.network), Caller(engines[name], member, additions.methods)
        if network.stand_in:
            network.stand_in(module, run)
        elif run.call.result_class:
            run.call.answer(module, run)
        else:
            raise KilnError(
                f"The network {network.name} declares no `stand_in`, so a pipeline cannot call it. Add one to its "
                "declaration, or call its engine yourself through modelkiln.load()."
            )
    guard_module(module, device, [name for member in members.values() for name in find_network(member.network).allows])
    return module


def make_part(made: WeightlessPart, parts: dict[str, Any]) -> Any:
    """Makes a part that has no weights. Any parts that it joins are taken out of `parts`."""
    kind = pkgutil.resolve_name(made.class_path)
    if not made.parts:
        return kind.from_dict(dict(made.config))
    joined = kind(modules := [parts.pop(name) for name in made.parts])
    guard_joined(joined, modules)
    return joined


def _key(member: Member) -> Mapping[str, Any]:
    """Returns what a network's engine was built from, or nothing if its graph runs in its place."""
    return {} if member.built.why_not_run else manifest_of(member.built.files[0].path).inputs


def _opened(member: Member) -> Engine:
    built, paths = member.built, [file.path for file in member.built.files]
    if built.why_not_run:
        first, *others = map(open_graph, paths)
        return first.with_graphs(others)
    return open_sizes(paths, built.run_options, built.weights and built.weights.path.parent)


def _scheduler(assembly: Assembly) -> Any:
    return make_scheduler(assembly.scheduler_config, assembly.scheduler) if assembly.scheduler_config else None


def assemble(assembly: Assembly, tell: Callable[[str], None] = progress.info) -> Assembled:
    """Makes the pipeline, and tells which of its networks run without their engines."""
    members, scheduler = assembly.networks, _scheduler(assembly)
    if assembly.record:
        for part, why in assembly.record["in_pytorch"].items():
            tell(in_pytorch_notice(part, why))
    for reason in filter(None, dict.fromkeys(member.built.why_not_run for member in members.values())):
        names = ", ".join(name for name, member in members.items() if member.built.why_not_run == reason)
        tell(f"using the optimized ONNX for {names}, as the engine cannot run here: {reason}")
    keys = {name: _key(member) for name, member in members.items()}
    # An engine that streams its weights takes the memory that the others have left.
    in_order = sorted(members, key=lambda name: bool(keys[name].get("weight_streaming")))
    engines = {name: _opened(members[name]) for name in in_order}
    if any(key.get("offload_copy") and key["target"] != "ref" for key in keys.values()):
        tell("tensors go through the host at every step; with offload_copy=false they stay on the GPU")
    return Assembled(around(engines, assembly, scheduler), engines)


def _around_observed(engines: Mapping[str, Engine], assembly: Assembly, scheduler: Any, device: torch.device) -> Any:
    from modelkiln.runtime import any_pipeline, stand_ins

    record = assembly.record or {}
    parts = {"scheduler": scheduler} if scheduler else {}
    limits, lenders = assembly.rules.prompt_limits, lenders_in(record)
    # A stand-in takes what it borrows from the parts that are made before it.
    for part in sorted(record["parts"], key=lambda part: part not in lenders):
        library, class_name, config = record["parts"][part]
        if part in record["in_pytorch"]:
            parts[part] = any_pipeline.load_network(library, class_name, assembly.tokenizers[part]).to(device)
        elif config is None:
            parts[part] = any_pipeline.read_part(library, class_name, assembly.tokenizers[part])
            if limits and part not in limits.may_cut:
                refuse_to_cut(parts[part], limits)
        else:
            own = {name: member for name, member in assembly.networks.items() if member.part == part}
            parts[part] = stand_ins.stand_in(record, part, own, engines, device, parts)
    family = declared_in(record)
    around = dict.fromkeys(family.pipelines if family else (), any_pipeline.around_of(family, parts))
    additions = Additions(assembly.rules._replace(prompt_limits=None), {}, around)
    parts[assembly.networks[assembly.denoiser].part]._additions = additions
    guard_new_pipelines()
    pipeline = any_pipeline.make_pipeline(assembly.pipeline, record["options"], parts, family.writers if family else ())
    guard_pipeline(pipeline, additions)
    return pipeline


def around(engines: Mapping[str, Engine], assembly: Assembly, scheduler: Any = None) -> Any:
    """Makes the pipeline of engines that are open already."""
    members = assembly.networks
    parts = {"scheduler": scheduler or _scheduler(assembly)}
    device = torch.device(next((engine.device for engine in engines.values() if engine.device != "cpu"), "cpu"))
    if assembly.record:
        return _around_observed(engines, assembly, parts["scheduler"], device)
    additions = Additions(assembly.rules, {})
    for part in dict.fromkeys(member.part for member in members.values()):
        own = {name: member for name, member in members.items() if member.part == part}
        parts[part] = _stand_in(own, engines, device, additions)
    parts[members[assembly.denoiser].part]._additions = additions
    for name, files in assembly.tokenizers.items():
        parts[name] = read_tokenizer(find_family(assembly.family).parts[name], files)
    for name, option in assembly.pipeline_options.items():
        parts[name] = make_part(option, parts) if isinstance(option, WeightlessPart) else option
    guard_new_pipelines()
    named = {assembly.roles.get(name, name): module for name, module in parts.items()}
    return getattr(diffusers, assembly.pipeline)(**named)

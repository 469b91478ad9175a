"""Puts engines into diffusers' own pipelines.

Each is dressed as its library's class, with no layers, so that a pipeline finds every config and attribute
that it looks for. To the pipeline, everything is fp32 on the engines' device.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from modelkiln import progress
from modelkiln.errors import KilnError, suggest
from modelkiln.models import find_network
from modelkiln.models.dims import BATCH
from modelkiln.models.sampling import short_scheduler_name
from modelkiln.models.spec import Config
from modelkiln.runtime.assembly import Assembly, Member
from modelkiln.runtime.engine import Engine, manifest_of, open_engine, open_graph
from modelkiln.runtime.guards import guard_module, guard_pipeline


def _is_unset(value: Any) -> bool:
    # A LoRA's scale of 1 is how its engine was built.
    return (
        value is None
        or value is False
        or (isinstance(value, dict) and value.keys() <= {"scale"} and value.get("scale", 1) == 1)
    )


def run_any_batch(engine: Engine, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Splits a batch that is too large for the engine, and pads one that is too small."""
    if extra := [name for name, value in inputs.items() if name not in engine.inputs and not _is_unset(value)]:
        raise KilnError(
            f"The pipeline gave {extra[0]}, for which {engine.path} has no input. Leave out what causes it. To draw "
            "under control, give controlled=True to modelkiln.pipeline()."
        )
    if absent := [name for name in engine.inputs if inputs.get(name) is None]:
        raise KilnError(f"The pipeline gave no {absent[0]}, which {engine.path} needs.")
    first = next(iter(engine.inputs))
    count, fewest, most = len(inputs[first]), engine.inputs[first].min[0] or 1, engine.inputs[first].max[0]
    batched = [name for name, dims in engine.dims.items() if dims[:1] == [BATCH.name]]
    tensors = {}
    for name, accepted in engine.inputs.items():
        tensor = torch.as_tensor(inputs[name]).to(inputs[first].device, getattr(torch, accepted.dtype))
        tensors[name] = tensor.reshape(-1) if len(accepted.min) == 1 else tensor
    pieces = []
    for start in range(0, count, most or count):
        rows, feed = min(most or count, count - start), dict(tensors)
        for name in batched:
            piece = tensors[name].expand(count, *tensors[name].shape[1:])[start : start + rows]
            feed[name] = torch.cat([piece, *[piece[-1:]] * (fewest - rows)]) if rows < fewest else piece
        pieces.append({name: result[:rows] for name, result in engine(**feed).items()})
    results = {name: torch.cat([piece[name] for piece in pieces]).float() for name in engine.outputs}
    if bad := next((name for name, result in results.items() if not result.isfinite().all()), None):
        raise KilnError(f"{engine.path} gave values that are not finite in {bad}. Its `verify` task names the cause.")
    return results


def _dressed(member: Member, engine: Engine, device: torch.device) -> Any:
    if (network := find_network(member.network)).stand_in is None:
        raise KilnError(f"The network {network.name} declares no `stand_in`, so a pipeline cannot call it.")
    with init_empty_weights():
        module = network.architecture.instantiate(member.config)
    module.engine = engine
    network.stand_in(module, partial(run_any_batch, engine))
    guard_module(module, device)
    return module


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
        each.part: open_graph(each.file.path) if each.why_not_run else open_engine(each.file.path, each.run_options)
        for each in sorted(members.values(), key=lambda each: bool(_built(each).get("weight_streaming")))
    }  # An engine that streams its weights takes the memory that the others have left.
    device = torch.device(next((engine.device for engine in engines.values() if engine.device != "cpu"), "cpu"))
    if any(_built(each).get("offload_copy") and _built(each)["target"] != "ref" for each in members.values()):
        tell("tensors go through the host at every step; with offload_copy=false they stay on the GPU")
    parts |= {each.part: _dressed(each, engines[each.part], device) for each in members.values()}
    for name, files in assembly.tokenizers.items():
        parts[name] = transformers.AutoTokenizer.from_pretrained(next(iter(files.values())).path.parent)
    pipeline = getattr(diffusers, assembly.pipeline)(**parts, **assembly.pipeline_options)
    guard_pipeline(pipeline, assembly.call_defaults)
    return pipeline

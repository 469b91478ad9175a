"""Implements `inspect`, which reads from an artifact's manifests what it holds and where it came from."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from doit.cmd_base import DoitCmdBase

from modelkiln.backends.base import figures_in
from modelkiln.backends.fitting import Memory
from modelkiln.builder.task import Task
from modelkiln.cli import tables
from modelkiln.cli.commands.audit import described, is_built, weight_rows
from modelkiln.cli.commands.base import PlanningCommand, as_json, option
from modelkiln.cli.words import overrides, shown, typed_in
from modelkiln.config.table import expand
from modelkiln.errors import KilnError
from modelkiln.models import EXAMPLE_ARTIFACT, registry
from modelkiln.plan import Plan, names
from modelkiln.plan.inventory import BuiltEngine, built_engines
from modelkiln.stages import CALIBRATE
from modelkiln.stages.provenance import LIBRARIES
from modelkiln.store import manifest
from modelkiln.store.files import read_own_json
from modelkiln.store.layout import LAYOUT, WEIGHTS, parse_layout
from modelkiln.store.provenance import Report
from modelkiln.util.wording import count, human_size, human_time

_SETTINGS = ("precision", "opset", "keep_fp32", "runtime_weights", "calibration", "quantized_layers", "fp8_attention")
_FIGURES: dict[str, Callable[[int], str]] = {
    "kernels": lambda number: count(number, "kernel"),
    "fused_attention": lambda number: f"{number} of them fused attention",
    "quantized_kernels": lambda number: f"{number} of them products of 8 or 4 bits",
    "activation_bytes": lambda size: f"{human_size(size)} of activations",
    "int8_products": lambda number: f"{count(number, 'product')} in int8",
    "float_products": lambda number: f"{number:,} in float",
    "quantized_bytes": lambda size: f"{human_size(size)} of weights in 8 or 4 bits",
    "pieces": lambda number: count(number, "piece"),
    "links": lambda number: f"run as {count(number, 'link')}",
    "kept_weight_bytes": lambda size: f"{human_size(size)} of weights read only for a new timestep or prompt",
    "kept_kernels": lambda number: f"{count(number, 'kernel')} more for those",
}


def _recorded_source(last: Task, engines: Sequence[Report]) -> Report:
    """Describes the weights that the settings' engine was built with, or else the latest that are on disk."""
    own = [engine["weights"] for engine in engines if Path(engine["path"]) in last.outputs]
    exported = manifest.read(manifest.path_for(last.folder / WEIGHTS))
    others = [exported.stats.get("weights_from", {})] if exported else [engine["weights"] for engine in engines]
    weights, *_ = (*own, *others, {})
    first, *_ = weights.get("sources") or [{"source": "not recorded"}]
    loras = [f"{lora['source']} × {lora['scale']:g}" for lora in weights.get("loras", ())]
    return {"source": first["source"], "commit": first.get("commit"), "LoRAs": loras}


def _source(plan: Plan, last: Task, stages: Report, engines: Sequence[Report]) -> Report:
    """Describes the source of what is on disk. The settings give its whole path, for as long as they are right."""
    planned = plan.models[last.model]
    artifact = planned.artifacts[last.artifact]
    has_weights = engines or "key" in stages.get("export", ())
    is_current = stages[last.stage if engines else "export"]["state"] == "fresh" if has_weights else True
    if artifact.kind != "tokenizer" and not is_current:
        return _recorded_source(last, engines)
    if last.problem or not artifact.precision:
        return {"source": ", ".join(source.text for source in planned.settings.sources) or "the built-in miniature"}
    model, spec = artifact.model, artifact.spec
    location = model.part(spec.part).location
    return {
        "source": str(location),
        "commit": location.tree.version(),
        "class": artifact.network.architecture.name,
        "LoRAs": [f"{lora.location} × {lora.scale(spec.part):g}" for lora in model.loras(spec.part)],
    }


def _engine(engine: BuiltEngine, weights: Sequence[Report]) -> Report:
    built, verified = engine.record.inputs, engine.findings("verify")
    weight_bytes = sum(weight["bytes"] for weight in weights) if built.get("runtime_weights") else engine.record.size
    return {
        "path": str(engine.path),
        **engine.status._asdict(),
        "bytes": engine.record.size,
        "compiler": f"{built.get('backend')} {built.get('compiler version')}",
        "GPU": built.get("GPU"),
        **({"tuned": built["tuned"]} if "tuned" in built else {}),
        "key": engine.record.key,
        "stats": figures_in(engine.record.stats),
        "memory": Memory.of(weight_bytes, engine.record.stats)._asdict(),
        "weights": engine.weights,
        "verify": verified and {name: verified.stats[name] for name in ("onnx", "engine")},
    }


def _weights(chain: Sequence[Task]) -> list[Report]:
    layouts = [task.folder / LAYOUT for task in chain if task.stage == "trace"]
    try:
        slots = [slot for layout in layouts for slot in parse_layout(read_own_json(layout))]
    except (KeyError, TypeError):
        return []
    return [{"name": slot.name, "dtype": slot.dtype, "shape": slot.shape, "bytes": slot.length} for slot in slots]


def report_on(plan: Plan, last: Task) -> Report:
    chain = last.own_chain
    stages: Report = {}
    facts: Report = {}
    for task in chain:
        stage = stages[task.stage] = task.status(plan.executor.scan)._asdict()
        path = task.steps[0].manifest_path if task.steps else next((path for path, _ in task.manifests_on_disk()), None)
        if path and (record := manifest.read(path)):
            stage |= {"key": record.key, "bytes": record.size, "seconds": record.seconds}
            stage |= {"written": time.strftime("%Y-%m-%d %H:%M", time.localtime(path.stat().st_mtime))}
            if task.stage not in ("compile", CALIBRATE):
                facts |= record.inputs | record.stats
    if not any("key" in stage for name, stage in stages.items() if name != "checkpoint"):
        last.check()
        raise KilnError(f"{last.artifact} has not been built, so there is nothing to inspect. Run {last.name} first.")
    passes = facts.get("passes") or [{"before": {"nodes": facts.get("nodes")}, "after": {"nodes": None}}]
    settings = (*_SETTINGS, *registry().options, "sequence_length", "tracer")
    weights = _weights(chain)
    engines = [_engine(engine, weights) for engine in built_engines(plan, last)]
    return {
        "artifact": f"{last.model}/{last.artifact}",
        **facts.get("interface", {"inputs": {}, "outputs": {}}),
        "nodes": {"traced": passes[0]["before"]["nodes"], "optimized": passes[-1]["after"]["nodes"]},
        "operators": facts.get("operators", {}),
        "weights": weights,
        "engines": engines,
        "stages": stages,
        "provenance": _source(plan, last, stages, engines) | {name: facts[name] for name in settings if name in facts},
        "versions": {name: facts[name] for name in LIBRARIES if facts.get(name)},
    }


def _shape(dims: Sequence[Any]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def _wrapped(items: Sequence[str]) -> list[str]:
    """Wraps a list to the page, with no break inside an item."""
    text = ", ".join(item.replace(" ", "\0") for item in items)
    return tables.wrapped(text, "  ", "  ").replace("\0", " ").splitlines()


def _graph_lines(report: Report) -> list[str]:
    nodes = [f"{number:,} nodes {what}" for what, number in report["nodes"].items() if number]
    return _wrapped(nodes) + _wrapped([f"{name} {number}" for name, number in report["operators"].items()])


def _weight_lines(weights: Sequence[Report], every_one: bool) -> list[str]:
    rows = [[weight["name"], weight["dtype"], _shape(weight["shape"])] for weight in weights] if every_one else []
    lines = tables.table(rows, indent="  ")
    for dtype, number in Counter(weight["dtype"] for weight in weights).most_common():
        values = sum(math.prod(weight["shape"]) for weight in weights if weight["dtype"] == dtype)
        size = sum(weight["bytes"] for weight in weights if weight["dtype"] == dtype)
        lines.append(f"  {count(number, 'tensor')} in {dtype}: {count(values, 'parameter')}, {human_size(size)}")
    return lines


def _engine_lines(engines: Sequence[Report], folder: str) -> Iterator[str]:
    for engine in engines:
        yield "  " + engine["path"].removeprefix(folder)[1:]
        state = engine["state"] if engine["state"] == "fresh" else f"{engine['state']} ({engine['reason']})"
        built_on = engine["GPU"] if engine.get("tuned", True) else "not tuned"
        yield "    " + ", ".join(filter(None, [state, human_size(engine["bytes"]), engine["compiler"], built_on]))
        if figures := [_FIGURES[name](value) for name, value in engine["stats"].items() if name in _FIGURES]:
            yield "    " + ", ".join(figures)
        yield f"    memory on its device: {Memory(**engine['memory'])}"
        if engine["state"] != "fresh":
            yield from (f"    {label}: {text}" for label, text in weight_rows(engine["weights"]))
        for what, result in (engine["verify"] or {}).items():
            yield f"    verify, {what}: {result['result']} ({result['why']})"


def _stage_lines(stages: Report) -> list[str]:
    rows = []
    for name, stage in stages.items():
        cost = built = ["", ""]
        if "key" in stage:
            cost = [human_size(stage["bytes"]), human_time(stage["seconds"] or 0)]
            built = [stage["written"], f"key {stage['key'][:12]}"]
        rows.append([name, stage["state"], *cost, *built])
    return tables.table(rows, right=(2, 3), indent="  ")


def _as_text(report: Report, last: Task, every_weight: bool) -> Iterator[str]:
    def tensors(kind: str) -> list[str]:
        return tables.table([[name, dtype, _shape(dims)] for name, (dtype, dims) in report[kind].items()], indent="  ")

    given = {name: value for name, value in report["provenance"].items() if value}
    rows = [[name, ", ".join(value) if isinstance(value, list) else str(value)] for name, value in given.items()]
    provenance = tables.table(rows, indent="  ")
    sections = {
        "Inputs": tensors("inputs"),
        "Outputs": tensors("outputs"),
        "Graph": _graph_lines(report),
        "Weights": _weight_lines(report["weights"], every_weight),
        "Engines": list(_engine_lines(report["engines"], str(last.folder))),
        "Stages": _stage_lines(report["stages"]),
        "Provenance": provenance + _wrapped([f"{name} {version}" for name, version in report["versions"].items()]),
    }
    yield shown(last.folder)
    for title, lines in sections.items():
        yield from ["", title, *lines] if lines else []


class Inspect(PlanningCommand, DoitCmdBase):
    doc_purpose = "show what an artifact, a bundle or an engine was built from"
    doc_usage = "ARTIFACT or PATH"
    cmd_options = (
        option("weights", bool, False, "list every weight"),
        option("json", bool, False, "print it all as JSON"),
    )

    def execute(self, params: Any, args: list[str]) -> Any:
        """Reads a path before doit loads the project, which need not exist."""
        if len(args) != 1 or not is_built(path := expand(args[0], typed_in())):
            return super().execute(params, args)
        if idle := next(iter(overrides()), "--weights" if params["weights"] else None):
            raise KilnError(f"{args[0]} is read as it is, so {idle} cannot apply. Leave it out.")
        return print(described(path, params["json"]))

    def _execute(self, weights: bool, json: bool, pos_args: list[str]) -> Any:
        if len(pos_args) != 1:
            raise KilnError(
                f"`inspect` takes one artifact or path, after any options, as in: inspect {EXAMPLE_ARTIFACT}"
            )
        try:
            task = names.select_one(pos_args[0], self.plan)
        except KilnError as error:
            path = expand(pos_args[0], typed_in())
            if os.path.exists(path) or ("/" in pos_args[0] and os.path.isdir(path.parent)):  # noqa: PTH110, PTH112
                raise KilnError(f"{pos_args[0]} is no bundle's folder and no engine file. {error}") from None
            raise
        lasts = {(last.model, last.artifact): last for last in self.plan.last_tasks}
        if (last := lasts.get((task.model, task.artifact))) is None:
            raise KilnError(f"{task.name} is not of one artifact. Name one, such as {EXAMPLE_ARTIFACT}.")
        with self.reading():
            report = report_on(self.plan, last)
        return print(as_json(report) if json else "\n".join(_as_text(report, last, weights)))

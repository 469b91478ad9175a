"""Settings become a plan: every task's name, its steps and the tasks that come before it."""

from collections.abc import Callable, Collection
from pathlib import Path

from modelkiln.backends.placement import Placement
from modelkiln.checkpoints.locate import Locator
from modelkiln.checkpoints.loras import Lora
from modelkiln.checkpoints.pipeline import open_pipeline
from modelkiln.checkpoints.trees import Place
from modelkiln.config.settings import ONNX_COMPONENT, Build, Model, Project
from modelkiln.config.values import PRECISIONS
from modelkiln.errors import KilnError, explain
from modelkiln.models import COMPONENT_NAMES, custom
from modelkiln.models.declaration import Component
from modelkiln.stages import CHAIN, PRODUCTS, TRIALS
from modelkiln.stages.bench import Bench
from modelkiln.stages.bundle import Bundle
from modelkiln.stages.checkpoint import Checkpoint
from modelkiln.stages.compile import Compile
from modelkiln.stages.export import Export
from modelkiln.stages.exported import Exported
from modelkiln.stages.onnx_source import OnnxCheckpoint, OnnxExport
from modelkiln.stages.optimize import Optimize
from modelkiln.stages.product import Product
from modelkiln.stages.sample import Sample
from modelkiln.stages.subject import Context, describe
from modelkiln.stages.task import Plan, Task
from modelkiln.stages.tokenizer import ExportTokenizer, Vocabulary
from modelkiln.stages.trace import Trace
from modelkiln.stages.verify import Verify
from modelkiln.stages.workshop import Workshop


class _ModelPlanner:
    def __init__(self, plan: Plan, model: Model, locator: Locator) -> None:
        self.plan, self.model, self.name, self.locator = plan, model, model.name, locator
        self.root = plan.project.artifacts / model.name
        self.defaults: dict[str, Task] = {}
        """Each component's last task at its default precision."""

    def _end_with(self, component: str, last: Task, is_default: bool = True) -> None:
        self.plan.end_with(last, is_default)
        if is_default:
            self.defaults[component] = last

    def _impossible(self, stage: str, artifact: str, error: KilnError | OSError, *after: Task) -> Task:
        """A task that says why it cannot run, so that the rest of the project still builds, lists and cleans."""
        problem = explain(error) if isinstance(error, OSError) else error
        return self.plan.add(Task(stage, self.name, artifact, self.root / artifact, [], after, problem))

    def _unreadable(self, component: str, error: KilnError | OSError) -> None:
        first = self._impossible("checkpoint", component, error)
        stages = CHAIN[2:3] if component.startswith("tokenizer") else CHAIN[2 if component == ONNX_COMPONENT else 1 :]
        for artifact in [f"{component}_{precision}" for precision in PRECISIONS] if "trace" in stages else [component]:
            task = first
            for stage in stages:
                task = self._impossible(stage, artifact, error, task)
            self._end_with(component, task, artifact == component or artifact.endswith("fp16"))
            for stage in TRIALS if "trace" in stages else ():
                self._impossible(stage, artifact, error, task)

    def _placements(self, build: Build) -> list[Placement]:
        return [self.plan.workshop.place(build.backend, target) for target in build.target]

    def _compile(self, folder: Path, precision: str | None, export: Exported, optimize: Optimize, after: Task) -> Task:
        placements = self._placements(export.build)
        honoured = {name for each in placements for name in each.backend.options}
        steps = [Compile(folder, precision, export, optimize, each, honoured) for each in placements]
        task = self.plan.add_steps(self.name, list({step.label: step for step in steps}.values()), after)
        task.spares_chain = self.plan.workshop.cache is not None and isinstance(export, Export)
        self.plan.notices[task.name] = [
            f"Backend: {each.backend.name} ({each.why}); backend=NAME takes another." for each in placements if each.why
        ]
        return task

    def _tokenizer(self, component: Component, context: Context) -> None:
        folder, build = self.root / component.name, self.model.builds[component.name]
        vocabulary = Vocabulary(folder, context.part(component.part))
        export = ExportTokenizer(folder, vocabulary, build, context.token_count(component, build))
        first = self.plan.add_steps(self.name, [vocabulary])
        self._end_with(component.name, self.plan.add_steps(self.name, [export], first))

    def _network(self, component: Component, context: Context) -> None:
        build = self.model.builds[component.name]
        subject = describe(component, build, context)
        preferred = {each.backend.default_precision for each in self._placements(build)}
        default = (preferred.pop() if len(preferred) == 1 and not build.precision else None) or subject.safe_precision
        checkpoint = Checkpoint(self.root / component.name, subject)
        first, graphs = self.plan.add_steps(self.name, [checkpoint]), {}
        for precision in PRECISIONS:
            trace = Trace(folder := self.root / f"{component.name}_{precision}", checkpoint, precision)
            export, optimize, task = (
                Export(folder, trace),
                Optimize(folder, trace, not subject.network.declaration),
                first,
            )
            for step in (trace, export, optimize):
                task = self.plan.add_steps(self.name, [step], task)
            graphs[precision] = export, optimize, task
            export, optimize, optimized = graphs["fp32" if build.quantize else precision]
            compiled = self._compile(folder, precision, export, optimize, optimized)
            self._end_with(component.name, compiled, precision == default)
            for trial in (Verify, Bench):
                steps = [trial(step, export) for step in compiled.steps if isinstance(step, Compile)]
                self.plan.add_steps(self.name, steps, compiled if any(s.has_engine for s in steps) else optimized)

    def _onnx_file(self, place: Place) -> None:
        if self.model.parts or self.model.loras or self.model.modules:
            raise KilnError(f"{place} is an ONNX file, which takes no parts, modules or LoRAs. Remove those settings.")
        checkpoint = OnnxCheckpoint(folder := self.root / ONNX_COMPONENT, place)
        export = OnnxExport(folder, checkpoint, self.model.builds[ONNX_COMPONENT])
        optimize, task = Optimize(folder, export, portable=False), self.plan.add_steps(self.name, [checkpoint])
        for step in (export, optimize):
            task = self.plan.add_steps(self.name, [step], task)
        self._end_with(ONNX_COMPONENT, self._compile(folder, None, export, optimize, task))

    def _product(self, kind: Callable[..., Product], stage: str, context: Context) -> None:
        try:
            step = kind(self.root / stage, self.model, context, self.defaults)
        except (KilnError, OSError) as error:
            self._impossible(stage, stage, error)
        else:
            self.plan.add_steps(self.name, [step], *step.members.values())

    def add_tasks(self) -> None:
        source, locate = self.model.source, self.locator.locate
        is_onnx = source is not None and source.text.lower().endswith(".onnx")
        try:
            if source and is_onnx:
                return self._onnx_file(locate(source))
            pipeline = open_pipeline(self.model, self.locator)
        except (KilnError, OSError) as error:
            for name in [ONNX_COMPONENT] if is_onnx else (*COMPONENT_NAMES, *self.model.modules):
                self._unreadable(name, error)
            for stage in PRODUCTS:
                self._impossible(stage, stage, error)
            return None
        own = [custom.component(module.declaration) for module in self.model.modules.values()]
        family, loras = pipeline.family, self.model.loras
        context = Context(pipeline, lambda: [Lora(locate(lora), scale, family) for lora, scale in loras])
        for component in (*family.components, *own):
            if context.has(component.part) and context.has(component.needs or component.part):
                try:
                    (self._network if component.networks else self._tokenizer)(component, context)
                except (KilnError, OSError) as error:
                    self._unreadable(component.name, error)
                if pipeline.notice:
                    self.plan.notices[self.defaults[component.name].chain()[0].name] = [pipeline.notice]
        for kind in (Sample, Bundle):
            self._product(kind, kind.stage, context)
        return None


def make_plan(project: Project, only: Collection[str] | None = None, may_download: bool = True) -> Plan:
    """`only` names the models to plan, so that the others cost no time and no network."""
    plan, locator = Plan(project, Workshop(project, may_download)), Locator(project, may_download)
    for model in project.models.values():
        if only is None or model.name in only:
            _ModelPlanner(plan, model, locator).add_tasks()
    return plan

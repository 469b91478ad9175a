"""Works out which files and records a model's bundle has."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError, Pending, explain
from modelkiln.models.spec import NetworkName
from modelkiln.stages import compile
from modelkiln.stages.artifact import ModelContext
from modelkiln.stages.bundle.gate import Excerpt, proof
from modelkiln.stages.bundle.included import IncludedModel, current, found, manifest_of, output_of, own_files
from modelkiln.stages.bundle.layouts import LAYOUTS, TritonModel
from modelkiln.stages.bundle.placing import Placing
from modelkiln.stages.bundle.record import configs_of, how_it_is_called, why_incomplete
from modelkiln.stages.include import inclusions
from modelkiln.stages.provenance import of_component, own_version
from modelkiln.stages.weights import host_regions
from modelkiln.store.keys import File, Unkeyed
from modelkiln.store.layout import (
    ANSWERS,
    BUNDLE,
    BUNDLE_FORMAT,
    GRAPH,
    HOST_WEIGHTS,
    INCLUDED_MODELS,
    Region,
    of_call,
)


class BundleRequest(NamedTuple):
    """Gives each file of a bundle under its path there."""

    configs: Mapping[str, Any]
    files: Mapping[str, File]
    graphs: Mapping[str, tuple[NetworkName | None, File]]
    """Each is given with its network. That of an ONNX source has none."""
    excerpts: Mapping[str, tuple[File, Sequence[Region]]]
    """Each has the bytes of these regions in that file, one after another."""
    triton_models: Mapping[str, TritonModel]
    """Each of these folders gets a config.pbtxt."""
    warnings: Sequence[str]
    answers: Mapping[str, Excerpt] = {}
    broken: Mapping[str, str] = {}
    """This says what has become of each included model that could not be built."""
    faults: Unkeyed[Sequence[str]] = Unkeyed(())
    """The user is told these causes. They may have paths in them, so no manifest does."""


class BundleContents:
    """Holds what a model's bundle is made of. Each file is under its path there."""

    def __init__(self, context: ModelContext, folder: Path) -> None:
        self.context, self.folder = context, folder
        self.model = None if context.is_onnx else context.open()
        artifacts, settings = context.defaults, context.settings.bundle
        tokenizers = [artifact for artifact in artifacts.values() if artifact.kind == "tokenizer"]
        self.tokenizers = {tokenizer.component: tokenizer.declared.has_graph for tokenizer in tokenizers}
        self.engines = {name: artifacts[name].get(compile.engines) for name in artifacts if name not in self.tokenizers}
        self.layout = layout = LAYOUTS[settings.layout](self.engines, self.tokenizers)
        if self.model and self.model.family.record and not layout.has_host_weights:
            raise KilnError(
                f"Triton would not check the guards that the engines of {self.model.family.name} rely on. "
                "Remove layout=triton."
            )
        if context.included and not layout.takes_other_models:
            raise KilnError("A model of Triton's has one set of weights. Remove `include`, or remove layout=triton.")
        self.has_graphs = layout.has_graphs and not settings.engines_only
        configs = configs_of(self.model) if self.model else {}
        self.configs = {layout.path(path): config for path, config in configs.items()}
        with_graphs = self.engines.items() if self.has_graphs else ()
        # Where targets compile graphs of different precisions, the first target's stands.
        self.graphs = {
            f"{name}/{of_call(GRAPH, engine.graph.call)}": (name, engine.graph.optimize)
            for name, own in with_graphs
            for engine in reversed(own)
        }
        self._files = {
            layout.path(f"{name}/{file_name}"): find
            for name, artifact in artifacts.items()
            for file_name, find in own_files(artifact, self.has_graphs).items()
        }
        for name, engine in layout.all_engines():
            home, step = layout.engine_folder(name, engine), engine.step
            self._files |= {f"{home}/{file.name}": output_of(step, file.name) for file in step.outputs}
            self._files[f"{home}/{step.manifest_path.name}"] = manifest_of(step)

    def paths(self) -> list[str]:
        """Returns the files that are known before anything is built."""
        return [BUNDLE, *self.configs, *self.graphs, *self._files]

    def _host_regions(self, name: str, scan: Scan) -> list[Region]:
        first = self.engines[name][0]
        is_read = self.model and not first.graph.layout and self.layout.has_host_weights
        return host_regions(first.source, scan) if is_read else []

    def _shipped(self, name: str) -> dict[str, compile.PlannedEngine]:
        """Returns a network's engines by their paths."""
        return {
            f"{self.layout.engine_folder(name, engine)}/{engine.step.outputs[0].name}": engine
            for engine in self.engines[name]
        }

    def _entry(self, name: str, placing: Placing, scan: Scan) -> dict[str, Any]:
        artifact, digest = self.context.defaults[name], None
        entry: dict[str, Any] = {"artifact": artifact.name, "is_tokenizer": name in self.tokenizers}
        if name in self.tokenizers:
            entry["part"] = name
            entry["engines"] = [self.layout.path(f"{name}/{GRAPH}")] if self.tokenizers[name] else []
        else:
            own, shipped = self.engines[name], self._shipped(name)
            sizes = {
                path: engine.graph.sizes if engine.placement.backend.sized else {} for path, engine in shipped.items()
            }
            digest = own[0].graph.files(scan).weights.digest
            entry |= {"engines": list(sizes), "engine_sizes": sizes}
            entry |= placing.proof(proof(artifact, digest, shipped, scan), self.layout.path(f"{name}/{ANSWERS}"))
            entry |= how_it_is_called(artifact) if self.model else {}
            if run_options := {option: value for engine in own for option, value in engine.run_options.items()}:
                entry["run_options"] = run_options
            if regions := self._host_regions(name, scan):
                starts = itertools.accumulate((region.length for region in regions), initial=0)
                entry["host_weights"] = [
                    region._replace(offset=start)._asdict() for region, start in zip(regions, starts, strict=False)
                ]
        return entry | of_component(artifact, digest)

    def _included(self, placing: Placing, scan: Scan) -> tuple[dict[str, Any], dict[str, str], list[str]]:
        """Returns the included models' entries, what has become of each that is broken, and any faults not yet told."""
        ours = {name: found(own_files(artifact), scan) for name, artifact in self.context.defaults.items()}
        for name, files in ours.items():
            placing.home_of(name, files, name)
        shipped, entries, broken, faults = {name: self._shipped(name) for name in self.engines}, {}, {}, []
        for name, inclusion in self.context.get(inclusions).items():
            prepared = None
            try:
                model: IncludedModel | None = current(prepared := inclusion(), shipped, ours, scan)
            except (KilnError, Pending, OSError) as fault:
                if not self.context.keeps_last_good:
                    raise
                # The model's own task has reported any other fault.
                faults += [str(explain(fault))] if prepared and not isinstance(fault, Pending) else []
                # It imports NumPy, which most plans are spared.
                from modelkiln.stages.bundle.last_good import last_good

                model = last_good(self.folder, name, shipped, scan)
                broken[name] = "keeps its last good weights" if model else "is left out"
            if model:
                entries[name] = placing.model(model, f"{INCLUDED_MODELS}/{name}")
        return entries, broken, faults

    def request(self, scan: Scan) -> BundleRequest:
        model, settings = self.model, self.context.settings
        placing = Placing(found(self._files, scan), dict(self.configs))
        document: dict[str, Any] = {"format": BUNDLE_FORMAT, "model": settings.name, "layout": settings.bundle.layout}
        document |= own_version()
        document["components"] = {name: self._entry(name, placing, scan) for name in self.context.defaults}
        if model:
            document["family"] = model.family.name
            if record := model.family.record:
                document |= {"observed": record, "in_pytorch": record["in_pytorch"]}
            if any(own[0].graph.layout for own in self.engines.values()):
                # It takes these to find the layers that a LoRA's keys name.
                document["configs"] = {target.part: model.config_if_sound(target.part) for target in model.family.loras}
        broken, faults = dict[str, str](), list[str]()
        if self.context.included:
            document["models"], broken, faults = self._included(placing, scan)
        graphs = {}
        for path, (name, optimize) in self.graphs.items():
            network = model.spec(name).module.network if model else None
            graphs[path] = network, scan.output(optimize)
        excerpts = {
            f"{name}/{HOST_WEIGHTS}": (scan.output(own[0].graph.export), regions)
            for name, own in self.engines.items()
            if (regions := self._host_regions(name, scan))
        }
        warnings = self.layout.warnings()
        if model and (lack := why_incomplete(model)):
            warnings.insert(0, lack)
        warnings += [model.pipeline.notice] if model and model.family.record and model.pipeline.notice else []
        configs, served = {BUNDLE: document} | placing.configs, self.layout.triton_models(placing.files, scan)
        request = BundleRequest(configs, placing.files, graphs, excerpts, served, warnings, placing.answers)
        return request._replace(broken=broken, faults=Unkeyed(faults))

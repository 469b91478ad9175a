"""Says where each file of a bundle goes: as optimum lays a pipeline out, or as Triton does its models."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from modelkiln.backends.base import Shapes
from modelkiln.backends.onnxruntime.backend import OnnxRuntime
from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.stages.compile import PlannedEngine
from modelkiln.store.keys import File
from modelkiln.store.layout import GRAPH


class TritonModel(NamedTuple):
    backend: str
    file_name: str
    graph: File
    """The engine has this graph's inputs and outputs."""
    shapes: Shapes
    is_on_gpu: bool


class Optimum:
    """Gives each component a folder, with one inside it for each target."""

    has_graphs = True
    has_host_weights = True
    """It holds the few weights that a pipeline reads besides calling the engines."""
    is_in_first_release = True

    def __init__(self, engines: Mapping[str, Sequence[PlannedEngine]], tokenizers: Mapping[str, bool]) -> None:
        """`tokenizers` says of each whether it has a graph."""
        self._engines, self._tokenizers = engines, tokenizers

    def each_engine(self) -> Iterator[tuple[str, PlannedEngine]]:
        """Yields every engine, with its component."""
        return ((component, engine) for component, own in self._engines.items() for engine in own)

    def check_included(self, models: Collection[str]) -> None:
        """Refuses other models, if it has no place for their weights."""

    def engine_folder(self, component: str, engine: PlannedEngine) -> str:
        return f"{component}/{engine.step.outputs[0].parent.name}"

    def path(self, path: str) -> str:
        """Returns the place of any other file, given its place in this layout."""
        return path

    def triton_models(self, files: Mapping[str, File], scan: Scan) -> dict[str, TritonModel]:
        """Returns the folders that get a config.pbtxt, given the bundle's files."""
        return {}

    def warnings(self) -> list[str]:
        return []


class Triton(Optimum):
    """Makes each engine a model, in version 1. Triton takes every folder at the top for a model."""

    has_graphs = has_host_weights = is_in_first_release = False

    def __init__(self, engines: Mapping[str, Sequence[PlannedEngine]], tokenizers: Mapping[str, bool]) -> None:
        super().__init__(engines, tokenizers)
        if not engines:
            raise KilnError("The model has no engine for Triton to serve. Leave layout=triton out.")
        for _, engine in self.each_engine():
            if (backend := engine.placement.backend).triton_backend is None:
                raise KilnError(
                    f"Triton has no backend for {backend.name}. Use backend=tensorrt or backend=onnxruntime."
                )
            if engine.step.runtime_needs:
                raise KilnError(
                    "Triton cannot give an engine its weights. Use runtime_weights=false with layout=triton."
                )
            if engine.run_options:
                raise KilnError(f"{min(engine.run_options)} can have no effect under Triton. Remove it.")

    def check_included(self, models: Collection[str]) -> None:
        if models:
            raise KilnError("A model of Triton's has one set of weights. Remove `include`, or remove layout=triton.")

    def model_name(self, component: str, engine: PlannedEngine) -> str:
        fellows, sizes, name = self._engines[component], engine.graph.sizes, component
        if any(each.graph.sizes != sizes for each in fellows if each.placement is engine.placement):
            name += f"_{sizes['width']}x{sizes['height']}"
        if any(each.placement is not engine.placement for each in fellows):
            name += f"_{engine.placement.target.name}"
        return name

    def engine_folder(self, component: str, engine: PlannedEngine) -> str:
        return f"{self.model_name(component, engine)}/1"

    def path(self, path: str) -> str:
        folder, name = str(PurePosixPath(path).parent), PurePosixPath(path).name
        if folder in self._engines:
            return f"{self.model_name(folder, self._engines[folder][0])}/{name}"
        if folder not in self._tokenizers:
            return name
        if self._tokenizers[folder]:
            return f"{folder}/1/{name}" if name == GRAPH else path
        component, (first, *_) = next(iter(self._engines.items()))
        return f"{self.model_name(component, first)}/{path}"

    def triton_models(self, files: Mapping[str, File], scan: Scan) -> dict[str, TritonModel]:
        found = {
            name: TritonModel(str(OnnxRuntime.triton_backend), GRAPH, files[self.path(f"{name}/{GRAPH}")], {}, False)
            for name, has_graph in self._tokenizers.items()
            if has_graph
        }
        for component, engine in self.each_engine():
            backend = engine.placement.backend
            found[self.model_name(component, engine)] = TritonModel(
                str(backend.triton_backend),
                engine.step.outputs[0].name,
                scan.output(engine.graph.optimize),
                scan.action(engine.step).inputs["shapes"],
                backend.targets != OnnxRuntime.targets,
            )
        return found

    def warnings(self) -> list[str]:
        found = (engine.placement.backend.triton_warning for _, engine in self.each_engine())
        return list(filter(None, dict.fromkeys(found)))


LAYOUTS = {"optimum": Optimum, "triton": Triton}

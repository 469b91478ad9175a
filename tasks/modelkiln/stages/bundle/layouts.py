"""Says where each file of a bundle goes: as optimum lays a pipeline out, or as Triton does its models."""

from collections.abc import Iterator, Mapping, Sequence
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

    has_graphs = takes_other_models = True
    has_host_weights = True
    """The bundle holds the few weights that a pipeline reads besides calling the engines."""

    def __init__(self, engines: Mapping[str, Sequence[PlannedEngine]], tokenizers: Mapping[str, bool]) -> None:
        """`tokenizers` says of each whether it has a graph."""
        self._engines, self._tokenizers = engines, tokenizers

    def all_engines(self) -> Iterator[tuple[str, PlannedEngine]]:
        """Yields every engine, with its component."""
        return ((component, engine) for component, own in self._engines.items() for engine in own)

    def engine_folder(self, component: str, engine: PlannedEngine) -> str:
        return f"{component}/{engine.step.outputs[0].parent.name}"

    def path(self, path: str) -> str:
        """Returns the path of any file but an engine, given the path that optimum's layout has for it."""
        return path

    def triton_models(self, files: Mapping[str, File], scan: Scan) -> dict[str, TritonModel]:
        """Returns the folders that get a config.pbtxt, given the bundle's files."""
        return {}

    def warnings(self) -> list[str]:
        return []


class Triton(Optimum):
    """Makes each engine a model, in version 1. Triton takes every folder at the top for a model."""

    has_graphs = takes_other_models = has_host_weights = False

    def __init__(self, engines: Mapping[str, Sequence[PlannedEngine]], tokenizers: Mapping[str, bool]) -> None:
        super().__init__(engines, tokenizers)
        if not engines:
            raise KilnError("The model has no engine for Triton to serve. Leave layout=triton out.")
        for _, engine in self.all_engines():
            if (backend := engine.placement.backend).triton_backend is None:
                raise KilnError(
                    f"Triton has no backend for {backend.name}. Use backend=tensorrt or backend=onnxruntime."
                )
            if engine.step.runtime_needs:
                raise KilnError(
                    "Triton cannot give an engine its weights. Use runtime_weights=false with layout=triton, "
                    "and no split."
                )
            if engine.run_options:
                raise KilnError(f"{min(engine.run_options)} can have no effect under Triton. Remove it.")

    def model_name(self, component: str, engine: PlannedEngine) -> str:
        fellows, sizes = self._engines[component], engine.graph.sizes
        name = component
        if any(other.graph.sizes != sizes for other in fellows if other.placement is engine.placement):
            name += f"_{sizes['width']}x{sizes['height']}"
        if any(other.placement is not engine.placement for other in fellows):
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
        for component, engine in self.all_engines():
            backend, step = engine.placement.backend, engine.step
            graph, shapes = scan.output(engine.graph.optimize), scan.action(step).inputs["shapes"]
            is_on_gpu = backend.targets != OnnxRuntime.targets
            served = TritonModel(str(backend.triton_backend), step.outputs[0].name, graph, shapes, is_on_gpu)
            found[self.model_name(component, engine)] = served
        return found

    def warnings(self) -> list[str]:
        found = (engine.placement.backend.triton_warning for _, engine in self.all_engines())
        return list(filter(None, dict.fromkeys(found)))


LAYOUTS = {"optimum": Optimum, "triton": Triton}

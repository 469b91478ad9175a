"""Says where each file of a bundle goes: as optimum lays a pipeline out, or as Triton does its models."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from modelkiln.errors import KilnError
from modelkiln.stages.compile import Engine
from modelkiln.store.layout import GRAPH


class Optimum:
    """Gives each component a folder, with one inside it for each target."""

    has_graphs = True

    def __init__(self, engines: Mapping[str, Sequence[Engine]], tokenizers: Mapping[str, bool]) -> None:
        """`tokenizers` says of each whether it has a graph."""
        self._engines, self._tokenizers = engines, tokenizers

    def engine_folder(self, component: str, engine: Engine) -> str:
        return f"{component}/{engine.step.outputs[0].parent.name}"

    def path(self, path: str) -> str:
        """Returns the place of any other file, given its place in this layout."""
        return path

    def warnings(self) -> list[str]:
        return []


class Triton(Optimum):
    """Makes each engine a model, in version 1. Triton takes every folder at the top for a model."""

    has_graphs = False

    def __init__(self, engines: Mapping[str, Sequence[Engine]], tokenizers: Mapping[str, bool]) -> None:
        super().__init__(engines, tokenizers)
        if not engines:
            raise KilnError("The model has no engine for Triton to serve. Leave layout=triton out.")
        for engine in (engine for own in engines.values() for engine in own):
            if (backend := engine.placement.backend).triton_backend is None:
                raise KilnError(
                    f"Triton has no backend for {backend.name}. Use backend=tensorrt or backend=onnxruntime."
                )
            if engine.step.companions:
                raise KilnError(
                    "Triton cannot give an engine its weights. Use runtime_weights=false with layout=triton."
                )
            if engine.run_options:
                raise KilnError(f"{min(engine.run_options)} can have no effect under Triton. Remove it.")

    def model_name(self, component: str, engine: Engine) -> str:
        fellows, sizes, name = self._engines[component], engine.graph.sizes, component
        if any(each.graph.sizes != sizes for each in fellows if each.placement is engine.placement):
            name += f"_{sizes['width']}x{sizes['height']}"
        if any(each.placement is not engine.placement for each in fellows):
            name += f"_{engine.placement.target.name}"
        return name

    def engine_folder(self, component: str, engine: Engine) -> str:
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

    def warnings(self) -> list[str]:
        found = (engine.placement.backend.triton_warning for own in self._engines.values() for engine in own)
        return list(filter(None, dict.fromkeys(found)))


LAYOUTS = {"optimum": Optimum, "triton": Triton}

"""Opens any backend's engine as the same kind of callable."""

import contextlib
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from modelkiln.backends import all_backends
from modelkiln.backends.base import LOW_VRAM, Backend, Runner
from modelkiln.backends.placement import first_runnable, why_not_runnable
from modelkiln.errors import KilnError, suggest
from modelkiln.runtime.chain import ChainRunner, share_weights
from modelkiln.runtime.low_vram import LowVramRunner
from modelkiln.runtime.streaming import make_room
from modelkiln.runtime.weights import BoundWeights, WholeWeights
from modelkiln.store import manifest
from modelkiln.store.layout import GUARDS
from modelkiln.util import formulas
from modelkiln.util.arrays import is_tensor, to_numpy, to_torch
from modelkiln.util.wording import count

_BUILD_FOR_IT = "Build for this call, by adding its size to `sizes` or its arguments to the model's [call] table."
Folder = str | os.PathLike[str]


def _span(low: int | None, high: int | None) -> str:
    if low is None:
        return "any"
    return str(low) if low == high else f"{low}..{high}"


class Accepted(NamedTuple):
    """Says what an input takes. None in a shape is any size."""

    dtype: str
    min: list[int | None]
    max: list[int | None]

    def __str__(self) -> str:
        sizes = zip(self.min, self.max, strict=True)
        return f"{self.dtype}[{', '.join(_span(low, high) for low, high in sizes)}]"

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.min) and all(
            low is None or high is None or low <= size <= high
            for size, low, high in zip(shape, self.min, self.max, strict=True)
        )


class Changer(Protocol):
    """Changes an engine's runtime weights. That takes the code that reads checkpoints, which `load` supplies."""

    def set_weights(
        self, model: str | None, bundle: Folder | None, build: bool | None, settings: Mapping[str, Any]
    ) -> None: ...

    def set_loras(self, loras: Sequence[Any]) -> None: ...


def _accepted(interface: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Accepted]:
    found = {}
    for name, (dtype, dims) in interface["inputs"].items():
        smallest, _, largest = shapes.get(name, [[dim if isinstance(dim, int) else None for dim in dims]] * 3)
        found[name] = Accepted(dtype, smallest, largest)
    return found


def _spanning(several: Sequence[Accepted]) -> Accepted:
    def side(pick: Callable[..., Any], shapes: Sequence[list[Any]]) -> list[int | None]:
        return [None if None in sizes else pick(sizes) for sizes in zip(*shapes, strict=True)]

    dtypes, smallest, largest = zip(*several, strict=True)
    return Accepted(dtypes[0], side(min, smallest), side(max, largest))


class Engine:
    """Runs an engine on NumPy arrays or torch tensors, given by name or in order. It returns the same kind.

    Where there is one engine for each of several sizes, each call goes to the one that its inputs fit.
    """

    def __init__(self, path: Path, interface: Mapping[str, Any], *sizes: tuple[Runner, Mapping[str, Any]]) -> None:
        """Each of `sizes` is a loaded engine, with the shapes that it was built for."""
        self._runners = [runner for runner, _ in sizes]
        self.path, self.device = path, self._runners[0].device
        self.bound: BoundWeights | None = None
        self.read_weight: Callable[[str], Any] | None = None
        """This function gives the current values of one weight, where they are at hand."""
        self.changer: Callable[[], Changer] | None = None
        """This gives the same object at each call, and may import its code at the first."""
        self.guards: Mapping[str, Any] = interface.get(GUARDS, {})
        """These say what the graph relies on besides its inputs' shapes."""
        self.outputs: list[str] = [name for name in interface["outputs"] if not (name == GUARDS and self.guards)]
        self._other_graphs: dict[int, Engine] = {}
        self.sizes = [_accepted(interface, shapes) for _, shapes in sizes]
        self.inputs = {name: _spanning([accepted[name] for accepted in self.sizes]) for name in interface["inputs"]}
        self.dims = {name: dims for name, (_, dims) in interface["inputs"].items()}

    @property
    def graphs(self) -> dict[int, "Engine"]:
        """Returns by its number the engine of each of a network's graphs, of which this is the first."""
        return {self.guards.get("call", 0): self, **self._other_graphs}

    def with_graphs(self, others: Sequence["Engine"]) -> "Engine":
        self._other_graphs = {number: engine for other in others for number, engine in other.graphs.items()}
        return self

    def __repr__(self) -> str:
        return f"Engine({', '.join(f'{name}: {accepted}' for name, accepted in self.inputs.items())})"

    def _changing(self, method: str) -> Changer:
        if self.changer is None:
            raise KilnError(
                f"{self.path} has its weights embedded, so {method} cannot change them. "
                "A network's engine takes new ones if it is built with runtime_weights = true."
            )
        return self.changer()

    def set_weights(
        self, model: str | None = None, *, bundle: Folder | None = None, build: bool | None = None, **settings: Any
    ) -> None:
        """Takes the current weights of a model of the project, by default its own, or of a model in a bundle."""
        self._changing("set_weights").set_weights(model, bundle, build, settings)

    def set_loras(self, loras: Sequence[Any]) -> None:
        """Replaces its LoRAs with these pairs of a source and a scale. An empty list removes them."""
        self._changing("set_loras").set_loras(loras)

    def _checked(self, name: str, value: Any) -> Any:
        accepted = self.inputs[name]
        if accepted.dtype == "string":
            texts = [value] if isinstance(value, str) else value
            if isinstance(texts, list | tuple | np.ndarray) and all(isinstance(text, str) for text in texts):
                return np.array(texts, object)
            raise KilnError(f"{name} must be a string or a list of strings, not {reprlib.repr(value)}.")
        if not isinstance(value, np.ndarray) and not is_tensor(value):
            raise KilnError(f"{name} must be a NumPy array or torch tensor of {accepted}, not {reprlib.repr(value)}.")
        if (dtype := str(value.dtype).removeprefix("torch.")) != accepted.dtype:
            raise KilnError(f"{name} must be {accepted.dtype}, not {dtype}. Cast it first.")
        return value

    def _runner_for(self, values: Mapping[str, Any]) -> Runner:
        fitting = list(range(len(self.sizes)))
        for name, value in values.items():
            if not (still := [index for index in fitting if self.sizes[index][name].fits(tuple(value.shape))]):
                taken = " or ".join(dict.fromkeys(str(self.sizes[index][name]) for index in fitting))
                raise KilnError(
                    f"{name} has shape {list(value.shape)}, and this engine takes {taken}. Load one built for that "
                    "size, with settings such as sizes=, height=, width=, batch= or sequence_length=."
                )
            fitting = still
        return self._runners[fitting[0]]

    def _check_agreement(self, values: Mapping[str, Any]) -> None:
        first: dict[str, tuple[str, int]] = {}
        for name, value in values.items():
            for dim, size in zip(self.dims[name], value.shape, strict=True):
                other, wanted = first.setdefault(dim, (name, size)) if isinstance(dim, str) else (name, size)
                if size != wanted:
                    raise KilnError(f"{dim} is {wanted} in {other} and {size} in {name}. Make them equal.")
        sizes = {dim: size for dim, (_, size) in first.items()}
        for condition in self.guards.get("sizes", ()):
            if not formulas.evaluate(condition, sizes):
                raise KilnError(
                    f"The graph of {self.path} is right only where {formulas.spelt(condition)}, and this call has "
                    f"{', '.join(f'{dim} = {size}' for dim, size in sizes.items())}. {_BUILD_FOR_IT}"
                )

    def _check_values(self, holds: Any) -> None:
        if not holds.all():
            module = self.guards["values"][holds.tolist().index(0)] or "the top module"
            raise KilnError(
                f"The graph of {self.path} is right only for the values that {module} read of its inputs when it was "
                f"traced, and this call has others. {_BUILD_FOR_IT}"
            )

    def _by_name(self, in_order: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments by name, and refuses all but one for each input."""
        given = dict(zip(self.inputs, in_order, strict=False))
        if len(in_order) > len(self.inputs):
            takes = f"{count(len(self.inputs), 'input')} ({', '.join(self.inputs)})"
            raise KilnError(f"The engine takes {takes}, and was given {len(in_order) + len(named)}. Give each once.")
        if twice := next((name for name in given if name in named), None):
            raise KilnError(f"{twice} is given both by position and by name. Give it once.")
        given |= named
        if unknown := next((name for name in given if name not in self.inputs), None):
            raise KilnError(f"The engine has no input {unknown!r}. {suggest(unknown, self.inputs)}")
        if absent := [f"{name} ({accepted})" for name, accepted in self.inputs.items() if name not in given]:
            raise KilnError(f"The engine also needs {', '.join(absent)}. Give every input, by name or in order.")
        return given

    def _run_on_gpu(self, runner: Runner, values: Mapping[str, Any]) -> list[Any]:
        """Tries once more after the GPU has been full, if split engines have had weights there to give up."""
        import torch

        for is_first in (True, False):
            with contextlib.suppress(torch.OutOfMemoryError):
                return runner({name: to_torch(value, self.device).contiguous() for name, value in values.items()})
            if not (is_first and make_room(self.device)):
                break
        raise KilnError(
            f"The GPU has no room for the activations of {self.path}. Lower the batch or the sizes, or make room with "
            'low_vram = true or split = "blocks".'
        )

    def __call__(self, *in_order: Any, **named: Any) -> dict[str, Any]:
        if self.bound and not self.bound.is_whole:
            raise KilnError("A change of this engine's weights was interrupted. Repeat it, or call set_weights().")
        given = self._by_name(in_order, named)
        values = {name: self._checked(name, given[name]) for name in self.inputs}
        runner = self._runner_for(values)
        self._check_agreement(values)

        torch_device = next((value.device for value in values.values() if is_tensor(value)), None)
        if self.device == "cpu":
            results = runner({name: np.require(to_numpy(v), requirements="C") for name, v in values.items()})
        else:
            results = self._run_on_gpu(runner, values)
        results = [to_numpy(result) if torch_device is None else to_torch(result, torch_device) for result in results]
        if self.guards.get("values"):
            self._check_values(results.pop())
        return dict(zip(self.outputs, results, strict=True))


def manifest_of(path: Path) -> manifest.Manifest:
    if (record := manifest.read(manifest.path_for(path))) is None:
        raise KilnError(f"The manifest of {path} is missing or damaged. Build it again.")
    return record


def open_engine(path: Path, settings: Mapping[str, Any] = {}) -> Engine:
    """Opens an engine, with those of these settings that are its backend's run options."""
    return open_sizes([path], settings)


def _runner(backend: Backend, path: Path, built: Mapping[str, Any]) -> Runner:
    if built.get("split"):
        return ChainRunner(path, built, backend.open)
    load = partial(backend.open, built=built, outputs=list(built["interface"]["outputs"]))
    return LowVramRunner(path, load) if built.get(LOW_VRAM.name) else load(path)


def open_sizes(paths: Sequence[Path], settings: Mapping[str, Any], weights: Path | None = None) -> Engine:
    """Opens as one the engines of one target. Runtime weights are in the folder above theirs, or in `weights`."""
    graphs: dict[int, tuple[Path, Mapping[str, Any], list[Any]]] = {}
    for path in paths:
        record = manifest_of(path)
        if reason := why_not_runnable(record.inputs):
            raise KilnError(
                f"{path} cannot run here: {reason}. Build it on this machine, or on another with the backend=, "
                "target= and compiler version that this one has."
            )
        backend, interface = all_backends()[record.inputs["backend"]], record.stats["interface"]
        built = record.inputs | backend.chosen_run_options(settings)
        backend.check_run(built)
        sizes = graphs.setdefault(interface.get(GUARDS, {}).get("call", 0), (path, interface, []))[2]
        sizes.append((_runner(backend, path, record.stats | built), built["shapes"]))
    engines = [Engine(path, interface, *sizes) for path, interface, sizes in graphs.values()]
    if built.get("runtime_weights"):
        runners = [runner for *_, sizes in graphs.values() for runner, _ in sizes]
        kind = share_weights if built.get("split") else WholeWeights
        bound = kind(runners, weights or paths[0].parents[1], built | manifest_of(paths[0]).inputs)
        for engine in engines:
            engine.bound, engine.read_weight = bound, bound.read
    return engines[0].with_graphs(engines[1:])


def open_first_runnable(paths: Sequence[Path], settings: Mapping[str, Any]) -> Engine:
    chosen, _ = first_runnable(paths, lambda path: manifest_of(path).inputs)
    return open_sizes(chosen, settings)


def open_graph(path: Path, runner: Runner | None = None) -> Engine:
    """Opens an optimized graph on the CPU, rounded as a GPU would round it."""
    from modelkiln.runtime.rounding import RoundingRunner

    return Engine(path, manifest_of(path).stats["interface"], (runner or RoundingRunner(path), {}))


def no_graph(tokenizer: str, folder: object) -> KilnError:
    return KilnError(
        f"This {tokenizer} is its own files, and has no graph. Give {folder} to transformers' from_pretrained."
    )


def open_tokenizer(path: Path) -> Engine:
    from modelkiln.backends.onnxruntime.backend import SessionRunner

    try:
        import onnxruntime_extensions
    except ModuleNotFoundError:
        raise KilnError(
            "A tokenizer's graph runs only with onnxruntime-extensions, which is not installed and has no build for "
            "Python 3.14. Install it under an earlier Python, or tokenize with transformers, as pipelines do."
        ) from None

    runner = SessionRunner(path, onnxruntime_extensions.get_library_path())
    outputs = [output.name for output in runner.session.get_outputs()]
    return Engine(path, {"inputs": {"text": ["string", [None]]}, "outputs": outputs}, (runner, {}))

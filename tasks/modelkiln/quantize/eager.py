"""Runs a pipeline with PyTorch in the place of its engines, and shows an observer what one network's layers get.

The modules are those that `trace` records, with the weights that `export` would write.
"""

import contextlib
import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from modelkiln.backends.base import Shapes
from modelkiln.checking.deferred import deferred
from modelkiln.errors import KilnError
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models import find_network, for_each_call
from modelkiln.models.spec import ModuleSpec
from modelkiln.quantize.denoising import Denoising, FloatNetwork
from modelkiln.runtime.drawing import drawer
from modelkiln.runtime.engine import Engine
from modelkiln.runtime.pipeline import around
from modelkiln.store.layout import GUARDS
from modelkiln.util import progress
from modelkiln.util.arrays import to_torch
from modelkiln.util.modules import replace_tensors
from modelkiln.weights.evaluate import whole
from modelkiln.weights.expression import Tensor, origin
from modelkiln.weights.summary import Tensors, summarize

_LAYERS = (functional.linear, functional.conv2d)
# The rest of a GPU's memory is left for activations.
_SHARE_FOR_WEIGHTS = 0.6


class _Finished(Exception):
    """Says that a pipeline has come to a network which can have no effect on the observed one."""


class Observer:
    """Is shown what a network does in a run. A subclass overrides the methods that it needs."""

    def picture(self) -> None:
        """Notes that another picture begins."""

    def call(self, inputs: Mapping[str, Any]) -> None:
        """Sees the inputs of the whole network."""

    def layer_input(self, name: str, x: Any) -> Any:
        """Returns what a linear layer or a convolution is to take for its input."""
        return x

    def layer(self, name: str, x: Any, weight: Any, result: Any, apply: Callable[[Any, Any], Any]) -> None:
        """Sees a linear layer or a convolution. `apply` computes it from another input and weight, with no bias."""

    def attention(self, name: str, operands: list[Any]) -> None:
        """Sees a query, a key and a value, under the name of the last layer before them."""


class _Watching(TorchFunctionMode):
    """Shows an observer each attention, and each layer whose weight's id is in `names`."""

    def __init__(self, names: Mapping[int, str], observer: Observer) -> None:
        super().__init__()
        self._names, self._observer, self._latest = names, observer, ""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            self._observer.attention(self._latest, list(args[:3]))
        if function not in _LAYERS or id(args[1]) not in self._names:
            return function(*args, **kwargs or {})
        self._latest = self._names[id(args[1])]
        x, weight = self._observer.layer_input(self._latest, args[0]), args[1].to(args[0].device)
        result = function(x, weight, *args[2:], **kwargs or {})
        options = {name: value for name, value in (kwargs or {}).items() if name != "bias"}
        self._observer.layer(self._latest, x, weight, result, lambda a, b: function(a, b, None, *args[3:], **options))
        return result


@contextlib.contextmanager
def _unpatched_afterwards(module: torch.nn.Module) -> Iterator[None]:
    """Undoes a network's patches, which are applied anew at each call."""

    def attributes_of(layer: torch.nn.Module) -> dict[str, Any]:
        return {name: item.copy() if type(item) in (dict, OrderedDict) else item for name, item in vars(layer).items()}

    before = [(layer, attributes_of(layer)) for layer in module.modules()]
    yield
    for layer, attributes in before:
        vars(layer).clear()
        vars(layer).update(attributes)


def _has_bf16(device: str) -> bool:
    return device != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)


def _has_room(device: str) -> bool:
    if device == "cpu":
        return True
    free, total = torch.cuda.mem_get_info(device)
    return bool(total - free < _SHARE_FOR_WEIGHTS * total)


class FloatRunner:
    """Loads a network when it is first called. Layers for which a GPU has no room are copied there at each call."""

    def __init__(self, network: FloatNetwork, device: str, observer: Observer | None = None) -> None:
        self.device, self._network, self._observer = device, network, observer or Observer()
        self.is_narrow = _has_bf16(device)
        self._names: dict[int, str] = {}
        self.calls = 0

    def _values(self, name: str, empty: Any, is_layer: bool) -> Any:
        assert self._network.tensors
        if (tensor := self._network.tensors.by_name.get(name)) is None:
            # It is a buffer that the module has computed, or a weight that its forward does not read.
            values = torch.zeros((), dtype=empty.dtype, device=self.device).expand(empty.shape)
            return values if empty.is_meta else empty.to(self.device)
        values = to_torch(whole(tensor), "cpu").to(empty.dtype)
        if not values.isfinite().all():
            raise KilnError(f"{name} in {origin(tensor).file} is not finite. The file is damaged: use another.")
        return values if is_layer and not _has_room(self.device) else values.to(self.device)

    @cached_property
    def module(self) -> Wrapper:
        if self._network.tensors is None:
            raise _Finished
        spec = self._network.module
        wrapper = Wrapper(spec, *(("bf16", find_network(spec.network).keep_fp32) if self.is_narrow else ("fp32", ())))

        def loaded(name: str, empty: Any) -> Any:
            path, _, attribute = name.rpartition(".")
            is_weight, owner = attribute == "weight", wrapper.model.get_submodule(path)
            values = self._values(name, empty, is_weight and isinstance(owner, torch.nn.Linear | torch.nn.Conv2d))
            if is_weight:
                self._names[id(values)] = path
            return values

        replace_tensors(wrapper.model, loaded)
        return wrapper

    def forward(self, inputs: Mapping[str, Any], spec: ModuleSpec | None = None) -> tuple[Any, ...]:
        """Makes the network's call, or the one of another `spec` for the same module."""
        module = self.module
        if spec is None or spec.network == module.spec.network:
            self.calls += 1
            self._observer.call(inputs)
        else:
            module = copy.copy(module)
            module.network, module.spec, module.signature = find_network(spec.network), spec, spec.signature
        with _unpatched_afterwards(module), torch.device(self.device), _Watching(self._names, self._observer):
            return module(*(to_torch(inputs[tensor.name], self.device) for tensor in module.signature.inputs))  # type: ignore[no-any-return]

    def as_engine(self, name: str, shapes: Shapes) -> Engine:
        """Returns an engine with a graph for each of the network's calls. The `shapes` are those of its own."""
        floats, engines = "bfloat16" if self.is_narrow else "float32", []
        for number, spec in enumerate(for_each_call(self._network.module)):
            inputs = {
                tensor.name: [tensor.dtype or floats, [getattr(dim, "name", dim) for dim in tensor.shape]]
                for tensor in spec.signature.inputs
            }
            guards = {"call": number, "has_independent_rows": True}
            interface = {"inputs": inputs, "outputs": spec.signature.outputs, GUARDS: guards}
            own_shapes = shapes if spec.network == self._network.module.network else {}
            engines.append(Engine(Path(name), interface, (_Graph(self, spec), own_shapes)))
        engines[0].read_weight = lambda weight: self.module.model.state_dict()[weight]
        return engines[0].with_graphs(engines[1:])


class StreamingRunner(FloatRunner):
    """Runs a network on the CPU, and computes each layer's weight anew whenever that is used."""

    def __init__(self, module: ModuleSpec, weights: Mapping[str, Tensor], observer: Observer | None) -> None:
        super().__init__(FloatNetwork(module, Tensors(lambda: weights, summarize(weights))), "cpu", observer)

    def _values(self, name: str, empty: Any, is_layer: bool) -> Any:
        fetch = partial(super()._values, name, empty, is_layer)
        return deferred(empty, fetch) if is_layer else fetch()


class _Graph:
    """Runs one of a network's calls, as a backend's runner does."""

    def __init__(self, runner: FloatRunner, spec: ModuleSpec) -> None:
        self.device, self._runner, self._spec = runner.device, runner, spec

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        with torch.no_grad():
            return list(self._runner.forward(inputs, self._spec))


def denoise(request: Denoising, observer: Observer, shapes: Shapes) -> FloatRunner:
    """Draws every prompt, with the observed network held to these shapes. Returns that network."""
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    total, numbers = sum(len(runs.draws) for runs in request.prompts), itertools.count(1)
    observed = FloatRunner(FloatNetwork(request.module, request.tensors), device, observer)
    engines = {name: FloatRunner(network, device).as_engine(name, {}) for name, network in request.others.items()}
    engines[request.component] = observed.as_engine(request.component, shapes)
    for runs in request.prompts:
        drawers = [drawer(call, around(engines, call.assembly)) for call in runs.calls]
        for seed, prompt in runs.draws:
            progress.phase(f"drawing {next(numbers)} of {total} on {device}")
            observer.picture()
            given: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "output_type": "latent"}
            given |= {} if prompt is None else {"prompt": prompt}
            with contextlib.suppress(_Finished):
                for draw in drawers:
                    given["image"] = draw(**given)
    if not observed.calls:
        raise KilnError(f"The pipeline never called {request.component}. Give calibration_prompts more `steps`.")
    return observed

"""Defines fronts, which run on the host in the place of a network's method and call graphs for its arithmetic.

A front does what no graph can: it loops over pictures or frames, keeps a cache, or pads a prompt. Observing sees only
the graphs that it calls. A bundle's engines are called by today's fronts, so a graph's arguments must stay as they are.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from modelkiln.errors import KilnError, PromptTooLong
from modelkiln.models import nesting
from modelkiln.models.files import Config

Graph = Callable[..., Any]
"""A graph is traced from such a function, which takes the network's module and then its arguments by name."""
_PACKAGE = "modelkiln.models.observed_families."


class Front(NamedTuple):
    """Declares the methods of one class that run on the host."""

    methods: Mapping[str, Callable[..., Any] | None]
    """Each function takes a `Host`, the module and the method's arguments. With None, the library's own code runs."""
    shrink: Callable[[Config], Config] | None = None
    exercise: Callable[[Any], Any] | None = None
    """This function calls a module of the config that `shrink` gives. Fronts must give it the library's results."""
    kept: tuple[str, ...] = ()
    """Outputs whose names begin so go only to other graphs, and stay as their engine gives them."""


class Host:
    """Runs a front's graphs, and says how long a prompt they take."""

    def __init__(self, answer: Callable[[Graph, dict[str, Any]], Any], sequence_length: int, pads: bool) -> None:
        self._answer, self._sequence_length, self._pads = answer, sequence_length, pads
        self.is_in_graph = False

    def run(self, graph: Graph, /, **arguments: Any) -> Any:
        self.is_in_graph = True
        try:
            return self._answer(graph, {name: value for name, value in arguments.items() if value is not None})
        finally:
            self.is_in_graph = False

    def padding(self, tokens: int) -> int | None:
        """Returns how many tokens to add to a prompt, or None if the engines take any length. Pictures do not count."""
        if tokens > self._sequence_length:
            refusal = PromptTooLong(
                f"The prompt comes to {tokens} tokens, which do not fit in {self._sequence_length}. Shorten it, or "
                f"raise sequence_length to {tokens} or more."
            )
            refusal.excess = tokens - self._sequence_length
            raise refusal
        return self._sequence_length - tokens if self._pads else None


def name_of(graph: Graph) -> str:
    """Returns the `method` under which a record has a front's graph."""
    return f"{graph.__module__.removeprefix(_PACKAGE)}:{graph.__name__}"


def graph_named(method: str) -> Graph | None:
    """Returns the graph that a record's `method` names, unless that is one of the library's."""
    module, _, name = method.partition(":")
    return getattr(importlib.import_module(_PACKAGE + module), name) if name else None


def require_known(arguments: Iterable[str], function: Callable[..., Any], module: Any) -> None:
    """Refuses an argument of the library's that a front does not take."""
    known = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    if unknown := next((name for name in arguments if name not in known and not takes_any), None):
        raise KilnError(f"The engines of {type(module).__name__} take no {unknown}. Leave out what causes it.")


def _in_place_of(original: Any, function: Callable[..., Any], host: Host, module: Any) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if host.is_in_graph:
            return original(*args, **kwargs)
        named = nesting.arguments_by_name(signature, args, kwargs)
        given = {
            name: value for name, value in named.items() if value is not None and (not isinstance(value, dict) or value)
        }
        require_known(given, function, module)
        return function(host, module, **given)

    return call


def install(front: Front, module: Any, host: Host) -> None:
    for method, function in front.methods.items():
        if function:
            path, _, name = method.rpartition(".")
            layer = module.get_submodule(path)
            setattr(layer, name, _in_place_of(getattr(layer, name), function, host, module))


@contextlib.contextmanager
def replaced(layers: Iterable[Any], name: str, make: Callable[[Any], Any]) -> Iterator[None]:
    """Gives some layers another attribute for a while, which `make` makes of the one that they have."""
    before = [(layer, {key: value for key, value in vars(layer).items() if key == name}) for layer in layers]
    for layer, _ in before:
        vars(layer)[name] = make(getattr(layer, name))
    try:
        yield
    finally:
        for layer, own in before:
            del vars(layer)[name]
            vars(layer).update(own)


def bypassed(layers: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """Has these layers return their input for a while."""
    return replaced(layers, "forward", lambda _: lambda hidden_states, *_, **__: hidden_states)


def masked(attentions: Iterable[Any], is_key: Any) -> contextlib.AbstractContextManager[None]:
    """Has these attention layers attend for a while only to the tokens that a mask of one axis marks."""

    def with_mask(forward: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(forward).bind(*args, **kwargs).arguments
            return forward(**given | {"attention_mask": is_key[None, None, None]})

        return call

    return replaced(attentions, "forward", with_mask)


def padded(tensor: Any, count: int | None, axis: int = 1) -> Any:
    """Adds so many zeros at the end of an axis."""
    import torch

    shape = [count if index == axis % tensor.ndim else size for index, size in enumerate(tensor.shape)]
    return torch.cat([tensor, tensor.new_zeros(shape)], axis) if count else tensor

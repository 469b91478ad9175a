"""Describes how a library's module is called, and how a graph departs from that call.

A network's reference is its `Call`. Its graph is that call with its `Patch`es applied, and its stand-in answers that
call from an engine.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from modelkiln.errors import KilnError, suggest
from modelkiln.util.wording import count

Tensors = dict[str, Any]
Nesting = Any
"""A nesting has the lists and dictionaries of an argument or a result, with each tensor's name in its stead."""


def _nest(nesting: Nesting, tensors: Tensors) -> Any:
    """Returns the value that a nesting describes, and takes its tensors out of `tensors`."""
    if isinstance(nesting, Mapping):
        return {key: _nest(inner, tensors) for key, inner in nesting.items()}
    if isinstance(nesting, list | tuple):
        return type(nesting)(_nest(inner, tensors) for inner in nesting)
    return None if nesting is None else tensors.pop(nesting)


def _flatten(nesting: Nesting, value: Any) -> Tensors:
    """Returns the tensors in a value by name. A field that the nesting does not describe keeps its own name."""
    if isinstance(nesting, str):
        return {nesting: value}
    if value is None:
        return {}
    if isinstance(nesting, Mapping):
        fields = value if isinstance(value, Mapping) else vars(value)
        pairs = [(key if nesting.get(key) is None else nesting[key], field) for key, field in fields.items()]
    elif len(value) == len(nesting):
        pairs = list(zip(nesting, value, strict=True))
    else:
        raise KilnError(
            f"A call has a list of {count(len(value), 'tensor')} where the graph has {', '.join(nesting)}. "
            "Use the parts that the engine was built with."
        )
    return {name: tensor for inner, item in pairs for name, tensor in _flatten(inner, item).items()}


def _in_order(result: Any, outputs: Sequence[str]) -> list[Any]:
    """Returns the outputs in a result that is a tensor, a sequence of them, or a mapping with the outputs' names."""
    if isinstance(result, Mapping):
        # diffusers' models return a `sample`, which is their input's name too.
        keys = [name if name in result else name.removeprefix("out_") for name in outputs]
        if absent := next((key for key in keys if key not in result), None):
            hint = suggest(absent, map(str, result))
            raise KilnError(f"The module returns no {absent!r}, which `outputs` names. {hint}")
        return [result[key] for key in keys]
    values = list(result) if isinstance(result, tuple | list) else [result]
    if len(values) != len(outputs):
        raise KilnError(
            f"The module returns {count(len(values), 'value')}, and `outputs` names {len(outputs)}. "
            "Give `outputs` one name for each value."
        )
    return values


class Call(NamedTuple):
    """Records the library's own way to call a module, in terms of a graph's inputs and outputs."""

    method: str | Callable[..., Any] = "__call__"
    """Where no one method will do, a function that takes the module first makes the library's calls."""
    arguments: Mapping[str, Nesting] = {}
    """An input that none of these holds is the argument of its own name."""
    constants: Mapping[str, Any] = {}
    """The graph is made for these values of the other arguments."""
    results: Mapping[str, Nesting] = {}
    """These are the result's fields, in order. With none, the result holds the outputs in order or by name."""
    result_class: str | None = None
    """A stand-in for the module's `forward` returns the class of this dotted name."""

    def run(self, module: Any, inputs: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """Calls a module with a graph's inputs, and returns these outputs."""
        others = dict(inputs)
        arguments = {**_nest(self.arguments, others), **others, **self.constants}
        if isinstance(self.method, str):
            try:
                method = operator.attrgetter(self.method)(module)
            except AttributeError:
                hint = suggest(self.method, dir(module), otherwise=()) or "Correct `method`."
                raise KilnError(f"{type(module).__name__} has no method {self.method!r}. {hint}") from None
            result = method(**arguments)
        else:
            result = self.method(module, **arguments)
        return _in_order(_flatten(self.results, result) if self.results else result, outputs)

    def answer(self, module: Any, respond: Callable[[Tensors], Tensors]) -> None:
        """Gives a module a `forward` that gets its results from `respond`, which takes and gives tensors by name."""
        import inspect
        import pkgutil

        result_class = pkgutil.resolve_name(str(self.result_class))
        parameters = inspect.signature(module.forward).parameters
        defaults = {name: parameters[name].default for name in self.constants if name in parameters}

        def forward(*positional: Any, **named: Any) -> Any:
            arguments = defaults | dict(zip(parameters, positional, strict=False)) | named
            as_tuple = arguments.pop("return_dict", True) is False
            fields = _nest(self.results, respond(_flatten(self.arguments, arguments)))
            return tuple(fields.values()) if as_tuple else result_class(**fields)

        module.forward = forward

    def without_constants(self, inputs: Tensors) -> Tensors:
        """Takes the constants out of what a stand-in was given, and refuses any other value for one."""
        for name, value in self.constants.items():
            if inputs.get(name, value) != value:
                raise KilnError(
                    f"The pipeline gave {name}={inputs[name]!r}, and the engine was built for {value!r}. "
                    "Use the parts that the engine was built with."
                )
        return {name: value for name, value in inputs.items() if name not in self.constants}


class Patch(NamedTuple):
    """Marks a function as a departure from the library's code. The function's docstring says why a graph needs it."""

    function: Callable[..., Any]
    """This function takes the module and the dictionary of inputs just before the call, and may change both."""
    replaces_call: bool = False
    """The function instead takes the module and then the inputs by name, and returns the outputs in order."""

    @property
    def name(self) -> str:
        return self.function.__name__.lstrip("_")


def whole_forward(function: Callable[..., Sequence[Any]]) -> Patch:
    """Makes a patch that replaces the library's whole call. It is the last resort, where no narrower one will do."""
    return Patch(function, replaces_call=True)


class RunEngine(Protocol):
    """Runs an engine for a stand-in."""

    options: Mapping[str, Any]
    """The graph was made with these values of its network's `options`."""
    attached: Mapping[str, Mapping[str, Any]]
    """These are the configs of the further parts that are in the graph."""
    inputs: Collection[str]
    call: Call

    def __call__(self, inputs: Tensors, as_is: Collection[str] = ()) -> Tensors:
        """Takes torch tensors of any batch, and gives results by name, in fp32 but for those to be left `as_is`.

        It refuses an argument that is set and is no input, so a stand-in passes on all that it does not handle itself.
        """

    def lengths(self, name: str) -> tuple[int, int | None]:
        """Returns the fewest and the most tokens that an input takes, along its second axis."""

    def constant(self, name: str) -> Any:
        """Returns one row of an output that depends on the weights alone."""

    def weight(self, name: str) -> Any:
        """Returns one of the network's `host_weights`, in fp32."""

    def zeros(self, name: str) -> Any:
        """Returns one row of zeros for an input whose other axes are fixed."""

    def offer(self, name: str, method: Callable[..., Any]) -> None:
        """Replaces a method of every pipeline that the module is a part of."""


def _answer_with(respond: Callable[..., Tensors], module: Any, run: RunEngine) -> None:
    run.call.answer(module, partial(respond, module, run))


def answering(respond: Callable[[Any, RunEngine, Tensors], Tensors]) -> Callable[[Any, RunEngine], None]:
    """Makes a network's `stand_in` of a function that takes the module, its engine and one call's tensors by name."""
    # A network's version follows the functions in a partial, and would not see one in a closure.
    return partial(_answer_with, respond)

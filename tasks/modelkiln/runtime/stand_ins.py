"""Has a network that was observed answer from its engines, and refuse every call that they were not built for."""

import functools
import inspect
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map

from modelkiln.errors import KilnError
from modelkiln.models import fronts, nesting, observed
from modelkiln.models.any_pipeline import Record, declared_in
from modelkiln.models.library import LibraryArchitecture
from modelkiln.models.spec import ObservedCall, ObservedNetwork
from modelkiln.runtime.assembly import Member
from modelkiln.runtime.calling import HostWeights, run_in_batches
from modelkiln.runtime.engine import Engine
from modelkiln.runtime.guards import stay_in_float32
from modelkiln.util.modules import Watch, replace_tensors

_BY_CALL = "Build again with the `task` in use, or with the argument that causes that in the model's [call] table."
_BY_SIZE = "Build for that with settings such as sizes=, height=, width=, frames= or sequence_length=."


class Absent(torch.Tensor):
    """Stands for a tensor that only an engine has. `fetch` gives its values, or refuses."""

    fetch: Callable[[], Any]

    def __new__(cls, like: Any, device: torch.device, fetch: Callable[[], Any]) -> "Absent":
        self: Absent = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        self.fetch = fetch
        return self

    def __repr__(self) -> str:
        return "a tensor that only an engine has"

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetch().numpy(force=force)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda item: item.fetch() if isinstance(item, Absent) else item, (args, kwargs or {}))
        return function(*args, **kwargs)


class _Unbuilt(Absent):
    """Stands for a result that the pipeline was not seen to use. Not even its shape is known."""

    shape = property(lambda self: self.fetch())
    ndim = size = dim = shape


def _refuse(message: str) -> NoReturn:
    raise KilnError(message)


def _shown(template: nesting.Template | None) -> str:
    if template is None:
        return "nothing"
    kind, content = template
    return (
        repr(content)
        if kind == "constant"
        else f"a {kind}" + (f" of {len(content)}" if isinstance(content, list) else "")
    )


def _misfit(
    call: ObservedCall, arguments: Any, given: nesting.Leaves, attributes: Mapping[str, Any]
) -> tuple[int, str] | None:
    """Says why a graph cannot answer a call, and how near it comes to that."""
    if arguments != call.arguments:
        ours, theirs = dict(call.arguments[1]), dict(arguments[1])
        name = next(name for name in (*theirs, *ours) if ours.get(name) != theirs.get(name))
        return 0, f"{_shown(theirs.get(name))} as {name}, and was built for {_shown(ours.get(name))}. {_BY_CALL}"
    if attributes != call.attributes:
        name = next(
            name
            for name in (*attributes, *call.attributes)
            if (name, attributes.get(name)) not in call.attributes.items()
        )
        return 1, f"another {name} than it was built with. Leave that as it is, or add the network to in_pytorch."
    for name, (kind, dtype, dims) in call.inputs.items():
        tensor = observed.as_input(kind, given[name])
        if tensor.is_floating_point() and not (dtype or "float").startswith("float"):
            return (
                2,
                f"fractions as {name}, and was built for whole numbers. Set the `scheduler` in use, and build again.",
            )
        sizes = [[dim, dim, 1] if isinstance(dim, int) else call.bounds.get(dim) for dim in dims]
        for axis, (size, bounds) in enumerate(zip(tensor.shape, sizes, strict=False)):
            is_free = not bounds or (not axis and name in call.batched)
            if tensor.ndim != len(dims) or not (
                is_free or (bounds and size in range(bounds[0], bounds[1] + 1, bounds[2]))
            ):
                shown = given[name] if kind == observed.SIZE else f"shape {list(tensor.shape)}"
                return 3, f"{shown} for {name}, which it was not built for. {_BY_SIZE}"
    for name in call.constants.keys() & given.keys():
        if given[name] != call.constants[name]:
            cure = _BY_SIZE if call.trial and isinstance(given[name], int) else _BY_CALL
            return 4, f"{name} = {reprlib.repr(given[name])}, and was built for {call.constants[name]}. {cure}"
    return None


class _Answers:
    """Answers one method of a module, from whichever graph was built for each call."""

    def __init__(
        self,
        part: str,
        original: Any,
        graphs: Sequence[tuple[ObservedCall, Engine]],
        watch: Any,
        kept: tuple[str, ...] = (),
    ) -> None:
        self._part, self._graphs, self._watch, self._kept = part, graphs, watch, kept
        # A modular pipeline chooses its arguments by this.
        self.__signature__ = inspect.signature(original)

    def _result(self, call: ObservedCall, engine: Engine, given: nesting.Leaves) -> Any:
        device = next((leaf.device for leaf in given.values() if isinstance(leaf, torch.Tensor)), "cpu")
        inputs = {name: observed.as_input(kind, given[name]).to(device) for name, (kind, *_) in call.inputs.items()}
        as_is = [name for name in call.outputs if name.startswith(self._kept)]
        may_split = engine.guards.get("has_independent_rows")
        results = run_in_batches(engine, inputs, call.batched if may_split else (), as_is or None)

        def leaf(name: str) -> Any:
            if name in results:
                return torch.view_as_complex(results[name]) if call.outputs[name] == observed.COMPLEX else results[name]
            message = f"The pipeline uses {name or 'an object'} of its {self._part}, which no engine gives. {_BY_CALL}"
            unbuilt = functools.partial(_refuse, message)
            return call.constants[name] if name in call.constants else _Unbuilt(torch.empty(()), device, unbuilt)

        return nesting.rebuild(call.results, leaf)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.answer(nesting.arguments_by_name(self.__signature__, args, kwargs))

    def answer(self, named: dict[str, Any]) -> Any:
        attributes, given = self._watch.changes(), nesting.Leaves()
        arguments, misfits, refusal = nesting.describe(named, "", given), [], None
        for call, engine in self._graphs:
            if misfit := _misfit(call, arguments, given, attributes):
                misfits.append(misfit)
                continue
            try:
                return self._result(call, engine, given)
            except KilnError as error:  # Graphs of equal shapes may differ in the values that they guard.
                refusal = error
        raise refusal or KilnError(f"The engine of the {self._part} was given {max(misfits)[1]}")


def stand_in(
    record: Record,
    part: str,
    members: Mapping[str, Member],
    engines: Mapping[str, Engine],
    device: torch.device,
    earlier: Mapping[str, Any],
) -> Any:
    """Returns a part's module, which keeps its layers so that a pipeline finds all that it looks for.

    The parts that it borrows from must be among the `earlier` ones.
    """
    library, class_name, config = record["parts"][part]
    module = LibraryArchitecture.of(library, class_name).without_weights(config).float()
    stored = module.state_dict().keys()
    on_host: dict[str, Callable[[], Any]] = {}
    by_method: dict[str, list[tuple[ObservedCall, Engine]]] = {}
    for name, member in members.items():
        network = member.network
        assert isinstance(network, ObservedNetwork)
        weights = HostWeights(engines[name], member.built)
        on_host |= {weight: functools.partial(weights.read, weight) for weight in network.facts["host_weights"]}
        for index, engine in engines[name].graphs.items():
            by_method.setdefault(network.calls[index].method, []).append((network.calls[index], engine))

    def absent(name: str, tensor: Any) -> Any:
        def fetch() -> Any:
            if name not in on_host:
                _refuse(f"This {class_name} runs on engines, and has no {name} to compute with. {_BY_CALL}")
            return on_host[name]().to(device)

        return Absent(tensor, device, fetch) if name in stored else tensor.to(device)

    replace_tensors(module, absent)
    stay_in_float32(module, device)
    for call, _ in (graph for graphs in by_method.values() for graph in graphs):
        for name, lender in call.borrowed.items():
            setattr(module, name, getattr(earlier[lender], name))
    watch = Watch(module)
    front = family.fronts.get(class_name) if (family := declared_in(record)) else None

    def answer(graph: fronts.Graph, named: dict[str, Any]) -> Any:
        if not (graphs := by_method.get(fronts.name_of(graph))):
            _refuse(f"The {part} has no engine for {graph.__name__}. {_BY_CALL}")
        return _Answers(part, graph, graphs, watch, front.kept if front else ()).answer(named)

    for method, graphs in by_method.items():
        if not fronts.graph_named(method):
            path, _, name = method.rpartition(".")
            original = operator.attrgetter(method)(module)
            setattr(module.get_submodule(path), name, _Answers(part, original, graphs, watch))
    if front:
        fronts.install(front, module, fronts.Host(answer, record["sequence_length"], record["pads"]))
    if members:
        module.engine, module.engines = engines[next(iter(members))], {name: engines[name] for name in members}
    watch.accept(but=())
    return module

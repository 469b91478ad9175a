"""Writes down the outermost calls that a pipeline makes of its networks, which have no weights."""

import functools
import inspect
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from modelkiln.errors import KilnError
from modelkiln.models import fronts, nesting
from modelkiln.models.observed import CODERS, RESULT, digest_of
from modelkiln.observe.valueless import Result, Valueless, note_use
from modelkiln.util.modules import NOT_PLAIN, Watch, replace_tensors

# So few integers are timesteps, which would have the network run again at each step.
_MOST_TIMESTEPS = 16
_MOST_POSITIONS = 2**13


class Run(NamedTuple):
    """Says what one call of the pipeline is for."""

    variant: int | None
    """It is at one of the sizes that are to be built, or with None at another, to see how the calls vary."""
    corner: str = "opt"
    prompt: str = "usual"
    is_batch: bool = False


class Sighting(NamedTuple):
    """Holds one call of a network."""

    run: Run
    method: str
    outer: str
    """The pipeline has called this method, which is the same one unless it runs on the host."""
    arguments: nesting.Template
    attributes: Mapping[str, Any]
    given: nesting.Leaves
    results: nesting.Template
    made: nesting.Leaves
    used: set[str]
    """The pipeline has used these of the results."""
    fault: str | None
    """This says why no graph could answer the call."""

    @property
    def kind(self) -> str:
        """Returns what two calls must have in common to share a graph."""
        tensors = [[str(leaf.dtype), leaf.ndim] for leaf in self.given.values() if isinstance(leaf, torch.Tensor)]
        numbers = {name: leaf for name, leaf in self.made.items() if not isinstance(leaf, torch.Tensor)}
        return json.dumps([self.method, self.arguments, self.attributes, tensors, self.results, numbers])


class _Outcome(NamedTuple):
    """Holds what a call gave, with which a call that repeats it is answered."""

    results: nesting.Template
    made: nesting.Leaves
    fault: str | None


def _form(leaf: Any) -> Any:
    """Returns all that the shapes of a call's results can depend on, of one of its tensors or numbers."""
    if not isinstance(leaf, torch.Tensor):
        return None if isinstance(leaf, float) else leaf
    is_mask = not (isinstance(leaf, Valueless) or leaf.is_floating_point() or leaf.is_complex())
    return leaf.shape, leaf.dtype, digest_of(leaf.numpy()) if is_mask and leaf.numel() > _MOST_TIMESTEPS else None


def _without_values(value: Any) -> Any:
    """Spares a network the tables that it would compute from many positions. No shape depends on those."""
    is_large = type(value) is torch.Tensor and value.is_floating_point() and value.numel() > _MOST_POSITIONS
    return Valueless(value) if is_large else value


def _opaque(template: nesting.Template) -> str | None:
    return next((name for kind, name in nesting.nodes(template) if kind == nesting.OPAQUE), None)


class Watched:
    """Holds one network of a pipeline, and what the pipeline has done with it."""

    _depth = 0
    """This counts the calls that are under way, of any network."""

    def __init__(self, part: str, module: Any, on_host: Collection[str] = ()) -> None:
        """The methods that run `on_host` are no graphs, and the calls that they make are."""
        self.part, self.module, self.run = part, module, Run(0)
        self._outer: str | None = None
        self.calls = 0
        self.read_weights: set[str] = set()
        """The pipeline has computed with these itself."""
        self.borrowed: dict[str, str] = {}
        self._unset = [name for name, value in vars(module).items() if value is None]
        self._first: dict[Any, Sighting] = {}
        self._last: dict[Any, Sighting] = {}
        self._known: dict[Any, _Outcome] = {}
        self.stored = {name: tensor.dtype for name, tensor in module.state_dict().items()}
        replace_tensors(module, lambda name, tensor: self._weight(name, tensor) if name in self.stored else tensor)
        self._weights = set(map(id, module.state_dict(keep_vars=True).values()))
        # A layer with no weights runs as it is, in the built pipeline too.
        with_weights = {name[:at] for name in self.stored for at, letter in enumerate(name) if letter == "."}
        for path, layer in module.named_modules():
            if path in with_weights and f"{path}.forward" not in on_host:
                self._intercept(layer, "forward", f"{path}.forward")
        for method in ("forward", *CODERS):
            if method in on_host:
                self._note_as_outer(method)
            elif hasattr(module, method):
                self._intercept(module, method, method)
        if hasattr(module, "generate"):
            module.generate = self._refuse_to_generate
        self._watch = Watch(module)

    @property
    def sightings(self) -> list[Sighting]:
        """Returns the first and the last of each run's calls that are alike."""
        pairs = ((first, self._last[key]) for key, first in self._first.items())
        return [sighting for first, last in pairs for sighting in ([first] if last is first else [first, last])]

    def give_fronts(self, front: fronts.Front, sequence_length: int, pads: bool) -> None:
        def answer(graph: fronts.Graph, named: dict[str, Any]) -> Any:
            return self._answer(fronts.name_of(graph), named, functools.partial(graph, self.module, **named))

        fronts.install(front, self.module, fronts.Host(answer, sequence_length, pads))
        self._watch = Watch(self.module)

    def note_loans(self, others: Iterable["Watched"]) -> None:
        """Notes the attributes of other networks that the pipeline has given this one as it was made."""
        for name in self._unset:
            value = getattr(self.module, name)
            for other in others if value is not None else ():
                if other is not self and getattr(other.module, name, None) is value and name not in other._unset:
                    self.borrowed[name] = other.part
                    self._weights |= other._weights
        if self.borrowed:
            self._watch = Watch(self.module)

    def forget(self, run: Run) -> None:
        self._first = {key: sighting for key, sighting in self._first.items() if sighting.run != run}

    def _weight(self, name: str, tensor: Any) -> Valueless:
        weight = Valueless(tensor)
        weight.on_use = lambda: None if Watched._depth else self.read_weights.add(name)
        return weight

    def _refuse_to_generate(self, *_: Any, **__: Any) -> None:
        raise KilnError(
            f"The pipeline has its {self.part} generate text, which cannot be observed without weights. "
            "Add to [call] the argument that turns that off."
        )

    def _note_as_outer(self, method: str) -> None:
        original = getattr(self.module, method)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            with fronts.replaced([self], "_outer", lambda outer: outer or method):
                return original(*args, **kwargs)

        setattr(self.module, method, call)

    def _intercept(self, layer: Any, name: str, method: str) -> None:
        original = getattr(layer, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if Watched._depth:
                return original(*args, **kwargs)
            named = nesting.arguments_by_name(inspect.signature(original), args, kwargs)
            return self._answer(method, named, functools.partial(original, *args, **kwargs))

        setattr(layer, name, call)

    def _keeps_state(self) -> bool:
        """Says whether a layer holds something that it has computed. Weight norm only keeps its weight so."""
        held = [value for layer in self.module.modules() for name, value in vars(layer).items() if name != "weight"]
        found = tree_leaves([value for value in held if value is not None and (type(value) is not dict or value)])
        return any(isinstance(item, Valueless) and id(item) not in self._weights for item in found)

    def _run(self, named: dict[str, Any], arguments: Any, attributes: Mapping[str, Any], call: Any) -> Any:
        """Makes a call. Returns its result, and why no graph could give that."""
        Watched._depth += 1
        try:
            keywords = {name: _without_values(value) for name, value in call.keywords.items()}
            result = call.func(*map(_without_values, call.args), **keywords)
        except Exception as error:
            # diffusers imports this name only where torchvision is installed.
            if isinstance(error, NameError) and error.name == "transforms":
                raise KilnError(f"The {self.part} needs torchvision. Run: pip install torchvision") from error
            if "flex_attention" not in str(error):
                raise
            raise KilnError(
                f"The {self.part} uses flex attention, which can be neither observed nor a graph. Use another model."
            ) from error
        finally:
            Watched._depth -= 1
        self._watch.accept(but=attributes)
        if changed := next((name for name, value in attributes.items() if value == NOT_PLAIN), None):
            return result, f"the pipeline replaces its {changed}"
        if kind := _opaque(arguments):
            return result, f"it is given an object of the class {kind}"
        if nesting.describe(named, "", {}) != arguments:
            return result, "it changes what it is given"
        return result, "it keeps results from one call to the next" if self._keeps_state() else None

    def _answer(self, method: str, named: dict[str, Any], call: functools.partial[Any]) -> Any:
        self.calls += 1
        given, attributes = dict[str, Any](), self._watch.changes()
        arguments = nesting.describe(named, "", given)
        for leaf in given.values():
            note_use(leaf)
        key = json.dumps([method, arguments, attributes]), *map(_form, given.values())
        # The pipeline may go on to change a tensor in place.
        given = {name: leaf.clone() if type(leaf) is torch.Tensor else leaf for name, leaf in given.items()}
        result = None
        if key not in self._known or self._known[key].fault:
            result, fault = self._run(named, arguments, attributes, call)
            made: nesting.Leaves = {}
            self._known[key] = _Outcome(nesting.describe(result, RESULT, made), made, fault)
        results, made, fault = self._known[key]
        used = self._first[self.run, key].used if (self.run, key) in self._first else set()
        sighting = Sighting(
            self.run, method, self._outer or method, arguments, attributes, given, results, made, used, fault
        )
        self._first.setdefault((self.run, key), sighting)
        self._last[self.run, key] = sighting

        def leaf_of(name: str) -> Any:
            if not isinstance(made.get(name), torch.Tensor):
                return made.get(name)
            tensor = Result(made[name])
            tensor.on_use = functools.partial(used.add, name)
            return tensor

        return result if fault else nesting.rebuild(results, leaf_of)

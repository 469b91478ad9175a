"""Traces a call whose examples take different sides of some branches, if one side of each is right for them all.

Libraries often have a shortcut for one size beside code that suits any, or a branch that changes no result.
"""

import traceback
from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.graph import tracers
from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.graph.recorder.values import OPSET
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models.spec import ModuleSpec, ObservedCall, ObservedNetwork
from modelkiln.observe.compare import is_right_at
from modelkiln.store import digests

_MOST_BRANCHES = 3
_BRANCHING = "a branch depends on an input's size"


class _Path:
    """Holds a side for each branch, and the examples that would have taken the other."""

    def __init__(self, sides: dict[str, bool], others: list["_Path"]) -> None:
        self.sides, self._others = sides, others
        self.dissenters: set[tuple[int, ...]] = set()

    def choose(self, place: str, answers: Sequence[bool]) -> bool:
        if place not in self.sides:
            if len(self.sides) == _MOST_BRANCHES:
                raise NotRecordable(_BRANCHING)
            self._others.append(_Path(self.sides | {place: True}, self._others))
        side = self.sides.setdefault(place, False)
        self.dissenters.add(tuple(index for index, answer in enumerate(answers) if answer != side))
        return side

    def graph(self, module: ModuleSpec) -> str:
        """Traces along this path. Returns the graph's digest if there is another path to compare it with."""
        model, weights = tracers.record(Wrapper(module, "fp32", ()), OPSET, self.choose)
        for weight in weights:
            if weight.uses() and not ir.DataType(weight.dtype or 0).is_floating_point():
                raise NotRecordable(f"it reads {weight.name}, which is stored and is not of a floating type")
        return digests.of_bytes(ir.to_proto(model).graph.SerializeToString()) if self.sides else ""


def recordable(module: ModuleSpec) -> ObservedCall:
    """Returns a module's call with the sides that its trace is to take, or raises NotRecordable."""
    assert isinstance(module.network, ObservedNetwork)
    call, paths, graphs = module.network.call, list[_Path](), dict[_Path, str]()
    paths.append(_Path({}, paths))
    for path in paths:
        try:
            graphs[path] = path.graph(module)
        except NotRecordable:
            traceback.print_exc()
            if not path.sides:
                raise
    is_idle = len(graphs) == len(paths) and len(set(graphs.values())) == 1
    for path in graphs:
        if is_idle or is_right_at(module, call._replace(sides=path.sides), path.dissenters):
            return call._replace(sides=path.sides)
    raise NotRecordable(f"{_BRANCHING}, at {next(iter(paths[0].sides)).rpartition(':')[0]}")

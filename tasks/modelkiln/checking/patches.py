"""Compares a patched network with the library's own call, so that a change in the library cannot go unseen.

Both run in PyTorch, in fp32, on a shrunken config with seeded weights.
"""

import functools
import traceback
from typing import Any

import torch

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models import find_network, registry
from modelkiln.models.spec import ModuleSpec
from modelkiln.runtime.examples import example_inputs
from modelkiln.store import answers, digests
from modelkiln.util import progress
from modelkiln.util.modules import full_config, replace_tensors
from modelkiln.util.seeding import seeded_values
from modelkiln.util.wording import one_line

TOLERANCE = 1e-4
"""This bounds the relative L2 error of each output."""


def _shrunken(traced: Wrapper) -> ModuleSpec:
    return traced.network.shrink(traced.spec._replace(config=full_config(traced.model)))


def _trial_inputs(module: ModuleSpec) -> dict[str, Any]:
    sizes = {}
    for axis in module.signature.axes:
        limit = module.signature.limit(axis)
        size = registry().axes[axis].trial_steps * limit.step + limit.offset
        sizes[axis] = min(size, limit.max or size)
    return {name: torch.tensor(values) for name, values in example_inputs(module, sizes).items()}


def errors(traced: Wrapper) -> dict[str, float]:
    """Returns the relative L2 error of each output of the patched network."""
    module, seeded = _shrunken(traced), functools.cache(seeded_values)

    def filled(name: str, tensor: Any) -> Any:
        return torch.from_numpy(seeded(name, tuple(tensor.shape), 0)) if tensor.is_meta else tensor

    # Either call may change its module and its inputs, so each has its own.
    plain, patched = Wrapper(module, "fp32", ()), Wrapper(module, "fp32", ())
    for wrapper in (plain, patched):
        replace_tensors(wrapper.model, filled)
    with torch.no_grad():
        expected = traced.network.reference(plain.model, module, _trial_inputs(module))
        actual = patched(*_trial_inputs(module).values())
    found = {}
    for (name, theirs), ours in zip(expected.items(), actual, strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(f"{name} has shape {list(ours.shape)}, not {list(theirs.shape)}")
        found[name] = float((ours.double() - theirs.double()).norm() / (theirs.double().norm() or 1))
    return found


def _difference(traced: Wrapper) -> str | None:
    try:
        found = errors(traced)
    except MemoryError:
        raise
    except Exception as error:
        traceback.print_exc()
        return f"comparing them fails with {type(error).__name__}: {one_line(error)}"
    return next((f"{name} is off by {off:.2%}" for name, off in found.items() if not off <= TOLERANCE), None)


def require_faithful(module: ModuleSpec, code_version: str) -> None:
    """Refuses a network whose patches change its results. A success is remembered for these versions of all code."""
    architecture = find_network(module.network).architecture
    versions = installed.versions(*architecture.libraries, "torch")
    graph = [module.config, module.attached, module.signature.key(), dict(module.options)]
    key = digests.of_json(["patches", code_version, versions, graph])
    if answers.recall(key):
        return
    progress.phase("comparing the patches with the library")
    if difference := _difference(traced := Wrapper(module, "fp32", ())):
        library, names = architecture.libraries[0], ", ".join(patch.name for patch in traced.network.patches)
        raise KilnError(
            f"{architecture.name} with modelkiln's patches ({names}) does not compute what it does in {library} "
            f"{versions[library]}: {difference}. Upgrade modelkiln, or install an earlier version of {library}. "
            "Please report this."
        )
    answers.keep(key, True)

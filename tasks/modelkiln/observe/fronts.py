"""Compares a family's fronts with the library's own methods, on a small network with seeded weights."""

import itertools
from typing import Any

import torch

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.models import fronts
from modelkiln.models.library import LibraryArchitecture
from modelkiln.models.spec import Config
from modelkiln.util.seeding import seeded_values
from modelkiln.util.wording import one_line

_SEQUENCE_LENGTH, _TOLERANCE = 12, 1e-4


def _results(front: fronts.Front, architecture: LibraryArchitecture, config: Config, pads: bool | None) -> Any:
    """Exercises a new module through its fronts, or with None for `pads` as the library has it."""
    assert front.exercise
    module = architecture.instantiate(config)
    for name, tensor in module.state_dict().items():
        tensor.copy_(torch.as_tensor(seeded_values(name, tuple(tensor.shape), 0)))
    if pads is not None:
        fronts.install(front, module, fronts.Host(lambda graph, named: graph(module, **named), _SEQUENCE_LENGTH, pads))
    torch.manual_seed(0)
    with torch.no_grad():
        return front.exercise(module)


def check(front: fronts.Front, architecture: LibraryArchitecture, config: Config) -> None:
    """Refuses fronts that no longer compute what the library does."""
    if not front.shrink:
        return
    try:
        expected, *ours = (_results(front, architecture, front.shrink(config), pads) for pads in (None, False, True))
        for theirs, found in itertools.chain(*(zip(expected, results, strict=True) for results in ours)):
            if found.shape != theirs.shape or not (found - theirs).norm() <= _TOLERANCE * theirs.norm():
                raise ValueError("the results differ")
    except MemoryError:
        raise
    except Exception as error:
        library = architecture.libraries[0]
        raise KilnError(
            f"{architecture.name} in {library} {installed.version(library)} does not run as modelkiln expects "
            f"({type(error).__name__}: {one_line(error)}). Upgrade modelkiln, or install an earlier {library}."
        ) from error

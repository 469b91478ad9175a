"""Presents a weights.pb that is held open as tensors, from which others can be computed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from modelkiln.runtime.weights import WeightsFile
from modelkiln.store.layout import Region
from modelkiln.weights.arrange import values_in
from modelkiln.weights.expression import Held, Tensor


def _values(file: WeightsFile, region: Region) -> Any:
    return values_in(region, file.read_into(region, np.empty(region.length, np.uint8)))


def _unread(file: WeightsFile, name: str, shape: Sequence[int]) -> Held:
    """Returns a tensor that stands only for its shape."""
    return Held(str(file.path), name, "F32", shape, "unread", partial(np.zeros, shape, np.float32))


def held_tensors(file: WeightsFile) -> dict[str, Tensor]:
    """Returns all of the module's tensors. Those that the graph does not read stand only for their shapes."""
    path, unreached = str(file.path), file.layout.document["unreached"]
    found: dict[str, Tensor] = {name: _unread(file, name, shape) for name, shape in unreached.items()}
    for region in file.regions:
        read = partial(_values, file, region)
        found[region.name] = Held(path, region.name, region.dtype, region.shape, file.digests[region.name], read)
    return found

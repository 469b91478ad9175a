"""Streams tensors from a checkpoint into weights.pb, in small pieces and with no model built.

This is the worker of `export`. It stands apart from that stage, so that it imports none of the planning code.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.store import digests, folders
from modelkiln.store.files import read_json
from modelkiln.store.keys import File, Flat
from modelkiln.store.layout import WEIGHTS, Region, parse_layout, regions, total_size
from modelkiln.util import progress
from modelkiln.util.threads import in_threads
from modelkiln.weights.expression import Tensor
from modelkiln.weights.summary import Tensors


class ExportRequest(NamedTuple):
    layout: File
    tensors: Tensors
    calibration: Flat[str]
    """This says where the ranges of quantized activations came from."""


def write_weights(layout: Path, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Any]:
    from modelkiln.weights.arrange import arranged  # Planning imports this module, and no NumPy.

    def write(region: Region) -> None:
        with path.open("r+b") as file:
            file.seek(region.offset)
            for piece in arranged(region, tensors[region.name]):
                meter.advance(file.write(piece.data))

    slots = regions(parse_layout(read_json(layout)))
    path, size = folder / WEIGHTS, total_size(slots)
    with path.open("wb") as file:
        if sys.platform != "win32":  # There, it would write the whole file once more, as zeros.
            file.truncate(size)
    meter = progress.Meter("writing weights", sum(slot.length for slot in slots))
    with folders.flushing(path):
        in_threads(write, slots)
        os.truncate(path, size)
        progress.phase("syncing")
        # The disk is still catching up, so this costs no time.
        digest = digests.read_whole(path)
    return {"tensors": len(slots), "bytes": size, "digests": {WEIGHTS: digest}}


def run(request: ExportRequest, folder: Path) -> dict[str, Any]:
    return write_weights(request.layout.path, request.tensors.by_name, folder)

"""Streams tensors from a checkpoint into weights.pb, in small pieces and with no model built."""

import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from modelkiln.store import digests, folders
from modelkiln.store.files import read_json
from modelkiln.store.layout import WEIGHTS, Region, parse_layout, regions, total_size
from modelkiln.util import progress
from modelkiln.weights.arrange import arranged
from modelkiln.weights.expression import Tensor

THREADS = min(4, os.cpu_count() or 1)


def _write(path: Path, region: Region, tensor: Tensor, meter: progress.Meter) -> None:
    with path.open("r+b") as file:
        file.seek(region.offset)
        for piece in arranged(region, tensor):
            meter.advance(file.write(piece.data))


def write_weights(layout: Path, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Any]:
    slots = regions(parse_layout(read_json(layout)))
    path, size = folder / WEIGHTS, total_size(slots)
    with path.open("wb") as file:
        if sys.platform != "win32":  # There, it would write the whole file once more, as zeros.
            file.truncate(size)
    meter = progress.Meter("writing weights", sum(slot.length for slot in slots))
    with folders.flushing(path):
        pool = ThreadPoolExecutor(THREADS)
        try:
            list(pool.map(lambda slot: _write(path, slot, tensors[slot.name], meter), slots))
        finally:
            pool.shutdown(cancel_futures=True)
        os.truncate(path, size)
        progress.phase("syncing")
        # The disk is still catching up, so this costs no time.
        digest = digests.read_whole(path)
    return {"tensors": len(slots), "bytes": size, "digests": {WEIGHTS: digest}}

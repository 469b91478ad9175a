"""Streams tensors from a checkpoint into weights.pb, in small pieces and with no model built."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln import progress
from modelkiln.checkpoints.tensors import Stored, Tensor, inputs, origin
from modelkiln.dtypes import DTYPES
from modelkiln.errors import KilnError
from modelkiln.requests import ExportRequest
from modelkiln.store import digests, folders
from modelkiln.store.files import read_json
from modelkiln.store.layout import WEIGHTS, Slot, parse_layout, total_size
from modelkiln.workers.weights.casts import all_finite, cast
from modelkiln.workers.weights.evaluate import pieces
from modelkiln.workers.weights.stored import read_whole

_THREADS = min(4, os.cpu_count() or 1)


def _first_not_finite(tensor: Tensor, seen: set[int]) -> Stored | None:
    if isinstance(tensor, Stored):
        return None if np.isfinite(read_whole(tensor).astype(np.float32)).all() else tensor
    others = [each for each in inputs(tensor) if id(each) not in seen]
    seen.update(map(id, others))
    return next(filter(None, (_first_not_finite(each, seen) for each in others)), None)


def _not_finite(slot: Slot, tensor: Tensor, values: Any) -> KilnError:
    wide, where = values.astype(np.float64), f"{slot.name} in {origin(tensor).file}"
    if not np.isfinite(wide).all():
        if inputs(tensor) and (culprit := _first_not_finite(tensor, set())):
            where = f"{culprit.name} in {culprit.file}"
        what = "NaN" if np.isnan(wide).any() else "infinity"
        return KilnError(f"{where} holds {what}. The file is damaged or its training diverged: use another.")
    return KilnError(
        f"{where} holds {np.abs(wide).max():g}, which overflows {DTYPES[slot.dtype].precision}. Build in bf16 or fp32, "
        f'or set keep_fp32 = ["{slot.name.rpartition(".")[0]}"].'
    )


def _write(path: Path, slot: Slot, tensor: Tensor, meter: progress.Meter) -> None:
    fault = None
    with path.open("r+b") as file, np.errstate(all="ignore"):
        file.seek(slot.offset)
        for values in pieces(tensor):
            converted = cast(values, tensor.dtype, slot.dtype)
            # Reading on to the end tells a bad value from a file that is being rewritten.
            if fault is None and not all_finite(converted, slot.dtype):
                fault = _not_finite(slot, tensor, values)
            file.write(converted.view(np.uint8).data)
            meter.advance(converted.nbytes)
    if fault:
        raise fault


def run(request: ExportRequest, folder: Path) -> dict[str, Any]:
    slots = parse_layout(read_json(request.layout.path))
    path, size = folder / WEIGHTS, total_size(slots)
    with path.open("wb") as file:
        file.truncate(size)
    meter = progress.Meter("writing weights", sum(slot.length for slot in slots))
    with folders.flushing(path):
        pool = ThreadPoolExecutor(_THREADS)
        try:
            list(pool.map(lambda slot: _write(path, slot, request.tensors.by_name[slot.name], meter), slots))
        finally:
            pool.shutdown(cancel_futures=True)
        progress.phase("syncing")
        # The disk is still catching up, so this costs no time.
        digest = digests.read_whole(path)
    return {"tensors": len(slots), "bytes": size, "digests": {WEIGHTS: digest}}

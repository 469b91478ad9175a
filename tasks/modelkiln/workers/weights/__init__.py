"""Streams tensors from a checkpoint into weights.pb, in small pieces and with no model built."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.checkpoints.tensors import Stored
from modelkiln.errors import KilnError
from modelkiln.store import digests, memo
from modelkiln.store.layout import WEIGHTS, Slot, total_size
from modelkiln.workers.weights.casts import DTYPES, all_finite, cast

_THREADS = min(4, os.cpu_count() or 1)


def _pieces(tensor: Stored) -> Iterator[Any]:
    """Each is overwritten by the next. Fails after the last if they were not the bytes that were keyed."""
    digest, left = digests.new(), tensor.length
    buffer = np.empty(min(left, digests.PIECE), np.uint8)
    with Path(tensor.file).open("rb") as file:
        file.seek(tensor.offset)
        while left and file.readinto((piece := buffer[:left]).data) == piece.size:
            digest.update(piece.data)
            left -= piece.size
            yield piece.view(DTYPES[tensor.dtype])
    if digest.hexdigest() != tensor.digest:
        memo.forget(Path(tensor.file))
        raise memo.ChangedWhileRead(tensor.file)


def _not_finite(slot: Slot, tensor: Stored, values: Any) -> KilnError:
    wide, where = values.astype(np.float64), f"{slot.name} in {tensor.file}"
    if not np.isfinite(wide).all():
        what = "NaN" if np.isnan(wide).any() else "infinity"
        return KilnError(f"{where} holds {what}. The checkpoint is damaged or its training diverged: use another.")
    precision = slot.dtype.lower().replace("f", "fp") if slot.dtype != "BF16" else "bf16"
    return KilnError(
        f"{where} holds {np.abs(wide).max():g}, which overflows {precision}. Build in bf16 or fp32, "
        f'or set keep_fp32 = ["{slot.name.rpartition(".")[0]}"].'
    )


def _write(path: Path, slot: Slot, tensor: Stored) -> None:
    fault = None
    with path.open("r+b") as file:
        file.seek(slot.offset)
        for values in _pieces(tensor):
            converted = cast(values, tensor.dtype, slot.dtype)
            # Reading on to the end tells a bad value from a file that is being rewritten.
            if fault is None and not all_finite(converted, slot.dtype):
                fault = _not_finite(slot, tensor, values)
            file.write(converted.view(np.uint8).data)
    if fault:
        raise fault


def _flush_until(done: threading.Event, path: Path) -> None:
    """Keeps the disk busy while tensors are converted, so that the final sync has little left to do."""
    with path.open("r+b") as file:
        while not done.wait(0.02):
            os.fsync(file.fileno())


def run(folder: Path, slots: list[list[Any]], tensors: list[list[Any]]) -> dict[str, Any]:
    pairs = [(Slot(*slot), Stored(*tensor)) for slot, tensor in zip(slots, tensors, strict=True)]
    path, size, done = folder / WEIGHTS, total_size([slot for slot, _ in pairs]), threading.Event()
    with path.open("wb") as file:
        file.truncate(size)
    pool = ThreadPoolExecutor(_THREADS + 1)
    try:
        flushing = pool.submit(_flush_until, done, path)
        list(pool.map(lambda pair: _write(path, *pair), pairs))
    finally:
        done.set()
        pool.shutdown(cancel_futures=True)
    flushing.result()
    return {"tensors": len(pairs), "bytes": size}

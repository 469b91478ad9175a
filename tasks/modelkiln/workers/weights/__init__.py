"""Streams tensors from a checkpoint into weights.pb, in small pieces and with no model built."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln import progress
from modelkiln.checkpoints.tensors import Stored
from modelkiln.errors import KilnError
from modelkiln.store import digests, folders
from modelkiln.store.layout import WEIGHTS, Slot, total_size
from modelkiln.workers.weights.casts import all_finite, cast
from modelkiln.workers.weights.reading import pieces, whole

_THREADS = min(4, os.cpu_count() or 1)


def _factor(tensor: Stored) -> Any:
    values = whole(tensor).astype(np.float32)
    if not np.isfinite(values).all():
        raise KilnError(f"{tensor.file} holds NaN or infinity. The LoRA's training diverged: use another.")
    return values


def _merged(tensor: Stored, updates: list[list[Any]]) -> Iterator[Any]:
    """A few rows at a time, in fp32, so that the sum is rounded once."""
    factors = []
    for scale, up, down, alpha in updates:
        strength = np.float32(scale * (_factor(Stored(*alpha)).item() if alpha else 1))
        factors.append((_factor(Stored(*up)) * strength, _factor(Stored(*down)).reshape(down[2][0], -1)))
    rows = whole(tensor).reshape(tensor.shape[0], -1)
    step = max(1, digests.PIECE // (4 * rows.shape[1]))
    for start in range(0, len(rows), step):
        block = cast(rows[start : start + step].ravel(), tensor.dtype, "F32")
        for up, down in factors:
            block += (up[start : start + step] @ down).ravel()
        yield block


def _not_finite(slot: Slot, tensor: Stored, values: Any) -> KilnError:
    wide, where = values.astype(np.float64), f"{slot.name} in {tensor.file}"
    if not np.isfinite(wide).all():
        what = "NaN" if np.isnan(wide).any() else "infinity"
        return KilnError(f"{where} holds {what}. The checkpoint is damaged or its training diverged: use another.")
    precision = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}[slot.dtype]
    return KilnError(
        f"{where} holds {np.abs(wide).max():g}, which overflows {precision}. Build in bf16 or fp32, "
        f'or set keep_fp32 = ["{slot.name.rpartition(".")[0]}"].'
    )


def _write(path: Path, slot: Slot, tensor: Stored, updates: list[list[Any]], meter: progress.Meter) -> None:
    blocks: Iterable[Any]
    if updates:
        blocks, dtype = _merged(tensor, updates), "F32"
    else:
        blocks, dtype = [whole(tensor).ravel()] if tensor.moves else pieces(tensor), tensor.dtype
    fault = None
    with path.open("r+b") as file:
        file.seek(slot.offset)
        for values in blocks:
            converted = cast(values, dtype, slot.dtype)
            # Reading on to the end tells a bad value from a file that is being rewritten.
            if fault is None and not all_finite(converted, slot.dtype):
                fault = _not_finite(slot, tensor, values)
            file.write(converted.view(np.uint8).data)
            meter.advance(converted.nbytes)
    if fault:
        raise fault


def run(folder: Path, slots: list[list[Any]], tensors: list[list[Any]], updates: dict[str, Any]) -> dict[str, Any]:
    pairs = [(Slot(*slot), Stored(*tensor)) for slot, tensor in zip(slots, tensors, strict=True)]
    path, size = folder / WEIGHTS, total_size([slot for slot, _ in pairs])
    with path.open("wb") as file:
        file.truncate(size)
    meter = progress.Meter("writing weights", sum(slot.length for slot, _ in pairs))
    with folders.flushing(path):
        pool = ThreadPoolExecutor(_THREADS)
        try:
            list(pool.map(lambda pair: _write(path, pair[0], pair[1], updates.get(pair[0].name, []), meter), pairs))
        finally:
            pool.shutdown(cancel_futures=True)
        progress.phase("syncing")
        # The disk is still catching up, so this costs no time.
        digest = digests.read_whole(path)
    return {"tensors": len(pairs), "bytes": size, "digests": {WEIGHTS: digest}}

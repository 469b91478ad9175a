"""Runs a job on a node, as a Ray task. Files come from the shared cache, and go back to it."""

import contextlib
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.backends import all_backends
from modelkiln.backends.placement import attempt
from modelkiln.builder.caches.shared import SharedCache
from modelkiln.builder.cluster.nodes import RemoteJob, software
from modelkiln.errors import KilnError, explain
from modelkiln.launch import WorkerError, run_worker
from modelkiln.store import folders, slots
from modelkiln.store.cache import cache_folder
from modelkiln.store.keys import File, Unkeyed

_LONGEST_LOG = 1_000_000


def _require_cache(cache: SharedCache) -> None:
    if cache.failure:
        raise KilnError(f"{cache.failure} Every node needs access to it, with credentials of its own.")


def _gpu_for(job: RemoteJob) -> Any:
    """Returns the GPU that Ray has chosen for a job, having checked that it is of the right kind."""
    inputs = job.inputs
    if not job.needs_gpu:
        return None
    placement = attempt(all_backends()[inputs["backend"]], inputs["target"])
    if placement.refusal or inputs | placement.toolchain() != inputs:
        raise KilnError(f"Ray gave it another kind of GPU than {inputs['GPU']}. Give each node one kind of GPU.")
    return placement.target.gpu


def _moved_to(folder: Path, value: Any) -> Any:
    """Returns a request with its files in `folder`, and without the paths that exist only on the sender's machine."""
    if isinstance(value, File):
        return File(folder / value.path.name, value.digest)
    if isinstance(value, Unkeyed):
        return Unkeyed(None) if isinstance(value.value, Path) else value
    return value._make(_moved_to(folder, item) for item in value) if hasattr(value, "_make") else value


def _work(job: RemoteJob, folder: Path, log: Path) -> bool:
    """Runs the job's worker and puts its files in the cache. Returns False if the cache lacks an input."""
    cache, gpu = SharedCache(job.cache), _gpu_for(job)
    given, staging, made = (folder / name for name in ("given", "staging", "made"))
    given.mkdir()
    staging.mkdir()
    if not all(cache.get_files(record, given) for record in job.needs):
        _require_cache(cache)
        return False
    with slots.gpu(gpu and gpu.identity), slots.memory(job.memory, None):
        started = time.monotonic()
        stats = run_worker(job.worker, _moved_to(given, job.request), staging, log, dict(gpu.selector) if gpu else None)
    stats["seconds"] = round(time.monotonic() - started, 3)
    record = folders.commit(staging, [made / name for name in job.outputs], job.stage, job.inputs, stats)
    cache.put(record, made, replace=True)
    _require_cache(cache)
    return True


def run_job(job: RemoteJob, surveyed: Mapping[str, Any]) -> dict[str, Any]:
    import ray

    node, log_text = ray.get_runtime_context().get_node_id(), ""
    jobs = cache_folder("jobs")
    try:
        if software() != surveyed[node]:
            raise KilnError("Its software has changed since the build began. Run again.")
        _remove_abandoned(jobs)
        with folders.claimed(jobs / os.urandom(16).hex()) as folder:
            log = folder / "log"
            try:
                reply = {"node": node} if _work(job, folder, log) else {"failure": "input"}
            except WorkerError as error:
                raise KilnError(error.cause) from None  # The log's text goes back, and its file is removed.
            finally:
                log_text = log.read_text("utf-8", errors="replace")[-_LONGEST_LOG:] if log.exists() else ""
        shutil.rmtree(folder.parent, ignore_errors=True)
    except (KilnError, OSError) as error:
        reply = {"error": f"On a node ({node[:6]}): {explain(error)}"}
    return reply | {"log": log_text}


def _remove_abandoned(jobs: Path) -> None:
    """Removes the folders of cancelled or failed jobs. A new job's is not yet locked, and has no files."""
    for lock in jobs.glob(f"{'[0-9a-f]' * 32}/{folders.LOCK}"):
        with contextlib.suppress(OSError), folders.locked_if_free(lock) as is_ours:
            if is_ours and time.time() - lock.parent.stat().st_mtime > 5:
                shutil.rmtree(lock.parent)

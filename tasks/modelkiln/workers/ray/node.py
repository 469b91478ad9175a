"""What runs on a node, as Ray tasks. Files come from the shared cache, and go back to it."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Any

from modelkiln.backends import BACKENDS
from modelkiln.backends.placement import attempt
from modelkiln.cluster.nodes import describe_this_machine, software
from modelkiln.config.settings import Cache
from modelkiln.errors import KilnError, explain
from modelkiln.launch import run_worker
from modelkiln.sharing.cache import SharedCache
from modelkiln.store import folders, slots
from modelkiln.store.cache import cache_folder

_LONGEST_LOG = 1_000_000


def describe() -> dict[str, Any]:
    return describe_this_machine()


def _say(text: str) -> None:
    """A node has nobody to tell. What matters is in its reply."""


def _require_cache(cache: SharedCache) -> None:
    if cache.failure:
        raise KilnError(f"{cache.failure} Every node needs access to it, with credentials of its own.")


def _gpu_for(order: dict[str, Any]) -> Any:
    """Ray has chosen which GPUs this task sees."""
    inputs = order["inputs"]
    if not order["needs_gpu"]:
        return None
    placement = attempt(BACKENDS[inputs["backend"]], inputs["target"])
    if placement.refusal or inputs | placement.toolchain() != inputs:
        raise KilnError(f"Ray gave it a GPU that is not a {inputs['GPU']}. Give each node one kind of GPU.")
    return placement.target.gpu


def _work(order: dict[str, Any], folder: Path, log: Path) -> bool:
    """False if an input is missing from the cache."""
    cache, gpu = SharedCache(Cache(**order["cache"])), _gpu_for(order)
    given, staging, made = (folder / name for name in ("given", "staging", "made"))
    for each in (given, staging):
        each.mkdir()
    for stage, key, outputs in order["needs"]:
        if not cache.get_files(stage, key, outputs, given, _say):
            _require_cache(cache)
            return False
    request = order["request"]
    request |= {"graph": str(given / request["graph"])} if "graph" in request else {}
    started = time.monotonic()
    with slots.gpu(gpu and gpu.identity, _say), slots.memory(order["memory"], None, _say):
        stats = run_worker(order["worker"], request, staging, log, dict(gpu.selector) if gpu else None)
    stats["seconds"] = round(time.monotonic() - started, 3)
    outputs = [made / name for name in order["outputs"]]
    cache.put(folders.commit(staging, outputs, order["worker"], order["inputs"], stats), made, _say, replace=True)
    _require_cache(cache)
    return True


def carry_out(order: dict[str, Any]) -> dict[str, Any]:
    import ray

    node, log_text = ray.get_runtime_context().get_node_id(), ""
    jobs = cache_folder("jobs")
    try:
        if software() != order["software"][node]:
            raise KilnError("Its software has changed since the build began. Run again.")
        _remove_abandoned(jobs)
        with folders.claimed(jobs / os.urandom(16).hex()) as folder:
            log = folder / "log"
            try:
                reply = {"node": node} if _work(order, folder, log) else {"failure": "input"}
            except KilnError as error:
                raise KilnError(str(error).removesuffix(f" Log: {log}")) from None
            finally:
                log_text = log.read_text(errors="replace")[-_LONGEST_LOG:] if log.exists() else ""
        shutil.rmtree(folder.parent, ignore_errors=True)
    except (KilnError, OSError) as error:
        reply = {"error": f"On a node ({node[:6]}): {explain(error) if isinstance(error, OSError) else error}"}
    return reply | {"log": log_text}


def _remove_abandoned(jobs: Path) -> None:
    """Those of tasks that were cancelled or failed. A new job's folder is not yet locked, and has no files."""
    for lock in jobs.glob(f"*/{folders.LOCK}"):
        with contextlib.suppress(OSError), folders.locked_if_free(lock) as is_ours:
            if is_ours and time.time() - lock.parent.stat().st_mtime > 5:
                shutil.rmtree(lock.parent)

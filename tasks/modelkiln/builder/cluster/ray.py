"""Surveys the cluster's nodes as Ray's driver, or has one of them run a job."""

import os
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

from modelkiln.builder.cluster import remote_job
from modelkiln.builder.cluster.client import RayRequest
from modelkiln.builder.cluster.nodes import describe_this_machine
from modelkiln.errors import KilnError
from modelkiln.util.threads import Background
from modelkiln.util.wording import without_secrets

_POLL = 1


def _connect(address: str, patience: float) -> Any:
    # Ray's client server would otherwise go on with an interrupted build's work for half a minute.
    os.environ.setdefault("RAY_CLIENT_RECONNECT_GRACE_PERIOD", "3")
    import ray

    aborted = threading.Event()

    def connect() -> None:
        try:
            ray.init(address, log_to_driver=False)
        except ConnectionAbortedError:
            # The head starts a server for each client, which now and then fails to come up.
            aborted.set()
            ray.shutdown()
            ray.init(address, log_to_driver=False)

    thread = Background(connect)
    thread.join(patience)  # Left to itself, Ray tries for many minutes.
    if thread.is_alive() or thread.failure:
        why = f"no answer for {patience:g} s"
        if thread.failure:
            said = str(thread.failure).strip().partition("\n")[0].replace(address, without_secrets(address))
            why = f"{type(thread.failure).__name__}: {said[:300]}"
        cure = (
            "Its head failed to start a server for this client. Run again, and if this recurs, start the head with "
            "GRPC_ENABLE_FORK_SUPPORT=0."
            if aborted.is_set()
            else "Start it, correct ray_address (from outside the cluster it is ray://HEAD:10001), "
            "or set executor=local."
        )
        raise KilnError(f"Cannot reach the Ray cluster at {without_secrets(address)} ({why}). {cure}")
    return ray


def _start(ray: Any, function: Any, nodes: Collection[str], *arguments: Any, **resources: float) -> Any:
    # One call for each process, so that nothing is remembered of the machine. Retries are the caller's.
    on_nodes = {"ray.io/node-id": f"in({','.join(nodes)})"}
    task = ray.remote(max_calls=1, max_retries=0, label_selector=on_nodes, **resources)
    return task(function).remote(*arguments)


def _living(ray: Any) -> dict[str, Any]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def _survey(ray: Any, patience: float) -> list[dict[str, Any]]:
    living = _living(ray)
    asked = {id: _start(ray, describe_this_machine, [id], num_cpus=0) for id in living}
    for _ in range(max(1, round(patience / _POLL))):
        waited_for = [asked[id] for id in _living(ray) if id in asked]
        if not waited_for or not ray.wait(waited_for, num_returns=len(waited_for), timeout=_POLL)[1]:
            break
    reports = []
    for id in sorted(asked.keys() & _living(ray).keys()):
        facts = living[id]
        name = facts["NodeName"]
        if name == facts["NodeManagerAddress"]:
            name = f"{facts['NodeManagerHostname']} ({id[:6]})"
        try:
            answer = ray.get(asked[id], timeout=_POLL)
        except ray.exceptions.GetTimeoutError:
            answer = {"problem": f"it did not answer in {patience:g} s"}
        except ray.exceptions.RayError as error:
            print(f"{name}: {error}", file=sys.stderr)
            answer = {"problem": "modelkiln does not run there; install it in the node's Python"}
        reports.append({"id": id, "name": name, "resources": facts["Resources"], **answer})
    return reports


def _run_job(ray: Any, request: RayRequest) -> dict[str, Any]:
    nodes = request.nodes.keys()
    result = _start(ray, remote_job.run_job, nodes, request.job, request.nodes, num_cpus=1, num_gpus=request.gpus)
    # Ray would wait for ever for a node that fits.
    while not ray.wait([result], timeout=_POLL)[0]:
        if not nodes & _living(ray).keys():
            return {"failure": "lost"}
    try:
        reply: dict[str, Any] = ray.get(result)
    except ray.exceptions.RayError as error:
        print(error, file=sys.stderr)
        if isinstance(error, ray.exceptions.RayTaskError):
            raise KilnError(
                f"It failed on its node with {type(error.cause).__name__}. Please report it, with the log."
            ) from None
        return {"failure": "lost"}
    sys.stderr.write(reply.pop("log"))
    if "error" in reply:
        raise KilnError(reply["error"])
    return reply


def run(request: RayRequest, folder: Path) -> dict[str, Any]:
    ray = _connect(*request.settings)
    return _run_job(ray, request) if request.job else {"nodes": _survey(ray, request.settings.timeout)}

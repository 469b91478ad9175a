"""Sends an action to a node of the cluster. Its input files and its outputs travel through the shared cache."""

from modelkiln.backends.placement import attempt
from modelkiln.builder.caches.shared import SharedCache
from modelkiln.builder.cluster.client import Cluster
from modelkiln.builder.cluster.nodes import ClusterNode, RemoteJob
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Step
from modelkiln.errors import KilnError


def can_do(node: ClusterNode, action: Action) -> bool:
    """Says whether the node would give the action the very same key."""
    if action.remote is None or not node.has_libraries_of(action.inputs):
        return False
    if (ours := action.remote.placement) is None:
        return True
    theirs = attempt(ours.backend, ours.target.name, node)
    return theirs.refusal is None and theirs.toolchain() == ours.toolchain()


def send(step: Step, scan: Scan, cache: SharedCache, cluster: Cluster) -> str:
    """Returns the name of the node that has put the step's outputs into the cache."""
    action, needs = scan.action(step), [record for earlier in step.needs if (record := scan.record(earlier))]
    assert action.remote and isinstance(action.worker, str)

    def upload(replace: bool) -> None:
        for earlier, record in zip(step.needs, needs, strict=True):
            cache.put(record, earlier.outputs[0].parent, replace)
        if cache.failure:
            raise KilnError(
                f"{cache.failure} Files reach the cluster only through it. "
                "Run `doctor` to try the cache, or build here with executor=local."
            )

    upload(replace=False)
    outputs, memory, needs_gpu = [file.name for file in step.outputs], action.resources.memory, action.remote.needs_gpu
    job = RemoteJob(
        step.stage, action.worker, action.request, action.inputs, needs, outputs, memory, needs_gpu, cache.settings
    )
    node = cluster.run(job, step.label, lambda node: can_do(node, action), lambda: upload(replace=True), step.log)
    cache.forget(action.key)
    return node

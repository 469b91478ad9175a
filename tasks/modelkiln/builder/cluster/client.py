"""Asks a cluster which nodes it has, and sends a job to those that can do it."""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import installed, launch
from modelkiln.backends.placement import Placement, place
from modelkiln.builder.cluster.nodes import ClusterNode, RemoteJob, our_code
from modelkiln.config.settings import ClusterSettings
from modelkiln.errors import KilnError
from modelkiln.store import digests, folders
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_own_json
from modelkiln.util import progress
from modelkiln.util.wording import count, is_url, without_secrets

_ATTEMPTS = 4


class RayRequest(NamedTuple):
    """Asks for a survey of the nodes or, with a `job`, for one of the `nodes` to do that."""

    settings: ClusterSettings
    job: RemoteJob | None
    nodes: Mapping[str, Mapping[str, Any]]
    """This is the software that each node had when it was surveyed."""
    gpus: float


class Cluster:
    def __init__(self, settings: ClusterSettings, may_remember: bool) -> None:
        """Connects on first use. A command that builds nothing `may_remember` the nodes from the last one that did."""
        is_rays_own = settings.address.startswith("ray://") or not is_url(settings.address)
        if is_rays_own and re.search(r"[@?#]", settings.address):
            # Ray would take it all for a host's name, and write that to its logs.
            raise KilnError(
                "The Ray address has a user, a password or a query, none of which Ray reads. Set ray_address to "
                "ray://HEAD:10001 or HEAD:6379, and give a token in RAY_AUTH_TOKEN."
            )
        self.label, self._may_remember = without_secrets(settings.address), may_remember
        self._settings = settings
        self._folder = cache_folder("clusters") / digests.of_json([settings.address, our_code()])

    def _ask(
        self, log: Path, job: RemoteJob | None = None, nodes: Sequence[ClusterNode] = (), gpus: float = 0
    ) -> dict[str, Any]:
        """Runs Ray's driver in a child process. When that ends, however it ends, Ray stops what it started."""
        if not installed.version("ray"):
            raise KilnError('executor = "ray" needs Ray. In the modelkiln checkout, run: pip install ".[ray]"')
        log.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            request = RayRequest(self._settings, job, {node.id: node.software for node in nodes}, gpus)
            return launch.run_worker("modelkiln.builder.cluster.ray", request, Path(folder), log)

    @cached_property
    def _surveyed(self) -> list[ClusterNode] | KilnError:
        file = self._folder / "nodes.json"
        with contextlib.suppress(KeyError, TypeError):
            if self._may_remember:
                return [ClusterNode(report) for report in read_own_json(file)]
        try:
            progress.phase("asking the cluster's nodes what they have")
            reports = self._ask(self._folder / "ray.log")["nodes"]
        except KilnError as error:
            return error
        with folders.claimed(self._folder):
            folders.replace_text(file, json.dumps(reports))
        return [ClusterNode(report) for report in reports]

    def nodes(self) -> list[ClusterNode]:
        if isinstance(self._surveyed, KilnError):
            raise self._surveyed
        return self._surveyed

    def usable_nodes(self) -> list[ClusterNode]:
        return [] if isinstance(self._surveyed, KilnError) else [node for node in self._surveyed if not node.problem]

    def _cannot_serve(self, what: str, nodes: Sequence[ClusterNode]) -> KilnError:
        found = "".join(f"\n  {node.name}: {node.summary()}" for node in nodes)
        return KilnError(
            f"No node of the cluster at {self.label} can build {what}. Add one that can, or change the target. "
            f"Its nodes:{found}"
        )

    def place(self, named: str, asked: str) -> Placement:
        usable = self.usable_nodes()
        placement = place(named, asked, usable or [ClusterNode({"id": "", "name": ""})])
        if not placement.refusal:
            return placement
        if isinstance(self._surveyed, KilnError):
            return placement._replace(refusal=self._surveyed)
        what = f"target={asked}" if named == "auto" else f"target={asked} with {named}"
        return placement._replace(refusal=self._cannot_serve(what, self._surveyed))

    def run(
        self, job: RemoteJob, what: str, fits: Callable[[ClusterNode], bool], resend: Callable[[], None], log: Path
    ) -> str:
        """Has a node do a job, and returns its name. `resend` puts the job's inputs into the cache afresh."""
        nodes, has_resent, losses = self.nodes(), False, 0
        for attempt in range(_ATTEMPTS):
            if attempt:
                nodes = [ClusterNode(report) for report in self._ask(log)["nodes"]]
            if not (able := [node for node in nodes if not node.problem and fits(node)]):
                raise self._cannot_serve(f"{what} any more", nodes)
            gpus = able[0].gpus_to_reserve if job.needs_gpu else 0
            alike = {node.id: node for node in able if not job.needs_gpu or node.gpus_to_reserve == gpus}
            progress.phase(f"{what} on {able[0].name if len(alike) == 1 else f'one of {len(alike)} nodes'}")
            reply = self._ask(log, job, list(alike.values()), gpus)
            if "node" in reply:
                return alike[reply["node"]].name
            if reply["failure"] == "lost":
                losses += 1
                if attempt + 1 < _ATTEMPTS:
                    progress.info(f"{what}: its node was lost, so it is sent again")
            elif has_resent:
                raise KilnError(
                    "A node does not find in the shared cache what this machine has put there. "
                    "`cache` must name the same place on every node."
                )
            else:
                resend()
                has_resent = True
        raise KilnError(
            f"{what} lost its node {count(losses, 'time')}. Check that the nodes have enough memory, and run again. "
            f"Log: {log}"
        )

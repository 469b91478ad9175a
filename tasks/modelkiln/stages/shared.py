"""Steps whose outputs another machine can supply: a colleague's through the shared cache, or a node of the cluster."""

from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.cluster.nodes import Node
from modelkiln.errors import KilnError
from modelkiln.progress import Say
from modelkiln.stages.step import FRESH, Pending, Step
from modelkiln.store import digests, manifest
from modelkiln.store.manifest import Inputs
from modelkiln.units import human_size


class Order(NamedTuple):
    """For the worker that has the stage's name."""

    request: dict[str, Any]
    """Its "graph", if it has one, is an output of an earlier step."""
    memory: int
    needs_gpu: bool = False


class SharedStep(Step):
    is_engine = False
    """A graph always comes out the same, so it is taken from a cache even when it is asked for afresh."""

    @property
    def label(self) -> str:
        return self.stage

    def order(self, inputs: Inputs) -> Order:
        raise NotImplementedError

    def can_be_made_by(self, node: Node) -> bool:
        """With the very same inputs."""
        return False

    def take(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any] | None:
        """`produce`, from a cache alone."""
        cache, names = self.workshop.cache, [output.name for output in self.outputs]
        if cache is None or (record := cache.get(self.stage, digests.of_json(inputs), names, staging, say)) is None:
            return None
        found = {name: file["digest"] for name, file in record.outputs.items()}
        return {**record.stats, "seconds": record.seconds, "cached": True, "digests": found}

    def restore(self, say: Say, force: bool = False) -> bool:
        """Whether a cache had it. That takes its inputs' keys, and none of the earlier steps' large files."""
        self.workshop.occupy(self.folder.parent)
        return self.renew(self.take, say, force, reads_needs=False)

    def run(self, say: Say, force: bool = False) -> None:
        if self.workshop.cache is None:
            return super().run(say, force)
        self.check()
        remake = force and self.is_engine
        fleet = self.workshop.fleet
        if not remake and self.restore(say, force):
            say(f"{self.label} taken from the cache")
        elif not force and self.status() == FRESH:
            say("another build has just done it")
        elif fleet and any(map(self.can_be_made_by, fleet.usable_nodes())):
            self._commission(say, force)
            remake = False
        else:
            super().run(say, force)
        return self.publish(say, replace=remake)

    def publish(self, say: Say, replace: bool = False) -> None:
        """With the graphs that it came from: without those, nobody else could work out its key."""
        if self.workshop.cache is None:
            return
        for step in self.graphs():
            step.publish(say)
        record = manifest.read(self.manifest_path)
        if record and self.workshop.cache.put(record, self.outputs[0].parent, say, replace) and self.is_engine:
            say(f"{self.label} stored in the shared cache ({human_size(record.size)})")

    def graphs(self) -> list["SharedStep"]:
        """The shared steps before it, in their order."""
        return [each for step in self.needs if isinstance(step, SharedStep) for each in (*step.graphs(), step)]

    def _commission(self, say: Say, force: bool) -> None:
        """Outside the folder's lock, so that an artifact's targets are built side by side."""
        cache, fleet = self.workshop.cache, self.workshop.fleet
        assert cache and fleet
        records = [manifest.read(step.manifest_path) for step in self.needs]
        inputs = self.ready_inputs()
        needs = [(step, record) for step, record in zip(self.needs, records, strict=True) if record]
        if [record for _, record in needs] != [manifest.read(step.manifest_path) for step in self.needs]:
            raise Pending("An earlier step was built again meanwhile. Run again.")

        def send(replace: bool) -> None:
            for step, record in needs:
                cache.put(record, step.outputs[0].parent, say, replace)
            if cache.failure:
                raise KilnError(f"{cache.failure} Files reach the cluster only through it. Mend that and run again.")

        send(replace=False)
        request, memory, needs_gpu = self.order(inputs)
        order = {
            "label": self.label,
            "worker": self.stage,
            "request": request | ({"graph": Path(request["graph"]).name} if "graph" in request else {}),
            "memory": memory,
            "needs_gpu": needs_gpu,
            "needs": [[record.stage, record.key, record.outputs] for _, record in needs],
            "inputs": inputs,
            "outputs": [output.name for output in self.outputs],
            "cache": cache.settings._asdict(),
        }
        node = fleet.carry_out(order, self.can_be_made_by, lambda: send(replace=True), self.log, say)
        cache.forget(digests.of_json(inputs))
        if self.inputs() != inputs:
            raise KilnError("Its inputs changed while it was being built. Run again.")
        if not self.restore(say, force) and (force or self.status() != FRESH):
            raise KilnError(
                f"{node} built it, but it is not to be had from {cache.label}. "
                f"{cache.failure or '`cache` must name the same place on every node.'}"
            )
        say(f"{self.label} built on {node}")

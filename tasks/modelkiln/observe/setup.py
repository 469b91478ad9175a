"""Makes the pipeline that is to be observed, of networks that have no weights and with all that its family adds."""

from collections.abc import Collection
from functools import partial
from typing import Any

import diffusers
import torch

from modelkiln.graph.wrapper import without_weights
from modelkiln.models import processors
from modelkiln.models.any_pipeline import workflows_of
from modelkiln.models.library import LibraryArchitecture
from modelkiln.models.observed_families import Checkpoint, Running, of_denoiser
from modelkiln.observe import ObserveRequest, PartRequest, fronts, sketches
from modelkiln.observe.runs import Runs, sequence_length_of
from modelkiln.observe.sightings import Watched
from modelkiln.runtime.any_pipeline import around_of, make_pipeline, pipeline_class, read_part
from modelkiln.runtime.guards import stay_in_float32
from modelkiln.runtime.schedulers import make_scheduler
from modelkiln.util.modules import full_config


def watched(name: str, part: PartRequest, on_host: Collection[str] = ()) -> Watched:
    module = without_weights(LibraryArchitecture.of(part.library, part.class_name), part.config or {})
    if hasattr(module, "tie_weights"):
        module.tie_weights()
    stay_in_float32(module.float(), torch.device("cpu"))
    return Watched(name, module, on_host)


def _other_part(part: PartRequest) -> Any:
    """Opens a part that is no network. A sketch has no files for it."""
    if part.files:
        return read_part(part.library, part.class_name, part.files)
    return getattr(diffusers, part.class_name)() if part.library == "diffusers" else processors.made_up(part.class_name)


class Setup:
    def __init__(self, request: ObserveRequest) -> None:
        self.family, self._is_alone = of_denoiser(request.family), not request.pipeline
        if self.family and self._is_alone:
            request = sketches.around_denoiser(request, self.family)
        self._request = request
        # What a family says of its own pipelines need not hold for others that have its denoiser.
        self._owner = self.family if self.family and request.pipeline in self.family.pipelines else None
        self._running, self.name, self.workflows = self._choose_pipeline()
        self.options = {**request.options, **self._running.options}
        self.writers = self.family.writers if self.family else ()
        self.networks = {
            name: self._network(name, part)
            for name, part in request.parts.items()
            if part.config is not None and name not in self.writers
        }
        self._parts = {name: network.module for name, network in self.networks.items()}
        self._parts |= {name: _other_part(part) for name, part in request.parts.items() if part.config is None}
        if request.scheduler_config:
            config = {**request.scheduler_config, **self._running.scheduler}
            self._parts["scheduler"] = make_scheduler(config, str(request.scheduler))
        self.pipeline = make_pipeline(self.name, self.options, self._parts, self.writers)
        for network in self.networks.values():
            network.note_loans(self.networks.values())

    def _choose_pipeline(self) -> tuple[Running, str, dict[str, str]]:
        """Returns how the pipeline is run, its class, and the classes of its other workflows."""
        request = self._request
        if not self._owner:
            stated = pipeline_class(request.pipeline)
            return Running(), *workflows_of(stated, request.parts, request.workflow, request.pictures)
        configs, scheduler = {name: part.config for name, part in request.parts.items()}, request.scheduler_config or {}
        running = self._owner.running(
            Checkpoint(request.pipeline, request.options, configs, scheduler, request.distilled)
        )
        workflow = self._owner.workflows[str(request.workflow)]
        return running, workflow.pipeline or running.pipeline or request.pipeline, {}

    def _network(self, name: str, part: PartRequest) -> Watched:
        if not (front := self.family and self.family.fronts.get(part.class_name)):
            return watched(name, part)
        network = watched(name, part, front.methods)
        fronts.check(front, LibraryArchitecture.of(part.library, part.class_name), full_config(network.module))
        network.give_fronts(front, sequence_length_of(self._request, self._running), self._request.pads)
        return network

    def runs(self) -> Runs:
        """Returns the calls that are to be made, and refuses a size that the pipeline would round."""
        for axis, limit in self._owner.limits(self.pipeline, self._parts).items() if self._owner else ():
            for value in sorted({value for variant in self._request.sizes for value in variant.get(axis, ())}):
                limit.check(self.name, axis, value)
        draw = partial(around_of(self._owner, self._parts), self.pipeline)
        return Runs(self.pipeline, self._request, list(self.networks.values()), self._running, draw)

    def family_entries(self) -> dict[str, Any]:
        """Returns what a record has only if the pipeline's denoiser has a family."""
        request, entries = self._request, dict[str, Any]()
        if self.family:
            length = sequence_length_of(request, self._running)
            entries |= {"family": request.family, "sequence_length": length, "pads": request.pads}
        if self._owner:
            entries |= {"task": request.workflow, "scheduler": self._running.scheduler, "is_alone": self._is_alone}
            entries["has_distilled"] = self._owner.has_distilled
        return entries

"""Defines steps, which a plan knows beforehand, and the actions that they come to once their inputs are known."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from modelkiln.backends.placement import Placement
from modelkiln.errors import KilnError
from modelkiln.store import bundle_folders, digests, keys, manifest
from modelkiln.store.manifest import Inputs

if TYPE_CHECKING:
    from modelkiln.builder.scan import Scan

Stats = dict[str, Any]
"""These figures go into the manifest. Some names are special: `digests` spares reading outputs again, `summary` and
`warning` are shown to the user, `failure` fails a step whose outputs are still worth keeping, `unchanged` lists the
files of a bundle that stay in place, and `again` says that the worker has learnt of more inputs and made nothing."""


class Resources(NamedTuple):
    memory: int = 0
    environment: Mapping[str, str] = {}
    gpu: str | None = None
    """The step has the GPU of this identity to itself."""
    with_less_memory: str | None = None
    """This sentence names the settings with which the step would need less."""


class Remote(NamedTuple):
    """Lets a node with the same libraries do an action, and with the same toolchain if there is a `placement`."""

    placement: Placement | None = None
    needs_gpu: bool = False


class Action:
    """Says what a step has to do now. `worker` names a module whose `run` does it in a child, or is a function."""

    def __init__(
        self,
        worker: str | Callable[[Any, Path], Stats],
        version: int | str,
        request: tuple[Any, ...],
        libraries: Mapping[str, str | None] = {},
        resources: Resources = Resources(),  # noqa: B008
        remote: Remote | None = None,
    ) -> None:
        self.worker, self.request, self.resources, self.remote = worker, request, resources, remote
        self.files: list[Path] = []
        self.inputs: Inputs = {**libraries, **keys.inputs_of(request, self.files), "version": version}

    @cached_property
    def key(self) -> str:
        return digests.of_json(self.inputs)


class Step(NamedTuple):
    """Makes some files. The first of its outputs is the one that others open, and its folder's lock guards them all."""

    stage: str
    folder: Path
    outputs: Sequence[Path]
    action: Callable[["Scan"], Action]
    """This function raises Pending while an input cannot be known."""
    needs: Sequence["Step"] = ()
    """The step reads the outputs of these steps."""
    sources: Sequence[Path] = ()
    """The step reads these files of the user's."""
    after: Sequence["Step"] = ()
    """These steps run before it too, though it reads nothing of theirs."""
    refusal: KilnError | None = None
    """This is why it cannot succeed, which is said before any work is done."""
    shared_as: Literal["graph", "engine"] | None = None
    """The caches may supply the outputs. The user cache keeps only what holds no weights."""
    always_runs: bool = False
    variant: Sequence[Inputs] = ()
    """These inputs, the coarsest first, tell it from the steps whose outputs stand beside its own."""
    disk: Callable[["Scan"], int] = lambda scan: 0
    """This function estimates the bytes to be written, leaving small files out."""
    displaced: Callable[[Path], Sequence[Path]] = lambda staging: ()
    """This function names the old files that must go before the prepared ones appear."""
    check: Callable[["Scan"], Action] | None = None
    """This action must succeed before the step's own. It writes nothing, and the user cache remembers its success."""
    warnings: Callable[[], Sequence[str]] = tuple
    """The user is told these whenever the step is asked for, whether or not it runs."""
    checked_for: str | None = None
    """If this differs from what the outputs were made under, they are stale until `check` has succeeded again."""
    runtime_needs: Mapping[Path, "Step"] = {}
    """An engine with runtime weights runs only with these files, which those steps write. They are not in its key."""
    reuse: Literal["copy", "link"] | None = None
    """Another model's outputs of the same key may supply it: as copies, or as hard links too."""
    spares_earlier: bool = False
    """If a cache supplies it, the steps before it need not run."""
    provenance: Callable[["Scan"], Stats] = lambda scan: {}
    """This function names the sources for the manifest. They are in no key, so a cache's own names are replaced."""
    is_bundle: bool = False
    """A bundle's folder may lie anywhere and hold the user's files too. It gets more files than the `outputs`."""

    @property
    def is_in_user_cache(self) -> bool:
        return self.shared_as == "graph" or bool(self.runtime_needs)

    @property
    def label(self) -> str:
        return self.outputs[0].parent.name if self.shared_as == "engine" else self.stage

    @property
    def manifest_path(self) -> Path:
        return manifest.path_for(self.outputs[0])

    @property
    def log(self) -> Path:
        return self.folder / bundle_folders.LOG if self.is_bundle else manifest.log_for(self.outputs[0])

    def is_described_by(self, record: manifest.Manifest, key: str) -> bool:
        """Says whether a manifest from elsewhere is of this step's outputs, as they are with this key."""
        names = {output.name for output in self.outputs}
        return (record.stage, record.key, set(record.outputs)) == (self.stage, key, names)

    def graphs(self) -> list["Step"]:
        """Returns the shared steps before it, in their order."""
        earlier = (step for need in self.needs for step in (*need.graphs(), need))
        return list({id(step): step for step in earlier if step.shared_as}.values())

"""Matches engines with machines: which compiler builds for a target and where, and what can run here."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from modelkiln import installed
from modelkiln.backends import all_backends
from modelkiln.backends.base import Backend, Target
from modelkiln.backends.devices import HERE, Machine
from modelkiln.errors import KilnError, suggest
from modelkiln.util import gpu_names
from modelkiln.util.wording import quoted


class Placement(NamedTuple):
    backend: Backend
    target: Target
    machine: Machine
    refusal: KilnError | None = None
    why: str | None = None
    """This explains the choice of a backend that the user did not name."""
    misfit: str | None = None
    """This says why an engine for target=auto will run on none of this machine's GPUs."""

    @property
    def version(self) -> str | None:
        return self.machine.version_of(self.backend)

    @property
    def local_gpu_id(self) -> str | None:
        """Returns the identity of the GPU of this machine that the engine is built on."""
        return self.target.gpu.identity if self.target.gpu and self.machine is HERE else None

    @property
    def environment(self) -> dict[str, str]:
        return dict(self.target.gpu.selector) if self.target.gpu and self.machine is HERE else {}

    def toolchain(self) -> dict[str, Any]:
        """Returns what an engine owes to the machine. Machines that agree in it can stand in for each other."""
        found: dict[str, Any] = {
            "backend": self.backend.name,
            "compiler version": self.version,
            "platform": self.machine.platform,
            "target": self.target.name,
            "GPU": self.target.gpu.model if self.target.gpu else None,
        }
        return found if self.target.is_tuned else found | {"tuned": False}


def _unknown(asked: str) -> KilnError | None:
    """Returns the refusal of a target that is no backend's, and not the name of a GPU either."""
    patterns = ("auto", *(backend.targets for backend in all_backends().values()))
    for part in asked.split("+"):
        if not any(re.fullmatch(pattern, part) for pattern in patterns):
            names = [name.lower() for known in gpu_names.by_architecture().values() for name in known]
            hint = suggest(part, [*gpu_names.by_architecture(), *names, "portable", "cpu", "ref"], otherwise=())
            return KilnError(
                f"{quoted(part)} is not a known target or GPU. {hint}".rstrip()
                + " Name a GPU such as L40S or MI300X, or the architecture that `doctor` shows on its machine."
            )
    if not any(re.fullmatch(pattern, asked) for pattern in patterns):
        return KilnError(f"No backend builds one engine for {asked}. For one engine each, write a comma for each +.")
    return None


def attempt(backend: Backend, asked: str, machine: Machine = HERE) -> Placement:
    try:
        placement = Placement(backend, backend.target(asked, machine), machine)
    except KilnError as error:
        placement = Placement(backend, Target("unavailable"), machine, _unknown(asked) or error)
    return placement if placement.version else placement._replace(refusal=backend.absence())


def _preferred(asked: str, machines: Sequence[Machine]) -> dict[str, str]:
    """Returns the backends that `auto` tries, each with its reason."""
    if owners := [name for name, backend in all_backends().items() if re.fullmatch(backend.targets, asked)]:
        return dict.fromkeys(owners, f"for target={asked}")
    reasons = {"migraphx": "for the AMD GPU"} if any(machine.amd_gpus() for machine in machines) else {}
    reasons |= {"tensorrt": "for the NVIDIA GPU"} if any(machine.nvidia_gpus() for machine in machines) else {}
    reasons |= {"tensorrt-rtx": "it needs no GPU to build"}
    return reasons | {"onnxruntime": f"no {' or '.join(reasons)}"}


def _merit(placement: Placement) -> tuple[bool, tuple[int, ...], str]:
    return placement.target.is_tuned, installed.release(placement.version), str(placement.toolchain())


def _misfit(chosen: Placement, is_named: bool) -> str | None:
    if (own := chosen.backend.misfit(HERE)) or is_named or chosen.target.gpu:
        return own
    has_nvidia, gpus = bool(HERE.nvidia_gpus()), HERE.nvidia_gpus() or HERE.amd_gpus()
    if (has_nvidia and chosen.target.name != "cpu") or not gpus:
        return None
    wanted = all_backends()["tensorrt" if has_nvidia else "migraphx"]
    return (
        f"{chosen.backend.name}'s engines do not run on this machine's {gpus[0].architecture} GPU, "
        f"and {wanted.name} is not installed. {wanted.how_to_install}"
    )


def place(named: str, asked: str, machines: Sequence[Machine] = (HERE,)) -> Placement:
    """Chooses where to compile with a backend or "auto".

    Of several machines, it takes one that can tune the engine, and of those, one with the newest compiler.
    """
    reasons: dict[str, str | None] = {**_preferred(asked, machines)} if named == "auto" else {named: None}
    refused = []
    for name, why in reasons.items():
        attempts = [attempt(all_backends()[name], asked, machine)._replace(why=why) for machine in machines]
        if able := [placement for placement in attempts if not placement.refusal]:
            chosen = max(able, key=_merit)
            is_for_here = asked == "auto" and list(machines) == [HERE]
            return chosen._replace(misfit=_misfit(chosen, named != "auto")) if is_for_here else chosen
        refused += attempts
    return next((placement for placement in refused if placement.version), refused[-1])


T = TypeVar("T")


def why_not_runnable(built: Mapping[str, Any]) -> str | None:
    """Says why an engine cannot run here. `built` is what its manifest gives as its inputs."""
    if backend := all_backends().get(built["backend"]):
        return backend.why_not_runnable(built)
    return f"it was built with the backend {built['backend']}, whose plugin is not installed"


def first_runnable(engines: Sequence[T], built: Callable[[T], Mapping[str, Any]]) -> tuple[list[T], str | None]:
    """Returns the engines of the first target that can run here, or else the first target's and why they cannot."""
    keys = list(map(built, engines))
    chosen = next((key for key in keys if not why_not_runnable(key)), keys[0])
    alike = [(key["backend"], key["target"]) == (chosen["backend"], chosen["target"]) for key in keys]
    return list(itertools.compress(engines, alike)), why_not_runnable(chosen)

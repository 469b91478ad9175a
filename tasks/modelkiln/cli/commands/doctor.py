"""Implements `doctor`, which shows what this machine can build and how to get the rest."""

import itertools
import platform
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from doit.cmd_base import Command

from modelkiln import installed
from modelkiln.backends import all_backends, devices
from modelkiln.backends.onnxruntime import backend as onnxruntime
from modelkiln.backends.placement import place
from modelkiln.builder.caches.shared import SharedCache
from modelkiln.builder.cluster.client import Cluster
from modelkiln.cli import tables, words
from modelkiln.cli.commands.base import BaseCommand, option
from modelkiln.cli.display import painter
from modelkiln.cli.failures import TASK_FAILED
from modelkiln.config.load import find_project, load_project
from modelkiln.config.settings import Project
from modelkiln.errors import KilnError
from modelkiln.self_test import Finding, SelfTest
from modelkiln.sources.hub.repository import hub_cache
from modelkiln.store import folders, slots
from modelkiln.store.cache import cache_root
from modelkiln.util.wording import human_size

_LIBRARIES = ("torch", "diffusers", "transformers", "onnx", "onnx-ir", "onnxscript", "doit")
_NAME_WIDTH = 22
"""The self-test's findings are printed as they come, so their names cannot be measured first."""


def _torch_on(vendor: str) -> Finding:
    try:
        from modelkiln.backends.torch_gpu import why_unusable
    except (ImportError, OSError) as error:
        return Finding("torch", f"cannot be imported ({error}). Install it again.", True)
    if problem := why_unusable(vendor):
        return Finding("torch", f"{problem} Engines get their GPU memory from torch.", True)
    return Finding("torch", f"can use the {vendor} GPU")


def _machine() -> Iterator[Finding]:
    yield Finding("modelkiln", f"{installed.version('modelkiln')} on Python {platform.python_version()}")
    total, free = slots.machine_memory()
    memory = f"{human_size(min(free, total))} of {human_size(total)} of memory free"
    yield Finding("system", f"{platform.system()} {platform.machine()}, {memory}")
    by_vendor = {"NVIDIA": devices.nvidia_gpus(), "AMD": devices.amd_gpus()}
    for gpu in itertools.chain(*by_vendor.values()):
        yield Finding("GPU", f"{gpu.model}, target={gpu.architecture}")
    if not any(by_vendor.values()):
        yield Finding("GPU", "none found through nvidia-smi or AMD's kernel driver")
    yield from (_torch_on(vendor) for vendor, gpus in by_vendor.items() if gpus)
    if devices.has_uncertain_order():
        order = "CUDA may number these GPUs otherwise than nvidia-smi. Set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        yield Finding("order", order, True)


def _compilers() -> Iterator[Finding]:
    for backend in all_backends().values():
        if (version := backend.version()) is None:
            yield Finding(backend.name, f"not installed. {backend.how_to_install}")
            continue
        try:
            yield Finding(backend.name, f"{version}, for target={backend.target('auto').name}")
        except KilnError as error:
            yield Finding(backend.name, f"{version}. {error}")
    chosen = place("auto", "auto")
    yield Finding("auto", f"takes {chosen.backend.name} ({chosen.why})")
    if chosen.misfit:
        yield Finding("auto", chosen.misfit, True)


def _libraries() -> Iterator[Finding]:
    for name, version in installed.versions(*_LIBRARIES).items():
        yield Finding(name, version or f"not installed. Run: pip install {name}", version is None)
    extensions = installed.version("onnxruntime-extensions")
    yield Finding("onnxruntime-extensions", extensions or "not installed; only running a tokenizer's graph needs it")
    if len(builds := [name for name in onnxruntime.DISTRIBUTIONS if installed.version(name)]) > 1:
        cure = f"pip uninstall {' '.join(builds)}; pip install {builds[-1]}"
        yield Finding("onnxruntime", f"{' and '.join(builds)} overwrite each other's files. Run: {cure}", True)


def _folder(name: str, folder: Path) -> Finding:
    try:
        free = human_size(folders.free_space(folder))
    except OSError as error:
        return Finding(name, f"{folder}: {error.strerror}", True)
    if not folders.is_writable(folder):
        return Finding(name, f"{folder} cannot be written. Change its permissions, or choose another.", True)
    return Finding(name, f"{free} free at {folder}")


def _disks(project: Project | None) -> Iterator[Finding]:
    if project:
        yield _folder("artifacts", project.artifacts)
    yield _folder("user cache", cache_root().parent)
    yield _folder("hub cache", hub_cache())._replace(is_fault=False)


def _team(project: Project | None) -> Iterator[Finding]:
    try:
        if project and project.cache:
            cache = SharedCache(project.cache)
            state = "answers; read-only" if project.cache.read_only else "answers"
            if problem := cache.probe():
                state = f"cannot be read: {problem}"
            yield Finding("shared cache", f"{cache.label} {state}", problem is not None)
        if project and project.cluster:
            for node in Cluster(project.cluster, may_remember=False).nodes():
                yield Finding("node", f"{node.name}: {node.summary()}")
    except KilnError as error:
        yield Finding("team", str(error), True)


def _project(program: str) -> tuple[Project | None, list[Finding]]:
    try:
        project = load_project(find_project(words.typed_in()), words.overrides(), words.typed_in())
    except KilnError as error:
        return None, [Finding("settings", str(error), True)]
    where = str(project.file) if project.file.exists() else f"none; `{program} init SOURCE` writes them"
    return project, [Finding("settings", where), Finding("models", ", ".join(project.models))]


def _show(title: str, findings: Iterable[Finding], width: int) -> int:
    """Prints each finding as it comes, and returns the number of faults."""
    paint, faults = painter(sys.stdout), 0
    print(paint(title, "bold"), flush=True)
    for finding in findings:
        start = f"  {finding.name}".ljust(width + 4)
        text = tables.wrapped(f"PROBLEM: {finding.text}" if finding.is_fault else finding.text, start, " " * len(start))
        print(paint(text, "red") if finding.is_fault else text, flush=True)
        faults += finding.is_fault
    return faults


def _show_all(sections: Mapping[str, Iterable[Finding]]) -> int:
    listed = ((title, list(section)) for title, section in sections.items())
    return sum(_show(title, found, max(len(finding.name) for finding in found)) for title, found in listed)


def _self_test(sections: Mapping[str, Iterable[Finding]]) -> int:
    """Runs the self-test. Its report leaves out the project and the disks, and so names none of the user's files."""
    with SelfTest(words.overrides()) as test:
        faults = _show_all(sections)
        for title, findings in test.sections():
            faults += _show(title, findings, _NAME_WIDTH)
    print(test.summary())
    return faults


class Doctor(BaseCommand, Command):
    doc_purpose = "show GPUs, compilers and free disk, and what to install"
    cmd_options = (option("self_test", bool, False, "build and run small models on each backend, beside PyTorch"),)

    def execute(self, params: Any, args: list[str]) -> Any:
        self.take_no_words(args)
        sections = {"Machine": _machine(), "Compilers": _compilers(), "Libraries": _libraries()}
        if params["self_test"]:
            return TASK_FAILED if _self_test(sections) else 0
        project, settings = _project(self.bin_name)
        sections |= {"Disk": _disks(project), "Project": itertools.chain(settings, _team(project))}
        return TASK_FAILED if _show_all(sections) else 0

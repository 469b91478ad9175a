"""Finds what can be removed at no cost but time: stale engines and weights, old models and cache entries."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from modelkiln.builder.task import Task
from modelkiln.config.settings import Project
from modelkiln.errors import KilnError, Pending
from modelkiln.observe import VALUES
from modelkiln.plan import Plan
from modelkiln.plan.inventory import built_engines, lies_where_built
from modelkiln.sources.local_files import files_of
from modelkiln.stages import COMPARISONS, INCLUDE
from modelkiln.store import answers, bundle_folders, folders, in_use, manifest
from modelkiln.store.cache import cache_folder, cache_root
from modelkiln.store.files import is_plain_file
from modelkiln.store.layout import BUNDLE

_ENTRY = re.compile(r"[0-9a-f]{32}")
_SECTIONS_WITH_MANIFESTS = ("graphs", "engines")
_CONFIGS = ("*/config.json", "*/scheduler_config.json", "*/tokenizer_config.json")
_WEIGHTS = ("*/model.safetensors", "*/diffusion_pytorch_model.safetensors")
# What we write into an entry of each other section.
_CACHED_FILES = {
    "answers": (answers.FILE_NAME, "log", VALUES),
    "conversions": ("plan.json", "convert.log"),  # Only earlier releases write these.
    "hub": ("[0-9a-f]" * 40 + ".json", "hub.log"),
    "clusters": ("nodes.json", "ray.log"),
    "timings": ("timing.cache",),
    "kernels": ("runtime.cache",),
    "miniature": ("model_index.json", "seed.log", *_CONFIGS, *_WEIGHTS, "*/vocab.json", "*/merges.txt"),
}
_MEMO = re.compile(r"[0-9a-f]+-[0-9a-f]+\.\w+\.json")


class FileState(NamedTuple):
    size: int
    changed: int
    inode: tuple[int, int]


class Garbage(NamedTuple):
    """Holds files that go together, with the state that each had when it was judged."""

    path: Path
    why: str
    files: dict[Path, FileState]
    locked_by: Path
    """This folder's lock guards the files."""
    used_by: Path
    """A build that may need the files marks this folder."""
    is_bundle: bool = False

    @property
    def size(self) -> int:
        return sum(state.size for state in self.files.values())

    @property
    def last_used(self) -> float:
        return max((state.changed for state in self.files.values()), default=0) / 1e9

    def is_in_use(self) -> bool:
        return in_use.is_in_use(self.used_by)

    def remove(self) -> bool:
        """Removes the files. Returns False if a build has come to use them, or has replaced them meanwhile."""
        with folders.locked_if_free(self.locked_by / folders.LOCK) as is_ours:
            if not is_ours or self.is_in_use() or _states(self.files) != self.files:
                return False
            if self.is_bundle:
                bundle_folders.remove(self.locked_by)
            else:
                folders.remove(self.locked_by, list(self.files))
        folders.remove_if_empty(self.locked_by)
        return True


def _states(files: Iterable[Path]) -> dict[Path, FileState]:
    found = {}
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            status = file.lstat()
            found[file] = FileState(status.st_size, status.st_mtime_ns, (status.st_dev, status.st_ino))
    return found


def _stale_outputs(plan: Plan, task: Task) -> Iterator[tuple[Path, manifest.Manifest, str]]:
    if task.stage == "compile":
        engines = [engine for engine in built_engines(plan, task) if engine.is_outdated]
        yield from ((engine.path, engine.record, engine.status.reason) for engine in engines)
    for step in task.steps if task.stage in ("export", INCLUDE) else ():
        if not step.shared_as and (record := plan.executor.scan.record(step)):
            with contextlib.suppress(Pending, KilnError, OSError):
                if change := plan.executor.scan.change(step):
                    yield step.outputs[0], record, change


def stale_artifacts(plan: Plan) -> Iterator[Garbage]:
    for task in plan.tasks.values():
        for output, record, why in _stale_outputs(plan, task):
            files = record.intact_files(manifest.path_for(output))
            for path in (manifest.path_for(manifest.findings_beside(output, stage)) for stage in COMPARISONS):
                files += found.intact_files(path) if (found := manifest.read(path)) else []
            garbage = Garbage(output, f"stale: {why}", _states(files), task.folder, task.folder.parent)
            # A file that is not what the manifest described is a newer build's, or the user's own.
            is_intact = all(output.parent / name in files for name in record.outputs)
            if is_intact and manifest.read(manifest.path_for(output)) == record:
                yield garbage


def _manifests(folder: Path) -> Iterator[tuple[Path, manifest.Manifest]]:
    """Yields the manifests in the folder of one artifact."""
    paths = (path for depth in ("*", "[!.]*/*") for path in folder.glob(depth + manifest.SUFFIX))
    return ((path, record) for path in paths if (record := manifest.read(path)))


def _may_be_a_bundle(folder: Path) -> bool:
    """Says whether a folder has any sign of a bundle, whose components look like a model's artifacts."""
    return (folder / BUNDLE).exists() or bundle_folders.is_ours(folder)


def unnamed_models(project: Project) -> list[Path]:
    """Returns the folders of models that the settings do not name, unless a model that they name uses a file there."""
    named = {name.casefold() for name in project.models}
    others = [
        folder
        for folder in sorted(project.artifacts.glob("[!.]*"))
        if folder.name.casefold() not in named
        and not folder.is_symlink()
        and not _may_be_a_bundle(folder)
        and any(_artifacts(folder))
    ]
    models = project.models.values() if others else ()
    used = {path.resolve() for model in models for path in (*files_of(model), model.bundle.out) if path}
    return [folder for folder in others if not any(path.is_relative_to(folder.resolve()) for path in used)]


def _own_manifests(artifact: Path) -> list[tuple[Path, manifest.Manifest]]:
    not_linked = ((path, record) for path, record in _manifests(artifact) if not path.parent.is_symlink())
    return [(path, record) for path, record in not_linked if lies_where_built(artifact, path, record)]


def _artifacts(model: Path) -> Iterator[Path]:
    """Yields the folders of a model's artifacts and of its bundle. A bundle that `out` has put there is neither."""
    for folder in sorted(model.glob("[!.]*")):
        if not folder.is_dir() or folder.is_symlink():
            continue
        if folder.name == "bundle":
            if bundle_folders.is_ours(folder):
                yield folder
        elif not _may_be_a_bundle(folder) and _own_manifests(folder):
            yield folder


def artifacts_of(model: Path) -> Iterator[Garbage]:
    """Yields all that manifests show to have been built in a model's folder."""
    for folder in _artifacts(model):
        if is_bundle := folder.name == "bundle":
            files, _ = bundle_folders.sort_files(folder)
        else:
            files = [file for path, record in _own_manifests(folder) for file in record.intact_files(path)]
        yield Garbage(folder, "the settings do not name its model", _states(files), folder, model, is_bundle)


def keys_in_use(plan: Plan) -> set[str]:
    """Returns the keys of the project's graphs and engines that are not known to be outdated."""
    outdated = {record.key for task in plan.tasks.values() for _, record, _ in _stale_outputs(plan, task)}
    built = (folder for model in plan.models.values() for folder in _artifacts(model.root))
    return {record.key for folder in built for _, record in _manifests(folder)} - outdated


def _cached_files(section: str, entry: Path) -> list[Path]:
    if section in _SECTIONS_WITH_MANIFESTS:
        # A damaged file goes too: checking would read the whole cache.
        records = [(path, record) for path, record in _manifests(entry) if path.parent == entry]
        found = [file for path, record in records for file in (*(entry / name for name in record.outputs), path)]
    else:
        found = [file for pattern in _CACHED_FILES[section] for file in entry.glob(pattern)]
    return [file for file in found if is_plain_file(entry, file.relative_to(entry))]


def cache_entries() -> Iterator[Garbage]:
    for section in (*_SECTIONS_WITH_MANIFESTS, *_CACHED_FILES):
        for entry in cache_folder(section).glob("*"):
            if _ENTRY.fullmatch(entry.name) and not entry.is_symlink() and (files := _cached_files(section, entry)):
                yield Garbage(entry, "cached", _states(files), entry, cache_root())


def remembered_digests(before: float) -> Iterator[Garbage]:
    """Yields the memos from before a time as one item: each is small, and most are of files that are long gone."""
    folder = cache_folder("memo")
    ours = _states([file for file in folder.glob("*.json") if _MEMO.fullmatch(file.name)])
    if old := {file: state for file, state in ours.items() if state.changed / 1e9 < before}:
        yield Garbage(folder, "cached", old, folder, cache_root())


def files_kept(plan: Plan) -> dict[Path, FileState]:
    """Returns the files of the project's artifacts and of the user cache."""
    records = (found for folder in plan.project.artifacts.glob("*/*") for found in _manifests(folder))
    built = [path.parent / name for path, record in records for name in record.outputs]
    cached = [*cache_entries(), *remembered_digests(float("inf"))]
    return _states(built) | {file: state for entry in cached for file, state in entry.files.items()}


def space_taken(files: Iterable[FileState]) -> int:
    """Returns the bytes of some files, counting hard links to one file once."""
    return sum({state.inode: state.size for state in files}.values())

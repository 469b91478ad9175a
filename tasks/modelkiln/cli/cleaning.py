"""Removing a task's files, and no file that modelkiln did not make."""

import contextlib
from pathlib import Path

from modelkiln.cli.reporter import shown
from modelkiln.stages.task import Task
from modelkiln.store import folders, manifest


def _own_files(task: Task, every_setting: bool) -> list[Path]:
    files = [file for step in task.steps for file in step.own_files()]
    if every_setting or task.problem:
        for path, record in task.manifests_on_disk():
            log = path.with_name(path.name.removesuffix(manifest.SUFFIX) + ".log")
            files += [*(path.parent / name for name in record.outputs), path, log]
    return [file for file in dict.fromkeys(files) if file.is_file() or file.is_symlink()]


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def clean(task: Task, dry_run: bool, every_setting: bool) -> None:
    """`every_setting` takes in the engines built for other sizes, devices and backends."""
    if not task.folder.is_dir():
        return
    if dry_run:
        for file in _own_files(task, every_setting):
            print(f"{task.name} - would remove {shown(file)}")
        return
    lock = task.folder / folders.LOCK
    with folders.locked(lock, lambda: print(f"waiting for a build, which is working in {task.folder}", flush=True)):
        folders.remove_leftovers(task.folder)
        for file in _own_files(task, every_setting):
            print(f"{task.name} - removing {shown(file)}")
            file.unlink()
            for folder in file.parents[: len(file.relative_to(task.folder).parts) - 1]:
                _remove_if_empty(folder)
        if list(task.folder.iterdir()) == [lock]:
            with contextlib.suppress(OSError):
                lock.unlink()
    _remove_if_empty(task.folder)
    _remove_if_empty(task.folder.parent)

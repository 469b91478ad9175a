"""Removes a task's files, and no file that modelkiln did not make."""

from pathlib import Path

from modelkiln.builder.task import Task
from modelkiln.cli.words import shown
from modelkiln.store import folders, marks


def _own_files(task: Task, every_setting: bool) -> list[Path]:
    files = [file for step in task.steps for file in step.own_files()]
    if every_setting or task.problem:
        for path, record in task.manifests_on_disk():
            files += record.own_files(path)
    return [file for file in dict.fromkeys(files) if file.is_file() or file.is_symlink()]


def clean(task: Task, dry_run: bool, every_setting: bool) -> None:
    """Removes a task's files. `every_setting` takes in the engines for other sizes, devices and backends."""
    if not task.folder.is_dir():
        return
    if dry_run:
        for file in _own_files(task, every_setting):
            print(f"{task.name} - would remove {shown(file)}")
        return
    lock = task.folder / folders.LOCK
    with folders.locked(lock, lambda: print(f"waiting for a build, which is working in {task.folder}", flush=True)):
        files = _own_files(task, every_setting)
        for file in files:
            print(f"{task.name} - removing {shown(file)}")
        folders.remove(task.folder, files)
    folders.remove_if_empty(task.folder)
    marks.remove_dead_marks(task.folder.parent)
    folders.remove_if_empty(task.folder.parent)

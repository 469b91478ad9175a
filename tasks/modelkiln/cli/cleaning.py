"""Removes a task's files, and no file that modelkiln cannot show that it wrote."""

from pathlib import Path

from modelkiln.builder.task import Task
from modelkiln.cli.words import shown
from modelkiln.plan.inventory import lies_where_built
from modelkiln.store import bundle_folders, folders, in_use, manifest
from modelkiln.store.files import is_plain_file


def _sort_files(task: Task, every_setting: bool, has_built_here: bool) -> tuple[list[Path], list[Path]]:
    """Returns the files that a manifest vouches for, and the others that lie where its outputs go."""
    if task.stage == "bundle":
        return bundle_folders.sort_files(task.folder)
    records = {step.manifest_path: manifest.read(step.manifest_path) for step in task.steps}
    if every_setting or task.problem:
        on_disk = task.manifests_on_disk()
        records |= {path: record for path, record in on_disk if lies_where_built(task.folder, path, record)}
    # A step that failed has left only its log.
    ours = [step.log for step in task.steps if has_built_here and is_plain_file(step.log.parent, step.log.name)]
    named = [file for step in task.steps for file in (*step.outputs, step.manifest_path, step.log)]
    for path, record in records.items():
        if record and record.stage == task.stage:
            ours += record.intact_files(path)
            named += record.own_files(path)
    others = [file for file in dict.fromkeys(named) if file not in ours and file.exists()]
    return list(dict.fromkeys(ours)), others


def clean(task: Task, dry_run: bool, every_setting: bool) -> None:
    """Removes a task's files. `every_setting` takes in the engines for other sizes, devices and backends."""
    if not task.folder.is_dir():
        return
    is_bundle = task.stage == "bundle"
    lock = task.folder / folders.LOCK
    # The folder that `out` names is the user's: a lock there may be another program's, and the folder itself stays.
    is_in_artifacts = task.folder.parent == task.root
    has_built_here = (is_in_artifacts and lock.exists()) or (is_bundle and bundle_folders.is_ours(task.folder))
    ours, others = _sort_files(task, every_setting, has_built_here)
    if dry_run:
        for file in ours:
            print(f"{task.name} - would remove {shown(file)}")
    elif ours or has_built_here:
        with folders.locked(lock, lambda: print(f"waiting for a build, which is working in {task.folder}", flush=True)):
            ours, others = _sort_files(task, every_setting, has_built_here)
            for file in ours:
                print(f"{task.name} - removing {shown(file)}")
            if is_bundle:
                bundle_folders.remove(task.folder)
            else:
                folders.remove(task.folder, ours)
        if is_in_artifacts:
            folders.remove_if_empty(task.folder)
        in_use.remove_dead_marks(task.root)
        folders.remove_if_empty(task.root)
    for file in others:
        print(f"{task.name} - leaving {shown(file)}, as no manifest shows that modelkiln wrote it")

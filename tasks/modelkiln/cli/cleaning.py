"""Removes a task's files, and no file that modelkiln cannot show that it wrote."""

from pathlib import Path

from modelkiln.builder.task import Task
from modelkiln.cli.words import shown
from modelkiln.store import folders, manifest, marks, swaps


def _sort_files(task: Task, every_setting: bool, has_built_here: bool) -> tuple[list[Path], list[Path]]:
    """Returns the files that a manifest vouches for, and the others that lie where its outputs go."""
    records = {step.manifest_path: manifest.read(step.manifest_path) for step in task.steps}
    records |= dict(task.manifests_on_disk() if every_setting or task.problem else ())
    # A step that failed has left only its log.
    ours = [step.log for step in task.steps if has_built_here]
    named = [file for step in task.steps for file in step.own_files()]
    for path, record in records.items():
        if record and record.stage == task.stage:
            changed = {path.parent / name for name in record.outputs if record.damage(path.parent, [name])}
            ours += [file for file in record.own_files(path) if file not in changed]
            named += sorted(changed)
    others = [file for file in dict.fromkeys(named) if file not in ours and file.exists()]
    return [file for file in dict.fromkeys(ours) if file.is_file()], others


def clean(task: Task, dry_run: bool, every_setting: bool) -> None:
    """Removes a task's files. `every_setting` takes in the engines for other sizes, devices and backends."""
    if not task.folder.is_dir():
        return
    has_built_here = (lock := task.folder / folders.LOCK).exists()
    ours, others = _sort_files(task, every_setting, has_built_here)
    if dry_run:
        for file in ours:
            print(f"{task.name} - would remove {shown(file)}")
    elif ours or has_built_here:
        with folders.locked(lock, lambda: print(f"waiting for a build, which is working in {task.folder}", flush=True)):
            ours, others = _sort_files(task, every_setting, has_built_here)
            for file in ours:
                print(f"{task.name} - removing {shown(file)}")
            if any(step.is_whole_folder for step in task.steps):
                swaps.remove_leftovers(task.folder)
            folders.remove(task.folder, ours)
        folders.remove_if_empty(task.folder)
        marks.remove_dead_marks(task.root)
        folders.remove_if_empty(task.root)
    for file in others:
        print(f"{task.name} - leaving {shown(file)}, as no manifest shows that modelkiln wrote it")

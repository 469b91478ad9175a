"""Replaces or removes a bundle file by file, and touches nothing else in its folder.

Each of the new bundle's folders in which anything differs is first written whole, in a staging folder inside the
bundle's own. Removing the old manifest commits that: from then on readers take the staged folders, while their files
are linked or copied into place. The manifest goes there last, which sends readers back. If a build is killed in
between, the next one finishes its work.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.store import copies, digests, folders, manifest, open_files
from modelkiln.store.files import is_plain_file, link_on_the_way
from modelkiln.store.journal import JOURNAL, Journal, folders_of
from modelkiln.store.layout import BUNDLE
from modelkiln.store.manifest import Inputs, Manifest

MANIFEST = BUNDLE + manifest.SUFFIX
STAGING, LOG = ".modelkiln-bundle.partial", ".modelkiln-bundle.log"
# A file is prepared under this name beside its destination, which may be on another volume than the staging folder.
_INCOMING = ".modelkiln-bundle.incoming"


def _record(folder: Path) -> Manifest | None:
    record = manifest.read(folder / MANIFEST)
    return record if record and record.stage == "bundle" else None


def is_ours(folder: Path) -> bool:
    """Says whether a folder holds a bundle, or has held one."""
    return (folder / JOURNAL).is_file() or _record(folder) is not None


def readable(folder: Path) -> Path:
    """Returns the folder that holds the bundle's manifest now."""
    if not os.path.lexists(folder / MANIFEST) and _record(folder / STAGING):
        return folder / STAGING
    return folder


def home_of(name: str, folder: Path) -> Path:
    """Returns the folder from which a file is read, given the `readable` one. What has not changed is not staged."""
    return folder.parent if folder.name == STAGING and not (folder / name).exists() else folder


def unchanged(folder: Path, coming: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Returns the manifest's entries for the files that need not be staged, given the digests of all that are coming.

    A reader finds some files by their neighbours, so those of one folder are staged together or not at all.
    """
    if (record := _record(folder)) is None:
        return {}

    def is_in_place(name: str) -> bool:
        is_listed = record.outputs.get(name, {}).get("digest") == coming[name]
        return is_listed and is_plain_file(folder, name) and not record.damage(folder, [name])

    staged = {"", *(name.rpartition("/")[0] for name in coming if not is_in_place(name))}
    return {name: record.outputs[name] for name in coming if name.rpartition("/")[0] not in staged}


def _damage(record: Manifest, staging: Path) -> str | None:
    return next(filter(None, (record.damage(home_of(name, staging), [name]) for name in record.outputs)), None)


def _journal(folder: Path) -> Journal:
    journal = Journal.read(folder)
    if record := _record(folder):
        journal.add_present(record)
    return journal


def _staging_folders(folder: Path) -> list[Path]:
    found = [folder / STAGING] if (folder / STAGING).is_dir() else []
    real = folder.resolve()
    if folders.holds_a_request(beside := real.parent / f".{real.name}.partial"):  # An earlier release staged there.
        found.append(beside)
    return found


def has_leftovers(folder: Path) -> bool:
    """Says whether a build was killed in a bundle's folder."""
    return folder.is_dir() and bool(_staging_folders(folder)) and not folders.is_locked(folder / folders.LOCK)


def _remove_leftovers(folder: Path) -> None:
    open_files.remove_set_aside(folder)
    if not (found := _staging_folders(folder)):
        return
    for incoming in {Path(name).with_name(_INCOMING) for name in Journal.read(folder).files}:
        if is_plain_file(folder, incoming):
            open_files.remove(folder / incoming)
    # Without its manifest, what is left of the staged bundle cannot pass for a whole one.
    open_files.remove(folder / STAGING / MANIFEST, aside_in=folder)
    for staging in found:
        # A reader may have taken the staged bundle.
        for file in [path for path in staging.rglob("*") if path.is_file()]:
            open_files.remove(file, aside_in=folder)
        shutil.rmtree(staging)


def _in_the_way(path: Path) -> KilnError:
    kind = "link" if path.is_symlink() else "folder" if path.is_dir() else "file"
    return KilnError(
        f"The bundle needs the place of {path}, and no record shows that modelkiln wrote that {kind}. "
        "Move it away, or set out= to another folder."
    )


def _require_free(folder: Path, name: str, journal: Journal) -> None:
    """Refuses to write a file over anything of the user's, or through a link, which may lead anywhere."""
    for inner in folders_of(name):
        if (path := folder / inner).is_symlink() or (path.exists() and not path.is_dir()):
            raise _in_the_way(path)
    if os.path.lexists(folder / name) and not journal.owns(name):
        raise _in_the_way(folder / name)


def _checked_journal(folder: Path, names: Collection[str]) -> Journal:
    """Returns all that a bundle with these files may replace, or refuses that bundle while nothing has changed."""
    journal, old = _journal(folder), _record(folder)
    for name in names:
        # An output that was damaged is built again, as in every other stage.
        if old and name in old.outputs and is_plain_file(folder, name):
            journal.add(name, digests.of_file(folder / name))
        _require_free(folder, name, journal)
    if os.path.lexists(folder / MANIFEST) and not (BUNDLE in journal.files and is_plain_file(folder, MANIFEST)):
        raise _in_the_way(folder / MANIFEST)
    for parent in sorted({(folder / name).parent for name in (*names, *filter(journal.owns, journal.files))}):
        if not folders.is_writable(parent):
            raise KilnError(f"The bundle has files in {parent}, which cannot be written. Change its permissions.")
    return journal


def _remove_files(folder: Path, names: Collection[str], journal: Journal) -> None:
    for name in filter(journal.owns, names):
        open_files.remove(folder / name)
    for inner in sorted(journal.folders & {inner for name in names for inner in folders_of(name)}, reverse=True):
        if not link_on_the_way(folder, inner):
            folders.remove_if_empty(folder / inner)


def _install_file(folder: Path, name: str, journal: Journal) -> None:
    """Puts a staged file in its place. It stays in the staging folder too, for the readers."""
    destination = folder / name
    _require_free(folder, name, journal)
    destination.parent.mkdir(parents=True, exist_ok=True)
    open_files.remove(incoming := destination.with_name(_INCOMING))
    copies.clone(folder / STAGING / name, incoming, may_link=True)
    folders.sync(incoming)
    # A copy takes long enough for the user to save a file there.
    _require_free(folder, name, journal)
    if destination.exists():
        shutil.copymode(destination, incoming)
    open_files.replace(incoming, destination)


def _save(journal: Journal, folder: Path) -> None:
    journal.write(prepared := folder / STAGING / JOURNAL)
    folders.sync(prepared)
    open_files.replace(prepared, folder / JOURNAL)
    folders.sync(folder)


def _install(folder: Path, record: Manifest, journal: Journal) -> None:
    """Puts the staged bundle in place. It can start again from wherever it was interrupted."""
    journal.add_coming(record)
    outdated = journal.files.keys() - record.outputs.keys()
    changed = [
        name
        for name, file in record.outputs.items()
        if not (journal.owns(name) and digests.of_file(folder / name) == file["digest"])
    ]
    open_files.require_replaceable(folder / name for name in (MANIFEST, *changed, *outdated))
    _save(journal, folder)
    open_files.remove(folder / MANIFEST)
    folders.sync(folder)
    _remove_files(folder, outdated, journal)
    for name in changed:
        _install_file(folder, name, journal)
    for inner in {".", *(inner for name in changed for inner in folders_of(name))}:
        folders.sync(folder / inner)
    open_files.replace(folder / STAGING / MANIFEST, folder / MANIFEST)
    journal.keep_only(record)
    _save(journal, folder)
    _remove_leftovers(folder)
    # Not sooner, as a file's stamp changes when it loses its link in the staging folder.
    for name in changed:
        digests.note(folder / name, record.outputs[name]["digest"])


def _mark(folder: Path) -> None:
    """Lets later builds know the folder, even when nothing of a bundle is in it."""
    with contextlib.suppress(FileExistsError):
        (folder / JOURNAL).touch(exist_ok=False)


@contextlib.contextmanager
def claimed(folder: Path, on_wait: Callable[[], None]) -> Iterator[Path]:
    """Locks a bundle's folder, finishes a killed build's work, and gives an empty folder for the next bundle."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / STAGING
    with folders.locked(folder / folders.LOCK, on_wait):
        _mark(folder)
        if readable(folder) == staging and (staged := _record(staging)) and not _damage(staged, staging):
            _install(folder, staged, _checked_journal(folder, staged.outputs))
        _remove_leftovers(folder)
        (folder / LOG).unlink(missing_ok=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            if readable(folder) != staging:
                _remove_leftovers(folder)


def commit(folder: Path, stage: str, inputs: Inputs, stats: dict[str, Any]) -> None:
    """Makes a claimed folder's bundle of all that was staged, and of the files that the stats list as `unchanged`."""
    staging, kept = folder / STAGING, stats.pop("unchanged", {})
    staged = sorted(staging.rglob("*"))
    names = list(dict.fromkeys([BUNDLE, *(path.relative_to(staging).as_posix() for path in staged if path.is_file())]))
    journal = _checked_journal(folder, [*names, *kept])
    record = folders.seal(staging, names, stage, inputs, stats, {}, kept)
    if damage := record.damage(folder, list(kept)):
        raise KilnError(f"In {folder}, {damage}, during this build. Run again.")
    for inner in (*filter(Path.is_dir, staged), staging):
        folders.sync(inner)
    _install(folder, record, journal)


def sort_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the files that `remove` takes, and those that it leaves though a record has their names."""
    journal = _journal(folder)
    ours = [name for name in journal.files if journal.owns(name)]
    if _record(folder) and is_plain_file(folder, MANIFEST):
        ours.append(MANIFEST)
    if is_plain_file(folder, LOG):
        ours.append(LOG)
    others = [name for name in (*journal.files, MANIFEST) if name not in ours and os.path.lexists(folder / name)]
    return [folder / name for name in ours], [folder / name for name in others]


def remove(folder: Path) -> None:
    """Removes the bundle from a folder whose lock is held, and what killed builds have left."""
    journal = _journal(folder)
    _mark(folder)
    _remove_leftovers(folder)
    _remove_files(folder, journal.files, journal)
    if _record(folder) and is_plain_file(folder, MANIFEST):
        open_files.remove(folder / MANIFEST)
    (folder / LOG).unlink(missing_ok=True)
    if {path.name for path in folder.iterdir()} <= {JOURNAL, folders.LOCK}:
        (folder / JOURNAL).unlink()
        folders.remove_lock_if_alone(folder)
    else:
        Journal(folder).write(folder / JOURNAL)

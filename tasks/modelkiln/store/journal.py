"""Lists what modelkiln has put in a bundle's folder, which may hold the user's files too."""

import json
from pathlib import Path, PurePosixPath

from modelkiln.store import digests, manifest
from modelkiln.store.files import is_plain_file, read_own_json
from modelkiln.store.manifest import Manifest

JOURNAL = ".modelkiln-bundle.json"
FORMAT = 1


def folders_of(name: str) -> list[str]:
    """Returns the folders on the way to a file of a bundle, the outermost first."""
    return [parent.as_posix() for parent in reversed(PurePosixPath(name).parents[:-1])]


class Journal:
    """Knows the files of the old bundle and of the new one while one replaces the other, when no manifest does."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: dict[str, set[str]] = {}
        """These are the digests that a file of each name may have, if modelkiln is to replace or remove that file."""
        self.folders: set[str] = set()
        """modelkiln made these folders, and so removes them when it empties them."""

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        """Reads a folder's journal. One that is absent or damaged lists nothing."""
        journal = cls(folder)
        match read_own_json(folder / JOURNAL):
            case {"format": version, "files": dict(files), "folders": list(folders)} if version == FORMAT:
                for name, listed in files.items():
                    if manifest.stays_inside(name) and isinstance(listed, list):
                        journal.files[name] = set(filter(manifest.is_digest, listed))
                journal.folders = {name for name in folders if isinstance(name, str)}
        return journal

    def write(self, path: Path) -> None:
        files = {name: sorted(listed) for name, listed in self.files.items()}
        document = {"format": FORMAT, "files": files, "folders": sorted(self.folders)}
        path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8", newline="\n")

    def add(self, name: str, digest: str) -> None:
        self.files.setdefault(name, set()).add(digest)

    def add_present(self, record: Manifest) -> None:
        """Adds the bundle that is in the folder. If it came there with no journal, its folders came with it."""
        for name, file in record.outputs.items():
            if name not in self.files:
                self.folders.update(folders_of(name))
            self.add(name, file["digest"])

    def add_coming(self, record: Manifest) -> None:
        """Adds a bundle that is about to be put in the folder, with the folders that must be made for it."""
        for name, file in record.outputs.items():
            self.folders.update(inner for inner in folders_of(name) if not (self._folder / inner).exists())
            self.add(name, file["digest"])

    def keep_only(self, record: Manifest) -> None:
        self.files = {name: {file["digest"]} for name, file in record.outputs.items()}
        self.folders &= {inner for name in self.files for inner in folders_of(name)}

    def owns(self, name: str) -> bool:
        """Says whether there is a file of this name, with a content that the journal lists."""
        is_there = name in self.files and is_plain_file(self._folder, name)
        return is_there and digests.of_file(self._folder / name) in self.files[name]

"""Keeps graphs and engines in the team's cache, under their keys.

An entry is a folder, v1/STAGE/KEY. Its files are named by their digests, so two writers cannot mix theirs, and
entry.json, which lists them, is written last.
"""

import contextlib
import json
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from modelkiln.builder.caches import Cache, Hit
from modelkiln.builder.caches.storage import Storage, Unreachable
from modelkiln.builder.step import Step
from modelkiln.config.settings import CacheSettings
from modelkiln.store import digests, folders, manifest, memo
from modelkiln.store.manifest import Manifest
from modelkiln.util import progress
from modelkiln.util.wording import human_size, without_secrets

FORMAT = 1
_ENTRY = "entry.json"
_LONGEST_ENTRY = 16_000_000
_OUR_FILE = re.compile(rf"(v{FORMAT}/\w+/[0-9a-f]{{32}})/(entry\.json|[0-9a-f]{{32}})(\.partial-[0-9a-f]+)?")


class StoredEntry(NamedTuple):
    """Describes an entry as a listing of the cache shows it."""

    place: str
    key: str
    names: Sequence[str]
    size: int
    written: float
    is_whole: bool


def _prefix(stage: str, key: str) -> str:
    return f"v{FORMAT}/{stage}/{key}"


def _parse(data: bytes) -> Manifest | None:
    try:
        entry = json.loads(data)
        is_sound = entry["format"] == FORMAT and entry["digest"] == digests.of_json(entry["manifest"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return manifest.parse(entry["manifest"]) if is_sound else None


class SharedCache(Cache):
    """Gets and puts entries. After a failure it warns once and stores no more. After a failed read it has none."""

    def __init__(self, settings: CacheSettings) -> None:
        self.settings, self.label = settings, without_secrets(settings.url)
        self.failure: str | None = None
        self._storage = Storage(settings.url, settings.timeout)
        self._is_readable = True
        self._is_sound: dict[str, bool] = {}
        self._guard = threading.Lock()
        self._writing: dict[str, threading.Lock] = {}

    def serves(self, step: Step) -> bool:
        return step.shared_as is not None

    def find(self, step: Step, key: str) -> Iterator[Hit]:
        yield Hit(partial(self.get, step.stage, key, [output.name for output in step.outputs]))

    def store(self, step: Step, replace: bool) -> None:
        """Stores a step with the graphs that it came from: without those, nobody else could work out its key."""
        for shared in (*step.graphs(), step):
            is_engine, record = shared.shared_as == "engine", manifest.read(shared.manifest_path)
            if record and self.put(record, shared.outputs[0].parent, replace and is_engine) and is_engine:
                progress.info(f"{shared.label} stored in the shared cache ({human_size(record.size)})")

    @contextlib.contextmanager
    def _tolerating_failure(self, reading: bool) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            with self._guard:
                self._is_readable &= not reading
                if self.failure is None:
                    verb = "read" if reading else "write to"
                    self.failure = f"Cannot {verb} the shared cache {self.label} ({error})."
                    progress.warn(f"{self.failure} Going on without it.")

    def _read_record(self, stage: str, key: str) -> Manifest | None:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, _ENTRY)
            came = self._storage.download(f"{_prefix(stage, key)}/{_ENTRY}", file, _LONGEST_ENTRY)
            record = _parse(file.read_bytes()) if came else None
        is_the_one = record and record.stage == stage and record.key == digests.of_json(record.inputs) == key
        return record if is_the_one else None

    def _download(self, record: Manifest, folder: Path) -> bool:
        folders.require_space(folder, record.size, next(iter(record.outputs), "an entry"))
        meter = progress.Meter("from the shared cache", record.size)
        for name, file in record.outputs.items():
            (path := folder / name).touch()
            with folders.flushing(path):
                stored = f"{_prefix(record.stage, record.key)}/{file['digest']}"
                came = self._storage.download(stored, path, file["size"], meter.advance)
                if not came or digests.read_whole(path) != file["digest"]:
                    return False
        return True

    def probe(self) -> str | None:
        """Says what keeps the cache from being read, if anything does."""
        try:
            self._read_record("trace", "0" * 32)
        except Unreachable as error:
            return str(error)
        return None

    def record(self, stage: str, key: str) -> Manifest | None:
        """Returns an entry's manifest, and leaves its files where they are."""
        with self._tolerating_failure(reading=True):
            return self._read_record(stage, key) if self._is_readable else None
        return None

    def get_files(self, record: Manifest, folder: Path) -> bool:
        """Downloads exactly the files of this manifest, whatever the entry now lists."""
        with self._tolerating_failure(reading=True):
            return self._is_readable and self._download(record, folder)
        return False

    def get(self, stage: str, key: str, names: Collection[str], folder: Path) -> Manifest | None:
        """Writes the files into `folder`. Their names are the caller's own, never the entry's."""
        if not self._is_readable or self._is_sound.get(key) is False:
            return None
        with self._tolerating_failure(reading=True):
            if record := self._read_record(stage, key):
                self._is_sound[key] = set(record.outputs) == set(names) and self._download(record, folder)
                if self._is_sound[key]:
                    return record
                progress.info(f"the shared cache's entry for {stage} is damaged, so it is not used")
        return None

    def entries(self) -> list[StoredEntry]:
        """Lists the entries, with only the files that modelkiln writes. It raises Unreachable."""
        found = defaultdict(list)
        for file in self._storage.files(f"v{FORMAT}"):
            if match := _OUR_FILE.fullmatch(file.name):
                found[match[1]].append(file)
        entries = []
        for prefix, files in found.items():
            names, sizes, times = zip(*files, strict=True)
            is_whole = f"{prefix}/{_ENTRY}" in names
            entries.append(StoredEntry(prefix, prefix.rpartition("/")[2], names, sum(sizes), max(times), is_whole))
        return entries

    def remove(self, entry: StoredEntry) -> None:
        """Removes an entry, starting with the file that lists the others. It raises Unreachable."""
        self._storage.remove(entry.place, sorted(entry.names, key=lambda name: not name.endswith(_ENTRY)))

    def forget(self, key: str) -> None:
        """Forgets what is known of an entry that another machine has just written."""
        self._is_sound.pop(key, None)

    def put(self, record: Manifest, folder: Path, replace: bool = False) -> bool:
        """Stores an entry, and says whether it was sent. A sound one that is there stays, unless `replace`."""
        with self._writing.setdefault(record.key, threading.Lock()), self._tolerating_failure(reading=False):
            is_sound = self._is_sound.get(record.key)
            if self.failure or self.settings.read_only or (is_sound and not replace):
                return False
            if not replace and is_sound is None and self._read_record(record.stage, record.key):
                return False
            self._is_sound[record.key] = self._upload(record, folder)
            return self._is_sound[record.key]
        return False

    def _upload(self, record: Manifest, folder: Path) -> bool:
        prefix = _prefix(record.stage, record.key)
        meter = progress.Meter("to the shared cache", record.size)
        stamps = [memo.stamp(folder / name) for name in record.outputs]
        if record.damage(folder):
            return False
        for name, file in record.outputs.items():
            self._storage.upload(folder / name, f"{prefix}/{file['digest']}", meter.advance)
        if stamps != [memo.stamp(folder / name) for name in record.outputs]:
            return False
        document = {"format": FORMAT, "digest": digests.of_json(record.document()), "manifest": record.document()}
        with tempfile.TemporaryDirectory() as scratch:
            (entry := Path(scratch, _ENTRY)).write_text(json.dumps(document), encoding="utf-8")
            self._storage.upload(entry, f"{prefix}/{_ENTRY}")
        return True

"""Each cache answers the executor in the same way, here for a step whose worker only writes a file."""

import threading
from pathlib import Path
from typing import NamedTuple

import pytest

from modelkiln.builder.caches.local import TwinCache, UserCache
from modelkiln.builder.caches.shared import SharedCache
from modelkiln.builder.executor import Executor
from modelkiln.builder.step import Action, Step
from modelkiln.builder.task import Task
from modelkiln.config.settings import CacheSettings
from modelkiln.store import manifest
from modelkiln.store.cache import cache_folder
from modelkiln.util import progress, threads


class Request(NamedTuple):
    text: str


@pytest.fixture(autouse=True)
def own_user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "user"))


def write(request, folder):
    (folder / "out").write_text(request.text)
    return {}


def step_in(model, worker=write, **kind):
    folder = model / "artifact"
    return Step("stage", folder, [folder / "out"], lambda scan: Action(worker, 1, Request("made")), **kind)


def run(step, shared=None, listener=None):
    """Runs a step, and returns its messages."""
    said = []
    task = Task("task", step.stage, step.folder.parent, step.folder.name, lambda: [step], None, [])
    with progress.sent_to(listener or (lambda event: said.append(getattr(event, "text", "")))):
        Executor(None, shared, None).run(task)
    return " ".join(said)


def shared_in(folder):
    return SharedCache(CacheSettings(str(folder / "shared"), False, 60))


@pytest.mark.parametrize("kind", ["twin", "user", "shared"])
def test_a_cache_gives_what_was_stored_and_nothing_that_is_damaged(tmp_path, kind):
    def fetched(key):
        cache = {"twin": TwinCache(), "user": UserCache(), "shared": shared_in(tmp_path)}[kind]
        assert cache.serves(second)
        staging = tmp_path / f"staging-{len(list(tmp_path.iterdir()))}"
        staging.mkdir()
        return [(staging / "out").read_text() for candidate in cache.find(second, key) if candidate.fetch(staging)]

    first, second = (step_in(tmp_path / "artifacts" / name, shared_as="graph", reuse="copy") for name in "ab")
    run(first, shared_in(tmp_path))
    key = manifest.read(first.manifest_path).key
    assert (fetched(key), fetched("0" * 32)) == (["made"], [])
    home = {"twin": first.folder, "user": cache_folder("graphs"), "shared": tmp_path / "shared"}[kind]
    (stored,) = (file for file in home.rglob("*") if file.is_file() and file.read_bytes() == b"made")
    stored.write_text("mode")
    assert fetched(key) == []


def test_a_damaged_entry_gives_way_to_the_next_cache(tmp_path):
    run(step_in(tmp_path / "one" / "a", shared_as="graph"), shared_in(tmp_path))
    (stored,) = cache_folder("graphs").glob("*/out")
    stored.write_text("mode")
    second = step_in(tmp_path / "two" / "a", pytest.fail, shared_as="graph")
    assert "taken from the cache" in run(second, shared_in(tmp_path))
    assert (second.outputs[0].read_text(), stored.read_text()) == ("made", "mode")


def test_the_user_cache_keeps_no_output_that_has_changed_since_it_was_made(tmp_path, monkeypatch):
    run(step := step_in(tmp_path / "one" / "a", shared_as="graph"))
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "other"))
    for text, expected in (("mode", []), ("made", ["made"])):
        step.outputs[0].write_text(text)
        UserCache().store(step, replace=False)
        assert list(map(Path.read_text, cache_folder("graphs").glob("*/out"))) == expected


@pytest.mark.parametrize(
    ("kind", "other"), [({"shared_as": "graph"}, "two/a"), ({"reuse": "copy"}, "one/b")], ids=["user", "twin"]
)
def test_a_second_build_of_the_same_thing_waits_and_takes_it(tmp_path, kind, other):
    is_waiting, started = threading.Event(), []
    second = step_in(tmp_path / other, lambda request, folder: 1 / 0, **kind)

    def listen(event):
        if "waiting for another build" in getattr(event, "text", ""):
            is_waiting.set()

    def slowly(request, folder):
        started.append(threads.Background(lambda: run(second, listener=listen)))
        assert is_waiting.wait(60)
        return write(request, folder)

    run(step_in(tmp_path / "one" / "a", slowly, **kind))
    started[0].join()
    assert (started[0].failure, second.outputs[0].read_text()) == (None, "made")

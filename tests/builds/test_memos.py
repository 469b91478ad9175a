"""What is remembered of a file follows the code that read it, and no file is digested again without need."""

import json
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

from modelkiln import installed
from modelkiln.plan.garbage import remembered_digests
from modelkiln.store import digests, memo
from modelkiln.weights.formats import index, safetensors
from modelkiln.weights.recipe import Recipe

TENSORS = {"a": np.arange(2.0**17), "b": np.ones(8)}


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A file of weights that counts as old enough to be remembered, and an empty cache."""
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(memo, "_wait_a_tick", lambda _: time.time())
    save_file(TENSORS, tmp_path / "model.safetensors")
    yield tmp_path / "model.safetensors"
    index.readers_version.cache_clear()


@pytest.fixture
def digested(monkeypatch):
    lengths, of_span = [], digests.of_span
    monkeypatch.setattr(digests, "of_span", lambda *span: lengths.append(span[2]) or of_span(*span))
    return lengths


def restart():
    memo._in_process.clear()
    index.readers_version.cache_clear()


def test_a_new_library_reads_the_header_again_and_digests_only_what_has_moved(file, digested, monkeypatch):
    before, read_header = index.stored_tensors(file), safetensors.read_header

    def fixed(path):
        header = read_header(path)
        header.tensors["b"] = header.tensors["b"]._replace(shape=[4], length=32)
        return header

    monkeypatch.setattr(safetensors, "read_header", fixed)
    digested.clear()
    restart()
    assert index.stored_tensors(file) == before
    monkeypatch.setattr(installed, "version", lambda name: "99")
    for _ in range(2):
        restart()
        after = index.stored_tensors(file)
        assert (after["a"], after["b"].checksum) == (before["a"], digests.of_bytes(np.ones(4).tobytes()))
        assert digested == [32]


def test_the_digests_of_an_earlier_release_are_kept_and_its_headers_are_not(file, digested, monkeypatch):
    stamp, entries = memo.stamp(file), safetensors.read_header(file).tensors
    wrong = {name: entry._replace(dtype="I64") for name, entry in entries.items()}
    old = {"digest": "whole", "listed": [wrong, {}], "stored": {name: [*entry, name] for name, entry in wrong.items()}}
    (folder := file.parent / "cache" / "v1" / "memo").mkdir(parents=True)
    for kind, value in old.items():
        (folder / f"{stamp[0]:x}-{stamp[1]:x}.{kind}.json").write_text(json.dumps([stamp, value]))
    found = [(tensor.dtype, tensor.checksum) for tensor in index.stored_tensors(file).values()]
    assert (found, digests.of_file(file), digested) == ([("F64", "a"), ("F64", "b")], "whole", [])

    monkeypatch.setattr(digests, "VERSION", 2)
    assert digests.of_file(file) == digests.of_bytes(file.read_bytes())
    assert index.stored_tensors(file)["b"].checksum == digests.of_bytes(TENSORS["b"].tobytes())
    (garbage,) = remembered_digests(float("inf"))
    assert set(garbage.files) == set(map(Path, folder.iterdir()))


class Scale(NamedTuple):
    by: float
    tables: list[Path]


def test_a_recipes_key_has_each_field_in_order_and_its_files_stand_apart():
    first, second = Scale(2, [Path("a"), Path("b")]), Scale(3, [Path("a")])
    key, files = Recipe(first, second).key()
    assert files == [Path("a"), Path("b"), Path("a")]
    assert Recipe(first, second._replace(tables=[Path("c")])).key()[0] == key
    others = [Recipe(second, first), Recipe(first), Recipe(first, second._replace(by=4))]
    assert len({key, *(recipe.key()[0] for recipe in others)}) == 4

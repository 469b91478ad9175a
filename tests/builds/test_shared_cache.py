"""The shared cache: in a folder, and on a real S3 server."""

import json
import math
import os
import random
import shutil
import socket
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import modelkiln
from modelkiln.builder.caches import storage
from modelkiln.store import digests
from support import miniatures
from support.cases import NOT_IN_CI
from support.servers import S3, SECRET, BreakingS3, Tripwire, s3_environment
from support.workspace import (
    BIN,
    CHECKOUT,
    DAMAGE,
    ENGINE,
    NEW_WEIGHTS,
    TASK,
    Workspace,
    files,
    manifest,
    new_cache,
    set_value,
)

HIT = ["checkpoint:unet", TASK]


def use_cache(workspace, url):
    workspace.settings(f"source = 'model'\nbackend = 'onnxruntime'\ncache = '{url}'\n")


def colleague_of(kiln, name="colleague", own_graphs=True):
    """The same checkpoint and settings, and nothing built. With `own_graphs`, no graph in the user cache either."""
    other = Workspace(kiln.folder.parent / name)
    shutil.copytree(kiln.folder, other.folder, ignore=shutil.ignore_patterns("artifacts"))
    other.env = kiln.env | (
        {"MODELKILN_CACHE_DIR": new_cache(kiln.folder.parent / f"{name}-cache")} if own_graphs else {}
    )
    other.unet = other.folder / kiln.unet.relative_to(kiln.folder)
    return other


def engine(workspace):
    return [(workspace.artifact("unet_fp16") / name).read_bytes() for name in (ENGINE, f"{ENGINE}.data")]


@pytest.fixture
def store(kiln, tmp_path):
    """A folder that holds the engine."""
    use_cache(kiln, tmp_path / "store")
    assert "stored in the shared cache" in kiln.run("-a", "-s", TASK).out
    return tmp_path / "store"


def entry_of(store, stage):
    (file,) = store.glob(f"v1/{stage}/*/entry.json")
    return file


def test_a_colleague_gets_the_engine_with_no_trace_no_compile_and_no_weights(kiln, store, tmp_path):
    other = colleague_of(kiln)
    result = other.run(TASK)
    assert (result.ran, result.err) == (HIT, "")
    assert engine(other) == engine(kiln)
    assert not (other.artifact("unet_fp16") / "weights.pb").exists()
    assert not list((tmp_path / "colleague-cache").glob("v1/slots/*/memory-*")), "a worker ran"
    store.rename(tmp_path / "not needed")
    assert other.run(TASK).ran == []
    assert other.run("info", TASK).code == 0
    assert other.run("plan", TASK).out.startswith("Nothing to do")
    assert other.run("optimize:unet_fp16").ran == ["export:unet_fp16"]


def test_going_back_to_earlier_weights_restores_that_engine(kiln, store):
    first, weights = engine(kiln), kiln.unet.read_bytes()
    set_value(kiln.unet, "conv_in.weight", 0.5)
    assert [entry["task"] for entry in json.loads(kiln.run("plan", "--json", TASK).out)] == NEW_WEIGHTS
    assert kiln.run(TASK).ran == NEW_WEIGHTS
    second = engine(kiln)
    kiln.unet.write_bytes(weights)
    assert kiln.run("-n", "2", TASK).ran == HIT
    assert engine(kiln) == first != second
    assert kiln.states()["export:unet_fp16"] == "missing"


def assert_trims(kiln, url, engines):
    """Builds two versions of the weights, and trims the cache. `engines` counts those that it holds."""
    use_cache(kiln, url)
    kiln.run("-a", "-s", TASK)
    set_value(kiln.unet, "conv_in.weight", 0.5)
    kiln.run(TASK)
    for arguments in ([], ["--max-size", "1GB"], ["--dry-run", "--days", "0"]):
        kiln.run("gc", "--shared", *arguments)
    assert "read-only" in kiln.refusal("gc", "--shared", "cache_read_only=true")
    assert engines() == 2
    assert "this project's own" in kiln.run("gc", "--shared", "--max-size", "0").out
    assert engines() == 1
    assert colleague_of(kiln).run(TASK).ran == HIT


@pytest.mark.slow
def test_gc_trims_a_folder_but_for_the_projects_entries_uploads_and_other_files(kiln, tmp_path):
    folder = tmp_path / "store" / "v1" / "compile"
    strangers = [folder / "notes.txt", folder / ("a" * 32) / "notes.txt", folder / ("b" * 32) / ("c" * 32)]
    for file in (*strangers, abandoned := folder / ("d" * 32) / f"{'c' * 32}.partial-0a"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("something")
    os.utime(abandoned, (0, 0))
    assert_trims(kiln, tmp_path / "store", lambda: len(list(folder.glob("*/entry.json"))))
    assert all(file.exists() for file in strangers) and not abandoned.parent.exists()
    assert "none is set" in kiln.refusal("gc", "--shared", "cache=off")


@pytest.mark.slow
def test_what_needs_the_weights_after_a_hit_gets_the_right_ones(kiln, store):
    other = colleague_of(kiln)
    result = other.run("-n", "2", "verify:unet_fp16", "height=64", "width=64")
    assert {"export:unet_fp16", "verify:unet_fp16"} <= set(result.ran)
    assert result.out.count("passed") == 2


@pytest.mark.slow
def test_under_a_plain_dodo_and_from_python(kiln, store, monkeypatch):
    other = colleague_of(kiln)
    shutil.copy(CHECKOUT / "examples" / "deploy" / "dodo.py", other.folder)
    other.program = [BIN / "doit"]
    assert other.run("deploy").ran == [*HIT, "deploy"]
    assert other.run("deploy").ran == []

    monkeypatch.chdir((server := colleague_of(kiln, "server")).folder)
    assert list(modelkiln.load("unet_fp16").inputs) == ["sample", "timestep", "encoder_hidden_states"]
    assert not (server.artifact("unet_fp16") / "weights.pb").exists()
    set_value(server.unet, "conv_in.weight", 0.5)
    modelkiln.build("unet_fp16")
    assert engine(server) != engine(kiln)


@pytest.mark.slow
def test_read_only_takes_and_leaves_nothing(kiln, store):
    other, before = colleague_of(kiln), files(store)
    assert other.run(TASK, "cache_read_only=true").ran == HIT
    set_value(other.unet, "conv_in.weight", 0.5)
    assert other.run(TASK, "cache_read_only=true").ran == NEW_WEIGHTS
    assert files(store) == before


def largest_file(entry):
    return max(entry.parent.iterdir(), key=lambda file: file.stat().st_size)


def rewrite(entry, change):
    """As someone who knows the format would."""
    document = json.loads(entry.read_text())
    change(document["manifest"])
    entry.write_text(json.dumps(document | {"digest": digests.of_json(document["manifest"])}))


def rename_output(record):
    record["outputs"]["../../../../escaped"] = record["outputs"].popitem()[1]


def point_elsewhere(record):
    next(iter(record["outputs"].values()))["digest"] = "../../../../../../../../etc/motd"


SPOIL = {
    **{f"file {name}": lambda entry, harm=harm: harm(largest_file(entry)) for name, harm in DAMAGE.items()},
    "file longer": lambda entry: os.truncate(largest_file(entry), 10**9),
    "entry empty": lambda entry: entry.write_bytes(b""),
    "entry edited": lambda entry: entry.write_text(entry.read_text().replace('"seconds"', '"secondz"')),
    "entry of another key": lambda entry: rewrite(entry, lambda record: record["inputs"].update(weights="0" * 32)),
    "name outside": lambda entry: rewrite(entry, rename_output),
    "digest outside": lambda entry: rewrite(entry, point_elsewhere),
}


@pytest.mark.parametrize(
    "how",
    [how if how in ("file edited", "name outside") else pytest.param(how, marks=NOT_IN_CI) for how in SPOIL],
)
def test_a_damaged_entry_is_a_miss_and_is_then_replaced(kiln, store, tmp_path, how):
    SPOIL[how](entry_of(store, "compile"))
    other = colleague_of(kiln)
    assert other.run(TASK).ran == NEW_WEIGHTS
    assert engine(other) == engine(kiln)
    assert not list(tmp_path.rglob("escaped"))
    assert colleague_of(kiln, "third").run(TASK).ran == HIT


@pytest.mark.slow
def test_a_damaged_graph_is_made_again_and_the_engine_is_still_taken(kiln, store):
    DAMAGE["edited"](largest_file(entry_of(store, "optimize")))
    result = colleague_of(kiln).run(TASK)
    assert "optimize:unet_fp16" in result.ran
    assert "onnxruntime-cpu taken from the cache" in result.out
    assert colleague_of(kiln, "third").run(TASK).ran == HIT


def test_a_cache_that_cannot_be_written_costs_one_warning(kiln):
    result = colleague_of(kiln, own_graphs=False).run(TASK, f"cache={kiln.unet}/store")
    assert result.err.count("\n") == result.err.count("WARNING") == 1


def test_a_server_that_never_answers_costs_one_warning_and_shows_no_secret(kiln, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        place = f"127.0.0.1:{silent.getsockname()[1]}"
        other = colleague_of(kiln, own_graphs=False)
        result = other.run(TASK, f"cache=ftp://me:{SECRET}@{place}/kiln?token={SECRET}", "cache_timeout=0.5")
    assert result.err == (
        f"WARNING: Cannot read the shared cache ftp://{place}/kiln (no answer for 0.5 s). Going on without it.\n"
    )
    assert engine(other) == engine(kiln)
    assert_keeps_the_secret(result, tmp_path)


def assert_keeps_the_secret(result, folder):
    assert SECRET not in result.out + result.err
    assert not [file for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_a_store_that_is_slow_to_close_a_file_is_waited_for(tmp_path, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    move = LocalFileSystem.mv
    monkeypatch.setattr(LocalFileSystem, "mv", lambda *arguments: (time.sleep(1.5), move(*arguments)))
    monkeypatch.setattr(storage, "_SLOWEST_CLOSE", 1)
    (tmp_path / "engine").write_bytes(data := b"large" * 100)
    storage.Storage(str(tmp_path / "store"), patience=1).upload(tmp_path / "engine", "v1/engine")
    assert (tmp_path / "store" / "v1" / "engine").read_bytes() == data


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("cache=s4://bucket", "fsspec knows no s4://"),
        ("cache=gs://bucket", "needs a package that is not installed"),
        ("cache_timeout=0", "above zero"),
        ("executor=ray", "files travel through the shared cache"),
        ("executor=ray cache=store cache_read_only=true", "not cache_read_only"),
    ],
)
def test_bad_settings(kiln, settings, words):
    set_value(kiln.unet, "conv_in.weight", 0.5)
    assert words in kiln.refusal(TASK, *settings.split())


@pytest.fixture
def mock_s3(monkeypatch):
    import s3fs

    with BreakingS3() as server:
        for name, value in s3_environment(server.server_port).items():
            monkeypatch.setenv(name, value)
        # fsspec would hand out a client that has another test's endpoint.
        monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
        server.storage = storage.Storage("s3://bucket/kiln", patience=60)
        yield server
        server.shutdown()


@pytest.mark.s3
@pytest.mark.parametrize("size", [1000, 10_000_000, 40_000_000])
def test_a_read_that_breaks_off_is_tried_again(mock_s3, tmp_path, size):
    mock_s3.data, mock_s3.weak_spot, mock_s3.breaks_left = random.Random(0).randbytes(size), size * 9 // 10, 3
    counted = []
    assert mock_s3.storage.download("engine", tmp_path / "engine", size, counted.append)
    assert digests.read_whole(tmp_path / "engine") == digests.of_bytes(mock_s3.data)
    assert (mock_s3.breaks_left, sum(counted)) == (0, size)
    assert not mock_s3.storage.download("engine", tmp_path / "engine", size - 1)


@pytest.mark.s3
def test_a_read_that_always_breaks_off_is_given_up(mock_s3, tmp_path):
    mock_s3.data, mock_s3.weak_spot, mock_s3.breaks_left = bytes(20_000_000), 100, math.inf
    with pytest.raises(storage.Unreachable, match="ClientPayloadError"):
        mock_s3.storage.download("engine", tmp_path / "engine", 20_000_000)


@pytest.mark.s3
@pytest.mark.parametrize(
    ("size", "parts"), [(2**30, 128), (10_000 * 2**23, 10_000), (10_000 * 2**23 + 1, 10_000), (5 * 2**40, 10_000)]
)
def test_an_upload_stays_within_the_parts_that_s3_takes(mock_s3, monkeypatch, size, parts):
    import s3fs

    monkeypatch.setattr(mock_s3.storage._opened[0], "put_file", put_file := MagicMock())
    mock_s3.storage.upload(MagicMock(stat=lambda: SimpleNamespace(st_size=size)), "weights")
    part_size = s3fs.core.calculate_chunksize(size, put_file.call_args.kwargs["chunksize"])
    assert math.ceil(size / part_size) == parts


@pytest.mark.slow
def test_a_file_of_many_pieces_goes_to_s3_and_comes_back_over_a_line_that_breaks(s3, tmp_path, monkeypatch):
    import s3fs

    (tmp_path / "sent").write_bytes(random.Random(0).randbytes(size := 45_000_000))
    wire = Tripwire(s3.port, size * 3 // 2, lambda: None)
    for name, value in s3.environment(port=wire.port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    monkeypatch.setattr(s3fs.core, "MAX_UPLOAD_PARTS", 4)
    store, parts = storage.Storage("s3://bucket/pieces", patience=60), []
    store.upload(tmp_path / "sent", "engine", parts.append)
    assert store.download("engine", tmp_path / "received", size)
    assert not store.download("absent", tmp_path / "absent", size)
    wire.close()
    assert (len(parts), wire.has_tripped) == (4, True)
    assert digests.read_whole(tmp_path / "received") == digests.read_whole(tmp_path / "sent")


@pytest.fixture
def bucket(kiln, s3):
    kiln.env |= s3.environment()
    use_cache(kiln, f"s3://{(prefix := f'bucket/{os.urandom(4).hex()}')}")
    return prefix


@pytest.mark.exhaustive
@pytest.mark.slow
def test_gc_trims_a_bucket_with_the_right_to_delete(kiln, s3, bucket):
    assert_trims(kiln, f"s3://{bucket}", lambda: len(s3.files.glob(f"{bucket}/v1/compile/*/entry.json")))
    shutil.rmtree(kiln.folder / "artifacts")
    kiln.env |= s3.environment("reader")
    assert "access was refused" in kiln.refusal("gc", "--shared", "--days", "0")


@pytest.mark.slow
def test_through_s3(kiln, s3, bucket, tmp_path):
    kiln.run("-a", "-s", TASK)
    assert "answers" in kiln.run("doctor").out
    other = colleague_of(kiln)
    other.env |= s3.environment("reader")
    assert other.run(TASK).ran == HIT
    assert engine(other) == engine(kiln)

    set_value(other.unet, "conv_in.weight", 0.5)
    result = other.run(TASK)
    assert (result.ran, result.err.count("WARNING")) == (NEW_WEIGHTS, 1)
    assert "access was refused" in result.err
    assert_keeps_the_secret(result, tmp_path)


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_two_writers_at_once_leave_one_whole_engine(kiln, s3, bucket):
    """Plans differ from build to build."""
    arguments = [TASK, "backend=tensorrt-rtx", "target=sm89", "height=64", "width=64"]
    writers = [colleague_of(kiln, name, own_graphs=False) for name in ("first", "second")]
    for writer in writers:
        writer.run("optimize:unet_fp16")
    for process in [writer.start("-a", "-s", *arguments) for writer in writers]:
        assert "stored in the shared cache" in kiln.finish(process).out
    reader = colleague_of(kiln)
    assert reader.run(*arguments).ran == HIT
    plans = [next(each.artifact("unet_fp16").glob("*/*.plan")) for each in (*writers, reader)]
    assert plans[2].read_bytes() in (plans[0].read_bytes(), plans[1].read_bytes())
    assert manifest(plans[2])["key"] == manifest(plans[0])["key"]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.s3
def test_the_server_is_killed_in_mid_transfer(kiln, tmp_path):
    (tmp_path / "server").mkdir()
    server = S3(tmp_path / "server")
    use_cache(kiln, "s3://bucket/kiln")
    sizes = [
        manifest(kiln.artifact("unet_fp16") / name)["outputs"] for name in ("model.onnx", "model.opt.onnx", ENGINE)
    ]
    *graphs, whole = [sum(file["size"] for file in outputs.values()) for outputs in sizes]

    def run_until_it_dies(workspace, *arguments):
        wire = Tripwire(server.port, sum(graphs) + whole // 2, server.kill)
        workspace.env |= server.environment(port=wire.port)
        result = workspace.run(*arguments, TASK, "cache_timeout=4")
        wire.close()
        assert wire.has_tripped, result
        assert result.err.count("\n") == result.err.count("WARNING") == 1
        server.start()
        kiln.env |= server.environment()
        return result

    try:
        assert "Cannot write to" in run_until_it_dies(kiln, "-a", "-s").err
        assert server.files.glob("bucket/kiln/v1/compile/*/entry.json") == []
        assert colleague_of(kiln, "second").run(TASK).ran == NEW_WEIGHTS

        third = colleague_of(kiln, "third")
        assert "Cannot read" in run_until_it_dies(third).err
        assert engine(third) == engine(kiln)
        assert not list(third.folder.rglob(".partial-*"))
    finally:
        server.kill()


@pytest.mark.parametrize("more", [[], pytest.param(["runtime_weights=true"], marks=pytest.mark.slow)])
def test_a_plan_can_count_what_the_cache_holds(kiln, store, more):
    def due(*words):
        result = other.attempt("plan", "--check", "--shared", "--json", *words, *more)
        tasks = [entry["task"] for entry in json.loads(result.out)]
        assert result.code == bool(tasks)
        return tasks

    kiln.run(TASK, *more)
    other = colleague_of(kiln)
    assert other.attempt("plan", "--check", TASK, *more).code == 1
    assert "Nothing to build" in other.run("plan", "--check", "--shared", TASK, *more).out
    assert due("verify:unet_fp16") == ["checkpoint:unet", "export:unet_fp16", "verify:unet_fp16"]
    assert "compile:unet_fp32" in due(TASK, "compile:unet_fp32")
    set_value(miniatures.weights_file(other.folder / "model" / "unet"), "conv_in.weight", 0.5)
    assert due(TASK) == ([] if more else NEW_WEIGHTS)
    assert not (other.folder / "artifacts").exists()
    assert "none is set" in other.refusal("plan", "--shared", TASK, "cache=none")

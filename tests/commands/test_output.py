"""What a run prints, in a terminal and in a pipe."""

import json
import os
import pty
import re
import subprocess

import pytest

from modelkiln.util import progress
from support.workspace import ENGINE, TASK, set_value


def phases_of(events):
    return [event.phase for event in events if isinstance(event, progress.Progress)]


def in_a_terminal(kiln, *arguments, **environment):
    ours, theirs = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"} | environment
    process = subprocess.Popen([*kiln.program, *arguments], cwd=kiln.folder, env=env, stdout=theirs, stderr=theirs)
    os.close(theirs)
    output = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            output += terminal.read(4096)
    assert process.wait() == 0
    return output.decode()


def test_a_pipe_gets_reasons_and_a_summary_and_nothing_else(kiln):
    set_value(kiln.unet, "conv_in.bias", 0.5)
    result = kiln.run(TASK)
    assert result.err == ""
    assert re.sub(r"of \d+ t", "of N t", re.sub(r"in [\d.]+ s", "in T", result.out)).splitlines() == [
        ".  checkpoint:unet",
        "     1 of N tensors changed",
        "-- trace:unet_fp16",
        ".  export:unet_fp16",
        "     1 of N tensors changed",
        "-- optimize:unet_fp16",
        ".  compile:unet_fp16",
        "     weights changed",
        "",
        "3 built, 2 reused in T",
        f"artifacts/default/unet_fp16/{ENGINE}",
    ]


def test_a_failed_run_names_no_engine(kiln):
    set_value(kiln.unet, "conv_in.bias", float("nan"))
    assert kiln.attempt(TASK).out.splitlines()[-1].startswith("1 built, 1 reused, 1 failed in ")


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_a_live_line(kiln, no_colour):
    set_value(kiln.unet, "conv_in.bias", 0.5)
    output = in_a_terminal(kiln, TASK, NO_COLOR=no_colour)
    assert re.search(r"   compile:unet_fp16 +0\.0 s", output)
    assert bool(re.search(r"\x1b\[3\dm", output)) != bool(no_colour)
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")  # The cursor is back.


@pytest.mark.backend("migraphx")
def test_a_new_size_is_the_reason_and_the_compilers_phases_are_passed_on(build, pipeline):
    settings = {"source": pipeline("sd2"), "backend": "migraphx", "target": "ref", "width": 64}
    updates = []
    with progress.sent_to(updates.append):
        build("compile:vae_decoder_fp32", height=64, **settings)
    assert phases_of(updates)[-2:] == ["reading", "compiling"]
    build("compile:vae_decoder_fp32", height=72, **settings)
    assert build.reasons == ["height 64 → 72"]


@pytest.mark.backend("tensorrt-rtx")
def test_tensorrts_own_phases_are_passed_on(build, pipeline):
    updates = []
    with progress.sent_to(updates.append):
        build("compile:text_encoder_fp16", source=pipeline("sd2"), backend="tensorrt-rtx")
    phases = phases_of(updates)
    assert set(phases[phases.index("building") :]) > {"building"}


def test_weights_are_counted_to_their_last_byte(build, pipeline, monkeypatch):
    monkeypatch.setattr(progress, "_INTERVAL", 0)
    updates = []
    with progress.sent_to(updates.append):
        step = build("export:unet_fp16", source=pipeline("sd2"))
    last = [update for update in updates if update[0] == "writing weights"][-1]
    assert (
        last.done
        == last.total
        == sum(slot["length"] for slot in json.loads((step.folder / "layout.json").read_text())["tensors"])
    )


def test_a_download_is_counted_to_its_last_byte(pipeline, tmp_path, monkeypatch):
    from modelkiln.sources.hub import download as worker
    from support.hub_server import Hub

    with Hub() as hub:
        commit = hub.publish("acme/tiny", folder := pipeline("sd2") / "vae")
        constants = worker.huggingface_hub.constants
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(progress, "_INTERVAL", 0)
        sizes, updates = {file.name: file.stat().st_size for file in folder.iterdir()}, []
        with progress.sent_to(updates.append):
            assert worker.run(worker.HubRequest("acme/tiny", commit, tmp_path, sizes), tmp_path) == {}
        hub.shutdown()
    assert updates[-1][:3] == ("downloading", sum(sizes.values()), sum(sizes.values()))

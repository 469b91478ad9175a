"""watch, beside a trainer that saves slowly, badly and often."""

import shutil
import subprocess
import sys

import pytest

from support.processes import Watch
from support.workspace import NEW_WEIGHTS, TASK, edit_json, set_value


@pytest.mark.slow
def test_it_waits_for_a_whole_file_and_survives_a_failed_build(kiln):
    with Watch(kiln) as watch:
        assert watch.until("Up to date") == []
        set_value(kiln.unet, "conv_in.bias", 0.5)
        assert watch.until("Up to date") == NEW_WEIGHTS

        set_value(kiln.unet, "conv_in.bias", float("nan"))
        assert watch.until("The build failed") == NEW_WEIGHTS[:2]

        set_value(kiln.unet, "conv_in.bias", 0.25)
        whole = kiln.unet.read_bytes()
        kiln.unet.write_bytes(whole[: len(whole) // 2])
        assert watch.until("is truncated") == []
        with kiln.unet.open("r+b") as file:
            file.truncate(len(whole))  # The right length, and zeros for values.
            assert watch.until("is still writing") == []
            file.write(whole)
        assert watch.until("Up to date") == NEW_WEIGHTS
        assert kiln.states()[TASK] == "fresh"
    assert (watch.result.code, watch.result.err.count("holds NaN")) == (130, 1)


@pytest.mark.slow
def test_it_waits_for_a_first_checkpoint_and_follows_the_settings_but_not_a_log(kiln):
    (kiln.folder / "model").rename(kiln.folder / "later")
    with Watch(kiln) as watch:
        assert watch.until("does not exist") == []
        (kiln.folder / "later").rename(kiln.folder / "model")
        chatter = "import time\nwhile True: print(1, flush=True); time.sleep(0.05)"
        with (kiln.folder / "model" / "log.txt").open("w") as log:
            trainer = subprocess.Popen([sys.executable, "-c", chatter], stdout=log)
        try:
            assert watch.until("Up to date") == []
            kiln.settings("source = ")
            assert watch.until("not valid TOML") == []
            set_value(kiln.unet, "conv_in.bias", 0.5)
            kiln.settings('source = "model"\nbackend = "onnxruntime"\n')
            assert watch.until("Up to date") == NEW_WEIGHTS
        finally:
            trainer.kill()
            trainer.wait()


@pytest.mark.slow
@pytest.mark.parametrize("word", ["checkpoint", "checkpoint:*/unet"])
def test_it_follows_a_model_that_is_added_later(kiln, word):
    settings = 'backend = "onnxruntime"\nunet = "model/unet"\n[models.first]\nunet = "model/unet"\n'
    kiln.settings(settings)
    with Watch(kiln, word) as watch:
        assert watch.until("Up to date") == ["checkpoint:first/unet"]
        kiln.settings(f'{settings}[models.second]\nunet = "later"\n')
        assert watch.until("does not exist") == []
        shutil.copytree(kiln.unet.parent, kiln.folder / "later")
        assert watch.until("Up to date") == ["checkpoint:second/unet"]
        set_value(kiln.folder / "later" / kiln.unet.name, "conv_in.bias", 0.5)
        assert watch.until("Up to date") == ["checkpoint:second/unet"]


@pytest.mark.slow
def test_it_follows_a_new_pin(kiln, hub):
    kiln.run(TASK)
    set_value(kiln.unet, "conv_in.bias", 0.5)
    commit = hub.publish("acme/tiny", kiln.folder / "model")
    with Watch(kiln) as watch:
        assert watch.until("Up to date") == []
        edit_json(kiln.folder / "modelkiln.lock", pins={"acme/tiny": commit})
        assert watch.until("Up to date") == NEW_WEIGHTS

"""A pin gives the same weights online and offline, whatever the caches hold, or the build is refused."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from modelkiln.store import digests
from support.history import SECOND_RELEASE, at, checked_out
from support.hub_server import UNET_WEIGHTS, Trouble, pins
from support.workspace import TASK, set_value

READ = "checkpoint:unet"
FP16_WEIGHTS = "unet/diffusion_pytorch_model.fp16.safetensors"


@pytest.fixture
def commit(kiln, hub):
    """Publishes the model again, with an fp16 variant that has other weights."""
    set_value(shutil.copy(kiln.unet, kiln.folder / "model" / FP16_WEIGHTS), "conv_in.bias", 0.5)
    return hub.publish("acme/tiny", kiln.folder / "model")


@pytest.fixture
def cached(tmp_path):
    return tmp_path / "hf" / "hub" / "models--acme--tiny"


def download_elsewhere(kiln, *patterns):
    """Fills the hub's cache as diffusers does."""
    script = f"import huggingface_hub; huggingface_hub.snapshot_download('acme/tiny', allow_patterns={list(patterns)})"
    environment = os.environ | {name: str(value) for name, value in kiln.env.items()}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, capture_output=True)


def forget_listings(tmp_path):
    shutil.rmtree(tmp_path / "cache" / "v1" / "hub")


def as_a_release_left_it(tmp_path, cached, commit, names):
    forget_listings(tmp_path)
    shutil.rmtree(cached / "trees")
    (entry := tmp_path / "cache" / "v1" / "hub" / digests.of_json("acme/tiny")).mkdir(parents=True)
    (entry / f"{commit}.json").write_text(json.dumps(dict.fromkeys(names, 1)))


def starts_the_worker(kiln, tmp_path, *arguments):
    for log in tmp_path.rglob("hub.log"):
        log.unlink()
    assert kiln.run(*arguments).ran == []
    return bool(list(tmp_path.rglob("hub.log")))


def test_offline_with_no_lock_file_takes_the_refreshed_commit(kiln, hub, cached):
    kiln.run(READ)
    first_lock = (lock := kiln.folder / "modelkiln.lock").read_bytes()
    set_value(kiln.unet, "conv_in.bias", 0.5)
    second_commit = hub.publish("acme/tiny", kiln.folder / "model")
    kiln.run(READ, "refresh=true")
    lock.unlink()
    hub.is_down = True
    result = kiln.run(READ)
    assert (result.ran, pins(kiln)) == ([], {"acme/tiny": second_commit})
    assert f"pinned to {second_commit}" in result.err

    # Another project's older pin does not move the branch back.
    hub.is_down = False
    lock.write_bytes(first_lock)
    forget_listings(kiln.folder.parent)
    kiln.run(READ)
    assert (cached / "refs" / "main").read_text() == second_commit


def test_a_cached_variant_does_not_stand_in_for_the_pinned_weights(kiln, hub, commit, cached):
    download_elsewhere(kiln, "model_index.json", "scheduler/*", "unet/config.json", FP16_WEIGHTS)
    hub.is_down, kiln.env["HF_HUB_OFFLINE"] = True, 1
    message = kiln.refusal(READ)
    assert f"lacks {UNET_WEIGHTS}" in message
    assert "diffusion_pytorch_model.fp16.safetensors" in message
    assert kiln.run(READ, "variant=fp16").ran == [READ]

    shutil.rmtree(cached / "trees")
    assert 'variant = "fp16"' in kiln.refusal(READ)
    assert kiln.run(READ, "variant=fp16").ran == []

    hub.is_down, kiln.env["HF_HUB_OFFLINE"] = False, 0
    assert kiln.run(READ).ran == [READ]
    assert hub.downloads[-1] == UNET_WEIGHTS


def test_a_config_that_is_not_cached_is_not_taken_to_be_absent(kiln, hub):
    download_elsewhere(kiln, "model_index.json", "scheduler/*", "unet/*")
    hub.is_down = True
    # The new VAE takes its scale from the one that it replaces.
    assert "lacks vae/config.json" in kiln.refusal("checkpoint:vae_decoder", "vae=model/vae")


def test_the_hubs_cache_alone_is_enough_for_a_model_with_only_a_variant(kiln, hub, tmp_path):
    kiln.unet.rename(kiln.folder / "model" / FP16_WEIGHTS)
    hub.publish("acme/half", kiln.folder / "model")
    kiln.run(READ, "source=acme/half")
    forget_listings(tmp_path)
    hub.is_down = True
    assert kiln.run(READ, "source=acme/half").ran == []


@pytest.mark.parametrize(
    ("setting", "downloaded"),
    [
        ("unet=acme/tiny/checkpoint-*", "checkpoint-1/*"),
        ("source=acme/tiny/checkpoint-1", "checkpoint-1/*"),
        ("source=acme/tiny", "ink.safetensors"),
        ("loras=acme/tiny", "ink.safetensors"),
        ("loras=acme/tiny/peft/adapter_model.safetensors", "peft/*.safetensors"),
        ("unet=acme/tiny/checkpoint-2/unet", "checkpoint-1/*"),
    ],
)
def test_nothing_is_chosen_among_files_that_happen_to_be_cached(kiln, hub, cached, setting, downloaded):
    model = kiln.folder / "model"
    shutil.copytree(model, extended := kiln.folder / "extended")
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(model / "unet", extended / name / "unet")
    (extended / "peft").mkdir()
    for name in ("ink.safetensors", "peft/adapter_model.safetensors", "peft/adapter_config.json"):
        shutil.copy(kiln.unet, extended / name)
    hub.publish("acme/tiny", extended)
    download_elsewhere(kiln, downloaded)
    shutil.rmtree(cached / "trees")
    hub.is_down = True
    kiln.settings('source = "model"\nbackend = "onnxruntime"\n')
    assert "no list of its files" in kiln.refusal("export:unet_fp16", setting)


@pytest.mark.parametrize("is_sibling", [lambda name: False, lambda name: name != UNET_WEIGHTS])
def test_the_files_come_from_the_paged_listing(kiln, hub, commit, is_sibling):
    hub.is_sibling = is_sibling
    kiln.run(READ)
    assert [file for file in hub.downloads if not file.endswith(".json")] == [UNET_WEIGHTS]


@pytest.mark.parametrize("page", [b"[]", b"<html>"])
def test_a_wrong_listing_is_not_remembered(kiln, hub, page):
    hub.troubles = [Trouble("/tree/", 200, body=page)]
    assert "HF_ENDPOINT" in kiln.refusal(READ)
    hub.troubles = []
    assert kiln.run(READ).ran == [READ]


def test_a_pin_does_not_follow_a_mirror_to_another_commit(kiln, hub, tmp_path):
    kiln.run("list")
    forget_listings(tmp_path)
    shutil.rmtree(tmp_path / "hf")
    hub.troubles = [Trouble("/revision/", 200, body=json.dumps({"id": "acme/tiny", "sha": "f" * 40}).encode())]
    assert "another commit" in kiln.refusal(READ)
    assert pins(kiln) == {"acme/tiny": hub.first_commit}


def test_a_releases_wrong_list_is_replaced_once(kiln, hub, commit, cached, tmp_path):
    kiln.run(READ, "variant=fp16")
    names = set(hub.revisions["acme/tiny"][commit][1]) - {UNET_WEIGHTS}
    as_a_release_left_it(tmp_path, cached, commit, names)
    kiln.env["HF_HUB_OFFLINE"] = 1
    assert "may be incomplete" in kiln.run(READ).err
    kiln.env["HF_HUB_OFFLINE"] = 0
    assert kiln.run(READ).ran == [READ]
    assert hub.downloads[-1] == UNET_WEIGHTS
    assert not starts_the_worker(kiln, tmp_path, READ)


@pytest.mark.parametrize("trouble", ["offline", "down", "removed"])
def test_a_releases_list_serves_while_the_hub_cannot(kiln, hub, cached, tmp_path, trouble):
    kiln.run(READ)
    as_a_release_left_it(tmp_path, cached, hub.first_commit, hub.revisions.pop("acme/tiny")["main"][1])
    hub.is_down, kiln.env["HF_HUB_OFFLINE"] = trouble == "down", int(trouble == "offline")
    assert starts_the_worker(kiln, tmp_path, READ)
    assert not starts_the_worker(kiln, tmp_path, READ)

    [record] = (file for file in (tmp_path / "cache").rglob(f"{hub.first_commit}.json") if "asked" in file.read_text())
    record.write_text(json.dumps(json.loads(record.read_text()) | {"asked": 0}))
    assert starts_the_worker(kiln, tmp_path, READ) == (trouble != "offline")


def test_a_releases_list_that_the_cache_contradicts_is_not_used(kiln, hub, commit, cached, tmp_path):
    kiln.run(READ, "variant=fp16")
    kiln.run(READ)
    as_a_release_left_it(tmp_path, cached, commit, set(hub.revisions["acme/tiny"][commit][1]) - {UNET_WEIGHTS})
    hub.is_down = True
    assert kiln.run(READ).ran == []


@pytest.mark.slow
def test_a_releases_engine_stays_up_to_date_offline_and_online(kiln, hub, made_once):
    shutil.rmtree(kiln.folder / "artifacts")
    old = at(kiln.folder, checked_out(made_once, SECOND_RELEASE))
    old.env |= kiln.env
    old.run(TASK)
    for offline in (1, 0):
        kiln.env["HF_HUB_OFFLINE"] = offline
        assert TASK not in kiln.run(TASK).ran
    hub.requests.clear()
    assert (kiln.run(TASK).ran, hub.requests) == ([], [])

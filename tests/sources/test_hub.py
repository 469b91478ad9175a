"""Hub ids, through the real client, against a server on loopback."""

import shutil

import pytest

from support.hub_server import TOKEN, UNET_WEIGHTS, pins
from support.workspace import NEW_WEIGHTS, TASK, set_value


def test_downloads_what_is_needed_then_stays_pinned_until_refreshed(kiln, hub):
    kiln.run("list")
    assert all(file.endswith(".json") for file in hub.downloads)
    # The same weights were built from a folder, so only the download is left to do.
    assert kiln.run(TASK).ran == ["checkpoint:unet"]
    assert [file for file in hub.downloads if not file.endswith(".json")] == [UNET_WEIGHTS]
    assert pins(kiln) == {"acme/tiny": hub.first_commit}

    set_value(kiln.unet, "conv_in.bias", 0.5)
    second_commit = hub.publish("acme/tiny", kiln.folder / "model")
    hub.requests.clear()
    assert kiln.run(TASK).ran == []
    assert hub.requests == []
    assert kiln.run(TASK, "refresh=true").ran == NEW_WEIGHTS
    assert pins(kiln) == {"acme/tiny": second_commit}


@pytest.mark.slow
def test_trace_downloads_no_weights(kiln, hub):
    shutil.rmtree(kiln.folder / "artifacts")
    assert kiln.run("trace:unet_fp16").ran == ["trace:unet_fp16"]
    assert all(file.endswith(".json") for file in hub.downloads)


@pytest.mark.slow
def test_a_cached_model_builds_offline_even_with_no_pin(kiln, hub, tmp_path):
    kiln.run(TASK)
    hub.shutdown()
    hub.server_close()
    (kiln.folder / "modelkiln.lock").unlink()
    shutil.rmtree(tmp_path / "cache")
    (kiln.artifact("unet_fp16") / "weights.pb").unlink()
    assert kiln.run(TASK).ran == ["export:unet_fp16"]
    kiln.env["HF_HUB_OFFLINE"] = 1
    assert "Cannot reach the hub for acme/tiny" in kiln.refusal(TASK, "refresh=true")
    assert "Cannot reach the hub for acme/other" in kiln.refusal(TASK, "source=acme/other")


def test_a_revision_and_a_subfolder(kiln, hub, pipeline):
    commit = hub.publish("acme/adapter", pipeline("sd1"), branch="v2")
    kiln.settings('image_encoder = { source = "acme/adapter", subfolder = "image_encoder", revision = "v2" }')
    assert kiln.run("checkpoint").ran == ["checkpoint:image_encoder"]
    assert sorted(hub.downloads) == ["image_encoder/config.json", "image_encoder/model.safetensors"]
    assert pins(kiln) == {"acme/adapter@v2": commit}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("source=acme/tinny", "Check its spelling"),
        ("revision=v9", "no revision 'v9'"),
        ("source=acme/gated", "is gated. Accept its licence"),
        ("unet=acme/tiny/unte", "Did you mean 'unet'"),
    ],
)
def test_refusals_name_the_cure_and_never_the_token(kiln, hub, tmp_path, setting, words):
    hub.publish("acme/gated", kiln.folder / "model")
    hub.gated.add("acme/gated")
    message = kiln.refusal(TASK, setting)
    assert words in message
    assert TOKEN not in message
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def test_a_model_that_is_not_asked_for_costs_no_request(kiln, hub):
    kiln.settings('source = "model"\nbackend = "onnxruntime"\n[models.other]\nsource = "acme/tiny"\n')
    assert kiln.run(TASK).ran == []
    assert hub.requests == []


def test_a_damaged_lock_file(kiln, hub):
    (kiln.folder / "modelkiln.lock").write_text('{"format": 1, "pins": {"acme/tiny": "../../x"}}')
    assert "delete it to pin" in kiln.refusal(TASK)


@pytest.mark.slow
def test_a_tokenizer_with_no_graph_comes_with_its_chat_template(kiln, hub, pipeline):
    hub.publish("acme/z", pipeline("z_image"))
    assert kiln.run("export:tokenizer", "source=acme/z").ran == ["checkpoint:tokenizer", "export:tokenizer"]
    assert [file for file in hub.downloads if not file.endswith(".json")] == ["tokenizer/chat_template.jinja"]
    assert (kiln.artifact("tokenizer") / "chat_template.jinja").is_file()


def test_a_cache_with_no_symbolic_links(kiln, hub, tmp_path):
    kiln.env["HF_HUB_DISABLE_SYMLINKS"] = 1
    assert kiln.run(TASK).ran == ["checkpoint:unet"]
    set_value(kiln.unet, "conv_in.bias", 0.5)
    commit = hub.publish("acme/tiny", kiln.folder / "model")
    assert kiln.run(TASK, "refresh=true").ran == NEW_WEIGHTS
    cached = tmp_path / "hf" / "hub" / "models--acme--tiny"
    assert not [file for file in cached.rglob("*") if file.is_symlink()]
    assert (cached / "snapshots" / commit / UNET_WEIGHTS).read_bytes() == kiln.unet.read_bytes()

    # Only the snapshot is left to say what the repository holds.
    kiln.env["HF_HUB_OFFLINE"] = 1
    shutil.rmtree(tmp_path / "cache" / "v1" / "hub")
    shutil.rmtree(cached / "trees")
    assert kiln.run(TASK).ran == []
    kiln.run("clean", TASK)
    assert (cached / "snapshots" / commit / UNET_WEIGHTS).read_bytes() == kiln.unet.read_bytes()

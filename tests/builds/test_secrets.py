"""No message, log or file shows the user, password, query or fragment of a URL."""

import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import modelkiln
from modelkiln import KilnError
from modelkiln.builder.caches.storage import Storage
from modelkiln.builder.cluster.client import Cluster
from modelkiln.config.settings import ClusterSettings

SECRET = "hunter2"
URLS = {
    f"http://host/x?token={SECRET}": "http://host/x",
    f"http://host:81/c?user=me@corp&sig={SECRET}": "http://host:81/c",
    f"http://host/c#me@{SECRET}": "http://host/c",
    f"http://host/x?a=1,{SECRET}:0.5@unet": "http://host/x",
    f"https://{SECRET}@host/x": "https://host/x",
    f"sftp://me:a,{SECRET}/@@host/x": "sftp://host/x",
    f"sftp://me:{SECRET}?@host/x": "sftp://…",
    f"http://me:{SECRET}@host/c?user=me@corp&sig={SECRET}": "http://…",
    f"simplecache::s3://key:{SECRET}@bucket/x": "simplecache::s3://bucket/x",
    f"http://me:{SECRET}{'x' * 500}@host/x?{'y' * 500}{SECRET}": "http://host/x",
}


def test_the_python_api_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = next(iter(URLS))
    for call in (partial(modelkiln.load, "unet_fp16", bundle=url), partial(modelkiln.build, "unet_fp16", loras=url)):
        with pytest.raises(KilnError, match="host/x") as caught:
            call()
        assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("address", [f"ray://me:{SECRET}@127.0.0.1:1", f"127.0.0.1:1?token={SECRET}"])
def test_ray_is_never_given_a_secret_to_log(address):
    with pytest.raises(KilnError, match="RAY_AUTH_TOKEN") as caught:
        Cluster(ClusterSettings(address, 1), may_remember=False)
    assert SECRET not in str(caught.value)


def test_a_signed_url_keeps_its_query_for_the_server(tmp_path):
    pytest.importorskip("aiohttp")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    (tmp_path / "kiln").mkdir()
    (tmp_path / "kiln" / "entry").write_text("stored")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        storage = Storage(f"http://127.0.0.1:{server.server_port}/kiln?sig={SECRET}", 30)
        has_come = storage.download("entry", tmp_path / "copy", 100)
        server.shutdown()
    assert asked == [f"/kiln/entry?sig={SECRET}"]
    assert has_come and (tmp_path / "copy").read_text() == "stored"


@pytest.mark.slow
def test_no_command_shows_or_stores_a_secret(empty):
    url = f"http://me:{SECRET}@127.0.0.1:1/x"
    signed = f"http://127.0.0.1:1/c?user=me@corp&sig={SECRET}"
    for words in (
        ["doctor", f"cache={signed}"],
        ["gc", "--shared", f"cache={signed}"],
        ["init", url],
        ["init", signed],
        ["init", f"vae={signed}"],
        ["inspect", "unet_fp16", f"loras={signed}"],
        ["list", f"config={signed}"],
        ["graph", "-o", url],
        [url],
    ):
        result = empty.attempt(*words)
        assert SECRET not in result.out + result.err, words
        assert result.code != 0 or words[0] == "gc", words
    assert not [file for file in empty.folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]

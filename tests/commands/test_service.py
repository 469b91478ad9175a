"""The example service, on a miniature's bundle, as its clients and its operator meet it."""

import base64
import contextlib
import http.client
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from PIL import Image
from safetensors.torch import save_file

from support import reference
from support.adapters import in_blocks, kohya, pairs
from support.workspace import EXAMPLES, Workspace, flip_last_byte

pytestmark = pytest.mark.slow
COMMON = {"prompt": "the lighthouse", "seed": 7, "steps": 1, "width": 64, "height": 32}
SETTINGS = """source = '{}'\nbackend = 'onnxruntime'\nruntime_weights = true\nsizes = ['64x32']\nengines_only = true
[models.alice]\nsource = '{}'\nunet = '{}'\n"""


@pytest.fixture(scope="module")
def made(made_once, pipeline):
    """Has two LoRAs, a bundle, and a later bundle that has other engines and another weight for Alice."""

    def write(folder):
        for seed, name in enumerate(("ink", "paper")):
            layers = pairs(reference.load(pipeline("sd2") / "unet"), in_blocks, seed=seed)
            save_file(kohya("lora_unet_", layers), folder / f"{name}.safetensors")
        for name, seed, more in (("first", 1, []), ("later", 0, ["opset=19"])):
            kiln = Workspace(folder)
            kiln.settings(SETTINGS.format(pipeline("sd2"), pipeline("sd2"), pipeline("sd2", seed) / "unet"))
            kiln.run("bundle", "include=alice", f"out={name}", *more)

    return made_once("service", write)


@contextlib.contextmanager
def serving(made, folder, *options):
    shutil.copytree(made / "first", folder / "served")
    for name in ("loras", "tmp"):
        (folder / name).mkdir()
    shutil.copy(made / "ink.safetensors", folder / "loras")
    command = [sys.executable, EXAMPLES / "service" / "serve.py", folder / "served", "--loras", folder / "loras"]
    command += ["--sizes", "64x32", "--port", "0", *options]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | {"TMPDIR": str(folder / "tmp")}
        ) as process,
    ):
        try:
            port = int(process.stdout.readline().rpartition(":")[2])

            def send(body, method="POST", path="/"):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
                    connection.request(method, path, json.dumps(COMMON | body) if isinstance(body, dict) else body)
                    response = connection.getresponse()
                    return response.status, response.read()

            yield SimpleNamespace(send=send, port=port, process=process, folder=folder)
        finally:
            process.kill()


def picture(server, **asked):
    status, body = server.send(asked)
    assert status == 200, body
    return body


def health(server):
    status, body = server.send(None, "GET", "/health")
    return status, json.loads(body)["status"]


ODD_BODIES = [b"", b"{", b"[]", b"null", b"\xff\xfe{\x00}\x00", b"[" * 50_000, b" " * 200_000, b'{"prompt": "\\ud800"}']
ODD_BODIES += [b'{"seed": 1e999}', b'{"steps": NaN}', b'{"seed": ' + b"9" * 5000 + b"}"]
REFUSED = [
    {"steps": "2"},
    {"steps": True},
    {"steps": 0},
    {"seed": -1},
    {"width": 8},
    {"colour": "red"},
    {"lora": "oil"},
]
REFUSED += [{"lora": "../first/ink"}, {"lora": "in*"}, {"lora": "\0"}, {"model": "alic"}, {"prompt": "long " * 500}]


def _check_that_every_fault_gets_an_answer_that_gives_nothing_away(server):
    for body in (*ODD_BODIES, *REFUSED):
        status, answer = server.send(body)
        assert status == 400, (body, answer)
        assert not any(secret in answer.decode().replace("../first/ink", "") for secret in ("alice", "ink", "served"))
    assert server.send(b"\xef\xbb\xbf" + json.dumps(COMMON).encode()) == (200, picture(server))


def _check_that_a_burst_is_answered_in_full(server):
    asked = [{}, {"lora": "ink"}, {"model": "alice"}]
    expected = [picture(server, **one) for one in asked]
    assert len(set(expected)) == 3
    with ThreadPoolExecutor(48) as clients:
        assert list(clients.map(server.send, asked * 16)) == [(200, body) for body in expected * 16]


def _check_openais_client(server):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused", max_retries=0)
    extra = {"seed": 7, "steps": 1, "lora": "ink"}
    result = client.images.generate(prompt=COMMON["prompt"], model="alice", n=2, size="64x32", extra_body=extra)
    expected = [picture(server, model="alice", lora="ink", seed=seed) for seed in (7, 8)]
    assert [base64.b64decode(image.b64_json) for image in result.data] == expected
    unseeded = [client.images.generate(prompt="a", extra_body={"steps": 1}).data[0].b64_json for _ in range(2)]
    assert unseeded[0] != unseeded[1]
    assert Image.open(io.BytesIO(base64.b64decode(unseeded[0]))).size == (64, 32)
    for arguments, words in (({"model": "bob"}, "no model 'bob'"), ({"response_format": "url"}, "b64_json")):
        with pytest.raises(openai.BadRequestError, match=words):
            client.images.generate(prompt="a", **arguments)


def _check_that_loras_are_followed(server, made):
    loras, ink, plain = server.folder / "loras", picture(server, lora="ink"), picture(server)
    shutil.copy(made / "paper.safetensors", loras)
    paper = picture(server, lora="paper")
    assert picture(server, lora="ink") == ink != paper
    shutil.copy2(made / "paper.safetensors", loras / "ink.safetensors")
    assert picture(server, lora="ink") == paper
    os.truncate(loras / "ink.safetensors", 100)
    assert server.send({"lora": "ink"}) == (503, b"That model or LoRA cannot be loaded now.\n")
    (loras / "ink.safetensors").unlink()
    assert server.send({"lora": "ink"})[0] == 400
    assert picture(server) == plain


def _check_that_a_bundle_may_be_copied_over_it(server, made):
    served, plain, alice = server.folder / "served", picture(server), picture(server, model="alice")
    shutil.copytree(made / "later", served, dirs_exist_ok=True)
    flip_last_byte(engine := next(served.glob("unet/*/*.onnx")))
    status, answer = server.send({"lora": "paper"})
    assert (status, health(server), b"served" in answer) == (503, (503, "down"), False)
    assert f"In {served}, unet/" in (server.folder / "log").read_text()
    flip_last_byte(engine)
    assert health(server) == (200, "ok")
    assert picture(server, model="alice") == picture(server) == plain != alice
    shutil.copytree(made / "first", served, dirs_exist_ok=True)
    assert picture(server, model="alice") == alice


def test_a_day_of_the_service(made, tmp_path):
    """One server goes through it all, as starting one takes longer than any of the checks."""
    with serving(made, tmp_path) as server:
        assert health(server) == (200, "ok")
        _check_that_every_fault_gets_an_answer_that_gives_nothing_away(server)
        _check_that_a_burst_is_answered_in_full(server)
        _check_openais_client(server)
        _check_that_loras_are_followed(server, made)
        _check_that_a_bundle_may_be_copied_over_it(server, made)
        picture(server, lora="paper")
        assert len(list((tmp_path / "tmp").rglob("*.safetensors"))) == 1
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(60)
        assert list((tmp_path / "tmp").rglob("*.safetensors")) == []


def test_a_full_queue_turns_requests_away_and_the_health_check_does_not_wait(made, tmp_path):
    with serving(made, tmp_path, "--queue", "2") as server, ThreadPoolExecutor(8) as clients:
        answers = [clients.submit(server.send, {"steps": 100}) for _ in range(8)]
        while sum(answer.done() for answer in answers) < 6:
            assert health(server) == (200, "ok")
        assert sorted(answer.result()[0] for answer in answers) == [200] * 2 + [503] * 6

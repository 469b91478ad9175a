"""The walkthrough of docs/serving.md goes from a checkpoint to a service, whose clients each get their own picture."""

import http.client
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

import reference
from adapters import in_blocks, kohya, pairs
from drawing import assert_same_picture, drawn, theirs
from reference import psnr
from workspace import CHECKOUT


def post(port, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", "/", json.dumps(body))
    with connection.getresponse() as response:
        return response.status, response.read()


@pytest.mark.slow
def test_two_clients_at_once_with_different_loras(empty, pipeline):
    shutil.copytree(CHECKOUT / "examples" / "service", empty.folder, dirs_exist_ok=True)
    (loras := empty.folder / "loras").mkdir()
    for seed, name in enumerate(("ink", "paper")):
        layers = pairs(reference.load(pipeline("sd2") / "unet"), in_blocks, seed=seed)
        save_file(kohya("lora_unet_", layers), loras / f"{name}.safetensors")
    for seed, name in enumerate(("my-model", "tuned")):
        shutil.copytree(pipeline("sd2", seed), empty.folder / name)
    with (empty.folder / "modelkiln.toml").open("a") as settings:
        settings.write("source = 'my-model'\n[models.alice]\nunet = 'tuned/unet'\nsource = 'my-model'\n")
    empty.run("-n", "2", "bundle", "include=alice", "backend=onnxruntime", "sizes=96x64,64x96")
    for name in ("my-model", "tuned", "artifacts"):
        shutil.rmtree(empty.folder / name)
    (empty.folder / "modelkiln.toml").unlink()
    shipped = [file for file in (empty.folder / "served").rglob("*") if file.is_file()]
    assert [file for file in shipped if str(empty.folder).encode() in file.read_bytes()] == []

    def expected(lora="", model="", **size):
        pipe = theirs(pipeline("sd2"), **{"unet": reference.load(pipeline("sd2", 1) / "unet")} if model else {})
        if lora:
            pipe.load_lora_weights(loras / f"{lora}.safetensors")
        return drawn(pipe, "the lighthouse", **size)[0]

    asked = [{"lora": "ink"}, {"lora": "paper"}, {"model": "alice", "lora": "ink"}, {"width": 64, "height": 96}]
    common = {"prompt": "the lighthouse", "seed": 7, "steps": 3, "width": 96, "height": 64}
    command = [sys.executable, "serve.py", "served", "--loras", "loras", "--sizes", "96x64,64x96", "--port", "0"]
    with subprocess.Popen(command, cwd=empty.folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            pictures, port = [expected(**each) for each in asked], int(server.stdout.readline().rpartition(":")[2])
            with ThreadPoolExecutor(len(asked)) as clients:
                answers = list(clients.map(lambda each: post(port, common | each), asked * 3))
            refusals = [post(port, common | each) for each in ({"lora": "oil"}, {"model": "bob"}, {"steps": "2"})]
        finally:
            server.kill()
    assert psnr(*pictures[:2]) < 35
    for (status, body), picture in zip(answers, pictures * 3, strict=True):
        assert status == 200, body
        assert_same_picture(np.array(Image.open(io.BytesIO(body))), picture)
    for (status, body), words in zip(refusals, ("no LoRA 'oil'", "no model 'bob'", "Send an object"), strict=True):
        assert (status, words in body.decode()) == (400, True)

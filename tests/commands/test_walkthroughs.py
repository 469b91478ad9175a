"""The walkthroughs work with the manual's own settings and commands, at a small size."""

import http.client
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

import modelkiln
from modelkiln.config.load import load_project
from support import miniatures, reference
from support.adapters import in_blocks, kohya, pairs
from support.drawing import assert_same_picture, drawn, theirs
from support.manual import walkthrough
from support.matching import TOLERANCE, error_against_pytorch
from support.processes import Watch
from support.reference import psnr
from support.workspace import CHAIN, CHECKOUT, EXAMPLES, TASK, Workspace, set_value

pytestmark = pytest.mark.slow
SMALL = 'backend = "onnxruntime"\nprecision = "fp16"\nheight = 64\nwidth = 64\n'


@pytest.fixture
def start(empty, pipeline):
    """Gives the project the files that the page names, and returns a walkthrough's settings and commands."""
    shutil.copytree(pipeline("sd2"), empty.folder / "my-model")
    shutil.copytree(pipeline("sd2", 1) / "unet", empty.folder / "customers" / "alice" / "unet")
    return lambda heading: walkthrough(CHECKOUT / "docs" / "walkthroughs.md", heading)


def write_lora(file, source, seed):
    save_file(kohya("lora_unet_", pairs(reference.load(source / "unet"), in_blocks, seed=seed)), file)


def test_following_a_training_run(empty, start, pipeline, monkeypatch):
    def save(step, value):
        saved = shutil.copytree(pipeline("sd2", 1) / "unet", empty.folder / "saving" / "unet")
        set_value(miniatures.weights_file(saved), "conv_in.bias", value)
        empty.unet = miniatures.weights_file(saved.parent.rename(empty.folder / "run" / f"checkpoint-{step}") / "unet")

    settings, (watching, verifying) = start("Follow a training run")
    empty.settings(SMALL + settings)
    (empty.folder / "run").mkdir()
    assert watching == ["watch", TASK]
    with Watch(empty) as watch:
        assert watch.until("Waiting") == []
        save(500, 0.5)
        assert watch.until("Up to date") == CHAIN
        save(1000, float("nan"))
        watch.until("The build failed")
        save(1500, 5)
        assert watch.until("Up to date") == ["checkpoint:unet", "export:unet_fp16"]
    assert "engine: passed" in empty.run(*verifying).out
    monkeypatch.chdir(empty.folder)
    assert error_against_pytorch(modelkiln.load("unet_fp16", build=False), empty) < TOLERANCE["fp16"]


def test_keeping_a_fleet(empty, start, pipeline):
    settings, (build_all, plan, build_one, check, collect) = start("Keep a fleet of fine-tunes and LoRAs")
    empty.settings(SMALL + settings)
    write_lora(lora := empty.folder / "customers" / "bob.safetensors", pipeline("sd2"), 0)
    empty.run(*build_all)
    engines = [next(empty.artifact("unet_fp16", model).glob("*/*.onnx")) for model in ("default", "alice", "bob")]
    assert len({engine.read_bytes() for engine in engines}) == 1
    assert len({(engine.parents[1] / "weights.pb").read_bytes() for engine in engines}) == 3

    write_lora(lora, pipeline("sd2"), 1)
    assert "1 task would run" in empty.run(*plan).out
    assert empty.attempt(*check).code == 1
    assert empty.run(*build_one).ran == ["export:bob/unet_fp16"]
    empty.settings(SMALL + re.sub(r"\[models.alice\].*?\n\n", "", settings, flags=re.DOTALL))
    empty.run(*collect)
    assert sorted(each.name for each in (empty.folder / "artifacts").iterdir()) == ["bob", "default"]
    assert empty.run(*check).out.startswith("Nothing to do")


def post(port, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", "/", json.dumps(body))
    with connection.getresponse() as response:
        return response.status, response.read()


def test_a_server_gives_clients_at_once_their_own_pictures(empty, start, pipeline):
    settings, (bundling, serving) = start("Ship to a server")
    shutil.copytree(EXAMPLES / "service", empty.folder, dirs_exist_ok=True)
    assert load_project(empty.folder, {}).models["default"].bundle.out == empty.folder / "served"
    empty.settings(settings)
    (loras := empty.folder / "loras").mkdir()
    for seed, name in enumerate(("ink", "paper")):
        write_lora(loras / f"{name}.safetensors", pipeline("sd2"), seed)
    empty.run(*bundling, "backend=onnxruntime", "sizes=96x64,64x96")
    for name in ("my-model", "customers", "artifacts"):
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
    command = [sys.executable, *serving, "--sizes", "96x64,64x96", "--port", "0"]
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


@pytest.mark.backend("tensorrt-rtx")
def test_a_release_goes_from_ci_through_two_targets_to_a_server_and_is_rolled_back(empty, start, pipeline, tmp_path):
    def release(number):
        ran = [empty.run(*command).ran for command in (for_gpu, for_cpu)]
        for folder in ("for-gpu", "for-cpu"):
            shutil.copytree(empty.folder / folder, server.folder / folder)
        server.run(*(word.replace("/1", f"/{number}") for word in merge))
        for folder in ("for-gpu", "for-cpu"):
            shutil.rmtree(server.folder / folder)
        report = server.run(*(word.replace("/1", f"/{number}") for word in verify)).out
        assert (report.count("onnxruntime-cpu"), report.endswith("8 checks passed\n")) == (8, True)
        subprocess.run(shlex.split(switch.replace("/1", f"/{number}")), cwd=server.folder, check=True)
        (own := theirs(pipeline("sd2"))).load_lora_weights(lora)
        return ran, drawn(own, "the lighthouse", height=64, width=64)

    def bobs_picture():
        pipe.set_weights("bob")
        return drawn(pipe, "the lighthouse", height=64, width=64)

    settings, (for_gpu, for_cpu, merge, inspect, verify) = start("Release to a mixed fleet")
    switch, back = re.findall(r"^ {7}(ln .*)", (CHECKOUT / "docs" / "walkthroughs.md").read_text(), re.MULTILINE)
    (server := Workspace(tmp_path / "server")).folder.mkdir()
    # In fp32 a picture can be held to diffusers' own.
    empty.settings("height = 64\nwidth = 64\n" + settings.replace("fp16", "fp32"))
    write_lora(lora := empty.folder / "customers" / "bob.safetensors", pipeline("sd2"), 0)
    _, first = release(1)
    assert all(words in server.run(*inspect).out for words in ("tensorrt-rtx-sm89", "customers/bob.safetensors"))
    assert "cannot run here" in server.refusal(*verify, "target=L40S")
    pipe = modelkiln.pipeline(bundle=server.folder / "served")
    assert_same_picture(bobs_picture(), first)

    write_lora(lora, pipeline("sd2"), 1)
    ran, second = release(2)
    assert ran == [["include:bob", "bundle"]] * 2
    assert psnr(first, second) < 35
    assert_same_picture(bobs_picture(), second)
    subprocess.run(shlex.split(back), cwd=server.folder, check=True)
    assert_same_picture(bobs_picture(), first)

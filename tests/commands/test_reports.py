"""list's table and filter, plan, inspect, graph and doctor."""

import html.parser
import itertools
import json
import re
import shutil
import subprocess

import pytest
import torch

from support.workspace import CHAIN, ENGINE, NEW_WEIGHTS, SMALL_MXR, TASK, files, manifest, set_value, write_script

LONG = "a model whose name goes on and on and on and on"


def rows(result):
    return [line.split()[0] for line in result.out.splitlines() if ":" in line.split(" ")[0]]


@pytest.fixture
def several(kiln, pipeline):
    kiln.settings(
        f"source = 'model'\nbackend = 'onnxruntime'\n[models.'{LONG}']\nsource = 'model'\n"
        f"[models.anime]\nsource = '{pipeline('sd1')}'\ncontrolnet = '{pipeline('sd1') / 'controlnet'}'\n"
    )
    return kiln


def test_several_models_fit_in_80_columns(several):
    result = several.run("list")
    assert max(map(len, result.out.splitlines())) <= 80
    assert {TASK, "compile:anime/unet_controlled_fp32"} <= set(rows(result))
    assert "compile:anime/unet_bf16" not in rows(result)
    assert "compile:anime/unet_bf16" in rows(several.run("list", "*"))


def test_filters(several):
    assert rows(several.run("list", "anime", "VAE", "fp16")) == [
        f"compile:anime/vae_{x}coder_fp16" for x in ("de", "en")
    ]
    set_value(several.unet, "conv_in.bias", 0.5)
    assert list(several.listing("stale")) == NEW_WEIGHTS
    assert "Did you mean 'anime'" in several.refusal("list", "amine")


@pytest.mark.backend("migraphx")
@pytest.mark.slow
def test_engines_for_other_settings_are_listed_with_their_own_state(kiln):
    kiln.run(TASK, *SMALL_MXR)
    assert re.search(r"\n  migraphx-ref b2_h64_w64_l77_fp16 +fresh .* MB\n", kiln.run("list").out)
    set_value(kiln.unet, "conv_in.bias", 0.5)
    kiln.run(TASK)
    (other,) = kiln.listing()[TASK]["other_engines"]
    assert (other["state"], other["reason"]) == ("stale", "weights changed")


def test_plan_foretells_a_run_and_changes_nothing(kiln):
    assert kiln.run("plan", TASK).out == "Nothing to do: 5 tasks fresh.\n"
    set_value(kiln.unet, "conv_in.bias", 0.5)
    before, weights = files(kiln.folder), kiln.artifact("unet_fp16") / "weights.pb"
    entries = json.loads(kiln.run("plan", "--json", TASK).out)
    assert entries[1]["bytes"] == weights.stat().st_size
    assert entries[1]["seconds"] == manifest(weights)["stats"]["seconds"]
    assert "3 tasks would run; 2 fresh." in kiln.run("plan", TASK).out
    assert files(kiln.folder) == before
    assert [entry["task"] for entry in entries] == kiln.run(TASK).ran


def test_plan_estimates_weights_that_have_no_layout_yet(kiln):
    entries = {entry["task"]: entry for entry in json.loads(kiln.run("plan", "--json", "export:unet_fp32").out)}
    assert entries["export:unet_fp32"]["bytes"] == pytest.approx(kiln.unet.stat().st_size, rel=0.05)
    assert entries["export:unet_fp32"]["seconds"] is None


def test_inspect_agrees_with_the_graph(kiln):
    import onnx

    graph = onnx.load(kiln.artifact("unet_fp16") / "model.opt.onnx", load_external_data=False).graph
    report = json.loads(kiln.run("inspect", "--json", "unet_fp16").out)
    assert report["nodes"]["optimized"] == sum(report["operators"].values()) == len(graph.node)
    assert list(report["inputs"]) == [value.name for value in graph.input]
    assert report["engines"][0]["key"] == manifest(kiln.artifact("unet_fp16") / ENGINE)["key"]
    text = kiln.run("inspect", "--weights", TASK).out
    assert re.search(r"timestep +float32 +\[batch\]", text)
    assert re.search(r"conv_in.weight +F16 +\[\d+, 4, 3, 3\]", text)
    assert str(kiln.unet.parent) in text


@pytest.mark.backend("tensorrt-rtx")
def test_inspect_gives_the_compilers_own_figures(kiln):
    kiln.run(TASK, *(rtx := ["backend=tensorrt-rtx", "target=sm89", "height=64", "width=64"]))
    engines = json.loads(kiln.run("inspect", "--json", "unet_fp16", *rtx).out)["engines"]
    (stats,) = (engine["stats"] for engine in engines if engine["stats"])
    assert set(stats) == {"kernels", "fused_attention", "activation_bytes"}
    assert f"{stats['kernels']} kernels" in kiln.run("inspect", "unet_fp16", *rtx).out


def test_inspect_works_when_the_source_is_gone(kiln):
    shutil.rmtree(kiln.folder / "model")
    assert re.search(r"compile +stale", kiln.run("inspect", "unet_fp16").out)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("inspect", "takes one artifact"),
        ("inspect unet_fp32", "has not been built"),
        ("inspect unet", "needs a precision"),
        ("inspect bundle", "not of one artifact"),
        ("plan compile:unte_fp16", "Did you mean"),
        ("plan compile:unet_bf16", "cannot run bf16"),
        ("graph -o graph.png", "names no format"),
        ("graph -o no/such/graph.dot", "No such file"),
        ("graph --format svg", "Choose from: mermaid, dot, html"),
        ("doctor now", "takes no 'now'"),
        ("gc now", "`gc` takes no 'now'"),
        ("gc --max-size 20", "with its unit"),
        ("watch compile:unte_fp16", "Did you mean"),
        ("watch --settle nan", "not a time"),
        ("init model", "already there"),
    ],
)
def test_bad_input(kiln, arguments, words):
    assert words in kiln.refusal(*arguments.split())


def test_mermaid_has_each_task_with_its_state(kiln):
    set_value(kiln.unet, "conv_in.bias", 0.5)
    text = kiln.run("graph", TASK).out
    nodes = {id: (name, state) for id, name, state in re.findall(r'(n\d+)\["(.*)<br>.*"\]:::(\w+)', text)}
    assert dict(nodes.values()) == {task: "stale" if task in NEW_WEIGHTS else "fresh" for task in CHAIN}
    edges = [(nodes[a][0], nodes[b][0]) for a, b in re.findall(r"(n\d+) --> (n\d+)", text)]
    assert edges == [(CHAIN[0], CHAIN[2]), *itertools.pairwise(CHAIN[1:])]


@pytest.mark.graphviz
def test_graphviz_reads_the_dot(kiln):
    odd = 'say "hi" \\ <b>'
    text = kiln.run("graph", "--format", "dot", TASK, f"source={odd}").out
    drawn = json.loads(subprocess.run(["dot", "-Tjson"], input=text, text=True, capture_output=True, check=True).stdout)
    assert [node["label"].partition("\\n")[0] for node in drawn["objects"]] == CHAIN
    assert 'say "hi"' in drawn["objects"][0]["tooltip"]


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_keeps_text_as_text(kiln):
    odd = '<script>"&amp;'
    (kiln.folder / "model").rename(kiln.folder / odd)
    kiln.run("graph", "-o", "graph.html", f"source={odd}")
    page = Page(kiln.folder / "graph.html")
    assert odd in page.text
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert [attributes["class"] for tag, attributes in page.tags if tag == "rect"].count("fresh") == len(CHAIN)


@pytest.mark.slow
def test_the_page_has_accuracy_and_the_picture_and_drops_the_accuracy_of_an_old_engine(kiln):
    small = ["height=64", "width=64", "precision=fp16"]
    kiln.run("-n", "2", "verify:unet_fp16", "sample", "prompt=a <cat>", "steps=1", *small)
    kiln.run("graph", "-o", "graph.html", *small)
    page = Page(kiln.folder / "graph.html")
    assert "engine passed: relative L2 error" in page.text
    (image,) = [attributes for tag, attributes in page.tags if tag == "img"]
    assert (image["alt"], image["src"][:27]) == ("a <cat>", "data:image/png;base64,iVBOR")
    set_value(kiln.unet, "conv_in.bias", 0.5)
    kiln.run(TASK)
    kiln.run("graph", "-o", "graph.html", *small)
    assert "passed" not in Page(kiln.folder / "graph.html").text


def test_doctor(kiln, tmp_path):
    write_script(tmp_path / "bin" / "nvidia-smi", "echo 'GPU-1, 9.0, NVIDIA H100'")
    kiln.env |= {"PATH": tmp_path / "bin", "MODELKILN_MIGRAPHX_DRIVER": "", "COLUMNS": 200}
    kiln.pretend_version("tensorrt", "10.9")
    text = (result := kiln.attempt("doctor")).out
    if not torch.cuda.is_available():
        assert result.code == 1
        assert re.search(r"torch +PROBLEM: torch \S+ (cannot use an|finds no) NVIDIA GPU", text)
    assert "NVIDIA H100, target=sm90" in text
    assert re.search(r"tensorrt +10.9, for target=sm90", text)
    assert "takes tensorrt (for the NVIDIA GPU)" in text
    assert re.search(r"migraphx +not installed. Install ROCm", text)
    kiln.settings("hieght = 1")
    result = kiln.attempt("doctor")
    assert (result.code, "Did you mean 'height'" in result.out) == (1, True)

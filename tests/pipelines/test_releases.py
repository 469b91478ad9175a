"""A bundle holds nothing that has failed `verify`, says what it was built from, and can be merged with another."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError, installed
from modelkiln.runtime import audit
from modelkiln.runtime.bundles import Bundle, Choice
from modelkiln.store import digests
from support import miniatures, reference
from support.adapters import pairs, spelt
from support.chains import SIZES, flux_inputs
from support.workspace import Workspace, files, flip_last_byte, set_value

pytestmark = pytest.mark.usefixtures("compiled_here")
SETTINGS = f"""transformer = 'customers/acme/transformer'\nbackend = 'onnxruntime'\nprecision = 'fp32'\nbatch = 1
engines_only = true\n{"".join(f"{axis} = {size}{chr(10)}" for axis, size in SIZES.items())}
[models.inked]\nloras = 'loras/ink.safetensors:0.5'\n"""
RUNTIME, RTX = {"runtime_weights": True}, {"backend": "tensorrt-rtx", "target": "sm89"}
ENGINE = "transformer/onnxruntime-cpu/model_fp32_rw.onnx"
rtx = pytest.mark.backend("tensorrt-rtx")


@pytest.fixture
def project(build, tmp_path, monkeypatch):
    """The working folder has a model of one transformer, and another that adds a LoRA. Gives the weights' file."""
    monkeypatch.chdir(tmp_path)
    folder = miniatures.write_part(tmp_path / "customers" / "acme" / "transformer", miniatures.FLUX_TRANSFORMER)
    Path("loras").mkdir()
    save_file(spelt("transformer.{}.lora_{}.weight", pairs(reference.load(folder))), "loras/ink.safetensors")
    Path("modelkiln.toml").write_text(SETTINGS)
    return miniatures.weights_file(folder)


def record(folder="served"):
    return json.loads(Path(folder, "bundle.json").read_text())


def fail_verify(task="verify:transformer_fp32", **settings):
    with pytest.raises(KilnError, match="does not match PyTorch"):
        modelkiln.build(task, tolerance=1e-12, **settings)


@pytest.mark.parametrize("settings", [{}, RUNTIME], ids=["embedded", "runtime"])
def test_what_has_failed_is_not_bundled_until_it_passes_or_changes(project, settings):
    modelkiln.build("bundle", out="served", **settings)
    before = record()
    assert before["components"]["transformer"]["verified"] == {}
    fail_verify(**settings)
    with pytest.raises(KilnError, match=r"transformer_fp32 of model 'default' has failed `verify`.*relative L2"):
        modelkiln.build("bundle", out="served", **settings)
    assert record() == before
    modelkiln.build("verify:transformer_fp32", **settings)
    modelkiln.build("bundle", out="served", **settings)
    (verdict,) = record()["components"]["transformer"]["verified"].values()
    assert [verdict[check]["result"] for check in ("onnx", "engine")] == ["passed", "passed"]
    set_value(project, "proj_out.bias", 3)
    modelkiln.build("bundle", out="served", **settings)
    assert record()["components"]["transformer"]["verified"] == {}


@rtx
def test_compiling_again_does_not_clear_a_graph_that_has_failed(project):
    fail_verify(**RTX)
    plan, *_ = modelkiln.build("transformer_fp32", **RTX)
    plan.unlink()
    with pytest.raises(KilnError, match="has failed `verify`"):
        modelkiln.build("bundle", out="served", **RTX)


def test_verified_runs_verify_for_every_model_and_an_included_one_can_stop_it(build, project):
    settings = RUNTIME | {"out": "served", "include": "inked"}
    fail_verify("verify:inked/transformer_fp32", **RUNTIME)
    with pytest.raises(KilnError, match="of model 'inked' has failed"):
        build("bundle", **settings)
    build("bundle", verified=True, **settings)
    assert build.ran[-3:] == ["verify:transformer_fp32", "include:inked", "bundle"]
    for holder in (record(), record()["models"]["inked"]):
        assert holder["components"]["transformer"]["verified"][ENGINE]["engine"]["result"] == "passed"
    with pytest.raises(KilnError, match="does not match PyTorch"):
        build("bundle", verified=True, tolerance=1e-12, **settings)


def test_a_bundle_and_its_engines_say_what_they_were_built_from(build, project, tmp_path):
    build("bundle", out="served", include="inked", **RUNTIME)
    report = audit.of_bundle(Path("served"))
    own, inked = report["components"]["transformer"], report["models"]["inked"]["transformer"]["weights"]
    assert own["weights"]["sources"] == inked["sources"] == [{"source": "customers/acme/transformer"}]
    lora = {
        "source": "loras/ink.safetensors",
        "scale": 0.5,
        "digest": digests.read_whole(Path("loras/ink.safetensors")),
    }
    assert (own["weights"]["loras"], inked["loras"]) == ([], [lora])
    assert own["weights"]["checkpoint_digest"] == inked["checkpoint_digest"] != inked["digest"]
    versions, settings = (own["engines"][ENGINE][field] for field in ("versions", "settings"))
    assert versions.items() >= installed.versions("modelkiln", "torch", "diffusers", "onnx", "onnxruntime").items()
    assert settings.items() >= {"precision": "fp32", "opset": 18, "target": "cpu", "runtime_weights": True}.items()
    assert report["modelkiln"] == versions["modelkiln"]
    assert audit.of_engine(Path("served", ENGINE))["weights"] == own["weights"]
    assert not [name for name in files(Path("served")) if str(tmp_path).encode() in Path("served", name).read_bytes()]
    flip_last_byte(Path("served", ENGINE))
    with pytest.raises(KilnError, match="was changed after it was built, so its manifest does not describe it"):
        audit.of_engine(Path("served", ENGINE))


def test_a_source_outside_the_project_is_named_by_its_last_folders_and_a_cache_lends_no_name(project, tmp_path):
    outside = shutil.copytree(project.parent, tmp_path.with_name(f"{tmp_path.name}-data") / "zeta" / "transformer")
    Path("modelkiln.toml").write_text(f"{SETTINGS}[models.zeta]\ntransformer = '{outside}'\n")
    first, second = (modelkiln.build(name)[0] for name in ("transformer_fp32", "zeta/transformer_fp32"))
    assert first.read_bytes() == second.read_bytes()
    names = [audit.of_engine(engine)["weights"]["sources"] for engine in (first, second)]
    assert names == [[{"source": "customers/acme/transformer"}], [{"source": "zeta/transformer"}]]


@pytest.mark.slow
def test_inspect_takes_paths_with_no_project_and_shows_the_lora_that_is_in_an_engine(project, tmp_path):
    kiln = Workspace(tmp_path)
    kiln.run("bundle", "out=served", "include=inked", "runtime_weights=true")
    engine = modelkiln.build("inked/transformer_fp32")[0]
    Path("modelkiln.toml").write_text(SETTINGS.replace(":0.5", ":0.9"))
    for stage in ("checkpoint:inked/transformer", "export:inked/transformer_fp32"):
        kiln.run(stage)
        shown = json.loads(kiln.run("inspect", "--json", "inked/transformer_fp32").out)["provenance"]
        assert shown["LoRAs"] == ["loras/ink.safetensors × 0.5"]
    assert "served/transformer is no bundle's folder" in kiln.refusal("inspect", "served/transformer")
    assert "× 0.9" not in kiln.run("inspect", "inked/transformer_fp32").out
    Path("modelkiln.toml").write_text("not = [settings")
    text = kiln.run("inspect", "../served", cwd=tmp_path / "loras").out
    assert all(words in text for words in ("customers/acme/transformer", "The model inked", "ink.safetensors × 0.5"))
    assert json.loads(kiln.run("inspect", "--json", "served").out) == audit.of_bundle(Path("served"))
    assert "ink.safetensors × 0.5" in kiln.run("inspect", str(engine)).out
    assert "is no engine" in kiln.refusal("inspect", "loras/ink.safetensors")
    assert "target cannot apply" in kiln.refusal("inspect", "served", "target=sm89")


@pytest.fixture
def runners(build, project):
    """Two machines have each bundled both models for their own target."""
    build("bundle", out="gpu", include="inked", cuda_graphs=True, **RUNTIME, **RTX)
    shutil.rmtree("artifacts")
    build("bundle", out="cpu", include="inked", verified=True, split="blocks", weights_memory_gb=1)


@rtx
def test_a_merge_has_every_engine_and_one_copy_of_the_weights(build, runners):
    expected = [modelkiln.load(name, bundle="cpu")(**flux_inputs()) for name in ("transformer", "inked/transformer")]
    for folder in ("customers", "loras", "artifacts"):
        shutil.rmtree(folder)
    Path("modelkiln.toml").unlink()
    build("bundle", merge="gpu,cpu", out="served")
    assert build.ran == ["bundle"]
    assert set(files(Path("served"))) == {*files(Path("gpu")), *files(Path("cpu"))}
    entry, bundle = record()["components"]["transformer"], Bundle(Path("served"))
    assert [path.split("/")[1] for path in entry["engines"]] == ["tensorrt-rtx-sm89", "onnxruntime-cpu"]
    assert list(entry["verified"]) == entry["engines"][1:]
    options = [bundle.run_options("transformer", path, Choice()) for path in entry["engines"]]
    assert options == [{"cuda_graphs": True}, {"weights_memory_gb": 1}]
    for name, results in zip(("transformer", "inked/transformer"), expected, strict=True):
        assert reference.worst_error(modelkiln.load(name, bundle="served")(**flux_inputs()), results) == 0
    engine = modelkiln.load("transformer", bundle="served")
    engine.set_weights("inked", bundle="served")
    assert reference.worst_error(engine(**flux_inputs()), expected[1]) == 0
    build("bundle", merge="gpu,cpu", out="served")
    assert build.ran == []
    build("bundle", merge=["served", "cpu"], out="again")
    assert record("again") == record()


@rtx
@pytest.mark.slow
def test_a_merge_of_bundles_that_differ_is_refused_with_the_difference(build, runners, project):
    def refused(words, merge="gpu,other", **settings):
        with pytest.raises(KilnError, match=words):
            build("bundle", merge=merge, **{"out": "served"} | settings)
        assert not Path("served", "bundle.json").exists()

    for words, settings in {
        "another precision of transformer. Set `precision`": {"precision": "fp16"},
        "other sizes of transformer": {"height": 64},
        "only one of them has 'inked'": {"include": "default"},
        "another graph of transformer": {"opset": 19},
    }.items():
        build("bundle", out="other", **RUNTIME | {"include": "inked"} | settings)
        refused(words)
    Path("modelkiln.toml").write_text(SETTINGS.replace(":0.5", ":0.9"))
    build("bundle", out="other", include="inked", **RUNTIME)
    refused("other weights for transformer in 'inked'")
    refused("gpu has not been verified", "gpu,cpu", verified=True)
    refused("overlaps", "gpu,cpu", out="cpu")
    refused("target cannot apply", "gpu,cpu", target="sm89")
    refused("two bundles or more", "gpu")
    refused("absent is not a whole bundle", "gpu,absent")
    flip_last_byte(next(Path("cpu").glob("transformer/*/*.zip")))
    refused("was changed after it was built", "gpu,cpu")


@pytest.mark.slow
def test_a_command_that_names_both_verifies_before_it_bundles(project, tmp_path):
    kiln, words = Workspace(tmp_path), ["-n", "2", "bundle", "verify:transformer_fp32", "out=served"]
    assert kiln.attempt("--continue", *words, "tolerance=1e-12").code
    assert not Path("served", "bundle.json").exists()
    assert kiln.run(*words).ran == ["verify:transformer_fp32", "bundle"]
    assert record()["components"]["transformer"]["verified"]

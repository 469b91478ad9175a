"""A server finds out from a bundle alone whether its engines are right."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.checking import answers, compare
from modelkiln.models import examples
from modelkiln.store import digests
from support import any_pipelines, miniatures, reference
from support.adapters import pairs, spelt
from support.workspace import Workspace, edit_json, files, flip_last_byte, manifest

pytestmark = pytest.mark.usefixtures("in_the_project")
SETTINGS = """transformer = 'base'\nbackend = 'onnxruntime'\nprecision = 'fp32'\nbatch = 1\nsequence_length = 8
engines_only = true\nverified = true\nout = 'served'\nsizes = ['48x32', '160x160']\n"""
CUSTOMERS = """runtime_weights = true\ninclude = ['*']\n[models.ann]\nloras = 'ann.safetensors:0.001'
[models.bob]\nloras = 'bob.safetensors:0.001'\n[models.tuned]\ntransformer = 'tuned'\n"""
SERVED = Path("served")


@pytest.fixture
def project():
    for seed, name in enumerate(("base", "tuned")):
        miniatures.write_part(Path(name).absolute(), miniatures.FLUX_TRANSFORMER, seed)
    for seed, name in enumerate(("ann", "bob")):
        layers = pairs(reference.load(Path("base")), seed=seed)
        save_file(spelt("transformer.{}.lora_{}.weight", layers), f"{name}.safetensors")
    Path("modelkiln.toml").write_text(SETTINGS)


def with_customers():
    Path("modelkiln.toml").write_text(SETTINGS + CUSTOMERS)


def reseal(folder):
    """Makes every manifest agree with the files, as after a fault in a compiler or in modelkiln itself."""
    for path in sorted(folder.rglob("*.manifest.json"), key=lambda path: -len(path.parts)):
        outputs = {name: path.parent / name for name in json.loads(path.read_text())["outputs"]}
        sealed = {
            name: {"size": own.stat().st_size, "digest": digests.read_whole(own)} for name, own in outputs.items()
        }
        edit_json(path, outputs=sealed)


def test_every_size_and_customer_passes_with_nothing_but_the_bundle(build, project):
    with_customers()
    build("bundle")
    assert not list(Path("artifacts").glob("[ab]*/*/weights.pb"))
    for folder in ("base", "tuned", "artifacts"):
        shutil.rmtree(folder)
    found = modelkiln.verify(bundle=SERVED)
    assert [(check.model, check.passed) for check in found] == [
        (name, True) for name in ("default", "ann", "bob", "tuned")
    ]
    assert max(check.error for check in found) < 1e-5
    carried = [SERVED / name for name in files(SERVED) if "answers" in name]
    assert (len(carried), sum(path.stat().st_size for path in carried) < 100_000) == (5, True)
    assert {len(json.loads(path.read_text())["calls"]) for path in carried} == {2}
    for name, models in {"bob": ["bob"], "ann/transformer_fp32": ["ann"], "default/transformer": ["default"]}.items():
        assert [check.model for check in modelkiln.verify(name, bundle=SERVED)] == models
    with pytest.raises(KilnError, match=r"no model or network 'bobb'\. Did you mean 'bob'"):
        modelkiln.verify("bobb", bundle=SERVED)


def test_each_engine_of_several_sizes_is_run(build, project, sized_engines):
    build("bundle")
    assert len({check.engine for check in modelkiln.verify(bundle=SERVED)}) == 2
    first, second = (Path(f"{check.engine}.data") for check in modelkiln.verify(bundle=SERVED))
    (SERVED / second).write_bytes(bytes((SERVED / first).stat().st_size))
    reseal(SERVED)
    with pytest.raises(KilnError, match="1 of 2 checks failed"):
        modelkiln.verify(bundle=SERVED)


def test_a_swapped_engine_fails_by_its_digest_or_else_by_its_numbers(build, project):
    build("bundle", transformer="tuned", out="other")
    build("bundle")
    (data,) = SERVED.glob("transformer/*/*.data")
    shutil.copy(Path("other", *data.parts[1:]), data)
    with pytest.raises(KilnError, match="was changed after it was built"):
        modelkiln.verify(bundle=SERVED)
    reseal(SERVED)
    with pytest.raises(KilnError, match=r"do not serve this bundle here.*failed \(relative L2 error 1\.\de\+00"):
        modelkiln.verify(bundle=SERVED)


def test_swapped_customers_fail_though_their_loras_do_less_than_the_tolerance(build, project):
    with_customers()
    build("bundle", tolerance=0.05)
    ann, bob = (SERVED / "models" / name / "transformer" / "difference.safetensors" for name in ("ann", "bob"))
    shutil.copy(bob, ann)
    reseal(SERVED)
    with pytest.raises(
        KilnError, match=r"1 of 4 checks failed.*ann, .*answers as the model 'bob' should; .* error \S+e-0[34]"
    ):
        modelkiln.verify(bundle=SERVED)


def test_an_engine_with_no_answers_fails_and_so_does_a_damaged_file(build, project):
    build("bundle", verified=False)
    with pytest.raises(KilnError, match=r"has no answers for it\. Bundle it with verified=true"):
        modelkiln.verify(bundle=SERVED)
    build("verify:transformer_fp32")
    build("bundle", verified=False)
    assert all(check.passed for check in modelkiln.verify(bundle=SERVED))
    flip_last_byte(SERVED / "transformer" / "config.json")
    with pytest.raises(KilnError, match=r"config\.json was changed"):
        modelkiln.verify(bundle=SERVED)


@pytest.mark.backend("tensorrt-rtx")
def test_an_engine_that_cannot_run_fails_and_a_merge_keeps_each_targets_answers(build, project, monkeypatch):
    monkeypatch.setattr("modelkiln.backends.devices.nvidia_gpus", list)
    with_customers()
    build("bundle", backend="tensorrt-rtx", target="sm89", sizes="48x32", out="gpu")
    build("bundle", sizes="48x32", out="cpu", tolerance=1e-5)
    for folder in ("base", "tuned", "artifacts"):
        shutil.rmtree(folder)
    Path("modelkiln.toml").unlink()
    build("bundle", merge="gpu,cpu", verified=True, out="served")
    assert {check.engine.split("/")[1] for check in modelkiln.verify(bundle=SERVED)} == {"onnxruntime-cpu"}
    assert set(files(SERVED)) == {*files(Path("gpu")), *files(Path("cpu"))}
    for arguments in ({"bundle": "gpu"}, {"bundle": SERVED, "target": "sm89"}):
        with pytest.raises(KilnError, match=r"4 of 4 checks failed.*cannot run here: it is for the NVIDIA target sm89"):
            modelkiln.verify(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "w8a8"},
        {"precision": "w4", "split": "blocks", "tolerance": 1},
        {"precision": "fp16"},
        pytest.param({"backend": "migraphx", "target": "ref", "sizes": "48x32"}, marks=pytest.mark.backend("migraphx")),
    ],
    ids=str,
)
def test_other_kinds_of_engine_pass_and_fail_with_another_models_weights(build, project, settings):
    with_customers()
    build("bundle", include="tuned", **settings)
    assert all(check.passed for check in modelkiln.verify(bundle=SERVED))
    shutil.copy(SERVED / "models" / "tuned" / "transformer" / "weights.pb", SERVED / "transformer")
    reseal(SERVED)
    with pytest.raises(KilnError, match="1 of 2 checks failed"):
        modelkiln.verify(bundle=SERVED)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triton", "observed"])
def test_whole_pipelines_pass(build, pipeline, any_pipeline, name):
    source, more = (
        (pipeline("sd2"), {"layout": "triton", "height": 128, "width": 128})
        if name == "triton"
        else (any_pipeline("ltx"), any_pipelines.settings("ltx"))
    )
    build("bundle", source=source, backend="onnxruntime", verified=True, out="served", **more)
    networks = [
        name
        for name, entry in json.loads((SERVED / "bundle.json").read_text())["components"].items()
        if not entry["is_tokenizer"]
    ]
    assert list(dict.fromkeys(check.component for check in modelkiln.verify(bundle=SERVED))) == networks
    assert not (SERVED / "answers").exists()


@pytest.mark.slow
def test_the_command_needs_no_project_and_names_each_failure(build, project, tmp_path):
    with_customers()
    build("bundle")
    Path("modelkiln.toml").write_text("not = [settings")
    kiln = Workspace(tmp_path)
    lines = kiln.run("verify", "bundle=../served", cwd=tmp_path / "base").out.splitlines()
    assert (lines[1].startswith("ann, transformer/onnxruntime-cpu/"), lines[-1]) == (True, "4 checks passed")
    assert kiln.run("verify:bob", "bundle=served").out.endswith("1 check passed\n")
    refusals = {
        "precision cannot apply": ["verify", "bundle=served", "precision=fp16"],
        "takes one name": ["verify", "compile", "bundle=served"],
        "is not a whole bundle": ["verify", "bundle=base"],
        "option reporter cannot apply": ["-r", "json", "verify", "bundle=served"],
        "names no folder": ["verify", "bundle="],
    }
    for words, arguments in refusals.items():
        assert words in kiln.refusal(*arguments)
    flip_last_byte(
        SERVED
        / manifest(SERVED / "bundle.json")["inputs"]["configs"]["bundle.json"]["components"]["transformer"]["engines"][
            0
        ]
    )
    result = kiln.attempt("verify", "bundle=served")
    assert (result.code, result.out.count(": failed (")) == (1, 4)


FAULTS = {
    "noise": lambda x, random: x * (1 + 1e-3 * random.standard_normal(x.shape)),
    "a scale": lambda x, _: x * 1.02,
    "one value": lambda x, _: x + 9 * (np.arange(x.size) == 1234).reshape(x.shape),
    "all but the largest token": lambda x, _: np.where(np.abs(x) > 100, x, 1.03 * x),
    "a shift": lambda x, _: np.roll(x, 1, -1),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("shape", [(2, 77, 96), (1, 4, 64, 48), (4096,)], ids=str)
def test_the_sketches_give_the_error_that_whole_results_would(fault, shape):
    random = np.random.default_rng(0)
    expected = random.standard_normal(shape)
    if len(shape) == 3:
        expected[:, 0] *= 1e4
    actual = FAULTS[fault](expected, random)
    record = answers.recorded([], [{"y": expected}], 1)["results"]["calls"][0]["y"]
    figures, result = compare.judged([{"y": actual}], [{"y": expected}], 1)["outputs"]["y"], answers.Result(actual)
    assert result.relative_l2(record) == pytest.approx(figures["relative_l2"], rel=0.15, abs=1e-7)
    # A token's size counts by its logarithm, which agrees only while the error is small.
    assert result.by_token(record) == pytest.approx(figures["by_token"], rel=0.15 if figures["max_abs"] < 5 else 0.8)


def test_many_outputs_have_fewer_sums_and_each_is_still_judged():
    random = np.random.default_rng(0)
    expected = {f"hidden_states.{layer}": random.standard_normal((1, 77, 128)) for layer in range(33)}
    (records,) = answers.recorded([], [expected], 1)["results"]["calls"]
    assert len(json.dumps(records)) < 35_000
    for name, values in expected.items():
        result = answers.Result(FAULTS["noise"](values, random))
        assert [result.relative_l2(records[name]), result.by_token(records[name])] == pytest.approx(
            [1e-3] * 2, rel=0.35
        )


def test_inputs_are_recorded_in_a_few_kilobytes_and_stay_what_they_are():
    random = np.random.default_rng(0)
    inputs = {
        "latents": 5 * random.standard_normal((2, 4, 128, 128), np.float32) + 1,
        "picture": examples.picture(random, [1, 3, 520, 392]).astype(np.float32),
        "positions": np.indices((64, 64), np.float32).reshape(2, -1).T,
        "mask": examples.masks(random, [2, 5000]),
        "scalar": np.array(3, np.float32),
    }
    text = json.dumps(answers.of_inputs(inputs))
    found = answers.inputs_in(json.loads(text))
    assert len(text) < 30_000
    for name in ("positions", "mask", "scalar"):
        np.testing.assert_array_equal(found[name], inputs[name], strict=True)
    assert (found["latents"].mean(), found["latents"].std()) == pytest.approx((1, 5), rel=0.05)
    assert np.corrcoef(found["picture"].ravel(), inputs["picture"].ravel())[0, 1] > 0.85
    assert np.abs(found["picture"]).max() <= 1


def test_a_record_of_format_1_keeps_its_meaning():
    """Bundles carry these, so the numbers must never be recorded again."""
    patches = {"dtype": "float32", "shape": [1], "values": "eJxjYGBgAAAABAAB"}
    record = {"dtype": "float32", "shape": [2, 3000], "seed": 1, "patches": patches, "deviation": 1, "range": [-9, 9]}
    noise = answers.inputs_in({"x": record})["x"]
    result = answers.recorded([], [{"y": noise}], 1)["results"]["calls"][0]["y"]
    sketches = answers.inputs_in({"whole": result["sketch"], "tokens": result["by_token"][0]["sketch"]})
    assert [noise[0, 0], sketches["whole"][7], sketches["tokens"][7]] == pytest.approx(
        [1.6243454, -0.0038294543, 0.03603777], rel=1e-5
    )

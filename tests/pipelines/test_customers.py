"""A bundle's LoRA customers cost what they change, and one that is broken does not stop the others."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.store import bundle_folders, memo
from modelkiln.util import progress
from modelkiln.weights.difference import Difference
from modelkiln.weights.evaluate import whole
from modelkiln.weights.expression import Held
from support import miniatures, reference
from support.adapters import in_blocks, kohya, pairs, spelt
from support.chains import DEEP_FLUX, SIZES, flux_inputs
from support.kills import killed_at
from support.workspace import BIN, Workspace, edit_tensors, files, flip_last_byte, set_value

pytestmark = pytest.mark.usefixtures("in_the_project")
SETTINGS = f"""transformer = 'base'\nbackend = 'onnxruntime'\nprecision = 'fp32'\nbatch = 1\nruntime_weights = true
engines_only = true\nout = 'served'\ninclude = ['*']
{"".join(f"{axis} = {size}{chr(10)}" for axis, size in SIZES.items())}"""
SERVED = Path("served")


def write_lora(name, seed):
    layers = pairs(reference.load(Path("base")), seed=seed)
    save_file(spelt("transformer.{}.lora_{}.weight", layers), f"{name}.safetensors")


def settle(*names):
    tables = "".join(f"[models.{name}]\nloras = '{name}.safetensors:0.5'\n" for name in names)
    Path("modelkiln.toml").write_text(SETTINGS + tables)


@pytest.fixture
def base():
    """The working folder has a transformer, and the LoRAs of the models ann and bob. Gives the weights' file."""
    folder = miniatures.write_part(Path("base").absolute(), DEEP_FLUX)
    for seed, name in enumerate(("ann", "bob")):
        write_lora(name, seed)
    settle("ann", "bob")
    return miniatures.weights_file(folder)


def in_pytorch(*loras):
    model = reference.load(Path("base"))
    for name, _ in loras:
        model.load_lora_adapter(load_file(f"{name}.safetensors"), adapter_name=name)
    if loras:
        model.set_adapters(*map(list, zip(*loras, strict=True)))
    with torch.no_grad():
        return {
            "out_hidden_states": model(**{name: torch.tensor(x) for name, x in flux_inputs().items()}).sample.numpy()
        }


def served(model):
    return modelkiln.load(f"{model}/transformer", bundle=SERVED)


def assert_gives(engine, expected):
    assert reference.worst_error(engine(**flux_inputs()), expected) < 1e-5


def told(build):
    lines = []
    with progress.sent_to(lambda event: lines.append(event.text) if isinstance(event, progress.Message) else None):
        build("bundle")
    return [line for line in lines if line.startswith(("adds", "removes", "changes"))]


@pytest.mark.parametrize("settings", [{}, {"split": "blocks"}], ids=["whole", "split"])
def test_a_customer_takes_the_room_of_its_lora_and_gives_what_diffusers_gives(build, base, settings):
    build("bundle", **settings)
    assert [task for task in build.ran if "ann" in task] == ["include:ann"]
    own = [name for name in files(SERVED / "models" / "ann") if not name.endswith("config.json")]
    assert own == ["transformer/difference.safetensors"]
    assert (SERVED / "models" / "ann" / own[0]).stat().st_size < 1.2 * Path("ann.safetensors").stat().st_size
    plain, ann, bob, both = (
        in_pytorch(*((name, 0.5) for name in names)) for names in ((), ["ann"], ["bob"], ["ann", "bob"])
    )
    assert reference.worst_error(ann, bob) > 0.01
    Path("ann.safetensors").unlink()
    shutil.rmtree("base")
    assert_gives(engine := served("ann"), ann)
    for model, expected in (("bob", bob), ("default", plain), ("ann", ann)):
        engine.set_weights(model, bundle=SERVED)
        assert_gives(engine, expected)
    shutil.rmtree(SERVED)
    for loras, expected in (([("bob.safetensors", 0.5)], both), ([], ann)):
        engine.set_loras(loras)
        assert_gives(engine, expected)


def test_a_customer_may_add_to_the_main_models_loras_or_go_without_them(build, base):
    tables = "[models.more]\nloras = 'ann.safetensors:0.5,bob.safetensors'\n[models.less]\nloras = []\n"
    Path("modelkiln.toml").write_text(f"{SETTINGS}loras = 'ann.safetensors:0.5'\n{tables}[models.same]\n")
    build("bundle")
    assert_gives(served("more"), in_pytorch(("ann", 0.5), ("bob", 1)))
    assert_gives(served("less"), in_pytorch())
    assert_gives(served("same"), in_pytorch(("ann", 0.5)))
    sizes = {path.parts[2]: path.stat().st_size for path in SERVED.glob("models/*/*/*.safetensors")}
    assert sizes.keys() == {"more", "less"}
    assert sizes["more"] < 1.2 * Path("bob.safetensors").stat().st_size


@pytest.mark.parametrize("precision", ["fp16", "w8"])
def test_a_customer_has_the_weights_that_its_own_build_has(build, base, precision):
    """In float that takes a checkpoint of the engine's own precision. A quantized customer is stored whole."""
    edit_tensors(base, lambda tensors: tensors.update({name: x.astype("float16") for name, x in tensors.items()}))
    build("bundle", precision=precision)
    engine, own = served("ann"), modelkiln.load(f"ann/transformer_{precision}", precision=precision)
    inputs = {name: x.astype(own.inputs[name].dtype) for name, x in flux_inputs().items()}
    assert reference.worst_error(engine(**inputs), own(**inputs)) == 0
    assert (SERVED / "models" / "ann" / "transformer" / "weights.pb").exists() == (precision == "w8")


def test_an_update_writes_only_that_customers_files_and_says_what_changes(build, base):
    def stamps():
        return {name: memo.stamp(SERVED / name) for name in files(SERVED) if name[0] != "."}

    assert told(build) == []
    before, engine = stamps(), served("ann")
    write_lora("ann", 2)
    assert told(build) == ["changes ann"]
    assert build.ran == ["include:ann", "bundle"]
    written = {name for name, stamp in stamps().items() if stamp != before[name]}
    assert written == {"bundle.json", bundle_folders.MANIFEST, "models/ann/transformer/difference.safetensors"}
    engine.set_weights(bundle=SERVED)
    assert_gives(engine, in_pytorch(("ann", 0.5)))

    write_lora("cy", 3)
    settle("ann", "cy")
    assert told(build) == ["adds cy", "removes bob"]
    assert not (SERVED / "models" / "bob").exists()
    set_value(base, "proj_out.bias", 3)
    assert told(build) == ["changes default, ann, cy"]
    flip_last_byte(SERVED / "models" / "cy" / "transformer" / "difference.safetensors")
    with pytest.raises(KilnError, match=r"difference\.safetensors was changed after it was built"):
        served("cy")
    assert told(build) == ["changes no model"]
    assert_gives(served("cy"), in_pytorch(("cy", 0.5)))


def test_a_difference_of_format_1_keeps_its_meaning():
    """Bundles carry these, so this file must never be written otherwise."""
    nodes = [
        ["base", [2, 2], "w"],
        ["stored", [1, 2], "0"],
        ["transposed", [2, 1], {"node": 1}],
        ["scaled", [2, 1], {"node": 2}, 0.5, None],
        ["product", [2, 2], {"node": 3}, {"node": 1}],
        ["added", [2, 2], {"node": 0}, {"node": 4}],
        ["rows", [2, 2], {"node": 5}, [[1, 2], [0, 1]]],
    ]
    metadata = {"modelkiln_difference": "1", "nodes": json.dumps(nodes), "weights": '{"w": 6}'}
    save_file({"0": torch.tensor([[2.0, 4.0]])}, file := Path("difference.safetensors"), metadata)
    base = {"w": Held("", "w", "F32", [2, 2], "digest", torch.eye(2).numpy)}
    assert whole(Difference(file, "its digest").applied_to(base)["w"]).tolist() == [[4, 9], [3, 4]]
    save_file({}, file, metadata | {"modelkiln_difference": "2"})
    with pytest.raises(KilnError, match="newer format"):
        Difference(file, "its digest")


def break_lora(name, how):
    file = Path(f"{name}.safetensors")
    if how == "NaN":
        set_value(file, "transformer.proj_out.lora_A.weight", float("nan"))
    elif how == "truncated":
        file.write_bytes(file.read_bytes()[:-9])
    else:
        file.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(("how", "words"), [("NaN", "holds NaN"), ("truncated", "is truncated"), ("gone", "not exist")])
def test_with_continue_a_broken_customer_keeps_its_weights_and_blocks_no_other(base, tmp_path, how, words):
    kiln = Workspace(tmp_path)
    kiln.run("bundle")
    old_ann, old_bob = in_pytorch(("ann", 0.5)), in_pytorch(("bob", 0.5))
    write_lora("ann", 2)
    write_lora("cy", 3)
    for name in ("bob", "cy"):
        break_lora(name, how)
    settle("ann", "bob", "cy")
    assert words in kiln.refusal("bundle")
    assert_gives(served("ann"), old_ann)
    for _ in range(2):
        result = kiln.attempt("--continue", "-n", "2", "bundle")
        assert (result.code, result.err.count(words)) == (2, 2)
        assert "Model 'bob' keeps its last good weights. Model 'cy' is left out." in result.err
        assert_gives(served("ann"), in_pytorch(("ann", 0.5)))
        assert_gives(served("bob"), old_bob)
    assert not [name for name in files(SERVED) if str(tmp_path).encode() in (SERVED / name).read_bytes()]

    set_value(base, "proj_out.bias", 3)
    assert kiln.attempt("--continue", "bundle").code == 2
    assert_gives(served("ann"), in_pytorch(("ann", 0.5)))
    assert_gives(served("bob"), old_bob)
    assert "cannot run the weights that it had" in kiln.attempt("--continue", "bundle", "opset=19").err
    assert_gives(served("bob"), old_bob)

    for seed, name in enumerate(("bob", "cy")):
        write_lora(name, seed)
    assert "adds cy" in kiln.run("bundle").out
    assert not list(SERVED.glob("models/*/*/weights.pb"))
    assert kiln.run("--continue", "bundle").ran == []


@pytest.mark.slow
def test_with_continue_a_failed_verify_keeps_a_customer_back_and_a_broken_main_model_stops_all(base, tmp_path):
    kiln = Workspace(tmp_path)
    kiln.run("bundle", "verified=true")
    old_bob = in_pytorch(("bob", 0.5))
    for seed, name in enumerate(("ann", "bob"), 2):
        write_lora(name, seed)
    with Path("modelkiln.toml").open("a") as settings:
        settings.write("tolerance = 1e-12\n")
    for verified in ("true", "false"):
        result = kiln.attempt("--continue", "bundle", f"verified={verified}")
        assert (result.code > 0, result.err.count("has failed `verify`")) == (True, 1)
        assert_gives(served("ann"), in_pytorch(("ann", 0.5)))
        assert_gives(served("bob"), old_bob)
        assert len(modelkiln.verify(bundle=SERVED)) == 3
    before = (SERVED / "bundle.json").read_text()
    set_value(base, "proj_out.bias", float("nan"))
    assert kiln.attempt("--continue", "bundle").code == 2
    assert (SERVED / "bundle.json").read_text() == before


@pytest.mark.slow
def test_an_update_that_is_killed_leaves_the_old_customers_or_the_new(base, tmp_path):
    kiln, seen = Workspace(tmp_path), set()
    kiln.run("bundle")
    expected = {"old": in_pytorch(("ann", 0.5)), "bob": in_pytorch(("bob", 0.5))}
    shutil.copytree(SERVED, "before")
    write_lora("ann", 2)
    expected["new"] = in_pytorch(("ann", 0.5))
    kiln.run("include:ann")
    for number in range(1, 5):
        shutil.rmtree(SERVED)
        shutil.copytree("before", SERVED)
        killed = Workspace(tmp_path)
        killed.program = killed_at("os.rename", number, "served")
        assert killed.attempt("bundle").code
        results = served("ann")(**flux_inputs())
        (state,) = (name for name in ("old", "new") if reference.worst_error(results, expected[name]) < 1e-5)
        seen.add((state, bundle_folders.readable(SERVED) == SERVED))
        assert_gives(served("bob"), expected["bob"])
        kiln.run("bundle")
        assert_gives(served("ann"), expected["new"])
    assert seen == {("old", True), ("new", False)}


@pytest.mark.slow
def test_the_commands_know_a_customers_files(base, tmp_path):
    kiln, folder = Workspace(tmp_path), tmp_path / "artifacts" / "ann" / "include"
    assert "include:ann" in kiln.run("plan", "bundle").out
    kiln.run("bundle")
    assert kiln.states()["include:ann"] == "fresh"
    assert "include:bob" in kiln.run("graph", "--format", "html", "bundle").out
    write_lora("ann", 2)
    kiln.run("gc")
    assert not list(folder.glob("*.safetensors"))
    assert kiln.run("include:ann").ran == ["include:ann"]
    assert json.loads(kiln.run("plan", "--json", "bundle").out)[0]["task"] == "bundle"
    Path("modelkiln.toml").write_text(Path("modelkiln.toml").read_text().replace("include = ['*']", ""))
    assert "include:ann" in kiln.refusal("include:ann")
    kiln.run("clean")
    assert not folder.exists()


@pytest.mark.slow
def test_a_customers_lora_may_be_on_the_hub_and_the_project_may_have_a_dodo_file(kiln, hub, tmp_path):
    (tmp_path / "ink").mkdir()
    layers = pairs(reference.load(kiln.folder / "model" / "unet"), in_blocks)
    save_file(kohya("lora_unet_", layers), tmp_path / "ink" / "pytorch_lora_weights.safetensors")
    hub.publish("acme/ink", tmp_path / "ink")
    kiln.settings(
        "source = 'acme/tiny'\nbackend = 'onnxruntime'\nruntime_weights = true\nheight = 64\nwidth = 64\n"
        "verified = true\ninclude = 'ann'\nout = 'served'\n[models.ann]\nloras = 'acme/ink'\n"
    )
    (kiln.folder / "dodo.py").write_text(
        "import modelkiln\nDOIT_CONFIG = modelkiln.doit_config()\n"
        "def task_all():\n    yield from modelkiln.tasks(commands=True)\n"
    )
    kiln.program = [BIN / "doit"]
    assert [task for task in kiln.run("-n", "2", "bundle").ran if "ann" in task] == ["include:ann"]
    assert kiln.run("bundle").ran == []
    assert [path.parent.name for path in kiln.folder.glob("served/models/ann/*/*.safetensors")] == ["unet"]
    assert kiln.run("verify", "bundle=served").out.endswith("8 checks passed\n")

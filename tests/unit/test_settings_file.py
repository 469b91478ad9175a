"""Settings come from the file and the command line, and a bad one is refused briefly."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln.config.load import command_line_keys, load_project
from modelkiln.config.settings import ProjectSettings, build_settings
from modelkiln.errors import KilnError

LONG = "x" * 100_000
HUGE = {
    "a key": f"{LONG} = 1",
    "a key, twice": f"[{LONG}]\n[{LONG}]",
    "a list": f"height = {[[1] * 100] * 100}",
    "a model": f"[models.{LONG}]",
    "a component": f"[components.{LONG}]",
    "a module": f"[modules.{LONG}]",
    "a module that is no table": f"modules.{LONG} = 1",
}
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["source", "revision"]), inner),
    max_leaves=4,
)


@pytest.fixture
def load(tmp_path):
    def run(text, named=(), **overrides):
        (tmp_path / "modelkiln.toml").write_text(text)
        return load_project(tmp_path, overrides, named=named)

    return run


def test_precedence(load):
    layers = [
        "batch = 1\n",
        "[models.x]\nbatch = 2\n",
        "[components.unet]\nbatch = 3\n",
        "[models.x.components.unet]\nbatch = 4\n",
    ]
    for count in range(1, 5):
        text = "".join(layers[:count]) + "[models.x]\n" * (count == 1)
        assert load(text).models["x"].builds["unet"].sizes["batch"].opt == count
    assert load(text).models["x"].builds["vae_decoder"].sizes["batch"].opt == 2
    assert load(text, batch="5").models["x"].builds["unet"].sizes["batch"].opt == 5


def test_a_model_with_a_source_inherits_settings_but_not_weights(load):
    models = load('source = "a"\nvae = "v"\nheight = "768"\n[models.x]\nsource = "b"\n').models
    assert (models["x"].source.text, models["x"].parts, models["x"].builds["unet"].sizes["height"].opt) == (
        "b",
        {},
        768,
    )
    assert list(models["default"].parts) == ["vae"]


def test_a_model_that_names_no_weights_inherits_them_all(load):
    text = 'source = "a"\nvariant = "fp16"\nvae = "v"\nloras = "l"\n[models.x]\nloras = "m"\n[models.y]\nunet = "u"\n'
    default, x, y = load(text).models.values()
    assert (x.source, x.parts, [lora.source.text for lora in x.loras]) == (default.source, default.parts, ["m"])
    assert (y.source, list(y.parts), y.loras) == (None, ["unet"], ())


def test_weights_on_the_command_line_go_to_the_named_model(load):
    text = 'source = "a"\n[models.x]\nsource = "b"\n'
    assert [model.source.text for model in load(text, source="c").models.values()] == ["c", "b"]
    assert [model.source.text for model in load(text, named={"x"}, source="c").models.values()] == ["a", "c"]


def test_paths_are_relative_to_where_they_were_written(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "other.toml").write_text('source = "a"\nartifacts = "out"\n')
    project = load_project(tmp_path, {"config": "conf/other.toml", "vae": "b"})
    model = project.models["default"]
    assert (project.artifacts, model.source.base, model.parts["vae"].base) == (
        tmp_path / "conf/out",
        tmp_path / "conf",
        tmp_path,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[models."../up"]', "cannot name a model"),
        ('[models."/root"]', "cannot name a model"),
        ('[models.".."]', "cannot name a model"),
        ("[models.a]\n[models.A]", "would share a folder"),
        ("[components.unt]", "Did you mean 'unet'"),
        ("[model.x]", "Did you mean 'models'"),
        ('[components.unet]\nsource = "x"', "cannot be set here"),
        ("models = 3", "must be a table"),
        ("height = true", "expected a whole number"),
        ("height = ", "not valid TOML"),
        ('source = "C:\\Users"', "single quotes"),
        ('source = "C:\\models"', r"Unescaped '\\' in a string"),
        ('revision = "main"', "source is not"),
        ("format = 2", "Upgrade modelkiln"),
        ("embeddings = '\"\"'", "embeddings = .*expected some text"),
        ("zzz = 1", r"unknown setting 'zzz'\. Remove it, or look up its name in docs/settings\.md\.$"),
        ("[components.zzz]", r"look up its name in docs/models\.md\.$"),
        ("vae = { zzz = 1 }", "Choose from: source, subfolder, revision, variant"),
    ],
)
def test_refusals(load, text, words):
    with pytest.raises(KilnError, match=words):
        load(text)


@pytest.mark.parametrize("text", HUGE.values(), ids=HUGE)
def test_a_huge_key_or_list_is_not_echoed_whole(load, text):
    with pytest.raises(KilnError) as error:
        load(text)
    assert len(str(error.value)) < 800


def test_a_huge_value_is_not_echoed_whole(load):
    for key in set(command_line_keys()) - {"prompt", "negative_prompt"}:
        with pytest.raises(KilnError, match=rf"{key}\b.* = 'x+\.\.\.x+'") as error:
            load("", **{key: LONG})
        assert len(str(error.value)) < 800
    assert load("", prompt=LONG).models["default"].sample.prompt == LONG


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from([*build_settings(), *ProjectSettings._fields, "source", "vae"]), VALUES)
def test_any_value_is_taken_or_refused_by_name(shared_folder, key, value):
    try:
        assert "default" in load_project(shared_folder, {key: value}).models
    except KilnError as error:
        assert key in str(error)


def test_dots_in_text_are_no_key(tmp_path):
    dots = "a." * 100
    (tmp_path / "modelkiln.toml").write_text(f'# {dots}\nprompt = "\\"{dots}"\nnegative_prompt = """\n{dots}"""\n')
    assert load_project(tmp_path, {}).models["default"].sample.negative_prompt == dots

"""Configs are filled in by their own libraries, once for each version."""

import json

import pytest
import transformers

from modelkiln import launch
from modelkiln.builder.caches.shared import SharedCache
from modelkiln.config.settings import CacheSettings
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.spec import Architecture
from modelkiln.sources.configs import ConfigResolver
from support import miniatures
from support.workspace import edit_json

UNET, T5, CLIP = (registry().networks[name].architecture for name in ("unet", "t5_text", "clip_text"))


def as_json(value):
    return json.loads(json.dumps(value))


def test_diffusers_defaults_are_what_its_model_gets():
    full, essential = ConfigResolver().resolve(UNET, miniatures.UNET | {"act_fn": "silu", "unheard_of": 1})
    theirs = {key: value for key, value in UNET.instantiate(miniatures.UNET).config.items() if key[0] != "_"}
    assert {key: full[key] for key in theirs} == as_json(theirs)
    assert set(essential) == set(miniatures.UNET) - {"_class_name", "sample_size"}


def test_a_nested_config_is_what_transformers_makes_of_it():
    home = "transformers.models.qwen2_5_vl"
    qwen = Architecture("Qwen2_5_VLModel", f"{home}.modeling_qwen2_5_vl", f"{home}.Qwen2_5_VLConfig")
    given = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "vision_config": {"depth": 2}}
    full, essential = ConfigResolver().resolve(qwen, given)
    theirs = transformers.Qwen2_5_VLConfig.from_dict(as_json(given))
    assert (full["text_config"]["hidden_size"], full["text_config"]["vocab_size"]) == (
        64,
        theirs.text_config.vocab_size,
    )
    assert (full["vision_config"]["depth"], full["vision_config"]["patch_size"]) == (2, theirs.vision_config.patch_size)
    assert essential == given


def test_a_key_at_its_default_is_kept_where_another_key_moves_that_default():
    resolve = ConfigResolver().resolve
    assert resolve(T5, {"dense_act_fn": "relu", "d_model": 512}).essential == {}
    moved = {"dense_act_fn": "relu", "feed_forward_proj": "gated-gelu"}
    assert resolve(T5, moved).full["dense_act_fn"] == transformers.T5Config.from_dict(dict(moved)).dense_act_fn
    assert resolve(T5, resolve(T5, moved).essential).full == resolve(T5, moved).full


def test_a_config_that_the_library_refuses_is_named():
    with pytest.raises(KilnError, match=r"transformers refuses its config\.json.*hidden_size"):
        ConfigResolver().resolve(CLIP, {"hidden_size": "wide"})


@pytest.fixture
def asked(monkeypatch, tmp_path):
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "cache"))
    requests, run_worker = [], launch.run_worker
    monkeypatch.setattr(
        launch, "run_worker", lambda *arguments: (requests.append(arguments), run_worker(*arguments))[1]
    )
    return requests


def test_an_answer_is_remembered_until_the_library_changes_or_it_is_damaged(asked, monkeypatch, tmp_path):
    first = ConfigResolver().resolve(UNET, {})
    ConfigResolver().resolve(UNET, miniatures.UNET)
    assert len(asked) == 1
    (file,) = (tmp_path / "cache").rglob("answer.json")
    file.write_text(file.read_text().replace("1280", "1281"))
    assert (ConfigResolver().resolve(UNET, {}), len(asked)) == (first, 2)
    monkeypatch.setattr("modelkiln.installed.version", lambda name: "99")
    ConfigResolver().resolve(UNET, {})
    assert len(asked) == 3


def test_a_colleague_takes_the_answer_from_the_shared_cache(asked, monkeypatch, tmp_path):
    settings = CacheSettings(str(tmp_path / "shared"), False, 15)
    first = ConfigResolver(SharedCache(settings)).resolve(CLIP, miniatures.TEXT)
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "theirs"))
    assert (ConfigResolver(SharedCache(settings)).resolve(CLIP, miniatures.TEXT), len(asked)) == (first, 1)


def test_a_cache_that_cannot_be_written_costs_only_time(asked, tmp_path):
    (tmp_path / "cache").touch()
    assert ConfigResolver().resolve(UNET, {}).full["in_channels"] == 4


def test_one_worker_answers_for_a_whole_model(build, asked, pipeline):
    build("checkpoint:unet", source=pipeline("sd1"))
    build("checkpoint:safety_checker", source=pipeline("sd1"))
    assert [name for name, *_ in asked] == ["modelkiln.sources.defaults"]


def test_a_refused_config_stops_only_its_own_component(kiln):
    edit_json(kiln.folder / "model" / "text_encoder" / "config.json", hidden_size="wide")
    assert "transformers refuses its config.json" in kiln.refusal("compile:text_encoder_fp32")
    assert kiln.run("compile:unet_fp16").ran == []

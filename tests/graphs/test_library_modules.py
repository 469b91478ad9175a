"""A class of transformers or diffusers as a module, with no file of the user's."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from conftest import on_the_hub
from modelkiln.errors import KilnError
from modelkiln.runtime.examples import example_inputs
from support import miniatures, reference
from support.adapters import shake
from support.matching import TOLERANCE, assert_holds, record
from support.workspace import edit_tensors

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXELS = {
    "inputs": {"pixel_values": ["batch", 3, "height", "width"]},
    "outputs": ["last_hidden_state", "pooler_output"],
}
TOKENS = {"inputs": {"input_ids": {"shape": [1, 5], "dtype": "int64"}}, "outputs": ["logits"]}


def declare(folder, **keys):
    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + "}"
        return json.dumps(value)

    keys["class"] = keys.pop("name")
    (folder / "modelkiln.toml").write_text(f'backend = "onnxruntime"\nmodules.net = {toml(keys)}\n')


def saved(folder, name, **config):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    shake((model := model_class(model_class.config_class(**config))).parameters())
    model.save_pretrained(folder / "net")
    return model_class.from_pretrained(folder / "net")


@pytest.mark.slow
def test_renamed_and_split_tensors_go_where_transformers_puts_them(build, tmp_path):
    model = saved(tmp_path, "Dinov2Model", **SMALL, image_size=28, use_swiglu_ffn=True)
    stored = load_file(tmp_path / "net" / "model.safetensors")
    assert {
        "encoder.layer.0.mlp.weights_in.weight",
        "encoder.layer.0.attention.attention.key.bias",
    } <= stored.keys() - model.state_dict().keys()
    inputs = {"pixel_values": [1, 3, 28, 28]}
    declare(
        tmp_path,
        name="transformers:Dinov2Model",
        source="net",
        arguments={"layer_norm_eps": 0.1},
        **PIXELS | {"inputs": inputs},
    )
    step = build("verify:net_fp32")
    assert record(step)["engine"]["result"] == "passed"
    assert_holds(step, model)
    assert step.spec.module.config["layer_norm_eps"] == 0.1

    # The checkpoint of a model with a head has the base model's prefix.
    save_file(
        {f"dinov2.{name}": each + 1 for name, each in stored.items()} | {"classifier.bias": torch.ones(2)},
        tmp_path / "net" / "model.safetensors",
    )
    with pytest.raises(KilnError, match=r'ignore_tensors = \["classifier\.\*"\]'):
        build("export:net_fp32")
    assert_holds(
        build("export:net_fp32", ignore_tensors="classifier.*"),
        transformers.Dinov2Model.from_pretrained(tmp_path / "net"),
    )
    assert "trace:net_fp32" not in build.ran


@pytest.mark.slow
def test_tied_tensors_and_old_names(build, tmp_path):
    model = saved(tmp_path, "BertForMaskedLM", **SMALL, intermediate_size=8, vocab_size=20)
    stored = load_file(file := tmp_path / "net" / "model.safetensors")
    assert "cls.predictions.decoder.weight" not in stored
    save_file(
        {name.replace("LayerNorm.weight", "LayerNorm.gamma"): each.clone() for name, each in stored.items()},
        tmp_path / "old",
    )
    (tmp_path / "old").replace(file)
    declare(tmp_path, name="transformers:BertForMaskedLM", source="net", **TOKENS)
    step = build("verify:net_fp32")
    assert record(step)["engine"]["result"] == "passed"
    assert_holds(step, model)


@pytest.mark.slow
def test_one_tower_of_a_model(build, tmp_path):
    tower = SMALL | {"intermediate_size": 8}
    saved(tmp_path, "CLIPModel", text_config=tower, vision_config=tower | {"image_size": 8, "patch_size": 4})
    declare(
        tmp_path,
        name="transformers:CLIPVisionModel",
        source="net",
        **PIXELS | {"inputs": {"pixel_values": [1, 3, 8, 8]}},
    )
    step = build("export:net_fp32", ignore_tensors=["text_*", "visual_projection.*", "logit_scale"])
    assert_holds(step, transformers.CLIPVisionModel.from_pretrained(tmp_path / "net"))


@pytest.mark.slow
def test_a_class_of_diffusers_with_its_old_attention_names(build, tmp_path):
    config = miniatures.VAE | {
        "block_out_channels": [8],
        "down_block_types": ["DownEncoderBlock2D"],
        "up_block_types": ["UpDecoderBlock2D"],
        "layers_per_block": 1,
    }
    file = miniatures.weights_file(miniatures.write_part(tmp_path / "net", config))
    edit_tensors(
        file, lambda found: found.update({name.replace("to_q", "query"): found.pop(name) for name in list(found)})
    )
    declare(
        tmp_path, name="diffusers:AutoencoderKL", source="net", inputs={"sample": [1, 3, 8, 8]}, outputs=["out_sample"]
    )
    assert_holds(build("export:net_fp32"), reference.load(tmp_path / "net"))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_trained_dinov2_from_the_hub(build, tmp_path):
    declare(
        tmp_path, name="transformers:Dinov2Model", source=on_the_hub("facebook/dinov2-small"), size_step=14, **PIXELS
    )
    session = onnxruntime.InferenceSession(build("optimize:net_fp32", height=224, width=224).outputs[0])
    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    for shape in ((1, 3, 224, 224), (2, 3, 70, 126)):
        pixels = np.random.default_rng(0).standard_normal(shape, np.float32)
        expected = {name: each.detach().numpy() for name, each in model(torch.tensor(pixels)).items()}
        assert (
            reference.worst_error(reference.run_session(session, {"pixel_values": pixels}), expected)
            < TOLERANCE["fp32"]
        )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"name": "transformers:Dinov2Modle"}, "Did you mean 'Dinov2Model'"),
        ({"name": "transformers:AutoModel"}, "not the class of one model"),
        ({"name": "transformers:ViTModel"}, "of the type 'dinov2', and the class takes 'vit'"),
        ({"name": "timm:resnet18"}, "a class of transformers or diffusers"),
        ({"arguments": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ({"source": "net/model.safetensors"}, "Name its folder"),
    ],
)
def test_a_wrong_declaration(build, tmp_path, keys, words):
    saved(tmp_path, "Dinov2Model", **SMALL, image_size=28)
    declare(tmp_path, **{"name": "transformers:Dinov2Model", "source": "net", **PIXELS} | keys)
    with pytest.raises(KilnError, match=words):
        build("checkpoint:net")


def test_a_language_models_seeded_tokens_are_from_its_whole_vocabulary(build, tmp_path):
    saved(tmp_path, "LlamaForCausalLM", **SMALL, vocab_size=300, intermediate_size=16)
    declare(tmp_path, name="transformers:LlamaForCausalLM", source="net", **TOKENS)
    spec = build("verify:net_fp32").spec
    ids = example_inputs(spec.module._replace(config=spec.full_config), {})["input_ids"]
    assert len(set(ids.flat)) == ids.size
    assert ids.max() < 300

"""Files are read as their authors and converters lay them out, and what no shape shows is read or asked for."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import load_file

import modelkiln
from modelkiln import KilnError
from modelkiln.weights.expression import is_stored_form
from support import llama_cpp, miniatures, observed_families, observed_originals
from support.observed_originals import renamed
from support.single_files import assert_has, assert_same, original, passes, saved, weights
from support.workspace import edit_tensors, opened, write_sparse

pytestmark = pytest.mark.usefixtures("in_the_project")
slow = pytest.mark.slow
TASK = "export:transformer_fp32"


@pytest.fixture
def model(pipeline, observed_family):
    """Gives the settings that build a miniature. Its heads are not the published ones, so it is its own base."""

    def settings(name):
        if name in observed_families.MINIATURES:
            return observed_families.settings(name, source=str(observed_family(name)), height=32, width=64)
        own = {"backend": "onnxruntime", "height": 64, "width": 64} | miniatures.settings(name)
        return own | {"source": pipeline(name), "base": pipeline(name)}

    return settings


def without_base(settings):
    return {key: value for key, value in settings.items() if key != "base"}


def state_of(name, part):
    return observed_families.seeded_part(name, part).state_dict()


def as_wans_umt5(tensors):
    rules = [(r"^encoder\.block\.(\d+)\.layer\.", r"blocks.\1."), ("^shared", "token_embedding")]
    rules += [("0.SelfAttention.relative_attention_bias", "pos_embedding.embedding"), ("0.SelfAttention", "attn")]
    rules += [("1.DenseReluDense", "ffn"), ("wi_0", "gate.0"), ("wi_1", "fc1"), ("wo", "fc2")]
    rules += [(r"0\.layer_norm", "norm1"), (r"1\.layer_norm", "norm2"), ("encoder.final_layer_norm", "norm")]
    return renamed({name: one for name, one in tensors.items() if "embed_tokens" not in name}, rules)


def as_wans_clip(tensors):
    rules = [(r"^vision_model\.", "visual."), ("encoder.layers", "transformer"), (r"layer_norm(\d)", r"norm\1")]
    rules += [("self_attn.out_proj", "attn.proj"), ("fc1", "0"), ("fc2", "2"), ("pre_layrnorm", "pre_norm")]
    rules += [("post_layernorm", "post_norm"), ("embeddings.patch", "patch")]
    named = renamed(dict(tensors), rules)
    for query in [name for name in named if "q_proj" in name]:
        parts = [named.pop(query.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        named[query.replace("self_attn.q_proj", "attn.to_qkv")] = torch.cat(parts)
    named["visual.cls_embedding"] = named.pop("visual.embeddings.class_embedding")[None, None]
    named["visual.pos_embedding"] = named.pop("visual.embeddings.position_embedding.weight")[None]
    named["visual.head"] = named.pop("visual_projection.weight").T
    return named | {"log_scale": torch.tensor(1.0), "textual.norm.weight": torch.ones(4)}


def write_shards(folder, class_name, tensors):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"_class_name": class_name, "dim": 32}))
    shard_of = {
        name: f"diffusion_pytorch_model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(tensors)
    }
    for shard in set(shard_of.values()):
        saved({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return str(folder)


@pytest.mark.parametrize("name", ["wan_i2v", pytest.param("wan_a14b", marks=slow)])
def test_wan_as_its_authors_repository_has_it(build, model, pipeline, name):
    folder, top = pipeline(name), Path("Wan")
    places = (
        {"transformer": ""}
        if name == "wan_i2v"
        else {"transformer": "high_noise_model", "transformer_2": "low_noise_model"}
    )
    for part, place in places.items():
        write_shards(top / place, "WanModel", original(folder / part))
    shutil.copytree(folder / "tokenizer", top / "google" / "umt5-xxl")
    torch.save(as_wans_umt5(original(folder / "text_encoder")), top / "models_t5_umt5-xxl-enc-bf16.pth")
    torch.save(load_file(miniatures.weights_file(folder / "vae")), top / "Wan2.1_VAE.pth")
    components = [*places, "text_encoder"]
    if name == "wan_i2v":
        clip = as_wans_clip(original(folder / "image_encoder"))
        torch.save(clip, top / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth")
        components.append("image_encoder")
    base = shutil.copytree(folder, "base", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = model(name) | {"source": "Wan", "base": base}
    for component in components:
        expected = weights(build(f"export:{component}_fp32", **without_base(model(name))))
        step = build(f"verify:{component}_fp32", **settings)
        assert_same(weights(step), expected)
        assert passes(step)
    found = opened(Path.cwd(), source="Wan")
    assert [found.part(part).location.path.name for part in ("vae", "tokenizer")] == ["Wan2.1_VAE.pth", "umt5-xxl"]


@slow
def test_minimax_h3_as_its_authors_shards_have_it(build, model):
    config = observed_families.MINIATURES["minimax_h3"].parts["transformer"]
    tensors = observed_originals.minimax_h3(state_of("minimax_h3", "transformer"), config["attention_head_dim"])
    convert = SINGLE_FILE_LOADABLE_CLASSES[config["_class_name"]]["checkpoint_mapping_fn"]
    expected = convert(dict(tensors), config=config, qkv_layout="interleaved")
    folder = write_shards("FL2VA/transformer", "MiniMaxH3DiTModel", tensors)
    step = build("verify:transformer_fp32", **model("minimax_h3"), transformer=folder)
    assert_has(step, expected)
    assert passes(step)
    with pytest.raises(KilnError, match=r"is MiniMax H3's fl2va model, which is not the transformer_ref"):
        modelkiln.pipeline(**model("minimax_h3"), transformer_ref=folder, task="edit")


@slow
def test_ltx2s_connectors_are_gathered_from_the_files_that_have_them(build, model, observed_family):
    states = {
        part: state_of("ltx2_5", part) for part in observed_families.MINIATURES["ltx2_5"].parts if part != "scheduler"
    }
    states["connectors"] = {name: one + 0.25 for name, one in states["connectors"].items()}
    whole = observed_originals.ltx2_whole(states)
    projection = {name: one for name, one in whole.items() if name.startswith("text_embedding_projection.")}
    denoiser = {name.removeprefix("model.diffusion_model."): whole[name] for name in whole if name.startswith("model.")}
    stated = {"config": json.dumps({"transformer": {"rope_type": "interleaved"}})}
    settings = model("ltx2_5") | {
        "transformer": llama_cpp.write("dit.gguf", "ltxv", denoiser, **stated),
        "distilled": True,
    }
    with pytest.raises(KilnError, match=r"dit\.gguf has only some of the connectors\. Set connectors"):
        modelkiln.build("export:connectors_fp32", **settings)
    theirs = build("export:connectors_fp32", **settings, connectors=str(observed_family("ltx2_5")))
    assert_has(theirs, state_of("ltx2_5", "connectors"))
    step = build("trace:transformer_fp32", **settings, connectors=str(observed_family("ltx2_5")))
    assert step.spec.full_config["rope_type"] == "interleaved"

    assets = {name: torch.zeros(4, dtype=torch.uint8) for name in ("tokenizer_json", "hf_asset__chat_template.jinja")}
    gemma = observed_originals.gemma(states["text_encoder"]) | {
        "audio_projector.embedding_projection.weight": torch.ones(2)
    }
    with_projection = saved(gemma | projection | assets, "gemma4-with-proj.safetensors")
    for given in ({"connectors": saved(projection, "projection.safetensors")}, {"text_encoder": with_projection}):
        step = build("verify:connectors_fp32", **settings, **given)
        assert_has(step, states["connectors"])
        assert passes(step)
    expected = weights(build("export:text_encoder_fp32", **model("ltx2_5")))
    assert_same(weights(build("export:text_encoder_fp32", **settings, text_encoder=with_projection)), expected)


def as_stable_diffusion_cpp_stores(tensor):
    tensor = tensor.flatten(0, 1) if tensor.ndim == 5 else tensor
    while tensor.ndim > 1 and len(tensor) == 1:
        tensor = tensor[0]
    return tensor


@pytest.mark.parametrize("name", ["z_image", "wan", *(pytest.param(one, marks=slow) for one in ("sd3", "krea2"))])
def test_tensors_whose_shapes_gguf_has_changed(build, model, pipeline, name):
    settings = model(name)
    if name == "krea2":
        tensors, settings["distilled"] = observed_originals.krea2(state_of(name, "transformer")), False
        tensors["last.modulation.lin"] = tensors["last.modulation.lin"].flatten()
        tensors |= {"last.down.weight": torch.ones(2, 4), "last.up.weight": torch.ones(4, 2)}
    else:
        tensors = original(pipeline(name) / "transformer")
    stored = {key: as_stable_diffusion_cpp_stores(one) for key, one in tensors.items()}
    assert any(stored[key].shape != one.shape for key, one in tensors.items())
    expected = weights(build(TASK, **without_base(model(name))))
    step = build("verify:transformer_fp32", **settings, transformer=llama_cpp.write("a.gguf", "any", stored))
    assert_same(weights(step), expected)
    assert passes(step)
    if name == "wan":
        changes = {
            "patch_embedding.diff": tensors["patch_embedding.weight"],
            "blocks.0.diff_m": tensors["blocks.0.modulation"],
        }
        step = build("verify:transformer_fp32", **settings, transformer="a.gguf", loras=saved(changes, "lora.sft"))
        doubled = {key: 2 * expected[key] for key in ("patch_embedding.weight", "blocks.0.scale_shift_table")}
        assert_same(weights(step), expected | doubled)
        assert passes(step)


@pytest.mark.parametrize(
    ("stored", "shape", "expected"),
    [
        ([8], [1, 8], True),
        ([8, 4, 1, 1], [8, 4], True),
        ([32, 1, 2, 2], [8, 4, 1, 2, 2], True),
        ([12], [2, 6], True),
        ([4, 8], [8, 4], False),
        ([32, 2, 2], [8, 4, 2, 2], False),
        ([2, 6], [12], False),
    ],
)
def test_which_shapes_hold_the_same_values(stored, shape, expected):
    assert is_stored_form(stored, shape) == expected


def test_nan_in_the_layer_of_clip_that_sdxl_never_reads(build, model, pipeline, caplog):
    source = shutil.copytree(pipeline("sdxl"), "merge")
    last = miniatures.PIPELINES["sdxl"][1]["text_encoder"]["num_hidden_layers"] - 1
    settings = without_base(model("sdxl")) | {"prompt": "a cat", "steps": 2}
    expected = build("sample", **settings).outputs[0].read_bytes()

    def spoil(part, layer):
        def change(tensors):
            next(one for name, one in tensors.items() if f"layers.{layer}.mlp.fc1.weight" in name)[0, :3] = torch.nan

        edit_tensors(miniatures.weights_file(Path(source, part)), change)

    spoil("text_encoder", last)
    settings["source"] = source
    with caplog.at_level(logging.WARNING, "modelkiln"):
        modelkiln.load("text_encoder_fp32", source=source, backend="onnxruntime")
    assert "is not finite. No pipeline reads that layer" in caplog.text
    assert build("sample", **settings).outputs[0].read_bytes() == expected
    assert passes(build("verify:text_encoder_fp32", **settings))
    for part, layer in (("text_encoder", last - 1), ("text_encoder_2", last)):
        spoil(part, layer)
        with pytest.raises(KilnError, match="holds NaN"):
            build(f"export:{part}_fp32", **settings)


def test_an_unmarked_qwen_image_edit_is_never_guessed(build, model, pipeline):
    tensors = original(pipeline("qwen_edit") / "transformer")
    plain, named = (
        saved(tensors, "edit.sft"),
        llama_cpp.write("b.gguf", "qwen_image", tensors, **{"general.name": "QwenEdit2511"}),
    )
    marked = llama_cpp.write("marked.gguf", "qwen_image", tensors | {"__index_timestep_zero__": torch.zeros(0)})

    def zero_time(**settings):
        return opened(Path.cwd(), **settings).spec("transformer").full_config["zero_cond_t"]

    earlier, later = ({"source": pipeline(name), "base": pipeline(name)} for name in ("qwen_edit", "qwen_edit_plus"))
    assert [zero_time(**earlier, transformer=plain), zero_time(**later, transformer=plain)] == [False, True]
    assert zero_time(**earlier, transformer=marked)
    assert not zero_time(source=plain, base=pipeline("qwen_image"))
    for unknown in (
        {"source": plain, "references": 1},
        {"source": plain, "references": 1, "base": pipeline("qwen_image")},
        {"source": pipeline("qwen_edit_plus"), "transformer": plain},
        earlier | {"transformer": named},
    ):
        with pytest.raises(KilnError, match="Set zero_cond_t to true for Qwen-Image-Edit-2511"):
            zero_time(**unknown)
        assert [zero_time(**unknown, zero_cond_t=value) for value in (False, True)] == [False, True]


def test_wans_two_denoisers_in_each_others_places(pipeline):
    tensors, base = original(pipeline("wan_a14b") / "transformer"), pipeline("wan_a14b")
    high, low = saved(tensors, "Wan2.2_HighNoise.sft"), saved(tensors, "b.sft", {"model_type": "Wan2_2-T2V-A14B-low"})

    def sampling(**settings):
        found = opened(Path.cwd(), base=base, **settings)
        return found.family.sampling(found)

    for swapped in ({"source": low, "transformer_2": high}, {"source": low}):
        with pytest.raises(KilnError, match="the transformer of model 'default' is for low noise"):
            sampling(**swapped)
    for first in (high, low):
        assert "transformer_2" in sampling(source=first, transformer_2=low).components


def test_whether_a_klein_is_distilled(model, pipeline):
    distilled = shutil.copytree(pipeline("flux2_klein"), "distilled")
    index = Path(distilled, "model_index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": True}))
    tensors = original(pipeline("flux2_klein") / "transformer")

    def is_distilled(**settings):
        found = opened(Path.cwd(), text_encoder_out_layers="1,2", **settings)
        return found.family.sampling(found).options["is_distilled"]

    assert is_distilled(source=saved(tensors, "flux-2-klein-4b.sft"), base=distilled)
    with pytest.raises(KilnError, match="Set distilled to true or false"):
        is_distilled(source=saved(tensors, "flux-2-klein-base-4b.sft"), base=distilled)
    assert not is_distilled(source="flux-2-klein-base-4b.sft", base=distilled, distilled=False)
    assert is_distilled(source=pipeline("flux2_klein"), distilled=True)
    with pytest.raises(KilnError, match="distilled can have no effect"):
        is_distilled(source=pipeline("flux2_dev"), distilled=True)


@pytest.mark.parametrize(
    ("name", "origin", "given"),
    [
        ("flux_schnell", "text_encoder_2", "text_encoder"),
        ("flux_schnell", "text_encoder", "text_encoder_2"),
        ("sd3", "text_encoder_3", "text_encoder"),
    ],
)
def test_a_lone_encoder_is_told_its_right_name(model, pipeline, name, origin, given):
    file, settings = (
        saved(original(pipeline(name) / origin), "encoder.sft"),
        {"source": pipeline(name), "base": pipeline(name)},
    )
    with pytest.raises(KilnError, match=f"Set {origin} to it instead"):
        opened(Path.cwd(), **settings, **{given: file}).spec(given)
    assert opened(Path.cwd(), **settings, **{origin: file}).spec(origin).part == origin


def test_t5_and_umt5_are_not_taken_for_each_other(pipeline):
    t5, umt5 = (
        saved(original(pipeline(name) / part), f"{name}.sft")
        for name, part in (("flux_schnell", "text_encoder_2"), ("wan", "text_encoder"))
    )
    with pytest.raises(KilnError, match=r"holds a T5EncoderModel\. Name a file that holds a UMT5EncoderModel"):
        opened(Path.cwd(), source=pipeline("wan"), text_encoder=t5).spec("text_encoder")
    with pytest.raises(KilnError, match=r"holds a UMT5EncoderModel\. Name a file that holds a T5EncoderModel"):
        opened(Path.cwd(), source=pipeline("flux_schnell"), text_encoder_2=umt5).spec("text_encoder_2")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("post_upsample_res_blocks.0.conv1.weight", "is the latent_upsampler of LTX-2. Set source to such a pipeline"),
        ("model.layers.0.pre_feedforward_layernorm.weight", "is the text_encoder of LTX-2"),
        ("model.diffusion_model.patchify_proj.weight", "is LTX-Video. Its single files are not read"),
        ("time_text_embed.addition_t_embedding.weight", "is Qwen-Image-Layered, which is not supported"),
        ("face_encoder.padding_tokens", "is Wan Animate"),
    ],
)
def test_a_file_of_a_known_kind_is_not_called_unknown(tmp_path, name, message):
    with pytest.raises(KilnError, match=re.escape(message)):
        opened(tmp_path, source=write_sparse(tmp_path / "a.safetensors", {name: [2, 2]}))


@pytest.mark.parametrize("form", ["whole", "bare"])
def test_mistral_under_its_other_names(build, model, pipeline, form):
    tensors = load_file(miniatures.weights_file(pipeline("flux2_dev") / "text_encoder"))
    if form == "bare":
        tensors = {
            name: one
            for name, one in original(pipeline("flux2_dev") / "text_encoder").items()
            if name.startswith("model.")
        }
    expected = weights(build("export:text_encoder_fp32", **without_base(model("flux2_dev"))))
    assert_same(
        weights(build("export:text_encoder_fp32", **model("flux2_dev"), text_encoder=saved(tensors, "m.sft"))), expected
    )

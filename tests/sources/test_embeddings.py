"""Textual inversion files reach the tokenizers and the text encoders, as they do in diffusers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from support import reference
from support.adapters import kohya, pairs
from support.drawing import ORT, assert_same_picture, drawn, shipped, theirs, written
from support.reference import psnr
from support.workspace import opened

pytestmark = pytest.mark.usefixtures("sized_engines")


def vectors(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_every_form_of_file_gives_diffusers_ids_and_picture(build, pipeline, tmp_path):
    (tmp_path / "run").mkdir()
    save_file({"<toy>": vectors(3, 32)}, "run/learned_embeds.safetensors")
    torch.save({"<one>": vectors(32, seed=1).half()}, "one.bin")
    web = {"string_to_token": {"*": 265}, "string_to_param": {"*": torch.nn.Parameter(vectors(2, 32, seed=2))}}
    torch.save(web | {"name": "inkstyle", "step": 500}, "renamed.pt")
    save_file({"emb_params": vectors(2, 32, seed=3)}, "EasyNegative.safetensors")
    listed = ["run", "one.bin", "renamed.pt", "EasyNegative.safetensors", {"source": "one.bin", "token": "<again>"}]
    pipe, prompt = theirs(pipeline("sd2")), "the <toy> of <one>, inkstyle EasyNegative <again>"
    before = drawn(pipe, prompt)
    tokens = [None, None, None, "EasyNegative", "<again>"]
    for file, token in zip(["run", *listed[1:4], "one.bin"], tokens, strict=True):
        pipe.load_textual_inversion(file, token)
    expected = drawn(pipe, prompt)
    assert psnr(before, expected) < 35

    step = build("sample", source=pipeline("sd2"), embeddings=listed, prompt=prompt, seed=7, steps=3, **ORT)
    assert_same_picture(written(step), expected, "sample")
    build("compile:text_encoder_fp32", source=pipeline("sd2"), embeddings=listed[:2], **ORT)
    assert build.ran == ["checkpoint:text_encoder", "export:text_encoder_fp32", "compile:text_encoder_fp32"]
    build("export:tokenizer", source=pipeline("sd2"))
    assert not list(step.folder.parent.glob("tokenizer/tokenizer*.json"))

    bundle = shipped(build, tmp_path, pipeline("sd2"), embeddings=listed, **ORT)
    assert_same_picture(drawn(modelkiln.pipeline(bundle=bundle), prompt), expected, "bundle")
    spelt_out = pipe.maybe_convert_prompt(prompt, pipe.tokenizer)
    ids = pipe.tokenizer(spelt_out, padding="max_length").input_ids
    assert (
        transformers.AutoTokenizer.from_pretrained(bundle / "tokenizer")(spelt_out, padding="max_length").input_ids
        == ids
    )
    recorded = json.loads((bundle / "bundle.json").read_text())["components"]["text_encoder"]["embeddings"]
    assert [each["token"] for each in recorded] == ["<toy>", "<one>", "inkstyle", "EasyNegative", "<again>"]
    pytest.importorskip("onnxruntime_extensions")
    assert modelkiln.load("tokenizer", bundle=bundle)([spelt_out])["input_ids"].tolist() == [ids]


@pytest.mark.slow
def test_sdxl_takes_one_for_each_encoder(build, pipeline):
    save_file(halves := {"clip_l": vectors(2, 32), "clip_g": vectors(2, 48)}, "paper.safetensors")
    pipe = theirs(pipeline("sdxl"))
    pipe.load_textual_inversion(halves["clip_l"], "paper", pipe.tokenizer, pipe.text_encoder)
    pipe.load_textual_inversion(halves["clip_g"], "paper", pipe.tokenizer_2, pipe.text_encoder_2)
    settings = {"source": pipeline("sdxl"), "embeddings": "paper.safetensors", **ORT}
    assert_same_picture(
        written(build("sample", prompt="the paper", seed=7, steps=3, **settings)), drawn(pipe, "the paper")
    )
    assert (
        json.loads(build("verify:text_encoder_2_fp32", **settings).outputs[0].read_text())["engine"]["result"]
        == "passed"
    )


def test_what_would_be_read_wrongly_is_refused(build, pipeline, tmp_path):
    files = {
        "wide": {"emb_params": vectors(2, 48)},
        "xl": {"clip_l": vectors(2, 32), "clip_g": vectors(2, 48)},
        "pair": {"one": vectors(1, 32), "two": vectors(1, 32)},
        "whole": {"emb_params": torch.ones(2, 32).int()},
        "conv": {"weight": vectors(2, 2, 3, 3)},
        "th": {"emb_params": vectors(1, 32)},
        "fine": {"<fine>": vectors(1, 32)},
    }
    for name, tensors in files.items():
        save_file(tensors, f"{name}.sft")
    longer = shutil.copytree(pipeline("sd2") / "tokenizer", tmp_path / "longer")
    (longer / "added_tokens.json").write_text('{"<old>": 518}')
    refusals = {
        "48 wide, and this model takes vectors that are 32 wide": {"embeddings": "wide.sft"},
        "has 'clip_g'": {"embeddings": "xl.sft"},
        "among its 2 tensors, and this model's encoders take only 'clip_l'": {"embeddings": "pair.sft"},
        "2 vectors of I32": {"embeddings": "whole.sft"},
        "no textual inversion embedding": {"embeddings": "conv.sft"},
        "'th', which is a token of": {"embeddings": "th.sft"},
        "as another embedding is": {"embeddings": ["fine.sft", {"source": "th.sft", "token": "<FINE>"}]},
        "has 519 tokens and its encoder has 518": {"embeddings": "fine.sft", "tokenizer": longer},
        "no part that takes textual inversion": {"embeddings": "fine.sft", "source": pipeline("z_image")},
        "unknown key 'tokn'": {"embeddings": [{"source": "fine.sft", "tokn": "a"}]},
    }
    for words, settings in refusals.items():
        with pytest.raises(KilnError, match=words):
            build("export:tokenizer", **{"source": pipeline("sd2")} | settings)


def write_lora(file, source, embeddings):
    tensors = {f"bundle_emb.{key}": tensor for key, tensor in embeddings.items()}
    layers = pairs(reference.load(source / "unet"), lambda name: name.endswith("to_v"))
    save_file(kohya("lora_unet_", layers) | tensors, file)
    return file


@pytest.mark.slow
def test_a_loaded_model_takes_only_the_embeddings_that_it_was_built_with(build, pipeline, tmp_path):
    settings = {"source": pipeline("sd2"), "runtime_weights": True, **ORT}
    pipe, unet = modelkiln.pipeline(**settings), modelkiln.load("unet_fp32", **settings)
    file = write_lora("ink.safetensors", pipeline("sd2"), {"inky.clip_l": vectors(2, 32)})
    for load in (pipe.load_lora_weights, lambda file: unet.set_loras([(file, 0.5)])):
        with pytest.raises(KilnError, match=r"ink\.safetensors has the embedding 'inky'.* `embeddings` or `loras`"):
            load(file)
    assert not pipe.get_list_adapters()

    expected = theirs(pipeline("sd2"))
    expected.load_lora_weights(write_lora("plain.safetensors", pipeline("sd2"), {}))
    expected.load_textual_inversion(vectors(2, 32), "inky")
    bundle = shipped(build, tmp_path, settings.pop("source"), embeddings=file, **settings)
    in_project = modelkiln.pipeline(source=pipeline("sd2"), embeddings=file, **settings)
    for pipe in (in_project, modelkiln.pipeline(bundle=bundle)):
        pipe.load_lora_weights(file)
        assert_same_picture(drawn(pipe, "the inky"), drawn(expected, "the inky"))


def test_a_loras_embeddings_give_diffusers_picture(build, pipeline):
    source, prompt = pipeline("sd2"), "the inky of v1.5"
    bundled = {"inky.string_to_param.*": vectors(2, 32), "inky.string_to_token.*": torch.tensor(265)}
    file = write_lora("ink.safetensors", source, bundled | {"v1.5.emb_params": vectors(1, 32, seed=1)})
    pipe = theirs(source)
    pipe.load_lora_weights(write_lora("plain.safetensors", source, {}))
    before = drawn(pipe, prompt)
    pipe.load_textual_inversion([vectors(2, 32), vectors(1, 32, seed=1)], ["inky", "v1.5"])
    expected = drawn(pipe, prompt)
    assert psnr(before, expected) < 35
    step = build("sample", source=source, loras=file, prompt=prompt, seed=7, steps=3, **ORT)
    assert_same_picture(written(step), expected)


def test_a_loras_embeddings_are_added_once_or_refused(build, pipeline, tmp_path):
    def added(name="sd2", part="text_encoder", **settings):
        return [
            (found.token, found.key) for found in opened(tmp_path, source=pipeline(name), **settings).embeddings(part)
        ]

    write_lora("a.sft", pipeline("sd2"), {"inky.emb_params": vectors(2, 32)})
    write_lora("b.sft", pipeline("sd2"), {"inky.emb_params": vectors(2, 32, seed=1)})
    write_lora("xl.sft", pipeline("sd2"), {"inky.clip_l": vectors(2, 32), "inky.clip_g": vectors(2, 48)})
    save_file({"emb_params": vectors(2, 32)}, "inky.sft")
    assert added(loras="a.sft,a.sft:0.5") == added(embeddings="a.sft") == [("inky", "bundle_emb.inky.emb_params")]
    assert added(loras="a.sft,b.sft:0", embeddings="inky.sft") == [("inky", "emb_params")]
    assert added("sdxl", "text_encoder_2", loras="xl.sft") == [("inky", "bundle_emb.inky.clip_g")]
    with pytest.raises(KilnError, match=r"b\.sft has an embedding called 'inky', as another embedding is, in .*a\.sft"):
        added(loras="a.sft,b.sft")
    with pytest.raises(KilnError, match=r"The embedding 'inky' in .* has 'clip_g'.* without its bundle_emb"):
        added(loras="xl.sft")
    with pytest.raises(KilnError, match="Z-Image takes no textual inversion"):
        opened(tmp_path, source=pipeline("z_image"), loras="a.sft").loras("transformer")[0].parts()


@pytest.mark.slow
def test_a_tokenizer_waits_for_a_lora_that_is_still_on_the_hub(kiln, hub, tmp_path):
    (tmp_path / "ink").mkdir()
    write_lora(tmp_path / "ink" / "ink.safetensors", kiln.folder / "model", {"inky.clip_l": vectors(1, 32)})
    hub.publish("acme/ink", tmp_path / "ink")
    kiln.run("export:tokenizer")
    kiln.run("plan", "loras=acme/ink")
    assert kiln.states("loras=acme/ink")["export:tokenizer"] == "stale"
    assert "ink.safetensors" not in hub.downloads
    assert kiln.run("export:tokenizer", "loras=acme/ink").ran == ["export:tokenizer"]
    assert "inky" in (kiln.artifact("tokenizer") / "tokenizer.json").read_text()

"""A bundle's pipeline takes the weights of any model that means the same, however its files are spelt."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import transformers

import modelkiln
from modelkiln import KilnError
from modelkiln.models import registry
from modelkiln.runtime import interchange
from modelkiln.runtime.tokenizers import read_tokenizer
from modelkiln.store.keys import File
from support import miniatures
from support.drawing import LAYERS, ORT, assert_same_picture, drawn, theirs, with_scheduler
from support.workspace import edit_json

PROMPT = "the lighthouse"
pytestmark = pytest.mark.usefixtures("sized_engines")


@pytest.fixture
def fleet(pipeline, tmp_path):
    """Writes a project of a base model and Alice's fine-tune, which diffusers has loaded and saved."""

    def write(name):
        for seed, folder in enumerate(("base", "trained")):
            edit_json(
                shutil.copytree(pipeline(name, seed), tmp_path / folder) / "model_index.json", controlnet=[None] * 2
            )
            if name == "sd2":
                # Stable Diffusion's pipeline corrects two of this class's defaults, and saves them so.
                with_scheduler(tmp_path / folder, "DDIMScheduler")
        pipe = theirs(tmp_path / "trained")
        if isinstance(pipe.text_encoder, transformers.CLIPTextModel):
            del vars(pipe.text_encoder)["text_model"]
        pipe.save_pretrained(tmp_path / "alice")
        text = "source = 'base'\nruntime_weights = true\nengines_only = true\nout = 'served'\n"
        (tmp_path / "modelkiln.toml").write_text(text + "[models.alice]\nsource = 'alice'\n")

    return write


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sd2",
        "sdxl",
        "flux2_klein",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("sd3", "flux_xlabs", "z_image", "qwen_image", "wan")
        ),
    ],
)
def test_a_model_that_diffusers_has_saved_again_is_taken(build, fleet, tmp_path, name):
    settings, call = {"flux2_klein": (LAYERS, LAYERS), "wan": ({"frames": 5}, {"num_frames": 5})}.get(name, ({}, {}))
    fleet(name)
    pipe = modelkiln.pipeline(bundle=build("bundle", include="alice", **ORT, **settings).folder)
    pipe.set_weights("alice")
    assert_same_picture(drawn(pipe, PROMPT), drawn(theirs(tmp_path / "trained"), PROMPT, **call))


@pytest.mark.slow
def test_a_customers_pipeline_and_engine_keep_that_customer(build, fleet, tmp_path):
    fleet("sd2")
    bundle, latents = build("bundle", include="alice", **ORT).folder, np.ones((1, 4, 8, 12), np.float32)
    pipe, decoder = modelkiln.pipeline("alice", bundle=bundle), modelkiln.load("alice/vae_decoder", bundle=bundle)
    hers, decoded = drawn(pipe, PROMPT), decoder(latents)["sample"]
    pipe.set_weights()
    decoder.set_weights(bundle=bundle)
    assert np.array_equal(drawn(pipe, PROMPT), hers) and np.array_equal(decoder(latents)["sample"], decoded)
    for name in ("default", None):
        pipe.set_weights(name)
        assert_same_picture(drawn(pipe, PROMPT), drawn(theirs(tmp_path / "base"), PROMPT))


EDITS = {
    "scheduler/scheduler_config.json": ({"beta_end": 0.012}, "another scheduler: its beta_end is 0.012, not 0.02"),
    "vae/config.json": ({"scaling_factor": 0.5}, "another config of its vae_decoder: its scaling_factor is 0.5, not"),
    "tokenizer/tokenizer_config.json": ({"pad_token": "!"}, "another tokenizer: its "),
}


@pytest.mark.slow
def test_what_set_weights_refuses_the_bundle_refuses_first(build, fleet, tmp_path):
    fleet("sd2")
    pipe = modelkiln.pipeline(bundle=build("bundle", **ORT).folder)
    for name, (changes, words) in EDITS.items():
        kept = (file := tmp_path / "alice" / name).read_bytes()
        edit_json(file, **changes)
        with pytest.raises(KilnError, match=f"Model 'alice' has {words}"):
            build("bundle", include="alice", **ORT)
        build("bundle", source="alice", **ORT)
        with pytest.raises(KilnError, match=words):
            pipe.set_weights()
        file.write_bytes(kept)


def read(folder, component):
    return read_tokenizer(component, {file.name: File(file, "") for file in folder.iterdir()})


@pytest.mark.slow
@pytest.mark.published
@pytest.mark.parametrize("name", ["sd15/tokenizer", "sdxl/tokenizer_2", "flux-schnell/tokenizer_2"])
def test_a_published_tokenizer_means_the_same_once_it_is_saved_again(tmp_path, name):
    def behaviour(folder):
        return interchange._behaviour(read(folder, registry().components["tokenizer"]))

    tokenizer = transformers.AutoTokenizer.from_pretrained(miniatures.PUBLISHED / name)
    tokenizer("a cat", padding="max_length", max_length=9, truncation=True)
    tokenizer.save_pretrained(tmp_path / "again")
    assert behaviour(tmp_path / "again") == behaviour(miniatures.PUBLISHED / name)
    tokenizer.add_tokens(["<toy>"])
    tokenizer.save_pretrained(tmp_path / "again")
    assert behaviour(tmp_path / "again") != behaviour(miniatures.PUBLISHED / name)


@pytest.mark.parametrize(("name", "part"), [("qwen_edit", "processor"), ("wan_i2v", "image_processor")])
def test_a_processor_means_the_same_once_it_is_saved_again(pipeline, tmp_path, name, part):
    component = registry().components[part]
    reader = read(pipeline(name) / part, component)
    for saved in (reader.tokenizer, reader.image_processor) if part == "processor" else [reader]:
        saved.save_pretrained(tmp_path / "again")
    assert interchange._behaviour(read(tmp_path / "again", component)) == interchange._behaviour(reader)
    edit_json(tmp_path / "again" / "preprocessor_config.json", image_mean=[0, 0, 0])
    assert interchange._behaviour(read(tmp_path / "again", component)) != interchange._behaviour(reader)


def test_a_file_that_the_record_does_not_list_is_not_read(build, pipeline):
    bundle = build("bundle", source=pipeline("sd2"), engines_only=True, **ORT).folder
    other = transformers.CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[])
    other.backend_tokenizer.save(str(bundle / "tokenizer" / "tokenizer.json"))
    assert modelkiln.pipeline(bundle=bundle).tokenizer(PROMPT) == theirs(pipeline("sd2")).tokenizer(PROMPT)


@pytest.mark.slow
def test_every_pipeline_tells_how_it_corrects_a_scheduler():
    names = {name for family in registry().families for name in family.pipelines}
    for family in registry().families:
        stem = family.pipelines[0].removesuffix("Pipeline")
        kinds = ("", "ControlNet") if "controlnet" in family.parts else ("", "Klein")
        names |= {f"{stem}{kind}{task}Pipeline" for kind in kinds for task in ("Img2Img", "Inpaint")}
    config = json.dumps({"_class_name": "DDIMScheduler"})
    names = sorted(name for name in names if hasattr(diffusers, name))
    offsets = {name: interchange._bare_scheduler(name, config, "ddim")["steps_offset"] for name in names}
    assert (offsets["StableDiffusionPipeline"], offsets["StableDiffusionXLPipeline"]) == (1, 0)

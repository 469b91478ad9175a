"""The diffusion transformers build from single files, LoRAs and the hub as they do from folders, and can be bundled."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import modelkiln
from modelkiln import KilnError
from modelkiln.config.load import load_project
from modelkiln.models import find_network
from modelkiln.models.spec import NOT_IN_GRAPH
from modelkiln.plan import Plan
from modelkiln.sources.seed import stored_shapes
from support import miniatures, original_transformers, originals, reference
from support.single_files import assert_same, lora_for, original, passes, saved, spelt, weights
from support.workspace import write_sparse

pytestmark = pytest.mark.usefixtures("in_the_project")
slow = pytest.mark.slow
ORT = {"backend": "onnxruntime", "height": 64, "width": 96}


FILES = [
    ("z_image", "transformer"),
    ("z_image", "text_encoder"),
    ("wan_i2v", "transformer"),
    ("wan_a14b", "transformer_2"),
    ("wan", "text_encoder"),
    ("wan_5b", "vae_decoder"),
    ("wan_5b", "vae_encoder"),
    ("qwen_edit_plus", "transformer"),
    ("qwen_image", "text_encoder"),
    ("qwen_edit_plus", "vision_encoder"),
    ("flux2_dev", "transformer"),
    ("flux2_dev", "text_encoder"),
    ("flux2_klein", "vae_decoder"),
    ("flux_union", "controlnet"),
    ("flux_xlabs", "controlnet"),
    ("sd3", "transformer"),
    ("sd3", "text_encoder_3"),
    ("taesd", "vae_decoder"),
]


@pytest.mark.parametrize(("name", "component"), [FILES[0], *(pytest.param(*each, marks=slow) for each in FILES[1:])])
def test_a_single_file_in_scaled_fp8_is_read_as_its_folder_is(build, pipeline, tmp_path, name, component):
    settings, task = ORT | miniatures.settings(name) | {"source": pipeline(name)}, f"export:{component}_fp32"
    step = build(task, **settings)
    expected, part = weights(step), step.spec.part
    tensors = original(pipeline(name) / part)
    # The miniatures' heads and norms are not the published ones, so their configs come from the base.
    settings |= {"base": pipeline(name)}
    assert_same(weights(build(task, **settings, **{part: saved(tensors, "plain.safetensors")})), expected)

    if "vae" not in component:
        stored, metadata, meant = originals.scaled_fp8(tensors, "comfy_quant")
        expected = weights(build(task, **settings, **{part: saved(meant, "meant.safetensors")}))
        assert_same(weights(build(task, **settings, **{part: saved(stored, "plain.safetensors", metadata)})), expected)
    assert passes(build(f"verify:{component}_fp32", **settings, **{part: "plain.safetensors"}))


@slow
@pytest.mark.parametrize("class_name", ["AutoencoderKLWan", "AutoencoderKLQwenImage"])
def test_one_vae_file_serves_wan_and_qwen_image(build, pipeline, tmp_path, class_name):
    # diffusers' converter knows only the published number of blocks.
    config = miniatures.newer.WAN_VAE | {"_class_name": class_name, "num_res_blocks": 2}
    name, folder = "wan" if "Wan" in class_name else "qwen_image", miniatures.write_part(tmp_path / "vae", config)
    expected = weights(build("export:vae_decoder_fp32", vae=folder))
    file = saved(original(folder), "vae.safetensors")
    for others in ({"source": pipeline(name)}, {"transformer": pipeline(name) / "transformer"}):
        step = build("export:vae_decoder_fp32", vae=file, **others)
        assert find_network(step.spec.module.network).architecture.name == class_name
        assert step.spec.full_config["latents_mean"] == (config["latents_mean"] if "source" in others else None)
        assert_same(weights(step), expected)


@slow
def test_taesd_takes_the_place_of_any_vae_and_keeps_its_own_scale(build, pipeline, tmp_path):
    config = miniatures.newer.TINY_VAE | {"latent_channels": 16}
    folder = miniatures.write_part(
        tmp_path / "taef1", {key: value for key, value in config.items() if "num_" not in key}
    )
    checkpoint = originals.of_miniature("sd2", pipeline("sd2")) | {"scale_factor": torch.tensor(0.2)}
    sources = [pipeline(name) for name in ("sdxl", "kontext", "z_image", "sd3")] + [
        saved(checkpoint, "sd2.safetensors")
    ]
    for source, vae in ((source, vae) for source in sources for vae in (folder, saved(original(folder), "taef1.sft"))):
        spec = build("trace:vae_decoder_fp32", source=source, vae=vae).spec
        assert spec.module.network == "tiny_vae_decoder"
        assert (spec.full_config["scaling_factor"], spec.full_config["shift_factor"]) == (1, 0)


@slow
def test_a_file_with_every_part_of_sd3(build, pipeline):
    folder, places = pipeline("sd3_clip_l"), {"transformer": "model.diffusion_model.", "vae": "first_stage_model."}
    places |= {f"text_encoder{n}": f"text_encoders.clip_{size}.transformer." for n, size in (("", "l"), ("_2", "g"))}
    tensors = {prefix + key: each for part, prefix in places.items() for key, each in original(folder / part).items()}
    settings = {"prompt": "a", "steps": 2, **ORT}
    expected = build("sample", source=folder, **settings).outputs[0].read_bytes()
    base = shutil.copytree(folder, "base", ignore=shutil.ignore_patterns("*.safetensors"))
    step = build("sample", source=saved(tensors, "sd3.safetensors"), base=base, artifacts="other", **settings)
    assert step.outputs[0].read_bytes() == expected


PUBLISHED = [
    *(f"{name}/transformer" for name in ["z-image", "wan21-t2v-1.3b", "wan22-ti2v-5b", "wan22-i2v-a14b", "qwen-image"]),
    *(f"{name}/transformer" for name in ["flux2-dev", "flux2-klein-4b", "flux1-fill-dev", "sd35-medium", "sd35-large"]),
    *(f"{name}/text_encoder" for name in ["z-image", "flux2-klein-9b", "flux2-dev", "qwen-image", "wan21-t2v-1.3b"]),
    *(f"{name}/vae" for name in ["wan21-t2v-1.3b", "wan22-ti2v-5b", "flux2-dev"]),
    "taesd",
]
# These bound a length, or are read only for generating text or for the tower that FLUX.2 does not use.
NO_EFFECT = re.compile(
    r"_.*|.*_token_(id|index)|max_(position_embeddings|window_layers)|tie_word_embeddings|vision_config|clip_output"
    r"|num_decoder_layers|scalable_attention|tokenizer_class|is_encoder_decoder|scale_decoder_outputs"
)


def differences(ours, theirs, tower=False):
    for key in theirs.keys() - NOT_IN_GRAPH:
        if NO_EFFECT.fullmatch(key) and not (tower and key in ("vision_config", "image_token_id")):
            continue
        if isinstance(theirs[key], dict) and key in ours:
            yield from differences(ours[key], theirs[key])
        elif key in ours and ours[key] != theirs[key]:
            yield key, ours[key], theirs[key]


@slow
@pytest.mark.published
@pytest.mark.parametrize("published", PUBLISHED)
def test_a_real_files_shapes_give_the_published_config(tmp_path, published):
    config = json.loads((miniatures.PUBLISHED / published / "config.json").read_text())
    part = published.partition("/")[2] or "vae"
    tensors = {name: torch.empty(shape, device="meta") for name, shape in stored_shapes(config).items()}
    shapes = {name: list(each.shape) for name, each in original_transformers.of(tensors, config).items()}
    (folder := tmp_path / "folder").mkdir()
    shutil.copy(miniatures.PUBLISHED / published / "config.json", folder)
    write_sparse(folder / "model.safetensors", {})
    found = [
        Plan(load_project(tmp_path, {part: str(source)})).models["default"].open().config(part)
        for source in (write_sparse(tmp_path / "file.safetensors", shapes), folder)
    ]
    assert list(differences(*found, tower=published == "qwen-image/text_encoder")) == []


@pytest.mark.parametrize(
    "name", ["z_image", *(pytest.param(each, marks=slow) for each in ("wan_i2v", "qwen_image", "flux2_dev", "sd3"))]
)
def test_a_lora_of_every_layer_is_merged_under_each_kind_of_name(build, pipeline, tmp_path, name):
    folder, task = pipeline(name) / "transformer", "export:transformer_fp32"
    settings = ORT | miniatures.settings(name) | {"source": pipeline(name)}
    layers, merged = lora_for(original(folder))
    expected = weights(build(task, **settings, transformer=saved(merged, "merged.sft"), base=pipeline(name)))
    for style in ("kohya", "diffusion_model"):
        assert_same(
            weights(build(task, **settings, loras=saved(spelt(layers, style), "a.sft") + ":0.5")), expected, 1e-6
        )

    # `verify` has diffusers load this one, and says so if it cannot.
    layers, _ = lora_for(load_file(miniatures.weights_file(folder)))
    step = build("verify:transformer_fp32", **settings, loras=saved(spelt(layers, "transformer"), "b.sft") + ":0.5")
    assert passes(step)
    assert "not checked" not in step.step.manifest_path.read_text()


@slow
def test_a_lora_that_was_extracted_from_two_wan_models(build, pipeline):
    before, after = (original(pipeline("wan", seed) / "transformer") for seed in (0, 1))
    endings = {".weight": ".diff", ".bias": ".diff_b", ".modulation": ".diff_m"}
    differences = {
        f"diffusion_model.{name.removesuffix(old)}{new}": after[name] - before[name]
        for name in before
        for old, new in endings.items()
        if name.endswith(old)
    }
    expected = weights(build("export:transformer_fp32", source=pipeline("wan", 1)))
    step = build("export:transformer_fp32", source=pipeline("wan"), loras=saved(differences, "turbo.sft"))
    assert_same(weights(step), expected, 1e-6)


@slow
def test_a_lora_for_wan_2_2_says_which_transformer_it_is_for(build, pipeline):
    settings, parts = ORT | {"source": pipeline("wan_a14b"), "frames": 5}, ("transformer", "transformer_2")
    layers, _ = lora_for(original(pipeline("wan_a14b") / "transformer"), lambda name: "attn" in name)
    file = saved(spelt(layers, "diffusion_model"), "low.safetensors")
    with pytest.raises(KilnError, match='Give the LoRA part = "transformer_2" or the other'):
        build("export:transformer_fp32", **settings, loras=file)
    with pytest.raises(KilnError, match=r"and no transformer_2\. Remove its `part`"):
        build("export:transformer_fp32", source=pipeline("wan"), loras=f"{file}@transformer_2")

    plain = [weights(build(f"export:{part}_fp32", **settings)) for part in parts]
    steps = [build(f"verify:{part}_fp32", **settings, loras=f"{file}:0.5@transformer_2") for part in parts]
    assert all(passes(step) and "not checked" not in step.step.manifest_path.read_text() for step in steps)
    assert_same(weights(steps[0]), plain[0])
    with pytest.raises(AssertionError):
        assert_same(weights(steps[1]), plain[1])

    pipe = modelkiln.pipeline(**settings, runtime_weights=True)
    pipe.load_lora_weights(file, adapter_name="high")
    pipe.load_lora_weights(file, adapter_name="low", load_into_transformer_2=True)
    assert pipe.get_list_adapters() == {"transformer": ["high"], "transformer_2": ["low"]}
    pipe.unload_lora_weights()
    (engine := pipe.transformer_2.engine).set_loras([(file, 0.5)])
    inputs = reference.random_inputs(steps[1].spec.module.signature, steps[1].spec.opt_sizes)
    merged = modelkiln.load("transformer_2_fp32", **settings, loras=f"{file}:0.5@transformer_2")
    assert reference.worst_error(engine(**inputs), merged(**inputs)) < 1e-5


@pytest.mark.parametrize(
    "name",
    [
        "z_image",
        *(pytest.param(each, marks=slow) for each in ("wan_i2v", "qwen_edit_plus", "flux2_klein", "flux_union")),
    ],
)
def test_a_bundle_has_every_component_and_needs_no_checkpoint(build, pipeline, tmp_path, name):
    source = shutil.copytree(pipeline(name), tmp_path / "model")
    settings = ORT | miniatures.settings(name) | {"source": source}
    folder, spec = build("bundle", **settings).folder, build("compile:transformer_fp32", **settings).spec
    shutil.rmtree(source)
    components = json.loads((folder / "bundle.json").read_text())["components"]
    assert {"tokenizer", "text_encoder", "transformer", "vae_decoder", "vae_encoder"} <= components.keys()
    engines = {each: modelkiln.load(each, bundle=folder) for each in components if components[each]["engines"]}
    inputs = reference.random_inputs(spec.module.signature, spec.opt_sizes)
    expected = reference.outputs("transformer", reference.load(pipeline(name) / "transformer"), inputs)
    assert reference.worst_error(engines["transformer"](**inputs), expected) < 1e-4
    for each in components.keys() - engines.keys():
        assert {file.name for file in (folder / each).iterdir()} == {
            file.name for file in (pipeline(name) / each).iterdir()
        }
        with pytest.raises(KilnError, match="is its own files, and has no graph"):
            modelkiln.load(each, bundle=folder)


def test_a_tokenizer_with_no_graph_is_its_files(build, pipeline, tmp_path):
    source = shutil.copytree(pipeline("z_image"), tmp_path / "model")
    folder = build("export:tokenizer", source=source).folder
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    with pytest.raises(KilnError, match=r"Give the folder that modelkiln.build\('tokenizer'\) writes"):
        modelkiln.load("tokenizer", source=source)
    (source / "tokenizer" / "chat_template.jinja").unlink()
    build("export:tokenizer", source=source)
    assert build.ran == ["checkpoint:tokenizer", "export:tokenizer"]
    assert not transformers.AutoTokenizer.from_pretrained(folder).chat_template

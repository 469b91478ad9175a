"""Original single files, pickles and the other forms in which checkpoints come."""

import json
import shutil
import zipfile

import diffusers
import numpy as np
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm
from safetensors.torch import load_file, save_file

from modelkiln.config.load import load_project
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.families.flux import original as flux
from modelkiln.models.families.stable_diffusion import clip_files, single_file, unet_shapes
from modelkiln.models.networks import t5
from modelkiln.plan import Plan
from modelkiln.sources.configs import ConfigResolver
from modelkiln.weights.evaluate import whole
from modelkiln.weights.formats.index import stored_tensors
from support import miniatures, originals, reference
from support.foreign_files import Callback, Payload
from support.matching import assert_holds
from support.workspace import NEW_WEIGHTS, TASK, write_sparse


@pytest.fixture
def original(pipeline, tmp_path):
    def write(name, change=lambda tensors: tensors, metadata=None):
        save_file(change(originals.of_miniature(name, pipeline(name))), tmp_path / "model.safetensors", metadata)
        return {"source": tmp_path / "model.safetensors", "base": pipeline(name, seed=1)}

    return write


@pytest.mark.parametrize(
    ("name", "component", "part"),
    [
        ("sd1", "unet", "unet"),
        ("sd1", "controlnet", "controlnet"),
        ("sd1", "vae_decoder", "vae"),
        ("sd1", "vae_encoder", "vae"),
        ("sd1", "text_encoder", "text_encoder"),
        ("sd2", "unet", "unet"),
        ("sd2", "text_encoder", "text_encoder"),
        ("sdxl", "unet", "unet"),
        ("sdxl", "text_encoder", "text_encoder"),
    ],
)
def test_matches_diffusers_own_loader(build, original, name, component, part):
    sources = original(name)
    class_name = miniatures.class_of(miniatures.PIPELINES[name][1][part])
    if part == "text_encoder":
        tensors = load_file(sources["source"])
        model = create_diffusers_clip_model_from_ldm(
            getattr(transformers, class_name), tensors, part, str(sources["base"])
        )
    else:
        loader = getattr(diffusers, class_name).from_single_file
        model = loader(str(sources["source"]), config=str(sources["base"]), subfolder=part, local_files_only=True)
    assert_holds(build(f"export:{component}_fp32", **sources), model)


@pytest.mark.parametrize("part", ["controlnet", "text_encoder_2"])
def test_sdxl_parts_equal_the_folder_that_they_were_made_from(build, original, pipeline, part):
    # diffusers' loader drops this ControlNet's added embedding, and knows this encoder only at full size.
    assert_holds(build(f"export:{part}_fp32", **original("sdxl")), reference.load(pipeline("sdxl") / part))


@pytest.mark.slow
def test_flux_matches_diffusers_own_loader(build, tmp_path):
    from modelkiln.sources.seed import seeded_tensors

    # diffusers' converter knows only the real width.
    config = {"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1, "guidance_embeds": True}
    tensors = {name: torch.from_numpy(values).bfloat16() for name, values in seeded_tensors(config).items()}
    save_file(originals.flux(tensors, config), file := tmp_path / "flux1-dev.sft")
    del tensors
    (tmp_path / "config").mkdir()
    (tmp_path / "config" / "config.json").write_text(json.dumps(config))
    model = diffusers.FluxTransformer2DModel.from_single_file(
        load_file(file), config=str(tmp_path / "config"), dtype=torch.bfloat16
    )
    step = build("export:transformer_bf16", source=file)
    assert_holds(step, model, torch.bfloat16)
    shutil.rmtree(tmp_path)


# These are small, but have the usual values of what no shape shows, such as heads that are 64 wide.
_BLOCKS = {key: miniatures.UNET[key] for key in ("down_block_types", "up_block_types", "layers_per_block")}
SD1_UNET = _BLOCKS | {"block_out_channels": [64, 128, 128], "cross_attention_dim": 768}
SD2_UNET = SD1_UNET | {"cross_attention_dim": 1024, "attention_head_dim": [1, 2, 2], "use_linear_projection": True}
SDXL_UNET = SD2_UNET | {
    "cross_attention_dim": 2048,
    "transformer_layers_per_block": [1, 2, 3],
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
CLIP_L = miniatures.OLD_TEXT | {"hidden_size": 768, "num_attention_heads": 12, "projection_dim": 768}
CLIP_G = CLIP_L | {"hidden_size": 1280, "num_attention_heads": 20, "hidden_act": "gelu"}
VAE = miniatures.VAE | {"block_out_channels": [32, 32, 64, 64], "norm_num_groups": 32}
SMALL = {
    "sd1 unet": ("unet", SD1_UNET),
    "sd2 unet": ("unet", SD2_UNET | {"upcast_attention": True}),
    "sdxl unet": ("unet", SDXL_UNET),
    "sd1 vae": ("vae_decoder", VAE),
    "flux vae": ("vae_decoder", VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}),
    "clip l": ("clip_text", CLIP_L),
    "clip g": ("clip_projected_text", CLIP_G),
    "controlnet": ("controlnet", miniatures.controlnet_for(SD1_UNET)),
    "flux": ("flux_transformer", {"num_layers": 1, "num_single_layers": 2, "guidance_embeds": True}),
}


def published_config(folder):
    return json.loads((miniatures.PUBLISHED / folder / "config.json").read_text())


def empty_tensors(network, config):
    with init_empty_weights():
        return registry().networks[network].architecture.instantiate(config).state_dict()


def shapes_of(tensors):
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def assert_inferred_from_shapes(network, config, naming):
    architecture, tensors = registry().networks[network].architecture, empty_tensors(network, config)
    infer, rename = {
        "unet": (unet_shapes.unet, originals.unet),
        "controlnet": (unet_shapes.controlnet, originals.unet),
        "vae_decoder": (single_file.vae, originals.vae),
        "flux_transformer": (flux.infer_config, originals.flux),
        "clip_text": (clip_files.first_text, lambda tensors, _: originals.open_clip(tensors)),
        "clip_projected_text": (clip_files.text, lambda tensors, _: originals.open_clip(tensors)),
    }[network]
    found = infer(shapes_of(rename(tensors, config) if naming == "original" else tensors))
    if not architecture.config_class:
        config = config | {"upcast_attention": bool(config.get("upcast_attention"))}
    resolve = ConfigResolver().resolve
    assert resolve(architecture, found).essential == resolve(architecture, config).essential


@pytest.mark.parametrize("naming", ["original", "diffusers"])
@pytest.mark.parametrize(("network", "config"), SMALL.values(), ids=SMALL)
def test_the_config_inferred_from_shapes_is_the_one_that_made_them(network, config, naming):
    assert_inferred_from_shapes(network, config, naming)


@pytest.mark.published
@pytest.mark.parametrize("naming", ["original", "diffusers"])
@pytest.mark.parametrize(
    ("folder", "network"),
    [
        *((f"{name}/unet", "unet") for name in ("sd15", "sd21", "sdxl")),
        *((f"{name}/vae", "vae_decoder") for name in ("sd15", "flux-schnell")),
        *((f"{name}/text_encoder", "clip_text") for name in ("sd15", "sd21")),
        ("sdxl/text_encoder_2", "clip_projected_text"),
        ("controlnet-canny", "controlnet"),
        *((f"flux-{name}/transformer", "flux_transformer") for name in ("schnell", "dev")),
    ],
)
def test_the_config_inferred_from_shapes_is_the_published_one(folder, network, naming):
    assert_inferred_from_shapes(network, published_config(folder), naming)


SMALL_AND_PUBLISHED = ["small", pytest.param("published", marks=pytest.mark.published)]


@pytest.mark.parametrize("kind", SMALL_AND_PUBLISHED)
def test_the_t5_inferred_from_shapes_has_the_same_tensors(kind):
    config = miniatures.FLUX["text_encoder_2"] if kind == "small" else published_config("flux-schnell/text_encoder_2")
    shapes = shapes_of(empty_tensors("t5_text", config))
    assert shapes_of(empty_tensors("t5_text", t5.infer_config(shapes))) == shapes


@pytest.fixture(scope="module")
def control_shapes(request):
    """The names and shapes in a file that has SD 1.5 and a ControlNet."""
    if getattr(request, "param", "small") == "published":
        lines = (miniatures.PUBLISHED / "original/control_sd15.tensors.tsv").read_text().splitlines()
        return {name: [int(dim) for dim in dims.split("x")] for name, dims in map(str.split, lines)}
    parts = {
        "unet": SMALL["sd1 unet"],
        "vae": SMALL["sd1 vae"],
        "controlnet": SMALL["controlnet"],
        "text_encoder": SMALL["clip l"],
    }
    configs = {part: config for part, (_, config) in parts.items()}
    return shapes_of(originals.whole("sd1", lambda part: empty_tensors(*parts[part]), configs))


@pytest.fixture
def control_sd15(control_shapes, tmp_path):
    """Plans such a file, with holes for data."""

    def plan(keep="", strip="", extra=(), metadata=None, **overrides):
        shapes = {name.removeprefix(strip): shape for name, shape in control_shapes.items() if name.startswith(keep)}
        file = write_sparse(tmp_path / "control.safetensors", shapes | {name: [0] for name in extra}, metadata)
        return Plan(load_project(tmp_path, {"source": file.name, "backend": "onnxruntime", **overrides}))

    return plan


@pytest.mark.parametrize("control_shapes", SMALL_AND_PUBLISHED, indirect=True)
@pytest.mark.parametrize(
    ("keep", "strip", "components"),
    [
        ("", "", ["text_encoder", "unet", "controlnet", "unet_controlled", "vae_decoder", "vae_encoder"]),
        ("control_model.", "", ["controlnet"]),
        ("control_model.", "control_model.", ["controlnet"]),
        ("first_stage_model.", "first_stage_model.", ["vae_decoder", "vae_encoder"]),
        ("model.", "", ["unet"]),
        ("model.", "model.diffusion_model.", ["unet"]),
    ],
)
def test_what_a_file_holds_is_told_from_its_names(control_sd15, keep, strip, components):
    plan = control_sd15(keep, strip)
    assert [task.artifact for task in plan.default_tasks] == [f"{name}_fp32" for name in components]
    assert not any(task.problem for task in plan.last_tasks)


def test_a_base_supplies_the_tokenizer_and_must_be_of_the_family(control_sd15, pipeline):
    assert "export:tokenizer" in control_sd15(base=str(pipeline("sd1"))).tasks
    assert "its base is SDXL" in str(control_sd15(base=str(pipeline("sdxl"))).tasks[TASK].problem)


def test_prediction_type(control_sd15, tmp_path):
    def predicts(**options):
        return control_sd15(**options).models["default"].open().spec("unet").prediction_type

    assert predicts() == "epsilon"
    assert predicts(extra=["v_pred"]) == "v_prediction"
    assert predicts(metadata={"modelspec.prediction_type": "v"}) == "v_prediction"
    assert predicts(extra=["v_pred"], prediction_type="epsilon") == "epsilon"
    (tmp_path / "control.yaml").write_text('model:\n  params:\n    parameterization: "v"\n')
    assert predicts() == "v_prediction"


def test_ema_weights(build, original, pipeline):
    with pytest.raises(KilnError, match="has no EMA weights"):
        build("export:unet_fp32", **original("sd1"), ema=True)

    averaged = originals.of_miniature("sd1", pipeline("sd1", seed=1))
    ema = {"model_ema." + "".join(n.split(".")[1:]): t for n, t in averaged.items() if n.startswith("model.")}
    sources = original("sd1", lambda tensors: tensors | ema)
    assert_holds(build("export:unet_fp32", **sources), reference.load(pipeline("sd1") / "unet"))
    assert_holds(build("export:unet_fp32", **sources, ema=True), reference.load(pipeline("sd1", seed=1) / "unet"))


def test_a_training_checkpoint_builds_runs_no_code_and_updates_cheaply(kiln, pipeline, tmp_path):
    tensors = originals.of_miniature("sd2", pipeline("sd2"))
    optimizer = torch.optim.Adam([torch.nn.Parameter(torch.ones(3))])
    leftovers = {
        "callbacks": {Callback: Callback(best=np.float32(0.5), path=tmp_path, seen={1, 2})},
        "optimizer_states": [optimizer.state_dict()],
        "trap": Payload(tmp_path / "ran"),
        "global_step": 7,
    }
    kiln.settings('source = "last.ckpt"\nbase = "model"\nbackend = "onnxruntime"\n')
    tasks = [TASK, "checkpoint:text_encoder"]

    torch.save({"state_dict": tensors, **leftovers}, kiln.folder / "last.ckpt")
    # The same values were built from the folder.
    assert set(kiln.run(*tasks).ran) <= {"checkpoint:unet", "checkpoint:text_encoder"}
    tensors["model.diffusion_model.out.2.bias"] += 1
    torch.save({"state_dict": tensors, **leftovers}, kiln.folder / "last.ckpt")
    assert kiln.run(*tasks).ran == NEW_WEIGHTS
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "before PyTorch 1.6"])
def test_a_pickles_tensors_are_what_torch_loads(tmp_path, as_zip):
    block = torch.arange(120.0).reshape(2, 3, 4, 5)
    tensors = {
        "plain": block,
        "channels_last": block.to(memory_format=torch.channels_last),
        "view": block[1, 1:],
        "transposed": block[0, 0].T,
        "parameter": torch.nn.Parameter(block.half()),
        "bf16": block.bfloat16(),
        "scalar": torch.tensor(3.0),
    } | ({"fp8": block.to(torch.float8_e4m3fn)} if as_zip else {})
    torch.save(tensors, file := tmp_path / "tensors.pth", _use_new_zipfile_serialization=as_zip)
    stored = stored_tensors(file)
    assert {name: whole(stored[name]).astype(np.float32).tolist() for name in stored} == {
        name: tensor.float().tolist() for name, tensor in tensors.items()
    }


def test_a_recompressed_pickle_is_refused(tmp_path):
    torch.save({"a": torch.ones(4)}, tmp_path / "plain.pth")
    with (
        zipfile.ZipFile(tmp_path / "plain.pth") as old,
        zipfile.ZipFile(tmp_path / "packed.pth", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(KilnError, match="was compressed"):
        stored_tensors(tmp_path / "packed.pth")


@pytest.mark.parametrize(
    "options",
    [
        {"safe_serialization": False},
        {"variant": "fp16"},
        {"variant": "fp16", "max_shard_size": "50KB"},
        {"safe_serialization": False, "max_shard_size": "50KB"},
    ],
    ids=str,
)
def test_a_lone_folder_in_each_form_that_diffusers_saves(build, pipeline, tmp_path, options):
    model = reference.load(pipeline("sd1") / "vae")
    model.save_pretrained(tmp_path / "vae", **options)
    assert_holds(build("export:vae_decoder_fp32", source=tmp_path / "vae"), model)


def test_among_variants_the_plain_safetensors_win_unless_one_is_named(build, pipeline, tmp_path):
    plain, other = (reference.load(pipeline("sd1", seed) / "vae") for seed in (0, 1))
    other.save_pretrained(tmp_path / "vae", safe_serialization=False)
    other.save_pretrained(tmp_path / "vae", variant="fp16")
    plain.save_pretrained(tmp_path / "vae")
    assert_holds(build("export:vae_decoder_fp32", source=tmp_path / "vae"), plain)
    assert_holds(build("export:vae_decoder_fp32", source=tmp_path / "vae", variant="fp16"), other)
    with pytest.raises(KilnError, match="Did you mean 'fp16'"):
        build("export:vae_decoder_fp32", source=tmp_path / "vae", variant="fp61")


def test_a_weights_file_named_inside_its_folder(build, pipeline):
    step = build("export:vae_decoder_fp32", vae=miniatures.weights_file(pipeline("sd1") / "vae"))
    assert_holds(step, reference.load(pipeline("sd1") / "vae"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"x.weight.quant_state.bitsandbytes__nf4": torch.ones(1)}, "quantized with bitsandbytes"),
        ({"lora_unet_conv_in.lora_up.weight": torch.ones(1)}, "is a LoRA"),
        ({"fc.weight": torch.ones(1)}, "is an unknown kind of file: it holds no part of"),
        ({"decoder.mid.block_1.conv1.weight": torch.ones(1)}, "incomplete or not of a standard kind"),
    ],
)
def test_files_that_cannot_be_built_are_named(empty, content, words):
    save_file(content, file := empty.folder / "model.safetensors")
    assert words in empty.refusal("compile:vae_decoder_fp32", f"source={file}")

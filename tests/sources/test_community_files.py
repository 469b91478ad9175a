"""Single files as people pass them around: architectures told from shapes, and what no shape shows."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file

from modelkiln.config.load import load_project
from modelkiln.errors import KilnError
from modelkiln.models.families.stable_diffusion import unet_shapes
from modelkiln.plan import Plan
from modelkiln.sources.seed import seeded_tensors
from support import miniatures, originals, reference
from support.matching import SMALL, SMALL_SIZES, assert_holds, assert_matches, exported, record
from support.workspace import edit_json, manifest, opened, write_sparse

ATTENTION, PLAIN = "CrossAttnDownBlock2D", "DownBlock2D"
SSD_1B = {
    "down_block_types": [PLAIN, ATTENTION, ATTENTION],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 1],
    "reverse_transformer_layers_per_block": [[1, 2], [2, 1], 1],
    "mid_block_type": "UNetMidBlock2D",
}
TINY_SD = {
    "block_out_channels": [16, 32],
    "down_block_types": [PLAIN, ATTENTION],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "mid_block_type": None,
}
SD2 = miniatures.UNET | {"cross_attention_dim": 1024}
SDXL = miniatures.SDXL_UNET


def shapes_of(config):
    with init_empty_weights():
        model = getattr(diffusers, config["_class_name"]).from_config(config)
    return {name: list(each.shape) for name, each in model.state_dict().items()}


def write_unet(file, config, more=(), **metadata):
    """A single file of zeros, with the shapes of a config."""
    shapes = originals.under("model.diffusion_model.", originals.unet(shapes_of(config), config))
    return write_sparse(file, shapes | dict(more), metadata)


@pytest.mark.parametrize("naming", ["original", "diffusers"])
@pytest.mark.parametrize(
    "changes",
    [
        SSD_1B,
        TINY_SD,
        SSD_1B
        | {
            "layers_per_block": 2,
            "transformer_layers_per_block": [1, [2, 1], [3, 4]],
            "mid_block_type": "UNetMidBlock2DCrossAttn",
            "reverse_transformer_layers_per_block": [[4, 4, 10], [2, 1, 1], 1],
        },
        {"transformer_layers_per_block": [1, 2, 3]},
        {"time_cond_proj_dim": 12},
        {"up_block_types": ["UpBlock2D"] * 3},
    ],
    ids=["SSD-1B", "tiny-sd", "uneven", "a deep mid block", "LCM", "no attention on the way up"],
)
def test_the_inferred_unet_has_the_files_tensors(changes, naming):
    config = miniatures.UNET | {"cross_attention_dim": 768} | changes
    shapes = shapes_of(config)
    found = unet_shapes.unet(originals.unet(shapes, config) if naming == "original" else shapes)
    assert shapes_of(found | {"_class_name": "UNet2DConditionModel", "norm_num_groups": 4}) == shapes


@pytest.mark.parametrize("changes", [SSD_1B | {"time_cond_proj_dim": 12}, TINY_SD], ids=["SSD-1B and LCM", "tiny-sd"])
def test_a_pruned_unet_builds_on_the_base_that_it_was_made_from(build, pipeline, tmp_path, changes):
    folder = miniatures.write_part(tmp_path / "unet", config := miniatures.UNET | changes)
    save_file(originals.unet(load_file(miniatures.weights_file(folder)), config), tmp_path / "pruned.safetensors")
    step = build("optimize:unet_fp32", source="pruned.safetensors", base=pipeline("sd1"))
    assert_matches(step, reference.load(folder), "fp32", SMALL_SIZES, [step.outputs[0]])


@pytest.mark.parametrize(
    "changes",
    [{"mid_block_type": "UNetMidBlock2D"}, {"transformer_layers_per_block": 0}],
    ids=["a lone resnet", "attention with no blocks"],
)
def test_a_controlnet_that_reads_no_text(build, pipeline, tmp_path, changes):
    config = miniatures.controlnet_for(miniatures.UNET) | {"down_block_types": [PLAIN] * 3} | changes
    file = miniatures.weights_file(miniatures.write_part(tmp_path / "small", config))
    found = unet_shapes.controlnet(shapes := shapes_of(config))
    assert shapes_of(found | {"_class_name": "ControlNetModel", "norm_num_groups": 4}) == shapes
    shutil.copy(file, tmp_path / "small.safetensors")
    step = build(
        "verify:controlnet_fp32", source=pipeline("sd1"), controlnet="small.safetensors", base=pipeline("sd1"), **SMALL
    )
    assert record(step)["engine"]["result"] == "passed"
    assert_holds(step, reference.load(tmp_path / "small"))


def test_a_difference_controlnet_follows_its_unet(build, pipeline, tmp_path):
    whole, unet = (load_file(miniatures.weights_file(pipeline("sd1") / part)) for part in ("controlnet", "unet"))
    difference = originals.unet({name: each - unet.get(name, 0) for name, each in whole.items()}, miniatures.UNET)
    save_file(originals.under("control_model.", difference) | {"difference": torch.ones(1)}, tmp_path / "diff.sft")
    settings = {"controlnet": "diff.sft", "base": pipeline("sd1"), **SMALL}
    step = build("verify:controlnet_fp32", source=pipeline("sd1"), **settings)
    torch.testing.assert_close(
        {name: torch.tensor(each) for name, each in exported(step).items()}, whole, rtol=0, atol=1e-6
    )
    build("export:controlnet_fp32", source=pipeline("sd1", seed=1), **settings)
    assert build.ran == ["checkpoint:controlnet", "export:controlnet_fp32"]
    for source, words in (
        ({}, "has none to add it to"),
        ({"source": pipeline("inpainting")}, "conv_in.weight has another shape"),
    ):
        with pytest.raises(KilnError, match=words):
            build("export:controlnet_fp32", **source, **settings)


def test_a_union_controlnet_is_never_cut_down(build, pipeline, tmp_path):
    file = miniatures.weights_file(shutil.copytree(pipeline("sd1") / "controlnet", tmp_path / "union"))
    save_file(load_file(file) | {"task_embedding": torch.ones(6, 16)}, tmp_path / "union.safetensors")
    shutil.copy(tmp_path / "union.safetensors", file)
    for source in ("union", "union.safetensors"):
        with pytest.raises(KilnError, match="is a union ControlNet"):
            build("checkpoint:controlnet", controlnet=source, ignore_tensors="*")


@pytest.fixture(scope="session")
def clip():
    """Both towers, each with the one head that its width implies."""
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 1, "projection_dim": 24}
    text = sizes | {
        "num_hidden_layers": 1,
        "vocab_size": 518,
        "hidden_act": "gelu",
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    vision = sizes | {"num_hidden_layers": 2, "image_size": 14, "patch_size": 7}
    classes = {"CLIPTextModelWithProjection": text, "CLIPVisionModelWithProjection": vision}
    models = []
    for name, config in classes.items():
        models.append(model := getattr(transformers, name)(getattr(transformers, name).config_class(**config)).eval())
        model.load_state_dict(
            {key: torch.tensor(each) for key, each in seeded_tensors(config | {"architectures": [name]}).items()}
        )
    return models


@pytest.mark.parametrize(
    "naming", ["transformers", "a bare projection", "OpenCLIP", "OpenCLIP with a layer's projection"]
)
def test_a_clip_file_with_its_vision_tower(build, clip, tmp_path, naming):
    text, vision = (each.state_dict() for each in clip)
    projection = {"text_projection": text["text_projection.weight"].T.contiguous()}
    tensors = {
        "transformers": text | vision,
        "a bare projection": text | vision | projection,
        "OpenCLIP": originals.open_clip(text) | {"visual.transformer.resblocks.0.mlp.c_fc.weight": torch.ones(8, 8)},
        "OpenCLIP with a layer's projection": originals.open_clip(text)
        | {"text_projection.weight": text["text_projection.weight"]},
    }[naming]
    tensors.pop(
        {"a bare projection": "text_projection.weight", "OpenCLIP with a layer's projection": "text_projection"}.get(
            naming
        ),
        None,
    )
    save_file(tensors | {"logit_scale": torch.tensor(4.6)}, tmp_path / "clip.safetensors")
    step = build("optimize:text_encoder_2_fp32", text_encoder_2="clip.safetensors")
    assert_matches(step, clip[0], "fp32", SMALL_SIZES, [step.outputs[0]])
    assert opened(tmp_path, source="clip.safetensors").config("text_encoder")["num_hidden_layers"] == 1
    if naming == "transformers":
        step = build("optimize:image_encoder_fp32", image_encoder="clip.safetensors")
        assert_matches(step, clip[1], "fp32", SMALL_SIZES, [step.outputs[0]])


TURBO = {
    f"conditioner.embedders.0.model.{name}": shape
    for name, shape in {
        "ln_final.weight": [1024],
        "token_embedding.weight": [10, 1024],
        "transformer.resblocks.0.attn.in_proj_weight": [3072, 1024],
    }.items()
}


@pytest.mark.parametrize(
    ("config", "more", "metadata", "predicts", "size", "is_guess"),
    [
        (SD2, {}, {}, "v_prediction", 768, True),
        (SD2, {"v_pred": [0]}, {}, "v_prediction", 768, False),
        (SD2, {}, {"global_step": "220000"}, "epsilon", 512, False),
        (SD2, TURBO, {}, "epsilon", 512, False),
        (SD2 | {"in_channels": 9}, {}, {}, "epsilon", 512, False),
        (SD2 | {"in_channels": 5}, {}, {}, "epsilon", 512, False),
        (SDXL, {}, {}, "epsilon", 1024, False),
    ],
    ids=["unmarked", "marked", "2.1-base", "Turbo", "inpainting", "depth", "SDXL"],
)
def test_what_a_unet_predicts(tmp_path, config, more, metadata, predicts, size, is_guess):
    model = opened(tmp_path, source=write_unet(tmp_path / "model.sft", config, more, **metadata))
    assert (model.spec("unet").prediction_type, model.spec("unet").opt_sizes["height"]) == (predicts, size)
    assert ["Set prediction_type" in each for each in model.guesses(model.spec("unet"))] == [True] * is_guess
    assert list(model.components) == ["text_encoder"] * (more is TURBO) + ["unet"]


def test_the_prediction_follows_the_unet_that_is_used(pipeline, tmp_path):
    def predicts(**settings):
        model = opened(tmp_path, **settings)
        assert model.scheduler_config()["prediction_type"] == model.spec("unet").prediction_type
        return model.spec("unet").prediction_type, bool(model.guesses(model.spec("unet")))

    folder, marked = (
        shutil.copytree(pipeline("sd2"), tmp_path / "v"),
        write_unet(tmp_path / "v.sft", miniatures.UNET, {"v_pred": [0]}),
    )
    edit_json(folder / "scheduler" / "scheduler_config.json", prediction_type="v_prediction")
    plain, lone = (
        write_unet(tmp_path / "plain.sft", miniatures.UNET),
        shutil.copytree(folder / "unet", tmp_path / "a" / "lone"),
    )
    for unet in (marked, folder, folder / "unet"):
        assert predicts(source=pipeline("sd1"), unet=unet) == ("v_prediction", False)
    assert predicts(source=folder, unet=pipeline("sd1")) == ("epsilon", False)
    assert predicts(source=folder, unet=write_unet(tmp_path / "i.sft", SD2 | {"in_channels": 9})) == ("epsilon", False)
    assert predicts(source=marked, base=pipeline("sd1"), unet=plain) == ("epsilon", True)
    assert predicts(source=marked, base=pipeline("sd1"), unet=lone) == ("v_prediction", True)
    assert predicts(source=marked, base=pipeline("sd1"), unet=plain, prediction_type="v") == ("v_prediction", False)


@pytest.mark.parametrize("predicts", ["v_prediction", "epsilon"])
def test_a_base_does_not_say_what_an_sd2_file_predicts(pipeline, tmp_path, predicts):
    base = shutil.copytree(pipeline("sd2"), tmp_path / "base")
    edit_json(base / "scheduler" / "scheduler_config.json", prediction_type=predicts)
    edit_json(base / "unet" / "config.json", cross_attention_dim=1024, sample_size=64 if predicts == "epsilon" else 96)
    file = write_unet(tmp_path / "model.sft", SD2)
    for weights in ({"source": file, "base": base}, {"source": base, "unet": file}):
        with pytest.raises(KilnError, match=r"Nothing says what .*model\.sft predicts.* Set prediction_type"):
            opened(tmp_path, **weights).scheduler_config()
    for settings, expected in (
        ({"source": file, "prediction_type": "v"}, ("v_prediction", 768)),
        ({"source": file, "prediction_type": "epsilon"}, ("epsilon", 512)),
        ({"source": write_unet(tmp_path / "turbo.sft", SD2, TURBO)}, ("epsilon", 512)),
    ):
        model = opened(tmp_path, base=base, **settings)
        assert (model.scheduler_config()["prediction_type"], model.spec("unet").opt_sizes["height"]) == expected


def test_a_guess_is_said_until_it_is_settled(empty):
    write_unet(empty.folder / "model.sft", SD2)
    for ran in (["checkpoint:unet"], []):
        result = empty.run("checkpoint:unet", "source=model.sft")
        assert (result.ran, "It is taken to be v_prediction" in result.err) == (ran, True)
    assert empty.run("checkpoint:unet", "source=model.sft", "prediction_type=v").err == ""


def vae_shapes(config=miniatures.VAE):
    with init_empty_weights():
        return {
            name: list(each.shape)
            for name, each in originals.vae(diffusers.AutoencoderKL.from_config(config).state_dict(), config).items()
        }


def test_where_a_vaes_scale_comes_from(pipeline, tmp_path):
    def latents(**settings):
        model = opened(tmp_path, **settings)
        config = model.config("vae")
        return config["scaling_factor"], config["shift_factor"], bool(model.guesses(model.spec("vae_decoder")))

    vae = write_sparse(tmp_path / "vae.sft", vae_shapes())
    wide = write_sparse(tmp_path / "ae.sft", vae_shapes(miniatures.FLUX["vae"]))
    sdxl = write_unet(tmp_path / "xl.sft", SDXL, originals.under("first_stage_model.", vae_shapes()))
    flux = shutil.copy(miniatures.weights_file(pipeline("flux_dev") / "transformer"), tmp_path / "flux.sft")
    edit_json(
        (folder := shutil.copytree(pipeline("sdxl"), tmp_path / "folder")) / "vae" / "config.json", scaling_factor=0.25
    )
    for settings in ({"source": sdxl}, {"source": sdxl, "vae": vae}, {"unet": sdxl, "vae": vae}):
        assert latents(**settings) == (0.13025, None, False)
    assert latents(source=flux, vae=wide) == (0.3611, 0.1159, False)
    assert latents(source=folder, vae=vae) == latents(source=folder, vae=pipeline("sd1")) == (0.25, None, False)
    assert latents(source=pipeline("sd1"), vae=folder) == (0.25, None, False)
    assert (latents(vae=vae), latents(vae=wide)) == ((0.18215, None, True), (0.3611, 0.1159, True))
    assert latents(vae=vae, scaling_factor=2, shift_factor=1) == (2, 1, False)
    (tmp_path / "xl.yaml").write_text("model: {params: {scale_factor: 0.3}}")
    assert latents(source=sdxl) == (0.3, None, False)
    (tmp_path / "xl.yaml").write_text("model: {params: {scale_factor: 0.3, unet_config: {params: {context_dim: 768}}}}")
    assert latents(source=sdxl) == (0.13025, None, False)


def test_a_vae_file_has_the_tiles_of_its_pipeline(pipeline, tmp_path):
    def tile(**settings):
        return opened(tmp_path, **settings).config("vae")["sample_size"]

    vae = write_sparse(tmp_path / "vae.sft", vae_shapes())
    edit_json(shutil.copytree(pipeline("sd2"), tmp_path / "folder") / "vae" / "config.json", sample_size=768)
    sdxl = write_unet(tmp_path / "xl.sft", SDXL, originals.under("first_stage_model.", vae_shapes()))
    flux2 = shutil.copy(miniatures.weights_file(pipeline("flux2_klein") / "vae"), tmp_path / "flux2.sft")
    assert (tile(source="folder", vae=vae), tile(vae=vae)) == (768, 512)
    assert (tile(source=sdxl), tile(source=sdxl, vae=vae)) == (1024, 1024)
    assert tile(source=pipeline("flux2_klein"), vae=flux2) == miniatures.VAE["sample_size"]


def test_each_controlnet_has_its_own_value_of_pooling(pipeline, tmp_path):
    def pools(value):
        nets = [str(pipeline("sd1", seed) / "controlnet") for seed in (0, 1)]
        settings = {"source": str(pipeline("sd1")), "controlnet": nets, "global_pool_conditions": value}
        model = Plan(load_project(tmp_path, settings)).models["default"].open()
        return [model.config(name)["global_pool_conditions"] for name in ("controlnet", "controlnet_2")]

    assert (pools("false,true"), pools([True, False])) == ([False, True], [True, False])
    with pytest.raises(KilnError, match=r"global_pool_conditions has 1 value, and .* has 2 controlnets\. Give a list"):
        pools(True)


def test_a_base_of_another_family_gives_a_lone_vae_nothing(pipeline, tmp_path):
    write_unet(tmp_path / "xl.sft", SDXL), write_sparse(tmp_path / "vae.sft", vae_shapes())
    text = f"base = '{pipeline('sd1')}'\n[models.xl]\nsource = 'xl.sft'\nvae = 'vae.sft'\n[models.other]\nsource = 'x'"
    (tmp_path / "modelkiln.toml").write_text(text)
    assert Plan(load_project(tmp_path, {})).models["xl"].open().config("vae")["scaling_factor"] == 0.13025


def test_a_files_own_noise_schedule_and_statistics(pipeline, tmp_path):
    def model(**markers):
        markers = {name.replace("__", "."): torch.tensor(value) for name, value in markers.items()}
        save_file(originals.of_miniature("sdxl", pipeline("sdxl")) | markers, tmp_path / "xl.sft")
        return opened(tmp_path, source="xl.sft", base=pipeline("sdxl"), vae=pipeline("sd1"))

    playground = model(edm_mean=[[1.0, 2, 3, 4]], edm_std=[[5.0, 6, 7, 8]])
    config = playground.config("vae")
    assert (config["scaling_factor"], config["latents_mean"], config["latents_std"]) == (
        0.5,
        [1, 2, 3, 4],
        [5, 6, 7, 8],
    )
    assert playground.scheduler_config() == {
        "_class_name": "EDMDPMSolverMultistepScheduler", "prediction_type": "epsilon", "sigma_min": 0.002,
        "sigma_max": 80, "sigma_data": 0.5,
    }  # fmt: skip
    cosine = model(edm_vpred__sigma_max=120.0).scheduler_config()
    assert (cosine["_class_name"], cosine["sigma_max"], cosine["prediction_type"]) == (
        "EDMEulerScheduler",
        120,
        "v_prediction",
    )
    zero = model(v_pred=[], ztsnr=[]).scheduler_config()
    assert (zero["_class_name"], zero["rescale_betas_zero_snr"]) == ("DDIMScheduler", True)


def test_a_controlnets_yaml(tmp_path):
    def found(yaml=None, **settings):
        if yaml is not None:
            file.with_suffix(".yaml").write_text(yaml)
        model = opened(tmp_path, controlnet=file, **settings)
        spec = model.spec("controlnet")
        return (
            spec.full_config["global_pool_conditions"],
            spec.full_config["attention_head_dim"],
            len(model.guesses(spec)),
        )

    config = miniatures.controlnet_for(miniatures.UNET) | {"cross_attention_dim": 768}
    file = write_sparse(tmp_path / "control_v11e_sd15_shuffle.sft", originals.unet(shapes_of(config), config))
    assert (found(), found(global_pool_conditions=False)) == ((True, 8, 1), (False, 8, 0))
    assert found("model:\r\n  params:\r\n    global_average_pooling: True # pooled\r\n") == (True, 8, 0)
    assert found("model: {params: {control_stage_config: {params: {num_head_channels: 8}}}}") == (False, [2, 4, 4], 0)
    assert found("model: {params: {global_average_pooling: 'False'}}") == (False, 8, 0)
    bomb = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for yaml, words in (
        ("model: {params: {only_mid_control: true}}", "only_mid_control"),
        ("a: [", "not valid YAML"),
        (bomb, "over the limit"),
    ):
        with pytest.raises(KilnError, match=words):
            found(yaml)


@pytest.mark.slow
def test_a_bundle_has_the_scale_and_the_scheduler_of_the_files(build, pipeline, tmp_path):
    markers = {"edm_mean": torch.zeros(4), "edm_std": torch.ones(4)}
    save_file(originals.of_miniature("sd2", pipeline("sd2")) | markers, tmp_path / "model.sft")
    step = build("bundle", source="model.sft", base=pipeline("sd2"), **SMALL)
    files = ("vae_decoder/config.json", "scheduler/scheduler_config.json", "model_index.json")
    vae, scheduler, index = (json.loads((step.folder / name).read_text()) for name in files)
    assert (vae["scaling_factor"], index["scheduler"][1]) == (0.5, scheduler["_class_name"])
    assert "warning" not in manifest(step.outputs[0])["stats"]


def test_an_unknown_denoiser_is_not_replaced_by_the_bases(pipeline, tmp_path):
    shapes = originals.under("first_stage_model.", vae_shapes()) | {"model.diffusion_model.joint_blocks.0.x": [2]}
    file = write_sparse(tmp_path / "sd3.sft", shapes)
    assert "a denoiser of an unknown kind" in opened(tmp_path, source=file).pipeline.notice
    assert opened(tmp_path, source=pipeline("sd1"), vae=file).part("vae").files == [file]
    with pytest.raises(KilnError, match="a denoiser of an unknown kind"):
        opened(tmp_path, source=file, base=pipeline("sd1"))


def without(shapes, word):
    return {name: shape for name, shape in shapes.items() if word not in name}


ORIGINAL = originals.unet(
    shapes_of(miniatures.UNET | {"cross_attention_dim": 768, "block_out_channels": [32] * 3}), miniatures.UNET
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\x89PNG\r\n\x1a\n" + bytes(64), "is an unknown kind of file"),
        (b"PK\x03\x04" + bytes(26) + b"PK\x05\x06" + bytes(18), "a zip archive that PyTorch did not write"),
        ({"fc.weight": [1]}, "unknown kind of file.* It has 'fc.weight'"),
        ({"emb_params": [2, 768]}, "a textual inversion"),
        ({"ip_adapter.1.to_k_ip.weight": [2, 768]}, "an IP-Adapter"),
        ({"lycoris_conv_in.hada_w1_a": [2, 2]}, "a LoRA: put it in `loras`"),
        ({"vace_patch_embedding.weight": [2]}, "Wan VACE"),
        ({"1.weight": [2], "3.conv.4.weight": [2]}, "one half of a TAESD"),
        (originals.unet(shapes_of(SD2), SD2) | {"label_emb.0.0.weight": [64, 2048]}, "takes class labels"),
        (without(ORIGINAL, "middle_block.1"), "two resnets and no attention"),
        (without(ORIGINAL, "out.0.bias"), "lacks .* It has no config"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_sound_file_gets_honest_advice(build, tmp_path, content, words):
    file = tmp_path / "model.bin"
    file.write_bytes(content) if isinstance(content, bytes) else write_sparse(file, content)
    with pytest.raises(KilnError, match=words) as error:
        build("export:unet_fp32", source=file)
    assert not any(each in str(error.value) for each in ("ownload", "config.json"))

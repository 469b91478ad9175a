"""The observed families take ComfyUI's single files, a denoiser by itself, and the LoRAs of the common trainers."""

import json

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from support import observed_families as support
from support import observed_originals as originals
from support.adapters import pairs, spelt
from support.any_pipelines import picture, seeded
from support.matching import record
from support.observed_families import MINIATURES, assert_alike, made, theirs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiled_here")]
SIZE = {"height": 32, "width": 64}


@pytest.fixture
def model(observed_family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, **more: support.settings(name, source=str(observed_family(name)), **SIZE) | more


def state_of(name, part):
    return support.seeded_part(name, part).state_dict()


def saved(tensors, file, **metadata):
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, file, metadata or None)
    return str(file)


def drawn(pipe, name, is_ours=False, **more):
    arguments = {"prompt": "red fox", **({} if name == "ltx2_5" else {"num_inference_steps": 2}), **more}
    return made(pipe, **arguments, **({} if is_ours else SIZE | support.call_for_diffusers(name)))


def assert_draws_alike(settings, reference, name, **more):
    assert_alike(drawn(modelkiln.pipeline(**settings), name, is_ours=True, **more), drawn(reference, name, **more))


@pytest.mark.parametrize("name", ["krea2", "qwen_image21", "flux3_distilled", "minimax_h3", "ltx2"])
def test_the_tests_files_are_what_diffusers_converts(name):
    config, state = MINIATURES[name].parts["transformer"], state_of(name, "transformer")
    convert = SINGLE_FILE_LOADABLE_CLASSES[config["_class_name"]]["checkpoint_mapping_fn"]
    torch.testing.assert_close(convert(originals.DENOISERS[name](state), config=config), dict(state), rtol=0, atol=0)


OTHER_PARTS = {
    "krea2": {"text_encoder": originals.qwen3_vl},
    "qwen_image21": {"text_encoder": originals.qwen3_vl, "vae": originals.qwen_image21_vae},
    "flux3_distilled": {"text_encoder": dict, "vae": dict},
    "minimax_h3": {
        "text_encoder": originals.qwen3_vl_of_50_layers,
        "vae": originals.minimax_h3_vae,
        "audio_vae": originals.without_weight_norm,
    },
}


@pytest.mark.parametrize("name", OTHER_PARTS)
def test_comfyuis_files_draw_what_the_folder_does(build, model, observed_family, name):
    forms = OTHER_PARTS[name] | {"transformer": originals.DENOISERS[name]}
    files = {part: saved(form(state_of(name, part)), f"{part}.safetensors") for part, form in forms.items()}
    # The base is of the other variant, where a tensor tells.
    settings = model(name.removesuffix("_distilled"), **files)
    if name == "krea2":
        with pytest.raises(KilnError, match=r"says whether its weights are distilled.*Set distilled"):
            modelkiln.pipeline(**settings)
        settings["distilled"] = False
    given = {"image": picture(32, 64)} if name in ("qwen_image21", "minimax_h3") else {}
    settings |= {"task": "img2img"} if given else {}
    assert_draws_alike(settings, theirs(observed_family(name)), name, **given)
    for artifact in ("transformer", "text_encoder", "audio_vae_decoder" if "audio_vae" in files else "vae_decoder"):
        assert record(build(f"verify:{artifact}_fp32", **settings))["engine"]["result"] == "passed"


@pytest.mark.parametrize("name", ["ltx2", "ltx2_5"])
def test_ltx2s_whole_file_takes_its_configs_from_the_base(model, observed_family, name):
    states = {part: state_of(name, part) for part in MINIATURES[name].parts if part != "scheduler"}
    settings = model(name, distilled=name == "ltx2_5", base=str(observed_family(name)))
    settings["source"] = saved(originals.ltx2_whole(states), "whole.safetensors")
    if name == "ltx2":
        settings["text_encoder"] = saved(originals.gemma(states["text_encoder"]), "gemma.safetensors")
        assert_draws_alike(settings, theirs(observed_family(name)), name)
    else:
        settings["latent_upsampler"] = saved(seeded(support.UPSAMPLER).state_dict(), "upscaler.safetensors")
        reference = support.in_two_passes(theirs(observed_family(name)), observed_family(name))
        size = {"height": 64, "width": 64}
        ours = made(modelkiln.pipeline(**settings | size), prompt="fox")
        assert_alike(ours, made(reference, prompt="fox", **size, **support.call_for_diffusers(name)))


def test_minimax_h3_with_its_modulation_pruned(build, model, observed_family):
    """The table holds the whole model's embeddings in their eight principal directions, so the two models agree."""
    reference = theirs(observed_family("minimax_h3"))
    whole, state = reference.transformer, state_of("minimax_h3", "transformer")
    with torch.no_grad():
        curve = torch.nn.functional.silu(whole.time_embedder(whole.time_proj(torch.linspace(0, 1, 1025))))
    basis = torch.linalg.svd(curve, full_matrices=False).Vh[:8].T
    tensors = {name: one for name, one in state.items() if not name.startswith("time_embedder")}
    tensors |= {
        name: state[name] @ basis
        for name in state
        if name.endswith(("adaln_proj.linear.weight", "norm_out.linear.weight"))
    }
    file = saved(originals.minimax_h3(tensors) | {"adaln_t_table": curve @ basis}, "pruned.safetensors")
    settings = model("minimax_h3", transformer=file)
    assert_draws_alike(settings, reference, "minimax_h3")
    assert record(build("verify:transformer_bf16", **settings))["onnx"]["result"] == "passed"


_HEAD = {"attention_head_dim": 128}
ALONE = {
    "krea2": _HEAD | {"axes_dims_rope": [32, 48, 48]},
    "qwen_image21": _HEAD | {"axes_dims_rope": [16, 56, 56]},
    "ltx2_5": {"audio_in_channels": 16, "audio_out_channels": 16},
    "minimax_h3": _HEAD | {"rope_freq_dim": 16},
    "flux3_distilled": _HEAD | {"axes_dims_rope": [32] * 4},
}


@pytest.mark.parametrize("name", ALONE)
def test_a_denoiser_builds_alone_from_a_folder_or_a_file(build, model, name):
    denoiser = seeded(config := MINIATURES[name].parts["transformer"] | ALONE[name])
    denoiser.save_pretrained("denoiser")
    stated = json.dumps({"transformer": config}) if name == "ltx2_5" else "{}"
    file = saved(originals.DENOISERS[name](denoiser.state_dict()), "denoiser.safetensors", config=stated)
    settings, weights = {"backend": "onnxruntime", "height": 64, "width": 64, "sequence_length": 160}, []
    settings |= {"frames": 9, "sequence_length": 128, "distilled": True} if name == "ltx2_5" else {}
    for given in ({"transformer": "denoiser"}, {"source": file}):
        step = build("verify:transformer_fp32", **settings, **given)
        assert record(step)["engine"]["result"] == "passed"
        weights.append((step.folder / "weights.pb").read_bytes())
    assert weights[0] == weights[1]
    with pytest.raises(KilnError, match="has only loose parts"):
        build("sample", prompt="fox", transformer=file, **settings)


def test_a_file_of_another_model_is_refused(model, observed_family):
    file = saved(originals.krea2(state_of("krea2", "transformer")), "krea2.safetensors")
    with pytest.raises(KilnError, match="holds no transformer of FLUX 3"):
        modelkiln.pipeline(**model("flux3", transformer=file))
    with pytest.raises(KilnError, match="is Krea 2, and its base is not"):
        modelkiln.pipeline(**model("flux3", source=file, base=str(observed_family("flux3"))))
    with pytest.raises(KilnError, match="holds no transformer of FLUX 3"):
        modelkiln.pipeline(**model("flux3", transformer=str(observed_family("krea2"))))
    with pytest.raises(KilnError, match=r"its heads are not 128 wide\. If diffusers runs it, set base"):
        modelkiln.pipeline(source=file, backend="onnxruntime")
    without_tower = {name: one for name, one in state_of("flux3", "text_encoder").items() if "visual" not in name}
    with pytest.raises(KilnError, match="holds no text_encoder of FLUX 3"):
        modelkiln.pipeline(**model("flux3", text_encoder=saved(originals.qwen3_vl(without_tower), "qwen3.safetensors")))


def original_lora(name, denoiser, pattern, roles=("A", "B"), wanted=lambda layer: True):
    """Returns a LoRA of every linear layer under its authors' names, and what it adds to each."""
    shapes = originals.DENOISERS[name](
        {f"{layer}.weight": one.weight for layer, one in denoiser.named_modules() if isinstance(one, torch.nn.Linear)}
    )
    layers = torch.nn.ModuleDict(
        {key[:-7].replace(".", "/"): torch.nn.Linear(*one.shape[::-1]) for key, one in shapes.items()}
    )
    found = [(layer.replace("/", "."), down, up) for layer, down, up in pairs(layers, wanted)]
    return spelt(pattern, found, roles), {f"{layer}.weight": up @ down for layer, down, up in found}


@pytest.mark.parametrize("name", ["krea2", "qwen_image21", "flux3_distilled", "minimax_h3", "ltx2"])
def test_a_lora_in_its_authors_names_is_swapped_live(build, model, observed_family, tmp_path, name):
    """The LoRA's updates are added to the single file's tensors, which diffusers then converts."""
    reference, plain = theirs(observed_family(name)), theirs(observed_family(name))
    tensors, updates = original_lora(name, reference.transformer, "diffusion_model.{}.lora_{}.weight")
    stored = originals.DENOISERS[name](reference.transformer.state_dict())
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(reference.transformer).__name__]["checkpoint_mapping_fn"]
    merged = {key: one + 0.5 * updates.get(key, 0) for key, one in stored.items()}
    reference.transformer.load_state_dict(convert(merged, config=reference.transformer.config))

    build("bundle", out=tmp_path / "shipped", **model(name, runtime_weights=True))
    pipe = modelkiln.pipeline(bundle="shipped")
    pipe.load_lora_weights(saved(tensors, "ink.safetensors"), adapter_name="ink")
    pipe.set_adapters("ink", 0.5)
    assert_alike(drawn(pipe, name, is_ours=True), drawn(reference, name))
    pipe.unload_lora_weights()
    assert_alike(drawn(pipe, name, is_ours=True), drawn(plain, name))

    kohya = {
        "lora_unet_" + layer.removeprefix("diffusion_model.").replace(".", "_") + f".lora_{role}.weight": tensor
        for key, tensor in tensors.items()
        for layer, role in [(key.rpartition(".lora_")[0], "down" if "lora_A" in key else "up")]
    }
    pipe.load_lora_weights(saved(kohya, "kohya.safetensors"), adapter_name="kohya")
    pipe.set_adapters("kohya", 0.5)
    assert_alike(drawn(pipe, name, is_ours=True), drawn(reference, name))


@pytest.mark.parametrize("form", ["diffsynth", "alpha in the metadata"])
def test_minimax_h3s_other_loras_are_read_as_diffusers_reads_them(build, model, form):
    denoiser = seeded(MINIATURES["minimax_h3"].parts["transformer"] | ALONE["minimax_h3"])
    denoiser.save_pretrained("denoiser")
    pattern = "{}.lora_{}.default.weight" if form == "diffsynth" else "diffusion_model.{}.lora_{}.weight"
    tensors, _ = original_lora("minimax_h3", denoiser, pattern, wanted=lambda layer: layer.startswith("blocks"))
    file = saved(tensors, "ink.safetensors", **({} if form == "diffsynth" else {"alpha": "5"}))
    pipe = diffusers.MiniMaxH3ModularPipeline()
    pipe.update_components(transformer=denoiser)
    pipe.load_lora_weights(file)
    denoiser.fuse_lora()
    denoiser.unload_lora()
    denoiser.save_pretrained("fused")
    settings = {"backend": "onnxruntime", "height": 64, "width": 64, "sequence_length": 16}
    ours, expected = (
        np.fromfile(build("export:transformer_fp32", **settings, **given).folder / "weights.pb", np.float32)
        for given in ({"transformer": "denoiser", "loras": file}, {"transformer": "fused"})
    )
    np.testing.assert_allclose(ours, expected, atol=1e-6)

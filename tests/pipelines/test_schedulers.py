"""A noise schedule belongs to its denoiser, and every scheduler follows it or is refused."""

import contextlib
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import modelkiln
from modelkiln import KilnError
from modelkiln.runtime.schedulers import make_scheduler
from support import miniatures, originals
from support.drawing import LAYERS, ORT, assert_same_picture, drawn, theirs, with_scheduler, written
from support.miniature_transformers import EULER, UNIPC
from support.workspace import edit_json, opened

PROMPT = "the lighthouse"
BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}
ZERO_SNR = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
NAMES = ("euler", "ddim", "unipc", "dpmsolver", "deis", "heun", "pndm", "euler_ancestral", "EulerDiscreteScheduler")
# Each has a config, and the names that it must take.
SCHEDULES = {
    "flow": (EULER, {"euler", "unipc", "dpmsolver", "heun"}),
    "flow in UniPC's keys": (UNIPC, {"euler", "unipc", "dpmsolver", "heun"}),
    "EDM": ({"_class_name": "EDMDPMSolverMultistepScheduler"}, {"euler", "dpmsolver"}),
    "betas": ({"_class_name": "PNDMScheduler", "skip_prk_steps": True, **BETAS}, set(NAMES)),
    "betas by default": ({"_class_name": "LCMScheduler"}, set(NAMES)),
    "zero SNR": (
        {"_class_name": "DDIMScheduler", "clip_sample": False, **BETAS, **ZERO_SNR},
        set(NAMES) - {"deis", "heun", "pndm"},
    ),
}


def perfect_prediction(config, clean, noisy, timestep):
    """What a denoiser says that has learnt one picture, under the config's own class."""
    own = getattr(diffusers, config["_class_name"]).from_config(config)
    if config in (EULER, UNIPC):
        return (noisy - clean) / (timestep / 1000)
    if "sigma_data" in own.config:
        sigma = torch.exp(4 * timestep)
        scale = (sigma**2 + 0.25) ** 0.5
        return (clean - 0.25 / scale * noisy) * scale / (0.5 * sigma)
    kept = own.alphas_cumprod[int(timestep.round())]
    noise = (noisy - kept.sqrt() * clean) / (1 - kept).sqrt()
    return noise if own.config.prediction_type == "epsilon" else kept.sqrt() * noise - (1 - kept).sqrt() * clean


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_scheduler_finds_the_picture_that_a_perfect_denoiser_knows(schedule):
    (config, expected), accepted = SCHEDULES[schedule], set()
    clean, noise = torch.randn(2, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    for name in NAMES:
        try:
            scheduler = make_scheduler(config, name)
        except KilnError as error:
            assert "Set `scheduler` to another, such as euler" in str(error)
            continue
        accepted.add(name)
        scheduler.set_timesteps(20)
        latents = noise * getattr(scheduler, "init_noise_sigma", 1)
        for timestep in scheduler.timesteps:
            noisy = getattr(scheduler, "scale_model_input", lambda given, _: given)(latents, timestep)
            prediction = perfect_prediction(config, clean, noisy, timestep.float())
            latents = scheduler.step(prediction, timestep, latents).prev_sample
        # Some solvers stop at the first step of training, where the noise is 0.04.
        assert (latents - clean).std() < 0.06, name
    assert accepted == expected


def test_a_flow_keeps_its_shift():
    assert make_scheduler(UNIPC | {"flow_shift": 5.0}, "euler").config.shift == 5
    assert make_scheduler(EULER | {"shift": 6.0}, "unipc").config.flow_shift == 6
    with pytest.raises(KilnError, match="it has no use_dynamic_shifting"):
        make_scheduler(EULER | {"use_dynamic_shifting": True}, "heun")


@pytest.mark.slow
@pytest.mark.usefixtures("sized_engines")
@pytest.mark.parametrize("name", ["sd3", "flux_xlabs", "flux2_klein", "z_image", "qwen_image", "wan"])
def test_a_flow_model_draws_with_a_scheduler_or_refuses_it(build, pipeline, name):
    settings, call = {"flux2_klein": (LAYERS, LAYERS), "wan": ({"frames": 5}, {"num_frames": 5})}.get(name, ({}, {}))
    pipe, drew = theirs(pipeline(name)), set()
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
    known = {
        "euler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        "heun": diffusers.FlowMatchHeunDiscreteScheduler(shift=3.0),
        "unipc": diffusers.UniPCMultistepScheduler(**flow),
        "dpmsolver": diffusers.DPMSolverMultistepScheduler(**flow),
    }
    for scheduler in (*known, "ddim"):
        with contextlib.suppress(KilnError):
            actual = drawn(modelkiln.pipeline(source=pipeline(name), scheduler=scheduler, **ORT, **settings), PROMPT)
            pipe.scheduler = known[scheduler]
            assert_same_picture(actual, drawn(pipe, PROMPT, **call), scheduler)
            drew.add(scheduler)
    print(drew)
    assert "euler" in drew and (name == "z_image" or "unipc" in drew)


@pytest.mark.usefixtures("sized_engines")
@pytest.mark.parametrize(
    ("name", "part", "class_name", "config"),
    [
        ("sd2", "unet", "EulerDiscreteScheduler", BETAS | ZERO_SNR),
        pytest.param("sdxl", "unet", "EDMEulerScheduler", {"sigma_max": 120.0}, marks=pytest.mark.slow),
        pytest.param("sd3", "transformer", "FlowMatchEulerDiscreteScheduler", {"shift": 1.0}, marks=pytest.mark.slow),
    ],
)
def test_a_denoiser_from_another_pipeline_brings_its_schedule(
    build, pipeline, tmp_path, name, part, class_name, config
):
    other = with_scheduler(shutil.copytree(pipeline(name), tmp_path / "other"), class_name, **config)
    step = build("sample", source=pipeline(name), **{part: other}, prompt=PROMPT, seed=7, steps=3, **ORT)
    assert_same_picture(written(step), drawn(theirs(other), PROMPT))
    assert opened(tmp_path, source=pipeline(name), **{part: other / part}).scheduler_config().items() >= config.items()
    assert not opened(tmp_path, source=other, **{part: pipeline(name)}).scheduler_config().items() >= config.items()


def test_zero_snr_gets_a_scheduler_that_has_it(pipeline, tmp_path):
    base = with_scheduler(shutil.copytree(pipeline("sd2"), tmp_path / "base"), "PNDMScheduler", **BETAS)
    marks = {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    save_file(originals.of_miniature("sd2", base) | marks, tmp_path / "model.sft")
    config = opened(tmp_path, source="model.sft", base=base).scheduler_config()
    assert config == {"_class_name": "EulerDiscreteScheduler", **BETAS, **ZERO_SNR}


def test_a_refiner_has_nothing_of_the_first_denoisers_prediction(pipeline, tmp_path):
    source = with_scheduler(shutil.copytree(pipeline("sdxl"), tmp_path / "v"), "DDIMScheduler", **ZERO_SNR)
    refiner = miniatures.write_part(tmp_path / "refiner", miniatures.REFINER_UNET)
    for settings in ({}, {"prediction_type": "v"}):
        model = opened(tmp_path, source=source, refiner=refiner, **settings)
        first, second = model.scheduler_config(), model.scheduler_config("refiner")
        assert (first["prediction_type"], first["rescale_betas_zero_snr"]) == ("v_prediction", True)
        assert (second["prediction_type"], "rescale_betas_zero_snr" in second) == ("epsilon", False)


def test_the_scheduler_is_of_the_class_that_diffusers_takes(pipeline, tmp_path):
    folder = shutil.copytree(pipeline("sd2"), tmp_path / "model")
    edit_json(folder / "model_index.json", scheduler=["diffusers", "EulerDiscreteScheduler"])
    assert opened(tmp_path, source=folder).scheduler_config()["_class_name"] == type(theirs(folder).scheduler).__name__

"""Reads what trainers and web UIs leave in a single file, or in the YAML file beside it, as `Metadata`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.families.stable_diffusion import unet_shapes
from modelkiln.models.files import Config, Metadata, Shapes, SourceFile
from modelkiln.util import values

_PARAMETERIZATIONS = {"eps": "epsilon", "v": "v_prediction", "x0": "sample"}
# The training steps of Stability's own checkpoints: 2.0-base, 2.1-base and 2.1.
_SD2_STEPS = {"875000": "epsilon", "220000": "epsilon", "110000": "v_prediction"}
# Playground v2.5 has the statistics of its latents, and CosXL the range of its noise.
_EDM = {"_class_name": "EDMDPMSolverMultistepScheduler", "sigma_min": 0.002, "sigma_max": 80.0, "sigma_data": 0.5}
_EDM_V = {"_class_name": "EDMEulerScheduler", "sigma_min": 0.002, "sigma_data": 1.0, "sigma_schedule": "exponential"}
_EDM_SCALE = 0.5
_COUNT = values.whole(1, 4096)


def _at(document: Any, path: str) -> Any:
    for key in path.split("."):
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def _network(params: Config, *keys: str) -> Config:
    """Returns the parameters of the first of these networks that an original config has."""
    candidates = (_at(params, f"{key}.params") for key in keys)
    return next((candidate for candidate in candidates if isinstance(candidate, Mapping)), {})


def _original_config(file: SourceFile) -> Config:
    """Returns the model's parameters from the YAML file. A file that was copied from another family is ignored."""
    if not isinstance(params := _at(file.yaml_beside(), "model.params"), Mapping):
        return {}
    stated = _network(params, "control_stage_config", "unet_config", "network_config").get("context_dim")
    shown = unet_shapes.shown_text_width(file.shapes)
    return params if stated is None or shown in (None, stated) else {}


def _read(file: SourceFile, where: Config, key: str, reader: Callable[[Any], Any]) -> Any:
    """Reads a key as a setting is read. Returns None for one that is not set, which some configs write as -1."""
    try:
        return None if where.get(key) in (None, -1) else reader(where[key])
    except ValueError as expected:
        raise KilnError(f"The {key} in or beside {file.path} is wrong: {expected} Correct it.") from None


def _heads(file: SourceFile, network: Config, shapes: Shapes) -> Config:
    if width := _read(file, network, "num_head_channels", _COUNT):
        return {"attention_head_dim": [channels // width for channels in unet_shapes.widths(shapes)]}
    return {"attention_head_dim": heads} if (heads := _read(file, network, "num_heads", _COUNT)) else {}


def _unused_yaml(file: SourceFile, setting: str) -> dict[str, str]:
    if _at(file.yaml_beside(), "model.params") and not _original_config(file):
        return {setting: "The YAML file beside it is for a model of another text width, and is not used."}
    return {}


def _latents(file: SourceFile, params: Config) -> Config:
    if {"edm_mean", "edm_std"} <= file.shapes.keys():
        mean, deviation = file.values("edm_mean"), file.values("edm_std")
        return {"scaling_factor": _EDM_SCALE, "latents_mean": mean, "latents_std": deviation}
    # The tensor is there if training worked the scale out by itself.
    stated = {"scale_factor": file.values("scale_factor")[0]} if "scale_factor" in file.shapes else params
    return {"scaling_factor": scale} if (scale := _read(file, stated, "scale_factor", values.positive)) else {}


def _is_turbo(file: SourceFile) -> bool:
    """Says whether a file is SD 2.1 in the layout of SDXL's code, in which only SD-Turbo was published."""
    return list(file.shapes.get("conditioner.embedders.0.model.ln_final.weight", ())) == [1024]


def _prediction_type(file: SourceFile, shapes: Shapes, params: Config) -> str | None:
    if {"v_pred", "edm_vpred.sigma_max"} & file.shapes.keys() or file.metadata.get("ss_v_parameterization") == "True":
        return "v_prediction"
    if stated := file.metadata.get("modelspec.prediction_type"):
        return "v_prediction" if stated in ("v", "v_prediction") else "epsilon"
    if params:
        # SDXL's code names a class, such as VScaling, instead of a parameterization.
        scaling = _at(params, "denoiser_config.params.scaling_config.target")
        stated = _read(file, params, "parameterization", values.one_of(list(_PARAMETERIZATIONS)))
        implied = "v" if isinstance(scaling, str) and ".VScaling" in scaling else "eps"
        return _PARAMETERIZATIONS[stated or implied]
    if "edm_mean" in file.shapes:
        return "epsilon"
    if unet_shapes.text_width(shapes) != 1024:
        return None
    is_depth_or_inpainting = unet_shapes.in_channels(shapes) in (5, 9)
    if is_depth_or_inpainting or _is_turbo(file):
        return "epsilon"
    return _SD2_STEPS.get(file.metadata.get("global_step", ""))


def _noise_schedule(file: SourceFile) -> Config:
    if "edm_mean" in file.shapes:
        return _EDM
    if "edm_vpred.sigma_max" in file.shapes:
        stated = [key for key in ("sigma_min", "sigma_max") if f"edm_vpred.{key}" in file.shapes]
        return _EDM_V | {key: file.values(f"edm_vpred.{key}")[0] for key in stated}
    # A model with zero terminal SNR and SD-Turbo both start from pure noise, which only this spacing reaches.
    if "ztsnr" in file.shapes:
        return {"timestep_spacing": "trailing", "rescale_betas_zero_snr": True}
    return {"timestep_spacing": "trailing"} if _is_turbo(file) else {}


def of_unet(file: SourceFile, shapes: Shapes) -> Metadata:
    params = _original_config(file)
    heads = _heads(file, _network(params, "unet_config", "network_config"), shapes)
    predicts = _prediction_type(file, shapes, params)
    scheduler = {**_noise_schedule(file), **({"prediction_type": predicts} if predicts else {})}
    configs = {"unet": {**heads, "sample_size": 64} if _is_turbo(file) else heads, "vae": _latents(file, params)}
    return Metadata(configs, scheduler, _unused_yaml(file, "prediction_type"))


def of_vae(file: SourceFile, _: Shapes) -> Metadata:
    return Metadata({"vae": _latents(file, _original_config(file))})


def of_controlnet(file: SourceFile, shapes: Shapes) -> Metadata:
    params = _original_config(file)
    guesses = _unused_yaml(file, "global_pool_conditions")
    if _read(file, params, "only_mid_control", values.flag):
        raise KilnError(
            f"The YAML file beside {file.path} sets only_mid_control, which is not supported. "
            "Use a ControlNet that controls every block."
        )
    config = dict(_heads(file, _network(params, "control_stage_config"), shapes))
    if params:
        config["global_pool_conditions"] = bool(_read(file, params, "global_average_pooling", values.flag))
    elif re.search(r"(?<![a-z])shuffle(?![a-z])", file.path.stem.lower()):
        config["global_pool_conditions"] = True
        guesses["global_pool_conditions"] = "By its name it is the shuffle model, so its residuals are pooled."
    return Metadata({"controlnet": config}, {}, guesses, "unet" if "difference" in file.shapes else None)

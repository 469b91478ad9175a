"""Completes the arguments of a pipeline's call from the model's settings, and refuses those that would do nothing."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers
from PIL import Image

from modelkiln.errors import KilnError
from modelkiln.models.pictures import in_eight_bits
from modelkiln.models.sampling import closest_size
from modelkiln.runtime.assembly import CallRules

Parameters = Mapping[str, inspect.Parameter]
_PICTURES = ("image", "control_image")
_STEPS_AND_GUIDANCE = ("num_inference_steps", "guidance_scale")


def _in_eight_bits(value: Any) -> Any:
    if isinstance(value, list):
        return [_in_eight_bits(item) for item in value]
    return in_eight_bits(value) if isinstance(value, Image.Image) else value


def _size(given: Mapping[str, Any], parameters: Parameters, rules: CallRules) -> Mapping[str, int]:
    """Returns the one of the model's sizes that a call is for, or nothing if the pipeline is to choose."""
    if not rules.sizes or "height" not in parameters:
        return {}
    sides = {side: given[side] for side in rules.sizes[0] if given.get(side)}
    sizes = [size for size in rules.sizes if sides.items() <= size.items()] or rules.sizes
    picture = next((given[name] for name in _PICTURES if given.get(name) is not None), None)
    if picture is not None and rules.follows_picture and parameters["height"].default is None:
        return {}
    while isinstance(picture, list) and picture:
        picture = picture[0]
    return closest_size(sizes, picture.height, picture.width) if isinstance(picture, Image.Image) else sizes[0]


def _has_negative(arguments: Mapping[str, Any]) -> bool:
    """Says whether a call names something to avoid. A blank prompt does not, and nor do embeddings of zeros."""
    for name, value in arguments.items():
        if name.startswith("negative_prompt") and value is not None:
            texts = value if isinstance(value, list) else [value]
            if any(text.strip() if isinstance(text, str) else text.any() for text in texts):
                return True
    return False


def _check_guidance(given: Mapping[str, Any], parameters: Parameters, rules: CallRules) -> None:
    if "true_cfg_scale" in parameters:
        scale = given.get("true_cfg_scale", parameters["true_cfg_scale"].default)
        if scale <= 1 and _has_negative(given):
            raise KilnError(
                f"negative_prompt can have no effect at true_cfg_scale={scale}. Raise that above 1, or leave the "
                "negative prompt out."
            )
        is_unopposed = given.get("negative_prompt") is None and given.get("negative_prompt_embeds") is None
        if scale > 1 and "true_cfg_scale" in given and is_unopposed:
            raise KilnError('true_cfg_scale can have no effect without a negative prompt. Add negative_prompt=" ".')
    if rules.ignores_guidance and (given.get("guidance_scale") or 0) > 1:
        cure = "Use true_cfg_scale with a negative prompt" if "true_cfg_scale" in parameters else "Leave it out"
        raise KilnError(f"guidance_scale can have no effect on this model, which does not read it. {cure}.")


def for_call(given: Mapping[str, Any], parameters: Parameters, rules: CallRules) -> dict[str, Any]:
    """Returns the arguments with which to call a pipeline."""
    _check_guidance(given, parameters, rules)
    defaults = dict(rules.defaults)
    if defaults.get("sigmas") and "num_inference_steps" in given and "sigmas" not in given:
        raise KilnError(
            f"The number of steps can have no effect, as this model has {len(defaults['sigmas'])} noise levels of its "
            "own. Leave it out, or give other `sigmas` in its place."
        )
    if rules.defaults_from:
        theirs = inspect.signature(getattr(diffusers, rules.defaults_from).__call__).parameters
        defaults |= {name: theirs[name].default for name in _STEPS_AND_GUIDANCE}
    arguments = {name: value for name, value in defaults.items() if name in parameters}
    arguments |= {name: _in_eight_bits(value) for name, value in given.items()}
    arguments |= {side: length for side, length in _size(given, parameters, rules).items() if not given.get(side)}
    if rules.area_argument in parameters and arguments.get("height") and arguments.get("width"):
        arguments.setdefault(str(rules.area_argument), arguments["height"] * arguments["width"])
    return arguments


def for_encoding(given: Mapping[str, Any], parameters: Parameters, rules: CallRules) -> dict[str, Any]:
    """Returns the arguments with which to call a pipeline's `encode_prompt`."""
    if given.get("lora_scale") not in (None, 1):
        raise KilnError(
            "LoRAs are merged into the engines' weights, so lora_scale, or a scale in cross_attention_kwargs, can "
            "have no effect. Give the scale to set_adapters, or in the `loras` setting."
        )
    if not given.get("do_classifier_free_guidance", True) and _has_negative(given):
        raise KilnError(
            "negative_prompt can have no effect, as this call runs with no classifier-free guidance. Leave it out, or "
            "raise guidance_scale if the model is not a distilled one."
        )
    return {name: value for name, value in rules.defaults.items() if name in parameters} | dict(given)

"""Works out a denoiser's scheduler config, from the noise schedule that came with the denoiser."""

from collections.abc import Callable
from typing import Any

from modelkiln.models.spec import Config
from modelkiln.sources.parts import Part

_ZERO_SNR, _CLASS = "rescale_betas_zero_snr", "_class_name"


def schedule_of(
    part: Part, prediction_type: str | None, stored: Config, is_first: bool, defaults_of: Callable[[str], Config]
) -> dict[str, Any]:
    """Returns the scheduler config for a denoiser, in a pipeline that has `stored` one for its first denoiser.

    `defaults_of` asks diffusers for the keys of a scheduler class.
    """
    own, inherited = part.metadata.scheduler, dict(stored)
    if _CLASS in own and not (part.location.is_file() and own[_CLASS] == stored.get(_CLASS)):
        # A pipeline's config is whole, and a class of another kind would misread the stored keys.
        inherited = {}
    stored_prediction = stored.get("prediction_type", "epsilon")
    if not is_first or (prediction_type == "epsilon" and stored_prediction != "epsilon"):
        # That schedule was learnt by another denoiser.
        inherited.pop(_ZERO_SNR, None)
    config = inherited | dict(own) | ({"prediction_type": prediction_type} if prediction_type else {})
    if config.get(_ZERO_SNR) and _ZERO_SNR not in defaults_of(str(config.get(_CLASS))):
        config[_CLASS] = "EulerDiscreteScheduler"
    return config

"""Reads a pipeline's scheduler config, and works out a denoiser's from the noise schedule that came with it."""

from collections.abc import Callable
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.spec import Config
from modelkiln.sources.parts import Part
from modelkiln.sources.trees import Location, Unavailable
from modelkiln.store.layout import INDEX, SCHEDULER_CONFIG

_ZERO_SNR, _CLASS = "rescale_betas_zero_snr", "_class_name"


def scheduler_in(location: Location | None) -> dict[str, Any] | None:
    """Returns a pipeline's scheduler config as diffusers reads it, with the class that the pipeline's index names."""
    if location is None:
        return None
    for directory in (location / "scheduler", location):
        if (config := directory.json(SCHEDULER_CONFIG)) is not None:
            break
    else:
        return None
    match config.pop("_use_default_values", None):
        case list(unset):
            config = {key: value for key, value in config.items() if key not in unset}
    match (location.json(INDEX) or {}).get("scheduler"):
        case ["diffusers", str(class_name)]:
            config[_CLASS] = class_name
    return config


def prediction_type_of(read_scheduler: Callable[[], Config | None]) -> str | None:
    """Returns what a pipeline's scheduler states, if it has a sound one."""
    try:
        scheduler = read_scheduler()
    except Unavailable:
        raise
    except KilnError:
        return None
    if scheduler is None:
        return None
    return stated if isinstance(stated := scheduler.get("prediction_type"), str) else "epsilon"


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

"""Makes a pipeline's scheduler. One that the user names must follow the noise schedule that the denoiser learnt."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import diffusers

from modelkiln.errors import KilnError, suggest
from modelkiln.models.sampling import short_scheduler_name
from modelkiln.models.spec import Config
from modelkiln.util.wording import one_line, quoted

_FLOW, _EDM, _BETAS = "flow matching", "EDM", "a schedule of betas"
_PREFIXES = {_FLOW: "flowmatch", _EDM: "edm", _BETAS: ""}
"""diffusers begins the name of a solver's class in this way, if it has one class for each kind of schedule."""
_LEARNT = ("num_train_timesteps", "prediction_type", "beta_start", "beta_end", "beta_schedule", "clip_sample")
"""These keys keep their values in another class, whose defaults may differ."""
_SWITCHES = ("use_dynamic_shifting", "shift_terminal", "invert_sigmas", "trained_betas")
"""A class that lacks one of these keys cannot follow a schedule that sets it."""
_ZERO_SNR = "rescale_betas_zero_snr"
_FLOW_SIGMAS = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}


def _defaults(class_name: str) -> dict[str, Any]:
    parameters = inspect.signature(getattr(diffusers, class_name).__init__).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name != "self"}


def read_keys(config: Config) -> dict[str, Any]:
    """Returns the value of each key that a config's class reads."""
    return {key: config.get(key, default) for key, default in _defaults(config["_class_name"]).items()}


def _kind(config: Config) -> str:
    values = read_keys(config)
    if "shift" in values or values.get("use_flow_sigmas"):
        return _FLOW
    return _EDM if "sigma_data" in values else _BETAS


def _class_named(asked: str, kind: str) -> str:
    """Returns the class of this name or, for a short name, the one that is for this kind of schedule."""
    classes = {short_scheduler_name(name): name for name in dir(diffusers) if name.endswith("Scheduler")}
    if asked in classes.values():
        return asked
    for prefix in (_PREFIXES[kind], ""):
        for suffix in ("", "discrete", "multistep"):
            if found := classes.get(prefix + short_scheduler_name(asked) + suffix):
                return found
    hint = suggest(asked, classes.values(), otherwise=()) or "Name one of its classes, such as EulerDiscreteScheduler."
    raise KilnError(f"diffusers has no scheduler {quoted(asked)}. {hint}")


def _translated(config: Config, class_name: str) -> dict[str, Any]:
    """Returns the same noise schedule in the keys of another class."""
    values, keys = read_keys(config), _defaults(class_name)
    # A latent is not within the range that some classes clip to by default.
    learnt = {"clip_sample": False} | {key: values[key] for key in _LEARNT if key in values}
    translated = {**config, **{key: value for key, value in learnt.items() if key in keys}, "_class_name": class_name}
    if _kind(config) == _FLOW:
        shift = values.get("shift", values.get("flow_shift"))
        translated |= {**_FLOW_SIGMAS, "flow_shift": shift} if "use_flow_sigmas" in keys else {"shift": shift}
    return translated


def _why_unfit(config: Config, class_name: str) -> str | None:
    """Says what keeps a class from following the noise schedule in a config."""
    keys, kind, values = _defaults(class_name), _kind(config), read_keys(config)
    if "kwargs" in keys and "num_train_timesteps" not in keys:
        return None  # It stands for a class whose package is not installed, and says so when it is made.
    is_for_kind = {
        # Without the second key, a solver stops at its last timestep, where a flow still has much noise.
        _FLOW: class_name.startswith("FlowMatch") or keys.keys() >= {"flow_shift", "final_sigmas_type"},
        _EDM: class_name.startswith("EDM"),
        _BETAS: "beta_start" in keys and "Inverse" not in class_name,
    }
    if class_name != config["_class_name"] and not is_for_kind[kind]:
        return f"it is not for {kind}"
    needed = [key for key in _SWITCHES if values.get(key)]
    if config.get(_ZERO_SNR):  # It may be there though the config's own class lacks it.
        needed.append(_ZERO_SNR)
    if kind != _FLOW and values.get("prediction_type", "epsilon") != "epsilon":
        needed.append("prediction_type")
    return next((f"it has no {key}" for key in needed if key not in keys), None)


def make_scheduler(config: Config, asked: str) -> Any:
    """Returns the scheduler of this class or short name, with the noise schedule of a config."""
    config = {**config, "_class_name": _class_named(str(config.get("_class_name")), _BETAS)}
    class_name = _class_named(asked, _kind(config))
    if why := _why_unfit(config, class_name):
        usual = ("euler", "ddim", "unipc", "dpmsolver", "heun")
        fitting = [name for name in usual if not _why_unfit(config, _class_named(name, _kind(config)))]
        raise KilnError(
            f"{class_name} cannot follow this model's noise schedule, as {why}. Set `scheduler` to another, such as "
            f"{' or '.join(fitting) or config['_class_name']}."
        )
    if class_name != config["_class_name"]:
        config = _translated(config, class_name)
    try:
        return getattr(diffusers, class_name).from_config(config)
    except (ImportError, NotImplementedError, ValueError) as error:
        raise KilnError(
            f"diffusers cannot make {class_name} for this model ({one_line(error)}). Set `scheduler` to another."
        ) from None


@contextlib.contextmanager
def explained(pipeline: Any) -> Iterator[None]:
    """Turns a failure of a pipeline's scheduler into a refusal. diffusers does not say which pairs work together."""
    try:
        yield
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        scheduler, name = pipeline.scheduler, type(pipeline.scheduler).__name__
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        if name not in str(error) and not any(owner is scheduler for owner in owners):
            raise
        raise KilnError(
            f"{type(pipeline).__name__} cannot draw with {name} and these arguments ({one_line(error)}). Set "
            "`scheduler` to another, or leave it out."
        ) from error

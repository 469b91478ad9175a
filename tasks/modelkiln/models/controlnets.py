"""Holds what drawing under one or several ControlNets has in common between the families."""

from collections.abc import Mapping, Sequence
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.sampling import refuse
from modelkiln.models.spec import Component, Model, Sampling, WeightlessPart
from modelkiln.util.wording import count

_PARTS = ("controlnet", *(f"controlnet_{number}" for number in range(2, 7)))
"""A model has up to six ControlNets, under these names."""


def components(first: Component) -> list[Component]:
    """Returns the first ControlNet's component, and one for each later item where its setting is a list."""
    return [first, *(first._replace(name=part, part=part, like=first.part, is_listed=True) for part in _PARTS[1:])]


def parts_of(model: Model) -> tuple[str, ...]:
    return tuple(filter(model.has, _PARTS))


def check_hint(model: Model) -> None:
    if model.sample.has_hint and not model.has("controlnet"):
        raise KilnError(f'A hint needs a ControlNet, and model {model.name!r} has none. Set controlnet = "…".')
    if not model.sample.has_hint:
        refuse(model, "is given no hint", "conditioning_scale")


def check_fit(denoiser: str, pairs: Mapping[str, tuple[Any, Any]]) -> None:
    """Refuses a ControlNet that differs from the model in any of these, each given as its own and the model's."""
    for what, (ours, theirs) in pairs.items():
        if ours != theirs:
            raise KilnError(
                f"the ControlNet does not fit the {denoiser}: its {what} is {ours} and the model's is {theirs}. "
                "Choose a ControlNet trained for this model."
            )


def for_each_hint(name: str, given: Sequence[Any], hints: int) -> Any:
    """Returns a setting as the pipeline takes it: one value, or a list with one for each of several hints."""
    if len(given) not in (1, hints):
        raise KilnError(
            f"{name} has {count(len(given), 'value')}, for {count(hints, 'hint')}. Give one value, or one for each."
        )
    return given[0] if hints == 1 else list(given) * (hints // len(given))


def under_control(plain: Sampling, model: Model, argument: str, joined_by: str, hints: int | None = None) -> Sampling:
    """Gives a pipeline its ControlNets, and the hints as this argument. `for_task` then chooses its class.

    The class `joined_by` runs several of them. There are as many `hints` as ControlNets, unless that says otherwise.
    """
    parts, given = parts_of(model), model.sample.hint or ()
    denoiser = f"{plain.denoiser}_controlled"
    needed = hints or len(parts)
    scales = for_each_hint("conditioning_scale", model.sample.conditioning_scale or [1.0], needed)
    lacks = (
        f"Model {model.name!r} takes {count(needed, 'hint')}, and `hint` names {len(given)}. "
        "Give one picture for each ControlNet."
    )
    return plain._replace(
        components=(*(denoiser if name == plain.denoiser else name for name in plain.components), *parts),
        denoiser=denoiser,
        arguments={**plain.arguments, "controlnet_conditioning_scale": scales},
        images={**plain.images, argument: given},
        options={**plain.options, **({"controlnet": WeightlessPart(joined_by, parts=parts)} if needed > 1 else {})},
        lacks=plain.lacks or (lacks if len(given) != needed else None),
    )

"""Defines the settings that say what `sample` draws."""

from collections.abc import Callable
from typing import Any, NamedTuple

from modelkiln.util import values


class SampleSettings(NamedTuple):
    """Holds what `sample` draws. None leaves the choice to diffusers' pipeline."""

    prompt: str | None = None
    negative_prompt: str | None = None
    seed: int = 0
    steps: int | None = None
    guidance: float | None = None
    scheduler: str | None = None
    hint: tuple[str, ...] | None = None
    conditioning_scale: tuple[float, ...] | None = None
    controlled: bool = False
    """Each call of the pipeline brings its own hint. This is no setting, but an argument of `pipeline()`."""
    task: str | None = None
    control_mode: tuple[int, ...] | None = None
    guess_mode: bool = False
    image: tuple[str, ...] | None = None
    mask: tuple[str, ...] | None = None
    strength: float | None = None
    image_guidance: float | None = None
    ip_adapter_image: tuple[str, ...] | None = None
    ip_adapter_scale: float | None = None
    refiner_start: float | None = None
    vae_tiling: bool = False

    @property
    def pictures(self) -> list[str]:
        """Returns the path of every picture that is given."""
        return [path for name in PICTURES for path in getattr(self, name) or ()]

    @property
    def has_hint(self) -> bool:
        return self.controlled or bool(self.hint)

    def is_set(self, name: str) -> bool:
        if name == "hint":
            return self.has_hint
        return bool(getattr(self, name) != self._field_defaults[name])


def _one_path(value: Any) -> tuple[str]:
    return (values.text(value),)


def _share(value: Any) -> float:
    if not 0 < values.number(value) <= 1:
        raise ValueError("expected a number above 0, and at most 1.")
    return values.number(value)


READERS: dict[str, Callable[[Any], Any]] = {
    "prompt": values.any_text,
    "negative_prompt": values.any_text,
    "seed": values.whole(0, 2**63 - 1),
    "steps": values.whole(1, 1000),
    "guidance": values.number,
    "scheduler": values.text,
    "hint": values.paths,
    "conditioning_scale": values.list_of(values.number),
    "task": values.text,
    "control_mode": values.list_of(values.whole(0, 255)),
    "guess_mode": values.flag,
    "image": values.paths,
    "mask": _one_path,
    "strength": _share,
    "image_guidance": values.number,
    "ip_adapter_image": _one_path,
    "ip_adapter_scale": values.number,
    "refiner_start": _share,
    "vae_tiling": values.flag,
}
PICTURES = ("hint", "mask", "image", "ip_adapter_image")
"""These settings are the paths of pictures."""
FOR_SOME_PIPELINES = SampleSettings._fields[SampleSettings._fields.index("task") + 1 :]
"""Each of these is refused unless the pipeline's `Sampling` says that it takes it."""
FOR_CALIBRATION = [name for name in READERS if name not in ("prompt", "vae_tiling")]
"""A calibration has many prompts, and decodes no picture."""
CHOOSING = ("task", "scheduler", "hint", "image")
"""These choose a pipeline. The others belong to one call of it."""

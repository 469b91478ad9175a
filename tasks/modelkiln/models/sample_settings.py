"""Defines the settings that say what `sample` draws."""

from typing import Annotated, Any, NamedTuple

from modelkiln.util import values


def _one_path(value: Any) -> tuple[str]:
    return (values.text(value),)


def _share(value: Any) -> float:
    if not 0 < values.number(value) <= 1:
        raise ValueError("expected a number above 0, and at most 1.")
    return values.number(value)


class SampleSettings(NamedTuple):
    """Holds what `sample` draws. None leaves the choice to diffusers' pipeline."""

    prompt: Annotated[str | None, values.any_text] = None
    negative_prompt: Annotated[str | None, values.any_text] = None
    seed: Annotated[int, values.whole(0, 2**63 - 1)] = 0
    steps: Annotated[int | None, values.whole(1, 1000)] = None
    guidance: Annotated[float | None, values.number] = None
    scheduler: Annotated[str | None, values.text] = None
    hint: Annotated[tuple[str, ...] | None, values.paths] = None
    conditioning_scale: Annotated[tuple[float, ...] | None, values.list_of(values.number)] = None
    controlled: bool = False
    """Each call of the pipeline brings its own hint. This is no setting, but an argument of `pipeline()`."""
    task: Annotated[str | None, values.text] = None
    control_mode: Annotated[tuple[int, ...] | None, values.list_of(values.whole(0, 255))] = None
    guess_mode: Annotated[bool, values.flag] = False
    image: Annotated[tuple[str, ...] | None, values.paths] = None
    mask: Annotated[tuple[str, ...] | None, _one_path] = None
    strength: Annotated[float | None, _share] = None
    image_guidance: Annotated[float | None, values.number] = None
    ip_adapter_image: Annotated[tuple[str, ...] | None, _one_path] = None
    ip_adapter_scale: Annotated[float | None, values.number] = None
    refiner_start: Annotated[float | None, _share] = None
    vae_tiling: Annotated[bool, values.flag] = False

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


READERS = {name: setting.read for name, setting in values.settings_of(SampleSettings).items()}
PICTURES = ("hint", "mask", "image", "ip_adapter_image")
"""These settings are the paths of pictures."""
FOR_SOME_PIPELINES = SampleSettings._fields[SampleSettings._fields.index("task") + 1 :]
"""Each of these is refused unless the pipeline's `Sampling` says that it takes it."""
FOR_CALIBRATION = [name for name in READERS if name not in ("prompt", "vae_tiling")]
"""A calibration has many prompts, and decodes no picture."""
CHOOSING = ("task", "scheduler", "hint", "image")
"""These choose a pipeline. The others belong to one call of it."""

"""Gives the prompts that calibration and `verify` draw with: our own, or those of the `calibration_prompts` file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.config.file import read_settings_file, read_text_file
from modelkiln.config.load import read_building, read_sample
from modelkiln.config.table import Table
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.dims import BATCH
from modelkiln.models.sample_settings import FOR_CALIBRATION
from modelkiln.util import values
from modelkiln.util.values import Range

CALIBRATION_PROMPTS = (
    "a portrait of an old fisherman in a yellow raincoat, overcast light, 85mm photograph",
    "a red fox running through deep snow",
    "a crowded night market in the rain, neon signs reflected in puddles, people with umbrellas, steaming food stalls",
    "an apple",
    "a watercolour of a village on a hillside, loose brush strokes on white paper",
    'a shop window with a painted sign that reads "Fresh Bread Daily"',
    "an anime girl with silver hair on a rooftop at sunset, cel shading, vivid colours",
    "a black cat in a dark room, lit only by one candle",
    "a white sneaker on a plain white background, studio product photograph",
    "an aerial view of a desert canyon at noon",
    "a cutaway diagram of a steam engine, with labels, fine ink lines",
    "a macro photograph of a dragonfly covered in dew",
    "a vast spaceship above a ringed planet, concept art, dramatic lighting, intricate detail",
    "three children playing football on a beach while a dog chases the ball, the camera following them from the side "
    "as waves break behind them and gulls rise from the wet sand, late afternoon, warm backlight, shallow depth of "
    "field, long shadows, the grain of old film",
    "a flat geometric pattern in orange and teal",
    "an oil painting of a medieval banquet, heavy shadows, gold and crimson",
)
VERIFYING_PROMPT = "a lighthouse on a rocky coast at dawn, with a small sailing boat in the foreground"


class Prompts(NamedTuple):
    """Holds prompts that are drawn with the same settings. With none, the built-in ones are."""

    prompts: Sequence[str] = ()
    sample: Mapping[str, Any] = {}
    sizes: Mapping[str, Range] = {}


def _prompts(value: Any) -> tuple[str, ...]:
    return values.list_of(values.any_text)([value] if isinstance(value, str) else value)


def _read(table: Table, inherited: Prompts, more: Sequence[str] = ()) -> Prompts:
    axes = [name for name in registry().axes if name != BATCH.name]
    table.only(["prompts", *more, *axes, *FOR_CALIBRATION], "key")
    return Prompts(
        table.read("prompts", _prompts) or inherited.prompts,
        {**inherited.sample, **read_sample(table)},
        {**inherited.sizes, **read_building(table)},
    )


def read_prompts(path: Path | None) -> list[Prompts]:
    if path is None:
        return [Prompts()]
    if path.suffix.lower() != ".toml":
        if not (lines := [line.strip() for line in read_text_file(path, "prompts").splitlines() if line.strip()]):
            raise KilnError(f"{path} has no prompts. Write one on each line, or remove calibration_prompts.")
        return [Prompts(lines)]
    top = Table(read_settings_file(path), str(path), path.parent)
    common = _read(top, Prompts(), ["runs"])
    runs = top.entries.get("runs", [])
    if not isinstance(runs, list) or not all(isinstance(run, dict) for run in runs):
        raise KilnError(f"{path}: 'runs' must be a list of tables. Write each as [[runs]].")
    return [_read(top._replace(entries=run, path=("runs",)), common) for run in runs] or [common]

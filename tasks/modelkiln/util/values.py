"""Declares settings, and reads a setting's value, whether TOML typed it or the command line left it as text.

Each reader of a setting raises ValueError with what it expected.
"""

import enum
import functools
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from modelkiln.errors import suggest
from modelkiln.util import gpu_names
from modelkiln.util.dtypes import PRECISIONS

PRECISION_ALIASES = {dtype.name: precision for precision, dtype in PRECISIONS.items()} | {"half": "fp16"}
MAX_TEXT = 4096
"""No path or name is longer than this. A prompt may be."""
Shapes = Mapping[str, Sequence[Sequence[int]]]
"""Gives each input's min, opt and max shape."""


class Scope(enum.Enum):
    """Says where a setting for building has an effect."""

    ENGINE = "a network or an ONNX source"
    NETWORK = "a network"
    QUANTIZED = "a network that can be quantized"
    CALIBRATED = "a network whose activations can be quantized"
    TOKENIZER = "a tokenizer that has a graph"
    ONNX = "an ONNX source"


class Setting(NamedTuple):
    """Declares a setting. One with no `scope` has an effect on whatever declares it, such as a network."""

    name: str
    read: Callable[[Any], Any]
    default: Any = None
    scope: Scope | None = None
    is_path: bool = False
    """A relative path starts from where the setting was written."""


@functools.cache
def settings_of(record: Any) -> dict[str, Setting]:
    """Returns the settings that a named tuple declares, each as `name: Annotated[type, reader, scope] = default`."""
    found = {}
    for name, annotation in record.__annotations__.items():
        if get_origin(annotation) is Annotated:
            kind, read, *scope = get_args(annotation)
            default = record._field_defaults[name]
            found[name] = Setting(name, read, default, scope[0] if scope else None, kind == Path | None)
    return found


class Range(NamedTuple):
    min: int
    opt: int
    max: int

    @classmethod
    def fixed(cls, value: int) -> "Range":
        return cls(value, value, value)

    def covers(self, other: "Range") -> bool:
        return self.min <= other.min <= other.max <= self.max

    def __str__(self) -> str:
        return str(self.opt) if self.min == self.max else "-".join(map(str, self))


def text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("expected some text.")
    if len(value) > MAX_TEXT:
        raise ValueError(f"expected a name or a path, of at most {MAX_TEXT:,} characters.")
    return value


def text_or_none(value: Any) -> str | None:
    return None if value is False or str(value).strip().lower() in ("", "none", "false", "off") else text(value)


def any_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text in quotes.")
    return value


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false.")
    return word in ("true", "yes", "on", "1")


def whole(lowest: int, highest: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        match = re.fullmatch(r"\s*(-?[0-9]{1,19})(\.0)?\s*", str(value))
        if not match or not lowest <= int(match[1]) <= highest:
            raise ValueError(f"expected a whole number from {lowest} to {highest}.")
        return int(match[1])

    return read


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("expected a number.")


def positive(value: Any) -> float:
    if not 0 < number(value) < 1e6:
        raise ValueError("expected a number above zero and below a million.")
    return number(value)


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        bare = value.strip()
        bare = bare[1:-1] if bare.startswith("[") and bare.endswith("]") else bare
        return [item.strip().strip("\"'") for item in bare.split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def json_table(value: Any) -> dict[str, Any]:
    try:
        if isinstance(value, dict):
            return dict(json.loads(json.dumps(value, allow_nan=False)))
    except (TypeError, ValueError):
        pass
    raise ValueError("expected a table of text, finite numbers, flags and lists, such as { width = 64 }.")


def words(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text(item) for item in _items(value)))


def list_of(read: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def read_all(value: Any) -> tuple[Any, ...]:
        if not (items := _items(value)):
            raise ValueError("expected one value or more.")
        return tuple(map(read, items))

    return read_all


def targets(value: Any) -> tuple[str, ...]:
    if not words(value):
        raise ValueError('expected a device, such as "sm89" or "L40S", or a list of them.')
    found = []
    for word in words(value):
        parts = {gpu_names.architecture_of(part.strip()) for part in word.lower().split("+")}
        found.append("+".join(sorted(parts, key=lambda part: (len(part), part))))
    return tuple(dict.fromkeys(found))


def one_or_more(value: Any) -> list[Any]:
    """Reads one value, which may have commas in it, or a list of them in brackets."""
    return _items(value) if isinstance(value, list | tuple) or re.fullmatch(r"\[.*\]", str(value)) else [value]


def paths(value: Any) -> tuple[str, ...]:
    return list_of(text)(one_or_more(value))


def size(value: Any, lowest: int = 1) -> Range:
    numbers = [whole(lowest, 65536)(item) for item in _items(value)]
    if len(numbers) == 1:
        return Range.fixed(numbers[0])
    if len(numbers) != 3 or numbers != sorted(numbers):
        raise ValueError("expected one number, or three in rising order: [min, opt, max].")
    return Range(*numbers)


def resolutions(value: Any) -> tuple[dict[str, Range], ...]:
    """Reads a list of sizes, each written as its width, an x and its height."""
    matches = [re.fullmatch(r"([0-9]+) *[xX×] *([0-9]+)", str(item).strip()) for item in _items(value)]
    if not matches or not all(matches):
        raise ValueError('expected a width and a height for each size, as in ["512x512", "768x1024"].')
    pairs = dict.fromkeys((size(match[2]), size(match[1])) for match in matches if match)
    return tuple({"height": height, "width": width} for height, width in pairs)


def one_of(choices: Sequence[str], aliases: dict[str, str] | None = None) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        word = str(value).strip().lower().replace("_", "-")
        word = (aliases or {}).get(word, word)
        if word not in choices:
            raise ValueError(f"not a known value. {suggest(word, choices)}")
        return word

    return read


_prediction = one_of(("epsilon", "v-prediction", "sample"), {"v": "v-prediction", "eps": "epsilon"})


def prediction_type(value: Any) -> str:
    return _prediction(value).replace("-", "_")


def shapes(value: Any) -> dict[str, Range | list[Range]]:
    """Reads a table that gives an input's dimensions, or a symbolic dimension's size, by name."""
    if not isinstance(value, dict):
        raise ValueError("expected a table in the settings file, such as { sample = [2, 4, 64, 64] }.")
    return {name: [size(dim) for dim in item] if isinstance(item, list) else size(item) for name, item in value.items()}


def parse_size(text: str) -> int | None:
    """Reads "20GB", "1.5 GiB" or "500m". A bare number other than 0 could mean anything, and gives None."""
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b)|0", text.strip().lower()):
        unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        return round(float(match[1] or 0) * unit)
    return None

"""Holds what the observed families' single files have in common."""

from collections.abc import Callable, Sequence
from typing import Any

from modelkiln.models import files
from modelkiln.models.files import Config, FileFormat, Shapes

_HEAD_WIDTH = 128


def shape(shapes: Shapes, *names: str) -> Sequence[int]:
    """Returns the shape of the tensor that has any of these names: its authors' or diffusers'."""
    return shapes[next((name for name in names if name in shapes), names[0])]


def blocks(shapes: Shapes, *lists: str) -> int:
    """Counts the blocks in the list that has any of these names."""
    prefixes = tuple(f"{name}." for name in lists)
    return len(
        {
            name.removeprefix(prefix).partition(".")[0]
            for prefix in prefixes
            for name in shapes
            if name.startswith(prefix)
        }
    )


def denoiser_formats(
    class_name: str,
    markers: tuple[str, str],
    shown: Callable[[Shapes], dict[str, Any]],
    published: Config | None = None,
    **fields: Any,
) -> tuple[FileFormat, FileFormat]:
    """Returns a denoiser's formats, given a marker in its authors' names and one in diffusers'.

    The keys that its tensors have `shown` override a base's config. With no base, the rest are the `published` ones.
    """

    def infer(shapes: Shapes) -> dict[str, Any]:
        # How a head is shared among the axes of a position is known only for this width.
        if shown(shapes).get("attention_head_dim", _HEAD_WIDTH) != _HEAD_WIDTH:
            raise ValueError(f"its heads are not {_HEAD_WIDTH} wide")
        return dict(published or {})

    return files.transformer_formats(
        class_name,
        markers[:1],
        markers[1:],
        infer=infer,
        amend=lambda shapes, *_: shown(shapes),
        **fields,
    )


def _no_config(_: Shapes) -> dict[str, Any]:
    raise ValueError("its tensors do not show all of its config")


def with_stated_config(part: str, class_name: str, prefixes: tuple[str, ...], marker: str, **fields: Any) -> FileFormat:
    """Returns the format of a part that takes its config from the pipeline that it is put into."""
    return FileFormat(part, class_name, prefixes, (marker,), _no_config, **fields)

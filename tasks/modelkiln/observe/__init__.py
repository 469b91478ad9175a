"""Watches one of diffusers' pipelines call networks that have no weights, and works out a graph for each call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.models.spec import Config
from modelkiln.store.keys import File
from modelkiln.util.values import Range

VALUES = "values.safetensors"
"""An observation keeps in this file the values that the networks' inputs were seen with."""


class PartRequest(NamedTuple):
    library: str
    class_name: str
    config: Config | None
    """A network has this, and any other part has `files`."""
    files: Mapping[str, File]


class ObserveRequest(NamedTuple):
    pipeline: str
    options: Mapping[str, Any]
    """These are the entries of the pipeline's index that name no part."""
    parts: Mapping[str, PartRequest]
    scheduler_config: Config | None
    scheduler: str | None
    workflow: str | None
    sizes: Sequence[Mapping[str, Range]]
    """Each of these gets its engines. The pipeline chooses the axes that are left out."""
    sequence_length: int | None
    must_apply: Sequence[str]
    """These sizes are refused if the pipeline takes no such size. The others may be meant for another model."""
    pictures: Mapping[str, Sequence[Sequence[int]]]
    """These arguments are given pictures of these heights and widths, or with none, one of the size that is drawn."""
    call: Mapping[str, Any]
    in_pytorch: Sequence[str]
    family: str | None = None
    """This is the class of the denoiser, if a family adds to what is observed. With no `pipeline`, that came alone."""
    distilled: bool | None = None
    pads: bool = False
    """The engines have fixed shapes, so a family's fronts pad each prompt."""

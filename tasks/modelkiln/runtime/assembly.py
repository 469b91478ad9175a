"""Describes a pipeline of engines as plain data. Importing this imports no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from modelkiln.models.spec import Config
from modelkiln.store.keys import File, Flat


class Member(NamedTuple):
    """Describes one network of a pipeline."""

    network: str
    part: str
    config: Config
    file: File
    """This is the engine or, where that cannot run, the optimized graph."""
    weights: File | None
    """An engine that holds its own has none."""
    why_not_run: str | None
    run_options: Mapping[str, Any]
    graph_options: Mapping[str, Any]


class Assembly(NamedTuple):
    family: str
    pipeline: str
    networks: Flat[Member]
    tokenizers: Flat[Mapping[str, File]]
    scheduler_config: Config
    pipeline_options: Mapping[str, Any]
    call_defaults: Mapping[str, Any]

"""Describes a pipeline of engines as plain data. Importing this imports no torch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.models.spec import ComponentSpec, Config, Family, Sampling
from modelkiln.store.keys import File, Flat
from modelkiln.store.layout import Place


class Built(NamedTuple):
    """Says where the files of one network are."""

    files: Sequence[File]
    """These are its engines, one for each size. Where those cannot run, this is the optimized graph."""
    weights: File | None
    """The engines, the graph or the stand-in read this file."""
    host_weights: Sequence[Place]
    run_options: Mapping[str, Any]
    why_not_run: str | None = None


class Member(NamedTuple):
    """Describes one network of a pipeline."""

    network: str
    part: str
    config: Config
    attached: Mapping[str, Config]
    graph_options: Mapping[str, Any]
    built: Built


class Assembly(NamedTuple):
    """Holds all that it takes to make one of diffusers' pipelines out of engines."""

    family: str
    pipeline: str
    denoiser: str
    networks: Flat[Member]
    tokenizers: Flat[Mapping[str, File]]
    scheduler_config: Config
    pipeline_options: Mapping[str, Any]
    roles: Mapping[str, str]
    call_defaults: Mapping[str, Any]
    area_argument: str | None

    @classmethod
    def of(
        cls,
        family: Family,
        sampling: Sampling,
        scheduler: Config,
        networks: Iterable[tuple[ComponentSpec, Built]],
        vocabulary: Callable[[str], Mapping[str, File]],
    ) -> "Assembly":
        """`vocabulary` gives the files of each of the sampling's components that is none of the `networks`."""
        members = Flat[Member]()
        for spec, built in networks:
            config, module = {**spec.full_config, **sampling.configs.get(spec.name, {})}, spec.module
            members[spec.name] = Member(str(module.network), spec.part, config, module.attached, module.options, built)
        tokenizers = Flat({name: vocabulary(name) for name in sampling.components if name not in members})
        return cls(
            family.name,
            sampling.pipeline,
            sampling.denoiser,
            members,
            tokenizers,
            scheduler,
            sampling.options,
            sampling.roles,
            sampling.defaults,
            sampling.area_argument,
        )

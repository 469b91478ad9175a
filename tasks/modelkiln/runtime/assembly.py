"""Describes a pipeline of engines as plain data. Importing this imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.models.dims import SIDES
from modelkiln.models.sampling import Size, drawn_sizes, scheduler_name
from modelkiln.models.spec import Config, Family, Model, NetworkName, PromptLimits, Sampling
from modelkiln.store.keys import File, Flat
from modelkiln.store.layout import Region

Vocabulary = Callable[[str], Mapping[str, File]]
"""Gives the files of each of a sampling's components that is no network."""


class Built(NamedTuple):
    """Says where the files of one network are."""

    files: Sequence[File]
    """These are its engines, one for each size and graph. Where those cannot run, these are the optimized graphs."""
    weights: File | None
    """The engines, the graph or the stand-in read this file."""
    host_weights: Sequence[Region]
    run_options: Mapping[str, Any]
    why_not_run: str | None = None


UNBUILT = Built((), None, (), {})
"""This stands for the files of a network whose engines are not opened."""


class Member(NamedTuple):
    """Describes one network of a pipeline."""

    network: NetworkName
    part: str
    config: Config
    attached: Mapping[str, Config]
    graph_options: Mapping[str, Any]
    built: Built


class CallRules(NamedTuple):
    """Says what the calls of a model's pipelines get beyond diffusers' own. Most of the fields are `Sampling`'s."""

    defaults: Mapping[str, Any]
    defaults_from: str | None
    area_argument: str | None
    ignores_guidance: bool
    prompt_limits: PromptLimits | None
    """With None, a prompt that is too long is cut, as in diffusers."""
    sizes: Sequence[Size]
    """A call that gives no height and width draws at one of these."""
    follows_picture: bool
    """A call that brings a picture leaves its size to the pipeline, as the settings have not fixed one."""

    @classmethod
    def of(cls, family: Family, model: Model, sampling: Sampling) -> "CallRules":
        built = model.spec(sampling.denoiser).sizes
        sizes = drawn_sizes(model, sampling.denoiser) if built.keys() >= set(SIDES) else []
        usual = family.sizes(model)
        is_usual = sizes == [{side: usual.get(side) for side in SIDES}]
        has_range = any(built[side].min != built[side].max for side in SIDES if sizes)
        shared = {name: value for name, value in sampling._asdict().items() if name in cls._fields}
        return cls(**shared, sizes=sizes, follows_picture=is_usual or has_range)


class Assembly(NamedTuple):
    """Holds all that it takes to make one of diffusers' pipelines out of engines."""

    family: str
    pipeline: str
    denoiser: str
    networks: Flat[Member]
    tokenizers: Flat[Mapping[str, File]]
    scheduler_config: Config
    scheduler: str
    """A scheduler of this name follows the noise schedule in that config."""
    pipeline_options: Mapping[str, Any]
    roles: Mapping[str, str]
    rules: CallRules
    record: Mapping[str, Any] | None = None
    """A pipeline of no family is made as this record of its observation says."""

    @classmethod
    def of(
        cls, family: Family, model: Model, sampling: Sampling, networks: Mapping[str, Built], vocabulary: Vocabulary
    ) -> "Assembly":
        members = Flat[Member]()
        for name, built in networks.items():
            spec = model.spec(name)
            config, module = {**spec.full_config, **sampling.configs.get(name, {})}, spec.module
            members[name] = Member(module.network, spec.part, config, module.attached, module.options, built)
        tokenizers = Flat({name: vocabulary(name) for name in sampling.components if name not in members})
        # Solvers scale latents in different ways, so a denoiser that takes over from the first keeps its solver.
        scheduler = scheduler_name(model)
        return cls(
            family.name,
            sampling.pipeline,
            sampling.denoiser,
            members,
            tokenizers,
            model.scheduler_config(sampling.denoiser) or {},
            scheduler,
            sampling.options,
            sampling.roles,
            CallRules.of(family, model, sampling),
            family.record,
        )


class PipelineCall(NamedTuple):
    """Describes one call of a pipeline, as its family's `Sampling` does."""

    assembly: Assembly
    arguments: Flat[Any]
    images: Flat[Sequence[File]]
    scaled_to: Mapping[str, tuple[int, int]]
    prepare: Mapping[str, Sequence[Any]]

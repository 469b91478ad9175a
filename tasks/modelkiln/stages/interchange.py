"""Describes the pipelines of a bundle's models, so that the bundle can refuse what `set_weights` would."""

from collections.abc import Mapping
from typing import NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.models.spec import SampleSettings, Sampling
from modelkiln.runtime.assembly import UNBUILT, Assembly
from modelkiln.stages.artifact import Artifact, ModelContext
from modelkiln.stages.drawing import drawing
from modelkiln.stages.tokenizer import final_vocabulary


class IncludedPipeline(NamedTuple):
    """Holds a pipeline of a bundle's main model, which must be able to take the weights of an included model."""

    model: str
    ours: Assembly
    theirs: Assembly

    def require_interchangeable(self) -> None:
        # It imports diffusers, which a bundle of one model does not need.
        from modelkiln.runtime import interchange

        if difference := interchange.difference(self.ours, self.theirs):
            raise KilnError(
                f"Model {self.model!r} has {difference}. The bundle's pipeline could therefore not take its weights. "
                "Make that the same as in the main model, or take the model out of `include` and bundle it by itself."
            )


def _pipelines(
    context: ModelContext, artifacts: Mapping[str, Artifact], settings: SampleSettings, networks: list[str], scan: Scan
) -> list[Assembly]:
    """Returns the pipelines that a model draws with. Each has these networks too, which another task may need."""
    model = context.open().drawing(settings)

    def assembly(sampling: Sampling) -> Assembly:
        names = [name for name in sampling.components if model.components[name].networks] + networks
        built = dict.fromkeys(names, UNBUILT)
        return Assembly.of(model.family, model, sampling, built, lambda name: final_vocabulary(artifacts[name], scan))

    return list(map(assembly, drawing(context, model).passes))


def unlike_pipelines(
    main: ModelContext, other: ModelContext, bases: Mapping[str, Artifact], scan: Scan
) -> list[IncludedPipeline]:
    """Returns those of an included model's pipelines that are not the main model's to the letter.

    `bases` has the artifact that supplies each of its components.
    """
    name, settings = other.settings.name, SampleSettings(image=main.settings.sample.image)
    declared = {component.name for component in other.open().family.components if component.networks}
    networks = [component for component in other.defaults if component in declared]
    try:
        ours = _pipelines(main, main.defaults, settings, networks, scan)
    except KilnError:
        return []  # The bundle has no pipeline, and each of its engines takes weights by itself.
    found = []
    for own, theirs in zip(ours, _pipelines(other, bases, settings, networks, scan), strict=False):
        # An included model runs at the main model's sizes.
        theirs = theirs._replace(rules=theirs.rules._replace(defaults=own.rules.defaults))
        if theirs != own:
            found.append(IncludedPipeline(name, own, theirs))
    return found

"""Makes up a pipeline around a denoiser that came alone, so that its calls can be observed."""

import transformers

from modelkiln.graph.wrapper import without_weights
from modelkiln.models.library import LibraryArchitecture
from modelkiln.models.observed_families import ObservedFamily
from modelkiln.observe import ObserveRequest, PartRequest
from modelkiln.util.modules import full_config


def _library_of(class_name: str) -> str:
    return "transformers" if hasattr(transformers, class_name) else "diffusers"


def around_denoiser(request: ObserveRequest, family: ObservedFamily) -> ObserveRequest:
    denoiser = next(part for part in request.parts.values() if part.class_name == family.denoiser)
    module = without_weights(LibraryArchitecture.of(denoiser.library, denoiser.class_name), denoiser.config or {})
    sketch = family.sketch(full_config(module))
    parts = {
        part: PartRequest(_library_of(class_name), class_name, config, {})
        for part, (class_name, config) in sketch.parts.items()
    }
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", **sketch.scheduler}
    return request._replace(
        pipeline=sketch.pipeline,
        options=sketch.options,
        parts=parts | dict(request.parts),
        scheduler_config=scheduler,
        scheduler=scheduler["_class_name"],
    )

"""Finishes an engine that a bundle has opened. Unless its model is a difference, that imports no further code."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.runtime.bundles import Bundle
from modelkiln.runtime.engine import Engine

if TYPE_CHECKING:
    from modelkiln.live.weights import LiveWeights


def with_own_weights(may_build: bool, bundle: Bundle, engine: Engine, component: str) -> Engine:
    """Gives an engine with runtime weights its model's difference, if there is one, and lets it take other weights."""
    if (bound := engine.bound) is None:
        return engine
    loaded_in = Path.cwd()

    @functools.cache
    def changer() -> "LiveWeights":
        from modelkiln.live import origins, weights

        return weights.LiveWeights(bound, origins.of_bundle(bundle, component, may_build, loaded_in))

    engine.changer = changer
    if bundle.difference(component):
        changer().change_to(bundle)
    return engine

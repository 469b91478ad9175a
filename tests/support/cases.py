"""Lists every component of every miniature, and says which of the many ways to build each one CI has time for."""

import pytest

from modelkiln.models import registry
from modelkiln.models.spec import NOT_IN_GRAPH
from support import miniatures


def _family(name):
    return next(family for family in registry().families if miniatures.PIPELINES[name][0] in family.pipelines)


def _distinct():
    """Gives a component once where several miniatures have its network and its graph."""
    seen = []
    for name, (_, parts) in miniatures.PIPELINES.items():
        for component in _family(name).components:
            if component.networks and {component.part, *component.needs} <= set(parts):
                config = parts[component.part]
                network = component.network_for(miniatures.class_of(config))
                if (identity := (network, {key: config[key] for key in config.keys() - NOT_IN_GRAPH})) not in seen:
                    seen.append(identity)
                    yield name, component


CASES = list(_distinct())
NOT_IN_CI = [pytest.mark.slow, pytest.mark.exhaustive]


def usual_precision(name):
    return _family(name).precision


def takes_turn(name, component, turn):
    """Splits the cases into two halves, for CI to build in different ways."""
    return CASES.index((name, component)) % 2 == turn


def param(name, component, *others, is_quick=False, in_ci=True, marks=()):
    marks = [*marks, *[pytest.mark.slow] * (not is_quick), *[pytest.mark.exhaustive] * (not is_quick and not in_ci)]
    return pytest.param(name, component, *others, id="-".join([name, component.name, *others]), marks=marks)


def settings(name, component, folder):
    """Returns what a miniature needs set, and shortens a prompt whose length only the component's own table sets."""
    if component.own_axes:
        (folder / "modelkiln.toml").write_text(f"[components.{component.name}]\nsequence_length = 12\n")
    return miniatures.settings(name)

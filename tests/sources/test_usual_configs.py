"""The limits on a config leave room for real models, which are what the libraries' classes make by default."""

import inspect
import json
import pkgutil

import pytest

from modelkiln.models import registry
from modelkiln.models.limits import check_config

ARCHITECTURES = {network.architecture.name: network.architecture for network in registry().networks.values()}


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_default_config_is_within_the_limits(architecture):
    if architecture.config_class:
        config = pkgutil.resolve_name(architecture.config_class)().to_dict()
    else:
        config = {
            name: parameter.default for name, parameter in inspect.signature(architecture.load()).parameters.items()
        }
    assert len(config) > 5
    check_config(json.loads(json.dumps(config)))

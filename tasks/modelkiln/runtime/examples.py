"""Makes seeded inputs for a network."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modelkiln.models import find_network
from modelkiln.models.dims import Sizes
from modelkiln.models.spec import ModuleSpec
from modelkiln.runtime.engine import Engine
from modelkiln.util.arrays import numpy_dtype


def example_inputs(module: ModuleSpec, sizes: Sizes) -> dict[str, Any]:
    """Returns the network's own examples, and noise for its other inputs. Floats are fp32."""
    random, examples, inputs = np.random.default_rng(0), find_network(module.network).examples, {}
    for tensor in module.signature.inputs:
        shape, dtype = tensor.sized(sizes), tensor.dtype or "float32"
        if tensor.name in examples:
            values = examples[tensor.name](random, shape, module.config, sizes)
        else:
            # Of whole numbers, only 0 and 1 are sure to be valid.
            values = random.standard_normal(shape) if dtype == "float32" else random.integers(0, 2, shape)
        inputs[tensor.name] = np.array(values, dtype)
    return inputs


def cast_for(engine: Engine, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.astype(numpy_dtype(engine.inputs[name].dtype)) for name, value in inputs.items()}

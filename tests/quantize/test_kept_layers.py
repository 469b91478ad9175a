"""A denoiser keeps its ends in floating point, and little else. Each class's defaults are a model of real size."""

import pytest
import torch

from modelkiln.models import registry
from modelkiln.quantize.layout import is_kept


@pytest.mark.parametrize(
    ("class_name", "last_layer", "outer_blocks"),
    [
        ("UNet2DConditionModel", "conv_out", 0),
        ("FluxTransformer2DModel", "proj_out", 0),
        ("WanTransformer3DModel", "proj_out", 6),
        ("QwenImageTransformer2DModel", "proj_out", 4),
    ],
)
def test_most_of_a_denoiser_is_quantized(class_name, last_layer, outer_blocks):
    network = next(network for network in registry().networks.values() if network.architecture.name == class_name)
    model = network.architecture.without_weights({})
    layers = torch.nn.Linear | torch.nn.Conv2d
    sizes = {name: module.weight.numel() for name, module in model.named_modules() if isinstance(module, layers)}
    kept = {name: size for name, size in sizes.items() if is_kept(name, network.quantizing.keep_float)}
    assert {next(iter(sizes)), last_layer} <= kept.keys()
    assert sum(kept.values()) < 0.07 * sum(sizes.values())
    assert len(set(network.quantizing.keep_float_with_activations(model.config))) == outer_blocks

"""Calls the compiler and does nothing else, for the fp16 UNet at 512×512: bare_rtx.py GRAPH PLAN."""

import sys
from pathlib import Path

import tensorrt_rtx as trt

from scale import TEXT_WIDTH

SHAPES = {"sample": [2, 4, 64, 64], "timestep": [2], "encoder_hidden_states": [2, 77, TEXT_WIDTH]}

logger = trt.Logger()
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(sys.argv[1])
config, profile = builder.create_builder_config(), builder.create_optimization_profile()
for name, shape in SHAPES.items():
    profile.set_shape(name, shape, shape, shape)
config.add_optimization_profile(profile)
config.num_compute_capabilities = 1
config.set_compute_capability(trt.ComputeCapability.SM89, 0)
Path(sys.argv[2]).write_bytes(memoryview(builder.build_serialized_network(network, config)))

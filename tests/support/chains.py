"""Writes a transformer with several blocks of each kind, and reads a split engine."""

import json
import zipfile

import numpy as np

from support import miniatures

DEEP_FLUX = miniatures.FLUX_TRANSFORMER | {"num_layers": 3, "num_single_layers": 4}
SIZES = {"height": 32, "width": 48, "sequence_length": 8}
_DEPTHS = ("num_layers", "num_single_layers", "n_layers", "n_refiner_layers", "num_refiner_layers")


def deeper(config):
    """Returns a transformer's config with four blocks in each of its lists."""
    return config | {key: 4 for key in _DEPTHS if config.get(key)}


def chain_of(engine):
    with zipfile.ZipFile(engine) as archive:
        return json.loads(archive.read("chain.json"))


def flux_inputs(seed=0, **changed):
    random = np.random.default_rng(seed)
    shapes = {"hidden_states": (1, 6, 64), "encoder_hidden_states": (1, 8, 40), "pooled_projections": (1, 32)}
    shapes |= {"timestep": (1,), "img_ids": (6, 3), "txt_ids": (8, 3)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()} | changed


def watch_links(engine):
    """Returns a list that gets the number of each piece that is run."""
    ran, (runner,) = [], engine._runners

    def watched(number, piece):
        return lambda inputs: (ran.append(number), piece(inputs))[1]

    runner._runners = [watched(number, piece) for number, piece in enumerate(runner._runners)]
    return ran

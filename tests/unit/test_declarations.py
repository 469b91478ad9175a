"""Requests, dimensions and networks are declared soundly."""

from pathlib import Path
from typing import NamedTuple

import pytest

from modelkiln.models import dims
from modelkiln.store import keys


def test_every_field_of_a_request_is_in_its_key_and_no_path_is():
    class Inner(NamedTuple):
        size: tuple[int, int]

    class Request(NamedTuple):
        inner: Inner
        more: object
        graph: object

    files, graph = [], keys.File(Path("graph"), "digest")
    inputs = keys.inputs_of(Request(Inner((1, 2)), keys.Flat(level=None), {"main": graph}), files)
    assert (inputs, files) == ({"size": [1, 2], "level": None, "graph": {"main": "digest"}}, [graph.path])
    for more in (Path("anywhere"), keys.Flat(size=3)):
        with pytest.raises(TypeError):
            keys.inputs_of(Request(Inner((1, 2)), more, graph), [])


def test_a_dimension_is_an_expression():
    frames = dims.Axis("frames", "f")
    tokens = ((frames - 1) // 4 + 1) * (dims.HEIGHT // 16) + dims.SEQUENCE
    assert tokens.size({"frames": 81, "height": 480, "sequence_length": 7}) == 21 * 30 + 7
    first, second = (dims.Signature((dims.Input("x", (dim.named("n"),)),), ("y",)) for dim in (tokens, tokens + 1))
    assert first.axes == ["height", "sequence_length", "frames"]
    assert first.key() != second.key()

"""Makes and simplifies ONNX graphs, without reading a weight."""

from typing import NamedTuple

from modelkiln.store.keys import File


class GraphFiles(NamedTuple):
    """Identifies an optimized graph with its weights."""

    weights: File
    """Its digest is of what goes into the file, so that an engine stays fresh without it."""
    export_version: int | None
    graph: File

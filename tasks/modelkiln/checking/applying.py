"""Writes out the weights that a server makes of a base and a difference, since a graph reads them from one file."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modelkiln.checking.comparison import Candidate
from modelkiln.runtime.weights import WeightsFile
from modelkiln.store import digests, folders, manifest
from modelkiln.store.layout import LAYOUT, WEIGHTS, total_size
from modelkiln.weights.difference import Difference
from modelkiln.weights.export import write_weights
from modelkiln.weights.held import held_tensors


@contextlib.contextmanager
def with_whole_weights(candidate: Candidate, scratch: Path) -> Iterator[Candidate]:
    """Gives the candidate with files that have its difference applied. They last until the block ends."""
    if candidate.difference is None:
        yield candidate
        return
    weights, _, graph = files = candidate.files
    base, layout = weights.path.parent, weights.path.with_name(LAYOUT)
    file = WeightsFile(base, layout_digest := digests.of_file(layout)).checked()
    folders.require_space(scratch, total_size(file.regions), "the model's whole weights")
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
        folder, held = Path(name), held_tensors(file)
        written = write_weights(layout, held | Difference(*candidate.difference).applied_to(held), folder)
        folders.seal(folder, [WEIGHTS], "export", {"layout": layout_digest}, {}, written["digests"])
        for path in (layout, graph.path, manifest.path_for(graph.path)):
            shutil.copyfile(path, folder / path.name)
        weights, graph = (own._replace(path=folder / own.path.name) for own in (weights, graph))
        yield candidate._replace(files=files._replace(weights=weights, graph=graph))

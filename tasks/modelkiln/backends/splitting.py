"""Compiles a graph as a chain of pieces, and packs those into one file."""

import gc
import json
import tempfile
import zipfile
from pathlib import Path

import onnx_ir as ir

from modelkiln.backends import residency
from modelkiln.backends.base import ENGINE_FIGURES, Backend, Job, Stats
from modelkiln.backends.four_bits import take_as_bytes
from modelkiln.graph.split import SplitGraph, split
from modelkiln.store.chain import CHAIN, Chain, Piece
from modelkiln.util import progress
from modelkiln.util.threads import in_threads

_ACTIVATIONS = "activation_bytes"


def _activation_bytes(chain: Chain, cut: SplitGraph) -> int:
    """Returns the most that one piece's activations take, together with the tensors that pass between links."""
    held, most = 0, 0
    for link, spent in zip(chain.links, chain.spent(), strict=True):
        held += sum(cut.tensor_bytes[name] for name in link.outputs)
        most = max(most, held + chain.pieces[link.piece].figures.get(_ACTIVATIONS, 0))
        held -= sum(cut.tensor_bytes[name] for name in spent)
    return most


def _figures(chain: Chain, cut: SplitGraph) -> Stats:
    """Adds up the pieces' figures over the links. `kernels` leaves out the links whose results are kept."""
    found: Stats = {"pieces": len(chain.pieces), "links": len(chain.links)}
    for link in chain.links:
        for name, value in chain.pieces[link.piece].figures.items():
            total = "kept_kernels" if name == "kernels" and link.kept_for else name
            if name in ENGINE_FIGURES:
                found[total] = found.get(total, 0) + value
    if _ACTIVATIONS in found:
        found[_ACTIVATIONS] = _activation_bytes(chain, cut)
    if any(link.kept_for for link in chain.links):
        found["kept_weight_bytes"] = sum(cut.tensor_bytes[name] for name in chain.kept_weights())
    return found | {"least_weight_bytes": residency.least_bytes(chain.links, cut.tensor_bytes)}


def _cut(backend: Backend, job: Job, folder: Path) -> SplitGraph:
    """Writes each piece's graph into a folder, under the piece's number."""
    progress.phase("splitting")
    # The collector would go through the whole graph again and again, and find nothing to free.
    gc.disable()
    try:
        cut = split(ir.load(job.graph), job.shapes, backend.suffix)
    finally:
        gc.enable()
    for number, model in enumerate(cut.graphs):
        if not backend.binds_four_bits:
            take_as_bytes(model)
        ir.save(model, folder / f"{number}.onnx")
    return cut._replace(graphs=())


def compile_split(backend: Backend, job: Job) -> Stats:
    with tempfile.TemporaryDirectory(dir=job.engine.parent) as name:
        folder, notes = Path(name), set()
        cut = _cut(backend, job, folder)

        def compiled(number: int, piece: Piece) -> Piece:
            shapes = {name: [list(shape) for shape in profile] for name, profile in piece.shapes.items()}
            own = job._replace(graph=folder / f"{number}.onnx", engine=folder / piece.file, shapes=shapes)
            figures = dict(backend.compile(own._replace(weights=piece.weights, is_piece=True)) or {})
            backend.require_written(own.engine)
            notes.add(figures.pop("note", None))
            return piece._replace(figures=figures)

        progress.phase(f"building {len(cut.chain.pieces)} pieces")
        each_of = in_threads if backend.compiles_in_threads else map
        chain = cut.chain._replace(pieces=list(each_of(compiled, range(len(cut.chain.pieces)), cut.chain.pieces)))
        with zipfile.ZipFile(job.engine, "w") as archive:
            # An entry that is given no time has a fixed one, so the same pieces give the same file.
            archive.writestr(zipfile.ZipInfo(CHAIN), json.dumps(chain.document(), indent=1) + "\n")
            for file in (file for piece in chain.pieces for file in backend.files(folder / piece.file)):
                archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes())
    if len(chain.links) == 1:
        notes.add("it has no repeated blocks, so it is one piece")
    return {"note": "; ".join(sorted(filter(None, notes))) or None, **_figures(chain, cut)}

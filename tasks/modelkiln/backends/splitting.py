"""Compiles a graph as a chain of pieces, and packs those into one file."""

import gc
import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from modelkiln.backends import residency
from modelkiln.backends.base import ENGINE_FIGURES, Backend, Job, Stats
from modelkiln.backends.four_bits import take_as_bytes
from modelkiln.graph.split import SplitGraph, split
from modelkiln.store.chain import CHAIN, Chain, Piece
from modelkiln.util import progress

_ACTIVATIONS = "activation_bytes"


def _activation_bytes(chain: Chain, sizes: Mapping[str, int]) -> int:
    """Returns the most that one piece's activations take, together with the tensors that pass between links."""
    held, most = 0, 0
    for link, spent in zip(chain.links, chain.spent(), strict=True):
        held += sum(sizes[name] for name in link.outputs)
        most = max(most, held + chain.pieces[link.piece].figures.get(_ACTIVATIONS, 0))
        held -= sum(sizes[name] for name in spent)
    return most


def _figures(chain: Chain, sizes: Mapping[str, int]) -> Stats:
    """Adds up the pieces' figures over the links. `kernels` leaves out the links whose results are kept."""
    found: Stats = {"pieces": len(chain.pieces), "links": len(chain.links)}
    for link in chain.links:
        for name, value in chain.pieces[link.piece].figures.items():
            total = "kept_kernels" if name == "kernels" and link.kept_for else name
            if name in ENGINE_FIGURES:
                found[total] = found.get(total, 0) + value
    if _ACTIVATIONS in found:
        found[_ACTIVATIONS] = _activation_bytes(chain, sizes)
    if any(link.kept_for for link in chain.links):
        found["kept_weight_bytes"] = sum(sizes[name] for name in chain.kept_weights())
    return found | {"least_weight_bytes": residency.least_bytes(chain.links, sizes)}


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


def _compile_piece(backend: Backend, job: Job, piece: Piece, graph: Path) -> Piece:
    engine = graph.with_name(piece.file)
    own = job._replace(graph=graph, engine=engine, shapes=piece.shapes, weights=piece.weights, is_piece=True)
    figures = backend.compile(own) or {}
    backend.require_written(engine)
    return piece._replace(figures=figures)


def compile_split(backend: Backend, job: Job) -> Stats:
    with tempfile.TemporaryDirectory(dir=job.engine.parent) as name:
        cut, pieces = _cut(backend, job, folder := Path(name)), []
        for number, piece in enumerate(cut.chain.pieces):
            progress.phase(f"piece {number + 1} of {len(cut.chain.pieces)}")
            pieces.append(_compile_piece(backend, job, piece, folder / f"{number}.onnx"))
        chain = cut.chain._replace(pieces=pieces)
        with zipfile.ZipFile(job.engine, "w") as archive:
            # An entry that is given no time has a fixed one, so the same pieces give the same file.
            archive.writestr(zipfile.ZipInfo(CHAIN), json.dumps(chain.document(), indent=1) + "\n")
            for file in (file for piece in pieces for file in backend.files(folder / piece.file)):
                archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes())
    notes = [piece.figures.get("note") for piece in pieces]
    if len(chain.links) == 1:
        notes.append("it has no repeated blocks, so it is one piece")
    return {"note": "; ".join(dict.fromkeys(filter(None, notes))) or None, **_figures(chain, cut.tensor_bytes)}

"""Writes a tokenizer's model."""

from pathlib import Path
from typing import Any

from modelkiln.requests import TokenizerRequest
from modelkiln.store.layout import GRAPH
from modelkiln.workers.tokenizer import build_tokenizer


def run(request: TokenizerRequest, folder: Path) -> dict[str, Any]:
    (source,) = {file.path.parent for file in request.vocabulary.values()}
    model = build_tokenizer(source, length=request.sequence_length, padding=request.padding, offsets=request.offsets)
    (folder / GRAPH).write_bytes(model.SerializeToString(deterministic=True))
    return {"nodes": len(model.graph.node)}

"""Writes a tokenizer's model."""

from pathlib import Path
from typing import Any

from modelkiln.store.layout import GRAPH
from modelkiln.workers.tokenizer import build_tokenizer


def run(folder: Path, vocabulary: str, sequence_length: int, padding: bool, offsets: bool) -> dict[str, Any]:
    model = build_tokenizer(Path(vocabulary), length=sequence_length, padding=padding, offsets=offsets)
    (folder / GRAPH).write_bytes(model.SerializeToString(deterministic=True))
    return {"nodes": len(model.graph.node)}

"""Writes a tokenizer's model, and its vocabulary if embeddings have added to that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.graph.tokenizer import build_tokenizer
from modelkiln.graph.tokenizer.folder import load_tokenizer
from modelkiln.requests import TokenizerRequest
from modelkiln.store.layout import GRAPH
from modelkiln.util.wording import quoted


def _save_with(tokens: Mapping[str, int], source: Path, folder: Path) -> None:
    tokenizer = load_tokenizer(source)
    if taken := next(iter(tokens.keys() & tokenizer.get_vocab().keys()), None):
        raise KilnError(
            f"An embedding is called {quoted(taken)}, which is a token of {source} already. Give it a name of its own: "
            '{ source = "…", token = "<name>" }.'
        )
    if len(tokenizer) != (rows := min(tokens.values())):
        raise KilnError(
            f"{source} has {len(tokenizer)} tokens and its encoder has {rows}, so an embedding's token would get "
            "another's vector. Use the tokenizer that came with the encoder."
        )
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(folder)


def run(request: TokenizerRequest, folder: Path) -> dict[str, Any]:
    (source,) = {file.path.parent for file in request.vocabulary.values()}
    if request.added_tokens:
        _save_with(request.added_tokens, source, folder)
        source = folder
    model = build_tokenizer(source, length=request.sequence_length, padding=request.padding, offsets=request.offsets)
    (folder / GRAPH).write_bytes(model.SerializeToString(deterministic=True))
    return {"nodes": len(model.graph.node)}

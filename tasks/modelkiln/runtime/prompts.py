"""Has a pipeline's `encode_prompt` read the whole of a prompt, where diffusers would cut it short."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

from modelkiln.errors import PromptTooLong
from modelkiln.models.spec import PromptLimits


class _Reading:
    """Records how long the prompts of one call are, and says which piece of them the tokenizers are to give."""

    def __init__(self) -> None:
        self.tokens = 0  # These are in the longest prompt that was cut.
        self.limit = 0  # These of them fit.
        self.special = 0  # These of them mark its start and its end.
        self.piece: int | None = None
        self.on_cut: Callable[[], object] = lambda: None


@functools.cache
def _observed(tokenizer_class: type) -> type:
    """Returns a subclass whose instances follow their `reading`."""

    def call(self: Any, text: Any = None, **named: Any) -> Any:
        tokenize, reading = functools.partial(tokenizer_class.__call__, self), self.reading
        texts, special = [text] if isinstance(text, str) else text, self.num_special_tokens_to_add()
        if reading.piece is not None:
            step = reading.limit - special
            rows = tokenize(texts, add_special_tokens=False, verbose=False).input_ids
            pieces = [[self.bos_token_id, *ids[reading.piece * step :][:step], self.eos_token_id] for ids in rows]
            return self.pad({"input_ids": pieces}, "max_length", reading.limit, return_tensors="pt")
        if named.get("truncation"):
            whole = tokenize(texts, add_special_tokens=named.get("add_special_tokens", True), verbose=False)
            tokens, limit = max(map(len, whole.input_ids)), named.get("max_length") or self.model_max_length
            if tokens > max(limit, reading.tokens):
                reading.tokens, reading.limit, reading.special = tokens, limit, special
                reading.on_cut()
        elif reading.tokens:
            # diffusers would see from the uncut ids that something is missing, and warn of it.
            named |= {"truncation": True, "max_length": reading.limit, "padding": "max_length"}
        return tokenize(text, **named)

    return type(tokenizer_class.__name__, (tokenizer_class,), {"__call__": call})


def _following(pipeline: Any, reading: _Reading, limits: PromptLimits) -> Any:
    """Returns a copy of a pipeline, with tokenizers that follow a reading."""
    view = copy.copy(pipeline)
    for name, part in vars(pipeline).items():
        if isinstance(part, transformers.PreTrainedTokenizerBase) and name not in limits.may_cut:
            tokenizer_class: Any = type(part)
            vars(view)[name] = object.__new__(_observed(tokenizer_class))
            vars(vars(view)[name]).update(vars(part), reading=reading)
    return view


def _piece_count(reading: _Reading, limits: PromptLimits) -> int:
    """Returns the fewest pieces that hold the prompt, and that the denoiser's engine takes."""
    cure = "Shorten it" if limits.is_fixed else f"Shorten it, or raise sequence_length to {reading.tokens} or more"
    most = reading.limit
    if lengths := limits.joined:
        needed = math.ceil((reading.tokens - reading.special) / (reading.limit - reading.special)) * reading.limit
        for length in range(needed, lengths.max + 1, reading.limit):
            if length >= lengths.min or lengths.min % length == 0:
                return length // reading.limit
        cure, most = f"Shorten it, or set sequence_length = {needed}", lengths.max
    raise PromptTooLong(f"The prompt comes to {reading.tokens} tokens, which do not fit in {most}. {cure}.")


def refuse_to_cut(part: Any, limits: PromptLimits) -> None:
    """Has a tokenizer, or a processor's, refuse a prompt that it would cut short."""

    def refuse() -> None:
        try:
            _piece_count(reading, limits)
        finally:
            reading.tokens = 0

    if isinstance(tokenizer := getattr(part, "tokenizer", part), transformers.PreTrainedTokenizerBase):
        tokenizer_class: Any = type(tokenizer)
        tokenizer.__class__, tokenizer.reading = _observed(tokenizer_class), (reading := _Reading())
        reading.on_cut = refuse


def _joined(pieces: tuple[Any, ...]) -> Any:
    """Joins the pieces' embeddings along their tokens. A pooled embedding is the first piece's."""
    if isinstance(pieces[0], tuple):
        return tuple(map(_joined, zip(*pieces, strict=True)))
    return torch.cat(pieces, 1) if pieces[0] is not None and pieces[0].ndim == 3 else pieces[0]


def encode_whole(pipeline: Any, encode: Callable[[Any], Any], limits: PromptLimits) -> Any:
    """Returns what `encode` makes of a pipeline's prompts. A long one is encoded in pieces, or refused."""
    view = _following(pipeline, reading := _Reading(), limits)
    pieces = [encode(view)]
    if not reading.tokens:
        return pieces[0]
    for piece in range(1, _piece_count(reading, limits)):
        reading.piece = piece
        pieces.append(encode(view))
    return _joined(tuple(pieces))

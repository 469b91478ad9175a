"""Rebuilds Hugging Face tokenizers as ONNX graphs.

onnxruntime-extensions only splits the text into bytes. Its tokenizer operators split words by other rules
than transformers, pad wrongly and crash on some prompts, so the rest is standard operators.
"""

from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper
from transformers import CLIPTokenizer

from modelkiln.errors import KilnError
from modelkiln.graph.tokenizer import clip, t5, utf8, vectors
from modelkiln.graph.tokenizer.folder import load_tokenizer
from modelkiln.graph.tokenizer.graph import GraphBuilder, Value
from modelkiln.graph.tokenizer.stream import FIRST_TOKEN, PROMPT_END, Stream
from modelkiln.util.wording import quoted

# transformers reports 1e30 for a tokenizer that declares no length.
_MAX_LENGTH = 2**20
_REQUIRED_SETTINGS = {"padding_side": "right", "truncation_side": "right", "split_special_tokens": False}


def build_tokenizer(folder: Path, *, length: int | None, padding: bool, offsets: bool) -> onnx.ModelProto:
    """Builds a model from `text` to `input_ids`, `attention_mask` and, with `offsets`, `offset_mapping`.

    Rows are truncated to `length` (None: the tokenizer's own), and padded to it or else to the longest row.
    """
    tokenizer = load_tokenizer(folder)
    _check_settings(folder, tokenizer)
    length = _choose_length(folder, tokenizer, length)

    graph = GraphBuilder()
    # A spare empty prompt keeps every vector non-empty, even for an empty batch.
    text = utf8.decode(Value(graph, "text").op("Concat", [""], axis=0))
    if isinstance(tokenizer, CLIPTokenizer):
        tokens, start_id = clip.tokenize(text, tokenizer.backend_tokenizer, length), tokenizer.bos_token_id
    else:
        tokens, start_id = t5.tokenize(text, tokenizer.backend_tokenizer, length, folder), None
    rows = _lay_out_rows(tokens, length, padding, start_id, tokenizer.eos_token_id, tokenizer.pad_token_id)

    shape: list[int | str] = ["batch", length if padding else "sequence"]
    shapes = {"input_ids": shape, "attention_mask": shape}
    if offsets:
        shapes["offset_mapping"] = [*shape, 2]
    outputs = [
        (helper.make_tensor_value_info(name, TensorProto.INT32, dims), rows[name].op("Slice", [0], [-1]))
        for name, dims in shapes.items()
    ]
    return graph.to_model([helper.make_tensor_value_info("text", TensorProto.STRING, ["batch"])], outputs)


def _check_settings(folder: Path, tokenizer: Any) -> None:
    for name, required in _REQUIRED_SETTINGS.items():
        if (value := getattr(tokenizer, name)) != required:
            raise KilnError(
                f"The tokenizer in {folder} has {name} = {quoted(value)}, which cannot be exported. "
                f"Set it to {str(required).lower()} in tokenizer_config.json."
            )
    if tokenizer.pad_token_id is None:
        raise KilnError(f"The tokenizer in {folder} has no padding token. Set pad_token in tokenizer_config.json.")


def _choose_length(folder: Path, tokenizer: Any, length: int | None) -> int:
    shortest = tokenizer.num_special_tokens_to_add() + 1
    if length is None:
        declared = tokenizer.model_max_length
        if not isinstance(declared, int | float) or not shortest <= declared <= _MAX_LENGTH:
            raise KilnError(f"The tokenizer in {folder} declares no usable model_max_length. Set sequence_length.")
        return int(declared)
    if not shortest <= length <= _MAX_LENGTH:
        raise KilnError(f"sequence_length is {length}. Set it to a number from {shortest} to {_MAX_LENGTH}.")
    return length


def _lay_out_rows(
    tokens: Stream, length: int, padding: bool, start_id: int | None, end_id: int, pad_id: int
) -> dict[str, Value]:
    lead = 0 if start_id is None else 1
    first = vectors.true_indices(tokens.starts_prompt)
    count = (vectors.true_indices(tokens.code.equals(PROMPT_END)) - first).op("Min", length - lead - 1)
    width = count.graph.constant(length) if padding else vectors.largest(count) + (lead + 1)
    column = vectors.count_up_to(width) - lead
    count = count.as_column()

    is_token = (column >= 0) & (column < count)
    cells = tokens[is_token.choose(first.as_column() + column, 0)]
    ids = is_token.choose(cells.code - FIRST_TOKEN, column.equals(count).choose(end_id, pad_id))
    span = cells.begin.as_column().op("Concat", cells.end.as_column(), axis=2)
    return {
        "input_ids": ids if start_id is None else (column < 0).choose(start_id, ids),
        "attention_mask": (column <= count).as_int(),
        "offset_mapping": is_token.as_column().choose(span, 0),
    }

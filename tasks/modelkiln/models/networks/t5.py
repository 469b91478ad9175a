"""Declares the encoders of T5 and UMT5."""

from collections.abc import Callable
from functools import partial
from typing import Any

from modelkiln.models import examples
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Signature
from modelkiln.models.files import FileFormat, Shapes
from modelkiln.models.networks.language import token_inputs
from modelkiln.models.networks.text import answer_from_engine, encoded
from modelkiln.models.shapes import count, shape_of
from modelkiln.models.spec import LEFTOVERS, Architecture, Network, Quantizing, RunEngine


def _look_buckets_up(attention: Any, compute: Callable[[Any], Any]) -> None:
    """Has an attention find its buckets of relative positions in a table."""
    import torch

    # T5 takes the floor of a logarithm that is a whole number at some distances, so a compiler's
    # rounding could choose another bucket. A table made by PyTorch leaves nothing to round.
    reach = attention.relative_attention_max_distance
    buckets = compute(torch.arange(-reach, reach + 1))

    def look_up(distance: Any, **_: Any) -> Any:
        return torch.nn.functional.embedding(distance.clamp(-reach, reach) + reach, buckets[:, None])[..., 0]

    attention._relative_position_bucket = look_up


def _encode_text(t5: Any, input_ids: Any) -> list[Any]:
    attention = t5.encoder.block[0].layer[0].SelfAttention
    sizes = attention.relative_attention_num_buckets, attention.relative_attention_max_distance
    _look_buckets_up(attention, lambda distance: type(attention)._relative_position_bucket(distance, True, *sizes))
    return [t5(input_ids)[0]]


def _encode_masked(umt5: Any, input_ids: Any, attention_mask: Any) -> list[Any]:
    for attention in (block.layer[0].SelfAttention for block in umt5.encoder.block):
        _look_buckets_up(attention, partial(type(attention)._relative_position_bucket, attention))
    return [umt5(input_ids, attention_mask.bool()[:, None, None])[0]]


def _masked_stand_in(module: Any, run: RunEngine) -> None:
    from transformers.modeling_outputs import BaseModelOutput

    def forward(input_ids: Any, attention_mask: Any = None, **named: Any) -> Any:
        return BaseModelOutput(encoded(module, run, {"input_ids": input_ids, "attention_mask": attention_mask}, named))

    module.forward = forward


def _stand_in(module: Any, run: RunEngine) -> None:
    from transformers.modeling_outputs import BaseModelOutput

    answer_from_engine(module, run, lambda results: BaseModelOutput(**results))


def infer_config(shapes: Shapes) -> dict[str, Any]:
    vocabulary, width = shape_of(shapes, "shared.weight", "embed_tokens.weight")
    buckets, heads = shape_of(shapes, "relative_attention_bias.weight")
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_ff": shape_of(shapes, "wi_0.weight")[0],
        "d_kv": shape_of(shapes, "SelfAttention.q.weight")[0] // heads,
        "num_heads": heads,
        "num_layers": count(shapes, "encoder.block.{}.layer.0.SelfAttention.q.weight"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


TEXT = Network(
    "t5_text",
    Architecture(
        "T5EncoderModel",
        "transformers.models.t5.modeling_t5",
        "transformers.models.t5.configuration_t5.T5Config",
        ((r"^encoder\.embed_tokens\.", "shared."),),
        part_of=("T5ForConditionalGeneration", "T5WithLMHeadModel"),
        safe_to_ignore=(*LEFTOVERS, "decoder.*", "lm_head.*", "spiece_model"),
    ),
    lambda config, _: Signature((Input("input_ids", (BATCH, SEQUENCE), "int32"),), ("last_hidden_state",)),
    _encode_text,
    lambda t5, input_ids: {"last_hidden_state": t5(input_ids.long())[0]},
    # These layers give values of 3e5 in trained encoders; transformers keeps them in fp32 too.
    keep_fp32_in_fp16=("*.wo",),
    examples={
        "input_ids": lambda random, shape, config, _: examples.prompts(random, shape, config["vocab_size"], 1, 0)
    },
    stand_in=_stand_in,
    quantizing=Quantizing(is_denoiser=False),
)
UMT5_TEXT = Network(
    "umt5_text",
    TEXT.architecture._replace(
        name="UMT5EncoderModel",
        module="transformers.models.umt5.modeling_umt5",
        config_class="transformers.models.umt5.configuration_umt5.UMT5Config",
        part_of=("UMT5ForConditionalGeneration",),
    ),
    lambda config, _: Signature(token_inputs(SEQUENCE), ("last_hidden_state",)),
    _encode_masked,
    lambda umt5, input_ids, attention_mask: {"last_hidden_state": umt5(input_ids.long(), attention_mask.long())[0]},
    keep_fp32_in_fp16=TEXT.keep_fp32_in_fp16,
    examples={**TEXT.examples, "attention_mask": examples.masks},
    stand_in=_masked_stand_in,
    quantizing=Quantizing(is_denoiser=False),
)

# Each of UMT5's layers has its own table of positions, and only the first of T5's.
_SECOND_TABLE = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"
_FILE_FORMAT = FileFormat(
    "text_encoder_2",
    "T5EncoderModel",
    ("text_encoders.t5xxl.transformer.", ""),
    ("encoder.final_layer_norm.weight",),
    infer_config,
    is_usual=lambda shapes: _SECOND_TABLE not in shapes,
)
# llama.cpp's names, which GGUF files have.
_GGUF_LAYERS = {
    "attn_([qkvo])": r"0.SelfAttention.\2",
    "attn_rel_b": "0.SelfAttention.relative_attention_bias",
    "attn_norm": "0.layer_norm",
    "ffn_gate": "1.DenseReluDense.wi_0",
    "ffn_up": "1.DenseReluDense.wi_1",
    "ffn_down": "1.DenseReluDense.wo",
    "ffn_norm": "1.layer_norm",
}
_GGUF_NAMES = (
    (r"^token_embd\.", "shared."),
    (r"^enc\.output_norm\.", "encoder.final_layer_norm."),
    (r"^dec\.", "decoder."),
    (r"^output\.", "lm_head."),
    *((rf"^enc\.blk\.(\d+)\.{old}\.", rf"encoder.block.\1.layer.{new}.") for old, new in _GGUF_LAYERS.items()),
)
FILE_FORMATS = (_FILE_FORMAT, _FILE_FORMAT._replace(markers=("enc.output_norm.weight",), renames=_GGUF_NAMES))
_UMT5_FORMAT = FileFormat(
    "text_encoder", "UMT5EncoderModel", ("text_encoders.umt5xxl.transformer.", ""), (_SECOND_TABLE,), infer_config
)
UMT5_FORMATS = (_UMT5_FORMAT, _UMT5_FORMAT._replace(markers=("enc.blk.1.attn_rel_b.weight",), renames=_GGUF_NAMES))

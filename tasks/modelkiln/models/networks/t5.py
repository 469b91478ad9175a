"""Declares the encoders of T5 and UMT5."""

from functools import partial
from typing import Any

from modelkiln.models import examples
from modelkiln.models.call import Call, Patch, RunEngine, Tensors
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Signature
from modelkiln.models.files import FileFormat, Shapes, block_renames, count, shape_of
from modelkiln.models.networks.language import token_inputs
from modelkiln.models.networks.text import answer_from_engine, encoded
from modelkiln.models.spec import LEFTOVERS, Architecture, Network, Quantizing

_RESULT = "last_hidden_state"


def _look_up(buckets: Any, reach: int, distance: Any, **_: Any) -> Any:
    from torch.nn import functional

    return functional.embedding(distance.clamp(-reach, reach) + reach, buckets[:, None])[..., 0]


@Patch
def _buckets_from_a_table(t5: Any, _: Tensors) -> None:
    """Looks the buckets of relative positions up in a table that PyTorch has made.

    T5 takes the floor of a logarithm that is a whole number at some distances, so a compiler's rounding could choose
    another bucket.
    """
    import inspect

    import torch

    for block in t5.encoder.block:
        attention = block.layer[0].SelfAttention
        reach, bucket_of = attention.relative_attention_max_distance, attention._relative_position_bucket
        # T5's is a static method, and UMT5's reads the sizes itself.
        sizes = () if inspect.ismethod(bucket_of) else (True, attention.relative_attention_num_buckets, reach)
        buckets = bucket_of(torch.arange(-reach, reach + 1), *sizes)
        attention._relative_position_bucket = partial(_look_up, buckets, reach)


@Patch
def _explicit_key_mask(_: Any, inputs: Tensors) -> None:
    """Gives the mask all its axes. transformers would choose how to make it by looking at its values."""
    inputs["attention_mask"] = inputs["attention_mask"].bool()[:, None, None]


def _masked_stand_in(module: Any, run: RunEngine) -> None:
    run.call.answer(module, lambda inputs: {_RESULT: encoded(module, run, inputs)})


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
    lambda config, _: Signature((Input("input_ids", (BATCH, SEQUENCE), "int32"),), (_RESULT,)),
    Call(results={_RESULT: _RESULT}, result_class="transformers.modeling_outputs.BaseModelOutput"),
    (_buckets_from_a_table,),
    lambda module: module.with_config(vocab_size=512, d_model=32, d_ff=32, num_heads=2, num_layers=2),
    # These layers give values of 3e5 in trained encoders; transformers keeps them in fp32 too.
    keep_fp32_in_fp16=("*.wo",),
    examples={
        "input_ids": lambda random, shape, config, _: examples.prompts(random, shape, config["vocab_size"], 1, 0)
    },
    stand_in=answer_from_engine,
    quantizing=Quantizing(is_denoiser=False),
)
UMT5_TEXT = TEXT._replace(
    name="umt5_text",
    architecture=TEXT.architecture._replace(
        name="UMT5EncoderModel",
        module="transformers.models.umt5.modeling_umt5",
        config_class="transformers.models.umt5.configuration_umt5.UMT5Config",
        part_of=("UMT5ForConditionalGeneration",),
    ),
    signature=lambda config, _: Signature(token_inputs(SEQUENCE), (_RESULT,)),
    patches=(_buckets_from_a_table, _explicit_key_mask),
    examples={**TEXT.examples, "attention_mask": examples.masks},
    stand_in=_masked_stand_in,
)

# Each of UMT5's layers has its own table of positions, and only the first of T5's.
_SECOND_TABLE = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"
_FILE_FORMAT = FileFormat(
    "text_encoder_2",
    "T5EncoderModel",
    ("text_encoders.t5xxl.transformer.", ""),
    ("encoder.final_layer_norm.weight",),
    infer_config,
    unless=(_SECOND_TABLE,),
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


def _in_blocks(old: str, layers: dict[str, str]) -> list[tuple[str, str]]:
    return block_renames(old, "encoder.block", {name: f"layer.{renamed}" for name, renamed in layers.items()})


_GGUF_NAMES = (
    (r"^token_embd\.", "shared."),
    (r"^enc\.output_norm\.", "encoder.final_layer_norm."),
    (r"^dec\.", "decoder."),
    (r"^output\.", "lm_head."),
    *_in_blocks(r"enc\.blk", _GGUF_LAYERS),
)
FILE_FORMATS = (_FILE_FORMAT, _FILE_FORMAT._replace(markers=("enc.output_norm.weight",), renames=_GGUF_NAMES))
_UMT5_FORMAT = FileFormat(
    "text_encoder", "UMT5EncoderModel", ("text_encoders.umt5xxl.transformer.", ""), (_SECOND_TABLE,), infer_config
)
# Wan's authors have these names.
_WAN_LAYERS = {
    "attn.([qkvo])": r"0.SelfAttention.\2",
    "pos_embedding.embedding": "0.SelfAttention.relative_attention_bias",
    "norm1": "0.layer_norm",
    "ffn.gate.0": "1.DenseReluDense.wi_0",
    "ffn.fc1": "1.DenseReluDense.wi_1",
    "ffn.fc2": "1.DenseReluDense.wo",
    "norm2": "1.layer_norm",
}
_WAN_NAMES = (
    (r"^token_embedding\.", "shared."),
    (r"^norm\.", "encoder.final_layer_norm."),
    *_in_blocks("blocks", _WAN_LAYERS),
)
UMT5_FORMATS = (
    _UMT5_FORMAT,
    _UMT5_FORMAT._replace(markers=("enc.blk.1.attn_rel_b.weight",), renames=_GGUF_NAMES),
    _UMT5_FORMAT._replace(markers=("blocks.1.pos_embedding.embedding.weight",), renames=_WAN_NAMES),
)

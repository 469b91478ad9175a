"""Declares the GGUF files that llama.cpp makes of language models and of their vision towers."""

import re
from collections.abc import Mapping
from typing import Any

from modelkiln.models.files import ARCHITECTURE, Config, FileFormat, Shapes, block_renames
from modelkiln.util.wording import quoted

WITH_A_TOWER = ("qwen2vl", "qwen3vl")
"""Pipelines use the vision towers of these architectures, which llama.cpp keeps in a second file."""
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_([qkv])": r"self_attn.\2_proj",
    "attn_([qk])_norm": r"self_attn.\2_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_(gate|up|down)": r"mlp.\2_proj",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_IN_A_BLOCK = {"ln([12])": r"norm\2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_MERGER = re.compile(r"deepstack_merger_list\.(\d{1,9})\.")


def decoder_names(prefix: str, norm_before_mlp: str = "post_attention_layernorm") -> tuple[tuple[str, str], ...]:
    """Returns the renames for a language model whose tensors have this prefix in transformers."""
    return (
        (r"^token_embd\.", f"{prefix}embed_tokens."),
        (r"^output_norm\.", f"{prefix}norm."),
        (r"^output\.", "lm_head."),
        *block_renames("blk", f"{prefix}layers", _IN_A_LAYER | {"ffn_norm": norm_before_mlp}),
    )


def tower_names(prefix: str, mlp: Mapping[str, str], merger: tuple[str, str, str]) -> tuple[tuple[str, str], ...]:
    """Returns the renames for a vision tower, given the names of its MLP's layers and of its merger's."""
    norm, first, second = merger
    return (
        (r"^v\.patch_embd\.", f"{prefix}patch_embed.proj."),
        (r"^v\.position_embd\.", f"{prefix}pos_embed."),
        (r"^v\.post_ln\.", f"{prefix}merger.{norm}."),
        (r"^mm\.0\.", f"{prefix}merger.{first}."),
        (r"^mm\.2\.", f"{prefix}merger.{second}."),
        *block_renames(r"v\.blk", f"{prefix}blocks", {**_IN_A_BLOCK, **mlp}),
        *block_renames(r"v\.deepstack", f"{prefix}deepstack_merger_list", {"norm": norm, "fc1": first, "fc2": second}),
    )


def _tower_with_marks(config: Config, shapes: Shapes, metadata: Mapping[str, str]) -> Config:
    """Puts into a vision tower's config what its file says, and no shape shows."""
    found: dict[str, Any] = dict(config)
    # The file numbers each merger by the layer whose results it takes.
    if layers := {int(merger[1]) for merger in map(_MERGER.search, shapes) if merger}:
        found["deepstack_visual_indexes"] = sorted(layers)
    if heads := metadata.get("clip.vision.attention.head_count"):
        found["num_heads"] = int(heads)
    if period := int(metadata.get("clip.vision.n_wa_pattern", 0)):
        found["fullatt_block_indexes"] = list(range(period - 1, int(metadata["clip.vision.block_count"]), period))
    return found


def _with_marks(config: Config, shapes: Shapes, metadata: Mapping[str, str]) -> Config:
    """Puts what a file says of its language model into a config, since a file of the same shapes may differ there."""
    if "text_config" in config:
        tower = (
            {"vision_config": _tower_with_marks(config["vision_config"], shapes, metadata)}
            if "vision_config" in config
            else {}
        )
        return {**config, "text_config": _with_marks(config["text_config"], shapes, metadata), **tower}
    prefix = f"{metadata[ARCHITECTURE]}."
    marks = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    found: dict[str, Any] = dict(config)
    counts = {"num_attention_heads": "head_count", "num_key_value_heads": "head_count_kv", "head_dim": "key_length"}
    for key in counts.keys() & config.keys():
        found[key] = int(marks.get(f"attention.{counts[key]}", 0)) or config[key]
    if epsilon := marks.get("attention.layer_norm_rms_epsilon"):
        found["rms_norm_eps"] = float(epsilon)
    scaling = marks.get("rope.scaling.type", "none")
    if scaling != "none" and repr(scaling) not in str([config.get("rope_parameters"), config.get("rope_scaling")]):
        raise ValueError(f"it scales its rotary embedding by {quoted(scaling)}")
    if base := marks.get("rope.freq_base"):
        if "rope_theta" in config:
            found["rope_theta"] = float(base)
        if "rope_theta" in (config.get("rope_parameters") or {}):
            found["rope_parameters"] = {**config["rope_parameters"], "rope_theta": float(base)}
    # The converter drops the rows of Gemma's table that no token has.
    found["vocab_size"] = next(shape[0] for name, shape in shapes.items() if name.endswith("embed_tokens.weight"))
    return found


def variant_of(usual: FileFormat, architectures: tuple[str, ...], renames: tuple[tuple[str, str], ...]) -> FileFormat:
    """Returns the format in which llama.cpp holds the part of a usual one."""
    return usual._replace(
        prefixes=("",),
        markers=("token_embd.weight", "blk.0.attn_q.weight"),
        unless=(),
        architectures=architectures,
        renames=renames,
        restate=_with_marks,
        is_of_llama_cpp=True,
    )

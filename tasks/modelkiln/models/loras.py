"""Says how trainers name a LoRA's keys for each kind of part, and how diffusers loads them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from modelkiln.models.files import Config, LoraTarget

Modules = Mapping[str, Sequence[str]]
"""Each layer of a block stands for these modules, in the order of its rows."""
WRAPPERS = frozenset(
    """backbone base conditioner denoiser diffusion dit encoders generator lora lyco lycoris model models module net
    network pipe pipeline student text transformer unet wrapped""".split()  # noqa: SIM905
)
"""Trainers make a key's prefix of these words. Any other belongs to the name of a layer, or of another part."""
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
"""diffusers makes these layers of any attention whose projections a trainer has it fuse."""
LOOK_ALIKES = {"FLUX.1": r"flux[-_. ]?1", "FLUX.2": r"flux[-_. ]?2", "Qwen-Image": r"qwen[-_ ]?image(?![-_ ]?2[._]?1)"}
"""These families have layers of the same names and sizes. A LoRA's metadata may say which it was trained for."""
OTHER_NETWORKS = {"a Control-LoRA or ControlNet-LLLite": r"^(lora_controlnet$|lllite_)"}
"""These files have keys much like a LoRA's, and are networks of their own."""


class LayerNames:
    """Turns the name that a transformer's authors give a layer into the names of diffusers' modules."""

    def __init__(self, blocks: Mapping[str, tuple[str, Modules]], ends: Mapping[str, str]) -> None:
        """`blocks` gives each list of blocks its name in diffusers and its `Modules`. The `ends` lie outside blocks."""
        self.blocks, self.ends = blocks, ends

    def __call__(self, layer: str, _: Config) -> list[str]:
        if not (found := re.fullmatch(rf"({'|'.join(self.blocks)})_(\d+)_(.+)", layer)):
            return [self.ends.get(layer, layer)]
        blocks, modules = self.blocks[found[1]]
        return [f"{blocks}_{found[2]}_{module}" for module in modules.get(found[3], [found[3]])]


def _as_first_denoiser(by_key: dict[str, Any]) -> dict[str, Any]:
    """Gives the keys of a second denoiser the first one's prefix, as diffusers expects."""
    return {re.sub(r"^transformer_(2|ref)\.", "transformer.", key): value for key, value in by_key.items()}


def loader_of(pipeline: str, **options: Any) -> Callable[[Any, str, dict[str, Any], str, Any], None]:
    """Returns the `load` of a family whose LoRAs this pipeline's `lora_state_dict` reads, given these options."""

    def load(model: Any, part: str, tensors: dict[str, Any], name: str, metadata: Any) -> None:
        import diffusers

        for_unet = {"unet_config": model.config} if part == "unet" else {}
        found = getattr(diffusers, pipeline).lora_state_dict(_as_first_denoiser(tensors), **options, **for_unet)
        state, alphas = found if isinstance(found, tuple) else (found, None)
        prefix = "transformer" if part.startswith("transformer_") else part
        adapter = {"prefix": prefix, "adapter_name": name, "metadata": metadata and _as_first_denoiser(metadata)}
        if hasattr(model, "load_lora_adapter"):
            model.load_lora_adapter(state, network_alphas=alphas, **adapter)
        else:
            diffusers.StableDiffusionXLPipeline.load_lora_into_text_encoder(state, alphas, model, **adapter)

    return load


def by_layer_names(
    part: str, pipeline: str, blocks: Mapping[str, tuple[str, Modules]], ends: Mapping[str, str], *roots: str
) -> LoraTarget:
    """Returns the target for a transformer whose layers have the names in these tables, or begin with these roots."""
    lists = (name for original, (renamed, _) in blocks.items() for name in (original, renamed))
    return LoraTarget(part, (*lists, *ends, *ends.values(), *roots), loader_of(pipeline), LayerNames(blocks, ends))


def _in_text_encoder(layer: str, _: Any) -> list[str]:
    # diffusers' first format has the names of its own attention class.
    layer = re.sub(r"self_attn_to_(q|k|v|out)(_0)?$", r"self_attn_\1_proj", layer.removeprefix("text_model_"))
    return ["shared" if layer == "encoder_embed_tokens" else layer]


load_as_sd_does = loader_of("StableDiffusionXLPipeline")


def _load_by_own_names(model: Any, part: str, tensors: dict[str, Any], name: str, metadata: Any) -> None:
    if hasattr(model, "load_lora_adapter"):
        model.load_lora_adapter(tensors, prefix=part, adapter_name=name, metadata=metadata)
    else:
        load_as_sd_does(model, part, tensors, name, metadata)


def by_own_names(part: str, roots: Sequence[str] = ()) -> LoraTarget:
    """Returns the target for a part of no family, whose LoRAs are in diffusers' and PEFT's names."""
    flat = tuple(root.replace(".", "_") for root in roots)
    return LoraTarget(part, flat, _load_by_own_names, reads_text=part.startswith("text_encoder"), has_own_names=True)


_CLIP = ("text_model", "encoder_layers", "embeddings", "final_layer_norm", "text_projection")
T5_ROOTS = ("encoder_block", "encoder_final_layer_norm", "encoder_embed_tokens", "shared")
_FIRST = LoraTarget(
    "text_encoder",
    _CLIP,
    load_as_sd_does,
    _in_text_encoder,
    labels=("text_encoder_1", "text_encoder", "te", "te1", "clip_l", "clip_h", "cond_stage_model", "embedders_0"),
    width=lambda config: config.get("hidden_size"),
    reads_text=True,
)
TEXT_ENCODERS = (
    _FIRST._replace(
        part="text_encoder_2",
        roots=_CLIP + T5_ROOTS,
        labels=("text_encoder_2", "te2", "te3", "clip_g", "t5xxl", "embedders_1"),
        width=lambda config: config.get("d_model") or config.get("hidden_size"),
    ),
    _FIRST,
)

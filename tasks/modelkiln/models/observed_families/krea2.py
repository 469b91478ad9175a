"""Declares Krea 2, Raw and Turbo."""

from collections.abc import Callable, Mapping
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import loras
from modelkiln.models.dims import pixel_step
from modelkiln.models.files import Config, Shapes
from modelkiln.models.networks import causal_vae
from modelkiln.models.observed_families import Checkpoint, ObservedFamily, Running, Sketch, Workflow, qwen3_vl
from modelkiln.models.observed_families.single_files import blocks, denoiser_formats, shape
from modelkiln.models.tasks import FROM_TEXT

_DENOISER, _PIPELINE, _VAE = "Krea2Transformer2DModel", "Krea2Pipeline", "AutoencoderKLQwenImage"


def _running(checkpoint: Checkpoint) -> Running:
    is_turbo = checkpoint.options.get("is_distilled", False) if checkpoint.distilled is None else checkpoint.distilled
    return Running(
        options={"is_distilled": is_turbo},
        defaults={"num_inference_steps": 8, "guidance_scale": 0.0} if is_turbo else {},
        probing={"max_sequence_length": 40},
    )


def _around(draw: Callable[..., Any], arguments: dict[str, Any], _: Mapping[str, Any]) -> Any:
    has_negative = arguments.get("negative_prompt") or arguments.get("negative_prompt_embeds") is not None
    if has_negative and arguments.get("guidance_scale", 1) <= 0:
        raise KilnError(
            "negative_prompt can have no effect at a guidance of 0, which distilled weights have. Leave it out."
        )
    return draw(**arguments)


def _sketch(config: Config) -> Sketch:
    layers = config["num_text_layers"]
    parts = {
        "text_encoder": ("Qwen3VLModel", qwen3_vl.config_of(config["text_hidden_dim"], layers)),
        "tokenizer": ("PreTrainedTokenizerFast", None),
        "vae": (_VAE, causal_vae.sketch(config["in_channels"] // 4)),
    }
    return Sketch(_PIPELINE, parts, {"text_encoder_select_layers": list(range(layers))})


def _shown(shapes: Shapes) -> dict[str, Any]:
    def of_blocks(prefix: str, original: str, name: str) -> dict[str, int]:
        (head,) = shape(shapes, f"{original}.0.attn.qknorm.qnorm.scale", f"{name}.0.attn.norm_q.weight")
        keys, width = shape(shapes, f"{original}.0.attn.wk.weight", f"{name}.0.attn.to_k.weight")
        inner, _ = shape(shapes, f"{original}.0.mlp.up.weight", f"{name}.0.ff.up.weight")
        found = {"num_attention_heads": width // head, "num_key_value_heads": keys // head, "intermediate_size": inner}
        return {prefix + key: value for key, value in found.items()}

    config = of_blocks("", "blocks", "transformer_blocks")
    config |= of_blocks("text_", "txtfusion.refiner_blocks", "text_fusion.refiner_blocks")
    width, channels = shape(shapes, "first.weight", "img_in.weight")
    return config | {
        "in_channels": channels,
        "attention_head_dim": width // config["num_attention_heads"],
        "timestep_embed_dim": shape(shapes, "tmlp.0.weight", "time_embed.linear_1.weight")[1],
        "text_hidden_dim": shape(shapes, "txtmlp.1.weight", "txt_in.linear_1.weight")[1],
        "num_text_layers": shape(shapes, "txtfusion.projector.weight", "text_fusion.projector.weight")[-1],
        "num_layers": blocks(shapes, "blocks", "transformer_blocks"),
        "num_layerwise_text_blocks": blocks(shapes, "txtfusion.layerwise_blocks", "text_fusion.layerwise_blocks"),
        "num_refiner_text_blocks": blocks(shapes, "txtfusion.refiner_blocks", "text_fusion.refiner_blocks"),
    }


_IN_A_BLOCK = {f"attn_w{letter}": (f"attn_to_{letter}",) for letter in "qkv"}
_IN_A_BLOCK |= {"attn_wo": ("attn_to_out_0",), "attn_gate": ("attn_to_gate",)}
_IN_A_BLOCK |= {f"mlp_{layer}": (f"ff_{layer}",) for layer in ("gate", "up", "down")}
_BLOCKS: dict[str, tuple[str, loras.Modules]] = {
    "blocks": ("transformer_blocks", _IN_A_BLOCK),
    "txtfusion_layerwise_blocks": ("text_fusion_layerwise_blocks", _IN_A_BLOCK),
    "txtfusion_refiner_blocks": ("text_fusion_refiner_blocks", _IN_A_BLOCK),
}
_ENDS = {
    "first": "img_in",
    "tmlp_0": "time_embed_linear_1",
    "tmlp_2": "time_embed_linear_2",
    "tproj_1": "time_mod_proj",
    "txtmlp_1": "txt_in_linear_1",
    "txtmlp_3": "txt_in_linear_2",
    "txtfusion_projector": "text_fusion_projector",
    "last_linear": "final_layer_linear",
}

FAMILY = ObservedFamily(
    "Krea 2",
    _DENOISER,
    (_PIPELINE,),
    {FROM_TEXT: Workflow()},
    _running,
    lambda pipeline, _: pixel_step(pipeline.vae_scale_factor * pipeline.patch_size),
    _sketch,
    (
        *denoiser_formats(
            _DENOISER,
            ("txtfusion.projector.weight", "text_fusion.projector.weight"),
            _shown,
            # Some files have these layers, which no forward calls.
            safe_to_ignore=lambda _: ("last.down.weight", "last.up.weight"),
        ),
        *qwen3_vl.FORMATS,
        *causal_vae.file_formats(_VAE),
    ),
    (loras.by_layer_names("transformer", _PIPELINE, _BLOCKS, _ENDS),),
    _around,
    keep_float=("text_fusion",),
    has_distilled=True,
)

"""Declares FLUX 3 klein, with and without its flow map."""

from typing import Any

from modelkiln.models import fronts, loras
from modelkiln.models.dims import pixel_step
from modelkiln.models.families.flux2.original import VAE_FORMATS
from modelkiln.models.files import Config, Shapes
from modelkiln.models.fronts import Front, Host
from modelkiln.models.observed_families import Checkpoint, ObservedFamily, Running, Sketch, Workflow, qwen3_vl
from modelkiln.models.observed_families.single_files import blocks, denoiser_formats, shape
from modelkiln.models.tasks import EDIT, FROM_TEXT

_DENOISER, _UPSAMPLER = "Flux3Transformer2DModel", "prompt_upsampler"
_PIPELINES = {"Flux3ModularPipeline": "Flux3AutoBlocks", "Flux3DistilledModularPipeline": "Flux3DistilledAutoBlocks"}
_BASE, _DISTILLED = _PIPELINES
_TEXT_LAYERS, _LAST_TEXT_LAYER = 8, 32
# The pipeline pads a prompt to a multiple of 80 tokens. The upsampler writes as many as 3,584.
_TOKENS, _UPSAMPLED_TOKENS = 1040, 4000


def denoise(model: Any, is_word: Any = None, **arguments: Any) -> Any:
    """Makes diffusers' call, in which no token attends to those that `is_word` leaves out of the prompt."""
    import torch

    if is_word is None:
        return model(**arguments)
    names = [name for name in ("hidden_states", "image_cond_hidden_states") if name in arguments]
    is_key = torch.cat([is_word, *(is_word.new_ones(arguments[name].shape[1]) for name in names)])
    with (
        fronts.masked((block.attn for block in model.txt_mode_blocks), is_word),
        fronts.masked((block.attn for block in model.single_transformer_blocks), is_key),
    ):
        return model(**arguments)


def _pad_prompt(host: Host, _: Any, encoder_hidden_states: Any, txt_ids: Any, **arguments: Any) -> Any:
    import torch

    padding, is_word = host.padding(len(txt_ids)), torch.ones(len(txt_ids), dtype=torch.bool, device=txt_ids.device)
    return host.run(
        denoise,
        is_word=None if padding is None else fronts.padded(is_word, padding, 0),
        encoder_hidden_states=fronts.padded(encoder_hidden_states, padding),
        txt_ids=fronts.padded(txt_ids, padding, 0),
        **arguments,
    )


def _shrink(config: Config) -> Config:
    depths = dict.fromkeys(("num_layers", "num_single_layers", "num_attention_heads"), 2)
    return {**config, **depths, **dict.fromkeys(("in_channels", "cond_in_channels", "joint_attention_dim"), 8)}


def _exercise(model: Any) -> Any:
    import torch

    axes, arguments = len(model.config.axes_dims_rope), {"timestep": torch.rand(2)}
    arguments |= {"target_timestep": torch.rand(2)} if model.config.flow_map else {}
    for tokens, states, ids in (
        (6, "hidden_states", "img_ids"),
        (5, "encoder_hidden_states", "txt_ids"),
        (4, "image_cond_hidden_states", "image_cond_ids"),
    ):
        arguments |= {states: torch.randn(2, tokens, 8), ids: torch.randn(tokens, axes)}
    return [model(**arguments).sample]


def _running(checkpoint: Checkpoint) -> Running:
    pipeline = _DISTILLED if (checkpoint.configs["transformer"] or {}).get("flow_map") else _BASE
    return Running(
        pipeline,
        {} if pipeline == checkpoint.pipeline else {"_blocks_class_name": _PIPELINES[pipeline]},
        sequence_length=_UPSAMPLED_TOKENS if _UPSAMPLER in checkpoint.configs else _TOKENS,
    )


def _sketch(config: Config) -> Sketch:
    text = qwen3_vl.config_of(config["joint_attention_dim"] // _TEXT_LAYERS, _LAST_TEXT_LAYER + 1)
    vae = {"latent_channels": config["in_channels"] // 4, "block_out_channels": [32] * 4, "layers_per_block": 1}
    parts = {"text_encoder": (qwen3_vl.CLASS, text), "tokenizer": (qwen3_vl.PROCESSOR, None)}
    return Sketch(_BASE, parts | {"vae": ("AutoencoderKLFlux2", vae)})


def _shown(shapes: Shapes) -> dict[str, Any]:
    width, channels = shape(shapes, "emb_in.image.weight", "x_embedders.image.weight")
    (head,) = shape(shapes, "txt_mode_blocks.0.norm.query_norm.scale", "txt_mode_blocks.0.attn.norm_q.weight")
    _, inner = shape(shapes, "txt_mode_blocks.0.mlp_out.weight", "txt_mode_blocks.0.ff.linear_out.weight")
    return {
        "in_channels": channels,
        "cond_in_channels": shape(shapes, "emb_in.image_cond.weight", "x_embedders.image_cond.weight")[1],
        "num_layers": blocks(shapes, "txt_mode_blocks"),
        "num_single_layers": blocks(shapes, "single_blocks", "single_transformer_blocks"),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "joint_attention_dim": shape(shapes, "txt_in.weight", "context_embedder.weight")[1],
        "timestep_channels": shape(shapes, "time_in.in_layer.weight", "timestep_embedder.linear_1.weight")[1],
        "mlp_ratio": inner / width,
        "flow_map": bool(blocks(shapes, "ref_time_in", "target_timestep_embedder")),
    }


_IN_A_BLOCK = {f"{letter}_proj": (f"attn_to_{letter}",) for letter in "qkv"}
_IN_A_BLOCK |= {"attn_out": ("attn_to_out_0",), "mlp_in": ("ff_linear_in",), "mlp_out": ("ff_linear_out",)}
_MODES = ("image", "image_cond")
_BLOCKS: dict[str, tuple[str, loras.Modules]] = {
    "single_blocks": ("single_transformer_blocks", _IN_A_BLOCK),
    "txt_mode_blocks": ("txt_mode_blocks", _IN_A_BLOCK),
    **{f"content_mode_blocks_{mode}": (f"mode_blocks_{mode}", _IN_A_BLOCK) for mode in _MODES},
}
_ENDS = {"txt_in": "context_embedder", "final_layer_image_linear": "proj_out"}
_ENDS |= {"final_layer_image_adaLN_modulation_1": "norm_out_linear"}
_ENDS |= {f"emb_in_{mode}": f"x_embedders_{mode}" for mode in _MODES}
_ENDS |= {
    f"{original}time_in_{end}_layer": f"{renamed}timestep_embedder_linear_{number}"
    for original, renamed in (("", ""), ("ref_", "target_"))
    for number, end in enumerate(("in", "out"), 1)
}
_ENDS |= {
    f"{stream}_stream_modulations_{mode}_lin": f"{stream}_stream_modulations_{mode}_linear"
    for stream in ("early", "single")
    for mode in (*_MODES, "txt")
}


def _is_swapped(layer: str, _: Config) -> bool:
    return layer == "final_layer_image_adaLN_modulation_1"


_FORMATS = denoiser_formats(
    _DENOISER,
    ("txt_mode_blocks.0.q_proj.weight", "txt_mode_blocks.0.attn.to_q.weight"),
    _shown,
    safe_to_ignore=lambda _: ("repa_projectors.*",),
)

FAMILY = ObservedFamily(
    "FLUX 3",
    _DENOISER,
    tuple(_PIPELINES),
    {FROM_TEXT: Workflow(), EDIT: Workflow(has_pictures=True)},
    _running,
    lambda pipeline, _: pixel_step(2 * pipeline.vae_scale_factor),
    _sketch,
    (*_FORMATS, *qwen3_vl.FORMATS, *VAE_FORMATS),
    (loras.by_layer_names("transformer", _BASE, _BLOCKS, _ENDS)._replace(is_swapped=_is_swapped),),
    fronts=qwen3_vl.FRONTS | {_DENOISER: Front({"forward": _pad_prompt}, _shrink, _exercise)},
    writers=(_UPSAMPLER,),
)

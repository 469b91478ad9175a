"""Declares Qwen-Image 2.1. Its denoiser is two graphs: one reads the prompt and the pictures, and one makes a step."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models import fronts, loras
from modelkiln.models.dims import pixel_step
from modelkiln.models.files import VAE_PREFIXES, Config, DiffusersConverter, Shapes
from modelkiln.models.fronts import Front, Host
from modelkiln.models.networks import causal_vae
from modelkiln.models.observed_families import Checkpoint, ObservedFamily, Running, Sketch, Workflow, qwen3_vl
from modelkiln.models.observed_families.single_files import blocks, denoiser_formats, shape, with_stated_config
from modelkiln.models.tasks import EDIT, FROM_TEXT

_DENOISER, _PIPELINE, _VAE = "QwenImage21Transformer2DModel", "QwenImage21Pipeline", "AutoencoderKLQwenImage21"
_TOKENS_FOR_A_SLOT = 4


def _through_blocks(model: Any, states: Any, timestep: Any, caches: Sequence[Any], **attending: Any) -> Any:
    embedded = model.time_text_embed(timestep.to(states.dtype), states)
    modulation = model.modulation(embedded)
    for block, cache in zip(model.transformer_blocks, caches, strict=False):
        states = block(states, modulation, layer_cache=cache, **attending)
    return model.proj_out(model.norm_out(states, embedded))


def _new_caches(count: int) -> Any:
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    return QwenImage21KVCache(count).layer_caches


def read_prefix(
    model: Any,
    text: Any,
    timestep: Any,
    rotary_emb: Any,
    is_key: Any,
    picture_ids: Any,
    pictures: Any = None,
    order: Any = None,
) -> Any:
    """Returns every block's keys and values for all that comes before the picture that is drawn.

    A token attends to those before it and to all of its own picture. diffusers makes a call for each run of tokens.
    """
    import torch

    states = model.txt_in(text)
    if pictures is not None:
        states = torch.cat([states, model.img_in(pictures)], 1).index_select(1, order)
    places = torch.arange(states.shape[1], device=states.device)
    is_same_picture = (picture_ids[:, None] == picture_ids) & (picture_ids >= 0)
    mask = ((places[:, None] >= places) | is_same_picture) & is_key[:, None, None]
    caches = _new_caches(len(model.transformer_blocks))
    attending = {"rotary_emb": rotary_emb, "kv_cache_mode": "extract", "cache_write_slice": slice(None)}
    sample = _through_blocks(model, states, timestep, caches, attention_mask=mask, **attending)
    return {"sample": sample, "keys": [cache.k for cache in caches], "values": [cache.v for cache in caches]}


def step(model: Any, hidden_states: Any, timestep: Any, rotary_emb: Any, is_key: Any, keys: Any, values: Any) -> Any:
    import torch

    caches = _new_caches(len(keys))
    for cache, key, value in zip(caches, keys, values, strict=True):
        cache.store(key, value)
    mask = torch.cat([is_key, is_key.new_ones(hidden_states.shape[:2])], 1)[:, None, None]
    attending = {"rotary_emb": rotary_emb, "attention_mask": mask, "kv_cache_mode": "cached"}
    return {"sample": _through_blocks(model, model.img_in(hidden_states), timestep, caches, **attending)}


class _Prefix(NamedTuple):
    sample: Any
    for_steps: dict[str, Any]


def _prefix(
    host: Host, model: Any, pictures: Any, text: Any, mask: Any, timestep: Any, shapes: Any, slots: Any
) -> _Prefix:
    """Lays the tokens out as diffusers does, with any padding after them all, and runs `read_prefix`."""
    import torch

    device, slots = text.device, slots.cpu()
    is_picture = slots.repeat_interleave(torch.where(slots, _TOKENS_FOR_A_SLOT, 1))
    # It would move its tables, which counts as a change to the module.
    rotary = copy.copy(model.pos_embed).forward(shapes, is_picture, "cpu").to(device)
    picture_ids, is_drawn = model.build_token_metadata(is_picture, shapes)
    length, words = int((~is_drawn).sum()), (~slots).nonzero()[:, 0].to(device)
    padding, is_word = host.padding(len(words)) or 0, ~is_picture[:length]
    is_key = torch.ones(len(text), length, dtype=torch.bool, device=device)
    if mask is not None:
        is_key[:, is_word] = mask.bool()[:, words]
    order = torch.where(is_word, is_word.cumsum(0), len(words) + padding + (~is_word).cumsum(0)) - 1
    is_key, has_pictures = fronts.padded(is_key, padding), length > len(words)
    found = host.run(
        read_prefix,
        text=fronts.padded(text.index_select(1, words), padding),
        timestep=torch.zeros_like(timestep) if model.config.causal_condition else timestep,
        rotary_emb=fronts.padded(rotary[:length], padding, 0),
        is_key=is_key,
        picture_ids=(fronts.padded(picture_ids[:length] + 1, padding, 0) - 1).to(device),
        pictures=pictures if has_pictures else None,
        order=fronts.padded(order, padding, 0).to(device) if has_pictures else None,
    )
    for_steps = {"rotary_emb": rotary[length:], "is_key": is_key, "keys": found["keys"], "values": found["values"]}
    return _Prefix(found["sample"][:, :length], for_steps)


def _denoise(
    host: Host,
    model: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    timestep: Any,
    img_shapes: Any,
    img_mask: Any,
    encoder_hidden_states_mask: Any = None,
    kv_cache: Any = None,
    kv_cache_mode: str | None = None,
    return_dict: bool = True,
) -> Any:
    import torch
    from diffusers.models.modeling_outputs import Transformer2DModelOutput

    given = hidden_states.shape[1] - math.prod(img_shapes[0][-1])
    if kv_cache_mode == "cached":
        prefix = getattr(kv_cache, "prefix", None)
        if not prefix:
            raise KilnError('The key-value cache is empty. Make a first call with kv_cache_mode="extract".')
    else:
        text = encoder_hidden_states, encoder_hidden_states_mask
        prefix = _prefix(host, model, hidden_states[:, :given], *text, timestep, img_shapes[0], img_mask[0])
        if kv_cache is not None:
            kv_cache.prefix = prefix
    sample = host.run(step, hidden_states=hidden_states[:, given:], timestep=timestep, **prefix.for_steps)["sample"]
    sample = sample if kv_cache_mode == "cached" else torch.cat([prefix.sample, sample], 1)
    return Transformer2DModelOutput(sample) if return_dict else (sample,)


def _shrink(config: Config) -> Config:
    return {**config, "num_layers": 2, "num_attention_heads": 2, "context_in_dim": 8, "in_channels": 4}


def _exercise(model: Any) -> Any:
    """Makes two steps from prompts of different lengths, between whose words lie two pictures."""
    import torch
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    slots = torch.tensor([[0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 1, 1]] * 2).bool()
    arguments = {"img_shapes": [[(1, 2, 4), (1, 2, 2), (1, 4, 4)]] * 2, "img_mask": slots}
    arguments |= {"encoder_hidden_states": torch.randn(2, 8, 8), "hidden_states": torch.randn(2, 28, 4)}
    arguments["encoder_hidden_states_mask"] = torch.arange(8) < torch.tensor([[8], [6]])
    results = [model(timestep=torch.tensor([0.9, 0.8]), **arguments).sample]
    cache = QwenImage21KVCache(2)
    for mode in ("extract", "cached") if model.config.causal_condition else ():
        results.append(model(timestep=torch.rand(2), kv_cache=cache, kv_cache_mode=mode, **arguments).sample)
    return results


def _running(checkpoint: Checkpoint) -> Running:
    # As a default of the call, a distilled model's own noise levels cannot override a caller's steps unseen.
    sigmas = checkpoint.options.get("sample_sigmas")
    return Running(
        options={"sample_sigmas": None},
        defaults={"sigmas": sigmas} if sigmas else {},
        probing={"output_resolution": 288},
    )


def _sketch(config: Config) -> Sketch:
    parts = {
        "text_encoder": (qwen3_vl.CLASS, qwen3_vl.config_of(config["context_in_dim"], 2)),
        "processor": (qwen3_vl.PROCESSOR, None),
        "vae": (_VAE, {**causal_vae.sketch(config["in_channels"]), "decoder_base_dim": 4}),
    }
    return Sketch(_PIPELINE, parts)


def _shown(shapes: Shapes) -> dict[str, Any]:
    width, channels = shapes["img_in.weight"]
    (head,) = shape(shapes, "transformer_blocks.0.attn.norm_q.weight")
    return {
        "in_channels": channels,
        "out_channels": shapes["proj_out.weight"][0],
        "num_layers": blocks(shapes, "transformer_blocks"),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "context_in_dim": shapes["txt_in.in_layer.weight"][1],
        "mlp_ratio": shapes["transformer_blocks.0.img_mlp.out.weight"][1] // width,
    }


def _convert_vae(tensors: dict[str, Any], config: Config) -> Any:
    """ComfyUI has the VAE as Wan's, whose kernels have an axis of time."""
    named = DiffusersConverter("AutoencoderKLWan")(tensors, config)
    has_time = [name for name, tensor in named.items() if tensor.ndim == 5 and not name.endswith("gamma")]
    return named | {name: named[name].reshape(*named[name].shape[:2], *named[name].shape[3:]) for name in has_time}


_PLAIN_VAE, _NESTED_VAE = causal_vae.file_formats(_VAE)
_MARKERS = ("txt_in.text_norm.weight",) * 2
_FUSED = {"img_mlp_gate_up": ("img_mlp_gate_layer", "img_mlp_proj")}
_ROOTS = ("img_in", "txt_in", "time_text_embed", "modulation", "norm_out", "proj_out")

FAMILY = ObservedFamily(
    "Qwen-Image 2.1",
    _DENOISER,
    (_PIPELINE,),
    {FROM_TEXT: Workflow(), EDIT: Workflow(has_pictures=True)},
    _running,
    lambda pipeline, _: pixel_step(2 * pipeline.vae_scale_factor),
    _sketch,
    (
        *denoiser_formats(_DENOISER, _MARKERS, _shown)[:1],
        *qwen3_vl.FORMATS,
        with_stated_config("vae", _VAE, VAE_PREFIXES, *_PLAIN_VAE.markers),
        with_stated_config(
            "vae", _VAE, VAE_PREFIXES, *_NESTED_VAE.markers, convert=_convert_vae, renames=_NESTED_VAE.renames
        ),
    ),
    (
        loras.by_layer_names(
            "transformer", _PIPELINE, {"transformer_blocks": ("transformer_blocks", _FUSED)}, {}, *_ROOTS
        ),
    ),
    fronts=qwen3_vl.FRONTS | {_DENOISER: Front({"forward": _denoise}, _shrink, _exercise, ("out_keys", "out_values"))},
    picture_mode="RGBA",
)

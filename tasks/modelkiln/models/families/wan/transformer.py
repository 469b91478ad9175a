"""Declares Wan's denoiser."""

from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import examples
from modelkiln.models.call import Patch, RunEngine, Tensors, answering
from modelkiln.models.dims import BATCH, SEQUENCE, Axis, Dim, Input, Limit, Signature, pixel_step
from modelkiln.models.families.wan.vae import CHUNK
from modelkiln.models.networks import autoencoder_kl, causal_vae, clip, denoiser
from modelkiln.models.spec import LEFTOVERS, Architecture, Config, Model, ModuleSpec, Network

FRAMES = Axis("frames", "f")
TEXT_BESIDE_A_PICTURE = 512
"""Wan 2.1 tells a picture's tokens from the prompt's by this length."""


def is_5b(config: Config) -> bool:
    """Says whether a denoiser works on the latents of Wan 2.2's own VAE."""
    return config.get("out_channels") == 48


def has_frame_times(config: Config, model: Model) -> bool:
    """Says whether each frame has its own timestep, by which a given first frame is kept clean."""
    return bool(model.index.get("expand_timesteps", False) if model.index else is_5b(config))


def _picture_input(config: Config, model: Model) -> list[Input]:
    if config["pos_embed_seq_len"] is not None:
        raise KilnError(
            "it is Wan 2.1's model for a first and a last frame, which is not supported. "
            "Use a text-to-video or an image-to-video model."
        )
    if config["image_dim"] is None:
        return []
    return [Input("encoder_hidden_states_image", (BATCH, clip.picture_tokens(model), config["image_dim"]))]


def _signature(config: Config, model: Model) -> Signature:
    if list(config["patch_size"]) != [1, 2, 2]:
        raise KilnError(
            f"its patch_size is {config['patch_size']}, and only Wan's own [1, 2, 2] is supported. "
            "Restore its config.json."
        )
    vae = model.config_if_sound("vae")
    factor = causal_vae.spatial_factor(vae) if vae else 16 if is_5b(config) else 8
    frames, picture = ((FRAMES - 1) // CHUNK + 1).named("latent_frames"), _picture_input(config, model)
    length: int | Dim = TEXT_BESIDE_A_PICTURE if picture else SEQUENCE
    inputs = (
        Input("hidden_states", (BATCH, config["in_channels"], frames, *autoencoder_kl.latents(factor))),
        Input("timestep", (BATCH, frames) if has_frame_times(config, model) else (BATCH,), "float32"),
        Input("encoder_hidden_states", (BATCH, length, config["text_dim"])),
        *picture,
    )
    positions = config["rope_max_seq_len"]
    limits = pixel_step(2 * factor, most=2 * factor * positions)
    limits[FRAMES.name] = Limit(CHUNK, 1, (positions - 1) * CHUNK + 1)
    return Signature(inputs, ("out_hidden_states",), limits)


@Patch
def _modulation_by_frame(transformer: Any, inputs: Tensors) -> None:
    """Makes each frame an item of the batch, with its own timestep, everywhere but in attention.

    diffusers repeats a frame's timestep for each of its tokens. TensorRT would then hold every block's modulation of
    every token at once, which for the 5B model is 60 GB.
    """
    if inputs["timestep"].ndim == 1:
        return
    batch, frames = inputs["timestep"].shape
    inputs["timestep"] = inputs["timestep"].flatten()

    def as_frames(tokens: Any) -> Any:
        return tokens.reshape(batch * frames, -1, tokens.shape[-1])

    def as_videos(tokens: Any) -> Any:
        return tokens.reshape(batch, -1, tokens.shape[-1])

    transformer.blocks[0].register_forward_pre_hook(lambda _, given: (as_frames(given[0]), *given[1:]))
    for attention in (layer for block in transformer.blocks for layer in (block.attn1, block.attn2)):
        attention.register_forward_pre_hook(lambda _, given: (as_videos(given[0]), *given[1:]))
        attention.register_forward_hook(lambda _, __, result: as_frames(result))


def _denoise(transformer: Any, hidden_states: Any, timestep: Any, **inputs: Any) -> Any:
    if timestep.ndim == 2:
        timestep = timestep.repeat_interleave(hidden_states.shape[3] * hidden_states.shape[4] // 4, 1)
    return transformer(hidden_states=hidden_states, timestep=timestep, **inputs)


def _shrink(module: ModuleSpec) -> ModuleSpec:
    picture_width = module.config["added_kv_proj_dim"] and 2 * module.config["attention_head_dim"]
    return module.with_config(num_attention_heads=2, num_layers=2, ffn_dim=32, added_kv_proj_dim=picture_width)


@answering
def _stand_in(module: Any, run: RunEngine, inputs: Tensors) -> Tensors:
    if inputs["timestep"].ndim < 2:
        return run(inputs)
    frames = inputs["timestep"].unflatten(1, (inputs["hidden_states"].shape[2], -1))
    if (frames != frames[:, :, :1]).any():
        raise KilnError("The engine takes one timestep for each frame. Give all the tokens of a frame the same.")
    return run(inputs | {"timestep": frames[:, :, 0]})


def _example_timesteps(random: Any, shape: list[int], *others: Any) -> Any:
    times = examples.timesteps()(random, shape, *others)
    return times if len(shape) == 1 else times[:, None] * random.uniform(0.5, 1, shape)


TRANSFORMER = Network(
    "wan_transformer",
    Architecture(
        "WanTransformer3DModel",
        "diffusers.models.transformers.transformer_wan",
        # diffusers' first conversion has this norm, and its loader drops it.
        safe_to_ignore=(*LEFTOVERS, "*.norm_added_q.weight"),
    ),
    _signature,
    denoiser.CALL._replace(method=_denoise),
    (_modulation_by_frame,),
    _shrink,
    # diffusers' loader keeps the same in fp32.
    keep_fp32=("*.time_embedder", "*scale_shift_table", "blocks.*.norm2"),
    examples={"timestep": _example_timesteps},
    stand_in=_stand_in,
    quantizing=denoiser.sparing_outer_blocks("blocks", 3),
)

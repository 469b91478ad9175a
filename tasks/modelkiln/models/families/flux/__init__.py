"""Declares FLUX.1 schnell and dev."""

from typing import Any

from modelkiln.models import examples
from modelkiln.models.dims import BATCH, HEIGHT, SEQUENCE, WIDTH, Input, Signature, Sizes, pixel_step
from modelkiln.models.families.flux import original
from modelkiln.models.networks import autoencoder_kl, clip, t5
from modelkiln.models.sampling import check_hint, text_to_image_arguments
from modelkiln.models.spec import (
    Architecture,
    Component,
    Config,
    Family,
    Model,
    Network,
    RunEngine,
    SampleSettings,
    Sampling,
)


def _transformer_signature(config: Config, model: Model) -> Signature:
    # The pipeline packs each 2×2 latents into one token.
    side = 2 * autoencoder_kl.latent_factor(model)
    tokens = ((HEIGHT // side) * (WIDTH // side)).named("image_tokens")
    coordinates = len(config["axes_dims_rope"])
    inputs = (
        Input("hidden_states", (BATCH, tokens, config["in_channels"])),
        Input("encoder_hidden_states", (BATCH, SEQUENCE, config["joint_attention_dim"])),
        Input("pooled_projections", (BATCH, config["pooled_projection_dim"])),
        Input("timestep", (BATCH,), "float32"),
        Input("img_ids", (tokens, coordinates), "float32"),
        Input("txt_ids", (SEQUENCE, coordinates), "float32"),
        *([Input("guidance", (BATCH,), "float32")] if config["guidance_embeds"] else []),
    )
    return Signature(inputs, ("out_hidden_states",), pixel_step(side))


def _denoise(transformer: Any, **inputs: Any) -> Any:
    import torch
    from diffusers.models.embeddings import get_1d_rotary_pos_embed

    def rotations_in_fp32(ids: Any) -> tuple[Any, Any]:
        # diffusers asks for float64, which neither compiler has.
        options = {"theta": transformer.pos_embed.theta, "use_real": True, "freqs_dtype": torch.float32}
        pairs = [
            get_1d_rotary_pos_embed(width, ids[:, axis], **options)
            for axis, width in enumerate(transformer.pos_embed.axes_dim)
        ]
        return torch.cat([cos for cos, _ in pairs], dim=-1), torch.cat([sin for _, sin in pairs], dim=-1)

    def times_in_fp32(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        # diffusers rounds both to the model's type first, and bf16 turns 999 into 1000.
        return (*(inputs[name] * 1000 for name in ("timestep", "guidance") if name in inputs), arguments[-1])

    transformer.pos_embed.forward = rotations_in_fp32
    with transformer.time_text_embed.register_forward_pre_hook(times_in_fp32):
        return transformer(**inputs, return_dict=False)


def _example_positions(_: Any, shape: list[int], __: Config, sizes: Sizes) -> Any:
    columns = round((shape[0] * sizes["width"] / sizes["height"]) ** 0.5)
    return [[*[0] * (shape[1] - 2), *divmod(token, columns)] for token in range(shape[0])]


def _stand_in(module: Any, run: RunEngine) -> None:
    from diffusers.models.modeling_outputs import Transformer2DModelOutput

    def forward(hidden_states: Any, *, return_dict: bool = True, **named: Any) -> Any:
        result = run({"hidden_states": hidden_states, **named})["out_hidden_states"]
        return Transformer2DModelOutput(result) if return_dict else (result,)

    module.forward = forward


def _sizes(model: Model) -> Sizes:
    # schnell, the one with no guidance input, was trained on shorter prompts.
    length = 512 if model.config_if_sound("transformer").get("guidance_embeds", True) else 256
    return {"height": 1024, "width": 1024, "sequence_length": length}


def _sampling(model: Model, settings: SampleSettings) -> Sampling:
    check_hint(model, settings)
    components = ("tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2", "transformer", "vae_decoder")
    model.require(*components)
    arguments = text_to_image_arguments(model, "transformer", settings)
    arguments["max_sequence_length"] = model.spec("transformer").opt_sizes["sequence_length"]
    return Sampling("FluxPipeline", components, "transformer", arguments)


TRANSFORMER = Network(
    "flux_transformer",
    Architecture("FluxTransformer2DModel", "diffusers.models.transformers.transformer_flux"),
    _transformer_signature,
    _denoise,
    lambda transformer, **inputs: {"out_hidden_states": transformer(**inputs).sample},
    examples={
        "timestep": examples.timesteps(1 / 1000),
        "img_ids": _example_positions,
        "txt_ids": examples.constant(0),
        "guidance": examples.constant(3.5),
    },
    stand_in=_stand_in,
)

FAMILY = Family(
    name="FLUX.1",
    pipelines=("FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline", "FluxFillPipeline"),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder", own_axes=(SEQUENCE.name,)),
        Component("tokenizer_2", "tokenizer_2", feeds="text_encoder_2"),
        Component("text_encoder", "text_encoder", (clip.POOLED_TEXT,), own_axes=(SEQUENCE.name,)),
        Component("text_encoder_2", "text_encoder_2", (t5.TEXT,)),
        Component("transformer", "transformer", (TRANSFORMER,)),
        *autoencoder_kl.COMPONENTS,
        clip.IMAGE_ENCODER,
    ),
    sizes=_sizes,
    precision="bf16",
    sampling=_sampling,
    single_files=original.FILES,
    usual=autoencoder_kl.with_latents(scaling_factor=0.3611, shift_factor=0.1159),
    loras=original.LORAS,
)

"""FLUX.1 schnell and dev."""

from collections.abc import Mapping
from typing import Any

from modelkiln.models import clip, vae
from modelkiln.models.declaration import (
    BATCH,
    SEQUENCE,
    Architecture,
    Component,
    Config,
    Dim,
    Family,
    Input,
    Network,
    Signature,
)


def _encode_text(t5: Any, input_ids: Any) -> list[Any]:
    import torch

    # T5 takes the floor of a logarithm that is a whole number at some distances, so a compiler's
    # rounding could choose another bucket. A table made by PyTorch leaves nothing to round.
    attention = t5.encoder.block[0].layer[0].SelfAttention
    reach = attention.relative_attention_max_distance
    buckets = type(attention)._relative_position_bucket(
        torch.arange(-reach, reach + 1), True, attention.relative_attention_num_buckets, reach
    )

    def look_up(distance: Any, **_: Any) -> Any:
        return torch.nn.functional.embedding(distance.clamp(-reach, reach) + reach, buckets[:, None])[..., 0]

    attention._relative_position_bucket = look_up
    return [t5(input_ids).last_hidden_state]


def _transformer_signature(config: Config, factor: int) -> Signature:
    # The pipeline packs each 2×2 latents into one token.
    tokens = Dim("image_tokens", ("height", "width"), 2 * factor)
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
    return Signature(inputs, ("out_hidden_states",), size_step=2 * factor)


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


def _sequence_length(configs: Mapping[str, Config]) -> int:
    # schnell, the one with no guidance input, was trained on shorter prompts.
    return 512 if configs.get("transformer", {}).get("guidance_embeds", True) else 256


T5 = Network(
    "t5_text",
    Architecture(
        "T5EncoderModel",
        "transformers.models.t5.modeling_t5",
        "transformers.models.t5.configuration_t5.T5Config",
        ((r"^encoder\.embed_tokens\.", "shared."),),
        part_of=("T5ForConditionalGeneration", "T5WithLMHeadModel"),
    ),
    lambda config, _: Signature((Input("input_ids", (BATCH, SEQUENCE), "int32"),), ("last_hidden_state",)),
    _encode_text,
    # These layers give values of 3e5 in trained encoders; transformers keeps them in fp32 too.
    keep_fp32_in_fp16=("*.wo",),
)
TRANSFORMER = Network(
    "flux_transformer",
    Architecture("FluxTransformer2DModel", "diffusers.models.transformers.transformer_flux"),
    _transformer_signature,
    _denoise,
)

FAMILY = Family(
    name="FLUX.1",
    pipelines=("FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline", "FluxFillPipeline"),
    components=(
        Component("tokenizer", "tokenizer", own_length=True),
        Component("tokenizer_2", "tokenizer_2"),
        Component("text_encoder", "text_encoder", (clip.POOLED_TEXT,), own_length=True),
        Component("text_encoder_2", "text_encoder_2", (T5,)),
        Component("transformer", "transformer", (TRANSFORMER,)),
        *vae.COMPONENTS,
        clip.IMAGE_ENCODER,
    ),
    image_size=1024,
    precision="bf16",
    sequence_length=_sequence_length,
)

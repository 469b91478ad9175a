"""Declares Stable Diffusion 3 and 3.5."""

from modelkiln.errors import KilnError
from modelkiln.models import examples
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Signature, Sizes, pixel_step
from modelkiln.models.families.sd3 import original
from modelkiln.models.families.sdxl import shared_clip_skip
from modelkiln.models.networks import autoencoder_kl, clip, denoiser, t5
from modelkiln.models.sampling import text_to_image
from modelkiln.models.spec import Architecture, Component, Config, Family, Model, Network, PromptLimits, Sampling
from modelkiln.models.tasks import Pipelines, for_task

PIPELINES = Pipelines("StableDiffusion3Pipeline", "StableDiffusion3Img2ImgPipeline", "StableDiffusion3InpaintPipeline")
_CLIP_TOKENS = 77
_T5 = ("tokenizer_3", "text_encoder_3")


def _signature(config: Config, model: Model) -> Signature:
    if not config["pos_embed_max_size"]:
        raise KilnError("it has no pos_embed_max_size, as every published model has. Restore its config.json.")
    factor, length = autoencoder_kl.latent_factor(model), (SEQUENCE + _CLIP_TOKENS).named("text_tokens")
    inputs = (
        Input("hidden_states", (BATCH, config["in_channels"], *autoencoder_kl.latents(factor))),
        Input("encoder_hidden_states", (BATCH, length, config["joint_attention_dim"])),
        Input("pooled_projections", (BATCH, config["pooled_projection_dim"])),
        Input("timestep", (BATCH,), "float32"),
    )
    step = factor * config["patch_size"]
    return Signature(inputs, ("out_hidden_states",), pixel_step(step, most=step * config["pos_embed_max_size"]))


def _sizes(model: Model) -> Sizes:
    side = model.config_if_sound("transformer").get("sample_size", 128) * autoencoder_kl.latent_factor(model)
    return {"height": side, "width": side, "sequence_length": 256}


def _sampling(model: Model) -> Sampling:
    has_t5, text = model.has("text_encoder_3"), ("tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2")
    components = (*text, *(_T5 if has_t5 else ()), "transformer", "vae_decoder")
    plain = text_to_image(PIPELINES.text2img, model, *components)
    length = model.spec("transformer").opt_sizes["sequence_length"]
    plain = plain._replace(
        # Without T5, the pipeline gives the denoiser zeros in its place.
        options={} if has_t5 else dict.fromkeys(_T5),
        defaults={"max_sequence_length": length, "clip_skip": shared_clip_skip(model)},
        prompt_limits=PromptLimits(may_cut=text[:2]) if has_t5 else PromptLimits(is_fixed=True),
    )
    return for_task(plain, PIPELINES, model)


TRANSFORMER = Network(
    "sd3_transformer",
    # Computing its table of positions would take gigabytes.
    Architecture("SD3Transformer2DModel", "diffusers.models.transformers.transformer_sd3", stores_buffers=True),
    _signature,
    denoiser.CALL,
    default_batch=2,
    examples={"timestep": examples.timesteps()},
    quantizing=denoiser.QUANTIZING,
)
_CLIPS = (clip.PROJECTED_TEXT, clip.UNPROJECTED_TEXT)

FAMILY = Family(
    name="Stable Diffusion 3",
    pipelines=PIPELINES,
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder", own_axes=(SEQUENCE.name,)),
        Component("tokenizer_2", "tokenizer_2", feeds="text_encoder_2", own_axes=(SEQUENCE.name,)),
        Component("tokenizer_3", "tokenizer_3", feeds="text_encoder_3", is_optional=True),
        Component("text_encoder", "text_encoder", _CLIPS, own_axes=(SEQUENCE.name,)),
        Component("text_encoder_2", "text_encoder_2", _CLIPS[:1], own_axes=(SEQUENCE.name,)),
        Component("text_encoder_3", "text_encoder_3", (t5.TEXT,), is_optional=True),
        Component("transformer", "transformer", (TRANSFORMER,)),
        *autoencoder_kl.COMPONENTS,
    ),
    sizes=_sizes,
    precision="bf16",
    sampling=_sampling,
    single_files=original.FILES,
    usual=autoencoder_kl.usual_keys(1024, scaling_factor=1.5305, shift_factor=0.0609),
    loras=original.LORAS,
)

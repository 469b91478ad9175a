"""Declares FLUX.1: schnell, dev, Kontext and Fill."""

from modelkiln.errors import KilnError
from modelkiln.models import references
from modelkiln.models.dims import SEQUENCE
from modelkiln.models.families.flux import original, transformer
from modelkiln.models.networks import autoencoder_kl, clip, t5
from modelkiln.models.sampling import check_hint, one_picture, refuse, text_to_image_arguments
from modelkiln.models.spec import Component, Family, Model, SampleSettings, Sampling
from modelkiln.values import Range

_KONTEXT = ("FluxKontextPipeline", "FluxKontextInpaintPipeline")
_NO_MODE = "This ControlNet takes several kinds of hint. Add control_mode=N, with the number that its authors give."
# Kontext was trained on references of these sizes, upright and on their side.
_LONG_SIDES = {672: 1568, 688: 1504, 720: 1456, 752: 1392, 800: 1328, 832: 1248, 880: 1184, 944: 1104, 1024: 1024}


def scaled(height: int, width: int) -> tuple[int, int]:
    # The pipeline first cuts both sides to whole tokens.
    ratio = max(width // 16, 1) / max(height // 16, 1)
    sizes = [size for short, long in _LONG_SIDES.items() for size in ((short, long), (long, short))]
    return min(sizes, key=lambda size: (abs(ratio - size[1] / size[0]), size[1]))


def _sizes(model: Model) -> dict[str, int | Range]:
    # schnell, the one with no guidance input, was trained on shorter prompts.
    length = 512 if model.config_if_sound("transformer").get("guidance_embeds", True) else 256
    edits = model.index.get("_class_name") in _KONTEXT or references.given_count(model)
    return {
        "height": 1024,
        "width": 1024,
        "sequence_length": length,
        **(references.default_sizes(model, scaled) if edits else {}),
    }


def _under_control(model: Model, settings: SampleSettings, plain: Sampling) -> Sampling:
    assert settings.hint
    config, arguments = model.config("controlnet"), {"controlnet_conditioning_scale": settings.conditioning_scale}
    if (modes := config["num_mode"]) is not None:
        if settings.control_mode is not None and settings.control_mode >= modes:
            raise KilnError(
                f"control_mode is {settings.control_mode}, and this ControlNet's are 0 to {modes - 1}. Lower it."
            )
        arguments |= {} if settings.control_mode is None else {"control_mode": settings.control_mode}
    components = [name + "_controlled" * (name == "transformer") for name in plain.components]
    components += ["controlnet", *["vae_encoder"] * (config["conditioning_embedding_channels"] is None)]
    return plain._replace(
        pipeline="FluxControlNetPipeline",
        components=tuple(components),
        denoiser="transformer_controlled",
        arguments={**plain.arguments, **arguments},
        images={"control_image": [settings.hint]},
        takes=("control_mode",) * (modes is not None),
        lacks=_NO_MODE if modes is not None and settings.control_mode is None else None,
    )


def _sampling(model: Model, settings: SampleSettings) -> Sampling:
    check_hint(model, settings)
    components = ("tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2", "transformer", "vae_decoder")
    model.require(*components)
    denoiser = "transformer_controlled" if settings.hint else "transformer"
    config, sizes = model.config("transformer"), model.spec(denoiser).opt_sizes
    arguments = text_to_image_arguments(model, denoiser, settings) | {"max_sequence_length": sizes["sequence_length"]}
    plain = Sampling("FluxPipeline", components, "transformer", arguments)
    if settings.hint:
        return _under_control(model, settings, plain)
    editing = plain._replace(components=(*components, "vae_encoder"), takes=("image",))
    if references.are_taken(model):
        picture = one_picture(settings, _KONTEXT[0])
        images = {"image": picture} if picture or references.are_needed(model) else {}
        # The pipeline scales the size that it is asked for to this area.
        return editing._replace(
            pipeline=_KONTEXT[0], images=images, defaults={"max_area": sizes["height"] * sizes["width"]}
        )
    latents = config["out_channels"] or config["in_channels"]
    # Fill reads the latents, those of the picture, and a mask of every pixel.
    if config["in_channels"] == 2 * latents + (2 * autoencoder_kl.latent_factor(model)) ** 2:
        refuse(model, settings, "is FLUX.1 Fill", "negative_prompt")
        images = {
            "image": one_picture(settings, "FluxFillPipeline"),
            "mask_image": [settings.mask] if settings.mask else (),
        }
        return editing._replace(pipeline="FluxFillPipeline", images=images, takes=("image", "mask"))
    if config["in_channels"] != latents:
        raise KilnError(
            "This transformer is FLUX.1 Canny or Depth, which `sample` cannot draw with. Use modelkiln.load()."
        )
    return plain


FAMILY = Family(
    name="FLUX.1",
    pipelines=(
        "FluxPipeline",
        "FluxImg2ImgPipeline",
        "FluxInpaintPipeline",
        "FluxFillPipeline",
        "FluxControlNetPipeline",
        *_KONTEXT,
    ),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder", own_axes=(SEQUENCE.name,)),
        Component("tokenizer_2", "tokenizer_2", feeds="text_encoder_2"),
        Component("text_encoder", "text_encoder", (clip.POOLED_TEXT,), own_axes=(SEQUENCE.name,)),
        Component("text_encoder_2", "text_encoder_2", (t5.TEXT,)),
        Component("transformer", "transformer", (transformer.TRANSFORMER,)),
        Component("controlnet", "controlnet", (transformer.CONTROLNET,)),
        Component("transformer_controlled", "transformer", (transformer.CONTROLLED,), needs=("controlnet",)),
        *autoencoder_kl.COMPONENTS,
        clip.IMAGE_ENCODER,
    ),
    sizes=_sizes,
    precision="bf16",
    axes=references.AXES,
    sampling=_sampling,
    single_files=original.FILES,
    usual=autoencoder_kl.with_latents(scaling_factor=0.3611, shift_factor=0.1159),
    loras=original.LORAS,
)

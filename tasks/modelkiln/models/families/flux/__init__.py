"""Declares FLUX.1: schnell, dev, Kontext and Fill."""

import itertools

from modelkiln.errors import KilnError
from modelkiln.models import controlnets, references
from modelkiln.models.dims import SEQUENCE
from modelkiln.models.families import stable_diffusion
from modelkiln.models.families.flux import original, transformer
from modelkiln.models.networks import autoencoder_kl, clip, t5
from modelkiln.models.sampling import refuse, text_to_image_arguments, without_guidance
from modelkiln.models.spec import Component, Family, Model, PromptLimits, Sampling
from modelkiln.models.tasks import EDIT, INPAINT, Pipelines, choose_task, for_task, from_picture, one_picture
from modelkiln.util.values import Range

PIPELINES = Pipelines("FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline")
CONTROLLED_PIPELINES = Pipelines(
    "FluxControlNetPipeline", "FluxControlNetImg2ImgPipeline", "FluxControlNetInpaintPipeline"
)
_KONTEXT = ("FluxKontextPipeline", "FluxKontextInpaintPipeline")
_SEVERAL = "diffusers.models.controlnets.controlnet_flux.FluxMultiControlNetModel"
_NO_MODE = "This ControlNet takes several kinds of hint. Add control_mode=N, with the number that its authors give."
# Kontext was trained on references of these sizes, upright and on their side.
_LONG_SIDES = {672: 1568, 688: 1504, 720: 1456, 752: 1392, 800: 1328, 832: 1248, 880: 1184, 944: 1104, 1024: 1024}


def scaled(height: int, width: int) -> tuple[int, int]:
    """Returns the height and width to which Kontext's pipeline scales a reference."""
    # The pipeline first cuts both sides to whole tokens.
    ratio = max(width // 16, 1) / max(height // 16, 1)
    sizes = [size for short, long in _LONG_SIDES.items() for size in ((short, long), (long, short))]
    return min(sizes, key=lambda size: (abs(ratio - size[1] / size[0]), size[1]))


def _sizes(model: Model) -> dict[str, int | Range]:
    # schnell, the one with no guidance input, was trained on shorter prompts.
    length = 512 if model.config_if_sound("transformer").get("guidance_embeds", True) else 256
    edits = model.index.get("_class_name") in _KONTEXT or references.given_count(model)
    of_references = references.default_sizes(model, scaled) if edits else {}
    return {"height": 1024, "width": 1024, "sequence_length": length, **of_references}


def _under_control(model: Model, plain: Sampling) -> Sampling:
    configs = [model.config(part) for part in controlnets.parts_of(model)]
    modes = [config["num_mode"] for config in configs]
    # A union model takes several hints by itself.
    count = len(model.sample.hint) if model.sample.hint and modes[0] and len(configs) == 1 else len(configs)
    sampling = controlnets.under_control(plain, model, "control_image", _SEVERAL, count)
    if configs[0]["conditioning_embedding_channels"] is None:
        sampling = sampling._replace(components=(*sampling.components, "vae_encoder"))
    if not any(modes):
        return sampling
    if model.sample.control_mode is None:
        return sampling._replace(lacks=_NO_MODE)
    chosen = controlnets.for_each_hint("control_mode", model.sample.control_mode, count)
    for mode, most in zip(chosen if count > 1 else [chosen], itertools.cycle(modes)):
        if most and mode >= most:
            raise KilnError(f"control_mode is {mode}, and this ControlNet's are 0 to {most - 1}. Give one of those.")
    return sampling._replace(arguments={**sampling.arguments, "control_mode": chosen}, takes=("control_mode",))


def _sampling(model: Model) -> Sampling:
    controlnets.check_hint(model)
    refuse(model, "is FLUX.1", "negative_prompt")
    components = ("tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2", "transformer", "vae_decoder")
    model.require(*components)
    denoiser = "transformer_controlled" if model.sample.has_hint else "transformer"
    config, length = model.config("transformer"), model.spec(denoiser).opt_sizes["sequence_length"]
    plain = Sampling(PIPELINES.text2img, components, "transformer", text_to_image_arguments(model, denoiser))
    plain = plain._replace(defaults={"max_sequence_length": length}, prompt_limits=PromptLimits(may_cut=("tokenizer",)))
    readers = [config, *(model.config(part) for part in controlnets.parts_of(model) if model.sample.has_hint)]
    if not any(reader["guidance_embeds"] for reader in readers):
        plain = without_guidance(plain, model)
    if references.are_taken(model):
        plain = plain._replace(area_argument="max_area")
        if (task := choose_task(model, *references.tasks(model), INPAINT)) == INPAINT:
            return references.inpainting(plain, _KONTEXT[1], model)
        picture = one_picture(model, _KONTEXT[0])
        plain = plain._replace(pipeline=_KONTEXT[0], components=(*components, "vae_encoder"))
        return plain._replace(images={"image": picture}, takes=("image",)) if task == EDIT else plain
    latents = config["out_channels"] or config["in_channels"]
    # Fill reads the latents, those of the picture, and a mask of every pixel.
    if config["in_channels"] == 2 * latents + (2 * autoencoder_kl.latent_factor(model)) ** 2:
        refuse(model, "is FLUX.1 Fill", "hint")
        return from_picture(plain, "FluxFillPipeline", choose_task(model, INPAINT), model)
    if config["in_channels"] != latents:
        raise KilnError(
            "This transformer is FLUX.1 Canny or Depth, which `sample` cannot draw with. "
            "Call its engines from your own code, through modelkiln.load()."
        )
    task = choose_task(model, *Pipelines._fields)
    if model.sample.has_hint:
        return for_task(_under_control(model, plain), CONTROLLED_PIPELINES, model, task)
    return for_task(plain, PIPELINES, model, task)


FAMILY = Family(
    name="FLUX.1",
    pipelines=(*PIPELINES, "FluxFillPipeline", CONTROLLED_PIPELINES.text2img, *_KONTEXT),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder", own_axes=(SEQUENCE.name,)),
        Component("tokenizer_2", "tokenizer_2", feeds="text_encoder_2"),
        stable_diffusion.TEXT_ENCODER._replace(networks=(clip.POOLED_TEXT,), own_axes=(SEQUENCE.name,)),
        Component("text_encoder_2", "text_encoder_2", (t5.TEXT,)),
        Component("transformer", "transformer", (transformer.TRANSFORMER,)),
        *controlnets.components(Component("controlnet", "controlnet", (transformer.CONTROLNET,))),
        Component("transformer_controlled", "transformer", (transformer.CONTROLLED,), needs=("controlnet",)),
        *autoencoder_kl.COMPONENTS,
        clip.IMAGE_ENCODER,
    ),
    sizes=_sizes,
    precision="bf16",
    axes=references.AXES,
    sampling=_sampling,
    single_files=original.FILES,
    usual=autoencoder_kl.usual_keys(1024, scaling_factor=0.3611, shift_factor=0.1159),
    loras=original.LORAS,
)

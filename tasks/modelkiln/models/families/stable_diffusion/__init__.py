"""Declares Stable Diffusion 1.x and 2.x, with their inpainting and LCM variants."""

from modelkiln.models import loras
from modelkiln.models.families.stable_diffusion import lora_names, pipelines, single_file
from modelkiln.models.files import LoraTarget
from modelkiln.models.networks import autoencoder_kl, clip, unet
from modelkiln.models.sampling import scheduler_name, short_scheduler_name
from modelkiln.models.spec import Component, Family, Model, Sampling
from modelkiln.models.tasks import FROM_PICTURE, FROM_TEXT, Pipelines, choose_task

PIPELINES = Pipelines("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline", "StableDiffusionInpaintPipeline")
_EDITOR = "StableDiffusionInstructPix2PixPipeline"
CONTROLLED_PIPELINES = Pipelines(
    "StableDiffusionControlNetPipeline",
    "StableDiffusionControlNetImg2ImgPipeline",
    "StableDiffusionControlNetInpaintPipeline",
)
LCM_PIPELINES = {FROM_TEXT: "LatentConsistencyModelPipeline", FROM_PICTURE: "LatentConsistencyModelImg2ImgPipeline"}
UNET_LORAS = LoraTarget("unet", lora_names.ROOTS, loras.load_as_sd_does, lora_names.modules_for, inputs=("conv_in",))
TEXT_ENCODER = Component("text_encoder", "text_encoder", (clip.TEXT,), token_table=("clip_l", clip.TOKEN_TABLE))


def _with_checker(plain: Sampling, model: Model) -> Sampling:
    if not model.config_if_sound("safety_checker"):
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        return plain._replace(options=unchecked)
    processor = pipelines.picture_processor(model, model.config("safety_checker")["vision_config"]["image_size"])
    return plain._replace(components=(*plain.components, "safety_checker"), options={"feature_extractor": processor})


def _as_lcm(sampling: Sampling, task: str, model: Model) -> Sampling:
    """Gives a latent consistency model its own pipeline or, where there is none, that pipeline's defaults."""
    if task in LCM_PIPELINES and not model.sample.has_hint and short_scheduler_name(scheduler_name(model)) == "lcm":
        return sampling._replace(pipeline=LCM_PIPELINES[task])
    return sampling._replace(defaults_from=LCM_PIPELINES[FROM_TEXT])


def _sampling(model: Model) -> Sampling:
    task = choose_task(model, *pipelines.tasks_of(model))
    text = ("tokenizer", "text_encoder")
    model.require(*text)
    # diffusers takes 0 for a layer to pick, and gives the same result as with none.
    defaults = {"clip_skip": model.spec("text_encoder").module.options["clip_skip"] or None}
    plain = _with_checker(Sampling(PIPELINES.text2img, text, "unet", {}, defaults=defaults), model)
    sampling = pipelines.for_unet(plain, PIPELINES, _EDITOR, CONTROLLED_PIPELINES, task, model)
    is_lcm = model.index.get("_class_name") in LCM_PIPELINES.values() and model.config("unet")["time_cond_proj_dim"]
    return _as_lcm(sampling, task, model) if is_lcm else sampling


FAMILY = Family(
    name="Stable Diffusion",
    pipelines=(*PIPELINES, _EDITOR, *CONTROLLED_PIPELINES, *LCM_PIPELINES.values()),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder"),
        TEXT_ENCODER,
        *unet.COMPONENTS,
        *autoencoder_kl.UNSHIFTED_COMPONENTS,
        clip.IMAGE_ENCODER,
        clip.SAFETY_CHECKER,
    ),
    sizes=lambda model: pipelines.default_sizes(model, 512),
    sampling=_sampling,
    single_files=single_file.SD_FILES,
    usual=autoencoder_kl.usual_keys(512, scaling_factor=0.18215),
    loras=(*loras.TEXT_ENCODERS, UNET_LORAS),
    documents=(pipelines.PICTURE_PROCESSOR,),
    denoiser_keys=("_class_name",),
)

"""Declares Wan 2.1 and 2.2, which make a video from text, from a picture or from another video."""

from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.dims import Sizes
from modelkiln.models.families.wan import original, vae
from modelkiln.models.families.wan.transformer import FRAMES, TEXT_BESIDE_A_PICTURE, TRANSFORMER, has_frame_times, is_5b
from modelkiln.models.networks import clip, t5
from modelkiln.models.sampling import text_to_image
from modelkiln.models.spec import Component, Family, Model, PromptLimits, Sampling
from modelkiln.models.tasks import PICTURE_TO_VIDEO, TEXT_TO_VIDEO, choose_task, one_picture

_FROM_TEXT, _FROM_PICTURE, _FROM_VIDEO = "WanPipeline", "WanImageToVideoPipeline", "WanVideoToVideoPipeline"
_VIDEO_TO_VIDEO = "video2video"


def _sizes(model: Model) -> Sizes:
    is_large = is_5b(model.config_if_sound("transformer"))
    height, width, frames = (704, 1280, 121) if is_large else (480, 832, 81)
    return {"height": height, "width": width, "frames": frames, "sequence_length": 512}


def _noise_of(model: Model, part: str) -> str | None:
    """Returns the level of noise that a denoiser's single file is named for."""
    file = model.provenance(part)
    levels = [level for level in ("high", "low") if file and (file.says(level) or file.says(f"{level}noise"))]
    return levels[0] if len(levels) == 1 else None


def _refuse_swapped(model: Model) -> None:
    """Refuses a denoiser in the other's place, unless both are for one level of noise, as some people run them."""
    first, second = _noise_of(model, "transformer"), _noise_of(model, "transformer_2")
    if first != second and (first == "low" or second == "high"):
        part, level = ("transformer", first) if first == "low" else ("transformer_2", second)
        raise KilnError(
            f"By its name, the {part} of model {model.name!r} is for {level} noise. Set source or transformer to the "
            "high-noise file, and transformer_2 to the low-noise one. If the name misleads, rename the file."
        )


def _denoisers(model: Model) -> tuple[str, ...]:
    """Returns the denoisers, of which Wan 2.2 has a second for the steps with little noise."""
    if model.index.get("boundary_ratio") is not None:
        _refuse_swapped(model)
        return "transformer", "transformer_2"
    if model.has("transformer_2"):
        raise KilnError(
            f"Model {model.name!r} has a transformer_2, and its model_index.json has no boundary_ratio to say when it "
            "takes over. Use Wan 2.2 A14B as the source or the base."
        )
    return ("transformer",)


def _sampling(model: Model) -> Sampling:
    components = ("tokenizer", "text_encoder", *_denoisers(model), "vae_decoder")
    sampling = text_to_image(_FROM_TEXT, model, *components)
    if model.config("vae")["latents_mean"] is None:
        raise KilnError("Nothing gives the mean of this VAE's latents. Set base to a model that has the same VAE.")
    config, sizes = model.config("transformer"), model.spec("transformer").opt_sizes
    by_frame = has_frame_times(config, model)
    length = sizes.get("sequence_length", TEXT_BESIDE_A_PICTURE)
    sampling = sampling._replace(
        options={"boundary_ratio": model.index.get("boundary_ratio"), "expand_timesteps": by_frame},
        defaults={"max_sequence_length": length, "num_frames": sizes["frames"]},
        prompt_limits=PromptLimits(is_fixed="sequence_length" not in sizes),
        frame_rate=24 if is_5b(config) else 16,
    )
    if config["in_channels"] != config["out_channels"]:
        tasks = [PICTURE_TO_VIDEO]
    elif by_frame:
        tasks = [TEXT_TO_VIDEO, PICTURE_TO_VIDEO]
    else:
        # diffusers' pipeline for videos takes no second denoiser.
        tasks = [TEXT_TO_VIDEO] if model.has("transformer_2") else [TEXT_TO_VIDEO, _VIDEO_TO_VIDEO]
    if (task := choose_task(model, *tasks)) == TEXT_TO_VIDEO:
        return sampling
    if task == _VIDEO_TO_VIDEO:
        lacks = "`sample` takes no video. Give yours to the pipeline that modelkiln.pipeline() returns."
        return sampling._replace(pipeline=_FROM_VIDEO, components=(*components, "vae_encoder"), options={}, lacks=lacks)
    readers = ("vae_encoder", *(("image_processor", "image_encoder") if config["image_dim"] else ()))
    model.require(*readers)
    images = {"image": one_picture(model, _FROM_PICTURE)}
    return sampling._replace(pipeline=_FROM_PICTURE, components=components + readers, images=images, takes=("image",))


def _read_processor(folder: Path) -> Any:
    import transformers

    return transformers.CLIPImageProcessor.from_pretrained(folder)


FAMILY = Family(
    name="Wan",
    pipelines=(_FROM_TEXT, _FROM_PICTURE, _FROM_VIDEO),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder", has_graph=False),
        Component(
            "image_processor", "image_processor", feeds="image_encoder", has_graph=False, read_files=_read_processor
        ),
        Component("text_encoder", "text_encoder", (t5.UMT5_TEXT,)),
        Component("transformer", "transformer", (TRANSFORMER,)),
        Component("transformer_2", "transformer_2", (TRANSFORMER,)),
        *vae.COMPONENTS,
        clip.IMAGE_ENCODER,
    ),
    sizes=_sizes,
    precision="bf16",
    axes=(FRAMES,),
    sampling=_sampling,
    single_files=original.FILES,
    loras=original.LORAS,
)

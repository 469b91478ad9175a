"""Declares unconditional diffusion in pixel space: one UNet, with no text and no VAE."""

from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import examples
from modelkiln.models.call import Call
from modelkiln.models.dims import BATCH, HEIGHT, WIDTH, Input, Signature, pixel_step
from modelkiln.models.networks import unet
from modelkiln.models.networks.autoencoder_kl import OLD_ATTENTION_NAMES
from modelkiln.models.sampling import if_set, refuse, short_scheduler_name
from modelkiln.models.spec import Architecture, Component, Config, Family, Model, Network, Sampling
from modelkiln.models.tasks import FROM_TEXT, choose_task
from modelkiln.util.wording import quoted

# These pipelines neither scale the noise nor the model's input, as other schedulers need.
_PIPELINES = {"ddpm": "DDPMPipeline", "ddim": "DDIMPipeline"}
_NEED_A_PROMPT = ("prompt", "negative_prompt", "guidance", "hint", "conditioning_scale")


def _signature(config: Config, _: Model) -> Signature:
    if config["class_embed_type"] is not None or config["num_class_embeds"] is not None:
        raise KilnError("it takes class labels; only unconditional models are supported. Use one of those.")
    # A learned embedding is a table, with a row for each step.
    timestep = Input("timestep", (BATCH,), "int32" if config["time_embedding_type"] == "learned" else "float32")
    sample = Input("sample", (BATCH, config["in_channels"], HEIGHT, WIDTH))
    return Signature((sample, timestep), ("out_sample",), pixel_step(2 ** (len(config["block_out_channels"]) - 1)))


def _example_timesteps(random: Any, shape: list[int], config: Config, sizes: Any) -> Any:
    return examples.timesteps((config["num_train_timesteps"] or 1000) / 1000)(random, shape, config, sizes)


def _sampling(model: Model) -> Sampling:
    refuse(model, "is unconditional", *_NEED_A_PROMPT)
    choose_task(model, FROM_TEXT)
    model.require("unet")
    scheduler, stated = model.sample.scheduler, model.index.get("_class_name", "DDPMPipeline")
    pipeline = _PIPELINES.get(short_scheduler_name(scheduler)) if scheduler else stated
    if pipeline is None:
        raise KilnError(f"An unconditional model cannot draw with the scheduler {quoted(scheduler)}. Use ddpm or ddim.")
    sizes = model.spec("unet").opt_sizes
    return Sampling(
        pipeline,
        ("unet",),
        "unet",
        if_set(num_inference_steps=model.sample.steps),
        # The pipelines take no size: they draw at the config's.
        configs={"unet": {"sample_size": [sizes["height"], sizes["width"]]}},
        needs_prompt=False,
    )


UNET = Network(
    "unconditional_unet",
    Architecture("UNet2DModel", "diffusers.models.unets.unet_2d", renames=OLD_ATTENTION_NAMES),
    _signature,
    Call(results={"sample": "out_sample"}, result_class="diffusers.models.unets.unet_2d.UNet2DOutput"),
    prediction_type=lambda config: "epsilon",
    examples={"timestep": _example_timesteps},
    quantizing=unet.QUANTIZING,
)

FAMILY = Family(
    name="DDPM",
    pipelines=tuple(_PIPELINES.values()),
    components=(Component("unet", "unet", (UNET,)),),
    sizes=lambda model: unet.default_sizes(model, 256, factor=1),
    sampling=_sampling,
)

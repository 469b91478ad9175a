"""Declares the UNet of Stable Diffusion and SDXL, and its ControlNet."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import controlnets, examples
from modelkiln.models.call import Call, RunEngine, Tensors
from modelkiln.models.dims import BATCH, HEIGHT, SEQUENCE, SIDES, WIDTH, Dim, Input, Signature, Sizes, pixel_step
from modelkiln.models.networks import ip_adapter
from modelkiln.models.networks.autoencoder_kl import latent_factor, latents
from modelkiln.models.spec import Architecture, Component, Config, Model, ModuleSpec, Network, Quantizing
from modelkiln.util import values
from modelkiln.util.wording import quoted

_UNET = Architecture("UNet2DConditionModel", "diffusers.models.unets.unet_2d_condition")
_UNION = "a union ControlNet, which takes several kinds of hint and is not supported. Use a ControlNet for one kind."
_CONTROLNET = Architecture(
    "ControlNetModel",
    "diffusers.models.controlnets.controlnet",
    unsupported=(("control_add_embedding.linear_1.weight", _UNION), ("task_embedding", _UNION)),
)


def _text_width(config: Config) -> int:
    # A ControlNet has the projection from `encoder_hid_dim` too, and never calls it.
    width = ("up_block_types" in config and config["encoder_hid_dim"]) or config["cross_attention_dim"]
    return int(width if isinstance(width, int) else width[0])


def is_refiner(config: Config) -> bool:
    # The config gives only the sum of both widths. SDXL has six ids. Its refiner has five, and one text
    # encoder, so that its pooled text is as wide as cross_attention_dim.
    total, id_width = config["projection_class_embeddings_input_dim"], config["addition_time_embed_dim"]
    return config["addition_embed_type"] == "text_time" and bool(total - 5 * id_width == config["cross_attention_dim"])


def _added_inputs(config: Config) -> list[Input]:
    kind = config["addition_embed_type"]
    if kind is None or kind == "text":
        return []
    if kind != "text_time":
        raise KilnError(
            f"its addition_embed_type is {quoted(kind)}; only SDXL's 'text_time' is supported. "
            "Use a UNet of Stable Diffusion or SDXL."
        )
    total, id_width = config["projection_class_embeddings_input_dim"], config["addition_time_embed_dim"]
    count = 5 if is_refiner(config) else 6
    return [Input("text_embeds", (BATCH, total - count * id_width)), Input("time_ids", (BATCH, count), "float32")]


def _denoising_inputs(config: Config, factor: int) -> tuple[Input, ...]:
    if config["class_embed_type"] is not None or config["num_class_embeds"] is not None:
        raise KilnError(
            "it takes class labels, as upscalers and unCLIP models do; those are not supported. "
            "Use a UNet of Stable Diffusion or SDXL."
        )
    guidance_width = config.get("time_cond_proj_dim")
    return (
        Input("sample", (BATCH, config["in_channels"], *latents(factor))),
        Input("timestep", (BATCH,), "float32"),
        Input("encoder_hidden_states", (BATCH, SEQUENCE, _text_width(config))),
        *([Input("timestep_cond", (BATCH, guidance_width))] if guidance_width else []),
        *_added_inputs(config),
    )


def _residual_channels(config: Config) -> list[tuple[int, int]]:
    """Returns the channels and the number of halvings of each skip connection, then of the mid block."""
    widths, layers = config["block_out_channels"], config["layers_per_block"]
    residuals = [(widths[0], 0)]
    for level, width in enumerate(widths):
        residuals += [(width, level)] * (layers if isinstance(layers, int) else layers[level])
        residuals.append((width, min(level + 1, len(widths) - 1)))
    return residuals


def _residuals(config: Config, factor: int) -> tuple[Input, ...]:
    def halved(side: Dim, level: int) -> Dim:
        # With padding, each halving rounds up.
        rounding = 2**level - 1 if config["downsample_padding"] > 0 else 0
        return ((side + rounding) // 2**level).named(f"{side.name}_{level}") if level else side

    return tuple(
        Input(f"control_{index}", (BATCH, channels, *(halved(side, level) for side in latents(factor))))
        for index, (channels, level) in enumerate(_residual_channels(config))
    )


def _unet_signature(config: Config, model: Model) -> Signature:
    factor, blocks = latent_factor(model), config["up_block_types"]
    # Other blocks always double a size, so they cannot undo the halving of an odd one.
    takes_any_size = set(blocks[:-1]) <= {"UpBlock2D", "CrossAttnUpBlock2D"}
    step = factor if takes_any_size else factor << (len(blocks) - 1)
    return Signature(_denoising_inputs(config, factor), ("out_sample",), pixel_step(step))


def _controlled_signature(config: Config, model: Model) -> Signature:
    plain = _unet_signature(config, model)
    return plain._replace(inputs=plain.inputs + _residuals(config, latent_factor(model)))


def _hint_factor(config: Config) -> int:
    return 1 << (len(config["conditioning_embedding_out_channels"]) - 1)


def _reads_text(config: Config) -> bool:
    kinds, depths = [*config["down_block_types"], config["mid_block_type"]], config["transformer_layers_per_block"]
    return any("CrossAttn" in str(kind) for kind in kinds) and any(depths if isinstance(depths, list) else [depths])


def _controlnet_signature(config: Config, model: Model) -> Signature:
    if model.has("unet"):
        if not _reads_text(config):
            # No shape shows the width of an input that nothing reads.
            config = {**config, "cross_attention_dim": _text_width(model.config("unet"))}
        _check_fit(config, model.config("unet"), latent_factor(model))
    factor = _hint_factor(config)
    hint = Input("controlnet_cond", (BATCH, config["conditioning_channels"], HEIGHT, WIDTH))
    inputs = (*_denoising_inputs(config, factor), hint, Input("conditioning_scale", (1,)))
    return Signature(inputs, tuple(residual.name for residual in _residuals(config, factor)), pixel_step(factor))


def _check_fit(controlnet: Config, unet: Config, factor: int) -> None:
    """Refuses a ControlNet that was made for another kind of UNet."""
    pairs = {
        "text width": (_text_width(controlnet), _text_width(unet)),
        "block_out_channels": (list(controlnet["block_out_channels"]), list(unet["block_out_channels"])),
        "number of residuals": (len(_residual_channels(controlnet)), len(_residual_channels(unet))),
        "downsample_padding": (controlnet["downsample_padding"], unet["downsample_padding"]),
        "number of pixels to a latent": (_hint_factor(controlnet), factor),
    }
    controlnets.check_fit("UNet", pairs)


def _residual_names(names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith("control_")]


def _unet_call(names: Collection[str]) -> Call:
    arguments: dict[str, Any] = {
        "added_cond_kwargs": {name: name for name in ("text_embeds", "time_ids") if name in names}
    }
    if residuals := _residual_names(names):
        arguments |= {"down_block_additional_residuals": residuals[:-1], "mid_block_additional_residual": residuals[-1]}
    return Call("__call__", arguments, {}, {"sample": "out_sample"}, f"{_UNET.module}.UNet2DConditionOutput")


def _controlnet_call(names: Collection[str]) -> Call:
    *down, mid = _residual_names(names)
    results = {"down_block_res_samples": down, "mid_block_res_sample": mid}
    arguments = {"added_cond_kwargs": _unet_call(names).arguments["added_cond_kwargs"]}
    return Call(_control, arguments, {}, results, f"{_CONTROLNET.module}.ControlNetOutput")


def _residual_shapes(config: Config, sample: Any) -> list[tuple[Any, ...]]:
    """Returns the channels, height and width of each residual, for these latents."""
    sizes, padding = [tuple(sample.shape[2:])], config["downsample_padding"]
    for _ in config["block_out_channels"][1:]:
        sizes.append(tuple((side + padding) // 2 for side in sizes[-1]))
    return [(channels, *sizes[level]) for channels, level in _residual_channels(config)]


def _control(controlnet: Any, **arguments: Any) -> Any:
    result = controlnet(**arguments)
    if not controlnet.config.global_pool_conditions:
        return result
    # Pooled residuals are 1×1. PyTorch would broadcast them; an engine's inputs have fixed sizes.
    pooled = [*result.down_block_res_samples, result.mid_block_res_sample]
    shapes = _residual_shapes(controlnet.config, arguments["sample"])
    *down, mid = [residual.expand(-1, -1, *shape[1:]) for residual, shape in zip(pooled, shapes, strict=True)]
    return type(result)(down, mid)


def default_sizes(model: Model, otherwise: int, factor: int | None = None) -> Sizes:
    """Returns the size that the UNet's config states, in pixels. `factor` is by default the VAE's."""
    stated, factor = model.config_if_sound("unet").get("sample_size"), factor or latent_factor(model)
    sides = stated if isinstance(stated, list) else (stated, stated)
    return {name: int(side) * factor if side else otherwise for name, side in zip(SIDES, sides, strict=True)}


def _inherited(config: Config, replaced: Config, is_own: bool) -> Config:
    is_alike = all(config.get(key) == replaced.get(key) for key in ("block_out_channels", "cross_attention_dim"))
    unseen = ("attention_head_dim", "num_attention_heads", "norm_num_groups", "addition_time_embed_dim")
    return {key: replaced[key] for key in unseen if is_alike and not is_own and replaced.get(key)}


def _usual_prediction(config: Config) -> str:
    is_sd2 = config["cross_attention_dim"] == 1024 and config["sample_size"] == 96
    return "v_prediction" if is_sd2 else "epsilon"


def _example_time_ids(_: Any, shape: list[int], __: Config, sizes: Sizes) -> Any:
    return [[sizes["height"], sizes["width"], 0, 0, sizes["height"], sizes["width"]][: shape[1]]] * shape[0]


def _repeated_to_fit(text: Any, run: RunEngine, config: Config) -> Any:
    """Repeats a prompt for an engine that takes only a longer one. Attention gives the same result over the copies."""
    copies, rest = divmod(run.lengths("encoder_hidden_states")[0], text.shape[1])
    return text.repeat(1, copies, 1) if copies > 1 and not rest and config["addition_embed_type"] != "text" else text


def _stand_in(module: Any, run: RunEngine) -> None:
    import torch

    adapter_inputs = ip_adapter.stand_in(module, run) if run.attached else None

    def respond(inputs: Tensors) -> Tensors:
        # Pipelines turn guess mode on for a ControlNet that pools, on which it has no effect.
        is_guess = inputs.pop("guess_mode", False) and not module.config.get("global_pool_conditions")
        inputs["encoder_hidden_states"] = _repeated_to_fit(inputs["encoder_hidden_states"], run, module.config)
        if adapter_inputs:
            inputs |= adapter_inputs(inputs.get(ip_adapter.EMBEDS))
        elif "controlnet_cond" in run.inputs:
            inputs.pop(ip_adapter.EMBEDS, None)  # SDXL's pipelines give it what is meant for the UNet.
        if "control_0" in run.inputs and all(inputs.get(name) is None for name in _residual_names(inputs)):
            # With zeros, a controlled UNet computes what the plain one does.
            for index, shape in enumerate(_residual_shapes(module.config, inputs["sample"])):
                inputs[f"control_{index}"] = inputs["sample"].new_zeros(1, *shape)
        results = run(inputs)
        if is_guess:
            weights = torch.logspace(-1, 0, len(results)).tolist()
            results = {name: results[name] * weight for name, weight in zip(results, weights, strict=True)}
        return results

    run.call.answer(module, respond)
    if module.config.addition_embed_type == "text_time":
        # SDXL's pipelines check their sizes against this.
        first = SimpleNamespace(in_features=module.add_embedding.linear_1.in_features)
        vars(module)["add_embedding"] = SimpleNamespace(linear_1=first)


def _take_one_timestep(graph: Any) -> None:
    """Makes the graph take one scalar timestep for the whole batch."""
    from onnx import helper

    (timestep,) = (value for value in graph.input if value.name == "timestep")
    del timestep.type.tensor_type.shape.dim[:]
    for node in graph.node:
        node.input[:] = ["timesteps" if name == "timestep" else name for name in node.input]
    graph.node.insert(0, helper.make_node("Expand", ["timestep", "batch_of_sample"], ["timesteps"]))
    graph.node.insert(0, helper.make_node("Shape", ["sample"], ["batch_of_sample"], end=1))


_KEPT_FLOAT = ("conv_in", "conv_out", "*embedding", "time_proj", "*.time_emb_proj", "*.conv_shortcut", "*.skip_conv")
# Calibration may run with no picture, and would then know nothing of the IP-Adapter's layers.
QUANTIZING = Quantizing((*_KEPT_FLOAT, "encoder_hid_proj", "controlnet_*", ip_adapter.PART))
CONTROLNET = Network(
    "controlnet",
    _CONTROLNET,
    _controlnet_signature,
    _controlnet_call,
    # Classifier-free guidance runs the prompt and the negative prompt as one batch of two.
    default_batch=2,
    examples={
        "timestep": examples.timesteps(),
        "time_ids": _example_time_ids,
        "controlnet_cond": lambda random, shape, *_: (examples.picture(random, shape) + 1) / 2,
        "conditioning_scale": examples.constant(1),
    },
    stand_in=_stand_in,
    quantizing=QUANTIZING,
)
CONTROLLED = CONTROLNET._replace(
    name="unet_controlled",
    architecture=_UNET,
    signature=_controlled_signature,
    call=_unet_call,
    prediction_type=_usual_prediction,
    prediction_varies=lambda config: config["cross_attention_dim"] == 1024 and config["in_channels"] == 4,
)
UNET = CONTROLLED._replace(name="unet", signature=_unet_signature, edit_for_bundle=_take_one_timestep)


def _shrink_with_adapter(module: ModuleSpec) -> ModuleSpec:
    """Narrows a UNet and its adapter. Both keep every layer, as the graph takes a scale for each."""
    width, config, adapter = 16, module.config, dict(module.attached[ip_adapter.PART])
    adapter["widths"] = [width] * len(adapter["widths"])
    adapter["resampler"] = adapter["resampler"] and {"hidden_dims": width, "depth": 1, "heads": 1}
    residuals = _residual_names([tensor.name for tensor in module.signature.inputs])
    module = module.with_inputs_resized(residuals, 1, width)._replace(attached={ip_adapter.PART: adapter})
    widths, groups = [width] * len(config["block_out_channels"]), config["norm_num_groups"] and 2
    return module.with_config(block_out_channels=widths, norm_num_groups=groups, attention_head_dim=2)


def _with_adapter(plain: Network) -> Network:
    def signature(config: Config, model: Model) -> Signature:
        without = plain.signature(config, model)
        return without._replace(inputs=without.inputs + ip_adapter.inputs(config, model))

    return plain._replace(
        name=f"{plain.name}_with_ip_adapter",
        signature=signature,
        call=lambda names: _unet_call(names)._replace(method=ip_adapter.denoise),
        patches=(ip_adapter.adapter_scales_as_inputs,),
        shrink=_shrink_with_adapter,
        attached={ip_adapter.PART: ip_adapter.ARCHITECTURE},
        examples={**plain.examples, ip_adapter.SCALE: lambda random, shape, *_: random.uniform(0.3, 1, shape)},
    )


_POOLING = values.Setting("global_pool_conditions", values.list_of(values.flag))
COMPONENTS = (
    Component("unet", "unet", (UNET, _with_adapter(UNET)), inherit=_inherited),
    *controlnets.components(Component("controlnet", "controlnet", (CONTROLNET,), overrides=(_POOLING,))),
    Component("unet_controlled", "unet", (CONTROLLED, _with_adapter(CONTROLLED)), needs=("controlnet",)),
)

"""Declares the denoiser of FLUX.1, and its ControlNets."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import controlnets, examples, references
from modelkiln.models.call import Call, Patch, RunEngine, Tensors, answering
from modelkiln.models.dims import BATCH, HEIGHT, SEQUENCE, WIDTH, Input, Signature, Sizes
from modelkiln.models.networks import autoencoder_kl, denoiser
from modelkiln.models.spec import Architecture, Config, Model, ModuleSpec, Network

# The residuals of XLabs' ControlNets go to the blocks in turn, and the others' each to a run of blocks.
_RESIDUALS = _DOUBLE, _CYCLIC, _SINGLE = "control_", "cyclic_control_", "single_control_"


def signature(config: Config, model: Model) -> Signature:
    """Returns the signature of either version of FLUX. FLUX.2 has no pooled text."""
    # The pipeline packs each 2×2 latents into one token.
    tokens, limits = references.image_tokens(model, 2 * autoencoder_kl.latent_factor(model))
    coordinates, pooled = len(config["axes_dims_rope"]), config.get("pooled_projection_dim")
    inputs = (
        Input("hidden_states", (BATCH, tokens, config["in_channels"])),
        Input("encoder_hidden_states", (BATCH, SEQUENCE, config["joint_attention_dim"])),
        *([Input("pooled_projections", (BATCH, pooled))] if pooled else []),
        Input("timestep", (BATCH,), "float32"),
        Input("img_ids", (tokens, coordinates), "float32"),
        Input("txt_ids", (SEQUENCE, coordinates), "float32"),
        *([Input("guidance", (BATCH,), "float32")] if config["guidance_embeds"] else []),
    )
    return Signature(inputs, ("out_hidden_states",), limits)


@Patch
def _rope_in_fp32(transformer: Any, _: Tensors) -> None:
    """Computes RoPE in fp32. diffusers asks for float64, which neither compiler has."""
    import torch
    from diffusers.models.embeddings import get_1d_rotary_pos_embed

    embedding = transformer.pos_embed

    def forward(ids: Any) -> tuple[Any, Any]:
        options = {"theta": embedding.theta, "use_real": True, "freqs_dtype": torch.float32}
        pairs = [
            get_1d_rotary_pos_embed(width, ids[:, axis], **options) for axis, width in enumerate(embedding.axes_dim)
        ]
        return torch.cat([cos for cos, _ in pairs], dim=-1), torch.cat([sin for _, sin in pairs], dim=-1)

    embedding.forward = forward


@Patch
def _timestep_in_fp32(transformer: Any, inputs: Tensors) -> None:
    """Keeps the timestep and the guidance in fp32. diffusers rounds them first, and bf16 turns 999 into 1000."""

    def unrounded(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        scaled = [inputs[name] * 1000 for name in ("timestep", "guidance") if name in inputs]
        return (*scaled, *arguments[len(scaled) :])

    # FLUX.2, which has no pooled text, has another name for this layer.
    embedder = getattr(transformer, "time_text_embed", None) or transformer.time_guidance_embed
    embedder.register_forward_pre_hook(unrounded)


def shrink(module: ModuleSpec) -> ModuleSpec:
    depths = {key: min(module.config[key], 2) for key in ("num_layers", "num_single_layers")}
    module = module.with_config(num_attention_heads=2, **depths)
    residuals = [tensor.name for tensor in module.signature.inputs if tensor.name.startswith(_RESIDUALS)]
    return module.with_inputs_resized(residuals, 2, _width(module.config))


def _shrink_controlnet(module: ModuleSpec) -> ModuleSpec:
    module = shrink(module)
    return module._replace(signature=module.signature._replace(outputs=tuple(_residuals_of(module.config))))


def _example_positions(_: Any, shape: list[int], __: Config, sizes: Sizes) -> Any:
    columns = round((shape[0] * sizes["width"] / sizes["height"]) ** 0.5)
    return [[0, *divmod(token, columns), *[0] * shape[1]][: shape[1]] for token in range(shape[0])]


def _width(config: Config) -> int:
    return int(config["num_attention_heads"] * config["attention_head_dim"])


def _residuals_of(controlnet: Config) -> list[str]:
    takes_pixels = controlnet["conditioning_embedding_channels"] is not None
    counts = {_CYCLIC if takes_pixels else _DOUBLE: controlnet["num_layers"], _SINGLE: controlnet["num_single_layers"]}
    return [f"{kind}{index}" for kind, count in counts.items() for index in range(count)]


def _residuals_in_brief(controlnet: Config) -> str:
    """Counts the residuals of each kind, as in "5 control_N + 10 single_control_N"."""
    kinds = Counter(name.rpartition("_")[0] for name in _residuals_of(controlnet))
    return " + ".join(f"{number} {kind}_N" for kind, number in kinds.items())


def _check_fit(controlnet: Config, model: Model) -> None:
    if references.are_taken(model):
        raise KilnError("a ControlNet does not work beside reference pictures. Remove `controlnet`.")
    if not model.has("transformer"):
        return
    theirs = model.config("transformer")
    keys = ("in_channels", "joint_attention_dim", "pooled_projection_dim")
    pairs = {key: (controlnet[key], theirs[key]) for key in keys}
    pairs["width"] = _width(controlnet), _width(theirs)
    # The transformer has inputs for the first one's residuals, to which those of the others are added.
    pairs["list of residuals"] = _residuals_in_brief(controlnet), _residuals_in_brief(model.config("controlnet"))
    controlnets.check_fit("transformer", pairs)


def _controlnet_signature(config: Config, model: Model) -> Signature:
    _check_fit(config, model)
    plain = signature(config, model)
    hint = plain.inputs[0].shape if config["conditioning_embedding_channels"] is None else (BATCH, 3, HEIGHT, WIDTH)
    mode = [Input("controlnet_mode", (BATCH, 1), "int32")] if config["num_mode"] is not None else []
    inputs = (*plain.inputs, Input("controlnet_cond", hint), Input("conditioning_scale", (1,)), *mode)
    return plain._replace(inputs=inputs, outputs=tuple(_residuals_of(config)))


def _controlled_signature(config: Config, model: Model) -> Signature:
    _check_fit(controlnet := model.config("controlnet"), model)
    plain = signature(config, model)
    residuals = (Input(name, (*plain.inputs[0].shape[:2], _width(config))) for name in _residuals_of(controlnet))
    return plain._replace(inputs=(*plain.inputs, *residuals))


def _residual_lists(names: Collection[str]) -> dict[str, list[str] | None]:
    """Sorts the residuals among some names into the two lists that diffusers' ControlNet gives."""
    return {
        "controlnet_block_samples": [name for name in names if name.startswith((_DOUBLE, _CYCLIC))] or None,
        "controlnet_single_block_samples": [name for name in names if name.startswith(_SINGLE)] or None,
    }


def _controlled_call(names: Collection[str]) -> Call:
    constants = {"controlnet_blocks_repeat": f"{_CYCLIC}0" in names}
    return denoiser.CALL._replace(arguments=_residual_lists(names), constants=constants)


@answering
def _controlled_stand_in(module: Any, run: RunEngine, inputs: Tensors) -> Tensors:
    residuals = [name for name in run.inputs if name.startswith(_RESIDUALS)]
    if not any(name in inputs for name in residuals):
        # With zeros, a controlled transformer computes what the plain one does, whichever blocks they go to.
        tokens = inputs["hidden_states"]
        inputs |= dict.fromkeys(residuals, tokens.new_zeros(*tokens.shape[:2], _width(module.config)))
        inputs |= run.call.constants
    return run(inputs)


def _controlnet_stand_in(module: Any, run: RunEngine) -> None:
    def respond(inputs: Tensors) -> Tensors:
        mode, modes = inputs.get("controlnet_mode"), module.config.num_mode
        if not modes:
            inputs.pop("controlnet_mode", None)  # With several ControlNets, diffusers gives each one a mode.
        elif mode is not None and not 0 <= int(mode.min()) <= int(mode.max()) < modes:
            raise KilnError(f"This ControlNet's modes are 0 to {modes - 1}. Give one of those as control_mode.")
        return run({"conditioning_scale": 1, **inputs})

    run.call.answer(module, respond)
    # The pipeline encodes the hint unless the ControlNet has this block.
    vars(module)["input_hint_block"] = None if module.input_hint_block is None else True


TRANSFORMER = Network(
    "flux_transformer",
    Architecture("FluxTransformer2DModel", "diffusers.models.transformers.transformer_flux"),
    signature,
    denoiser.CALL,
    (_rope_in_fp32, _timestep_in_fp32),
    shrink,
    examples={
        "timestep": examples.timesteps(1 / 1000),
        "img_ids": _example_positions,
        "txt_ids": examples.constant(0),
        "guidance": examples.constant(3.5),
    },
    quantizing=denoiser.QUANTIZING,
)
CONTROLLED = TRANSFORMER._replace(
    name="flux_transformer_controlled",
    signature=_controlled_signature,
    call=_controlled_call,
    stand_in=_controlled_stand_in,
)
_CONTROLNETS = "diffusers.models.controlnets.controlnet_flux"
CONTROLNET = TRANSFORMER._replace(
    name="flux_controlnet",
    architecture=Architecture("FluxControlNetModel", _CONTROLNETS),
    signature=_controlnet_signature,
    call=lambda names: Call(results=_residual_lists(names), result_class=f"{_CONTROLNETS}.FluxControlNetOutput"),
    shrink=_shrink_controlnet,
    examples={
        **TRANSFORMER.examples,
        "conditioning_scale": examples.constant(1),
        "controlnet_mode": examples.constant(0),
    },
    stand_in=_controlnet_stand_in,
)

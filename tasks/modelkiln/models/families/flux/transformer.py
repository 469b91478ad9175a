"""Declares the denoiser of FLUX.1, and its ControlNets."""

from collections import Counter
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import controlnets, examples, references
from modelkiln.models.dims import BATCH, HEIGHT, SEQUENCE, WIDTH, Input, Signature, Sizes
from modelkiln.models.networks import autoencoder_kl, denoiser
from modelkiln.models.spec import Architecture, Config, Model, Network, RunEngine

# The residuals of XLabs' ControlNets go to the blocks in turn, and the others' each to a run of blocks.
_DOUBLE, _CYCLIC, _SINGLE = "control_", "cyclic_control_", "single_control_"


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


def rotate_in_fp32(embedding: Any) -> None:
    import torch
    from diffusers.models.embeddings import get_1d_rotary_pos_embed

    def forward(ids: Any) -> tuple[Any, Any]:
        # diffusers asks for float64, which neither compiler has.
        options = {"theta": embedding.theta, "use_real": True, "freqs_dtype": torch.float32}
        pairs = [
            get_1d_rotary_pos_embed(width, ids[:, axis], **options) for axis, width in enumerate(embedding.axes_dim)
        ]
        return torch.cat([cos for cos, _ in pairs], dim=-1), torch.cat([sin for _, sin in pairs], dim=-1)

    embedding.forward = forward


def _denoise(transformer: Any, **inputs: Any) -> Any:
    def times_in_fp32(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        # diffusers rounds both to the model's type first, and bf16 turns 999 into 1000.
        return (*(inputs[name] * 1000 for name in ("timestep", "guidance") if name in inputs), arguments[-1])

    rotate_in_fp32(transformer.pos_embed)
    with transformer.time_text_embed.register_forward_pre_hook(times_in_fp32):
        return transformer(**inputs, return_dict=False)


def _example_positions(_: Any, shape: list[int], __: Config, sizes: Sizes) -> Any:
    columns = round((shape[0] * sizes["width"] / sizes["height"]) ** 0.5)
    return [[0, *divmod(token, columns), *[0] * shape[1]][: shape[1]] for token in range(shape[0])]


def _width(config: Config) -> int:
    return int(config["num_attention_heads"] * config["attention_head_dim"])


def _residual_names(is_cyclic: bool, doubles: int, singles: int) -> list[str]:
    kinds = ((_CYCLIC if is_cyclic else _DOUBLE, doubles), (_SINGLE, singles))
    return [f"{kind}{index}" for kind, count in kinds for index in range(count)]


def _residuals_of(controlnet: Config) -> list[str]:
    takes_pixels = controlnet["conditioning_embedding_channels"] is not None
    return _residual_names(takes_pixels, controlnet["num_layers"], controlnet["num_single_layers"])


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
    pairs = {
        key: (controlnet[key], theirs[key]) for key in ("in_channels", "joint_attention_dim", "pooled_projection_dim")
    }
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


def _as_arguments(inputs: dict[str, Any]) -> dict[str, Any]:
    """Gathers the residuals among a graph's inputs into the lists that diffusers takes."""
    double, cyclic, single = (
        [inputs.pop(name) for name in list(inputs) if name.startswith(kind)] for kind in (_DOUBLE, _CYCLIC, _SINGLE)
    )
    residuals = {
        "controlnet_block_samples": double or cyclic or None,
        "controlnet_single_block_samples": single or None,
    }
    return inputs | residuals | {"controlnet_blocks_repeat": bool(cyclic)}


def _stand_in(module: Any, run: RunEngine) -> None:
    residuals = [name for name in run.inputs if name.startswith((_DOUBLE, _CYCLIC, _SINGLE))]

    def as_inputs(arguments: dict[str, Any]) -> dict[str, Any]:
        double, single = (arguments.pop(f"controlnet_{kind}_samples", None) or [] for kind in ("block", "single_block"))
        names = _residual_names(arguments.pop("controlnet_blocks_repeat", False), len(double), len(single))
        if residuals and not names:
            # With zeros, a controlled transformer computes what the plain one does.
            tokens = arguments["hidden_states"]
            return arguments | dict.fromkeys(residuals, tokens.new_zeros(*tokens.shape[:2], _width(module.config)))
        return arguments | dict(zip(names, (*double, *single), strict=True))

    denoiser.answer_from_engine(module, run, as_inputs)


def _plain_controlnet(controlnet: Any, conditioning_scale: Any, **inputs: Any) -> dict[str, Any]:
    result = controlnet(**inputs, conditioning_scale=conditioning_scale.item())
    residuals = [*(result.controlnet_block_samples or ()), *(result.controlnet_single_block_samples or ())]
    return dict(zip(_residuals_of(controlnet.config), residuals, strict=True))


def _controlnet_stand_in(module: Any, run: RunEngine) -> None:
    from diffusers.models.controlnets.controlnet_flux import FluxControlNetOutput

    def forward(hidden_states: Any, *, conditioning_scale: float = 1, return_dict: bool = True, **named: Any) -> Any:
        mode, modes = named.get("controlnet_mode"), module.config.num_mode
        if not modes:
            named.pop("controlnet_mode", None)  # With several ControlNets, diffusers gives each one a mode.
        if mode is not None and modes and not 0 <= int(mode.min()) <= int(mode.max()) < modes:
            raise KilnError(f"This ControlNet's modes are 0 to {modes - 1}. Give one of those as control_mode.")
        results = list(
            run({"hidden_states": hidden_states, "conditioning_scale": conditioning_scale, **named}).values()
        )
        lists = results[: module.config.num_layers] or None, results[module.config.num_layers :] or None
        return FluxControlNetOutput(*lists) if return_dict else lists

    module.forward = forward
    # The pipeline encodes the hint unless the ControlNet has this block.
    vars(module)["input_hint_block"] = None if module.input_hint_block is None else True


TRANSFORMER = Network(
    "flux_transformer",
    Architecture("FluxTransformer2DModel", "diffusers.models.transformers.transformer_flux"),
    signature,
    _denoise,
    denoiser.plain_call,
    examples={
        "timestep": examples.timesteps(1 / 1000),
        "img_ids": _example_positions,
        "txt_ids": examples.constant(0),
        "guidance": examples.constant(3.5),
    },
    stand_in=_stand_in,
    quantizing=denoiser.QUANTIZING,
)
CONTROLLED = TRANSFORMER._replace(
    name="flux_transformer_controlled",
    signature=_controlled_signature,
    forward=lambda transformer, **inputs: _denoise(transformer, **_as_arguments(inputs)),
    reference=lambda transformer, **inputs: denoiser.plain_call(transformer, **_as_arguments(inputs)),
)
CONTROLNET = Network(
    "flux_controlnet",
    Architecture("FluxControlNetModel", "diffusers.models.controlnets.controlnet_flux"),
    _controlnet_signature,
    lambda controlnet, **inputs: [each for kind in _denoise(controlnet, **inputs) for each in kind or ()],
    _plain_controlnet,
    examples={
        **TRANSFORMER.examples,
        "conditioning_scale": examples.constant(1),
        "controlnet_mode": examples.constant(0),
    },
    stand_in=_controlnet_stand_in,
    quantizing=denoiser.QUANTIZING,
)

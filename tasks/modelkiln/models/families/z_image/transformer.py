"""Declares Z-Image's denoiser. diffusers gives it lists of unequal tensors, and a graph takes one padded batch."""

from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import examples
from modelkiln.models.call import RunEngine, Tensors, answering, whole_forward
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Signature, pixel_step
from modelkiln.models.networks import autoencoder_kl, denoiser, text
from modelkiln.models.spec import Architecture, Config, Model, ModuleSpec, Network

_PATCH, _PATCH_KEY = 2, "2-1"
_MULTIPLE = 32
"""The model fills a picture's tokens, and a prompt's, up to a multiple of this with a learned token."""


def _signature(config: Config, model: Model) -> Signature:
    if config["siglip_feat_dim"] is not None:
        raise KilnError("it is Z-Image Omni, which is not supported. Use Z-Image or Z-Image-Turbo.")
    if (_PATCH, 1) not in zip(config["all_patch_size"], config["all_f_patch_size"], strict=True):
        raise KilnError("it has no layers for patches of 2×2, which its pipeline uses. Restore its config.json.")
    factor = autoencoder_kl.latent_factor(model)
    inputs = (
        Input("x", (BATCH, config["in_channels"], 1, *autoencoder_kl.latents(factor))),
        Input("t", (BATCH,), "float32"),
        Input("cap_feats", (BATCH, SEQUENCE, config["cap_feat_dim"])),
        Input("cap_lengths", (BATCH,), "int32"),
    )
    step = factor * _PATCH
    return Signature(inputs, ("out_x",), pixel_step(step, most=step * min(config["axes_lens"][1:])))


def _rounded_up(count: Any) -> Any:
    return (count + (_MULTIPLE - 1)) // _MULTIPLE * _MULTIPLE


def _filled(tokens: Any, real: Any, filler: Any) -> tuple[Any, Any]:
    """Returns the tokens with all but the `real` first ones replaced, up to a multiple, and each token's index."""
    import torch

    indices = torch.arange(_rounded_up(count := tokens.shape[1]))
    # Joining the filling on would take a tensor of no size where none is needed, which the compilers refuse.
    longer = tokens.index_select(1, torch.where(indices < count, indices, 0))
    return torch.where((indices < real)[..., None], longer, filler), indices


@whole_forward
def _one_padded_batch(model: Any, x: Any, t: Any, cap_feats: Any, cap_lengths: Any) -> list[Any]:
    """Masks each prompt by its length. diffusers loops over lists in Python, which would fix the batch and sizes."""
    import torch

    batch, channels, _, height, width = x.shape
    rows, columns = height // _PATCH, width // _PATCH
    time, real = model.t_embedder(t * model.t_scale).to(x.dtype), rows * columns
    patches = x.reshape(batch, channels, rows, _PATCH, columns, _PATCH).permute(0, 2, 4, 3, 5, 1)
    patches = patches.reshape(batch, real, _PATCH * _PATCH * channels)
    image, indices = _filled(model.all_x_embedder[_PATCH_KEY](patches), real, model.x_pad_token)
    prompt, words = _filled(model.cap_embedder(cap_feats), cap_lengths[:, None], model.cap_pad_token)

    # A picture lies just after its own prompt along the first axis, and its filling at the origin.
    ends, row = _rounded_up(cap_lengths)[:, None], indices // columns
    zeros = torch.zeros_like(ends)
    of_image = [torch.where(indices < real, axis + zeros, 0) for axis in (ends + 1, row, indices - row * columns)]
    of_prompt = [words + 1 + zeros, words * zeros, words * zeros]
    of_both = [torch.cat(pair, 1) for pair in zip(of_image, of_prompt, strict=True)]
    rope = [denoiser.rope(axes, model.axes_dims, model.rope_theta) for axes in (of_image, of_prompt, of_both)]
    in_prompt, in_image = words < ends, indices + zeros >= 0

    for layer in model.noise_refiner:
        image = layer(image, None, rope[0], time)
    for layer in model.context_refiner:
        prompt = layer(prompt, in_prompt, rope[1])
    both, in_both = torch.cat([image, prompt], 1), torch.cat([in_image, in_prompt], 1)
    for layer in model.layers:
        both = layer(both, in_both, rope[2], time)
    patches = model.all_final_layer[_PATCH_KEY](both[:, :real], c=time)
    pixels = patches.reshape(batch, rows, columns, _PATCH, _PATCH, channels).permute(0, 5, 1, 3, 2, 4)
    return [pixels.reshape(batch, channels, 1, height, width)]


def _denoise(model: Any, x: Any, t: Any, cap_feats: Any, cap_lengths: Any) -> Tensors:
    import torch

    prompts = [prompt[:length] for prompt, length in zip(cap_feats, cap_lengths, strict=True)]
    return {"sample": torch.stack(model(list(x), t, prompts).sample)}


def _shrink(module: ModuleSpec) -> ModuleSpec:
    depths = {key: min(module.config[key], 2) for key in ("n_layers", "n_refiner_layers")}
    return module.with_config(dim=2 * sum(module.config["axes_dims"]), n_heads=2, n_kv_heads=2, **depths)


@answering
def _stand_in(module: Any, run: RunEngine, inputs: Tensors) -> Tensors:
    import torch

    lengths = [len(prompt) for prompt in inputs["cap_feats"]]
    length = text.fitting_length(run, "cap_feats", max(lengths))
    prompts = torch.cat([text.with_length(prompt[None], length) for prompt in inputs["cap_feats"]])
    results = run(inputs | {"x": torch.stack(inputs["x"]), "cap_feats": prompts, "cap_lengths": lengths})
    return {"out_x": list(results["out_x"])}


TRANSFORMER = Network(
    "z_image_transformer",
    Architecture("ZImageTransformer2DModel", "diffusers.models.transformers.transformer_z_image"),
    _signature,
    denoiser.CALL._replace(method=_denoise, results={"sample": "out_x"}),
    (_one_padded_batch,),
    _shrink,
    examples={
        "t": examples.timesteps(1 / 1000),
        "cap_lengths": lambda random, shape, _, sizes: examples.masks(random, [*shape, sizes[SEQUENCE.name]]).sum(1),
    },
    stand_in=_stand_in,
    quantizing=denoiser.QUANTIZING,
)

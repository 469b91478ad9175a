"""Declares Qwen-Image's denoiser. Its `img_shapes`, a list in diffusers, is a tensor with a row for each picture."""

from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import examples, references
from modelkiln.models.call import RunEngine, Tensors, answering, whole_forward
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Signature, Sizes
from modelkiln.models.networks import denoiser, text
from modelkiln.models.spec import Architecture, Config, Model, Network

_SIDE = 16
_MASK = "encoder_hidden_states_mask"


def _require_zero_time(config: Config, model: Model) -> None:
    """Refuses to guess which of the Edit models a single file holds. A base that is one of them may say."""
    if not (file := model.provenance("transformer")) or "zero_cond_t" in file.stated:
        return
    is_of_base = file.has_base and (config["zero_cond_t"] or "processor" in model.index)
    if not is_of_base or file.says("2509" if config["zero_cond_t"] else "2511"):
        raise KilnError(
            "nothing in it says whether its references get a timestep of 0. Set zero_cond_t to true for "
            "Qwen-Image-Edit-2511 and what was trained from it, or to false for the earlier Edit models."
        )


def _signature(config: Config, model: Model) -> Signature:
    if references.are_taken(model):
        _require_zero_time(config, model)
    if unknown := [key for key in ("guidance_embeds", "use_additional_t_cond", "use_layer3d_rope") if config[key]]:
        raise KilnError(
            f"its config sets {unknown[0]}, which is not supported. Use Qwen-Image or one of its Edit models."
        )
    tokens, limits = references.image_tokens(model, _SIDE)
    pictures = (references.COUNT + 1).named("pictures") if references.are_taken(model) else 1
    inputs = (
        Input("hidden_states", (BATCH, tokens, config["in_channels"])),
        Input("encoder_hidden_states", (BATCH, SEQUENCE, config["joint_attention_dim"])),
        Input(_MASK, (BATCH, SEQUENCE), "int32"),
        Input("timestep", (BATCH,), "float32"),
        Input("img_shapes", (pictures, 3), "int32"),
    )
    return Signature(inputs, ("out_hidden_states",), limits)


def _positions(img_shapes: Any, count: Any) -> tuple[Any, list[Any]]:
    """Returns the picture that each token is of, and its frame, row and column. Those two count from the middle."""
    import torch

    tokens, order = torch.arange(count), torch.arange(img_shapes.shape[0])
    frames, heights, widths = img_shapes.long().unbind(1)
    starts = torch.where(order[None] < order[:, None], frames * heights * widths, 0).sum(1)
    picture = (tokens[:, None] >= starts).sum(1) - 1
    start, height, width = (values.index_select(0, picture) for values in (starts, heights, widths))
    line = (tokens - start) // width
    frame = line // height
    return picture, [
        frame + picture,
        line - frame * height - (height + 1) // 2,
        tokens - start - line * width - (width + 1) // 2,
    ]


@whole_forward
def _picture_shapes_as_a_tensor(
    model: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    encoder_hidden_states_mask: Any,
    timestep: Any,
    img_shapes: Any,
) -> list[Any]:
    """Computes positions in the graph. diffusers does so in Python, from a list, which would fix the sizes."""
    import torch

    picture, of_image = _positions(img_shapes, hidden_states.shape[1])
    of_prompt = [torch.arange(encoder_hidden_states.shape[1]) + img_shapes[:, 1:].amax((0, 1)) // 2] * 3
    rope = [denoiser.rope(axes, model.pos_embed.axes_dim, model.pos_embed.theta) for axes in (of_image, of_prompt)]
    image, prompt = model.img_in(hidden_states), model.txt_in(model.txt_norm(encoder_hidden_states))
    # With `zero_cond_t`, the references are modulated as if they had no noise.
    time = model.time_text_embed(torch.cat([timestep, timestep * 0]) if model.zero_cond_t else timestep, image)
    is_reference = (picture > 0).int()[None] if model.zero_cond_t else None
    mask = encoder_hidden_states_mask.bool()
    for block in model.transformer_blocks:
        prompt, image = block(image, prompt, mask, time, rope, modulate_index=is_reference)
    return [model.proj_out(model.norm_out(image, time[: timestep.shape[0]] if model.zero_cond_t else time))]


def _denoise(model: Any, img_shapes: Any, **inputs: Any) -> Any:
    shapes = [[tuple(row) for row in img_shapes.tolist()]] * len(inputs["timestep"])
    return model(img_shapes=shapes, **inputs)


def _example_shapes(_: Any, shape: list[int], __: Config, sizes: Sizes) -> Any:
    sides = [("height", "width"), *[[side.name for side in references.SIDES]] * (shape[0] - 1)]
    return [[1, sizes[height] // _SIDE, sizes[width] // _SIDE] for height, width in sides]


@answering
def _stand_in(module: Any, run: RunEngine, inputs: Tensors) -> Tensors:
    prompt, (shapes, *others) = inputs["encoder_hidden_states"], inputs["img_shapes"]
    if any(other != shapes for other in others):
        raise KilnError("The pictures of one batch must have the same sizes. Draw them one at a time.")
    mask = prompt.new_ones(prompt.shape[:2]) if inputs.get(_MASK) is None else inputs[_MASK]
    length = text.fitting_length(run, _MASK, prompt.shape[1])
    padded = {"encoder_hidden_states": text.with_length(prompt, length), _MASK: text.with_length(mask, length)}
    return run(inputs | padded | {"img_shapes": shapes if isinstance(shapes, list) else [shapes]})


TRANSFORMER = Network(
    "qwen_image_transformer",
    Architecture("QwenImageTransformer2DModel", "diffusers.models.transformers.transformer_qwenimage"),
    _signature,
    denoiser.CALL._replace(method=_denoise),
    (_picture_shapes_as_a_tensor,),
    lambda module: module.with_config(num_attention_heads=2, num_layers=2),
    examples={"timestep": examples.timesteps(1 / 1000), _MASK: examples.masks, "img_shapes": _example_shapes},
    stand_in=_stand_in,
    quantizing=denoiser.sparing_outer_blocks("transformer_blocks", 2),
)

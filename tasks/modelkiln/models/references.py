"""Declares the sizes of the pictures that an editing model is shown. Their tokens follow those of its own picture."""

from collections.abc import Callable

from modelkiln.errors import KilnError
from modelkiln.models import pictures
from modelkiln.models.dims import HEIGHT, WIDTH, Axis, Dim, Limit, pixel_step
from modelkiln.models.spec import Model, Sampling
from modelkiln.models.tasks import EDIT, FROM_TEXT, INPAINT, from_picture, paints
from modelkiln.util.values import Range

COUNT = Axis("references", "r", lowest=0)
SIDES = Axis("reference_height", "rh"), Axis("reference_width", "rw")
AXES = (COUNT, *SIDES)
AREA = 1024 * 1024
"""The pipelines scale a reference to about this many pixels."""


def given_count(model: Model) -> Range | None:
    return model.given_size("transformer", COUNT.name)


def default_sizes(model: Model, scaled: Callable[[int, int], tuple[int, int]]) -> dict[str, int | Range]:
    """Returns the sizes that fit the model's `image`. `scaled` gives the height and width that its pipeline uses."""
    sizes = [scaled(*pictures.size_of(path)) for path in model.sample.image or ()] or [(1024, 1024)]
    sides = {
        side.name: Range(min(lengths), lengths[0], max(lengths))
        for side, lengths in zip(SIDES, zip(*sizes, strict=True), strict=True)
    }
    if paints(model):
        sides |= {drawn.name: sides[side.name] for drawn, side in zip((HEIGHT, WIDTH), SIDES, strict=True)}
    return {COUNT.name: len(sizes), **sides}


def inpainting(plain: Sampling, pipeline: str, model: Model) -> Sampling:
    """Returns a pipeline whose picture is its own reference, and which draws at the size that it gives that."""
    sizes = model.spec("transformer").sizes
    for drawn, side in zip((HEIGHT, WIDTH), SIDES, strict=True):
        if not sizes[side.name].min <= plain.arguments[drawn.name] <= sizes[side.name].max:
            raise KilnError(
                f"{pipeline} draws at its picture's size, and {drawn.name} is {sizes[drawn.name]} where {side.name} "
                f"is {sizes[side.name]}. Make them equal."
            )
    return from_picture(plain, pipeline, INPAINT, model)


def are_taken(model: Model) -> bool:
    """Says whether the model's denoiser is built to take reference pictures."""
    return model.has_axis(COUNT.name)


def tasks(model: Model) -> tuple[str, ...]:
    """Returns the tasks of a denoiser that takes references. It draws from text alone only if it can do with none."""
    return (EDIT,) if model.spec("transformer").sizes[COUNT.name].min else (FROM_TEXT, EDIT)


def encoded_sides(model: Model) -> tuple[Axis, Axis]:
    """Returns the height and the width of the pictures that the model's VAE encodes."""
    return SIDES if are_taken(model) else (HEIGHT, WIDTH)


def image_tokens(model: Model, side: int) -> tuple[Dim, dict[str, Limit]]:
    """Returns the number of tokens in all pictures together, each of so many pixels a side, and the sizes' limits."""
    tokens, limits = (HEIGHT // side) * (WIDTH // side), pixel_step(side)
    if are_taken(model):
        tokens += COUNT * (SIDES[0] // side) * (SIDES[1] // side)
        limits |= pixel_step(side, SIDES)
    return tokens.named("image_tokens"), limits

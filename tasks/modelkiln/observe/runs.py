"""Calls a pipeline as the settings say, and again with other prompts and sizes to see what varies."""

import math
import traceback
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import torch
from PIL import Image

from modelkiln.errors import KilnError, suggest
from modelkiln.models.any_pipeline import ARGUMENTS, FRAMES, PICTURES, PRODUCTS
from modelkiln.models.dims import SEQUENCE, SIDES
from modelkiln.observe import ObserveRequest
from modelkiln.observe.sightings import Run, Watched
from modelkiln.observe.valueless import Valueless, WithoutNoise
from modelkiln.runtime.any_pipeline import parameters_of, products_of
from modelkiln.util.values import Range
from modelkiln.util.wording import one_line, quoted

_USUAL_PROMPT = "a lighthouse at dawn"
_LONG = ["cat " * count for count in (2048, 256, 32)]
# These are prompts, each with a negative one. The first of each list that the pipeline takes is used.
_PROMPTS: Mapping[str, Sequence[tuple[str, str | None]]] = {
    "usual": [(_USUAL_PROMPT, None)],
    "short": [*product(["", "a"], [_LONG[0], None])],
    "long": [*product(_LONG, ["a", None])],
}
# These count steps of at most 64 pixels and of 8 frames. No two sides or products are equal, and none is 1.
_PROBES = (
    {"height": 2, "width": 3, FRAMES: 1},
    {"height": 3, "width": 5, FRAMES: 2},
    {"height": 4, "width": 2, FRAMES: 3},
)
_LARGEST_STEP, _FRAME_STEP = 64, 8
_USUAL_SIDE = 512
Size = Mapping[str, int]


class Runs:
    def __init__(self, pipeline: Any, request: ObserveRequest, networks: Sequence[Watched]) -> None:
        self._pipeline, self._request, self._networks = pipeline, request, networks
        self._name, self.parameters = type(pipeline).__name__, parameters_of(pipeline)
        self.defaults = dict(request.call)
        """Every call gets these arguments."""
        # `sample` refuses a picture that the pipeline does not take.
        self.pictures = {name: sizes for name, sizes in request.pictures.items() if name in self.parameters}
        self.products: dict[str, Any] = {}
        self.variants = [{axis: variant[axis] for axis in filter(self._takes, variant)} for variant in request.sizes]
        self._output_types: Sequence[str | None] = ["pt", "np"] if "output_type" in self.parameters else [None]
        if request.sequence_length and self._takes(SEQUENCE.name):
            self.defaults[ARGUMENTS[SEQUENCE.name]] = request.sequence_length
        for name in request.call:
            if name not in self.parameters:
                hint = suggest(name, self.parameters, otherwise=()) or "Remove it."
                raise KilnError(f"[call] has {quoted(name)}, which is no argument of {self._name}. {hint}")

    def _takes(self, axis: str) -> bool:
        name = ARGUMENTS.get(axis, axis)
        is_taken = name in self.parameters or (axis in SIDES and PICTURES["image"] in self.parameters)
        if not is_taken and axis in self._request.must_apply:
            raise KilnError(f"{axis} can have no effect on {self._name}, which has no argument {name}. Remove it.")
        return is_taken

    def _arguments(self, size: Size, prompt: str | list[str], is_probe: bool) -> dict[str, Any]:
        given: dict[str, Any] = {ARGUMENTS.get(axis, axis): value for axis, value in size.items()} | {"prompt": prompt}
        given |= {"output_type": self._output_types[0], "generator": torch.Generator().manual_seed(0)}
        for name, sizes in self.pictures.items():
            # A pipeline that takes no size draws at its picture's.
            is_scaled = size.keys() >= set(SIDES) and (is_probe or not sizes or "height" not in self.parameters)
            own = sizes or [(_USUAL_SIDE, _USUAL_SIDE)]
            shapes = [(size["width"], size["height"]) if is_scaled else (width, height) for height, width in own]
            pictures = [Image.new("RGB", shape, "white") for shape in shapes]
            given[name] = pictures if len(pictures) > 1 else pictures[0]
        return {name: value for name, value in (self.defaults | given).items() if name in self.parameters}

    def _call(self, run: Run, size: Size, prompt: str, negative: str | None = None) -> dict[str, Any]:
        arguments = self._arguments(size, [prompt] * 2 if run.is_batch else prompt, run.variant is None)
        if negative and "negative_prompt" in self.parameters:
            arguments["negative_prompt"] = negative
        for network in self._networks:
            network.run = run
            network.forget(run)
        try:
            with torch.no_grad(), WithoutNoise():
                products = products_of(self._pipeline(**arguments))
            for made in products.values():
                if isinstance(made, Valueless) and made.on_use:
                    made.on_use()
            return products
        except BaseException:
            for network in self._networks:
                network.forget(run)
            raise

    def _failure(self, size: Size, error: Exception) -> KilnError:
        traceback.print_exception(error)
        at = "".join(f"{', ' if index else ' at '}{axis} = {value}" for index, (axis, value) in enumerate(size.items()))
        return KilnError(
            f"{self._name} fails when it is called{at}: {type(error).__name__}: {one_line(error)}. Choose sizes that "
            "it takes, or give the arguments that it needs in a [call] table."
        )

    def _first(self, size: Size) -> None:
        """Makes the first call that works. A pipeline that is given no picture may turn out to need some."""
        absent = [name for name in PICTURES.values() if name in self.parameters and name not in self.pictures]
        more = [[], *([name] for name in absent), *([absent[:2]] if absent[1:] else [])]
        given, output_types, failures = dict(self.pictures), list(self._output_types), []
        for names in more:
            for output_type in output_types:
                self.pictures, self._output_types = given | dict.fromkeys(names, ()), [output_type]
                try:
                    self.products = self._call(Run(0), size, _USUAL_PROMPT)
                    return
                except (KilnError, MemoryError):
                    raise
                except Exception as error:
                    failures.append(error)
        raise self._failure(size, failures[0]) from failures[0]

    def _drawn_size(self) -> dict[str, int]:
        """Returns the sizes that the pipeline has chosen, where it could be given others."""
        shown = next((self.products[name] for name in PRODUCTS[:2] if name in self.products), None)
        sides = getattr(shown, "shape", ())[-2:] if self._output_types == ["pt"] else getattr(shown, "shape", ())[-3:-1]
        found = dict(zip(SIDES, sides, strict=False)) if "height" in self.parameters else {}
        for axis in (*SIDES, FRAMES):
            if isinstance(default := self.parameters.get(ARGUMENTS.get(axis, axis)), int):
                found[axis] = default
        return found

    def _try(self, run: Run, size: Size, must_work: bool = False) -> None:
        for prompts in _PROMPTS[run.prompt]:
            try:
                self._call(run, size, *prompts)
                return
            except MemoryError:
                raise
            except Exception as error:
                print(f"{run} at {size} fails with {type(error).__name__}: {one_line(error)}")
                failure = error
        if must_work:
            raise failure if isinstance(failure, KilnError) else self._failure(size, failure)

    def _probes(self) -> list[Size]:
        sizes = [(axis, value) for variant in self.variants for axis, size in variant.items() for value in size]
        step = math.gcd(_LARGEST_STEP, *(value for axis, value in sizes if axis in SIDES))
        # Video models take a multiple of their step, or one frame more.
        offset = next((value % _FRAME_STEP for axis, value in sizes if axis == FRAMES), 0)
        return [
            {
                axis: probe[axis] * _FRAME_STEP + offset if axis == FRAMES else probe[axis] * step
                for axis in self.variants[0]
            }
            for probe in (_PROBES if self.variants[0] else ())
        ]

    def make_all(self) -> None:
        def corner(variant: Mapping[str, Range], name: str) -> Size:
            return {axis: getattr(size, name) for axis, size in variant.items()}

        self._first(corner(self.variants[0], "opt"))
        chosen = {axis: Range.fixed(value) for axis, value in self._drawn_size().items()}
        self.variants = [chosen | variant for variant in self.variants]
        others = ("short", "long") if "prompt" in self.parameters else ()
        for index, variant in enumerate(self.variants):
            self._try(Run(index), corner(variant, "opt"), must_work=True)
            for prompt in others:
                self._try(Run(index, prompt=prompt), corner(variant, "opt"))
            for name, prompt in (("min", "short"), ("max", "long")):
                if corner(variant, name) != corner(variant, "opt"):
                    self._try(Run(index, name), corner(variant, name), must_work=True)
                    if others:
                        self._try(Run(index, name, prompt), corner(variant, name))
        if others:
            self._try(Run(0, is_batch=True), corner(self.variants[0], "opt"))
        for number, size in enumerate(self._probes()):
            self._try(Run(None, f"probe {number}"), size)

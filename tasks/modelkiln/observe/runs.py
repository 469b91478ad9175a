"""Calls a pipeline as the settings say, and again with other prompts and sizes to see what varies."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from PIL import Image

from modelkiln.errors import KilnError, PromptTooLong, suggest
from modelkiln.models.any_pipeline import ARGUMENTS, FRAMES, PICTURES, PRODUCTS
from modelkiln.models.dims import SEQUENCE, SIDES
from modelkiln.models.observed_families import Running
from modelkiln.observe import ObserveRequest
from modelkiln.observe.sightings import Run, Watched
from modelkiln.observe.valueless import WithoutNoise, note_use
from modelkiln.runtime.any_pipeline import parameters_of, products_of
from modelkiln.util.values import Range
from modelkiln.util.wording import one_line, quoted

_USUAL_PROMPT = "a lighthouse at dawn"
_LONG_WORDS = (2048, 256, 32)
_LONG = ["cat " * count for count in _LONG_WORDS]
# These count steps of at most 64 pixels and of 8 frames. No two sides or products are equal, and none is 1.
_PROBES = (
    {"height": 2, "width": 3, FRAMES: 1},
    {"height": 3, "width": 5, FRAMES: 2},
    {"height": 4, "width": 2, FRAMES: 3},
)
_LARGEST_STEP, _FRAME_STEP = 64, 8
_USUAL_SIDE, _USUAL_TOKENS = 512, 1024
Size = Mapping[str, int]


def sequence_length_of(request: ObserveRequest, running: Running) -> int:
    """Returns the most tokens that a family's fronts take."""
    return (
        request.call.get(ARGUMENTS[SEQUENCE.name])
        or request.sequence_length
        or running.sequence_length
        or _USUAL_TOKENS
    )


class Runs:
    def __init__(
        self,
        pipeline: Any,
        request: ObserveRequest,
        networks: Sequence[Watched],
        running: Running,
        draw: Callable[..., Any],
    ) -> None:
        self._pipeline, self._request, self._networks = pipeline, request, networks
        self._running, self._draw, self._long = running, draw, _LONG
        self._name, self.parameters = type(pipeline).__name__, parameters_of(pipeline)
        self.defaults = {**running.defaults, **request.call}
        """Every call gets these arguments."""
        # `sample` refuses a picture that the pipeline does not take.
        self.pictures = {name: sizes for name, sizes in request.pictures.items() if name in self.parameters}
        self.products: dict[str, Any] = {}
        usual = {axis: Range.fixed(size) for axis, size in running.sizes.items()}
        variants = ({**usual, **variant} for variant in request.sizes)
        self.variants = [{axis: variant[axis] for axis in filter(self._takes, variant)} for variant in variants]
        self._output_types: Sequence[str | None] = ["pt", "np"] if "output_type" in self.parameters else [None]
        length = request.sequence_length or running.sequence_length
        # Fronts apply the length themselves.
        if length and (
            ARGUMENTS[SEQUENCE.name] in self.parameters or (not request.family and self._takes(SEQUENCE.name))
        ):
            self.defaults[ARGUMENTS[SEQUENCE.name]] = length
            if length > _LONG_WORDS[0]:
                self._long = ["cat " * length, *_LONG]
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
        given |= self._running.probing if is_probe else {}
        return {name: value for name, value in (self.defaults | given).items() if name in self.parameters}

    def _prompts(self, kind: str) -> Iterable[tuple[str, str | None]]:
        """Returns prompts, each with a negative one. The first that the pipeline takes is used."""
        if kind == "short":
            return product(["", "a"], [self._long[0], None])
        return product(self._long, ["a", None]) if kind == "long" else [(_USUAL_PROMPT, None)]

    def _fit_long_prompt(self, size: Size) -> None:
        """Finds the longest prompt that fronts take, where they and not a tokenizer set the limit."""
        holder = getattr(self._pipeline, "tokenizer", None) or self._pipeline.processor
        # Each of these is one token, whatever stands beside it.
        token, count = getattr(holder, "tokenizer", holder).pad_token, sequence_length_of(self._request, self._running)
        try:
            self._call(Run(0, prompt="long"), size, token * count)
        except PromptTooLong as refusal:
            count -= refusal.excess
        except (KilnError, MemoryError):
            raise
        except Exception as error:
            raise self._failure(size, error) from error
        self._long = [token * count]

    def _call(self, run: Run, size: Size, prompt: str, negative: str | None = None) -> dict[str, Any]:
        arguments = self._arguments(size, [prompt] * 2 if run.is_batch else prompt, run.variant is None)
        if negative and "negative_prompt" in self.parameters:
            arguments["negative_prompt"] = negative
        for network in self._networks:
            network.run = run
            network.forget(run)
        try:
            with torch.no_grad(), WithoutNoise():
                products = products_of(self._draw(**arguments))
            for made in products.values():
                note_use(made)
            return products
        except BaseException:
            for network in self._networks:
                network.forget(run)
            raise

    def _failure(self, size: Size, error: Exception) -> KilnError:
        traceback.print_exception(error)
        sizes = ", ".join(f"{axis} = {value}" for axis, value in size.items())
        at = f" at {sizes}" if sizes else ""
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
        for prompts in self._prompts(run.prompt):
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
        frames = self._running.probe_frames or [probe[FRAMES] * _FRAME_STEP + offset for probe in _PROBES]
        return [
            {axis: count if axis == FRAMES else probe[axis] * step for axis in self.variants[0]}
            for probe, count in zip(_PROBES, frames, strict=True)
            if self.variants[0]
        ]

    def make_all(self) -> None:
        def corner(variant: Mapping[str, Range], name: str) -> Size:
            return {axis: getattr(size, name) for axis, size in variant.items()}

        self._first(corner(self.variants[0], "opt"))
        chosen = {axis: Range.fixed(value) for axis, value in self._drawn_size().items()}
        self.variants = [chosen | variant for variant in self.variants]
        if self._request.family and ARGUMENTS[SEQUENCE.name] not in self.parameters:
            self._fit_long_prompt(corner(self.variants[0], "opt"))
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
        config = {key: value for key, value in self._running.probing.items() if key not in self.parameters}
        self._pipeline.register_to_config(**config)
        for number, size in enumerate(self._probes()):
            self._try(Run(None, f"probe {number}"), size)

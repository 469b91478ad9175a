"""Describes how a component's tensors are made, as an ordered list of steps from which one key derives."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from modelkiln.errors import KilnError
from modelkiln.models.spec import Architecture
from modelkiln.sources.parts import Contents, Part
from modelkiln.store import answers, code, digests, memo
from modelkiln.util import progress
from modelkiln.util.wildcards import matching
from modelkiln.weights import operations
from modelkiln.weights.expression import Tensor
from modelkiln.weights.formats.index import readers_version
from modelkiln.weights.loras import Lora
from modelkiln.weights.summary import Summary, Tensors, summarize

_CODE = (
    *("sources/parts.py", "weights/coded.py", "weights/dithering.py", "weights/operations.py", "weights/summary.py"),
    *("quantize/layout.py", "quantize/schemes/*.py"),
)
_NOTHING = Contents({})


class WeightStep(Protocol):
    """Makes other expressions of a component's tensors. It is a named tuple of all that its result depends on.

    A field is JSON data, the path of a file that the step reads, or an object with a `key()` and perhaps `files`.
    """

    def apply(self, contents: Contents) -> Contents: ...


class Recipe:
    def __init__(self, *steps: WeightStep) -> None:
        self.steps = steps

    def then(self, *steps: WeightStep) -> "Recipe":
        return Recipe(*self.steps, *steps)

    def apply(self, contents: Contents = _NOTHING) -> Contents:
        for step in self.steps:
            contents = step.apply(contents)
        return contents

    def key(self) -> tuple[str, list[Path]]:
        """Returns a digest of the steps' fields and of the code that defines them, and the files that they read."""
        files: list[Path] = []

        def plain(field: Any) -> object:
            if callable(field):  # It is a step's class, or a function that an architecture names.
                return [field.__qualname__, code.digest(Path(inspect.getfile(field)))]
            files.extend([field] if isinstance(field, Path) else getattr(field, "files", ()))
            return None if isinstance(field, Path) else field.key()

        steps = [(type(step), step) for step in self.steps]
        text = json.dumps([steps, code.digest(*_CODE), readers_version()], default=plain, sort_keys=True)
        return digests.of_bytes(text.encode()), files

    def tensors(self) -> Tensors:
        """Returns what the recipe makes of the files as they are on the disk at this moment."""
        key, (first, *others) = self.key()
        # A build with nothing to do needs only the summary, and would spend most of its time listing tensors.
        summary = memo.remembered(first, "summary", lambda _: summarize(self.apply().named), others, version=key)
        return Tensors(lambda: self.apply().named, Summary(*summary))


class Read(NamedTuple):
    """Starts with a part's stored tensors, by the names that its module gives them."""

    part: Part
    architecture: Architecture

    def apply(self, contents: Contents = _NOTHING) -> Contents:
        return self.part.contents(self.architecture)


class Attach(NamedTuple):
    """Adds the tensors of a part that is the module's attribute of this name."""

    name: str
    other: Read

    def apply(self, contents: Contents) -> Contents:
        def inside(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {f"{self.name}.{name}": tensor for name, tensor in tensors.items()}

        named, unnamed, safe_to_ignore = self.other.apply()
        patterns = [*contents.safe_to_ignore, *(f"{self.name}.{pattern}" for pattern in safe_to_ignore)]
        return Contents({**contents.named, **inside(named)}, {**contents.unnamed, **inside(unnamed)}, patterns)


class AddBase(NamedTuple):
    """Completes a part that is stored as its difference from another, its base."""

    location: str
    name: str
    base_name: str
    base: Read

    def apply(self, contents: Contents) -> Contents:
        ours, theirs = contents.named, self.base.apply().named
        shared = [name for name in ours if name in theirs]
        if misfit := next((name for name in shared if list(ours[name].shape) != list(theirs[name].shape)), None):
            raise KilnError(
                f"{self.location} holds its difference from a {self.base_name} whose {misfit} has another shape than "
                f"this model's. Use the whole {self.name}, or the kind of {self.base_name} that it was made from."
            )
        return contents.updated({name: operations.added(ours[name], theirs[name]) for name in shared})


class MendIdle(NamedTuple):
    """Puts zeros for the NaNs that merging models leaves in weights on which no picture depends."""

    location: str
    patterns: Sequence[str]

    def apply(self, contents: Contents) -> Contents:
        idle = {name: contents.named[name] for pattern in self.patterns for name in matching(contents.named, pattern)}
        key = digests.of_json(["not finite", {name: tensor.digest for name, tensor in idle.items()}])
        if (broken := answers.recall(key)) is None:
            from modelkiln.weights.arrange import is_finite  # It imports NumPy, which most plans are spared.

            answers.keep(key, broken := [name for name, tensor in idle.items() if not is_finite(tensor)])
        if broken:
            progress.warn_once(
                f"{broken[0]} in {self.location} is not finite. No pipeline reads that layer, so the engine has zeros "
                "for such values. In your own program, do not read the outputs that come after that layer."
            )
        return contents.updated({name: operations.finite(idle[name]) for name in broken})


class MergeLoras(NamedTuple):
    loras: Sequence[Lora]
    part: str
    ignored: Sequence[str] = ()
    """Keys that match these patterns may go unused."""

    def changed(self, original: Contents) -> dict[str, Tensor]:
        """Returns each tensor that the LoRAs change."""
        changed: dict[str, Tensor] = {}
        for lora in self.loras:
            fellows = (other for other in self.loras if other.settings == lora.settings)
            if lora.settings.text_scale is not None and not any(fellow.changes_text() for fellow in fellows):
                raise KilnError(
                    f"text_scale can have no effect on {lora.location}, which changes only the denoiser. Remove it."
                )
            changed |= lora.merged(self.part, original, {**original.named, **changed}, self.ignored)
        return changed

    def apply(self, contents: Contents) -> Contents:
        return contents.updated(self.changed(contents))

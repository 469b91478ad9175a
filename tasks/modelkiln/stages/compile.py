"""compile: an engine for one backend, device and set of sizes."""

from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.backends.base import Backend, Target
from modelkiln.errors import KilnError
from modelkiln.stages.exported import Exported, Shapes
from modelkiln.stages.optimize import Optimize
from modelkiln.stages.step import Say, Step
from modelkiln.store import digests, folders, memo, slots
from modelkiln.store.layout import OPTIMIZED_GRAPH
from modelkiln.store.manifest import Inputs

_LETTERS = {"batch": "b", "height": "h", "width": "w", "sequence_length": "l"}
_BASE_MEMORY = 500_000_000


class Compile(Step):
    stage = "compile"

    def __init__(self, folder: Path, export: Exported, optimize: Optimize, backend: Backend, asked: str) -> None:
        self.build, self.precision = export.build, export.precision
        self.export, self.optimize, self.backend = export, optimize, backend
        self._refusal: KilnError | None = None
        try:
            self.target = backend.target(asked)
        except KilnError as error:
            self.target, self._refusal = Target("unavailable"), error
        self.sizes = export.sizes if backend.sized else {}
        self.options = {name: getattr(self.build, name) for name in backend.options}
        words = ["model", *(f"{_LETTERS[axis]}{size}" for axis, size in self.sizes.items()), self.precision]
        words += ["exh"] * bool(self.options.get("exhaustive_tune"))
        if backend.sized and export.shapes_setting:
            words.append(digests.of_json(export.shapes_setting)[:8])
        name = "_".join(filter(None, words)) + backend.suffix
        super().__init__(
            folder, backend.files(folder / f"{backend.name}-{self.target.name}" / name), [export, optimize]
        )

    def check(self) -> None:
        backend = self.backend
        backend.required_version()
        if self._refusal:
            raise self._refusal
        if self.precision and self.precision not in backend.precisions:
            raise KilnError(
                f"{backend.name} cannot run {self.precision} on {self.target.name}. "
                f"Build {' or '.join(backend.precisions)}, or choose another backend."
            )
        if self.build.exhaustive_tune and "exhaustive_tune" not in backend.options:
            raise KilnError(f"{backend.name} has no exhaustive_tune. Remove it, or choose another backend.")
        for axis, size in self.sizes.items():
            if size.least != size.most and not backend.has_profiles:
                raise KilnError(
                    f"{backend.name} builds an engine for one size, and {axis} is a range. Give one number."
                )

    def _check_ranges(self, shapes: Shapes) -> None:
        for name, (least, _, most) in shapes.items():
            if least != most and not self.backend.has_profiles:
                raise KilnError(f"{self.backend.name} builds an engine for one size, and {name} has a range. Give one.")

    def inputs(self) -> Inputs:
        # Keyed on what goes into weights.pb, not on that file, so an engine stays fresh without it.
        return {
            "weights": digests.of_json(self.export.inputs()),
            "graph": self.optimize.output_digest(OPTIMIZED_GRAPH),
            "backend": self.backend.name,
            "compiler version": self.backend.required_version(),
            "target": self.target.name,
            "GPU": self.target.gpu.model if self.target.gpu else None,
            **{axis: str(size) for axis, size in self.sizes.items()},
            "shapes": self.export.input_shapes() if self.backend.sized else {},
            **self.options,
            "recipe": installed.recipe(installed.source_file(type(self.backend).__module__)),
        }

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        self._check_ranges(inputs["shapes"])
        weight_bytes, gpu = self.export.size(), self.target.gpu
        folders.require_space(staging, weight_bytes, self.outputs[0].name)
        request = {
            "backend": self.backend.name,
            "graph": str(self.optimize.outputs[0]),
            "engine": self.outputs[0].name,
            "target": self.target.name,
            "shapes": inputs["shapes"],
            "options": self.options,
        }
        memory = _BASE_MEMORY + self.backend.memory_per_weight_byte * weight_bytes
        read = [memo.stamp(file) for file in self.sources()]
        with slots.gpu(gpu.identity if gpu else None, say):
            stats = self.work("compile", request, staging, memory, say, dict(gpu.selector) if gpu else None)
        if [memo.stamp(file) for file in self.sources()] != read:
            raise memo.ChangedWhileRead(f"The ONNX model in {self.folder}")
        return stats

"""compile: an engine for one backend, device and set of sizes."""

from pathlib import Path
from typing import Any

from modelkiln.backends import BACKENDS
from modelkiln.backends.base import Backend, Target
from modelkiln.config.settings import Build
from modelkiln.errors import KilnError
from modelkiln.stages.exported import Exported, Shapes
from modelkiln.stages.optimize import Optimize
from modelkiln.stages.step import NOT_BUILT, Say, Step
from modelkiln.store import digests, folders, manifest, slots
from modelkiln.store.layout import OPTIMIZED_GRAPH
from modelkiln.store.manifest import Inputs

_LETTERS = {"batch": "b", "height": "h", "width": "w", "sequence_length": "l"}
_BASE_MEMORY = 500_000_000
_DEFAULTS = {name: getattr(Build(), name) for backend in BACKENDS.values() for name in backend.options}


def model_inputs(export: Step, optimize: Step) -> Inputs:
    """What goes into weights.pb stands for that file, so an engine stays fresh without it."""
    return {"weights": digests.of_json(export.inputs()), "graph": optimize.output_digest(OPTIMIZED_GRAPH)}


class Compile(Step):
    stage = "compile"

    def __init__(
        self, folder: Path, precision: str | None, export: Exported, optimize: Optimize, backend: Backend, asked: str
    ) -> None:
        """`precision` is the graph's own, unless the compiler is to quantize it."""
        self.build, self.precision = export.build, precision
        self.export, self.optimize, self.backend = export, optimize, backend
        self._refusal: KilnError | None = None
        try:
            self.target = backend.target(asked)
        except KilnError as error:
            self.target, self._refusal = Target("unavailable"), error
        self.sizes = export.sizes if backend.sized else {}
        self.options = {name: getattr(self.build, name) for name in backend.options}
        if "quantize" in self.options:
            self.options["quantize"] = precision if precision != export.precision else False
        engine = folder / f"{backend.name}-{self.target.name}" / self._file_name()
        super().__init__(folder, backend.files(engine), [export, optimize])

    def _file_name(self) -> str:
        others = {name: value for name, value in self.options.items() if value != _DEFAULTS[name]}
        words = ["model", *(f"{_LETTERS[axis]}{size}" for axis, size in self.sizes.items()), self.precision]
        if others.pop("exhaustive_tune", False):
            words.append("exh")
        if self.backend.sized and self.export.shapes_setting:
            others["shapes"] = self.export.shapes_setting
        if others:
            words.append(digests.of_json(others)[:8])
        return "_".join(filter(None, words)) + self.backend.suffix

    @property
    def environment(self) -> dict[str, str]:
        return dict(self.target.gpu.selector) if self.target.gpu else {}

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
        for name, default in _DEFAULTS.items():
            if name not in backend.options and getattr(self.build, name) != default:
                others = " and ".join(other.name for other in BACKENDS.values() if name in other.options)
                raise KilnError(f"{backend.name} has no {name}. Remove it: it is a setting of {others}.")
        if self.build.quantize and not self.precision:
            raise KilnError("quantize needs a precision, and an ONNX source has only its own. Remove it.")
        backend.check(self.options)
        self._check_ranges({axis: [[corner] for corner in size] for axis, size in self.sizes.items()})

    def _check_ranges(self, shapes: Shapes) -> None:
        for name, (least, _, most) in shapes.items():
            if least != most and not self.backend.has_profiles:
                raise KilnError(f"{self.backend.name} builds an engine for one size, and {name} is a range. Give one.")

    def inputs(self) -> Inputs:
        return {
            **model_inputs(self.export, self.optimize),
            "backend": self.backend.name,
            "compiler version": self.backend.required_version(),
            "target": self.target.name,
            "GPU": self.target.gpu.model if self.target.gpu else None,
            **{axis: str(size) for axis, size in self.sizes.items()},
            "shapes": self.export.input_shapes() if self.backend.sized else {},
            **self.options,
            "recipe": self.backend.recipe(),
        }

    def last_record(self) -> manifest.Manifest | None:
        """Its own, or else the latest of the engines beside it, for its own device if there is one."""
        found = manifest.find(self.folder, self.stage, ["*/*"])
        own = self.manifest_path

        def likeness(path: Path) -> tuple[bool, bool, float]:
            return path == own, path.parent == own.parent, path.stat().st_mtime

        return max(found, key=lambda pair: likeness(pair[0]))[1] if found else None

    def why_unbuilt(self) -> str:
        """How it differs from the engine that was built last."""
        if (last := self.last_record()) is None:
            return NOT_BUILT
        asked: Inputs = {"backend": self.backend.name}
        if last.inputs.get("backend") == self.backend.name:
            asked = {"target": self.target.name, **{axis: str(size) for axis, size in self.sizes.items()}}
            asked |= self.options
        return manifest.difference({name: last.inputs.get(name) for name in asked}, asked) or NOT_BUILT

    def disk_needed(self) -> int:
        return last.size if (last := self.last_record()) else self.export.disk_needed()

    def _with_old_weights(self, inputs: Inputs) -> str | None:
        old = manifest.read(self.manifest_path)
        same = (
            old
            and old.inputs.get("weights") != inputs["weights"]
            and old.inputs | {"weights": inputs["weights"]} == inputs
        )
        return str(self.outputs[0]) if old and same and not old.damage(self.outputs[0].parent) else None

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        self._check_ranges(inputs["shapes"])
        weight_bytes, gpu = self.export.size(), self.target.gpu
        folders.require_space(staging, weight_bytes, self.outputs[0].name)
        request = {
            "backend": self.backend.name,
            "graph": str(self.optimize.outputs[0]),
            "engine": self.outputs[0].name,
            "target": self.target.name,
            "gpu": inputs["GPU"],
            "shapes": inputs["shapes"],
            "options": self.options,
            "with_old_weights": self._with_old_weights(inputs) if self.options.get("refit") else None,
        }
        memory = _BASE_MEMORY + self.backend.memory_per_weight_byte * weight_bytes
        interface = self.optimize.interface()
        with slots.gpu(gpu.identity if gpu else None, say):
            stats = self.work("compile", request, staging, memory, say, self.environment)
        if stats["note"]:
            say(stats["note"])
        return {**stats, "interface": interface}

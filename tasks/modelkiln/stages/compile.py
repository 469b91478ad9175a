"""compile: an engine for one backend, device and set of sizes."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from modelkiln.backends import BACKENDS
from modelkiln.backends.devices import Gpu
from modelkiln.backends.machines import HERE
from modelkiln.backends.placement import Placement, attempt
from modelkiln.cluster.nodes import Node
from modelkiln.config.settings import Build
from modelkiln.errors import KilnError
from modelkiln.progress import Say
from modelkiln.stages.exported import Exported, Shapes
from modelkiln.stages.optimize import Optimize
from modelkiln.stages.shared import Order, SharedStep
from modelkiln.stages.step import NOT_BUILT, Step
from modelkiln.store import digests, folders, manifest, slots
from modelkiln.store.layout import OPTIMIZED_GRAPH
from modelkiln.store.manifest import Inputs

_LETTERS = {"batch": "b", "height": "h", "width": "w", "sequence_length": "l"}
_BASE_MEMORY = 500_000_000
_DEFAULTS = {name: getattr(Build(), name) for backend in BACKENDS.values() for name in backend.options}


def model_inputs(export: Step, optimize: Step) -> Inputs:
    """What goes into weights.pb stands for that file, so an engine stays fresh without it."""
    return {"weights": digests.of_json(export.inputs()), "graph": optimize.output_digest(OPTIMIZED_GRAPH)}


class Compile(SharedStep):
    stage = "compile"
    is_engine = True

    def __init__(
        self,
        folder: Path,
        precision: str | None,
        export: Exported,
        optimize: Optimize,
        placement: Placement,
        honoured: Collection[str],
    ) -> None:
        """`precision` is the graph's own, unless the compiler is to quantize it.
        `honoured` are the options of all the task's backends, which may differ from target to target."""
        self.build, self.precision, self._honoured = export.build, precision, honoured
        self.export, self.optimize, self.placement = export, optimize, placement
        self.backend = backend = placement.backend
        self.target = placement.target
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
    def label(self) -> str:
        return self.outputs[0].parent.name

    @property
    def gpu(self) -> Gpu | None:
        """The one of this machine that the engine is built on."""
        return self.target.gpu if self.placement.machine is HERE else None

    @property
    def environment(self) -> dict[str, str]:
        return dict(self.gpu.selector) if self.gpu else {}

    def check(self) -> None:
        backend = self.backend
        if self.placement.refusal:
            raise self.placement.refusal
        if self.precision and self.precision not in backend.precisions:
            raise KilnError(
                f"{backend.name} cannot run {self.precision} on {self.target.name}. "
                f"Build {' or '.join(backend.precisions)}, or choose another backend."
            )
        for name, default in _DEFAULTS.items():
            # `quantize` changes the graph that every target gets.
            if (
                name not in (backend.options if name == "quantize" else self._honoured)
                and getattr(self.build, name) != default
            ):
                others = " and ".join(other.name for other in BACKENDS.values() if name in other.options)
                raise KilnError(f"{backend.name} has no {name}. Remove it: it is a setting of {others}.")
        if self.build.quantize and not self.precision:
            raise KilnError("quantize needs a precision, and an ONNX source has only its own. Remove it.")
        backend.check(self.options, self.placement.machine)
        self._check_ranges({axis: [[corner] for corner in size] for axis, size in self.sizes.items()})

    def _check_ranges(self, shapes: Shapes) -> None:
        for name, (least, _, most) in shapes.items():
            if least != most and not self.backend.has_profiles:
                raise KilnError(f"{self.backend.name} builds an engine for one size, and {name} is a range. Give one.")

    def inputs(self) -> Inputs:
        return {
            **model_inputs(self.export, self.optimize),
            **self.placement.toolchain(),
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

    def can_be_made_by(self, node: Node) -> bool:
        other = attempt(self.backend, self.target.name, node)
        return other.refusal is None and other.toolchain() == self.placement.toolchain()

    def order(self, inputs: Inputs) -> Order:
        self._check_ranges(inputs["shapes"])
        request = {
            "backend": self.backend.name,
            "graph": str(self.optimize.outputs[0]),
            "engine": self.outputs[0].name,
            "target": self.target.name,
            "gpu": inputs["GPU"],
            "shapes": inputs["shapes"],
            "options": self.options,
        }
        memory = _BASE_MEMORY + self.backend.memory_per_weight_byte * self.export.size()
        return Order(request, memory, self.target.gpu is not None or bool(self.options.get("refit")))

    def take(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any] | None:
        stats = super().take(staging, inputs, say)
        return stats and stats | {"interface": self.optimize.interface()}

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        request, memory, _ = self.order(inputs)
        request["with_old_weights"] = self._with_old_weights(inputs) if self.options.get("refit") else None
        folders.require_space(staging, self.export.size(), self.outputs[0].name)
        interface = self.optimize.interface()
        with slots.gpu(self.gpu.identity if self.gpu else None, say):
            stats = self.work("compile", request, staging, memory, say, self.environment)
        if stats["note"]:
            say(stats["note"])
        return {**stats, "interface": interface}

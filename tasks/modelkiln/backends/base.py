"""Defines the shape that every backend has."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from modelkiln.backends.devices import HERE, Gpu, Machine
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes import Scheme, schemes
from modelkiln.store.layout import Slot
from modelkiln.util import values
from modelkiln.util.values import Setting
from modelkiln.util.values import Shapes as Shapes  # It is part of what a backend is written against.

EXHAUSTIVE_TUNE = Setting("exhaustive_tune", values.flag, False)
LOW_VRAM = Setting("low_vram", values.flag, False)
WEIGHTS_MEMORY = Setting("weights_memory_gb", values.positive)
FEWER_WEIGHTS = 'Set split = "blocks", with which the GPU need hold only two blocks, or build a quantization.'
_QUANTIZED_FIGURES = ("int8_products", "float_products", "quantized_bytes")
_SPLIT_FIGURES = ("pieces", "links", "kept_weight_bytes", "kept_kernels", "least_weight_bytes")
_PLAN_FIGURES = ("kernels", "fused_attention", "quantized_kernels", "activation_bytes")
ENGINE_FIGURES = (*_PLAN_FIGURES, *_QUANTIZED_FIGURES, *_SPLIT_FIGURES)
"""An engine's manifest has those of these that its compiler reports."""
Stats = dict[str, Any]


def figures_in(stats: Mapping[str, Any]) -> Stats:
    """Returns the `ENGINE_FIGURES` among a manifest's stats."""
    return {name: stats[name] for name in ENGINE_FIGURES if name in stats}


class Target(NamedTuple):
    name: str
    gpu: Gpu | None = None
    """The compile occupies this GPU, if it needs one."""
    is_tuned: bool = True
    """This is False where a compiler that would time its kernels on the GPU has to build without one."""


class EngineKind(NamedTuple):
    """Holds what planning knows of an engine that may decide which of a backend's recipes builds it."""

    target: str
    compiler_version: str | None = None
    precision: str = ""
    """This is empty for an ONNX source."""
    scheme: Scheme | None = None
    has_runtime_weights: bool = False
    operators: Collection[str] = ()
    shapes: Shapes = {}  # noqa: RUF012 (it is never changed)
    options: Mapping[str, Any] = {}
    is_users_own: bool = False
    """The graph is of an ONNX source or of a user's own module."""


class Job(NamedTuple):
    graph: Path
    engine: Path
    target: str
    shapes: Shapes
    options: dict[str, Any]
    gpu: str | None = None
    with_old_weights: Path | None = None
    """This engine differs from the wanted one only in its weights."""
    weights: Collection[str] = ()
    """These inputs of the graph are weights, which `Binding.bind` supplies."""
    is_traced: bool = False
    """modelkiln made the graph, so a backend may rewrite the forms that it knows. An ONNX source may have any."""
    variables: Mapping[str, str] = {}
    """These are what `Backend.variables` gave on the machine that asked for the engine."""
    scheme: Scheme | None = None
    """modelkiln has quantized the graph with this."""
    is_piece: bool = False
    """The graph is a piece of a split one. Each call gives it its `weights` as inputs, just as weights.pb has them."""


class Runner(Protocol):
    device: str
    """On "cpu" it takes and gives NumPy arrays; elsewhere, torch tensors."""

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]: ...


class Binding(Runner, Protocol):
    """Runs an engine that takes its weights at run time."""

    def bind(self, slots: Sequence[Slot], shared: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        """Gives the weights their memory, once. Returns by name an array of each slot's shape, to be written to.

        `shared` is what an engine of the same graph has returned. If this one can read that too, it returns it.
        """


class Backend(ABC):
    """Wraps one compiler. All but `compile`, `open` and `device` run while planning, and must be quick."""

    name: str
    recipe_version: int
    """Raise it whenever `compile` would make another engine from the same job. A test checks that."""
    suffix: str
    how_to_install: str
    targets: str
    """backend=auto chooses it for the targets that match this regular expression."""
    cpu_target: str | None = None
    """`auto` never takes this target, and the self-test does where there is no GPU."""
    sized = True
    """Each engine is built for particular sizes. If false, one engine takes any."""
    has_profiles = False
    """One engine can serve a range of sizes."""
    binds_weights = False
    """The backend builds engines that take their weights at run time, and opens each as a `Binding`."""
    binds_four_bits = False
    """The compiler takes int4 inputs. Any other is given a graph that takes their bytes, and unpacks them."""
    triton_backend: str | None = None
    """This backend of Triton's loads its engines."""
    triton_warning: str | None = None
    """A bundle for Triton that has its engines gives this warning."""
    has_runtime_cache = False
    """The runtime compiles kernels when an engine is loaded, and keeps them in the user cache."""
    precisions: tuple[str, ...] = ("fp32", "fp16", "bf16")
    default_precision: str | None = None
    options: tuple[Setting, ...] = ()
    """The backend honours these settings. Any other backend's are refused."""
    run_options: tuple[Setting, ...] = ()
    """These settings say how an engine is run, and do not change it."""
    memory_per_weight_byte = 4

    @abstractmethod
    def version(self) -> str | None:
        """Returns the compiler's version, or None if it is not installed."""

    @abstractmethod
    def target(self, asked: str, machine: Machine = HERE) -> Target:
        """Resolves `auto`, and refuses what cannot be built there."""

    @abstractmethod
    def compile(self, job: Job) -> Stats | None:
        """Builds the engine, in a child process. May return figures for its manifest, and a `note` for the user."""

    @abstractmethod
    def open(self, engine: Path, built: Mapping[str, Any], outputs: list[str]) -> Runner:
        """Loads an engine. `built` has the figures and the inputs of its manifest, and any run options.

        For a piece of a split engine, its `weight_inputs` names the inputs that are weights.
        """

    def resolve_options(self, given: Mapping[str, Any], precision: str) -> dict[str, Any]:
        """Returns the value of each of its options, for an engine of this precision. An ONNX source's is empty."""
        return {option.name: given.get(option.name, option.default) for option in self.options}

    def chosen_run_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those of its run options that these settings take from their defaults."""
        defaults = {option.name: option.default for option in self.all_run_options()}
        return {name: given[name] for name, default in defaults.items() if given.get(name, default) != default}

    def variables(self, target: str) -> dict[str, str]:
        """Returns the environment variables that change what its compiler makes. They go into an engine's key."""
        return {}

    def recipe_for(self, engine: EngineKind) -> int:
        """Returns one engine's recipe version, which is higher if a change has touched only engines of its kind."""
        return self.recipe_version

    def check_scheme(self, scheme: Scheme, version: str | None, has_runtime_weights: bool) -> None:  # noqa: B027
        """Refuses a quantization that this version of the compiler lacks, or cannot take at run time."""

    def with_runtime_weights(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns these settings with the defaults that such an engine needs, and refuses those that it cannot have."""
        if not self.binds_weights:
            raise KilnError(f"{self.name} cannot take weights at run time. Remove runtime_weights.")
        return given

    def graph_precision(self, options: Mapping[str, Any], precision: str) -> str:
        """Returns the precision of the graph that is compiled into an engine of `precision`."""
        return precision

    def quantizations(self, target: str, given: Mapping[str, Any]) -> Sequence[str]:
        """Returns the quantizations that the backend builds for a target, with these settings."""
        return [name for name, scheme in schemes().items() if self.name in scheme.backends]

    def where_else(self, scheme: Scheme) -> str:
        """Ends the sentence that says what to build in place of a quantization that a target lacks."""
        return ", or choose another backend"

    def refits(self, options: Mapping[str, Any]) -> bool:
        """Says whether the compiler can put new weights into an old engine. That takes a GPU."""
        return False

    def check(self, options: Mapping[str, Any], target: str, machine: Machine) -> None:  # noqa: B027
        """Refuses options that do not go together, or not for that target or on that machine."""

    def check_run(self, options: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuses run options that an engine cannot have. It is given both kinds of option."""

    def misfit(self, machine: Machine) -> str | None:
        """Says why an engine for target=auto can run on none of a machine's GPUs, and what to do instead."""
        return None

    def why_not_runnable(self, built: Mapping[str, Any]) -> str | None:
        if (version := self.version()) == built["compiler version"]:
            return None
        return f"it was built with {self.name} {built['compiler version']}, and this machine has {version or 'none'}"

    def device(self, built: Mapping[str, Any]) -> str:
        """Returns torch's name for the device on which an engine computes."""
        return "cpu"

    def all_run_options(self) -> tuple[Setting, ...]:
        return (*self.run_options, WEIGHTS_MEMORY) if self.binds_weights else self.run_options

    def settings(self) -> tuple[Setting, ...]:
        return (*self.options, *self.all_run_options())

    def files(self, engine: Path) -> list[Path]:
        return [engine]

    def require_written(self, engine: Path) -> None:
        if not engine.exists() or not engine.stat().st_size:
            raise KilnError(f"{self.name} reported success but wrote no engine. Check its installation with `doctor`.")

    def is_installed(self) -> bool:
        return self.version() is not None

    def absence(self) -> KilnError:
        return KilnError(f"The {self.name} backend is not installed. {self.how_to_install}")

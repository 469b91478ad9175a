"""Defines what each stage asks of its worker. A step's key is derived from its request: see `store.keys`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.backends.base import Shapes
from modelkiln.models.dims import Sizes
from modelkiln.models.spec import ModuleSpec, OwnModule
from modelkiln.runtime.assembly import Assembly
from modelkiln.sources.parts import InFile, InFolder
from modelkiln.store import digests
from modelkiln.store.keys import File, Flat, Unkeyed, inputs_of
from modelkiln.store.layout import Place
from modelkiln.weights.expression import Tensor
from modelkiln.weights.summary import Tensors

OTHER_READS = "what the module reads"
"""In a `TraceRequest.own_code`, these are the files that no `import` line leads to."""


class QuantizeRequest(NamedTuple):
    quantization: str
    keep_float: Sequence[str]
    always_float: Sequence[str]
    """These are the family's patterns, which need not match."""
    only: Sequence[str] | None
    """The checkpoint has scales for these layers, and for nothing else."""


class TraceRequest(NamedTuple):
    module: ModuleSpec
    precision: str
    keep_fp32: Sequence[str]
    opset: int
    runtime_weights: bool
    own_code: Flat[Mapping[str, File]]
    reads_key: Unkeyed[str | None]
    """An own module's worker notes under this key the files that it was seen to read."""
    quantize: QuantizeRequest | None = None


class SizesRequest(NamedTuple):
    module: ModuleSpec
    precision: str
    graph: File
    built: Sequence[Sizes]
    nearby: Sequence[Sizes]
    """The engine takes these too, and the module may refuse them."""


class ExportRequest(NamedTuple):
    layout: File
    tensors: Tensors
    calibration: Flat[str] = Flat()
    """It says where the ranges of quantized activations came from."""


class TokenizerRequest(NamedTuple):
    vocabulary: Flat[File]
    sequence_length: int
    padding: bool
    offsets: bool
    added_tokens: Mapping[str, int]
    """It gives the id of each token of an embedding. With any, the vocabulary is written beside the graph."""


class OnnxSourceRequest(NamedTuple):
    onnx_file: File
    data_files: Mapping[str, File] | None
    """With None, the file is only described."""


class OptimizeRequest(NamedTuple):
    graph: File
    portable: bool


class GraphFiles(NamedTuple):
    """Identifies an optimized graph with its weights."""

    weights: File
    """Its digest is of what goes into the file, so that an engine stays fresh without it."""
    export_version: int | None
    graph: File


class GraphAlone(NamedTuple):
    """Identifies an optimized graph whose weights are to be the engine's inputs."""

    graph: File
    layout: str
    """This is the digest of layout.json."""
    runtime_weights: bool = True


class CompileRequest(NamedTuple):
    files: GraphFiles | GraphAlone
    toolchain: Flat[Any]
    sizes: Flat[str]
    shapes: Shapes
    options: Flat[Any]
    variables: Flat[str]
    is_traced: Unkeyed[bool]
    output: str
    interface: Unkeyed[Mapping[str, Any]]
    with_old_weights: Unkeyed[Path | None]
    calibration: Unkeyed[str | None] = Unkeyed(None)
    """It says where the ranges in the weights came from."""


class LoraFile(NamedTuple):
    path: Path
    is_peft_folder: bool
    scale: float


class ReferenceSource(NamedTuple):
    """Tells the libraries how to load the weights that a graph has."""

    family: str
    part: str
    weights: InFolder | InFile
    attached: Mapping[str, InFolder | InFile]
    loras: Sequence[LoraFile]
    merged: Mapping[str, Tensor]
    """These are the tensors that modelkiln has changed by its own arithmetic, for where no library can."""
    has_no_loader: bool
    """Neither diffusers nor PEFT makes the right weights of these files."""


class BenchRequest(NamedTuple):
    files: GraphFiles
    engine: File | None
    why_not_run: str | None
    module: ModuleSpec
    sizes: Flat[int]
    output: str
    reference: Unkeyed[ReferenceSource]
    embedded: File | None
    """This engine has in it the weights that the other takes at run time."""
    run_options: Flat[Any]


class Tolerances(NamedTuple):
    tolerance: float
    engine_tolerance: float | None
    """An engine that computes more coarsely than its graph has its own."""

    def heading(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value}


class VerifyRequest(NamedTuple):
    comparison: BenchRequest
    tolerances: Tolerances
    component: str
    precision: str
    keep_fp32: Sequence[str]


class OnnxVerifyRequest(NamedTuple):
    original: OnnxSourceRequest
    files: GraphFiles
    engine: File | None
    why_not_run: str | None
    shapes: Mapping[str, Sequence[int]]
    tolerances: Tolerances
    precision: str | None
    output: str
    run_options: Flat[Any]


class PipelineCall(NamedTuple):
    assembly: Assembly
    arguments: Flat[Any]
    images: Flat[Sequence[File]]
    scaled_to: Mapping[str, tuple[int, int]]
    prepare: Mapping[str, Sequence[Any]]


class SampleRequest(NamedTuple):
    call: PipelineCall
    then: Sequence[PipelineCall]
    """Each of these is given the latents of the one before."""
    seed: int
    output: str
    frame_rate: int | None


class FloatNetwork(NamedTuple):
    """Holds what it takes to run a network in PyTorch."""

    module: ModuleSpec
    tensors: Tensors | None
    """With None, a run ends where it would call this network."""

    def key(self) -> str:
        return digests.of_json([inputs_of(self.module, []), self.tensors and self.tensors.summary.digest])


class Runs(NamedTuple):
    """Holds the calls that draw one picture, and each seed and prompt that they are made with."""

    calls: Sequence[PipelineCall]
    draws: Sequence[tuple[int, str | None]]


class Denoising(NamedTuple):
    """Says how to run pipelines in PyTorch, as far as they call one of their components."""

    component: str
    module: ModuleSpec
    tensors: Tensors
    others: Flat[FloatNetwork]
    prompts: Sequence[Runs]


class QuantizedVerifyRequest(NamedTuple):
    verify: VerifyRequest
    quantization: str
    keep_float: Sequence[str]
    float_tolerance: float
    layout: File
    denoising: Mapping[str, Denoising]
    """It has one entry, which keeps its fields apart from the others."""
    shapes: Shapes
    why_seeded: str | None
    """It says why no pipeline can give the inputs."""


class TritonModel(NamedTuple):
    backend: str
    file_name: str
    graph: File
    """The engine has this graph's inputs and outputs."""
    shapes: Shapes
    is_on_gpu: bool


class IncludedPipeline(NamedTuple):
    """Holds a pipeline of a bundle's main model, which must be able to take the weights of an included model."""

    model: str
    ours: Assembly
    theirs: Assembly


class BundleRequest(NamedTuple):
    """Gives each file of a bundle under its path there."""

    configs: Mapping[str, Any]
    files: Mapping[str, File]
    graphs: Mapping[str, tuple[str | OwnModule | None, File]]
    """Each is given with its network. That of an ONNX source has none."""
    excerpts: Mapping[str, tuple[File, Sequence[Place]]]
    """Each has the bytes of these places in that file, one after another."""
    triton_models: Mapping[str, TritonModel]
    """Each of these folders gets a config.pbtxt."""
    warnings: Sequence[str]
    included: Unkeyed[Iterable[IncludedPipeline]]

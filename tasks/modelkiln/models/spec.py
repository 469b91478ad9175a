"""Defines the vocabulary in which a model family is declared. No function here imports torch unless it says so."""

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from modelkiln.models.call import Call, Patch, RunEngine
from modelkiln.models.dims import Axis, Signature, Sizes
from modelkiln.models.files import Config as Config
from modelkiln.models.files import LoraTarget, Metadata, Provenance, SingleFiles
from modelkiln.models.sample_settings import SampleSettings as SampleSettings
from modelkiln.quantize.schemes import schemes
from modelkiln.store.keys import Flat
from modelkiln.util.values import Range, Setting

Example = Callable[[Any, list[int], Config, Sizes], Any]
"""An example makes one input, given a NumPy generator, the input's shape, the config and the sizes."""


# These say where a checkpoint came from or how results are packed, or matter only to training, sampling or text.
NOT_IN_GRAPH = frozenset(
    """architectures attention_dropout classifier_dropout decoder_start_token_id dropout dropout_rate dtype
    force_upcast gradient_checkpointing initializer_factor initializer_range latents_mean latents_std model_type
    output_attentions output_hidden_states output_past return_dict sample_size scaling_factor shift_factor
    task_specific_params torch_dtype torchscript transformers_version use_cache""".split()  # noqa: SIM905
)

# These tensors are in checkpoints of any architecture, and change no result: EMA copies, position ids, the noise
# schedule, and the markers by which web UIs tell how to sample.
LEFTOVERS = tuple(
    """model_ema.* *position_ids betas alphas_cumprod* sqrt_*alphas_cumprod log_one_minus_alphas_cumprod posterior_*
    logvar lvlb_weights scale_factor denoiser.sigmas model_sampling.* v_pred ztsnr edm_mean edm_std
    edm_vpred.*""".split()  # noqa: SIM905
)


class Model(Protocol):
    """Tells a declaration about the model that it is being applied to."""

    name: str
    sample: SampleSettings
    distilled: bool | None

    @property
    def index(self) -> Config:
        """Returns model_index.json, or nothing if there is none."""

    def has(self, part: str) -> bool: ...

    def document(self, path: str) -> Config | None:
        """Returns one of the family's `documents`, if the model has it."""

    def config(self, part: str) -> Config:
        """Returns a part's config, with the library's defaults filled in."""

    def config_if_sound(self, part: str) -> Config:
        """Returns nothing for a part that is absent or damaged, which is reported when it is built itself."""

    def provenance(self, part: str) -> Provenance | None:
        """Returns what is known of a part, if it comes from a single file with no config of its own."""

    def scheduler_config(self, denoiser: str | None = None) -> Config | None:
        """Returns the scheduler's config for a denoiser, which is by default the model's first."""

    def given_size(self, component: str, axis: str) -> Range | None:
        """Returns the size that the settings give, if they give one."""

    def has_axis(self, axis: str) -> bool:
        """Says whether the family's `sizes` give this model that axis."""

    def require(self, *components: str) -> None:
        """Refuses to draw a picture without these."""

    def spec(self, component: str) -> "ComponentSpec":
        """Returns the first of its `specs`."""

    def specs(self, component: str) -> Sequence["ComponentSpec"]:
        """Returns a component's spec at each of its `sizes`."""


class Architecture(NamedTuple):
    """Names a class of diffusers or transformers."""

    name: str
    module: str
    config_class: str | None = None
    """This is the dotted name of transformers' config class, for a model that has one."""
    renames: tuple[tuple[str, str], ...] = ()
    """These patterns and replacements turn a name on disk into the module's, as the library's loader does."""
    part_of: tuple[str, ...] = ()
    """Checkpoints of these classes hold this one's tensors among their own."""
    safe_to_ignore: tuple[str, ...] = LEFTOVERS
    """A stored tensor that the module does not have is an error, unless it matches one of these patterns."""
    unsupported: tuple[tuple[str, str], ...] = ()
    """A part with a tensor of one of these names is refused with that text, whatever the user would ignore."""
    stores_buffers: bool = False
    """Checkpoints hold all the class's buffers, so a module with no weights need not compute them."""
    load_into: Callable[[Any, dict[str, Any]], None] | None = None
    """For an attached part, it has the library load the stored tensors into the module that the part belongs to."""
    is_own: bool = False
    """The user declared it, or no library has its class, so nothing is known about its config's keys."""

    @property
    def libraries(self) -> list[str]:
        """Returns the libraries that define it. diffusers' safety checker is made of transformers' layers."""
        return [path.partition(".")[0] for path in (self.module, self.config_class) if path]

    def load(self) -> Any:
        """Imports the class, and torch with it."""
        return getattr(importlib.import_module(self.module), self.name)

    def instantiate(self, config: Config) -> Any:
        model_class = self.load()
        if self.config_class is None:
            return model_class.from_config(dict(config)).eval()
        return returning_by_name(model_class(model_class.config_class.from_dict(dict(config))).eval())

    def without_weights(self, config: Config) -> Any:
        """Makes the module with its parameters on the meta device. It imports torch."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=self.stores_buffers):
            return self.instantiate(config)


def returning_by_name(model: Any) -> Any:
    """Overrides `return_dict: false`, with which the layers of transformers' own models fail to read each other."""
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "return_dict"):
            module.config.return_dict = True
    return model


class Quantizing(NamedTuple):
    """Declares how a network is quantized."""

    keep_float: tuple[str, ...] = ()
    """The layers of these modules are never quantized."""
    is_denoiser: bool = True
    """The network runs at the steps of a pipeline, so its activations can be calibrated."""
    keep_float_with_activations: Callable[[Config], Sequence[str]] = lambda config: ()


class Network(NamedTuple):
    """Declares one way to call an architecture, and so one kind of graph."""

    name: str
    architecture: Architecture
    signature: Callable[[Config, Model], Signature]
    call: Call | Callable[[Collection[str]], Call] = Call()
    """Where the call depends on the config, a function makes it from the names of the graph's inputs and outputs."""
    patches: tuple[Patch, ...] = ()
    shrink: Callable[["ModuleSpec"], "ModuleSpec"] = lambda module: module
    """This function makes the module small but keeps its code paths, for `trace` to check the patches on."""
    options: tuple[Setting, ...] = ()
    """These settings change the graph. The call gets them beside the inputs."""
    why_refused: Callable[[Config, Mapping[str, Any]], str | None] = lambda config, options: None
    """This function says what is wrong with those settings' values for this config."""
    attached: Mapping[str, Architecture] = {}
    """These further parts go into the same graph, each as the module's attribute of that name."""
    default_batch: int = 1
    keep_fp32: tuple[str, ...] = ()
    """These modules and parameters stay in fp32 by default, in both narrow precisions."""
    keep_fp32_in_fp16: tuple[str, ...] = ()
    quantizing: Quantizing | None = None
    prediction_type: Callable[[Config], str] | None = None
    """For a denoiser, it gives what the model predicts where nothing states that."""
    prediction_varies: Callable[[Config], bool] = lambda config: False
    """This function says whether that is only a guess."""
    examples: Mapping[str, Example] = {}
    """They make the inputs for `verify` and `bench` that should not be plain noise."""
    stand_in: Callable[[Any, RunEngine], None] | None = None
    """This function makes a module with no weights answer from an engine, where `Call.answer` is not enough."""
    allows: tuple[str, ...] = ()
    """The library's methods and attributes that match these patterns still work on that module."""
    pipeline_keys: tuple[str, ...] = ()
    """These keys of its config are `NOT_IN_GRAPH`, and yet change what a pipeline draws."""
    host_weights: tuple[str, ...] = ()
    """The stand-in computes with these few weights itself."""
    idle_weights: Callable[[Config], Sequence[str]] = lambda config: ()
    """This function gives patterns for the weights that only feed outputs which no pipeline reads."""
    edit_for_bundle: Callable[[Any], None] | None = None
    """This function changes an `onnx.GraphProto` to the signature that optimum expects."""

    def call_for(self, names: Collection[str]) -> Call:
        """Returns the call of a graph that has inputs and outputs of these names."""
        return self.call if isinstance(self.call, Call) else self.call(names)

    def reference(self, model: Any, module: "ModuleSpec", inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Makes the library's own call, with no patch, and returns the outputs by name."""
        outputs = module.signature.outputs
        results = self.call_for([*inputs, *outputs]).run(model, {**inputs, **module.options}, outputs)
        return dict(zip(outputs, results, strict=True))

    def forward(self, model: Any, module: "ModuleSpec", inputs: Mapping[str, Any]) -> Sequence[Any]:
        """Computes what the graph does, and returns the outputs in order. It leaves the model patched."""
        inputs = dict(inputs)
        for patch in self.patches:
            if patch.replaces_call:
                return list(patch.function(model, **inputs, **module.options))
            patch.function(model, inputs)
        return list(self.reference(model, module, inputs).values())


class Component(NamedTuple):
    """Declares something that a user builds. One with no networks is a tokenizer."""

    name: str
    part: str
    networks: tuple[Network, ...] = ()
    """The one whose architecture the part has is taken: of several, the one with the most parts attached."""
    like: str | None = None
    """The part is stored as this other part is, and under that name."""
    is_listed: bool = False
    """The setting of the part that it is `like` may be a list, which names its part too."""
    token_table: tuple[str, str] | None = None
    """A text encoder that takes textual inversion has this key in such a file, and this tensor for its tokens."""
    needs: tuple[str, ...] = ()
    """A model has the component only if it has these other parts too."""
    feeds: str | None = None
    """A tokenizer keeps within the length that this component takes."""
    own_axes: tuple[str, ...] = ()
    """These stay at their limit unless they are set in the component's own table."""
    has_graph: bool = True
    """A tokenizer with no graph is shipped as its own files."""
    read_files: Callable[[Path], Any] | None = None
    """This function opens such a folder for a pipeline, if transformers' AutoTokenizer will not do."""
    is_optional: bool = False
    """The pipeline can do without the part, which the settings may therefore remove."""
    precision: str | None = None
    """This is its default precision, if that is not the family's."""
    overflows_fp16: Callable[[Config], bool] = lambda config: False
    overrides: tuple[Setting, ...] = ()
    """These keys of the part's config, which no shape shows, are settings too."""
    metadata_from: tuple[str, ...] = ()
    """The metadata of these other parts applies to this part's config, if it has the first of the networks."""
    inherit: Callable[[Config, Config, bool], Config] = lambda config, replaced, is_own: {}
    """This function gives the keys that a part takes from the one it replaces, and is told if it has its own config."""

    def network_for(self, class_name: str | None, has: Callable[[str], bool] = lambda part: False) -> Network | None:
        """Returns the network for a part of this class, in a model that `has` some other parts."""
        if class_name is None and self.networks:
            # diffusers began to name a config's class before any but the first network's class existed.
            first = self.networks[0].architecture
            class_name = first.name if len(self.networks) == 1 or not first.config_class else None
        fitting = [
            network
            for network in self.networks
            if class_name in (network.architecture.name, *network.architecture.part_of)
        ]
        complete = [network for network in fitting if all(map(has, network.attached))]
        return max(complete or fitting[:1], key=lambda network: len(network.attached), default=None)

    @property
    def quantizations(self) -> list[str]:
        """Returns the quantizations that it can be built in."""
        ways = [network.quantizing for network in self.networks if network.quantizing]
        is_denoiser = any(way.is_denoiser for way in ways)
        return [name for name, scheme in schemes().items() if is_denoiser or (ways and not scheme.needs_calibration)]


class WeightlessPart(NamedTuple):
    """Stands for a part of a pipeline that has no weights of its own. It is made of a config, or joins other parts."""

    class_path: str
    config: Mapping[str, Any] = {}
    parts: tuple[str, ...] = ()


class PromptLimits(NamedTuple):
    """Says what becomes of a prompt that is longer than a tokenizer gives at once. By default it is refused."""

    may_cut: tuple[str, ...] = ()
    """These tokenizers may cut it short, since another reads all of it."""
    joined: Range | None = None
    """The prompt is encoded in pieces, which are joined for a denoiser that takes these lengths."""
    is_fixed: bool = False
    """No setting makes room for a longer one."""


class Sampling(NamedTuple):
    """Says how one of diffusers' pipelines draws a picture with a model."""

    pipeline: str
    components: tuple[str, ...]
    denoiser: str
    arguments: Mapping[str, Any]
    """The pipeline is called with these, besides the generator and the `images`."""
    images: Mapping[str, Sequence[str]] = {}
    """These arguments are pictures, given here by their paths. `sample` refuses one that has none."""
    scaled_to: Mapping[str, tuple[int, int]] = {}
    """These of its `images` are first given this width and height, as the pipeline draws at their size."""
    options: Mapping[str, Any] = {}
    """The pipeline is made with these, besides its parts."""
    roles: Mapping[str, str] = {}
    """The pipeline knows these parts by other names."""
    spare: tuple[str, ...] = ()
    """A pipeline for Python holds these components too, for the pipelines that `from_pipe` makes of it."""
    prepare: Mapping[str, Sequence[Any]] = {}
    """`sample` first calls these methods of the pipeline, with these arguments."""
    then: "Sampling | None" = None
    """`sample` gives its latents to this second pipeline, as the `image`."""
    area_argument: str | None = None
    """The pipeline scales the size that it is asked for to this argument, so each call gets its own area there."""
    configs: Mapping[str, Config] = {}
    """These keys override a component's config."""
    needs_prompt: bool = True
    lacks: str | None = None
    """This message says what else `sample` needs and has not been given. A caller of the pipeline gives that itself."""
    defaults: Mapping[str, Any] = {}
    """Every call has these arguments unless it gives its own, as settings that no graph applies need them."""
    defaults_from: str | None = None
    """A call takes its steps and its guidance from this other pipeline, unless it gives its own."""
    ignores_guidance: bool = False
    """The pipeline accepts a `guidance_scale`, which has no effect on this model."""
    prompt_limits: PromptLimits = PromptLimits()
    takes: tuple[str, ...] = ()
    """The pipeline uses these of the settings that are `FOR_SOME_PIPELINES`."""
    frame_rate: float | None = None
    """A pipeline that makes a video means it to be played at this many frames a second."""
    sample_rate: int | None = None
    """A pipeline that makes sound gives this many samples for a second of it."""
    products: tuple[str, ...] | None = None
    """A pipeline that was observed was seen to return these, of pictures, video and sound."""


class Family(NamedTuple):
    """Declares a kind of pipeline: its components, their default sizes, and how it draws and is stored."""

    name: str
    pipelines: tuple[str, ...]
    """These are the values of `_class_name` in model_index.json."""
    components: tuple[Component, ...]
    sizes: Callable[[Model], Mapping[str, int | Range]]
    """This function gives the default of each axis but the batch."""
    precision: str = "fp16"
    axes: tuple[Axis, ...] = ()
    """The family has these besides the common ones."""
    sampling: Callable[[Model], Sampling] | None = None
    single_files: SingleFiles = SingleFiles()
    usual: Callable[[str, Config, Model], Metadata] = lambda part, config, model: Metadata()
    """This function gives the keys of a part's inferred config that nothing else states."""
    loras: tuple[LoraTarget, ...] = ()
    documents: tuple[str, ...] = ()
    """`sampling` reads these JSON files of the pipeline's folder, so a bundle has them too."""
    denoiser_keys: tuple[str, ...] = ()
    """These keys of model_index.json say how to run the denoiser, so one from another pipeline brings them along."""
    has_distilled: bool = False
    """Its distilled weights are laid out as its others are, and its `sampling` reads the setting."""
    not_in_bundle_index: tuple[str, ...] = ("safety_checker", "feature_extractor")
    """optimum runs no safety checker, and would look for its picture processor."""
    record: Mapping[str, Any] | None = None
    """A family that was not written by hand is declared from this record of its pipeline's observation."""

    def only_attaches(self, part: str) -> bool:
        """Says whether a part is in no graph but another part's."""
        return part in self.parts and not any(component.part == part for component in self.components)

    @property
    def networks(self) -> list[Network]:
        return [network for component in self.components for network in component.networks]

    @property
    def parts(self) -> dict[str, Component]:
        """Returns each part's name, with a component that says what the part must be."""
        attached = {
            part: Component(part, part, (network._replace(architecture=architecture),))
            for network in self.networks
            for part, architecture in network.attached.items()
        }
        first = {component.part: component for component in reversed(self.components)}
        return {component.part: first[component.part] for component in self.components} | attached


class OwnModule(NamedTuple):
    """Declares a PyTorch module that the user has named."""

    name: str
    origin: Path | str
    """The class is in this Python file, or in the library of this name."""
    class_name: str
    signature: Signature
    method: str = "__call__"
    constants: Mapping[str, Any] = {}

    def key(self) -> str:
        library = "" if isinstance(self.origin, Path) else f"{self.origin}."
        call = "" if self.method == "__call__" and not self.constants else f".{self.method} with {self.constants}"
        return f"{self.name} ({library}{self.class_name}{call})"


class ObservedCall(NamedTuple):
    """Records one way in which a pipeline was seen to call a network, and so one graph. Every field is JSON."""

    method: str
    """This is the method's dotted name, which may lead through the module's layers, or the name of a front's graph."""
    arguments: Any
    results: Any
    """This and `arguments` are templates, as `nesting` makes them."""
    constants: Mapping[str, int | float]
    """The graph is made for these values of the templates' numbers."""
    attributes: Mapping[str, Any]
    """The pipeline had set these on the module."""
    inputs: Mapping[str, Sequence[Any]]
    """Each has its kind, its type unless that is the artifact's precision, and its sizes or their names."""
    outputs: Mapping[str, str]
    """These are the results that the pipeline used, each with its kind."""
    batched: Sequence[str]
    """The first axis of these inputs is the batch."""
    examples: Sequence[Mapping[str, Any]]
    """Each has the `sizes` of the named dimensions, and the digests of those inputs' `values` that are known."""
    bounds: Mapping[str, Sequence[int]] = {}
    """Each dimension but the batch has the least and the most that it was seen to be, and its step."""
    profiles: Sequence[Mapping[str, Sequence[int]]] = ()
    """There is an engine for each. It gives the min, opt and max of the dimensions, and of the settings behind them."""
    trial: Sequence[Any] | None = None
    """These are the fields of the same call at a small size, where this one's graph has only one size."""
    sides: Mapping[str, bool] = {}
    """The examples disagree at these branches of the library's code, where this side was found right for them all."""
    borrowed: Mapping[str, str] = {}
    """The pipeline gives the module these attributes of other parts, whose weights are therefore in its graph too."""


class ObservedNetwork(NamedTuple):
    """Declares a network by the calls that a pipeline was seen to make of it, and chooses one of those."""

    name: str
    library: str
    class_name: str
    calls: Sequence[ObservedCall]
    facts: Mapping[str, Any]
    """These are what the library's class says of itself, such as the layers that it keeps in fp32."""
    digest: str
    values: Path = Path()
    """This file has the values of the calls' examples."""
    number: int = 0

    @property
    def call(self) -> ObservedCall:
        return self.calls[self.number]

    def key(self) -> str:
        return f"{self.name} ({self.class_name}, call {self.number + 1} of {self.digest})"


NetworkName = str | OwnModule | ObservedNetwork
"""This is what `find_network` takes."""


class ModuleSpec(NamedTuple):
    """Holds all that it takes to make a module with no weights, and to call it."""

    network: NetworkName
    config: Config
    attached: Mapping[str, Config]
    signature: Signature
    options: Flat[Any]

    def with_config(self, **changes: Any) -> "ModuleSpec":
        return self._replace(config={**self.config, **changes})

    def with_inputs_resized(self, names: Collection[str], axis: int, size: int) -> "ModuleSpec":
        """Returns the same module, in which these inputs have another fixed size along one axis."""
        inputs = [
            tensor._replace(shape=(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))
            if tensor.name in names
            else tensor
            for tensor in self.signature.inputs
        ]
        return self._replace(signature=self.signature._replace(inputs=tuple(inputs)))


class ComponentSpec(NamedTuple):
    """Describes a component of one model, with every choice made that its settings left open."""

    name: str
    part: str
    module: ModuleSpec
    """The module's configs have only the keys that can change the graph, and that differ from the defaults."""
    full_config: Config
    sizes: Mapping[str, Range]
    precision: str
    prediction_type: str | None

    @property
    def opt_sizes(self) -> dict[str, int]:
        return {axis: size.opt for axis, size in self.sizes.items()}

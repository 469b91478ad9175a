"""Defines the vocabulary in which a family declares its single files and its LoRAs."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

Config = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int]]

DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "")
VAE_PREFIXES = ("vae.", "first_stage_model.", "")
ARCHITECTURE = "general.architecture"
"""GGUF's metadata has this key. For a folder that a model's authors have saved, it gives their class."""
NAME_MARKS = ("general.name", "model_type", "modelspec.title")
"""Converters and trainers put a model's name under these keys of its metadata."""
AUTHORS_CLASSES = ("WanModel", "MiniMaxH3DiTModel")
"""A folder of one of these classes looks like one of diffusers', and holds what a single file does."""
VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model")
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "spiece.model",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_CONFIGS,
    "video_preprocessor_config.json",
)
"""A tokenizer, or a processor of text and pictures, is made of these files."""


class SourceFile(Protocol):
    """Describes a single file to a format's `read_metadata`."""

    path: Path
    shapes: Shapes
    metadata: Mapping[str, str]

    def values(self, name: str) -> list[float]:
        """Reads a tensor that holds a few numbers."""

    def yaml_beside(self) -> Config:
        """Returns the YAML file of the same name, or nothing if there is none."""


class Metadata(NamedTuple):
    """Holds what a checkpoint says about a part, beyond what the shapes of its tensors show."""

    configs: Mapping[str, Config] = {}
    """By part, these keys override configs: this part's own, and those of parts whose `metadata_from` names it."""
    scheduler: Mapping[str, Any] = {}
    """A denoiser needs these keys in its scheduler's config. A denoiser from a pipeline brings the whole config."""
    guesses: Mapping[str, str] = {}
    """Each sentence says what was guessed, under the name of the setting that settles it."""
    difference_from: str | None = None
    """The tensors that the part shares with this other part hold only the difference between the two."""
    pipeline_index: Mapping[str, Any] = {}
    """A denoiser comes from the pipeline that has this model_index.json."""


class FileFormat(NamedTuple):
    """Declares one way in which a single file holds a part."""

    part: str
    class_name: str
    prefixes: tuple[str, ...]
    markers: tuple[str, ...]
    """Only this format has tensors of all these names, after one of the prefixes."""
    infer: Callable[[Shapes], dict[str, Any]]
    """This function works the config out from the tensors' names and shapes."""
    convert: Callable[[dict[str, Any], Config], Any] | None = None
    """A `DiffusersConverter`, or a module-level function that may import torch, gives tensors the library's names."""
    renames: tuple[tuple[str, str], ...] = ()
    """These patterns and replacements turn variants of a name into the one that `infer` and `convert` know."""
    is_usual: Callable[[Shapes], bool] = lambda shapes: True
    """Where this function is false, the tensors are this part only if the user names the file as this part."""
    amend: Callable[[Shapes, Config | None, str | None], Config] = lambda shapes, stated, prediction_type: {}
    """This function gives keys that override the config. If the base has `stated` a config, the function is told the
    prediction type only where the base has another."""
    read_metadata: Callable[[SourceFile, Shapes], Metadata] = lambda file, shapes: Metadata()
    ema_name: Callable[[str], str] | None = None
    safe_to_ignore: Callable[[Shapes], Sequence[str]] = lambda shapes: ()
    """This function gives patterns for unread tensors, besides the architecture's own."""
    also: tuple[str, ...] = ()
    """Tensors whose names begin so are the part's too, though they lie among another's."""
    unless: tuple[str, ...] = ()
    """A file that has the markers is of another kind if it has one of these tensors, after the `renames`."""
    architectures: tuple[str, ...] = ()
    """If there are any, the file's `ARCHITECTURE` must be one of them."""
    restate: Callable[[Config, Shapes, Mapping[str, str]], Config] = lambda config, shapes, metadata: config
    """This function puts what the file's metadata says into a config, where that lies deeper than its top keys."""
    is_of_llama_cpp: bool = False
    """Its values are as llama.cpp's converter leaves them."""


class SingleFiles(NamedTuple):
    """Declares a family's single files."""

    formats: tuple[FileFormat, ...] = ()
    recognize: Callable[[Mapping[str, Shapes]], bool] = lambda parts: False
    """This function says whether a file in which the formats found these parts is of this family."""
    repositories: tuple[Mapping[str, str], ...] = ()
    """Each gives where the model's authors keep its parts. A folder is such a one if it has the first two of them."""


class Provenance(NamedTuple):
    """Says what is known of a part that comes from a single file."""

    file: str
    label: str
    """This has the names that the file goes by, in lower case. They may cast doubt on a value, and never give one."""
    stated: Collection[str]
    """A setting or a mark in the file gives these keys of its config."""
    has_base: bool
    """The rest of its config is that of the model's `base`."""

    def says(self, word: str) -> bool:
        return word in re.findall(r"[a-z]+|\d+", self.label)


class DiffusersConverter:
    """Gives tensors diffusers' names, with the converter that `from_single_file` has for a class."""

    def __init__(self, class_name: str) -> None:
        # As with a function, the name identifies the converter's results.
        self.__name__ = class_name

    def __call__(self, tensors: dict[str, Any], config: Config) -> Any:
        from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

        return SINGLE_FILE_LOADABLE_CLASSES[self.__name__]["checkpoint_mapping_fn"](tensors, config=config)


def transformer_formats(
    class_name: str, original_markers: tuple[str, ...], diffusers_markers: tuple[str, ...], **fields: Any
) -> tuple[FileFormat, FileFormat]:
    """Returns a transformer's two formats: under its authors' names, which `renames` is for, and under diffusers'."""
    original = FileFormat("transformer", class_name, DENOISER_PREFIXES, original_markers, **fields)
    renamed = original._replace(markers=diffusers_markers, renames=())
    return original._replace(convert=DiffusersConverter(class_name)), renamed


class LoraTarget(NamedTuple):
    """Says which keys of a LoRA are for a part, and which of its modules they change. Names have `_` for each dot.

    A key is a trainer's prefix, and then the name of a layer.
    """

    part: str
    roots: tuple[str, ...]
    """The name of each of the part's layers starts with one of these roots."""
    load: Callable[[Any, str, dict[str, Any], str, Any], None]
    """This function has the library add a LoRA, given the module, the part, the tensors, a name and the metadata."""
    modules: Callable[[str, Config], list[str]] = lambda layer, config: [layer]
    """This function, or a `LayerNames`, gives the modules that a layer stands for, in the order of its rows."""
    labels: tuple[str, ...] = ()
    """Where parts share their roots, a prefix with one of these labels in it names this part."""
    width: Callable[[Config], int | None] = lambda config: None
    """Every layer reads or writes this many channels, which tells the parts apart where no prefix does."""
    reads_text: bool = False
    is_swapped: Callable[[str, Config], bool] = lambda layer, config: False
    """This function says whether a layer has its two halves in the other order than the module's."""
    has_twin: bool = False
    """Another part may have the very same layers, so that only the `part` of a LoRA says which it is for."""
    inputs: tuple[str, ...] = ()
    """These modules have more input channels in some models than a LoRA was trained with, as for inpainting."""
    has_own_names: bool = False
    """Keys name its layers as its module does, after the part's name or after none. With no `roots`, any may."""
    interleaved_rows: Callable[[str, Config], int | None] = lambda key, config: None
    """Given a key, this function says that its layer's modules take turns with so many rows each, if they do."""
    reads_metadata_alpha: bool = False
    """A file with no alphas of its own may have one for all layers in its metadata."""
    cure_for_misfit: Callable[[str, Config], str | None] = lambda module, config: None
    """This function says what to do where a module's size differs among the variants of one model."""
    spare: Callable[[Config], Sequence[str]] = lambda config: ()
    """This function gives patterns for the layers that a model lacks, though the LoRAs published for it have them."""


def class_in(config: Config) -> str | None:
    """Returns the class that a config of diffusers or transformers names."""
    stated, architectures = config.get("_class_name"), config.get("architectures")
    if not stated and isinstance(architectures, list) and architectures:
        stated = architectures[0]
    return stated if stated and isinstance(stated, str) else None


def count(shapes: Shapes, pattern: str) -> int:
    """Counts the tensors whose names are the pattern with 0, 1, 2 and so on in it."""
    return next(index for index in itertools.count() if pattern.format(index) not in shapes)


def shape_of(shapes: Shapes, *endings: str) -> Sequence[int]:
    """Returns the shape of the first tensor that has either name: the original one or diffusers'."""
    if not (found := [shape for name, shape in shapes.items() if name.endswith(endings)]):
        raise KeyError(endings[0])
    return found[0]


def block_renames(old: str, new: str, layers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Returns the renames for the layers of each block in a list. The block's number is a pattern's first group."""
    return [(rf"^{old}\.(\d+)\.{name}\.", rf"{new}.\1.{renamed}.") for name, renamed in layers.items()]

"""Defines the vocabulary in which a family declares its single files and its LoRAs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

Config = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int]]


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
"""A tokenizer, or a processor of text and pictures, is made of these."""


class SourceFile(Protocol):
    """Tells a declaration about a single file."""

    path: Path
    shapes: Shapes
    metadata: Mapping[str, str]

    def values(self, name: str) -> list[float]:
        """Reads a tensor that holds a few numbers."""

    def yaml_beside(self) -> Config:
        """Returns the YAML file of the same name, or nothing if there is none."""


class Metadata(NamedTuple):
    """Holds what a checkpoint says about a part, and no shape shows."""

    configs: Mapping[str, Config] = {}
    """These keys override the config of that part, and of the parts whose `metadata_from` names it."""
    scheduler: Mapping[str, Any] = {}
    """A denoiser needs these keys in its scheduler's config. One that comes from a pipeline brings the whole config."""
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
    """It works the config out from the tensors' names and shapes."""
    convert: Callable[[dict[str, Any], Config], Any] | None = None
    """This module-level function gives the tensors the library's names. It may import torch."""
    renames: tuple[tuple[str, str], ...] = ()
    """These patterns and replacements turn variants of a name into the one that `infer` and `convert` know."""
    is_usual: Callable[[Shapes], bool] = lambda shapes: True
    """Tensors for which it is false are this part only if the user names the file as this part."""
    amend: Callable[[Shapes, Config | None, str | None], Config] = lambda shapes, stated, prediction_type: {}
    """It gives keys that override the config, which is the one that the base has `stated` if there is one. It is then
    given the prediction type only if the base has another."""
    read_metadata: Callable[[SourceFile, Shapes], Metadata] = lambda file, shapes: Metadata()
    ema_name: Callable[[str], str] | None = None
    safe_to_ignore: Callable[[Shapes], Sequence[str]] = lambda shapes: ()
    """It gives patterns besides the architecture's own."""


class SingleFiles(NamedTuple):
    """Declares a family's single files."""

    formats: tuple[FileFormat, ...] = ()
    recognize: Callable[[Mapping[str, Shapes]], bool] = lambda parts: False
    """It says whether a file in which the formats found these parts is of this family."""


class LoraTarget(NamedTuple):
    """Says which keys of a LoRA are for a part, and which of its modules they change. Names have `_` for each dot.

    A key is any wrapping prefix, and then the name of a layer.
    """

    part: str
    roots: tuple[str, ...]
    """The name of each of the part's layers starts with one of these."""
    load: Callable[[Any, str, dict[str, Any], str, Any], None]
    """It has the library add an adapter, given the module, the part, all the tensors, a name and the metadata."""
    modules: Callable[[str, Config], list[str]] = lambda layer, config: [layer]
    """It gives the modules that a layer stands for, in the order of its rows."""
    labels: tuple[str, ...] = ()
    """Where parts share their roots, a prefix with one of these in it names this part."""
    width: Callable[[Config], int | None] = lambda config: None
    """Every layer reads or writes this many channels, which tells the parts apart where no prefix does."""
    reads_text: bool = False
    is_swapped: Callable[[str, Config], bool] = lambda layer, config: False
    """It says whether a layer has its two halves in the other order than the module's."""
    has_twin: bool = False
    """Another part may have the very same layers, so that only the `part` of a LoRA says which it is for."""
    inputs: tuple[str, ...] = ()
    """These modules have more input channels in some models than a LoRA was trained with, as for inpainting."""


def class_in(config: Config) -> str | None:
    """Returns the class that a config of diffusers or transformers names."""
    architectures = config.get("architectures")
    stated = config.get("_class_name") or (
        architectures[0] if isinstance(architectures, list) and architectures else None
    )
    return stated if isinstance(stated, str) else None

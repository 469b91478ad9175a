"""Makes any of diffusers' pipelines, classic or modular, and reads what a call of it takes and gives."""

import importlib.util
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers

from modelkiln import installed
from modelkiln.errors import KilnError, suggest
from modelkiln.models.any_pipeline import PRODUCTS
from modelkiln.models.observed_families import ObservedFamily
from modelkiln.models.processors import without_video
from modelkiln.models.spec import returning_by_name
from modelkiln.runtime.tokenizers import read_copy
from modelkiln.store.keys import File
from modelkiln.util.wording import one_line, quoted

_FIELDS = dict(zip(PRODUCTS, (("images",), ("frames", "videos", "video"), ("audios", "audio", "sound")), strict=True))
_KINDS = {"PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin", "FeatureExtractionMixin", "ConfigMixin"}
"""A part that is no network is of one of these classes, which read only their own files."""
_MODELS = {"PreTrainedModel", "ModelMixin"}
_PIPELINES = {"DiffusionPipeline", "ModularPipeline"}


def _library_class(library: str, name: str, bases: set[str]) -> Any:
    """Returns a class that an index names, which must derive from one of these of the libraries' own."""
    root = library.partition(".")[0]
    try:
        module = importlib.import_module(library) if root in ("diffusers", "transformers") else None
        found = getattr(module, name, None)
    except ImportError:
        module = found = None
    if getattr(found, "_backends", None) and type(found).__name__ == "DummyObject":
        raise KilnError(f"{name} needs {' and '.join(found._backends)}. Install what is missing of that.")  # type: ignore[union-attr]
    if not bases & {base.__name__ for base in getattr(found, "__mro__", ())[1:]}:
        hint = suggest(name, dir(module), otherwise=()) or f"Run: pip install --upgrade {root}"
        raise KilnError(
            f"{root} {installed.version(root)} has no such class as {quoted(name)}, and modelkiln never runs a "
            f"checkpoint's own code. {hint}"
        )
    return found


def pipeline_class(name: str) -> Any:
    return _library_class("diffusers", name, _PIPELINES)


def is_modular(pipeline: Any) -> bool:
    return any(base.__name__ == "ModularPipeline" for base in type(pipeline).__mro__)


def read_part(library: str, class_name: str, files: Mapping[str, File]) -> Any:
    """Opens a tokenizer, a processor or a scheduler."""
    kind = _library_class(library, class_name, _KINDS)
    if {base.__name__ for base in kind.__mro__} & (_MODELS | _PIPELINES):
        raise KilnError(f"{next(iter(files.values())).path.parent} has no weights. Download the missing files.")
    if hasattr(kind, "get_attributes") and "video_processor" in kind.get_attributes():
        kind = kind if importlib.util.find_spec("torchvision") else without_video(kind)
    return read_copy(kind.from_pretrained, files)


def load_network(library: str, class_name: str, files: Mapping[str, File]) -> Any:
    """Loads a network that stays in PyTorch, in fp32 as all of a pipeline of engines is."""
    import torch

    weights = min(name for name in files if name.endswith((".safetensors", ".bin")))
    variant = re.fullmatch(r"\w+\.(\w+?)(-\d+-of-\d+)?\.\w+", weights)
    folder: Path = files[weights].path.parent
    options = {
        "variant": variant and variant[1],
        "use_safetensors": not weights.endswith(".bin"),
        "dtype": torch.float32,
    }
    return returning_by_name(_library_class(library, class_name, _MODELS).from_pretrained(str(folder), **options))


def make_pipeline(
    class_name: str, options: Mapping[str, Any], parts: Mapping[str, Any], optional: Collection[str] = ()
) -> Any:
    """Makes a pipeline as `from_pretrained` would, of parts that are loaded already.

    A modular one goes without each `optional` block, unless it has the part of that name.
    """
    kind, absent = pipeline_class(class_name), list[str]()
    try:
        if issubclass(kind, diffusers.DiffusionPipeline):
            parameters = inspect.signature(kind).parameters
            needed = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
            absent = [name for name in needed if name not in (*parts, *options, *kind._optional_components)]
            return kind(**needed | {name: value for name, value in {**options, **parts}.items() if name in parameters})
        if name := options.get("_blocks_class_name"):
            _library_class("diffusers", name, {"ModularPipelineBlocks"})
        config = {"_blocks_class_name": kind.default_blocks_name, **options}
        pipeline = kind(modular_config_dict=config)
        if idle := set(optional) - set(parts):
            blocks = pipeline.blocks
            for name in idle:
                blocks.sub_blocks.pop(name, None)
            pipeline = kind(blocks, modular_config_dict=config)
        pipeline.update_components(**{name: part for name, part in parts.items() if name in pipeline.components})
        return pipeline
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        cause = f"it has no {', '.join(absent)}" if absent else f"{type(error).__name__}: {one_line(error)}"
        raise KilnError(
            f"diffusers cannot make {class_name} of these parts: {cause}. Restore the files that came with the "
            "checkpoint."
        ) from error


def around_of(family: ObservedFamily | None, parts: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns a function that makes one call of a family's pipeline, given the library's own and its arguments."""

    def call(draw: Callable[..., Any], /, **arguments: Any) -> Any:
        return family.around(draw, arguments, parts) if family and family.around else draw(**arguments)

    return call


def parameters_of(pipeline: Any) -> dict[str, Any]:
    """Returns the default of each argument of a pipeline's call, which is None for one that has none."""
    if is_modular(pipeline):
        return {name: default for name, default in pipeline.default_call_parameters.items() if name}
    parameters = inspect.signature(pipeline.__call__).parameters.values()
    named = (parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD)
    return {one.name: None if one.default is one.empty else one.default for one in named}


def products_of(result: Any) -> dict[str, Any]:
    """Returns the pictures, the video and the sound in what a pipeline has returned, as far as it has them."""
    fields = result if isinstance(result, Mapping) else getattr(result, "values", {})
    found = {
        product: [fields[name] for name in names if fields.get(name) is not None] for product, names in _FIELDS.items()
    }
    return {product: values[0] for product, values in found.items() if values}

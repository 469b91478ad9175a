"""Opens a part stored as diffusers and transformers save one: config.json beside its weights."""

import re
from pathlib import Path, PureWindowsPath

from modelkiln.errors import KilnError, suggest
from modelkiln.models.files import AUTHORS_CLASSES, PROCESSOR_CONFIGS, TOKENIZER_FILES, VOCABULARIES, Config, class_in
from modelkiln.sources.parts import Part, ShardedPart
from modelkiln.sources.trees import Location
from modelkiln.store.files import read_json
from modelkiln.util.wording import first_few, quoted, shortened
from modelkiln.weights.formats.packed import UNQUANTIZED

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pth", ".pt", ".bin", ".gguf", ".onnx")
SHARD = re.compile(r"-\d{5}-of-(\d{5})\.")

_STEM = r"(diffusion_pytorch_model|model|pytorch_model)"
_WEIGHTS = re.compile(rf"{_STEM}(\.(?P<variant>\w+))?\.(?P<kind>safetensors|bin)")
_SHARD_INDEX = re.compile(rf"{_STEM}(\.(?P<old>\w+))?\.(?P<kind>safetensors|bin)\.index(\.(?P<variant>\w+))?\.json")
_PREFERRED_VARIANTS = (None, "fp32", "bf16", "fp16")
# accelerate and transformers' Trainer save these beside the weights.
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|sampler|scaler|dl_state_dict|training_args|rng_state)(_\d+)?\.\w+")


def is_weights(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES) and not _TRAINING_STATE.fullmatch(name)


def weight_files(folder: Location) -> list[str]:
    return list(filter(is_weights, folder.names()))


def choose_weights(folder: Location, variant: str | None) -> tuple[str | None, str]:
    """Returns the variant, and the name of its file or shard index."""
    candidates = []
    for name in folder.names():
        if match := _SHARD_INDEX.fullmatch(name) or _WEIGHTS.fullmatch(name):
            candidates.append((match["variant"] or match.groupdict().get("old"), match["kind"], name))
    if not candidates:
        folder.tree.require_whole_list(f"which weights {folder} has", "name a local folder")
        if others := [name for name in weight_files(folder) if not re.search(r"-\d+-of-\d+\.", name)]:
            raise KilnError(
                f"{folder} has no weights under the usual names. Name one of its files: {first_few(others)}."
            )
        raise KilnError(
            f"{folder} has no weights: expected diffusion_pytorch_model.safetensors or model.safetensors, "
            "or shards with their index. Download the missing files."
        )
    offered = sorted({candidate[0] or "default" for candidate in candidates})
    candidates = [candidate for candidate in candidates if not variant or variant == (candidate[0] or "default")]
    if variant and not candidates:
        folder.tree.require_whole_list(f"whether {folder} has the variant {quoted(variant)}", "name a cached variant")
        raise KilnError(f"{folder} has no variant {quoted(variant)}. {suggest(variant, offered)}")

    def rank(candidate: tuple[str | None, str, str]) -> tuple[object, ...]:
        its_variant, kind, name = candidate
        order = (*_PREFERRED_VARIANTS, its_variant).index(its_variant)
        # Where both a file and an index are left, diffusers' loader takes the index and transformers' the file.
        return kind != "safetensors", order, name.endswith(".json") != name.startswith("diffusion"), name

    chosen, kind, name = min(candidates, key=rank)
    if kind != "safetensors" or (chosen and not variant):
        instead = f'set variant = "{chosen}"' if kind == "safetensors" else f"name the folder {folder.path}"
        folder.tree.require_whole_list(f"whether {folder} has weights that are preferred to {name}", instead)
    return chosen, name


def _shards(index: Location) -> dict[str, Path]:
    weight_map = read_json(index.fetched()).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(s, str) for s in weight_map.values()):
        raise KilnError(f"{index} has no weight_map from tensors to files. Download it again.")
    files = {}
    for shard in set(weight_map.values()):
        # Windows has the stricter rules: it also knows drives and backslashes.
        if PureWindowsPath(shard).name != shard or shard in ("", "..") or "\0" in shard:
            raise KilnError(
                f"{index} points outside its folder, to {quoted(shard)}. Shards must lie beside their index: "
                "get the checkpoint from a source that you trust."
            )
        files[shard] = index.path.with_name(shard)
    return {name: files[shard] for name, shard in weight_map.items()}


def network_part(folder: Location, variant: str | None, listed_class: str | None = None) -> Part:
    if (config := folder.json("config.json")) is None:
        raise KilnError(f"{folder} has no config.json. Download it, or name the folder that has one.")
    if isinstance(quantized := config.get("quantization_config"), dict):
        method = shortened(str(quantized.get("quant_method", "bitsandbytes")))
        raise KilnError(f"{folder} is quantized with {method}, which cannot be built. {UNQUANTIZED}")
    class_name = listed_class or class_in(config)
    chosen, name = choose_weights(folder, variant)
    if name.endswith(".json"):
        part: Part = ShardedPart(folder, class_name, config, _shards(folder / name))
    else:
        part = Part(folder, class_name, config, [(folder / name).path])
    part.variant = chosen
    return part


def has_usual_name(name: str) -> bool:
    return bool(_SHARD_INDEX.fullmatch(name) or _WEIGHTS.fullmatch(name))


def has_weights(folder: Location) -> bool:
    return any(map(has_usual_name, folder.names()))


def pattern_hint(run: Location) -> str | None:
    """Says what to name instead of a folder of numbered checkpoints."""
    numbered = next(filter(None, (re.fullmatch(r"(checkpoint-)[0-9]+", name) for name in run.names())), None)
    return f"To take its newest checkpoint, name {run / numbered[1]}*." if numbered else None


def sole_file(location: Location) -> Location:
    """Returns the location itself if it is a file, or else the one weights file in it."""
    if location.is_file():
        return location
    location.tree.require_whole_list(f"which file of {location} is meant", "name the file")
    files = weight_files(location)
    preferred = [name for name in files if name.endswith(".safetensors")] or files
    if len(preferred) == 1:
        return location / preferred[0]
    if files:
        raise KilnError(f"{location} has {len(files):,} files of weights. Name one of its files: {first_few(files)}.")
    cure = pattern_hint(location) or "Name a file of weights, or the folder that has one."
    raise KilnError(f"{location} has no model_index.json and no file of weights. {cure}")


def authors_class(folder: Location) -> str | None:
    """Returns the class of a folder that a model's authors have saved with their own code."""
    class_name = class_in(folder.json("config.json") or {})
    return class_name if class_name in AUTHORS_CLASSES else None


def is_of_a_library(folder: Location) -> bool:
    """Says whether a folder has a config that is for diffusers or transformers."""
    return "config.json" in folder.names() and not authors_class(folder)


def first_file(folder: Location) -> Location:
    """Returns the one weights file in a folder, or the first of the weights that a model's authors have saved there."""
    if not authors_class(folder):
        return sole_file(folder)
    name = choose_weights(folder, None)[1]
    return folder / (min(_shards(folder / name).values()).name if name.endswith(".json") else name)


def config_beside(file: Location) -> Config | None:
    """Returns the config of a file that was named inside a diffusers or transformers folder."""
    is_beside = _WEIGHTS.fullmatch(file.path.name) and is_of_a_library(file.parent)
    return file.parent.json("config.json") if is_beside else None


def tokenizer_part(folder: Location) -> Part:
    names = folder.names()
    # What prepares only pictures has no vocabulary.
    needed = VOCABULARIES if "tokenizer_config.json" in names else (*VOCABULARIES, *PROCESSOR_CONFIGS)
    if not any(name in names for name in needed):
        raise KilnError(f"{folder} has no vocabulary (tokenizer.json, vocab.json or spiece.model). Download it.")
    return Part(folder, None, {}, [(folder / name).path for name in TOKENIZER_FILES if name in names])

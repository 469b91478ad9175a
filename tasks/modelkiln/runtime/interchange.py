"""Says whether a pipeline can take another model's weights. It compares what their files mean, not their spelling."""

import functools
import inspect
import json
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import diffusers
import transformers

from modelkiln.models import find_family, find_network
from modelkiln.models.spec import NOT_IN_GRAPH, Config, WeightlessPart
from modelkiln.runtime.assembly import Assembly
from modelkiln.runtime.pipeline import make_part
from modelkiln.runtime.schedulers import make_scheduler, read_keys
from modelkiln.runtime.tokenizers import read_tokenizer
from modelkiln.store import digests
from modelkiln.store.keys import File

_TOKENIZER_KEYS = ("model_max_length", "padding_side", "truncation_side", "chat_template")
_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")
_STATE = ("padding", "truncation", "decoder")
"""Each call sets the first two of these parts of a tokenizer, and encoding does not use the last."""
_tokenizers: dict[str, dict[str, Any]] = {}
"""This holds what each tokenizer does, by the digest of its files, as a server may compare them at every request."""


@functools.cache
def _bare_scheduler(pipeline: str, config: str, name: str) -> dict[str, Any]:
    """Returns the keys of a pipeline's scheduler. Making a pipeline corrects some, and saving it stores them so."""
    pipeline_class = getattr(diffusers, pipeline)
    parts = dict.fromkeys(inspect.signature(pipeline_class).parameters)
    scheduler = pipeline_class(**parts | {"scheduler": make_scheduler(json.loads(config), name)}).scheduler
    class_name = type(scheduler).__name__
    return {"class": class_name, **read_keys({**scheduler.config, "_class_name": class_name})}


def _behaviour(reader: Any) -> dict[str, Any]:
    """Returns all that decides what a tokenizer, or a processor of pictures, gives."""
    if isinstance(reader, transformers.ProcessorMixin):
        parts = (getattr(reader, name) for name in reader.get_attributes())
        return {key: value for part in parts for key, value in _behaviour(part).items()}
    if not hasattr(reader, "backend_tokenizer"):
        return {key: value for key, value in reader.to_dict().items() if "processor" not in key}
    backend = json.loads(reader.backend_tokenizer.to_str())
    found = {key: getattr(reader, key) for key in (*_TOKENIZER_KEYS, *_SPECIAL_TOKENS)}
    found["vocabulary"] = digests.of_json(backend.pop("model"))
    return found | {key: digests.of_json(value) for key, value in backend.items() if key not in _STATE}


def _digest(files: Mapping[str, File]) -> str:
    return digests.of_json({name: file.digest for name, file in files.items()})


def _tokenizer(assembly: Assembly, name: str, opened: Any = None) -> dict[str, Any]:
    files = assembly.tokenizers[name]
    if (key := _digest(files)) not in _tokenizers:
        component = find_family(assembly.family).parts[name]
        _tokenizers[key] = _behaviour(read_tokenizer(component, files) if opened is None else opened)
    return _tokenizers[key]


def _options(assembly: Assembly) -> dict[str, Any]:
    """Returns what a pipeline is made with besides its parts, and what its calls get."""
    parameters = inspect.signature(getattr(diffusers, assembly.pipeline)).parameters
    found = {name: parameter.default for name, parameter in parameters.items() if isinstance(parameter.default, bool)}
    for name, option in assembly.pipeline_options.items():
        if isinstance(option, WeightlessPart) and not option.parts:
            found |= {f"{name}'s {key}": value for key, value in _behaviour(make_part(option, {})).items()}
        else:
            found[name] = option
    return found | {**assembly.rules.defaults, "steps and guidance": assembly.rules.defaults_from}


def _configs(ours: Config, theirs: Config, read: Collection[str]) -> tuple[Config, Config]:
    """Returns the keys of two configs of one graph that can change a picture. Both have their defaults filled in."""
    keys = [key for key in ours if key in theirs and key[0] != "_" and (key in read or key not in NOT_IN_GRAPH)]
    return {key: ours[key] or None for key in keys}, {key: theirs[key] or None for key in keys}


def _pairs(
    ours: Assembly, theirs: Assembly, tokenizers: Mapping[str, Any]
) -> Iterator[tuple[str, Mapping[str, Any], Mapping[str, Any]]]:
    """Yields what each part of two pipelines does. A pair is worked out only if those before it are equal."""
    both = ours, theirs
    first, second = ({"class": one.pipeline, "set of parts": sorted({*one.networks, *one.tokenizers})} for one in both)
    yield "pipeline", first, second
    yield "pipeline", _options(ours), _options(theirs)
    if (ours.scheduler_config, ours.scheduler) != (theirs.scheduler_config, theirs.scheduler):
        first, second = (_bare_scheduler(one.pipeline, json.dumps(one.scheduler_config), one.scheduler) for one in both)
        yield "scheduler", first, second
    for name, member in ours.networks.items():
        # transformers rewrites a config as it saves it, and all that matters in one of its configs is in the graph.
        if not (network := find_network(member.network)).architecture.config_class:
            yield f"config of its {name}", *_configs(member.config, theirs.networks[name].config, network.pipeline_keys)
    for name in ours.tokenizers:
        if _digest(ours.tokenizers[name]) != _digest(theirs.tokenizers[name]):
            yield name, _tokenizer(ours, name, tokenizers.get(name)), _tokenizer(theirs, name)


def _observed_pairs(ours: Assembly, theirs: Assembly) -> Iterator[tuple[str, Mapping[str, Any], Mapping[str, Any]]]:
    """Yields what two pipelines of no family are made of. Nothing is known of what their files mean."""

    def made_of(one: Assembly) -> dict[str, Any]:
        record = one.record or {}
        found = {"class": one.pipeline, "options": record.get("options"), "call": record.get("defaults")}
        found |= {f"config of its {part}": entry for part, entry in record.get("parts", {}).items()}
        return found | {name: _digest(files) for name, files in one.tokenizers.items()}

    yield "pipeline", made_of(ours), made_of(theirs)
    yield "scheduler", ours.scheduler_config, theirs.scheduler_config


def difference(ours: Assembly, theirs: Assembly, tokenizers: Mapping[str, Any] = {}) -> str | None:
    """Completes "That model has…" with the first thing besides weights and engines that would change its pictures.

    `tokenizers` has those of our own that are open already.
    """
    for what, first, second in _observed_pairs(ours, theirs) if ours.record else _pairs(ours, theirs, tokenizers):
        for key in sorted(first.keys() | second.keys(), key=lambda key: (key != "class", key)):
            mine, other = first.get(key), second.get(key)
            if mine != other:
                return f"another {what}: its {key} is {reprlib.repr(other)}, not {reprlib.repr(mine)}"
    return None

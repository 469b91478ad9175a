"""Lets a pipeline of engines do only what is known to work. diffusers would ignore the rest, or die of it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import torch

from modelkiln.errors import KilnError, suggest
from modelkiln.models.spec import NOT_IN_GRAPH

_CONFIG_METHODS = ("config", "to_json_string", "to_json_file", "save_config")
_MODULE_METHODS = (*_CONFIG_METHODS, "extra_repr", "register_forward_hook", "register_forward_pre_hook")
_PIPELINE_METHODS = (
    *_CONFIG_METHODS,
    *"""to components device dtype name_or_path parameters register_modules register_to_config progress_bar
    set_progress_bar_config maybe_convert_prompt maybe_free_model_hooks lora_scale""".split(),  # noqa: SIM905
)
_OLD_ARGUMENTS = ("callback", "callback_steps")
"""The pipelines that have `**kwargs` take these from there, and drop the rest."""
_CURES = {
    "lora": "Use the pipeline's load_lora_weights and set_adapters, which merge LoRAs into runtime weights, or give "
    "loras=… to modelkiln.pipeline().",
    "encode": "modelkiln.load() has the encoder's engine, or give the pipeline that module in PyTorch.",
}


def _refuse(owner: str, name: str) -> NoReturn:
    cures = (cure for word, cure in _CURES.items() if word in name.split("_"))
    raise KilnError(
        f"This {owner} runs on engines, whose layers and weights are fixed, so `{name}` cannot work. "
        + next(cures, "Leave it out, or use diffusers' own pipeline for that.")
    )


def _refusals(original: type, bases: Collection[type], allowed: Collection[str]) -> dict[str, Any]:
    """Returns a replacement for each public method and property of these bases that is not allowed."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        return lambda *_, **__: _refuse(original.__name__, name)

    found: dict[str, Any] = {}
    for name in {name for base in bases for name in vars(base) if name[0] != "_"} - set(allowed):
        if isinstance(member := inspect.getattr_static(original, name), property):
            found[name] = property(refusal(name))
        elif inspect.isfunction(member):
            found[name] = refusal(name)
    return found


def _subclass(original: type, members: Mapping[str, Any]) -> type:
    # `from_pipe` takes over only the modules whose type equals the library's.
    equality = {"__eq__": lambda cls, other: other is cls or other is original, "__hash__": lambda cls: hash(original)}
    subclass: type = type("Alike", (type(original),), equality)(original.__name__, (original,), dict(members))
    subclass.__module__ = original.__module__
    return subclass


def _stays(asked: Any, device: torch.device) -> bool:
    """Says whether an argument of `to` asks for what is already so."""
    if isinstance(asked, str | torch.device):
        return torch.device(asked).type == device.type and torch.device(asked).index in (None, device.index or 0)
    return asked is None or asked is torch.float32


def guard_module(module: Any, device: torch.device) -> None:
    """Takes its layers from a module that answers from an engine. What a stand-in has set on it stays."""
    original: Any = type(module)
    owner = original.__name__
    layers = {*module._modules, *module._parameters, *module._buffers}
    for table in (module._modules, module._parameters, module._buffers):
        table.clear()

    def get(self: Any, name: str) -> Any:
        return _refuse(owner, name) if name in layers else original.__getattr__(self, name)

    def put(self: Any, name: str, value: Any) -> None:
        if name[0] != "_" and (name in layers or (name in vars(self) and not callable(vars(self)[name]))):
            _refuse(owner, f"{name} = …")
        original.__setattr__(self, name, value)

    def to(self: Any, *arguments: Any, **named: Any) -> Any:
        if not all(_stays(each, device) for each in (*arguments, named.get("device"), named.get("dtype"))):
            raise KilnError(
                f"This {owner} runs on an engine, and is float32 on {device} to its pipeline. Leave `to` out, and "
                "choose with precision=… and backend=… in modelkiln.pipeline()."
            )
        return self

    def register_to_config(self: Any, **changes: Any) -> None:
        for name in changes.keys() - NOT_IN_GRAPH:
            _refuse(owner, f"config.{name} = …")
        original.register_to_config(self, **changes)

    members = _refusals(original, original.__mro__, _MODULE_METHODS)
    members |= {"device": device, "dtype": torch.float32, "to": to, "__getattr__": get, "__setattr__": put}
    # diffusers looks among these for its offloading hooks, and for a cache's state.
    members |= {
        "modules": lambda self: iter([self]),
        "eval": lambda self: self,
        "_reset_stateful_cache": lambda self: None,
    }
    members |= {"register_to_config": register_to_config, "cache_context": lambda *_, **__: contextlib.nullcontext()}
    module.__class__ = _subclass(original, members)


def guard_pipeline(pipeline: Any, defaults: Mapping[str, Any]) -> None:
    """Refuses what a pipeline inherits for changing its modules, and arguments that its call would swallow."""
    original = type(pipeline)
    signature = inspect.signature(original.__call__)
    known = [name for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD][1:]
    known += _OLD_ARGUMENTS * (len(known) + 1 < len(signature.parameters))

    @functools.wraps(original.__call__)
    def call(self: Any, *arguments: Any, **named: Any) -> Any:
        if unknown := next((name for name in named if name not in known), None):
            hint = suggest(unknown, known, otherwise=()) or "Leave it out."
            raise KilnError(f"{original.__name__} has no argument `{unknown}`. {hint}")
        return original.__call__(self, *arguments, **{**defaults, **named})

    # Its own methods work through the modules, which have their own guards.
    members = _refusals(original, original.__mro__[1:], (*_PIPELINE_METHODS, *vars(original)))
    pipeline.__class__ = _subclass(original, members | {"__call__": call})

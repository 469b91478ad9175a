"""Lets a pipeline of engines do only what is known to work. diffusers would ignore the rest, or die of it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import diffusers
import torch

from modelkiln.errors import KilnError, suggest
from modelkiln.models.spec import NOT_IN_GRAPH
from modelkiln.runtime import schedulers
from modelkiln.runtime.arguments import for_call, for_encoding
from modelkiln.runtime.assembly import CallRules
from modelkiln.runtime.prompts import encode_whole
from modelkiln.util import progress
from modelkiln.util.wildcards import matching

_CONFIG_METHODS = ("config", "to_json_string", "to_json_file", "save_config")
_MODULE_METHODS = (*_CONFIG_METHODS, "extra_repr", "register_forward_hook", "register_forward_pre_hook")
_PIPELINE_METHODS = (
    *_CONFIG_METHODS,
    *"""to components device dtype name_or_path parameters register_modules register_to_config progress_bar
    set_progress_bar_config maybe_convert_prompt maybe_free_model_hooks lora_scale numpy_to_pil""".split(),  # noqa: SIM905
)
_OLD_ARGUMENTS = ("callback", "callback_steps")
"""The pipelines that have `**kwargs` take these from there, and drop the rest."""
_ENCODING_METHODS = ("encode_prompt", "_encode_prompt")
"""A pipeline tokenizes its prompts in the first of these that it has."""
_CURES = {
    "lora": "Use the pipeline's load_lora_weights and set_adapters, which merge LoRAs into runtime weights, or give "
    "loras=… to modelkiln.pipeline().",
    "encode": "This pipeline was made without the encoder's engine. Make it again without build=False, or from a "
    "bundle that has the encoder.",
    "inversion": "List the files as `embeddings` in the model's settings, which builds their tokens into the engines.",
    "ip": "Name the adapter in the model's settings, which puts it into the denoiser's engine.",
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


def _device_in(owner: str, asked: Collection[Any]) -> torch.device | None:
    """Returns the device among the arguments of `to`, and refuses any other type than float32."""
    devices = [value for value in asked if isinstance(value, str | int | torch.device)]
    if any(value is not None and value is not torch.float32 for value in asked if value not in devices):
        raise KilnError(
            f"This {owner} runs on an engine, and is float32 to its pipeline. Leave the type out, and choose one with "
            "the setting `precision`."
        )
    try:
        return torch.empty(0, device=devices[0]).device if devices else None
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise KilnError(f"torch cannot use the device {devices[0]!r}: {cause}. Leave `to` out.") from None


def _placed(owner: str, device: torch.device) -> dict[str, Any]:
    """Returns the members of a module whose engine stays where it is, and that is float32 to its pipeline."""
    home = device

    def to(self: Any, *arguments: Any, **named: Any) -> Any:
        nonlocal device
        asked = _device_in(owner, (*arguments, named.get("device"), named.get("dtype"))) or device
        if asked != device and asked.type != home.type:
            progress.warn(f"The pipeline's tensors go to {asked}. The engine of its {owner} stays on {home}.")
        device = asked
        return self

    members = {"device": property(lambda _: device), "dtype": torch.float32, "to": to}
    # diffusers looks for a cache's state with these.
    return members | {
        "_reset_stateful_cache": lambda self: None,
        "cache_context": lambda *_, **__: contextlib.nullcontext(),
    }


def stay_in_float32(module: Any, device: torch.device) -> None:
    """Has a module that keeps its layers, and has no weights in them, say where its engine is."""
    module.__class__ = _subclass(type(module), _placed(type(module).__name__, device))


def guard_module(module: Any, device: torch.device, allowed: Collection[str] = ()) -> None:
    """Takes its layers from a module that answers from an engine.

    What a stand-in has set on it stays, as do the methods and attributes that match the `allowed` patterns.
    """
    original: Any = type(module)
    owner = original.__name__
    layers = {*module._modules, *module._parameters, *module._buffers}
    for table in (module._modules, module._parameters, module._buffers):
        table.clear()
    kept = {name for pattern in allowed for name in matching(dir(module), pattern)}

    def get(self: Any, name: str) -> Any:
        return _refuse(owner, name) if name in layers else original.__getattr__(self, name)

    def put(self: Any, name: str, value: Any) -> None:
        is_fixed = name in layers or (name in vars(self) and not callable(vars(self)[name]))
        if name[0] != "_" and is_fixed and name not in kept:
            _refuse(owner, f"{name} = …")
        original.__setattr__(self, name, value)

    def register_to_config(self: Any, **changes: Any) -> None:
        for name in changes.keys() - NOT_IN_GRAPH:
            _refuse(owner, f"config.{name} = …")
        original.register_to_config(self, **changes)

    members = _refusals(original, original.__mro__, (*_MODULE_METHODS, *kept))
    members |= _placed(owner, device) | {"eval": lambda self: self}
    members |= {"__getattr__": get, "__setattr__": put, "register_to_config": register_to_config}
    # diffusers looks among these for its offloading hooks.
    members["modules"] = lambda self: iter([self])
    module.__class__ = _subclass(original, members)


def guard_joined(joined: Any, modules: Sequence[Any]) -> None:
    """Has a module that only calls others be where they are. The library would look for a parameter to tell."""

    def to(self: Any, *arguments: Any, **named: Any) -> Any:
        for module in modules:
            module.to(*arguments, **named)
        return self

    members = {"device": property(lambda _: modules[0].device), "dtype": torch.float32, "to": to}
    joined.__class__ = _subclass(type(joined), members | {"modules": lambda self: iter([self])})


class Additions(NamedTuple):
    """Holds what every pipeline around one denoiser does beyond diffusers' own."""

    rules: CallRules
    methods: dict[str, Callable[..., Any]]
    around: Mapping[str, Callable[..., Any]] = {}
    """The pipeline class of each of these names is called through that function."""

    def call(self, original: Any, draw: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        around = self.around.get(original.__name__)
        return around(draw, **arguments) if around else draw(**arguments)


def _by_name(signature: inspect.Signature, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    given = signature.bind_partial(None, *positional).arguments
    del given["self"]
    return dict(**given, **named)


def _refuse_unknown(original: type, given: Collection[str], known: Collection[str]) -> None:
    if unknown := next((name for name in given if name not in known), None):
        hint = suggest(unknown, known, otherwise=()) or "Leave it out."
        raise KilnError(f"{original.__name__} has no argument `{unknown}`. {hint}")


def _guarded_call(original: type, additions: Additions) -> Callable[..., Any]:
    signature = inspect.signature(original.__call__)
    parameters = signature.parameters
    known = [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD][1:]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        known += _OLD_ARGUMENTS

    @functools.wraps(original.__call__)
    def call(self: Any, *positional: Any, **named: Any) -> Any:
        _refuse_unknown(original, named, known)
        given = _by_name(signature, positional, named)
        with schedulers.explained(self):
            return additions.call(
                original, functools.partial(original.__call__, self), for_call(given, parameters, additions.rules)
            )

    return call


def _guarded_modular_call(original: Any, known: Collection[str], additions: Additions) -> Callable[..., Any]:
    parameters = {name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=0) for name in known}

    @functools.wraps(original.__call__)
    def call(self: Any, state: Any = None, output: Any = None, **named: Any) -> Any:
        _refuse_unknown(original, named, known)
        draw = functools.partial(original.__call__, self, state, output)
        return additions.call(original, draw, for_call(named, parameters, additions.rules))

    return call


def _guarded_encoding(method: Callable[..., Any], rules: CallRules) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def encode(self: Any, *positional: Any, **named: Any) -> Any:
        given = for_encoding(_by_name(signature, positional, named), signature.parameters, rules)
        if rules.prompt_limits is None:
            return method(self, **given)
        return encode_whole(self, functools.partial(method, **given), rules.prompt_limits)

    return encode


def guard_pipeline(pipeline: Any, additions: Additions) -> None:
    """Refuses what a pipeline inherits for changing its modules, and arguments that its calls would swallow."""
    original = getattr(type(pipeline), "_unguarded", type(pipeline))
    # Its own methods work through the modules, which have their own guards.
    own = [base for base in original.__mro__ if issubclass(base, diffusers.DiffusionPipeline)][:-1]
    if own:
        members = _refusals(original, original.__mro__[1:], (*_PIPELINE_METHODS, *(n for c in own for n in vars(c))))
        members["__call__"] = _guarded_call(original, additions)
    else:
        loaders = [base for base in original.__mro__ if base.__module__.startswith("diffusers.loaders")]
        known = [name for given in pipeline.blocks.inputs if (name := given.name or given.kwargs_type)]
        members = _refusals(original, loaders, _PIPELINE_METHODS)
        members["__call__"] = _guarded_modular_call(original, known, additions)
    members |= {name: staticmethod(method) for name, method in additions.methods.items()}
    members |= {"_unguarded": original, "_additions": additions}
    if encoding := next((name for name in _ENCODING_METHODS if hasattr(original, name)), None):
        members[encoding] = _guarded_encoding(getattr(original, encoding), additions.rules)
    pipeline.__class__ = _subclass(original, members)


def offer(pipeline: Any, methods: Mapping[str, Callable[..., Any]]) -> None:
    """Gives methods to a pipeline, and to those that are made of it from now on."""
    pipeline._additions.methods.update(methods)
    guard_pipeline(pipeline, pipeline._additions)


@functools.cache
def guard_new_pipelines() -> None:
    """Has each of diffusers' own pipelines guarded as it is given a denoiser that has `Additions`.

    `from_pipe` offers no other hook, and its pipelines would lose the settings that their calls must apply.
    """
    register = diffusers.DiffusionPipeline.register_modules

    @functools.wraps(register)
    def register_modules(self: Any, **modules: Any) -> None:
        register(self, **modules)
        if not type(self).__module__.startswith("diffusers."):
            return
        for module in modules.values():
            if isinstance(additions := getattr(module, "__dict__", {}).get("_additions"), Additions):
                guard_pipeline(self, additions)

    diffusers.DiffusionPipeline.register_modules = register_modules

"""The defaults of a library's config, read from its source: importing it would take seconds."""

import ast
import contextlib
import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.custom import OwnArchitecture
from modelkiln.models.declaration import Architecture, Config
from modelkiln.store import memo

# Where a checkpoint came from, and what matters only to training or to generating text.
_IRRELEVANT = frozenset(
    """architectures attention_dropout classifier_dropout decoder_start_token_id dropout dropout_rate dtype
    force_upcast gradient_checkpointing initializer_factor initializer_range latents_mean latents_std model_type
    output_past sample_size scaling_factor shift_factor task_specific_params torch_dtype transformers_version
    use_cache""".split()  # noqa: SIM905
)
_NO_DEFAULT = object()


def _parameters(definition: ast.ClassDef) -> dict[str, ast.expr | None]:
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            names = [argument.arg for argument in node.args.args[1:]]
            defaults = [None] * (len(names) - len(node.args.defaults)) + node.args.defaults
            return dict(zip(names, defaults, strict=True))
    return {ast.unparse(node.target): node.value for node in definition.body if isinstance(node, ast.AnnAssign)}


def _classes(source: Path) -> dict[str, Any]:
    """Each class's parameter names, and the defaults that are literals."""
    classes = {}
    for definition in ast.parse(source.read_bytes()).body:
        if isinstance(definition, ast.ClassDef):
            parameters, literals = _parameters(definition), {}
            for name, default in parameters.items():
                with contextlib.suppress(ValueError, TypeError):
                    literals[name] = json.loads(json.dumps(ast.literal_eval(default or "_")))
            classes[definition.name] = [list(parameters), literals]
    return classes


@functools.cache
def _declared(architecture: Architecture) -> tuple[list[str], dict[str, Any]]:
    library, *modules, name = (architecture.config_class or f"{architecture.module}.{architecture.name}").split(".")
    package = importlib.util.find_spec(library)
    if package is None or package.origin is None:
        raise KilnError(f"{library} is not installed. Run: pip install {library}")
    try:
        source = Path(package.origin).parent.joinpath(*modules).with_suffix(".py")
        names, literals = memo.remembered(source, "defaults", _classes)[name]
    except (FileNotFoundError, KeyError):
        raise KilnError(
            f"This version of {library} has no {name} where modelkiln expects it. Upgrade modelkiln and {library}."
        ) from None
    return names, literals


def filled(architecture: Architecture, config: Config) -> dict[str, Any]:
    return dict(config) if isinstance(architecture, OwnArchitecture) else {**_declared(architecture)[1], **config}


def essential(architecture: Architecture, config: Config) -> dict[str, Any]:
    """Only what can change the graph, so that two spellings of one architecture are equal."""
    if isinstance(architecture, OwnArchitecture):
        return dict(config)
    names, defaults = _declared(architecture)
    # diffusers ignores a key that it does not know; transformers passes it on to the model.
    keeps_unknown = architecture.config_class is not None
    return {
        key: value
        for key, value in sorted(config.items())
        if not key.startswith("_")
        and key not in _IRRELEVANT
        and (keeps_unknown or key in names)
        and value != defaults.get(key, _NO_DEFAULT)
    }

"""Turns a user's own PyTorch module into a network."""

import functools
import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.errors import KilnError, suggest
from modelkiln.models import examples
from modelkiln.models.call import Call
from modelkiln.models.library import LibraryArchitecture
from modelkiln.models.spec import Architecture, Config, Network, OwnModule, Quantizing
from modelkiln.util.wording import one_line, quoted


@functools.cache
def _never_trust_bytecode() -> None:
    """Has the user's files compiled anew. Python trusts bytecode by the size and the second of its source."""
    usual = SourceFileLoader.path_stats

    def path_stats(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
        if installed.is_users(path):
            raise OSError("no bytecode is read or written")
        return usual(loader, path)

    SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign, assignment]


class OwnArchitecture(Architecture):
    """Names a class in the Python file whose path is `module`. Its config is the arguments of the class."""

    @property
    def libraries(self) -> list[str]:
        return []

    def load(self) -> Any:
        file = Path(self.module)
        _never_trust_bytecode()
        sys.path.insert(0, str(file.parent))
        try:
            module = importlib.import_module(file.stem)
        except Exception as error:
            raise KilnError(
                f"Importing {file} fails with {type(error).__name__}: {one_line(error)}. Correct it."
            ) from error
        if getattr(module, "__file__", None) != str(file):
            raise KilnError(f"{file} has the name of a library that is in use. Rename the file.")
        if not hasattr(module, self.name):
            classes = [name for name, value in vars(module).items() if isinstance(value, type)]
            hint = suggest(self.name, classes) or "Correct the module's `class`."
            raise KilnError(f"{file} has no class {quoted(self.name)}. {hint}")
        return getattr(module, self.name)

    def instantiate(self, config: Config) -> Any:
        model_class = self.load()
        try:
            return model_class(**config).eval()
        except Exception as error:
            raise KilnError(
                f"{self.name} cannot be made from its `arguments`: {type(error).__name__}: {one_line(error)}. "
                "Correct them."
            ) from error


def network(module: OwnModule) -> Network:
    if isinstance(module.origin, Path):
        architecture: Architecture = OwnArchitecture(module.class_name, str(module.origin), is_own=True)
    else:
        architecture = LibraryArchitecture.of(module.origin, module.class_name)
    call, quantizing = Call(module.method, constants=module.constants), Quantizing(is_denoiser=False)
    seeded = {} if isinstance(module.origin, Path) else {"input_ids": examples.any_tokens}
    return Network(module.name, architecture, lambda *_: module.signature, call, examples=seeded, quantizing=quantizing)

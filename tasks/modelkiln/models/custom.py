"""Turns a user's own PyTorch module into a network."""

import importlib
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError, suggest
from modelkiln.models.spec import Architecture, Config, Network, OwnModule


class OwnArchitecture(Architecture):
    """Names a class in the Python file whose path is `module`. Its config is the arguments of the class."""

    @property
    def libraries(self) -> list[str]:
        return []

    def load(self) -> Any:
        file = Path(self.module)
        # Python trusts compiled files by their size and the second of their last change, so it must find none.
        sys.dont_write_bytecode, usual = True, sys.pycache_prefix
        with tempfile.TemporaryDirectory() as empty:
            sys.path.insert(0, str(file.parent))
            sys.pycache_prefix = empty
            try:
                module = importlib.import_module(file.stem)
            except Exception as error:
                raise KilnError(f"Importing {file} fails with {type(error).__name__}: {error}. Correct it.") from error
            finally:
                sys.pycache_prefix = usual
        if getattr(module, "__file__", None) != str(file):
            raise KilnError(f"{file} has the name of a library that is in use. Rename the file.")
        if not hasattr(module, self.name):
            classes = [name for name, value in vars(module).items() if isinstance(value, type)]
            raise KilnError(f"{file} has no class {self.name!r}. {suggest(self.name, classes)}")
        return getattr(module, self.name)

    def instantiate(self, config: Config) -> Any:
        model_class = self.load()
        try:
            return model_class(**config).eval()
        except Exception as error:
            raise KilnError(
                f"{self.name} cannot be made from its `arguments`: {type(error).__name__}: {error}. Correct them."
            ) from error


def network(module: OwnModule) -> Network:
    signature = module.signature

    def forward(model: Any, /, **tensors: Any) -> list[Any]:
        result = model(**tensors)
        if isinstance(result, Mapping) and set(signature.outputs) <= set(result):
            return [result[name] for name in signature.outputs]
        if len(results := list(result) if isinstance(result, tuple | list) else [result]) != len(signature.outputs):
            raise KilnError(f"it returns {len(results)} values, and `outputs` names {len(signature.outputs)}")
        return results

    return Network(module.name, OwnArchitecture(module.class_name, str(module.file)), lambda *_: signature, forward)

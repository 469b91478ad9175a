"""Changes and watches PyTorch modules. Importing this imports no torch."""

from collections.abc import Callable, Collection
from typing import Any

NOT_PLAIN = "<an object>"
# The first has what a pipeline's calls get, and the second a config that says no more about the layers.
_UNWATCHED = ("_additions", "_internal_dict")
_ABSENT = object()


def replace_tensors(model: Any, make: Callable[[str, Any], Any]) -> None:
    """Replaces each parameter and buffer with `make(name, tensor)`. Tied ones stay tied."""
    made: dict[int, Any] = {}
    # Holding the originals keeps their ids from being used again.
    originals = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for name, tensor in originals:
        if id(tensor) not in made:
            made[id(tensor)] = make(name, tensor)
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        (owner._parameters if attribute in owner._parameters else owner._buffers)[attribute] = made[id(tensor)]


def full_config(model: Any) -> dict[str, Any]:
    """Returns a module's own config, which has the defaults filled in."""
    config = model.config.to_dict() if hasattr(model, "config_class") else model.config
    return {key: value for key, value in config.items() if not key.startswith("_")}


def _attributes(layer: Any) -> dict[str, Any]:
    """Returns a layer's attributes, with a copy of each table of its layers, weights and hooks."""
    return {
        name: dict(value) if name[0] == "_" and isinstance(value, dict) else value
        for name, value in vars(layer).items()
    }


def _is_same(first: Any, second: Any) -> bool:
    try:
        return first is second or bool(first == second)
    except Exception:  # Tensors do not say whether they are equal.
        return False


class Watch:
    """Notices what is set on a module and its layers. A graph is made of the module as it was built."""

    def __init__(self, module: Any) -> None:
        self._layers = [(path, layer, _attributes(layer)) for path, layer in module.named_modules()]

    def changes(self) -> dict[str, Any]:
        """Returns each attribute that differs by its dotted name, with its value if JSON can hold that."""
        found = {}
        for path, layer, before in self._layers:
            if not _is_same(now := vars(layer), before):
                for name in sorted(now.keys() - _UNWATCHED):
                    if not _is_same(value := now[name], before.get(name, _ABSENT)):
                        is_plain = value is None or isinstance(value, bool | int | float | str)
                        found[f"{path}.{name}".lstrip(".")] = value if is_plain else NOT_PLAIN
        return found

    def accept(self, but: Collection[str]) -> None:
        """Takes what has changed for the module's own doing, but for these attributes."""
        for path, layer, before in self._layers:
            if not _is_same(vars(layer), before):
                for name, value in _attributes(layer).items():
                    if f"{path}.{name}".lstrip(".") not in but:
                        before[name] = value

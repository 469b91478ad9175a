"""Turns a recipe's float weights into the slots that a quantized graph has."""

import functools
import inspect
from pathlib import Path
from typing import NamedTuple

from modelkiln import plugins
from modelkiln.quantize.layout import Layout
from modelkiln.quantize.schemes import Scheme, find_scheme
from modelkiln.sources.own_code import code_of
from modelkiln.sources.parts import Contents
from modelkiln.store import digests
from modelkiln.weights import operations
from modelkiln.weights.expression import Held, Tensor


@functools.cache
def plugin_code(scheme: Scheme) -> str | None:
    """Digests the plugin that defines a scheme, with its imports. The version of `export` covers a built-in scheme."""
    for module in plugins.modules():
        if getattr(module, "SCHEME", None) is scheme:
            files, libraries = code_of(Path(inspect.getfile(module)), besides=["modelkiln"])
            return digests.of_json([{name: file.digest for name, file in files.items()}, libraries])
    return None


class Quantize(NamedTuple):
    """Replaces each quantized layer's weight with its codes and scales. A `Held` weight is a loaded engine's codes."""

    layout: Layout
    plugin_code: str | None = None

    def apply(self, contents: Contents) -> Contents:
        slots: dict[str, Tensor] = {}
        for layer in self.layout.quantized.layers:
            if not isinstance(contents.named[layer.weight], Held):
                slots |= find_scheme(layer.quantization).slots(layer, contents.named)
        if self.plugin_code:
            slots = {name: operations.versioned(slot, self.plugin_code) for name, slot in slots.items()}
        return contents.updated(slots)

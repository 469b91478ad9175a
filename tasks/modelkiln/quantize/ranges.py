"""Finds the ranges of a network's activations: in a file that `calibrate` wrote, or in an fp8 checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from modelkiln.errors import KilnError, newer_format
from modelkiln.quantize.layout import Layout
from modelkiln.quantize.schemes import Ranges, find_scheme
from modelkiln.sources.parts import Contents, Part
from modelkiln.store.layout import CALIBRATION_FORMAT
from modelkiln.util.wording import shortened
from modelkiln.weights import operations
from modelkiln.weights.expression import Tensor, origin
from modelkiln.weights.formats.index import header_of, stored_tensors
from modelkiln.weights.formats.packed import INPUT_SCALES

FORMAT_KEY, CLASS_KEY = "modelkiln_calibration", "class"


def range_name(layer: str, of: str) -> str:
    return f"{layer}.{of}_range"


def _in_calibration(path: Path, class_name: str) -> Ranges:
    metadata = header_of(path).metadata
    cure = "Name the calibration of a model of the same architecture."
    if FORMAT_KEY not in metadata:
        raise KilnError(f"{path} is not a calibration. Name a file that the `calibrate` task wrote.")
    if metadata[FORMAT_KEY] != str(CALIBRATION_FORMAT):
        raise newer_format(path)
    if (theirs := metadata.get(CLASS_KEY)) != class_name:
        raise KilnError(
            f"{path} is the calibration of the class {shortened(str(theirs))}, and this is {class_name}. {cure}"
        )
    stored = stored_tensors(path)

    def find(layer: str, of: str, size: int) -> Tensor:
        if (found := stored.get(range_name(layer, of))) is None:
            raise KilnError(
                f"{path} has no range for {layer}: it is of another architecture, or that layer was given only zeros. "
                f'Calibrate this model with other prompts, or add "{layer}" to keep_float.'
            )
        if list(found.shape) != [size]:
            raise KilnError(f"{path} has shape {found.shape} in its ranges for {layer}, which needs {[size]}. {cure}")
        return found

    return find


def carries_input_scales(part: Part) -> bool:
    """Says whether a part is in a file of fp8 weights that has the scales of their inputs too."""
    if not part.location.is_file():
        return False
    tensors = header_of(part.files[0]).tensors
    layers = (name.rpartition(".")[0] for name in tensors if name.endswith(INPUT_SCALES))
    return any((weight := tensors.get(f"{layer}.weight")) and weight.dtype == "F8_E4M3" for layer in layers)


def input_scales(part: Part, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the scale of each layer's input, by the module's name for that layer."""
    stored, found = stored_tensors(part.files[0]), dict[str, Tensor]()
    for name, weight in ((name, origin(tensor)) for name, tensor in tensors.items() if name.endswith(".weight")):
        beside = (stored.get(weight.name.removesuffix(".weight") + suffix) for suffix in INPUT_SCALES)
        if weight.dtype == "F8_E4M3" and (scale := next(filter(None, beside), None)):
            if any(size != 1 for size in scale.shape):
                raise KilnError(
                    f"{scale.name} in {scale.file} is not one number. Set calibration_prompts to calibrate."
                )
            found[name.removesuffix(".weight")] = scale
    return found


class AddGains(NamedTuple):
    """Adds to a recipe's tensors the gains of quantized activations."""

    layout: Layout
    quantization: str
    source: Path | Part
    """The ranges are in this calibration, or follow from this part's own scales of inputs."""
    class_name: str

    def apply(self, contents: Contents) -> Contents:
        scheme = find_scheme(self.quantization)
        if isinstance(self.source, Path):
            return contents.updated(scheme.gains(self.layout.quantized, _in_calibration(self.source, self.class_name)))
        scales, largest = input_scales(self.source, contents.named), scheme.limits[1]
        gains = scheme.gains(self.layout.quantized, lambda layer, *_: operations.scaled(scales[layer], largest))
        return contents.updated(gains)

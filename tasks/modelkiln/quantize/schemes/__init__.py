"""Lists the quantizations. Each is one class, with its weights, its nodes, its bound and its targets.

Planning imports this package, so a method that needs NumPy, ONNX or torch imports it when it is called.
"""

import functools
import re

from modelkiln import plugins
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes.base import W4, W8, Ranges, Scheme
from modelkiln.quantize.schemes.calibrated import CalibratedScheme, Fp8, Int8
from modelkiln.quantize.schemes.dynamic import MXFP8, NVFP4, W8A8, DynamicScheme
from modelkiln.util.dtypes import PRECISIONS

__all__ = ["CalibratedScheme", "DynamicScheme", "Ranges", "Scheme", "find_scheme", "schemes"]


@functools.cache
def schemes() -> dict[str, Scheme]:
    """Returns every quantization by its name, with the `SCHEME` of each plugin."""
    found: dict[str, Scheme] = {scheme.name: scheme for scheme in (W8(), W4(), Int8(), Fp8(), W8A8(), NVFP4(), MXFP8())}
    for scheme in plugins.declared("SCHEME"):
        name = str(getattr(scheme, "name", ""))
        has_own_name = re.fullmatch("[a-z][a-z0-9]*", name) and name not in (*found, *PRECISIONS)
        if not (isinstance(scheme, Scheme) and has_own_name and hasattr(scheme, "tolerance")):
            raise KilnError(
                f"A plugin's SCHEME, {name!r}, cannot be added. It must be an instance of Scheme, with a tolerance, "
                "and with a name of lower-case letters and digits that no precision or other quantization has."
            )
        found[name] = scheme
    return found


def find_scheme(name: str) -> Scheme:
    if name not in schemes():
        raise KilnError(f"The quantization {name} is not known here. Name its plugin in MODELKILN_PLUGINS.")
    return schemes()[name]

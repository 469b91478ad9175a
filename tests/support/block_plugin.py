"""A quantization that the package knows nothing of. With MODELKILN_PLUGINS=block_plugin, `unet_mx8` can be built."""

from modelkiln.quantize.schemes import Scheme


class Microscaled8(Scheme):
    """Has 8-bit weights in blocks of 32, each of which is scaled by a power of two."""

    name = "mx8"
    tolerance = 0.05
    backends = ("onnxruntime",)
    block = 32

    def scales(self, rows, grid, step):
        import numpy as np

        return np.exp2(np.ceil(np.log2(super().scales(rows, grid, step))))


SCHEME = Microscaled8()

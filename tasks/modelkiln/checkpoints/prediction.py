"""What a denoiser was trained to predict. No graph depends on it, but a scheduler must be told."""

import contextlib
import re

from modelkiln.checkpoints.files import read_json
from modelkiln.checkpoints.single_file import SingleFile
from modelkiln.checkpoints.trees import Place

_SD2_BASE_STEPS = "875000"


def in_folder(pipeline: Place) -> str | None:
    if "scheduler_config.json" not in (pipeline / "scheduler").names():
        return None
    stated = read_json((pipeline / "scheduler" / "scheduler_config.json").path).get("prediction_type")
    return stated if isinstance(stated, str) else "epsilon"


def marked_in(file: SingleFile) -> str | None:
    """From the marks that trainers and web UIs leave in a file or beside it."""
    metadata = file.header["metadata"]
    if "v_pred" in file.header["tensors"] or metadata.get("ss_v_parameterization") == "True":
        return "v_prediction"
    if stated := metadata.get("modelspec.prediction_type"):
        return "v_prediction" if stated in ("v", "v_prediction") else "epsilon"
    with contextlib.suppress(OSError):
        if (yaml := file.place.path.with_suffix(".yaml")).is_file():
            is_v = re.search(rb"""^\s*parameterization:\s*["']?v\b""", yaml.read_bytes(), re.MULTILINE)
            return "v_prediction" if is_v else "epsilon"
    return "epsilon" if metadata.get("global_step") == _SD2_BASE_STEPS else None

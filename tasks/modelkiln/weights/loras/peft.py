"""Reads the settings that PEFT keeps outside an adapter's tensors: in a config beside them, or in the metadata."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from modelkiln.util import values
from modelkiln.util.wording import quoted, shortened

CONFIG = "adapter_config.json"
_TYPES = ("LORA", "LOHA", "LOKR")
# These initializations leave the model's own weights as they were.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_SUBTRACTED: dict[str, Literal["singular vectors", "first columns"]] = {
    "pissa": "singular vectors",
    "olora": "first columns",
}
# With any of these settings, an adapter is no fixed change to the weights.
_OTHER_METHODS = """layer_replication alora_invocation_tokens use_qalora use_bdlora arrow_config kasa_config
    target_parameters trainable_token_indices""".split()  # noqa: SIM905


def _patterns(stated: Mapping[str, Any] | None, read: Callable[[Any], float]) -> dict[re.Pattern[str], float]:
    return {re.compile(rf"(.*\.)?({pattern})"): read(value) for pattern, value in (stated or {}).items()}


class AdapterConfig:
    """Holds PEFT's settings for one part. With no settings, an update is not scaled."""

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self._stated = stated
        self._init = str(stated.get("init_lora_weights")).lower()
        self.subtracted = _SUBTRACTED.get(self._init)
        """Training began by taking this part out of each weight and into the adapter."""
        alpha = stated.get("lora_alpha", stated.get("alpha"))
        self._alpha = None if alpha is None else values.number(alpha)
        self._rank = values.positive(stated.get("r", 1))
        self._alphas = _patterns(stated.get("alpha_pattern"), values.number)
        self._ranks = _patterns(stated.get("rank_pattern"), values.positive)

    def why_unsupported(self) -> str | None:
        if (kind := str(self._stated.get("peft_type") or "LORA").upper()) not in _TYPES:
            return f"is PEFT's {shortened(kind)}, which is not supported. Merge it with PEFT, and build the result."
        if method := next((key for key in _OTHER_METHODS if self._stated.get(key)), None):
            return f"was trained with PEFT's {method}, which is not supported. Use a plain LoRA."
        if self._init not in _PLAIN_INITS and not self.subtracted:
            return (
                f"was started with init_lora_weights = {quoted(self._init)}, which changed the model's weights "
                "in a way that cannot be repeated. Save it as a plain LoRA with PEFT's "
                "path_initial_model_for_weight_conversion, or merge it where it was trained."
            )
        return None

    def factor(self, names: Sequence[str], rank: int | None) -> float:
        """Returns what multiplies the update of a layer that has these names. Full matrices show no rank."""

        def for_layer(patterns: Mapping[re.Pattern[str], float], otherwise: float) -> float:
            return next((value for regex, value in patterns.items() if any(map(regex.fullmatch, names))), otherwise)

        size = rank or for_layer(self._ranks, self._rank)
        alpha = for_layer(self._alphas, size if self._alpha is None else self._alpha)
        return alpha / (math.sqrt(size) if self._stated.get("use_rslora") else size)

"""Listens to TensorRT: for its errors, its progress, and its account of an engine."""

import re
import sys
from typing import Any

from modelkiln.backends.base import FEWER_WEIGHTS, Stats
from modelkiln.errors import KilnError
from modelkiln.util import progress
from modelkiln.util.wording import human_size

_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+)", re.MULTILINE)
_QUANTIZED_PRODUCT = re.compile(
    r"^Name: (?:\S*_gemm_mha.*?|.*?, LayerType: (?:gemm|correlation|\w*fusion)), (?:(?!Outputs: ).)*"
    r"Datatype: (?:Int8|FP8|Int4|FP4)",
    re.MULTILINE,
)
_ACTIVATIONS = re.compile(r"Total Activation Memory: (\d+)")
# After this line, the total leaves out the tensors that a plan allocates for itself as it runs.
_OWN_ALLOCATION = "Enable Runtime Tensor Allocation"
_OVER_BUDGET = re.compile(r"Exceeded mem budget of (\d+)\. Need (\d+)")
_TOO_MANY_ELEMENTS = re.compile(r"tensor volume exceeds|exceeds the maximum supported element count")
_OLD_ELEMENT_LIMIT = re.compile(r"exceeds (2147483647|\(?2\^31)")
_SMALLER_SIZES = "Lower the batch or the sizes; in a range, the largest value counts."
# These order the streams, work out shapes on the host or manage memory.
_NOT_KERNELS = ("signal", "wait", "shape_call", "cast", "reshape", "allocate", "deallocate")
_FUSED_ATTENTION = "_gemm_mha"
_IN_ACCOUNT = ("LayerType: ", "Total Activation Memory: ", _OWN_ALLOCATION, "Exceeded mem budget")


class Log:
    """Holds a logger, which prints what is at least as severe as `shown`."""

    def __init__(self, trt: Any, shown: str = "INFO") -> None:
        errors: list[str] = []
        account: list[str] = []

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)
                if int(severity) <= int(getattr(trt.ILogger.Severity, shown)):
                    print(f"[{severity.name}] {message}", file=sys.stderr)
                if any(words in message for words in _IN_ACCOUNT):
                    account.append(message)

        self.logger, self._errors, self.account = Logger(), errors, account

    def why_too_large(self) -> str | None:
        """Says which of TensorRT's limits on size a failed call has met, if any, and what to do."""
        for error in self._errors:
            if _OLD_ELEMENT_LIMIT.search(error):
                return f"{error} {_SMALLER_SIZES} Or upgrade TensorRT: from 10.11 on, most layers take larger tensors."
            if _TOO_MANY_ELEMENTS.search(error):
                return f"{error} {_SMALLER_SIZES}"
        if not any("OutOfMemory" in error for error in self._errors):
            return None
        if budgets := _OVER_BUDGET.findall("\n".join(self.account)):
            limit, need = (human_size(int(number)) for number in budgets[-1])
            return f"it needs {need} for activations, and its limit is {limit}. {_SMALLER_SIZES} Or raise workspace_gb."
        return f"the GPU ran out of memory. {FEWER_WEIGHTS} {_SMALLER_SIZES}"

    def require(self, result: Any, what: str) -> Any:
        """Returns the result of a call that gives None or False when it fails."""
        if result is None or result is False:
            # Where there is no driver, it also complains of that after any failure.
            cause = min(reversed(self._errors), key=lambda error: "cudaError 35" in error, default="no reason given")
            cause = self.why_too_large() or cause
            self._errors.clear()  # A loaded plan may be called again.
            raise KilnError(f"TensorRT could not {what}: {cause}")
        return result

    def stats(self) -> Stats:
        """Returns what the builder has said of its engine. Only TensorRT-RTX lists kernels."""
        text = "\n".join(self.account)
        kernels = [name for name, kind in _LAYER.findall(text) if kind not in _NOT_KERNELS]
        found = {"kernels": len(kernels), "fused_attention": sum(_FUSED_ATTENTION in name for name in kernels)}
        if quantized := len(_QUANTIZED_PRODUCT.findall(text)):
            found["quantized_kernels"] = quantized
        stats: Stats = found if kernels else {}
        if _OWN_ALLOCATION in text:
            stats["note"] = "this plan allocates its own activations, and TensorRT does not say how much they take"
        elif memory := _ACTIVATIONS.findall(text):
            stats["activation_bytes"] = max(map(int, memory))
        return stats


def monitor(trt: Any) -> Any:
    """Passes on the builder's phases, which nest, and which it reports from its own threads."""
    listener = progress.listener()
    counts: dict[str, list[int]] = {}

    def report() -> None:
        phases = [f"{name} {done}/{steps}" if steps > 1 else name for name, (done, steps) in list(counts.items())]
        listener(progress.Progress(": ".join(phases[-2:]) or "building"))

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            counts[phase_name] = [0, num_steps]
            report()

        def step_complete(self, phase_name: str, step: int) -> bool:
            counts.get(phase_name, [0])[0] = step + 1
            report()
            return True

        def phase_finish(self, phase_name: str) -> None:
            counts.pop(phase_name, None)

    return Monitor()

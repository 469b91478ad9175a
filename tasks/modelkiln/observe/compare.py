"""Compares the graph of a call that was observed with the library's own call, before any engine is built from it.

Both get seeded weights. A large network is compared with fewer and narrower blocks, which run the same code.
"""

import functools
import math
import string
import traceback
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.graph import tracers
from modelkiln.graph.recorder.values import OPSET
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models import observed
from modelkiln.models.spec import ModuleSpec, ObservedCall, ObservedNetwork
from modelkiln.observe import shrinking
from modelkiln.observe.valueless import Valueless, WithoutNoise
from modelkiln.runtime.examples import example_inputs
from modelkiln.store import answers, digests
from modelkiln.util import progress
from modelkiln.util.modules import full_config, replace_tensors
from modelkiln.util.seeding import seeded_values
from modelkiln.util.wording import one_line

TOLERANCE = 1e-3
"""This bounds the relative L2 error of each output, unless rounding alone moves that by a tenth as much."""
_EXACT = 1e-5
MOST_WORK = 3_000_000_000
"""A call that is more `Valueless.work` than this would take a CPU over ten seconds each time."""
_QUICK_WORK, _MOST_EXAMPLES = 200_000_000, 3
_SMALL_NETWORK, _LARGE_TENSOR, _SLACK = 50_000_000, 2**22, 2**16
_WIDEST = 2**15


def _with_sizes(inputs: Mapping[str, Sequence[Any]], sizes: Mapping[int, int]) -> dict[str, Sequence[Any]]:
    """Gives activations the sizes that a narrower network takes."""

    def resized(size: Any) -> Any:
        # An input that is wider than any layer is a product of the config's numbers.
        factor = next((old for old in sizes if isinstance(size, int) and size > _WIDEST and not size % old), size)
        return size // factor * sizes[factor] if factor in sizes else size

    return {
        name: [kind, dtype, [size if dtype else resized(size) for size in shape]]
        for name, (kind, dtype, shape) in inputs.items()
    }


class _Trial:
    """Holds a network and one of its calls."""

    def __init__(self, module: ModuleSpec, call: ObservedCall) -> None:
        assert isinstance(module.network, ObservedNetwork)
        self._network, self.call = module.network._replace(calls=[call], number=0), call
        self.module = module._replace(network=self._network, signature=observed.signature(call))

    def wrapper(self, make: Any = None) -> Wrapper:
        wrapper = Wrapper(self.module, "fp32", ())
        if make:
            stored = wrapper.model.state_dict().keys()
            replace_tensors(wrapper.model, lambda name, tensor: make(name, tensor) if name in stored else tensor)
        return wrapper

    def inputs(self, example: Mapping[str, Any]) -> dict[str, Any]:
        known = observed.stored_values(self._network.values, example["values"])
        return example_inputs(self.module, example["sizes"]) | known

    def values_in(self, example: Mapping[str, Any]) -> int:
        return sum(math.prod(tensor.sized(example["sizes"])) for tensor in self.module.signature.inputs)

    def dry_run(self, example: Mapping[str, Any]) -> tuple[list[str], int]:
        """Returns the names of the results, and the work that a real call would be."""
        known = observed.stored_values(self._network.values, example["values"])
        inputs = {name: torch.tensor(values) for name, values in known.items()}
        for tensor in self.module.signature.inputs:
            dtype = getattr(torch, tensor.dtype or "float32")
            inputs.setdefault(
                tensor.name, Valueless(torch.empty(tensor.sized(example["sizes"]), dtype=dtype, device="meta"))
            )
        model, before = self.wrapper(lambda _, tensor: Valueless(tensor)).model, Valueless.work
        with torch.no_grad(), WithoutNoise():
            return list(observed.results_of(self.call, model, inputs)), Valueless.work - before

    def shrunken(self, example: Mapping[str, Any]) -> tuple["_Trial", int]:
        """Returns the same at a size that is quick to run, as far as the call still works, and its work."""
        model, work = self.wrapper().model, self.dry_run(example)[1]
        if sum(weight.numel() for weight in model.parameters()) <= _SMALL_NETWORK and work <= _QUICK_WORK:
            return self, work
        trial = _Trial(self.module._replace(config=full_config(model)), self.call)
        for depth in (2, 1):
            for change in shrinking.changes(trial.module.config, depth) if depth == 2 or work > _QUICK_WORK else ():
                if (module := trial.module._replace(config=change(trial.module.config))) == trial.module:
                    continue
                sizes = shrinking.resized(trial.module.config, module.config)
                for inputs in (trial.call.inputs, _with_sizes(trial.call.inputs, sizes)):
                    call = self.call._replace(inputs=inputs)
                    try:
                        names, less = _Trial(module, call).dry_run(example)
                    except Exception as error:
                        print(f"A smaller config fails with {type(error).__name__}: {one_line(error)}")
                        continue
                    if less < work:
                        trial, work = _Trial(module, call._replace(outputs=self._outputs_among(names))), less
                    break
        return trial, work

    def _outputs_among(self, names: list[str]) -> dict[str, str]:
        """Returns the call's outputs for fewer blocks, which give all their hidden states in place of later ones."""
        lost = {name.rstrip(string.digits): kind for name, kind in self.call.outputs.items() if name not in names}
        kinds = {name: self.call.outputs.get(name) or lost.get(name.rstrip(string.digits)) for name in names}
        return {name: kind for name, kind in kinds.items() if kind}


@functools.lru_cache(maxsize=32)
def _noise(shape: tuple[int, ...]) -> Any:
    values = np.random.default_rng(0).standard_normal(np.prod(shape) + _SLACK, np.float32)
    return np.multiply(values, np.float32(np.prod(shape[1:]) ** -0.5), out=values)


def _seeded(name: str, tensor: Any, ids: Any) -> Any:
    """Returns a weight's values. Large ones of one shape overlap in memory, and a vocabulary has only these rows."""
    shape = tuple(tensor.shape)
    if tensor.numel() < _LARGE_TENSOR or not tensor.is_floating_point():
        return torch.as_tensor(seeded_values(name, shape, 0)).to(tensor.dtype)
    if len(shape) == 2 and shape[0] > 2**15 and ids.size:
        table, rows = np.zeros(shape, np.float32), ids[(ids >= 0) & (ids < shape[0])]
        table[rows] = seeded_values(name, (len(rows), shape[1]), 0)
        return torch.from_numpy(table)
    start = zlib.crc32(name.encode()) % (_SLACK // 16) * 16
    return torch.from_numpy(_noise(shape)[start : start + tensor.numel()].reshape(shape))


def _error(actual: Any, expected: Any) -> float:
    actual, expected = (
        np.nan_to_num(np.asarray(array, np.float64), posinf=0, neginf=0) for array in (actual, expected)
    )
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


class _Comparison:
    def __init__(self, trial: _Trial, cases: list[dict[str, Any]]) -> None:
        self._trial = trial
        ids = [values.ravel() for case in cases for values in case.values() if values.dtype.kind == "i"]
        self._wrapper = trial.wrapper(functools.partial(_seeded, ids=np.unique(np.concatenate([[], *ids])).astype(int)))
        model, weights = tracers.record(trial.wrapper(), OPSET)
        model.graph.inputs.extend(used := [weight for weight in weights if weight.uses()])
        state = self._wrapper.model.state_dict()
        self._weights = {str(weight.name): state[weight.name].numpy() for weight in used}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena, options.log_severity_level = False, 3
        self._session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)

    def _library(self, inputs: Mapping[str, Any], noise: float = 0) -> dict[str, Any]:
        tensors = {name: torch.tensor(values) for name, values in inputs.items()}
        for name, (_, dtype, _) in self._trial.call.inputs.items():
            if noise and dtype in (None, "float32"):
                tensors[name] *= 1 + noise * torch.randn(
                    tensors[name].shape, generator=torch.Generator().manual_seed(0)
                )
        with torch.no_grad():
            results = self._wrapper.network.reference(self._wrapper.model, self._trial.module, tensors)
        return {name: result.numpy() for name, result in results.items()}

    def difference(self, inputs: Mapping[str, Any], tolerance: float = TOLERANCE) -> str | None:
        self._last = inputs, (expected := self._library(inputs))
        for (name, theirs), ours in zip(
            expected.items(), self._session.run(None, {**inputs, **self._weights}), strict=False
        ):
            if ours.shape != theirs.shape:
                return f"{name} has shape {list(ours.shape)}, not {list(theirs.shape)}"
            off = _error(ours, theirs)
            if off > tolerance and off > 10 * _error(self._library(inputs, 1e-7)[name], theirs):
                return f"{name} is off by {off:.2%}"
        return None

    def has_independent_rows(self) -> bool:
        """Says whether the library gives the last row of a batch that was compared the same beside other rows."""
        (inputs, expected), call = self._last, self._trial.call
        changed = dict(inputs)
        for name in call.batched:
            # Only activations are sure to stay valid when they are changed.
            other = inputs[name][-1:] if call.inputs[name][1] else -2 * inputs[name][-1:]
            changed[name] = np.concatenate([other, inputs[name]]) if len(inputs[name]) == 1 else inputs[name][-1:]
        found = self._library(changed)
        return all(_error(found[name][-1:], expected[name][-1:]) < TOLERANCE for name in expected)


def _findings(module: ModuleSpec, name: str) -> dict[str, Any]:
    assert isinstance(module.network, ObservedNetwork)
    call = module.network.call
    for candidate in (call, *([ObservedCall(*call.trial)] if call.trial else ())):
        trial = _Trial(module, candidate)
        examples = sorted(candidate.examples, key=trial.values_in)
        trial, work = trial.shrunken(examples[0])
        if work <= (_QUICK_WORK if candidate.trial else MOST_WORK):
            break
    else:
        return {"warning": f"{name} is too large to be compared with the library as it is traced. Run `verify` on it."}
    chosen = examples[:1]
    if work < _QUICK_WORK:
        distinct = list({str(example["sizes"]): example for example in examples}.values())
        cheap = [example for example in distinct[1:_MOST_EXAMPLES] if trial.dry_run(example)[1] < _QUICK_WORK]
        chosen += cheap or examples[1:2]
    cases = list(map(trial.inputs, chosen))
    comparison = _Comparison(trial, cases)
    if difference := next(filter(None, map(comparison.difference, reversed(cases))), None):
        return {"difference": difference}
    return {"has_independent_rows": bool(candidate.batched) and comparison.has_independent_rows()}


def is_right_at(module: ModuleSpec, call: ObservedCall, groups: Collection[Sequence[int]]) -> bool:
    """Says whether a call's graph is exact for the smallest of each of these groups of its examples."""
    trial = _Trial(module, call)
    chosen = {min(group, key=lambda index: trial.values_in(call.examples[index])) for group in groups}
    examples = sorted((call.examples[index] for index in chosen), key=trial.values_in)
    try:
        trial, work = trial.shrunken(examples[-1])
        if work > MOST_WORK:
            return False
        comparison = _Comparison(trial, cases := list(map(trial.inputs, examples)))
        return not any(comparison.difference(case, _EXACT) for case in cases)
    except Exception:  # The graph's shapes do not fit together there.
        traceback.print_exc()
        return False


def compare(module: ModuleSpec, code_version: str) -> dict[str, Any]:
    """Refuses a call whose graph is wrong, and else says what is known of it. That is remembered for all precisions."""
    network = module.network
    assert isinstance(network, ObservedNetwork)
    key = digests.of_json(["observed", code_version, installed.versions("torch"), module.config, network.key()])
    if (found := answers.recall(key)) is None:
        progress.phase("comparing the graph with the library")
        try:
            found = _findings(module, network.name)
        except (KilnError, MemoryError):
            raise
        except Exception as error:
            traceback.print_exc()
            found = {"difference": f"comparing them fails with {type(error).__name__}: {one_line(error)}"}
        finally:
            _noise.cache_clear()
        if "difference" in found:
            raise KilnError(
                f"The graph of {network.class_name} does not compute what {network.library} does: "
                f"{found['difference']}. Please report this. Unless it is the denoiser, add {network.name} to "
                "in_pytorch."
            )
        answers.keep(key, found)
    return dict(found)

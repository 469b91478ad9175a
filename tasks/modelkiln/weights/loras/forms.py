"""Turns the tensors that a LoRA has for one layer into that layer's new weight and bias."""

import math
from collections.abc import Callable, Mapping, Sequence

from modelkiln.weights import operations as op
from modelkiln.weights.expression import Reshaped, Tensor, Transposed, columns, is_stored_form
from modelkiln.weights.loras.peft import AdapterConfig

# Each set of roles that is a whole update. LoKr's are any of its first matrix with any of its second.
_HADAMARD = {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}
_FIRST = ({"lokr_w1"}, {"lokr_w1_a", "lokr_w1_b"})
_SECOND = {"lokr_w2_a", "lokr_w2_b"}
_UPDATES = (
    {"down", "up"},
    {"down", "up", "mid"},
    {"embedding_A", "embedding_B"},
    {"diff"},
    _HADAMARD,
    _HADAMARD | {"hada_t1", "hada_t2"},
    *(first | second for first in _FIRST for second in ({"lokr_w2"}, _SECOND, _SECOND | {"lokr_t2"})),
)
_MAGNITUDES = ("dora_scale", "lora_magnitude_vector")
_BESIDE_AN_UPDATE = {"alpha", "up_bias", *_MAGNITUDES}
_OF_THE_BIAS = {"diff_b", "up_bias", "bias"}
_RANKS = ("down", "embedding_A", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")


def is_whole(roles: set[str]) -> bool:
    """Says whether a layer's tensors are all of one form of update, with none missing."""
    if (update := roles - _BESIDE_AN_UPDATE - _OF_THE_BIAS) <= {"weight"}:
        return roles.isdisjoint(_BESIDE_AN_UPDATE)
    return update in _UPDATES and not roles.issuperset(_MAGNITUDES)


def _checked(tensor: Tensor, like: Tensor) -> Tensor:
    if (tensor.shape[0], columns(tensor)) != (like.shape[0], columns(like)):
        raise ValueError("a tensor has another size than its layer's")
    return tensor


class LayerUpdate:
    """Holds a LoRA's tensors for one layer, by role. Its methods raise ValueError where shapes do not fit."""

    def __init__(self, tensors: Mapping[str, Tensor], scale: float, peft: AdapterConfig, names: Sequence[str]) -> None:
        self._tensors, self._scale, self._peft, self._names = tensors, scale, peft, names
        self.changes_bias = not _OF_THE_BIAS.isdisjoint(tensors)
        self.changes_weight = not tensors.keys() <= _OF_THE_BIAS
        if not all(tensor.shape and all(tensor.shape) for role, tensor in tensors.items() if role != "alpha"):
            raise ValueError("a tensor is empty, or a single number")
        if "alpha" in tensors and math.prod(tensors["alpha"].shape) != 1:
            raise ValueError("alpha is not one number")
        self._rank = next((tensors[role].shape[0] for role in _RANKS if role in tensors), None)

    def _times(self, scale: float) -> Callable[[Tensor], Tensor]:
        """Returns what scales a factor of the update. alpha counts only where there is a rank to divide it by."""
        alpha = self._tensors.get("alpha")
        if alpha and self._rank:
            number = scale / self._rank
            return lambda tensor: op.scaled(tensor, number, alpha)
        number = scale * (1 if alpha or "diff" in self._tensors else self._peft.factor(self._names, self._rank))
        return lambda tensor: op.scaled(tensor, number)

    def _matrix(self, stem: str, core: str, times: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Tensor:
        """Returns one of LyCORIS's matrices, which may be whole, a product, or a Tucker decomposition."""
        if stem in self._tensors:
            return times(self._tensors[stem])
        left, right = self._tensors[f"{stem}_a"], self._tensors[f"{stem}_b"]
        if core in self._tensors:
            left = Transposed(Reshaped(left, [left.shape[0], columns(left)]))
            right = op.tucker(self._tensors[core], right)
        return op.product(times(left), right)

    def _update(self, scale: float) -> Tensor:
        tensors, times = self._tensors, self._times(scale)
        if "diff" in tensors:
            return times(tensors["diff"])
        if "up" in tensors:
            down = op.tucker(tensors["mid"], tensors["down"]) if "mid" in tensors else tensors["down"]
            return op.product(times(tensors["up"]), down)
        if "embedding_A" in tensors:
            return op.product(Transposed(tensors["embedding_A"]), times(Transposed(tensors["embedding_B"])))
        if "hada_w1_a" in tensors:
            return op.hadamard(self._matrix("hada_w1", "hada_t1", times), self._matrix("hada_w2", "hada_t2"))
        return op.kronecker(self._matrix("lokr_w1", "", times), self._matrix("lokr_w2", "lokr_t2"))

    def weight(self, current: Tensor, original: Tensor, may_be_narrower: bool) -> Tensor:
        """Returns the new weight. Earlier LoRAs have made the `current` one from the `original`."""
        if "weight" in self._tensors:
            return _checked(self._tensors["weight"], current)
        # ComfyUI and the web UIs scale the whole effect of a DoRA, and PEFT only the update within it.
        magnitude, peft_magnitude = map(self._tensors.get, _MAGNITUDES)
        scale = 1 if magnitude else self._scale
        update = self._update(scale)
        if "diff" in self._tensors and (update.shape[0], columns(update)) != (current.shape[0], columns(current)):
            is_alike = is_stored_form(update.shape, current.shape) or is_stored_form(current.shape, update.shape)
            update = Reshaped(update, current.shape) if is_alike else update
        kernel = list(current.shape[2:])
        if kernel and len(update.shape) > 2 and list(update.shape[2:]) != kernel:
            raise ValueError("its kernel is another")
        if not may_be_narrower or magnitude or peft_magnitude or columns(update) % math.prod(kernel):
            _checked(update, current)
        if onto := self._peft.subtracted:
            taken = op.projected(original, self._rank or 0, onto)
            # PiSSA divides what it takes by the factor of the update, and OLoRA does not.
            negated = self._times(-scale)(taken) if onto == "first columns" else op.scaled(taken, -scale)
            update = op.added(update, negated)
        merged = op.added(current, update)
        if peft_magnitude:
            return op.normalized(merged, peft_magnitude, 0, None if current is original else op.added(original, update))
        if not magnitude:
            return merged
        axis = 1 if len(magnitude.shape) > 1 and magnitude.shape[0] == 1 else 0
        result = op.normalized(merged, magnitude, axis)
        if self._scale == 1:
            return result
        return op.added(op.scaled(result, self._scale), op.scaled(current, 1 - self._scale))

    def bias(self, current: Tensor) -> Tensor:
        found = {role: _checked(tensor, current) for role, tensor in self._tensors.items() if role in _OF_THE_BIAS}
        result = found.get("bias", current)
        if "diff_b" in found:
            result = op.added(result, op.scaled(found["diff_b"], self._scale))
        return op.added(result, self._times(self._scale)(found["up_bias"])) if "up_bias" in found else result

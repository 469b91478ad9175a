"""Holds what the stand-ins of text encoders, and of the denoisers that read their results, have in common."""

from collections.abc import Callable, Mapping
from typing import Any

from modelkiln.errors import KilnError, PromptTooLong
from modelkiln.models.call import RunEngine, Tensors


def _require_known(input_ids: Any, module: Any) -> None:
    # A GPU would read past the end of the table, and say nothing.
    if (highest := int(input_ids.max())) >= module.config.get_text_config().vocab_size:
        raise KilnError(f"The text encoder's engine has no token {highest}. Use the tokenizer that came with it.")


def answer_from_engine(module: Any, run: RunEngine, amend: Callable[[Tensors], Tensors] = dict) -> None:
    """Makes the stand-in of a text encoder that takes no mask. `amend` may change the engine's results."""

    def respond(inputs: Tensors) -> Tensors:
        _require_known(inputs["input_ids"], module)
        if inputs.get("attention_mask") is not None and inputs["attention_mask"].all():
            del inputs["attention_mask"]
        if inputs.pop("output_hidden_states", False) and "hidden_states" not in run.call.results:
            raise KilnError("This text encoder's engine gives only its last layer. Leave output_hidden_states off.")
        return amend(run(inputs))

    run.call.answer(module, respond)


def with_length(tensor: Any, length: int) -> Any:
    """Cuts a tensor's second axis, or pads it with zeros."""
    from torch.nn import functional

    return functional.pad(tensor, [0, 0] * (tensor.ndim - 2) + [0, length - tensor.shape[1]])


def fitting_length(run: RunEngine, name: str, needed: int) -> int:
    """Returns the shortest length of an input that the engine takes, and that holds a prompt of so many tokens."""
    fewest, most = run.lengths(name)
    if most and needed > most:
        raise PromptTooLong(
            f"The prompt comes to {needed} tokens, and an engine takes {most}. Shorten it, or raise sequence_length "
            f"by {needed - most} or more."
        )
    return max(needed, fewest)


def encoded(module: Any, run: RunEngine, inputs: Tensors, reads_padding: bool = False) -> Any:
    """Runs an encoder that takes a mask on a prompt of any length. With `reads_padding`, masked tokens get results."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    _require_known(ids, module)
    if mask is None:
        mask = ids.new_ones(ids.shape)
    needed = ids.shape[1] if reads_padding or not mask.any() else int(mask.any(0).nonzero().max()) + 1
    length = fitting_length(run, "input_ids", needed)
    inputs = inputs | {"attention_mask": mask}
    fitted = {name: with_length(inputs[name], length) for name in run.inputs if inputs.get(name) is not None}
    (result,) = run(inputs | fitted).values()
    return with_length(result, ids.shape[1])


class Layers:
    """Stands for the hidden states of every layer, of which an engine gives only some."""

    def __init__(self, layers: int, states: Mapping[int, Any]) -> None:
        self._count = layers + 1
        self._states = {index % self._count: state for index, state in states.items()}

    def __getitem__(self, index: int) -> Any:
        if not -self._count <= index < self._count or index % self._count not in self._states:
            raise KilnError(
                f"This encoder's engine gives the hidden states {sorted(self._states)}, and not {index}. Choose the "
                "layers in modelkiln.pipeline(), and not in the call."
            )
        return self._states[index % self._count]

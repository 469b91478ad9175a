"""Holds what the stand-ins of text encoders, and of the denoisers that read their results, have in common."""

from collections.abc import Callable, Mapping
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.spec import RunEngine


def _require_known(input_ids: Any, module: Any) -> None:
    # A GPU would read past the end of the table, and say nothing.
    if (highest := int(input_ids.max())) >= module.config.get_text_config().vocab_size:
        raise KilnError(f"The text encoder's engine has no token {highest}. Use the tokenizer that came with it.")


def answer_from_engine(module: Any, run: RunEngine, pack: Callable[[dict[str, Any]], Any]) -> None:
    """Gives a text encoder a `forward` that runs its engine. `pack` makes the library's result of the outputs."""

    def forward(input_ids: Any, attention_mask: Any = None, *, return_dict: bool | None = True, **named: Any) -> Any:
        _require_known(input_ids, module)
        mask = None if attention_mask is None or attention_mask.all() else attention_mask
        wants_layers = named.pop("output_hidden_states", False)
        result = pack(run({"input_ids": input_ids, "attention_mask": mask, **named}))
        if wants_layers and result.hidden_states is None:
            raise KilnError("This text encoder's engine gives only its last layer. Leave output_hidden_states off.")
        return result.to_tuple() if return_dict is False else result

    module.forward = forward


def with_length(tensor: Any, length: int) -> Any:
    """Cuts a tensor's second axis, or pads it with zeros."""
    from torch.nn import functional

    return functional.pad(tensor, [0, 0] * (tensor.ndim - 2) + [0, length - tensor.shape[1]])


def fitting_length(run: RunEngine, name: str, needed: int) -> int:
    """Returns the shortest length of an input that the engine takes, and that holds a prompt of so many tokens."""
    fewest, most = run.lengths(name)
    if most and needed > most:
        raise KilnError(
            f"The prompt comes to {needed} tokens, and an engine takes {most}. Shorten it, or raise sequence_length "
            f"by {needed - most} or more."
        )
    return max(needed, fewest)


def encoded(
    module: Any, run: RunEngine, tokens: Mapping[str, Any], others: Mapping[str, Any], reads_padding: bool = False
) -> Any:
    """Runs an encoder that takes a mask on `tokens` of any length. With `reads_padding`, masked tokens get results."""
    import torch

    _require_known(ids := tokens["input_ids"], module)
    mask = torch.ones_like(ids) if tokens["attention_mask"] is None else tokens["attention_mask"]
    needed = ids.shape[1] if reads_padding or not mask.any() else int(mask.any(0).nonzero().max()) + 1
    length = fitting_length(run, "input_ids", needed)
    inputs = {name: with_length(each, length) for name, each in {**tokens, "attention_mask": mask}.items()}
    (result,) = run({**inputs, **others}).values()
    return with_length(result, ids.shape[1])


class Layers:
    """Takes the place of the hidden states of every layer, of which an engine gives only some."""

    def __init__(self, layers: int, states: Mapping[int, Any]) -> None:
        self._count = layers + 1
        self._states = {index % self._count: each for index, each in states.items()}

    def __getitem__(self, index: int) -> Any:
        if not -self._count <= index < self._count or index % self._count not in self._states:
            raise KilnError(
                f"This encoder's engine gives the hidden states {sorted(self._states)}, and not {index}. Choose the "
                "layers in modelkiln.pipeline(), and not in the call."
            )
        return self._states[index % self._count]

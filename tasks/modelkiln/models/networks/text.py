"""Holds what the stand-ins of text encoders have in common."""

from collections.abc import Callable
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.spec import RunEngine


def answer_from_engine(module: Any, run: RunEngine, pack: Callable[[dict[str, Any]], Any]) -> None:
    """Gives a text encoder a `forward` that runs its engine. `pack` makes the library's result of the outputs."""

    def forward(input_ids: Any, attention_mask: Any = None, *, return_dict: bool | None = True, **named: Any) -> Any:
        # A GPU would read past the end of the table, and say nothing.
        if (highest := int(input_ids.max())) >= module.config.vocab_size:
            raise KilnError(f"The text encoder's engine has no token {highest}. Use the tokenizer that came with it.")
        mask = None if attention_mask is None or attention_mask.all() else attention_mask
        wants_layers = named.pop("output_hidden_states", False)
        result = pack(run({"input_ids": input_ids, "attention_mask": mask, **named}))
        if wants_layers and result.hidden_states is None:
            raise KilnError("This text encoder's engine gives only its last layer. Leave output_hidden_states off.")
        return result.to_tuple() if return_dict is False else result

    module.forward = forward

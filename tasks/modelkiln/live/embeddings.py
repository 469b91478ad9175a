"""Keeps a LoRA from going into loaded engines without the embeddings that are bundled in it."""

from collections.abc import Collection

from modelkiln.checkpoints.embeddings import bundled_in
from modelkiln.checkpoints.loras import Lora
from modelkiln.errors import KilnError
from modelkiln.store import digests
from modelkiln.wording import quoted


def require_built_in(lora: Lora, built_with: Collection[str] = ()) -> None:
    """Refuses a LoRA that has embeddings, unless its digest is among those that the model was `built_with`."""
    if (names := bundled_in(lora.files[0])) and digests.of_file(lora.files[0]) not in built_with:
        raise KilnError(
            f"{lora.location} has the embedding {quoted(min(names))} bundled in, and a model that is loaded cannot "
            "take new tokens. List the file in the model's `embeddings` or `loras`, and load the model again."
        )

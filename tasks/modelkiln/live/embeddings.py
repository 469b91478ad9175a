"""Keeps a LoRA from going into loaded engines without the embeddings that are bundled in it."""

import contextlib
from collections.abc import Collection

from modelkiln.errors import KilnError
from modelkiln.runtime.bundles import Bundle
from modelkiln.sources.model import OpenModel
from modelkiln.store import digests
from modelkiln.util.wording import quoted
from modelkiln.weights.embeddings import bundled_in
from modelkiln.weights.loras import Lora


def of_model(model: OpenModel) -> set[str]:
    """Returns the digests of the files that a model's embeddings come from."""
    found: set[str] = set()
    for component in model.components.values():
        with contextlib.suppress(KilnError, OSError):  # A damaged encoder does not stop the other engines.
            found |= {digests.of_file(embedding.file) for embedding in model.embeddings(component.part)}
    return found


def of_bundle(bundle: Bundle) -> set[str]:
    """Returns the digests of the files that a bundle's embeddings came from."""
    return {entry["digest"] for component in bundle.components.values() for entry in component.get("embeddings", ())}


def require_built_in(lora: Lora, built_with: Collection[str]) -> None:
    """Refuses a LoRA that has embeddings, unless its digest is among those that the model was `built_with`."""
    if (names := bundled_in(lora.files[0])) and digests.of_file(lora.files[0]) not in built_with:
        raise KilnError(
            f"{lora.location} has the embedding {quoted(min(names))} bundled in, and a model that is loaded cannot "
            "take new tokens. List the file in the model's `embeddings` or `loras`, and load the model again."
        )

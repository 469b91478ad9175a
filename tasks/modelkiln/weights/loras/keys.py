"""Reads a LoRA's keys, in any trainer's spelling, as a role, a layer and the parts that may have that layer.

kohya writes underscores for dots, which cannot be undone, so layers are compared with all dots flattened.
"""

import functools
import re
from collections.abc import Collection
from typing import NamedTuple

from modelkiln.models.files import LoraTarget
from modelkiln.models.loras import OTHER_NETWORKS, WRAPPERS

EMBEDDINGS = "bundle_emb."
"""A textual inversion that is bundled with a LoRA has keys that start with this prefix."""
WITHOUT_EMBEDDINGS = f"Save the LoRA without its {EMBEDDINGS}* tensors."
WHOLE = ("weight", "bias")
"""A tensor in one of these roles replaces the layer's own."""
_ADAPTER_NAME = r"(?:\.(?!weight$|bias$)[\w-]+)?"
_KEY = re.compile(
    r"(?P<layer>.+?)(?:"
    r"(?:[._](?:lora|lora_linear_layer)[._]|(?<=_lora\d)\.)(?P<factor>down|up|mid|A|B|embedding_[AB])"
    rf"{_ADAPTER_NAME}(?:\.weight|(?P<bias>\.bias))?"
    r"|\.(?P<named>alpha|dora_scale|magnitude|lora_magnitude_vector|diff|diff_b|[wb]_norm"
    rf"|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2)){_ADAPTER_NAME}(?:\.weight)?"
    r"|(?:\.base_layer)?\.(?P<whole>weight|bias|set_weight|(?<=_norm\.)scale))"
)
_SYNONYMS = {"A": "down", "B": "up", "magnitude": "dora_scale", "w_norm": "diff", "b_norm": "diff_b"}
_SYNONYMS |= {"set_weight": "weight", "scale": "weight"}
# torch.compile, FSDP and activation checkpointing put these anywhere in a name.
_INSERTED = re.compile(r"_(?:orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)[._]")
_OTHER_KINDS = {
    "OFT or BOFT": r"oft_",
    "GLoRA": r"\.[ab][12]\.weight$",
    "IA3": r"\.(on_input|ia3_l)",
    "T-LoRA": r"\.lambda_layer",
    "AdaLoRA": r"\.lora_E",
    "VeRA": r"vera_",
    "a LoRA that reshapes a layer": r"\.reshape_weight$",
    **OTHER_NETWORKS,
}
_ANY_OTHER_KIND = re.compile("|".join(_OTHER_KINDS.values()), re.MULTILINE)


class LayerAddress(NamedTuple):
    """Says which layer some keys are for, and in which part that layer may be."""

    layer: str
    targets: tuple[LoraTarget, ...]
    """The layer is in one of these parts. With none, no part has such a layer."""


def flatten(name: str) -> str:
    return name.replace(".", "_")


def other_kind(keys: Collection[str]) -> tuple[str, str] | None:
    """Returns a key of a kind of adapter that is not supported, and the name of that kind."""
    if not _ANY_OTHER_KIND.search("\n".join(keys)):
        return None
    found = ((key, kind) for kind, pattern in _OTHER_KINDS.items() for key in keys if re.search(pattern, key))
    return next(found, None)


def is_spare(key: str, keys: Collection[str]) -> bool:
    """Says whether a key is one of the copies that PEFT saves beside the bias of a layer that it trains whole."""
    return any(word in key and key.replace(word, ".") in keys for word in (".modules_to_save.", ".original_module."))


def split(key: str) -> tuple[str, str] | None:
    """Returns the name of a key's layer as the trainer spelt it, and the tensor's role in that layer."""
    # LoRAs that were extracted from two models spell the difference of a block's table in this way.
    key = re.sub(r"\.diff_m$", ".modulation.diff", key)
    if not (match := _KEY.fullmatch(f"{key}.weight" if key.endswith("_table") else key)):
        return None
    role = match["factor"] or match["named"] or match["whole"]
    role = _SYNONYMS.get(role, role)
    return match["layer"], f"{role}_bias" if match["bias"] else role


@functools.cache
def _words(words: tuple[str, ...]) -> re.Pattern[str]:
    # The end of a label is not the start of a root that begins with the same word.
    return re.compile(rf"(?<![^_])(?<!text_)(?:{'|'.join(sorted(words, key=len, reverse=True))})(?![^_])")


def _in(target: LoraTarget, layer: str) -> str | None:
    """Returns a layer's name as a part of no family has it, if it may be one of that part's."""
    # transformers no longer has the prefix that older LoRAs give CLIP's layers.
    for name in (layer, layer.removeprefix("text_model_")):
        if not target.roots or any(f"{name}_".startswith(f"{root}_") for root in target.roots):
            return name.removeprefix("text_model_")
    return None


def address_of(spelt: str, targets: tuple[LoraTarget, ...], named: str | None = None) -> LayerAddress:
    """Finds a layer. `named` is the part that the settings say the LoRA is for."""
    spelt = re.sub(r"^base_model[._]model[._]", "", _INSERTED.sub("", spelt))
    name, (first, _, rest) = flatten(spelt), spelt.partition(".")
    plain = [target for target in targets if target.has_own_names]
    for target in plain:
        if first == target.part and (layer := _in(target, flatten(rest))):
            return LayerAddress(layer, (target,))
    # A part whose layers are not known must not take the keys that are wrong for another.
    possible = [target for target in plain if target.roots or target.part == named or len(targets) == 1]
    owners = tuple(target for target in possible if _in(target, name))
    of_family = tuple(target for target in targets if not target.has_own_names)
    is_named = any(target.part == named for target in owners)
    if of_family and not is_named:
        return _address_in_family(spelt, of_family)
    return LayerAddress(name.removeprefix("text_model_"), owners)


def _is_miscut(prefix: str, layer: str) -> bool:
    """Says whether the `blocks` of one architecture and the `transformer_blocks` of another have been confused."""
    if prefix.endswith("transformer_"):
        return not prefix.endswith("lora_transformer_")
    return layer.startswith("transformer.") or (prefix.endswith("lora_") and layer.startswith("transformer_"))


def _address_in_family(spelt: str, targets: tuple[LoraTarget, ...]) -> LayerAddress:
    name = re.sub(r"_to_out$", "_to_out_0", flatten(spelt).replace("_processor_", "_"))
    roots = _words(sum((target.roots for target in targets), ()))
    root = roots.search(name)
    while root and _is_miscut(spelt[: root.start()], spelt[root.start() :]):
        root = roots.search(name, root.start() + 1)
    prefix, layer = (name[: root.start()], name[root.start() :]) if root else (name, "")
    owners = tuple(target for target in targets if root and root[0] in target.roots)
    for target in targets:
        if target.labels and _words(target.labels).search(prefix):
            prefix, owners = _words(target.labels).sub("", prefix), (target,)
            break
    is_foreign = root and not WRAPPERS.issuperset(re.findall("[^_]+", prefix))
    return LayerAddress(layer, () if is_foreign else owners)

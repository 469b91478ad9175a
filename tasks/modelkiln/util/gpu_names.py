"""Finds the architecture that a GPU's name stands for."""

import functools
import re
from pathlib import Path

# A GPU's name may leave out its series, and may have a brand before it and an edition after it.
_SERIES = ("quadro", "gtx", "rtx", "rx", "ai", "pro", "ada", "blackwell")
_AROUND_NVIDIA = (
    "nvidia|geforce|tesla",
    "ti|super|oem|v2|laptop|embedded|gpu|withmaxqdesign|maxq|blackwell|generation|server|workstation|edition"
    "|sxm[2-6]?|pcie|pg509200|nvl(16)?|(hbm)?[23]e|hbm[23]|144g|active|ac|lc",
)
_AROUND_AMD = ("amd|radeon|instinct", "xtx|xt|gre|dualslot|oam|vf|graphics")


@functools.cache
def by_architecture() -> dict[str, list[str]]:
    """Returns the names of the GPUs of each architecture."""
    import tomllib

    return tomllib.loads(Path(__file__).with_name("gpu_names.toml").read_text(encoding="utf-8"))


def _is_named(squeezed: str, name: str, architecture: str) -> bool:
    """Says whether some lower-case letters and digits are a GPU's name, with any brand and edition."""
    brand, edition = _AROUND_AMD if architecture.startswith("gfx") else _AROUND_NVIDIA
    words = name.lower().split()
    # This spares a build the compiling of a pattern for every GPU.
    if not all(word in squeezed or word in _SERIES for word in words):
        return False
    model = "".join(f"({word})?" if word in _SERIES else word for word in words)
    return bool(re.fullmatch(f"({brand})*{model}({edition}|[1-9][0-9]{{0,2}}gb){{0,6}}", squeezed))


def architecture_of(word: str) -> str:
    """Returns the architecture that a GPU's name stands for, and any other word as it is."""
    # The usual targets are spared the reading of the table.
    if re.fullmatch(r"auto|portable|cpu|ref|(sm|gfx)[0-9]\w*", word):
        return word
    squeezed = re.sub(r"\((r|tm)\)|[\s_®™-]", "", word)
    found = {
        architecture: name
        for architecture, names in by_architecture().items()
        for name in names
        if _is_named(squeezed, name, architecture)
    }
    if len(found) > 1:
        choices = " or ".join(f"{name} ({architecture})" for architecture, name in found.items())
        raise ValueError(f"{word!r} could be {choices}. Give the whole name, or the architecture.")
    return next(iter(found), word)

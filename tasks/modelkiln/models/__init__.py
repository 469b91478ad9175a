"""What each family consists of. Importing this package imports no torch."""

from collections.abc import Mapping
from typing import Any

from modelkiln.models import clip, custom, flux, sdxl, stable_diffusion, unet, vae
from modelkiln.models.declaration import Component, Family, Network

FAMILIES: tuple[Family, ...] = (stable_diffusion.FAMILY, sdxl.FAMILY, flux.FAMILY)

# For a model made of parts alone, with no pipeline to name its family.
LOOSE_PARTS = Family(
    name="loose parts",
    pipelines=(),
    components=(
        Component("tokenizer", "tokenizer"),
        Component("tokenizer_2", "tokenizer_2"),
        Component("text_encoder", "text_encoder", (clip.TEXT,)),
        Component("text_encoder_2", "text_encoder_2", (clip.PROJECTED_TEXT, flux.T5)),
        *unet.COMPONENTS,
        Component("transformer", "transformer", (flux.TRANSFORMER,)),
        *vae.COMPONENTS,
        clip.IMAGE_ENCODER,
        clip.SAFETY_CHECKER,
    ),
    image_size=512,
    # A lone VAE may be SDXL's.
    wide_vae=sdxl.FAMILY.wide_vae,
)

_COMPONENTS = [component for family in (*FAMILIES, LOOSE_PARTS) for component in family.components]
COMPONENT_NAMES: tuple[str, ...] = tuple(dict.fromkeys(component.name for component in _COMPONENTS))
NETWORKS: dict[str, Network] = {network.name: network for component in _COMPONENTS for network in component.networks}


def find_network(handle: str | Mapping[str, Any]) -> Network:
    return NETWORKS[handle] if isinstance(handle, str) else custom.network(handle)

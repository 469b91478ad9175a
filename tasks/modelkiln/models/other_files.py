"""Names the kinds of file that people download, and that are not checkpoints of any family here."""

import re
from collections.abc import Collection, Mapping

from modelkiln.models.files import ARCHITECTURE
from modelkiln.models.loras import OTHER_NETWORKS
from modelkiln.util.wording import quoted

_SEE_THE_LIST = "Use one of the models in docs/models.md."
_NO_FAMILY = "Its single files are not read. Set source to its pipeline in diffusers' layout."
# These models have the layers of a known family, and more. Each is told by how a tensor's name ends.
_LOOK_ALIKES = {
    "pos_embed_input.proj.weight": f"a ControlNet for SD 3, which is not supported. {_SEE_THE_LIST}",
    "vace_patch_embedding.weight": f"Wan VACE. {_NO_FAMILY}",
    **{
        ending: f"{name}, which is not supported. {_SEE_THE_LIST}"
        for ending, name in (
            ("face_encoder.padding_tokens", "Wan Animate"),
            ("casual_audio_encoder.weights", "Wan S2V"),
            ("control_adapter.conv.weight", "Wan Fun Camera"),
            ("ref_conv.weight", "Wan Fun Control"),
            ("img_emb.emb_pos", "Wan 2.1's model for a first and a last frame"),
            ("addition_t_embedding.weight", "Qwen-Image-Layered"),
        )
    },
    "distilled_guidance_layer.in_proj.weight": f"Chroma. {_NO_FAMILY}",
    "individual_token_refiner.blocks.0.norm1.weight": f"HunyuanVideo. {_NO_FAMILY}",
    "time_mixer.mix_factor": f"Stable Video Diffusion. {_NO_FAMILY}",
}
_ENDINGS = tuple(_LOOK_ALIKES)
_OTHERS = {
    **{keys: f"{kind}, which is not supported. Use a whole ControlNet." for kind, keys in OTHER_NETWORKS.items()},
    r"^image_proj\.(proj\.0|perceiver_resampler)\.": "a FaceID or Full IP-Adapter. Use a base or a Plus adapter.",
    r"lora|\.(hada_w1_a|lokr_w1(_a)?|diff)$": "a LoRA: put it in `loras`.",
    r"^(emb_params|clip_l|clip_g|string_to_param\.\*)$": "a textual inversion embedding: put it in `embeddings`.",
    r"^image_proj\.(proj\.weight|latents)$": "an IP-Adapter: set `ip_adapter` to it, beside a model's source.",
    r"to_k_ip\.": "an IP-Adapter of an unknown kind. Use a base or a Plus adapter for Stable Diffusion or SDXL.",
    r"^(adapter\.)?body\.\d+\.(block1|resnets)\.": "a T2I-Adapter, which is not supported. Use a ControlNet.",
    r"motion_modules\.": "an AnimateDiff motion module, which is not supported. Set source to a whole checkpoint.",
    r"^(taesd_\w+|(en|de)coder\.layers)\.\d+\.conv\.|^\d+\.conv\.4\.": "one half of a TAESD autoencoder. Name its "
    "folder, such as madebyollin/taesd, or a file that has both halves.",
    r"^v\.blk\.0\.": "the vision tower of a language model. Put it beside that model's GGUF file, and name that one.",
    r"^double_stream_blocks\.0\.block\.": f"HiDream. {_NO_FAMILY}",
    r"(^|\.)patchify_proj\.weight$": f"LTX-Video. {_NO_FAMILY}",
    r"(^|\.)noise_refiner\.0\.": f"Lumina 2. {_NO_FAMILY}",
    r"(^|\.)double_layers\.0\.modX\.": f"AuraFlow. {_NO_FAMILY}",
}


def look_alike(names: Collection[str]) -> str | None:
    """Says what a file is that a family would take for its own, and would then build wrong."""
    found = next((name for name in names if name.endswith(_ENDINGS)), "")
    return next((text for ending, text in _LOOK_ALIKES.items() if found.endswith(ending)), None)


def other_kind(names: Collection[str], metadata: Mapping[str, str]) -> str | None:
    """Says what a file is that no family recognizes, and what to do about it."""
    if "token_embd.weight" in names and ARCHITECTURE in metadata:
        return (
            f"a language model of llama.cpp's architecture {quoted(metadata[ARCHITECTURE])}, whose GGUF files are not "
            "read. Name the text encoder's folder, or its .safetensors file."
        )
    return next((text for pattern, text in _OTHERS.items() if any(map(re.compile(pattern).search, names))), None)


def unknown_denoiser(names: Collection[str]) -> bool:
    """Says whether a file in which no family has found a denoiser has one all the same."""
    return any(name.startswith("model.diffusion_model.") for name in names)

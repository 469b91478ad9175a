"""What the libraries compute for the graphs whose inputs are not simply their `forward`'s."""

import math

import numpy as np
import torch
from diffusers.models.autoencoders import autoencoder_kl_wan
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.vision_utils import get_vision_position_ids

from support.miniature_transformers import IMAGE_TOKEN, LAYERS


def _masks(random, shape):
    """The first row is nearly whole, the second is whole, and the others end anywhere."""
    lengths = random.integers(1, shape[1] + 1, shape[0])
    lengths[0], lengths[1:2] = shape[1] - 3, shape[1]
    return np.arange(shape[1]) < lengths[:, None]


def _patch_positions(shape):
    rows = math.isqrt(tokens := shape[1] // 4)
    positions = get_vision_position_ids(torch.tensor([[1, 2 * rows, 2 * (tokens // rows - 1)]]), 2).numpy()
    return np.pad(positions, ((0, shape[1] - len(positions)), (0, 0)), constant_values=-1)[None]


def whole_numbers(name, shape, sizes, random):
    """Returns valid values for an input of integers, but for token ids."""
    if name.endswith("mask"):
        return _masks(random, shape)
    if name == "cap_lengths":
        return _masks(random, [*shape, sizes["sequence_length"]]).sum(1)
    if name == "img_shapes":
        references = [[1, sizes["reference_height"] // 16, sizes["reference_width"] // 16]] * (shape[0] - 1)
        return np.array([[1, sizes["height"] // 16, sizes["width"] // 16], *references])
    if name == "position_ids":
        return _patch_positions(shape) if shape[2] == 2 else random.integers(0, shape[1], shape)
    return {"is_first": np.zeros(shape), "controlnet_mode": random.integers(0, 3, shape)}[name]


def _language(model, tensors, outputs):
    ids, mask = tensors["input_ids"].long(), tensors["attention_mask"].long()
    more = {}
    if "image_embeds" in tensors:
        seen = BaseModelOutputWithPooling(pooler_output=[tensors["image_embeds"][ids == IMAGE_TOKEN]])
        more = {"mm_encoder_outputs": {"image": seen}, "position_ids": tensors["position_ids"].long().permute(2, 0, 1)}
    states = model(input_ids=ids, attention_mask=mask, output_hidden_states=True, **more).hidden_states
    if "last_hidden_state" in outputs:
        return {"last_hidden_state": states[-1]}
    is_for_z_image = outputs["prompt_embeds"].shape[-1] == states[0].shape[-1]
    return {"prompt_embeds": states[-2] if is_for_z_image else torch.cat([states[k] for k in LAYERS], -1)}


def _vision(model, tensors):
    (height, width), patches = (tensors["position_ids"][0].amax(0) + 1).tolist(), tensors["pixel_values"][0]
    seen = model.model.visual(patches[: height * width], torch.tensor([[1, height, width]])).pooler_output
    return {"image_embeds": torch.cat([seen, seen.new_zeros(len(patches) // 4 - len(seen), seen.shape[1])])[None]}


def _chunk(vae, tensors):
    caches, patch = [each for name, each in tensors.items() if name.startswith("cache_")], vae.config.patch_size or 1
    if "latent_sample" in tensors:
        frames = vae.decoder(vae.post_quant_conv(tensors["latent_sample"]), caches, [0])
        frames = autoencoder_kl_wan.unpatchify(frames, patch)
        result = {"sample": frames.clamp(-1, 1), "unclamped_sample": frames}
    else:
        hidden = vae.encoder(autoencoder_kl_wan.patchify(tensors["sample"], patch), caches, [0])
        result = {"latent_parameters": vae.quant_conv(hidden)}
    return result | {f"out_cache_{index}": each for index, each in enumerate(caches)}


def _flux_control(component, model, tensors):
    if component == "controlnet":
        scale, is_xlabs = tensors.pop("conditioning_scale").item(), model.input_hint_block is not None
        double, single = model(**tensors, conditioning_scale=scale, return_dict=False)
        named = {f"{'cyclic_' * is_xlabs}control_{index}": each for index, each in enumerate(double)}
        return named | {f"single_control_{index}": each for index, each in enumerate(single or ())}
    is_xlabs = "cyclic_control_0" in tensors
    single = [tensors.pop(name) for name in list(tensors) if name.startswith("single_control_")]
    double = [tensors.pop(name) for name in list(tensors) if "control_" in name]
    residuals = {"controlnet_block_samples": double, "controlnet_single_block_samples": single or None}
    return {"out_hidden_states": model(**tensors, **residuals, controlnet_blocks_repeat=is_xlabs).sample}


def outputs(component, model, tensors, like):
    """Returns None for any other graph. `like` has results of the wanted names and shapes."""
    if "attention_mask" in tensors:
        return _language(model, tensors, like)
    if component == "vision_encoder":
        return _vision(model, tensors)
    if "is_first" in tensors:
        return _chunk(model, tensors)
    if "cap_feats" in tensors:
        prompts = [each[:length] for each, length in zip(tensors["cap_feats"], tensors["cap_lengths"], strict=True)]
        return {"out_x": torch.stack(model(list(tensors["x"]), tensors["t"], prompts).sample)}
    if "img_shapes" in tensors:
        shapes = [list(map(tuple, tensors.pop("img_shapes").tolist()))] * len(tensors["timestep"])
        return {"out_hidden_states": model(**tensors, img_shapes=shapes).sample}
    if "timestep" in tensors and tensors["timestep"].ndim == 2:
        height, width = tensors["hidden_states"].shape[3:]
        tokens = tensors.pop("timestep")[:, :, None].expand(-1, -1, height // 2 * (width // 2))
        return {"out_hidden_states": model(**tensors, timestep=tokens.flatten(1)).sample}
    if "img_ids" in tensors and component in ("controlnet", "transformer_controlled"):
        return _flux_control(component, model, tensors)
    if component == "vae_decoder" and type(model).__name__ == "AutoencoderKLQwenImage":
        frame = model.decoder(model.post_quant_conv(tensors["latent_sample"]))
        return {"sample": model.decode(tensors["latent_sample"]).sample, "unclamped_sample": frame}
    if component == "vae_decoder" and hasattr(model, "bn"):
        statistics = {
            name: model.bn.get_buffer(name).repeat(len(tensors["latent_sample"]), 1)
            for name in ("running_mean", "running_var")
        }
        return {"sample": model.decode(tensors["latent_sample"]).sample, **statistics}
    if component == "vae_encoder" and type(model).__name__ == "AutoencoderTiny":
        return {"latents": model.encode(tensors["sample"]).latents}
    return None

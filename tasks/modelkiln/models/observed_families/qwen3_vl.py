"""Runs Qwen3-VL as two graphs, which see one picture and read the prompt, and reads its single files."""

from collections.abc import Sequence
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import fronts
from modelkiln.models.files import Config
from modelkiln.models.fronts import Front, Host
from modelkiln.models.networks import language, llama_cpp
from modelkiln.models.observed_families import single_files

CLASS = "Qwen3VLForConditionalGeneration"
PROCESSOR = "Qwen3VLProcessor"


def see_picture(encoder: Any, pixel_values: Any, position_ids: Any, interp_indices: Any, interp_weights: Any) -> Any:
    """Returns a picture's tokens, and what is added to them after each of the first layers."""
    import numpy as np

    # transformers reads these as numbers, which in a tensor would lose their link to the input's size.
    bounds = np.array([0, pixel_values.shape[0]], dtype=object)
    places = {"position_ids": position_ids, "interp_indices": interp_indices, "interp_weights": interp_weights}
    seen = encoder.model.visual(pixel_values, None, cu_seqlens=bounds, **places)
    return {"pictures": [seen.pooler_output, *seen.deepstack_features]}


def read_prompt(
    encoder: Any,
    input_ids: Any,
    attention_mask: Any,
    position_ids: Any,
    pictures: Sequence[Any] = (),
    skips_norm: bool = False,
) -> Any:
    """Takes what `see_picture` gives with a row for every token. transformers would scatter it by a mask's values."""
    import torch

    decoder = encoder.model.language_model
    embeds = decoder.embed_tokens(input_ids)
    if pictures:
        embeds = torch.where((input_ids == encoder.config.image_token_id)[..., None], pictures[0], embeds)
    with (
        fronts.replaced([decoder], "_deepstack_process", lambda _: lambda states, _, added: states + added),
        fronts.bypassed([decoder.norm] if skips_norm else []),
    ):
        result = decoder(
            inputs_embeds=embeds,
            attention_mask=attention_mask,
            position_ids=position_ids.movedim(1, 0),
            deepstack_visual_embeds=pictures[1:],
            use_cache=False,
            output_hidden_states=True,
        )
    return {"hidden_states": list(result.hidden_states)}


class _Unpadded(Sequence[Any]):
    """Holds each layer's states. It touches only those that are asked for, since an engine gives no others."""

    def __init__(self, states: Sequence[Any], length: int) -> None:
        self._states, self._length = states, length

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Unpadded(self._states[index], self._length)
        return self._states[index][:, : self._length]


def _seen(host: Host, tower: Any, pixel_values: Any, grids: Any) -> list[Any]:
    import torch
    from transformers import vision_utils

    found = []
    for patches, grid in zip(pixel_values.split(grids.prod(1).tolist()), grids.split(1), strict=True):
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        positions = vision_utils.get_vision_position_ids(grid, tower.spatial_merge_size)
        places = {"position_ids": positions, "interp_indices": indices, "interp_weights": weights}
        found.append(host.run(see_picture, pixel_values=patches, **places)["pictures"])
    return [torch.cat(pieces) for pieces in zip(*found, strict=True)]


def _encode(
    host: Host,
    encoder: Any,
    input_ids: Any,
    attention_mask: Any,
    skips_norm: bool,
    output_hidden_states: bool,
    position_ids: Any = None,
    pixel_values: Any = None,
    image_grid_thw: Any = None,
    mm_token_type_ids: Any = None,
    use_cache: bool = False,
    logits_to_keep: int = 0,
) -> Any:
    """Gives only the hidden states, on which neither a cache nor the logits bear."""
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    model, (batch, length) = encoder.model, input_ids.shape
    if not length:
        raise KilnError("The prompt is empty, and this model needs at least one token. Describe what to draw.")
    is_picture, pictures = input_ids == encoder.config.image_token_id, list[Any]()
    padding = host.padding(length - (0 if pixel_values is None else int(is_picture.sum(1).min())))
    if pixel_values is not None:
        for rows in _seen(host, model.visual, pixel_values, image_grid_thw):
            if len(rows) != int(is_picture.sum()):
                raise KilnError("The prompt holds the token that stands for a picture. Remove that from it.")
            spread = rows.new_zeros(batch, length, rows.shape[1]).masked_scatter(is_picture[..., None], rows)
            pictures.append(fronts.padded(spread, padding))
        if position_ids is None:
            position_ids, _ = model.get_rope_index(
                input_ids, mm_token_type_ids, image_grid_thw=image_grid_thw, attention_mask=attention_mask
            )
    if position_ids is None:
        position_ids = torch.arange(length, device=input_ids.device)
    result = host.run(
        read_prompt,
        input_ids=fronts.padded(input_ids, padding),
        attention_mask=fronts.padded(attention_mask, padding),
        position_ids=fronts.padded(position_ids.expand(3, batch, length).movedim(0, 1), padding, 2),
        pictures=pictures or None,
        skips_norm=skips_norm,
    )
    states: Any = _Unpadded(result["hidden_states"], length)
    return BaseModelOutput(hidden_states=states)


def _encode_as_hooked(host: Host, encoder: Any, **arguments: Any) -> Any:
    """Follows a hook that has the last norm give its input, with which pipelines read the last layer's own states."""
    norm, given, made = encoder.model.language_model.norm, object(), object()
    results = [hook(norm, (given,), made) for hook in norm._forward_hooks.values()]
    if any(result is not given for result in results):
        raise KilnError("The text encoder runs on engines, so a hook on its last norm cannot work. Remove the hook.")
    fronts.require_known(arguments, _encode, encoder)
    with fronts.replaced([norm], "_forward_hooks", lambda hooks: type(hooks)()):
        return _encode(host, encoder, skips_norm=bool(results), **arguments)


def config_of(width: int, layers: int) -> Config:
    """Returns the config of a model that gives so many states of this width, and is otherwise very small."""
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1]}
    text = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 8, "rope_parameters": rope}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": width}
    return {"text_config": text, "vision_config": vision | {"deepstack_visual_indexes": [0, 1]}}


def _shrink(_: Config) -> Config:
    small = config_of(16, 3)
    return {**small, "text_config": small["text_config"] | {"vocab_size": 32}, "image_token_id": 31}


def _exercise(encoder: Any) -> Any:
    """Encodes a prompt with padding on its right, and one with two pictures and no last norm."""
    import torch

    ids = torch.tensor([[3, 5, *[31] * 6, 7, *[31] * 2, 9, 4]])
    mask, grids = torch.ones_like(ids), torch.tensor([[1, 4, 6], [1, 4, 2]])
    short = torch.tensor([[1, 1, 1, 0]])
    plain = encoder(
        input_ids=ids[:, :4] % 9, attention_mask=short, position_ids=short.cumsum(1), output_hidden_states=True
    )
    with encoder.model.language_model.norm.register_forward_hook(lambda _, args, __: args[0]):
        seeing = encoder(
            input_ids=ids,
            attention_mask=mask,
            pixel_values=torch.randn(32, encoder.model.visual.patch_embed.proj.weight[0].numel()),
            image_grid_thw=grids,
            mm_token_type_ids=(ids == 31).long(),
            output_hidden_states=True,
        )
    return [*plain.hidden_states, *seeing.hidden_states]


FRONTS = {CLASS: Front({"forward": _encode_as_hooked}, _shrink, _exercise)}


_NAMES = (
    (r"^(model\.)?(language_model\.)?(layers|embed_tokens|norm)\.", r"model.language_model.\3."),
    (r"^visual\.", "model.visual."),
)
# Qwen3 has the same language model but for its values, so a file must have the vision tower too.
_FILES = tuple(
    single_files.with_stated_config(
        "text_encoder",
        CLASS,
        language.comfy_prefixes("qwen3vl_4b", "qwen3vl_8b", "qwen3vl_32b"),
        f"{tower}.deepstack_merger_list.0.norm.weight",
        renames=_NAMES,
        safe_to_ignore=lambda _: ("lm_head.*",),
    )
    for tower in ("model.visual", "visual")
)
_MLP = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
_GGUF_NAMES = (
    *llama_cpp.decoder_names("model.language_model."),
    *llama_cpp.tower_names("model.visual.", _MLP, ("norm", "linear_fc1", "linear_fc2")),
)
FORMATS = (*_FILES, llama_cpp.variant_of(_FILES[0], ("qwen3vl",), _GGUF_NAMES))

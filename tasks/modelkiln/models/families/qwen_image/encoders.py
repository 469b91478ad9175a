"""Declares the two graphs of Qwen2.5-VL: its language model, and the vision tower through which an Edit model sees."""

import math
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import examples
from modelkiln.models.call import Call, RunEngine, whole_forward
from modelkiln.models.dims import BATCH, SEQUENCE, Axis, Dim, Input, Limit, Signature
from modelkiln.models.files import FileFormat, Shapes, count
from modelkiln.models.networks import language, llama_cpp, text
from modelkiln.models.processors import without_video
from modelkiln.models.spec import LEFTOVERS, Architecture, Config, Model, ModuleSpec, Network, Quantizing

VISION_TOKENS = Axis("vision_tokens", "v", trial_steps=50)
LONGEST_PROMPT = 1024
# The pipelines put an instruction of so many tokens before the prompt, and drop its results.
_INSTRUCTION, _EDIT_INSTRUCTION = 34, 64

_ARCHITECTURE = Architecture(
    "Qwen2_5_VLForConditionalGeneration",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "transformers.models.qwen2_5_vl.configuration_qwen2_5_vl.Qwen2_5_VLConfig",
    ((r"^model\.(?!language_model\.|visual\.)", "model.language_model."), (r"^visual\.", "model.visual.")),
    safe_to_ignore=(*LEFTOVERS, "lm_head.*"),
)


def _text_signature(config: Config, model: Model) -> Signature:
    if language.window(config):
        raise KilnError(
            "it attends through a sliding window, which is not supported. "
            "Use the text encoder that Qwen-Image is published with."
        )
    if not model.has("processor"):
        limit = Limit(max=LONGEST_PROMPT + _INSTRUCTION)
        return Signature(language.token_inputs(SEQUENCE), ("last_hidden_state",), {SEQUENCE.name: limit})
    length: Dim = (SEQUENCE + _EDIT_INSTRUCTION).named("text_tokens")
    embeds = Input("image_embeds", (BATCH, length, config["text_config"]["hidden_size"]))
    positions = Input("position_ids", (BATCH, length, 3), "int32")
    return Signature((*language.token_inputs(length), embeds, positions), ("last_hidden_state",))


@whole_forward
def _pictures_as_embeddings(
    encoder: Any, input_ids: Any, attention_mask: Any, image_embeds: Any = None, position_ids: Any = None
) -> Any:
    """Takes an embedding for every token, and gives the whole mask. transformers scatters and masks by values."""
    import torch

    words, positions = encoder.get_input_embeddings()(input_ids), torch.arange(input_ids.shape[1])[None]
    if image_embeds is not None:
        words = torch.where((input_ids == encoder.config.image_token_id)[..., None], image_embeds, words)
        positions = position_ids.permute(2, 0, 1)
    mask = language.causal(attention_mask)
    return [encoder.get_decoder()(None, mask, positions, inputs_embeds=words, use_cache=False).last_hidden_state]


def _encode_text(
    encoder: Any, input_ids: Any, attention_mask: Any, image_embeds: Any = None, position_ids: Any = None
) -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    more = {}
    if image_embeds is not None:
        embeds = BaseModelOutputWithPooling(pooler_output=[image_embeds[input_ids == encoder.config.image_token_id]])
        more = {"mm_encoder_outputs": {"image": embeds}, "position_ids": position_ids.long().movedim(2, 0)}
    return encoder.model(input_ids.long(), attention_mask.long(), **more)


def _example_ids(random: Any, shape: list[int], config: Config, sizes: Any) -> Any:
    ids = language.example_ids(random, shape, config, sizes)
    ids[:, shape[1] // 8 : shape[1] // 4] = config["image_token_id"]
    return ids


def _text_stand_in(module: Any, run: RunEngine) -> None:
    import torch

    find_positions, config = module.model.get_rope_index, module.config

    def with_pictures(tokens: dict[str, Any], pixel_values: Any, grids: Any, kinds: Any) -> dict[str, Any]:
        ids = tokens["input_ids"]
        embeds = torch.zeros(*ids.shape, config.text_config.hidden_size, device=ids.device)
        if pixel_values is not None:
            features = module.get_image_features(pixel_values, grids).pooler_output
            embeds[ids == config.image_token_id] = torch.cat(features)
        # As in transformers, a picture's tokens have rows and columns only if the caller says which tokens they are.
        positions = torch.arange(ids.shape[1], device=ids.device).expand(3, *ids.shape)
        if kinds is not None and grids is not None:
            positions, _ = find_positions(
                ids, mm_token_type_ids=kinds, image_grid_thw=grids, attention_mask=tokens["attention_mask"]
            )
        return {"image_embeds": embeds, "position_ids": positions.permute(1, 2, 0)} | tokens

    def forward(input_ids: Any, attention_mask: Any = None, output_hidden_states: bool = True, **named: Any) -> Any:
        tokens = {"input_ids": input_ids, "attention_mask": attention_mask}
        if "get_image_features" in vars(module):
            pictures = (named.pop(name, None) for name in ("pixel_values", "image_grid_thw", "mm_token_type_ids"))
            tokens = with_pictures(tokens, *pictures)
        result = text.encoded(module, run, tokens | named)
        return SimpleNamespace(hidden_states=text.Layers(config.text_config.num_hidden_layers, {-1: result}))

    module.forward = forward


def _vision_signature(config: Config, _: Model) -> Signature:
    tower = config["vision_config"]
    patches = (VISION_TOKENS * tower["spatial_merge_size"] ** 2).named("patches")
    width = tower["in_channels"] * tower["temporal_patch_size"] * tower["patch_size"] ** 2
    inputs = Input("pixel_values", (1, patches, width)), Input("position_ids", (1, patches, 2), "int32")
    return Signature(inputs, ("image_embeds",))


def _attend(layer: Any, mask: Any, patches: Any, position_embeddings: Any, **_: Any) -> Any:
    from torch.nn import functional
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

    query, key, value = layer.qkv(patches).unflatten(1, (3, layer.num_heads, -1)).unbind(1)
    operands = (*apply_rotary_pos_emb_vision(query, key, *position_embeddings), value)
    query, key, value = (operand[None].transpose(1, 2) for operand in operands)
    attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
    return layer.proj(attended.transpose(1, 2).flatten(2)[0])


@whole_forward
def _windows_by_a_mask(encoder: Any, pixel_values: Any, position_ids: Any) -> list[Any]:
    """Attends within windows by a mask. transformers sorts the patches and splits them, by sizes that vary."""
    import torch

    tower, positions = encoder.model.visual, position_ids[0]
    merged = tower.spatial_merge_size
    rows, columns = (positions // (tower.window_size // merged // tower.patch_size * merged)).unbind(1)
    is_real = rows >= 0  # Padding has the position -1.
    in_window = (rows[None] == rows[:, None]) & (columns[None] == columns[:, None])
    # The kernel is as large as a patch.
    patches = torch.nn.functional.linear(pixel_values[0], tower.patch_embed.proj.weight.flatten(1))
    rope = tower.rotary_emb(patches, positions)
    for index, block in enumerate(tower.blocks):
        mask = is_real[None] if index in tower.fullatt_block_indexes else in_window
        block.attn.forward = partial(_attend, block.attn, mask[None, None])
        patches = block(patches, cu_seqlens=None, position_embeddings=rope)
    return [torch.where(is_real[:: merged**2, None], tower.merger(patches), 0)[None]]


def _encode_picture(encoder: Any, pixel_values: Any, position_ids: Any) -> dict[str, Any]:
    height, width = (position_ids[0].amax(0) + 1).tolist()
    grid = position_ids.new_tensor([[1, height, width]]).long()
    (embeds,) = encoder.model.get_image_features(pixel_values[0, : height * width], grid).pooler_output
    return {"image_embeds": text.with_length(embeds[None], pixel_values.shape[1] * len(embeds) // (height * width))}


def _positions(rows: int, columns: int, merged: int, length: int) -> Any:
    """Returns each patch's row and column in a picture of so many tokens, in the processor's order, then padding."""
    import numpy as np

    indices = np.indices((rows, columns, merged, merged)).reshape(4, -1)
    positions = (indices[:2] * merged + indices[2:]).T
    return np.pad(positions, ((0, length - len(positions)), (0, 0)), constant_values=-1)[None]


def _example_positions(_: Any, shape: list[int], config: Config, sizes: Any) -> Any:
    rows = math.isqrt(tokens := sizes[VISION_TOKENS.name])
    return _positions(rows, max(1, tokens // rows - 1), config["vision_config"]["spatial_merge_size"], shape[1])


def _vision_stand_in(module: Any, run: RunEngine) -> None:
    merged = module.config.vision_config.spatial_merge_size

    def encode(patches: Any, frames: int, height: int, width: int) -> Any:
        (fewest, most), tokens = run.lengths("pixel_values"), len(patches) // merged**2
        if frames != 1:
            raise KilnError("The vision encoder's engine takes no video. Give it single pictures.")
        if most and len(patches) > most:
            raise KilnError(
                f"The vision encoder's engine cannot take a picture of {tokens} tokens, as it was built for at most "
                f"{most // merged**2}. Raise vision_tokens to {tokens} or more."
            )
        length = max(fewest, len(patches))
        positions = _positions(height // merged, width // merged, merged, length)
        results = run({"pixel_values": text.with_length(patches[None], length), "position_ids": positions})
        return results["image_embeds"][0, :tokens]

    def get_image_features(pixel_values: Any, image_grid_thw: Any) -> Any:
        pictures = zip(pixel_values.split(image_grid_thw.prod(1).tolist()), image_grid_thw.tolist(), strict=True)
        return SimpleNamespace(pooler_output=[encode(patches, *grid) for patches, grid in pictures])

    module.get_image_features = get_image_features


def _shrink(module: ModuleSpec) -> ModuleSpec:
    """Narrows both halves. The tower keeps every layer, as its config says which of them attend within windows."""
    decoder, tower = language.narrowed(module.config["text_config"]), module.config["vision_config"]
    width, head_width = decoder["hidden_size"], tower["hidden_size"] // tower["num_heads"]
    tower = tower | {"hidden_size": 2 * head_width, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": width}
    module = module.with_config(text_config=decoder, vision_config=tower, image_token_id=decoder["vocab_size"] - 1)
    return module.with_inputs_resized(["image_embeds"], 2, width)


def read_processor(folder: Path) -> Any:
    """Opens the processor without its part for videos, which would need torchvision."""
    import transformers

    image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return without_video(transformers.Qwen2VLProcessor)(
        image_processor, transformers.AutoTokenizer.from_pretrained(folder)
    )


TEXT = Network(
    "qwen_vl_text",
    _ARCHITECTURE,
    _text_signature,
    Call(_encode_text),
    (_pictures_as_embeddings,),
    _shrink,
    examples={
        "input_ids": _example_ids,
        "attention_mask": examples.masks,
        "position_ids": lambda random, shape, *_: random.integers(0, shape[1], shape),
    },
    stand_in=_text_stand_in,
    quantizing=Quantizing(is_denoiser=False),
)
VISION = Network(
    "qwen_vl_vision",
    _ARCHITECTURE,
    _vision_signature,
    Call(_encode_picture),
    (_windows_by_a_mask,),
    _shrink,
    examples={"position_ids": _example_positions},
    stand_in=_vision_stand_in,
)


def _infer(shapes: Shapes) -> dict[str, Any]:
    """Works the config out. Its heads, windows and rotary embedding are taken to be the published 7B model's."""
    decoder = language.decoder_config(shapes, "model.")
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"out_hidden_size": decoder["hidden_size"], "hidden_size": 1280, "tokens_per_second": 2}
    if depth := count(shapes, "visual.blocks.{}.norm1.weight"):
        inner, width = shapes["visual.blocks.0.mlp.up_proj.weight"]
        tower |= {"depth": depth, "hidden_size": width, "intermediate_size": inner}
    return {"text_config": decoder | {"rms_norm_eps": 1e-6, "rope_parameters": rope}, "vision_config": tower}


_MARKERS = ("model.layers.0.self_attn.k_proj.bias",)
_FILE = FileFormat("text_encoder", _ARCHITECTURE.name, language.comfy_prefixes("qwen25_7b"), _MARKERS, _infer)
_TOWER_NAMES = llama_cpp.tower_names("visual.", {"ffn_(gate|up|down)": r"mlp.\2_proj"}, ("ln_q", "mlp.0", "mlp.2"))
FILE_FORMATS = (
    _FILE,
    _FILE._replace(
        markers=("model.language_model.layers.0.self_attn.k_proj.bias",),
        renames=((r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual.")),
    ),
    llama_cpp.variant_of(_FILE, ("qwen2vl",), (*llama_cpp.decoder_names("model."), *_TOWER_NAMES)),
)

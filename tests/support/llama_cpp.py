"""Writes language models and their vision towers as llama.cpp's converter does, with the gguf library's names."""

import re

import gguf
import torch

from support.foreign_files import finish

_Q8 = gguf.GGMLQuantizationType.Q8_0
_MERGER = {"ln_q": "v.post_ln", "norm": "v.post_ln", "mlp.0": "mm.0", "linear_fc1": "mm.0"}
_MERGER |= {"mlp.2": "mm.2", "linear_fc2": "mm.2"}


def write(file, architecture, tensors, **fields):
    """Writes tensors as they are named and shaped, in F32."""
    writer = gguf.GGUFWriter(file, architecture)
    for key, value in fields.items():
        {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}[
            type(value)
        ](key, value)
    for name, tensor in tensors.items():
        values = tensor.contiguous().numpy()
        if values.ndim == 2 and values.shape[1] % 32 == 0 and name.startswith(("blk.", "token_embd.")):
            writer.add_tensor(name, gguf.quantize(values, _Q8), raw_dtype=_Q8)
        else:
            writer.add_tensor(name, values)
    finish(writer)
    return str(file)


def _paired(weight, heads):
    halves = weight.unflatten(0, (heads, 2, -1)).unbind(1)
    return torch.stack(halves, 2).flatten(0, 2)


def write_decoder(file, architecture, decoder):
    """Writes one of transformers' language models, and leaves it with the values that the file stands for."""
    config, tensors = decoder.config, {}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in decoder.state_dict().items():
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            tensor.copy_(torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), _Q8), _Q8)))
        if architecture in ("llama", "mistral3") and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _paired(tensor, config.num_attention_heads if "q_proj" in name else config.num_key_value_heads)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            tensor = tensor.copy_(tensor + 1 - 1) + 1
        tensors[table.get_name(f"model.{name}", try_suffixes=(".weight", ".bias"))] = tensor
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    fields = {
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": decoder.layers[0].self_attn.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    tokens = [f"token{index}" for index in range(config.vocab_size)]
    vocabulary = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1] * len(tokens)}
    return write(
        file, architecture, tensors, **vocabulary, **{f"{architecture}.{key}": one for key, one in fields.items()}
    )


def write_tower(file, tower):
    table, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.config.depth), {}
    is_fused = hasattr(tower, "deepstack_merger_list")
    for name, tensor in tower.state_dict().items():
        layer, _, role = name.rpartition(".")
        if name == "patch_embed.proj.weight":
            tensors |= {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
        elif layer.startswith("merger."):
            tensors[f"{_MERGER[layer.removeprefix('merger.')]}.{role}"] = tensor
        elif found := re.fullmatch(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)", name):
            tensors[f"v.deepstack.{tower.config.deepstack_visual_indexes[int(found[1])]}.{found[2]}"] = tensor
        elif layer.endswith("qkv") and not is_fused:
            for letter, rows in zip("qkv", tensor.chunk(3), strict=True):
                tensors[f"{table.get_name('visual.' + layer.replace('qkv', letter))}.{role}"] = rows
        else:
            tensors[f"{table.get_name(f'visual.{layer}')}.{role}"] = tensor
    fields = {"block_count": tower.config.depth, "attention.head_count": tower.config.num_heads}
    fields |= {} if is_fused else {"n_wa_pattern": tower.config.fullatt_block_indexes[0] + 1}
    return write(
        file, "clip", tensors, **{"general.type": "mmproj"}, **{f"clip.vision.{k}": v for k, v in fields.items()}
    )

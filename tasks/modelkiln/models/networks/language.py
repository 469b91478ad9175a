"""Declares the language models that serve as text encoders. A graph has only the layers that its pipeline reads."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from modelkiln.models import examples
from modelkiln.models.call import Call, Patch, RunEngine, Tensors
from modelkiln.models.dims import BATCH, SEQUENCE, Dim, Input, Limit, Signature
from modelkiln.models.files import FileFormat, Shapes, count
from modelkiln.models.networks import llama_cpp, text
from modelkiln.models.spec import LEFTOVERS, Architecture, Config, Model, ModuleSpec, Network, Quantizing
from modelkiln.util import values, wording

_LAYERS = "text_encoder_out_layers"
_Q_NORM = "model.layers.0.self_attn.q_norm.weight"
_QWEN3 = Architecture(
    "Qwen3Model",
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.qwen3.configuration_qwen3.Qwen3Config",
    ((r"^model\.", ""),),
    part_of=("Qwen3ForCausalLM",),
    safe_to_ignore=(*LEFTOVERS, "lm_head.*"),
)
_MISTRAL = Architecture(
    "Mistral3ForConditionalGeneration",
    "transformers.models.mistral3.modeling_mistral3",
    "transformers.models.mistral3.configuration_mistral3.Mistral3Config",
    ((r"^language_model\.model\.", "model.language_model."),),
    safe_to_ignore=(*LEFTOVERS, "*lm_head.*", "*vision_tower.*", "*multi_modal_projector.*", "tekken_model"),
)


def _text_config(config: Config) -> Config:
    found: Config = config.get("text_config", config)
    return found


def token_inputs(length: Dim) -> tuple[Input, ...]:
    return Input("input_ids", (BATCH, length), "int32"), Input("attention_mask", (BATCH, length), "int32")


def window(config: Config) -> int | None:
    """Returns the length up to which a sliding window hides nothing, if the model has one."""
    found: int | None = _text_config(config).get("sliding_window")
    return found


def causal(attention_mask: Any) -> Any:
    """Returns a mask that says which keys each query sees."""
    import torch

    positions = torch.arange(attention_mask.shape[1])
    return (positions[None] <= positions[:, None]) & attention_mask.bool()[:, None, None]


def _signature(config: Config, _: Model) -> Signature:
    return Signature(token_inputs(SEQUENCE), ("prompt_embeds",), {SEQUENCE.name: Limit(max=window(config))})


def _encode(encoder: Any, text_encoder_out_layers: Sequence[int] = (-2,), **tokens: Any) -> Any:
    import torch

    states = encoder(**tokens, use_cache=False, output_hidden_states=True).hidden_states
    return torch.cat([states[index] for index in text_encoder_out_layers], -1)


@Patch
def _explicit_causal_mask(_: Any, inputs: Tensors) -> None:
    """Gives the whole mask. transformers would choose how to make it by looking at the values of the short one."""
    inputs["attention_mask"] = causal(inputs["attention_mask"])


@Patch
def _decoder_alone(encoder: Any, _: Tensors) -> None:
    """Goes straight to the language model, as the graph takes no pictures and gives no logits."""
    vars(encoder)["forward"] = encoder.get_decoder()


def narrowed(config: Config) -> Config:
    """Returns a language model's config with two heads and few tokens. It keeps every layer, as settings name them."""
    heads = config["num_attention_heads"]
    return {
        **config,
        "hidden_size": 2 * (config.get("head_dim") or config["hidden_size"] // heads),
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2 if config["num_key_value_heads"] == heads else 1,
        "vocab_size": 512,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }


def _shrink_mistral(module: ModuleSpec) -> ModuleSpec:
    unused_tower = {"model_type": "pixtral", "num_hidden_layers": 0}
    return module.with_config(text_config=narrowed(module.config["text_config"]), vision_config=unused_tower)


def _stand_in(module: Any, run: RunEngine) -> None:
    layers = run.options.get(_LAYERS, (-2,))

    def forward(input_ids: Any, attention_mask: Any = None, output_hidden_states: bool = True, **named: Any) -> Any:
        # FLUX.2, which chooses its layers, gives its denoiser the padding too.
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **named}
        result = text.encoded(module, run, inputs, reads_padding=_LAYERS in run.options)
        states = dict(zip(layers, result.chunk(len(layers), -1), strict=True))
        return SimpleNamespace(hidden_states=text.Layers(module.config.get_text_config().num_hidden_layers, states))

    module.forward = forward


def _too_few_layers(config: Config, options: Mapping[str, Any]) -> str | None:
    highest, layers = max(options.get(_LAYERS, [0])), _text_config(config)["num_hidden_layers"]
    if highest > layers:
        return f"{_LAYERS} has {highest}, but it has {wording.count(layers, 'layer')}. Give numbers from 0 to {layers}."
    return None


def example_ids(random: Any, shape: list[int], config: Config, _: Any) -> Any:
    return random.integers(0, _text_config(config)["vocab_size"] // 2, shape)


def _layers_setting(default: tuple[int, ...]) -> tuple[values.Setting]:
    return (values.Setting(_LAYERS, values.list_of(values.whole(0, 256)), default),)


QWEN3_PENULTIMATE = Network(
    "qwen3_penultimate",
    _QWEN3,
    _signature,
    Call(_encode),
    (_explicit_causal_mask,),
    lambda module: module.with_config(**narrowed(module.config)),
    why_refused=_too_few_layers,
    examples={"input_ids": example_ids, "attention_mask": examples.masks},
    stand_in=_stand_in,
    quantizing=Quantizing(is_denoiser=False),
)
QWEN3_LAYERS = QWEN3_PENULTIMATE._replace(name="qwen3_layers", options=_layers_setting((9, 18, 27)))
MISTRAL_LAYERS = QWEN3_LAYERS._replace(
    name="mistral_layers",
    architecture=_MISTRAL,
    patches=(_explicit_causal_mask, _decoder_alone),
    shrink=_shrink_mistral,
    options=_layers_setting((10, 20, 30)),
)


def decoder_config(shapes: Shapes, prefix: str, head_width: int = 128) -> dict[str, Any]:
    """Returns what the shapes of a language model show of its config."""
    (vocabulary, width), first = shapes[f"{prefix}embed_tokens.weight"], f"{prefix}layers.0."
    layers = count(shapes, prefix + "layers.{}.input_layernorm.weight")
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shapes[f"{first}mlp.up_proj.weight"][0],
        # A file may end at the last layer that is read. Its result must not be taken for the normalized, final one.
        "num_hidden_layers": layers + (f"{prefix}norm.weight" not in shapes),
        "num_attention_heads": shapes[f"{first}self_attn.q_proj.weight"][0] // head_width,
        "num_key_value_heads": shapes[f"{first}self_attn.k_proj.weight"][0] // head_width,
    }


def _qwen3_config(shapes: Shapes) -> dict[str, Any]:
    (head_width,) = shapes[_Q_NORM]
    return decoder_config(shapes, "model.", head_width) | {"head_dim": head_width, "rope_theta": 1e6}


def _mistral_config(shapes: Shapes) -> dict[str, Any]:
    usual = {"model_type": "mistral", "head_dim": 128, "rope_theta": 1e9, "rms_norm_eps": 1e-5, "sliding_window": None}
    found = decoder_config(shapes, "language_model.model.")
    # The published model has 40 layers, and its pipeline reads the thirtieth.
    found["num_hidden_layers"] = max(count(shapes, "language_model.model.layers.{}.input_layernorm.weight"), 40)
    return {"text_config": found | usual, "vision_config": {"model_type": "pixtral", "num_hidden_layers": 1}}


def comfy_prefixes(*names: str) -> tuple[str, ...]:
    """Returns the prefixes of a text encoder in ComfyUI's files, which has these names for it."""
    return (*(f"text_encoders.{name}.transformer." for name in names), "")


GEMMA_NORM = "layers.0.pre_feedforward_layernorm.weight"
_QWEN3_FILE = FileFormat(
    "text_encoder",
    _QWEN3.name,
    comfy_prefixes("qwen3_4b", "qwen3_8b"),
    (_Q_NORM,),
    _qwen3_config,
    unless=(f"model.{GEMMA_NORM}",),
)
QWEN3_FILES = (_QWEN3_FILE, llama_cpp.variant_of(_QWEN3_FILE, ("qwen3",), llama_cpp.decoder_names("model.")))
_MISTRAL_FILE = FileFormat(
    "text_encoder",
    _MISTRAL.name,
    comfy_prefixes("mistral3_24b"),
    ("model.layers.0.self_attn.q_proj.weight", "multi_modal_projector.patch_merger.merging_layer.weight"),
    _mistral_config,
    renames=((r"^model\.", "language_model.model."),),
)
_QUERIES, _PROJECTOR = _MISTRAL_FILE.markers
# With neither its tower nor its tokenizer, only the setting that names a file tells it from any other language model.
BARE_MISTRAL_FILE = _MISTRAL_FILE._replace(
    markers=(_QUERIES,),
    unless=(f"language_model.{_Q_NORM}", "language_model.model.layers.0.self_attn.k_proj.bias"),
)
MISTRAL_FILES = (
    _MISTRAL_FILE,
    _MISTRAL_FILE._replace(markers=(_QUERIES, "tekken_model")),
    _MISTRAL_FILE._replace(markers=(f"language_model.{_QUERIES}", _PROJECTOR)),
    llama_cpp.variant_of(_MISTRAL_FILE, ("llama", "mistral3"), llama_cpp.decoder_names("language_model.model.")),
)

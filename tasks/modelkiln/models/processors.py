"""Makes the tokenizers and processors that transformers cannot load by itself."""

from typing import Any

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.content if message.content is string else '' }}{% endfor %}"
)


def without_video(processor: Any) -> Any:
    """Returns a processor's class without its part for videos, which would need torchvision."""

    def initialize(self: Any, image_processor: Any = None, tokenizer: Any = None, chat_template: Any = None) -> None:
        processor.__init__(self, image_processor, tokenizer, chat_template=chat_template)

    return type(processor.__name__, (processor,), {"__init__": initialize, "__module__": processor.__module__})


def made_up(class_name: str) -> Any:
    """Returns a tokenizer that gives one token for each word, or a processor that has one."""
    import tokenizers
    import transformers

    usual = transformers.Qwen3VLConfig()
    marks = {"<|image_pad|>": usual.image_token_id, "<|video_pad|>": usual.video_token_id}
    marks |= {"<|vision_start|>": usual.vision_start_token_id, "<|vision_end|>": usual.vision_end_token_id}
    marks |= {"<|pad|>": 0, "<|im_start|>": 1, "<|im_end|>": 2}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(marks | {"word": 3}, "word"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(list(marks))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<|pad|>")
    if "Tokenizer" in class_name:
        return tokenizer
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=usual.vision_config.patch_size, size=size)
    return without_video(getattr(transformers, class_name))(pictures, tokenizer, chat_template=_TEMPLATE)

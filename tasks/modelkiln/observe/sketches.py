"""Makes up a pipeline around a denoiser that came alone, so that its calls can be observed."""

from typing import Any

import tokenizers
import transformers

from modelkiln.graph.wrapper import without_weights
from modelkiln.models.library import LIBRARIES, LibraryArchitecture
from modelkiln.models.observed_families import ObservedFamily
from modelkiln.observe import ObserveRequest, PartRequest
from modelkiln.runtime.tokenizers import without_video
from modelkiln.util.modules import full_config

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.content if message.content is string else '' }}{% endfor %}"
)


def made_up(class_name: str) -> Any:
    """Returns a tokenizer that gives one token for each word, or a processor that has one."""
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


def around_denoiser(request: ObserveRequest, family: ObservedFamily) -> ObserveRequest:
    denoiser = next(part for part in request.parts.values() if part.class_name == family.denoiser)
    module = without_weights(LibraryArchitecture.of(denoiser.library, denoiser.class_name), denoiser.config or {})
    sketch = family.sketch(full_config(module))
    parts = {
        part: PartRequest(LIBRARIES[not hasattr(transformers, class_name)], class_name, config, {})
        for part, (class_name, config) in sketch.parts.items()
    }
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", **sketch.scheduler}
    return request._replace(
        pipeline=sketch.pipeline,
        options=sketch.options,
        parts=parts | dict(request.parts),
        scheduler_config=scheduler,
        scheduler=scheduler["_class_name"],
    )

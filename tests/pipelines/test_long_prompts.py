"""A prompt is read to its end, or refused, and `encode_prompt` has the model's settings."""

import pytest
import torch

import modelkiln
from modelkiln import KilnError
from support.drawing import LAYERS, ORT, assert_same_picture, drawn, theirs, written

pytestmark = pytest.mark.usefixtures("sized_engines")
# Each word is one token.
FIRST, REST = "the " * 75, "of a x"


def in_pieces(pipe, texts, negative):
    """Returns the arguments of a call whose prompt the library has encoded in these pieces."""
    with torch.no_grad():
        pieces = [
            pipe.encode_prompt(
                text, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True, negative_prompt=other
            )
            for text, other in zip(texts, negative, strict=True)
        ]
    names = ("prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds")
    by_name = dict(zip(names, zip(*pieces, strict=True), strict=False))
    return {name: parts[0] if "pooled" in name else torch.cat(parts, 1) for name, parts in by_name.items()}


@pytest.mark.parametrize(("name", "length"), [("sd2", 154), pytest.param("sdxl", 231, marks=pytest.mark.slow)])
def test_a_long_prompt_is_encoded_in_pieces(build, pipeline, name, length):
    pipe, blanks = theirs(pipeline(name)), [""] * (length // 77 - 2)
    settings = {"source": pipeline(name), "sequence_length": length, **ORT}
    expected = drawn(pipe, None, **in_pieces(pipe, [FIRST, REST, *blanks], ["an", "", *blanks]))
    step = build("sample", prompt=FIRST + REST, negative_prompt="an", seed=7, steps=3, **settings)
    assert_same_picture(written(step), expected)

    ours, arguments = modelkiln.pipeline(**settings), in_pieces(pipe, ["an", "", *blanks], [FIRST, REST, *blanks])
    actual = in_pieces(ours, ["an"], [FIRST + REST])
    torch.testing.assert_close(actual, arguments, atol=1e-4, rtol=1e-4, check_device=False)
    with pytest.raises(KilnError, match=f"do not fit in {length}. Shorten it, or set sequence_length = {length + 77}"):
        drawn(ours, FIRST * (length // 77) + REST)
    assert len(ours.tokenizer(FIRST * 9, truncation=True).input_ids) == 77


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "fits", "words"),
    [
        ("sd2", {}, 75, "set sequence_length = 154"),
        ("sd3", {}, 254, "raise sequence_length to 257"),
        ("sd3", {"text_encoder_3": "none"}, 75, r"do not fit in 77\. Shorten it\.$"),
        ("flux_xlabs", {}, 510, "raise sequence_length to 513"),
        ("flux2_dev", LAYERS | {"sequence_length": 32}, None, "do not fit in 32"),
        ("flux2_klein", LAYERS, None, "do not fit in 512"),
        ("z_image", {}, None, "do not fit in 512"),
        ("qwen_image", {}, None, "an engine takes 512"),
        ("wan", {"frames": 5}, None, "do not fit in 512"),
    ],
)
def test_a_prompt_that_would_be_cut_is_refused(build, pipeline, name, settings, fits, words):
    ours = modelkiln.pipeline(source=pipeline(name), **ORT, **settings)
    with pytest.raises(KilnError, match=words):
        drawn(ours, "the " * (fits + 1 if fits else 150))
    if fits:
        absent = {"text_encoder_3": None, "tokenizer_3": None} if "text_encoder_3" in settings else {}
        assert_same_picture(drawn(ours, "the " * fits), drawn(theirs(pipeline(name), **absent), "the " * fits))


def test_encode_prompt_has_the_settings_and_refuses_a_loras_scale(build, pipeline):
    ours, pipe = modelkiln.pipeline(source=pipeline("sd2"), clip_skip=1, **ORT), theirs(pipeline("sd2"))
    for given, skip in (({}, 1), ({"clip_skip": None, "lora_scale": 1.0}, None)):
        with torch.no_grad():
            expected = pipe.encode_prompt(REST, "cpu", 1, True, clip_skip=skip)
        torch.testing.assert_close(
            ours.encode_prompt(REST, "cpu", 1, True, **given), expected, atol=1e-4, rtol=1e-4, check_device=False
        )
    with pytest.raises(KilnError, match=r"lora_scale.*set_adapters"):
        ours.encode_prompt(REST, "cpu", 1, True, lora_scale=0.5)

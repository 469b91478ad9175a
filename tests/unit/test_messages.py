"""Messages, reasons and progress say what they should, in few words."""

import io
import re

import pytest

from modelkiln.builder import reasons
from modelkiln.cli import display
from modelkiln.errors import KilnError, suggest
from modelkiln.sources.parts import Contents
from modelkiln.store.layout import lay_out
from modelkiln.util import progress
from modelkiln.util.values import parse_size
from modelkiln.util.wording import human_time
from modelkiln.weights.selection import select


def test_two_missing_tensors_are_counted_in_good_english():
    with pytest.raises(KilnError, match=r"lacks a and 1 more tensor\. "):
        select(Contents({}), lay_out((name, "F16", [1]) for name in "ab"), (), (), "file", "")


def test_a_long_list_of_choices_is_cut_short():
    assert suggest("x", map(str, range(100))).endswith(" 18, 19 and 80 more.")


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        ("a:1 b:3", "1 of 2 tensors changed"),
        ("a:1 b:2 c:1", "1 tensor added"),
        ("a:2 c:1 d:1", "1 of 1 tensor changed, 2 tensors added, 1 tensor removed"),
    ],
)
def test_a_reason_counts_changed_added_and_removed_tensors_apart(after, reason):
    assert reasons.difference({"tensors": {"each": "a:1 b:2"}}, {"tensors": {"each": after}}) == reason


def test_a_long_step_in_a_pipe_says_how_far_it_is(monkeypatch):
    monkeypatch.setattr(display, "PLAIN_INTERVAL", 0)
    with display.Display(stream := io.StringIO()).line("export:unet_fp16"):
        progress.listener()(progress.Progress("writing weights", 5 * 10**8, 17 * 10**8, 4e8))
    assert re.fullmatch(
        r" +\(export:unet_fp16\) .* s: 500 MB of 1.7 GB, 400 MB/s, writing weights\n", stream.getvalue()
    )


def test_a_download_of_unknown_size_still_has_bytes_and_a_rate():
    assert display.describe(progress.Progress("downloading", 10**6, 0, 2e6)) == "1.0 MB, 2.0 MB/s, downloading"


def test_units():
    assert list(map(human_time, [0.04, 9.96, 59.6, 3725])) == ["0.0 s", "10 s", "1 min 0 s", "1 h 2 min"]
    sizes = {"20GB": 2 * 10**10, "1.5 GiB": 3 * 2**29, "500m": 5 * 10**8, "7B": 7, "0": 0, "20": None, "-1GB": None}
    assert {text: parse_size(text) for text in sizes} == sizes

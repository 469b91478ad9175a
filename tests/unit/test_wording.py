"""Messages about models stay short, and count what they name."""

import pytest

from modelkiln.errors import KilnError
from modelkiln.models import controlnets, registry
from modelkiln.util.wording import one_line, quoted


def test_a_cause_becomes_one_short_line_with_no_full_stop():
    assert one_line(ValueError("Bad\n   value.")) == "Bad value"
    assert one_line(ValueError()) == "ValueError"
    assert one_line("word " * 1000) == "word " * 59 + "…"


def test_only_a_long_value_loses_its_middle():
    assert quoted("down_blocks.*.attentions.*.transformer_blocks") == "'down_blocks.*.attentions.*.transformer_blocks'"
    assert len(quoted("x" * 10**6)) == 200


def test_one_layer_is_not_plural():
    why = registry().networks["clip_text"].why_refused({"num_hidden_layers": 1}, {"clip_skip": 2})
    assert why == "clip_skip = 2, but it has 1 layer. Lower it to 0 or less."


def test_values_for_hints_are_counted():
    with pytest.raises(KilnError, match=r"control_mode has 3 values, for 2 hints\."):
        controlnets.for_each_hint("control_mode", (0, 1, 2), 2)

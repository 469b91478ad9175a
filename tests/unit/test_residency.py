"""Which weights stay on a device, and what is said of an engine that cannot fit."""

import random

import pytest

from modelkiln.backends import residency
from modelkiln.backends.fitting import Memory
from modelkiln.store.chain import Link
from modelkiln.util.wording import gigabytes_up

KEPT = {"values": ["timestep"], "shapes": []}


def link(*weights, kept_for=None):
    return Link(0, [], weights, [], kept_for)


@pytest.mark.parametrize("seed", range(20))
def test_a_choice_fits_its_budget_and_its_buffer_fits_every_link(seed):
    chance = random.Random(seed)
    lengths = {f"w{number}": chance.randrange(1, 5000) for number in range(30)}
    links = [link(*chance.sample(sorted(lengths), 4), kept_for=chance.choice([None, KEPT])) for _ in range(9)]
    least, read = residency.least_bytes(links, lengths), {name for one in links for name in one.weights}
    assert residency.within(least - 1, links, lengths) is None
    for budget in (least, least + chance.randrange(20_000), 10**6):
        chosen = residency.within(budget, links, lengths)
        assert chosen.size <= budget
        assert chosen.resident_bytes == sum(residency.padded(lengths[name]) for name in chosen.resident)
        for one in links:
            lacking = set(one.weights) - set(chosen.resident)
            assert sum(residency.padded(lengths[name]) for name in lacking) <= chosen.buffer_bytes
    assert (set(chosen.resident), chosen.buffer_bytes) == (read, 0)


def test_every_block_keeps_the_same_share_and_kept_links_leave_first():
    links = [link(*(f"{block}.{layer}" for layer in "abcd")) for block in range(8)]
    links += [link(f"{block}.modulation", kept_for=KEPT) for block in range(8)]
    lengths = {name: 1024 for one in links for name in one.weights}
    half = residency.within(20 * 1024, links, lengths)
    assert [len(set(one.weights) & set(half.resident)) for one in links] == [2] * 8 + [0] * 8
    assert not any("modulation" in name for name in residency.within(33 * 1024, links, lengths).resident)


def test_a_table_that_outweighs_the_blocks_needs_room_only_once():
    lengths = {"table": 2**20, "a": 1024, "b": 1024, "c": 1024}
    assert residency.least_bytes([link(name) for name in lengths], lengths) == 2**20


@pytest.mark.parametrize(
    ("memory", "words"),
    [
        (Memory(40, 40, 1), 'Set split = "blocks"'),
        (Memory(40, 40, None), 'Set split = "blocks"'),
        (Memory(40, 4, 13), "activations alone take 13 B. Lower the batch"),
        (Memory(40, 4, 9), "Lower the batch or the largest sizes, or build a quantization"),
    ],
)
def test_an_engine_that_cannot_fit_is_told_what_would(memory, words):
    assert words in memory.why_too_large(12)
    assert memory.why_too_large(memory.least_bytes) is None


def test_the_budget_that_a_message_names_is_enough():
    assert [gigabytes_up(size) for size in (1_541_450_752, 10**9, 301_056, 123 * 10**9)] == [
        "1.6",
        "1",
        "0.00031",
        "130",
    ]

"""Makes seeded inputs like those that a pipeline gives, for networks to name in their `examples`."""

from typing import Any

from modelkiln.models.spec import Config, Example


def constant(value: float) -> Example:
    return lambda random, shape, *_: random.uniform(value, value, shape)


def timesteps(scale: float = 1) -> Example:
    """Spreads a batch from the first step of a run to the last."""

    def make(_: Any, shape: list[int], *__: Any) -> Any:
        import numpy as np

        return np.linspace(981, 21, shape[0]) * scale

    return make


def picture(random: Any, shape: list[int], *_: Any) -> Any:
    """Makes patches of colour with some grain, between -1 and 1."""
    patches = random.uniform(-0.8, 0.8, [*shape[:2], *(size // 16 + 1 for size in shape[2:])])
    return patches.repeat(16, 2).repeat(16, 3)[:, :, : shape[2], : shape[3]] + random.uniform(-0.2, 0.2, shape)


def prompts(random: Any, shape: list[int], vocabulary: int, end: int, padding: int) -> Any:
    """Makes token ids that end at another position in each row."""
    ids = random.integers(3, max(4, vocabulary // 2), shape)
    for row in ids:
        length = random.integers(len(row) // 4, len(row))
        row[length], row[length + 1 :] = end, padding
    return ids


def any_tokens(random: Any, shape: list[int], config: Config, *_: Any) -> Any:
    """Makes token ids from the whole vocabulary. A trained model answers a few special ones in ways of their own."""
    return random.integers(0, (config.get("text_config") or config).get("vocab_size") or 2, shape)


def masks(random: Any, shape: list[int], *_: Any) -> Any:
    """Makes attention masks whose ones end at another position in each row."""
    import numpy as np

    return np.arange(shape[1]) < random.integers(shape[1] // 4 + 1, shape[1] + 1, (shape[0], 1))

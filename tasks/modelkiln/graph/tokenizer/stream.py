"""Holds a whole batch of text as one vector of symbols, each of which remembers where it came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from modelkiln.graph.tokenizer import vectors
from modelkiln.graph.tokenizer.graph import Value

# A code is a Unicode code point, the end of a prompt, or FIRST_TOKEN plus the id of a finished token.
PROMPT_END = 0x110000
FIRST_TOKEN = PROMPT_END + 1
# Packs two codes or ids into one table key.
PAIR_STRIDE = 2**32


@dataclass(frozen=True)
class Stream:
    """Holds symbols. `begin` and `end` count code points in each one's own prompt, which has its PROMPT_END."""

    code: Value
    begin: Value
    end: Value

    @property
    def is_text(self) -> Value:
        return self.code < PROMPT_END

    @property
    def starts_prompt(self) -> Value:
        return vectors.preceding(self.code, PROMPT_END).equals(PROMPT_END)

    def __getitem__(self, index: Value) -> Stream:
        return Stream(self.code[index], self.begin[index], self.end[index])

    def with_code(self, code: Value) -> Stream:
        return replace(self, code=code)

    def fuse(self, starts_group: Value) -> Stream:
        """Makes one symbol for each group, with the code of its first member and the span of them all."""
        return self.fuse_from(vectors.true_indices(starts_group))

    def fuse_from(self, first: Value) -> Stream:
        last = vectors.following(first, 0) - 1
        return Stream(self.code[first], self.begin[first], self.end[last])

    def truncate(self, cost: Value, budget: int) -> Value:
        """Returns a mask of the symbols that each prompt can afford, and of every PROMPT_END."""
        return (vectors.sum_in_group(cost, self.starts_prompt) <= budget) | self.code.equals(PROMPT_END)

    def substitute(self, entry: Value, replacements: Sequence[str]) -> tuple[Value, Value, Value]:
        """Puts `replacements[entry]` in place of each symbol whose entry is not -1.

        Returns the new codes and, for each, the index of the old symbol and its offset in the replacement.
        """
        lengths = [len(text) for text in replacements]
        source, offset = vectors.repeat(vectors.take([*lengths, 1], entry))
        entry = entry[source]
        characters = [*map(ord, "".join(replacements)), 0]
        new_code = vectors.take(characters, vectors.take(accumulate(lengths, initial=0), entry) + offset)
        return (entry < 0).choose(self.code[source], new_code), source, offset

    def translate(self, table: dict[int, str]) -> tuple[Stream, Value]:
        """Translates symbols as `str.translate` does. Also returns each symbol's offset in its replacement."""
        entry = vectors.look_up({code: index for index, code in enumerate(table)}, self.code, -1)
        code, source, offset = self.substitute(entry, list(table.values()))
        return self[source].with_code(code), offset

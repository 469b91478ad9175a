"""Implements `gc`, which frees disk space."""

import time
from collections.abc import Sequence
from typing import Any

from doit.cmd_base import DoitCmdBase

from modelkiln.cli.commands.base import Planned, option
from modelkiln.cli.words import shown
from modelkiln.errors import KilnError
from modelkiln.stages import garbage
from modelkiln.stages.garbage import Garbage
from modelkiln.units import count, human_size, parse_size

_DAY = 86_400


def _oldest_first(items: Sequence[Garbage]) -> list[Garbage]:
    return sorted(items, key=lambda item: item.last_used)


class Gc(Planned, DoitCmdBase):
    doc_purpose = "free the space of stale engines and old cache entries"
    doc_description = (
        "With no --max-size, removes every stale engine and weights.pb, and the cache entries that have not been used "
        "for --days. With it, removes stale files and then cache entries, the oldest first, until the rest fits."
    )
    cmd_options = (
        option("max_size", str, None, "what artifacts and the user cache may take together, such as 50GB"),
        option("days", int, 30, "the age of an old cache entry [default: %(default)s]"),
        option("dry_run", bool, False, "only show what would go", short="n"),
    )

    def _candidates(self, has_budget: bool, old: float) -> list[Garbage]:
        cached = [entry for entry in garbage.cache_entries() if has_budget or entry.last_used < old]
        cached += garbage.remembered_digests(old)
        return _oldest_first(list(garbage.stale_artifacts(self.plan))) + _oldest_first(cached)

    def _execute(self, max_size: str | None, days: int, dry_run: bool, pos_args: list[str]) -> Any:
        self.take_no_words(pos_args)
        budget = None if max_size is None else parse_size(max_size)
        if max_size is not None and budget is None:
            raise KilnError(f"--max-size {max_size!r} is not a size. Give one with its unit, such as 50GB or 500MB.")
        if days < 0:
            raise KilnError(f"--days {days} is not an age. Give 0 or more.")
        with self.reading():
            candidates = self._candidates(budget is not None, time.time() - min(days, 10**5) * _DAY)
        kept, spared = garbage.files_kept(self.plan), 0
        used = left = garbage.space_taken(kept.values())
        for item in candidates:
            if budget is not None and left <= budget:
                break
            if item.is_in_use() or not (dry_run or item.remove()):
                spared += 1
                continue
            kept = {file: seen for file, seen in kept.items() if file not in item.files}
            left = garbage.space_taken(kept.values())
            print(
                f"{'would remove' if dry_run else 'removed'} {shown(item.path)} ({human_size(item.size)}, {item.why})"
            )
        print(f"{'Would free' if dry_run else 'Freed'} {human_size(used - left)}, leaving {human_size(left)}.")
        if spared:
            print(f"Left {count(spared, 'item')} that a running build may need.")
        if budget is not None and left > budget:
            print(f"That is over {human_size(budget)}, but no more is known to be stale. `clean` removes fresh files.")
        return 0

"""Implements `gc`, which frees disk space."""

import time

from doit.cmd_base import DoitCmdBase

from modelkiln.builder.caches.shared import SharedCache
from modelkiln.builder.caches.storage import Unreachable
from modelkiln.cli.commands.base import PlanningCommand, option
from modelkiln.cli.words import shown
from modelkiln.errors import KilnError
from modelkiln.plan import garbage
from modelkiln.plan.garbage import Garbage
from modelkiln.store import folders, in_use
from modelkiln.util.values import parse_size
from modelkiln.util.wording import count, human_size

_DAY = 86_400


def _tell_removed(name: str, size: int, why: str, dry_run: bool) -> None:
    print(f"{'would remove' if dry_run else 'removed'} {name} ({human_size(size)}, {why})", flush=True)


def _tell_freed(before: int, after: int, dry_run: bool) -> None:
    print(f"{'Would free' if dry_run else 'Freed'} {human_size(before - after)}, leaving {human_size(after)}.")


class Gc(PlanningCommand, DoitCmdBase):
    doc_purpose = "free the space of stale engines and old cache entries"
    doc_description = (
        "With no --max-size, removes every stale engine and weights.pb, and the cache entries that have not been used "
        "for --days. With it, removes stale files and then cache entries, the oldest first, until the rest fits."
    )
    cmd_options = (
        option("max_size", str, None, "what artifacts and the user cache may take together, such as 50GB"),
        option("days", int, 30, "the age of an old cache entry [default: %(default)s]"),
        option("unnamed", bool, False, "also remove the models that the settings no longer name"),
        option("shared", bool, False, "trim the team's shared cache, and nothing on this machine"),
        option("dry_run", bool, False, "only show what would go", short="n"),
    )

    def _candidates(self, has_budget: bool, old: float) -> list[Garbage]:
        cached = [entry for entry in garbage.cache_entries() if has_budget or entry.last_used < old]
        cached += garbage.remembered_digests(old)
        kinds = (garbage.stale_artifacts(self.plan), cached)
        return [item for kind in kinds for item in sorted(kind, key=lambda item: item.last_used)]

    def _collect_here(self, budget: int | None, old: float, unnamed: bool, dry_run: bool) -> None:
        with self.reading():
            models = garbage.unnamed_models(self.plan.project)
            unwanted = [item for model in models for item in garbage.artifacts_of(model)] if unnamed else []
            candidates = self._candidates(budget is not None, old)
        kept, spared = garbage.files_kept(self.plan), 0
        used = left = garbage.space_taken(kept.values())
        for index, item in enumerate(unwanted + candidates):
            if index >= len(unwanted) and budget is not None and left <= budget:
                break
            if item.is_in_use() or not (dry_run or item.remove()):
                spared += 1
                continue
            kept = {file: state for file, state in kept.items() if file not in item.files}
            left = garbage.space_taken(kept.values())
            _tell_removed(shown(item.path), item.size, item.why, dry_run)
        if unnamed and not dry_run:
            for model in models:
                in_use.remove_dead_marks(model)
                folders.remove_if_empty(model)
        _tell_freed(used, left, dry_run)
        if spared:
            print(f"Left {count(spared, 'item')} that a running build may need.")
        if models and not unnamed:
            print(f"Left {count(len(models), 'model')} that the settings do not name. See `gc --unnamed`.")
        if budget is not None and left > budget:
            print(f"That is over {human_size(budget)}, but no more is known to be stale. `clean` removes fresh files.")

    def _trim(self, cache: SharedCache, budget: int | None, old: float, dry_run: bool) -> None:
        with self.reading():
            needed = garbage.keys_in_use(self.plan)
            entries = sorted(cache.entries(), key=lambda entry: entry.written)
        used = left = sum(entry.size for entry in entries)
        for entry in entries:
            is_enough = entry.written >= old if budget is None else left <= budget
            if is_enough:
                break
            # An entry that is not whole may be on its way from another machine.
            if entry.key not in needed and (entry.is_whole or entry.written < time.time() - _DAY):
                if not dry_run:
                    cache.remove(entry)
                left -= entry.size
                stored = time.strftime("stored on %Y-%m-%d", time.localtime(entry.written))
                _tell_removed(f"{cache.label}/{entry.place}", entry.size, stored, dry_run)
        _tell_freed(used, left, dry_run)
        if budget is not None and left > budget:
            print(f"That is over {human_size(budget)}, but the rest is this project's own or is being stored now.")

    def _collect_shared(self, budget: int | None, old: float, dry_run: bool) -> None:
        if not (settings := self.plan.project.cache):
            raise KilnError("--shared trims the shared cache, and none is set. Give cache=FOLDER or cache=URL.")
        if settings.read_only and not dry_run:
            raise KilnError("The shared cache is set to be read-only. To trim it, give cache_read_only=false.")
        cache = SharedCache(settings)
        try:
            self._trim(cache, budget, old, dry_run)
        except Unreachable as error:
            raise KilnError(
                f"Cannot trim the shared cache {cache.label} ({error}). That takes the rights to list and to delete, "
                "and a large cache may need a longer cache_timeout."
            ) from None

    def _execute(
        self, max_size: str | None, days: int, unnamed: bool, shared: bool, dry_run: bool, pos_args: list[str]
    ) -> int:
        self.take_no_words(pos_args)
        budget = None if max_size is None else parse_size(max_size)
        if max_size is not None and budget is None:
            raise KilnError(f"--max-size {max_size!r} is not a size. Give one with its unit, such as 50GB or 500MB.")
        if days < 0:
            raise KilnError(f"--days {days} is not an age. Give 0 or more.")
        if shared and unnamed:
            raise KilnError("--unnamed is for this machine's files, and --shared is not. Run `gc` once with each.")
        old = time.time() - min(days, 10**5) * _DAY
        if shared:
            self._collect_shared(budget, old, dry_run)
        else:
            self._collect_here(budget, old, unnamed, dry_run)
        return 0

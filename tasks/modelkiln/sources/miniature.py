"""Keeps the built-in miniature in the user cache, and seeds its weights when they are first needed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln import launch
from modelkiln.models import miniature
from modelkiln.models.spec import Config
from modelkiln.sources.trees import ListedTree
from modelkiln.store import code, folders, open_files
from modelkiln.store.cache import cache_folder
from modelkiln.util import progress


class SeedRequest(NamedTuple):
    configs: Mapping[str, Config]


class MiniatureTree(ListedTree):
    def __init__(self) -> None:
        texts = miniature.text_files()
        root = cache_folder("miniature") / code.digest("models/miniature.py", "sources/seed.py")
        super().__init__(root, [*texts, *miniature.WEIGHTS.values()])
        if self.awaits([root / name for name in texts]):
            with folders.claimed(root):
                for name, text in texts.items():
                    (root / name).parent.mkdir(exist_ok=True)
                    folders.replace_text(root / name, text)

    def label(self, relative: str) -> str:
        return f"the built-in miniature{f' ({relative})' if relative else ''}"

    def fetch(self, files: Sequence[Path]) -> None:
        with folders.claimed(self.root) as staging:
            if self.awaits(files):
                progress.info("seeding the miniature's weights")
                launch.run_worker(
                    "modelkiln.sources.seed", SeedRequest(miniature.CONFIGS), staging, self.root / "seed.log"
                )
                for part, name in miniature.WEIGHTS.items():
                    folders.sync(staging / part)
                    open_files.replace(staging / part, self.root / name)

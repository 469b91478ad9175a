"""Fills a config with seeded random weights, and keeps the built-in miniature that has them in the user cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln import launch
from modelkiln.models import miniature, registry
from modelkiln.models.files import Config, class_in
from modelkiln.sources.trees import ListedTree
from modelkiln.store import code, folders, open_files
from modelkiln.store.cache import cache_folder
from modelkiln.util import progress
from modelkiln.util.seeding import seeded_values


def _module_shapes(config: Config) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Gives the module's name and the shape of each tensor of floats, by the name that checkpoints give it."""
    class_name = str(class_in(config))
    architectures = (network.architecture for network in registry().networks.values())
    architecture = next(known for known in architectures if class_name in (known.name, *known.part_of))
    return {
        on_disk: (name, tuple(tensor.shape))
        for name, tensor in architecture.without_weights(config).state_dict().items()
        if tensor.is_floating_point() and (on_disk := miniature.name_on_disk(class_name, name))
    }


def stored_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    return {on_disk: shape for on_disk, (_, shape) in _module_shapes(config).items()}


def seeded_tensors(config: Config, seed: int = 0) -> dict[str, Any]:
    return {on_disk: seeded_values(name, shape, seed) for on_disk, (name, shape) in _module_shapes(config).items()}


def run(request: tuple[()], folder: Path) -> dict[str, Any]:
    from safetensors.numpy import save_file

    for name, config in miniature.CONFIGS.items():
        save_file(seeded_tensors(config), folder / name, metadata={"format": "pt"})
    return {}


class MiniatureTree(ListedTree):
    """Stands for the miniature's folder, whose weights are seeded when they are first needed."""

    def __init__(self) -> None:
        texts = miniature.text_files()
        root = cache_folder("miniature") / code.digest("models/miniature.py", "sources/seed.py", "util/seeding.py")
        super().__init__(root, [*texts, *miniature.WEIGHTS.values()])
        if self.awaits([root / name for name in texts]):
            with folders.claimed(root):
                for name, text in texts.items():
                    (root / name).parent.mkdir(exist_ok=True)
                    folders.replace_text(root / name, text)

    def label(self, relative: str) -> str:
        return f"the built-in miniature ({relative})" if relative else "the built-in miniature"

    def fetch(self, files: Sequence[Path]) -> None:
        with folders.claimed(self.root) as staging:
            if self.awaits(files):
                progress.info("seeding the miniature's weights")
                launch.run_worker(__name__, (), staging, self.root / "seed.log")
                for part, name in miniature.WEIGHTS.items():
                    folders.sync(staging / part)
                    open_files.replace(staging / part, self.root / name)

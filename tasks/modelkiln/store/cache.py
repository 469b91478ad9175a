"""Locates the user-level cache, which every project on the machine shares. Deleting it loses only time."""

import os
from pathlib import Path

FORMAT = 1


def cache_root() -> Path:
    if chosen := os.environ.get("MODELKILN_CACHE_DIR"):
        root = Path(chosen).expanduser().absolute()
    else:
        import platformdirs

        root = platformdirs.user_cache_path("modelkiln")
    return root / f"v{FORMAT}"


def cache_folder(section: str) -> Path:
    return cache_root() / section

"""Chooses between the real measurement and a miniature of it.

With BENCHMARK_MINIATURE=1, each script runs its usual code once, on the tests' seeded miniatures. Such a run needs no
published configs and no hub. It shows that a benchmark works, and its figures mean nothing.
"""

import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
IS_MINIATURE = os.environ.get("BENCHMARK_MINIATURE") == "1"

# The miniatures and the S3 server are in the tests' `support` package.
sys.path.append(str(Path(__file__).parents[1] / "tests"))


def sized(real: T, miniature: T) -> T:
    return miniature if IS_MINIATURE else real


TEXT_WIDTH = sized(768, 32)
"""This is the width of the text embeddings that SD 1.5's UNet reads."""


def pause(seconds: float) -> None:
    """Waits for something that would disturb a measurement."""
    time.sleep(sized(seconds, 0))


def scratch_folder(argument: str) -> Path:
    """Makes the folder to work in. Checkpoints stay there between runs, so miniatures get a folder of their own."""
    folder = Path(argument).absolute()
    if IS_MINIATURE:
        print("This run uses miniatures, so its figures mean nothing.", file=sys.stderr)
        folder /= "miniature"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def run_sections(sections: Mapping[str, Callable[[], None]], usage: str) -> None:
    """Runs the sections that the command line names after the scratch folder, or all, in that folder."""
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(sections):
        sys.exit(usage)
    os.chdir(scratch_folder(sys.argv[1]))
    for name in sys.argv[2:] or sections:
        sections[name]()

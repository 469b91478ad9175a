"""Makes a project with SD 1.5, in which commands are measured."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import checkpoints
from measure import Cost, measure
from scale import IS_MINIATURE, pause

BIN, HERE = Path(sys.executable).parent, Path(__file__).parent
# optimum needs transformers 4, and so an environment of its own.
OPTIMUM = ["torch==2.13.0", "optimum-onnx==0.1.0", "transformers==4.57.1", "diffusers==0.35.2"]
OPTIMUM += ["accelerate", "onnxruntime", "onnxscript"]
# A task would write weights.pb first, which `optimize` and a `compile` with runtime weights do not read.
_STEP_ALONE = """
import pathlib, sys
from modelkiln.builder.task import Task
from modelkiln.config.load import load_project
from modelkiln.plan import Plan
plan = Plan(load_project(pathlib.Path.cwd(), {}), words=sys.argv[1:2])
steps = [step._replace(runtime_needs={}) for step in plan.tasks[sys.argv[1]].steps]
plan.executor.run(Task(sys.argv[1], "", plan.project.artifacts, "", lambda: steps, task_of=None, earlier=()))
"""


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*.safetensors"))


def manifest_of(output: Path) -> dict:
    return json.loads(Path(f"{output}.manifest.json").read_text(encoding="utf-8"))


def read_into_cache(*files: Path) -> None:
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)


def step_alone(task: str, project: Path) -> Cost:
    """Measures a task's own steps, without the tasks before it."""
    return measure([sys.executable, "-c", _STEP_ALONE, task], project, sync=False)


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.project = scratch, scratch / "project"
        self.built = self.project / "artifacts" / "default"
        shutil.rmtree(self.project, ignore_errors=True)
        self.project.mkdir(parents=True)
        for name in ("dodo.py", "pyproject.toml"):
            shutil.copy(HERE.parent / name, self.project)
        os.environ["MODELKILN_CACHE_DIR"] = str(self.project / "cache")
        self.sd15 = checkpoints.seeded_sd15(scratch / "sd15")
        self.unet = self.sd15 / "unet" / checkpoints.WEIGHTS
        self.settings(f"source = '{self.sd15}'")

    def settings(self, text: str) -> None:
        (self.project / "modelkiln.toml").write_text(text, encoding="utf-8")

    def doit(self, *arguments: object, sync: bool = True) -> Cost:
        return measure([BIN / "doit", *arguments], self.project, sync)

    def remove(self, *names: str) -> None:
        for name in names:
            shutil.rmtree(self.project / name, ignore_errors=True)

    def copy(self, *files: Path) -> Cost:
        """Measures `cp` of these files, over the last copy if that has not been removed."""
        (self.project / "copy").mkdir(exist_ok=True)
        read_into_cache(*files)
        return measure(["cp", "--reflink=never", "--parents", *files, "copy"], self.project)

    def optimum(self) -> Path | None:
        """Returns the folder of optimum's programs. A miniature run has no time to install them, and gets None."""
        if IS_MINIATURE:
            return None
        environment = self.scratch / "optimum"
        if not environment.exists():
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            subprocess.run([environment / "bin" / "pip", "install", "--quiet", *OPTIMUM], check=True)
        return environment / "bin"

    def script(self, *arguments: object) -> tuple[str, Cost]:
        read_into_cache(self.unet)
        cost = measure([sys.executable, HERE / "usual_script.py", self.sd15, "script", *arguments], self.project)
        self.remove("script")
        return "the script", cost

    def swap_weights(self) -> None:
        """Every value changes. A rename changes a file's stamp, so nothing remembered of it is used."""
        tuned = checkpoints.seeded_sd15(self.scratch / "sd15-tuned", seed=1)
        for ours, theirs in zip(weight_files(self.sd15), weight_files(tuned), strict=True):
            spare = ours.rename(self.scratch / "spare")
            theirs.rename(ours)
            spare.rename(theirs)
        read_into_cache(*weight_files(self.sd15))
        pause(2)


def toml_of(settings: dict) -> str:
    """Writes settings whose values are plain, or tables of plain ones."""
    flat = {
        f"{key}.{name}": item
        for key, value in settings.items()
        if isinstance(value, dict)
        for name, item in value.items()
    }
    flat |= {key: value for key, value in settings.items() if not isinstance(value, dict)}
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in flat.items())

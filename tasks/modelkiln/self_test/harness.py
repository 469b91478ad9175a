"""Writes the self-test's project, loads its engines and compares them with PyTorch."""

import json
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from safetensors.numpy import save_file

from modelkiln import api
from modelkiln.backends.base import Backend
from modelkiln.checking.compare import compared
from modelkiln.checking.reference import Reference
from modelkiln.errors import KilnError
from modelkiln.live.project import planned
from modelkiln.models import miniature, wide
from modelkiln.models.spec import Config
from modelkiln.runtime.engine import Engine
from modelkiln.runtime.examples import example_inputs
from modelkiln.sources.seed import seeded_tensors
from modelkiln.stages.verify import VerifyRequest

SOURCE, OTHER_SOURCE = "first", "second"
"""These pipelines differ only in their weights."""


def _write_part(file: Path, config: Config, seed: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    (file.parent / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(seeded_tensors(config, seed), file, metadata={"format": "pt"})


def write_project() -> None:
    """Writes the project into the working folder, unless an earlier backend's process has."""
    if (settings := Path("modelkiln.toml")).exists():
        return
    for seed, source in enumerate((SOURCE, OTHER_SOURCE)):
        for name, text in miniature.text_files().items():
            Path(source, name).parent.mkdir(parents=True, exist_ok=True)
            Path(source, name).write_text(text, encoding="utf-8")
        for part, config in wide.PIPELINE.items():
            _write_part(Path(source, miniature.WEIGHTS[part]), config, seed)
    lines = [f"source = '{SOURCE}'", *(f"{axis} = {size}" for axis, size in wide.SIZES.items())]
    for model, (part, config) in wide.LOOSE.items():
        _write_part(Path(model, Path(miniature.WEIGHTS[wide.DENOISER]).name), config, 0)
        lines += [f"[models.{model}]", f"{part} = '{model}'"]
    settings.write_text("\n".join(lines), encoding="utf-8")


class Expected(NamedTuple):
    """Holds some sets of inputs, each with what PyTorch makes of it."""

    cases: list[tuple[dict[str, Any], dict[str, Any]]]
    tolerance: float

    def check(self, engine: Engine) -> str:
        """Returns the error of the last case, and fails if any is over the tolerance."""
        for inputs, expected in self.cases:
            if (found := compared(engine, inputs, expected, self.tolerance))["result"] != "passed":
                raise KilnError(f"It does not match PyTorch: {found['why']}.")
        return str(found["why"])


class Harness(NamedTuple):
    """Loads and checks the self-test's engines for one backend and target."""

    backend: Backend
    target: str

    @property
    def settings(self) -> dict[str, Any]:
        return {"backend": self.backend.name, "target": self.target}

    def load(self, artifact: str, **settings: Any) -> Engine:
        return api.load(artifact, **self.settings, **settings)

    def expected(self, artifact: str, gain: float = 1, **settings: Any) -> Expected:
        """Returns two cases, with `verify`'s reference and tolerance, so that an engine's left-over result shows.

        In the second case, the first input is multiplied by `gain`.
        """
        with planned(f"verify:{artifact}", self.settings | settings, True) as (plan, task):
            plan.executor.build(task.after)
            request = cast(VerifyRequest, plan.executor.scan.action(task.steps[0]).request)
        asked = request.comparison
        reference = Reference(asked.module, asked.reference.value, Path())
        first = example_inputs(asked.module, asked.sizes)
        second = {name: np.flip(values).copy() if values.ndim > 2 else values for name, values in first.items()}
        second[next(iter(second))] *= gain
        cases = [(inputs, reference.results(inputs)) for inputs in (first, second)]
        return Expected(cases, request.tolerances.for_engine)

    def compare(self, artifact: str, **settings: Any) -> str:
        return self.expected(artifact, **settings).check(self.load(artifact, **settings))

"""Chooses where in a bundle the files of its included models and its answers go."""

from collections.abc import Mapping
from typing import Any

from modelkiln.stages.bundle.gate import Excerpt, Proof
from modelkiln.stages.bundle.included import IncludedModel
from modelkiln.store import manifest
from modelkiln.store.keys import File
from modelkiln.store.layout import ANSWERS, DIFFERENCE


class Placing:
    """Gathers files under their paths, with no second copy of a component or of answers."""

    def __init__(self, files: dict[str, File], configs: dict[str, Any]) -> None:
        self.files, self.configs, self.answers = files, configs, dict[str, Excerpt]()
        self._homes: dict[object, str] = {}

    def home_of(self, component: str, files: Mapping[str, File], folder: str) -> str:
        """Returns the folder of a component that has these files. That is the given one, unless another has them."""
        # A manifest also says how long a build took.
        contents = sorted((name, file.digest) for name, file in files.items() if not name.endswith(manifest.SUFFIX))
        return self._homes.setdefault((component, *contents), folder)

    def proof(self, proof: Proof, folder: str) -> dict[str, Any]:
        """Adds a component's answers, and returns the fields of its entry."""
        paths: dict[str, list[str]] = {}
        for engine, answers in proof.answers.items():
            paths[engine] = [self._homes.setdefault(name, f"{folder}/{name}") for name in answers]
            for path, excerpt in zip(paths[engine], answers.values(), strict=True):
                self.answers.setdefault(path, excerpt)
        return {"verified": proof.verdicts, "answers": paths}

    def model(self, model: IncludedModel, root: str) -> dict[str, Any]:
        """Adds an included model's files, and returns its entry."""
        self.configs |= {f"{root}/{path}": config for path, config in model.configs.items()}
        components = {}
        for name, component in model.components.items():
            own = f"{root}/{name}"
            entry = {"folder": (home := self.home_of(name, component.files, own)), **component.entry}
            if home == own:
                self.files |= {f"{own}/{file_name}": file for file_name, file in component.files.items()}
            if component.difference:
                # Another program that looks for its weights.pb must not find the base's.
                entry |= {"folder": own, "difference_from": home}
                self.files[f"{own}/{DIFFERENCE}"] = component.difference
            components[name] = entry | (self.proof(component.proof, f"{own}/{ANSWERS}") if component.proof else {})
        return {"folder": root, "components": components}

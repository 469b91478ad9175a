"""Keeps an engine that has failed `verify` out of a bundle, and gathers the results and answers of the others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.compile import PlannedEngine
from modelkiln.stages.include import Inclusion
from modelkiln.store import manifest
from modelkiln.store.keys import File
from modelkiln.store.manifest import Manifest, findings_beside
from modelkiln.store.provenance import findings_on, verdict_in


class Excerpt(NamedTuple):
    """Stands for one document of the `answers` in the findings of `verify`, or with no field for a whole file."""

    file: File
    field: str | None = None


class Proof(NamedTuple):
    """Holds what `verify` has found of one model's weights, by the paths of a bundle's engines."""

    verdicts: dict[str, Any]
    answers: dict[str, dict[str, Excerpt]]
    """Each engine has the file of its inputs and that of its results, under names that are their digests."""


def _answers(path: Path, found: Manifest) -> dict[str, Excerpt]:
    if "answers" not in found.stats or found.damage(path.parent):
        return {}
    file = File(path, found.outputs[path.name]["digest"])
    return {f"{digest}.json": Excerpt(file, field) for field, digest in found.stats["answers"].items()}


def proof(
    artifact: Artifact, weights: str, shipped: Mapping[str, PlannedEngine], scan: Scan, of: Inclusion | None = None
) -> Proof:
    """Returns the findings on an artifact's weights, which have this digest, in a bundle's engines."""
    gathered = Proof({}, {})
    for name, engine in shipped.items():
        file, record = engine.step.outputs[0], scan.record(engine.step)
        paths = [findings_beside(file, "verify")]
        if of:
            twin = artifact.folder.joinpath(*file.parts[-2:])
            paths = [of.findings(artifact.component, engine), findings_beside(twin, "verify"), *paths]
        about = {path: found for path in paths if record and (found := findings_on(path, record, weights))}
        if not (record and about):
            continue
        # A later run, as with another tolerance, overrules an earlier one.
        latest = max(about, key=lambda path: manifest.path_for(path).stat().st_mtime_ns)
        gathered.verdicts[name] = verdict = verdict_in(about[latest], record.outputs[file.name]["digest"])
        if failed := next((check for check in verdict.values() if check["result"] == "failed"), None):
            raise KilnError(
                f"The {artifact.name} of model {artifact.context.settings.name!r} has failed `verify`, so it is not "
                f"bundled: {failed['why'].rstrip('.')}. Correct that, or raise `tolerance`, and run `verify` again."
            )
        if answers := _answers(latest, about[latest]):
            gathered.answers[name] = answers
    return gathered

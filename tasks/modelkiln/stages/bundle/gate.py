"""Keeps an engine that has failed `verify` out of a bundle, and records what has been verified."""

from collections.abc import Mapping
from typing import Any

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Step
from modelkiln.errors import KilnError
from modelkiln.stages import verify
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.compile import PlannedEngine, engines
from modelkiln.store.provenance import verdict_on


def verify_steps(artifact: Artifact) -> list[Step]:
    return [step for stage in verify.STAGES if artifact.kind in stage.kinds for step in artifact.get(stage.steps)]


def verdicts(artifact: Artifact, shipped: Mapping[str, PlannedEngine], scan: Scan) -> dict[str, Any]:
    """Returns what `verify` has found of an artifact's weights in a bundle's engines, by the paths of those there.

    The artifact may be an included model's, whose own engines are verified in place of the equal ones that are shipped.
    """
    own, found = {engine.step.outputs[0].parts[-2:]: engine for engine in artifact.get(engines)}, {}
    for path, engine in shipped.items():
        record, twin = scan.record(engine.step), own.get(engine.step.outputs[0].parts[-2:])
        if not (record and twin):
            continue
        if verdict := verdict_on(twin.step.outputs[0], record, twin.graph.files(scan).weights.digest):
            found[path] = verdict
        if failed := next((check for check in (verdict or {}).values() if check["result"] == "failed"), None):
            raise KilnError(
                f"The {artifact.name} of model {artifact.context.settings.name!r} has failed `verify`, so it is not "
                f"bundled: {failed['why'].rstrip('.')}. Correct that, or raise `tolerance`, and run `verify` again."
            )
    return found

"""A stage that the package knows nothing of. With MODELKILN_PLUGINS=signing_plugin, `sign` hashes each engine."""

import hashlib
from typing import NamedTuple

from modelkiln.builder.step import Action, Step
from modelkiln.stages import NETWORKS, Stage
from modelkiln.stages.compile import engines
from modelkiln.store.keys import File

SUMS = "engines.sha256"


class SignRequest(NamedTuple):
    engines: list[File]


def sign(artifact):
    compiled = [engine.step for engine in artifact.get(engines)]

    def action(scan):
        return Action(__name__, 1, SignRequest([scan.output(step) for step in compiled]))

    return Step("sign", artifact.folder, [artifact.folder / SUMS], action, needs=compiled)


def run(request, folder):
    sums = [f"{hashlib.sha256(file.path.read_bytes()).hexdigest()}  {file.path.name}\n" for file in request.engines]
    (folder / SUMS).write_text("".join(sums))
    return {}


STAGE = Stage("sign", NETWORKS, sign)

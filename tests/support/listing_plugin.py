"""A stage for a whole model. With MODELKILN_PLUGINS=listing_plugin, `contents` lists the files of its bundle."""

from typing import NamedTuple

from modelkiln.builder.step import Action, Step
from modelkiln.stages import Stage
from modelkiln.stages.bundle import bundle

CONTENTS = "contents.txt"


class ContentsRequest(NamedTuple):
    digests: dict[str, str]


def write(request, folder):
    (folder / CONTENTS).write_text("".join(f"{digest}  {name}\n" for name, digest in request.digests.items()))
    return {}


def contents(context):
    bundled, folder = context.get(bundle), context.root / "contents"

    def action(scan):
        scan.output(bundled)  # It waits until the bundle is up to date.
        files = scan.record(bundled).outputs
        return Action(write, 1, ContentsRequest({name: file["digest"] for name, file in files.items()}))

    return Step("contents", folder, [folder / CONTENTS], action, needs=[bundled])


STAGE = Stage("contents", ["model"], contents)

"""Gathers what was built into a folder that runs with no checkpoint."""

from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.builder.scan import FRESH, Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.config.settings import Project
from modelkiln.errors import KilnError
from modelkiln.stages import Stage, versions
from modelkiln.stages.artifact import ModelContext
from modelkiln.stages.sample import steps_to_run
from modelkiln.stages.verify import verify
from modelkiln.store import bundle_folders, folders

if TYPE_CHECKING:
    from modelkiln.stages.bundle.contents import BundleRequest

_RESOURCES = Resources(memory=300_000_000)
_CODE = ("stages/bundle/writing.py", "stages/bundle/triton.py")
# A folder counts as empty with these, which a killed build and a new volume have.
_NO_CONTENT = {folders.LOCK, "lost+found"}


def _refusal(folder: Path, project: Project) -> KilnError | None:
    """Refuses to take over a folder that holds something else."""
    roots = [project.artifacts / name for name in project.models]
    if any(root.is_relative_to(folder) or (root in folder.parents and folder != root / "bundle") for root in roots):
        return KilnError(
            f"{folder} overlaps the models' folders in {project.artifacts}. Set out= to a folder elsewhere."
        )
    if not folder.exists():
        return None
    if not folder.is_dir():
        return KilnError(f"{folder} is a file, and a bundle is a folder. Set out= to a new or empty folder.")
    if not bundle_folders.is_ours(folder) and any(path.name not in _NO_CONTENT for path in folder.iterdir()):
        return KilnError(
            f"{folder} holds other files than a bundle's, or a bundle with no sound manifest. "
            "Set out= to a new or empty folder."
        )
    return None


def _merged(context: ModelContext, folder: Path, refusal: KilnError | None) -> Step:
    from modelkiln.stages.bundle.merge import MergedBundle

    merged = MergedBundle(context.settings.bundle, folder)

    def action(_: Scan) -> Action:
        return Action(__name__, versions.of(_CODE), merged.request(), resources=_RESOURCES)

    outputs = [folder / name for name in merged.paths()]
    return Step("bundle", folder, outputs, action, refusal=refusal, disk=lambda _: merged.size(), is_bundle=True)


def bundle(context: ModelContext) -> Step:
    # A build that makes no bundle is spared these imports.
    from modelkiln.stages.bundle.contents import BundleContents
    from modelkiln.stages.include import steps_for

    settings = context.settings.bundle
    folder = settings.out or context.root / "bundle"
    refusal = _refusal(folder, context.project) if settings.out else None
    if settings.merge:
        return _merged(context, folder, refusal)
    if not context.is_onnx:
        context.open().require_optional_parts()
    contents = BundleContents(context, folder)
    needs = [step for artifact in context.defaults.values() for step in steps_to_run(artifact)]
    if settings.verified:
        needs += [
            step
            for artifact in context.defaults.values()
            if artifact.kind != "tokenizer"
            for step in artifact.get(verify)
        ]
    # The request itself looks at these, since it may go without some.
    included = [step for name in context.included for step in steps_for(context, name)]

    def action(scan: Scan) -> Action:
        request = contents.request(scan)
        version = versions.of(_CODE, *(network for network, _ in request.graphs.values() if network))
        return Action(__name__, version, request, resources=_RESOURCES)

    def disk(scan: Scan) -> int:
        steps = [engine.step for engines in contents.engines.values() for engine in engines]
        graphs = [engines[0].graph for engines in contents.engines.values()]
        steps += [graph.export for graph in graphs if contents.has_graphs or graph.layout]
        in_place = {file["digest"] for file in record.outputs.values()} if (record := scan.record(step)) else set()
        due = (own for own in steps if scan.status(own) != FRESH or scan.output(own).digest not in in_place)
        return sum(own.disk(scan) for own in due)

    outputs = [folder / name for name in contents.paths()]
    step = Step("bundle", folder, outputs, action, needs, (), [*needs, *included], refusal, disk=disk, is_bundle=True)
    return step


def run(request: "BundleRequest", folder: Path) -> Stats:
    from modelkiln.stages.bundle.writing import write

    return write(request, folder)


STAGE = Stage("bundle", ["model"], bundle)

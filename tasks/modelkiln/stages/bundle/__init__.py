"""Gathers what was built into a folder that runs with no checkpoint."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.config.settings import Project
from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.stages import Stage, versions
from modelkiln.stages.artifact import ModelContext
from modelkiln.stages.sample import steps_to_run
from modelkiln.store import bundle_folders, copies, folders, open_files
from modelkiln.store.layout import TRITON_CONFIG

if TYPE_CHECKING:
    from modelkiln.stages.bundle.contents import BundleRequest

_RESOURCES = Resources(memory=300_000_000)
_CODE = ("stages/bundle/__init__.py", "stages/bundle/triton.py")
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
    from modelkiln.stages.bundle.gate import verify_steps

    settings = context.settings.bundle
    folder = settings.out or context.root / "bundle"
    refusal = _refusal(folder, context.project) if settings.out else None
    if settings.merge:
        return _merged(context, folder, refusal)
    for model in (context, *context.included.values()):
        if not model.is_onnx:
            model.open().require_optional_parts()
    contents = BundleContents(context)
    needs = [step for artifact in context.defaults.values() for step in steps_to_run(artifact)]
    included = [artifact for other in context.included.values() for artifact in other.defaults.values()]
    # The other models use this one's engines.
    needs += [step for artifact in included for step in steps_to_run(artifact) if step.stage != "compile"]
    if settings.verified:
        needs += [step for artifact in (*context.defaults.values(), *included) for step in verify_steps(artifact)]

    def action(scan: Scan) -> Action:
        request = contents.request(scan)
        version = versions.of(_CODE, *(network for network, _ in request.graphs.values() if network))
        return Action(__name__, version, request, resources=_RESOURCES)

    def disk(scan: Scan) -> int:
        steps = [engine.step for engines in contents.engines.values() for engine in engines]
        graphs = [engines[0].graph for engines in contents.engines.values()]
        steps += [graph.export for graph in graphs if contents.has_graphs or graph.layout]
        return sum(step.disk(scan) for step in steps)

    outputs = [folder / name for name in contents.paths()]
    return Step("bundle", folder, outputs, action, needs, refusal=refusal, disk=disk, is_bundle=True)


def run(request: "BundleRequest", folder: Path) -> Stats:
    import onnx

    for included in request.included.value:
        included.require_interchangeable()
    for name in (*request.configs, *request.files, *request.graphs):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, document in request.configs.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8", newline="\n")
    for name, file in request.files.items():
        copies.clone(file.path, folder / name)
    for name, (network, file) in request.graphs.items():
        model = onnx.load(file.path, load_external_data=False)
        if network and (edit := find_network(network).edit_for_bundle):
            edit(model.graph)
        (folder / name).write_bytes(model.SerializeToString())
    for name, (file, regions) in request.excerpts.items():
        with open_files.open_shared(file.path) as whole, (folder / name).open("wb") as excerpt:
            for region in regions:
                whole.seek(region.offset)
                excerpt.write(whole.read(region.length))
    for name, served in request.triton_models.items():
        # It imports onnxscript, which no other layout needs.
        from modelkiln.stages.bundle.triton import config_of

        (folder / name / TRITON_CONFIG).write_text(config_of(name, served), encoding="utf-8", newline="\n")
    stats: Stats = {"bytes": sum(file.path.stat().st_size for file in request.files.values())}
    if request.warnings:
        stats["warning"] = " ".join(request.warnings)
    return stats


STAGE = Stage("bundle", ["model"], bundle)

"""Holds what the stages do only for a user's own module: it is keyed on its code, and checked at its sizes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln import installed
from modelkiln.builder.step import Action, Resources, Stats
from modelkiln.errors import NotFetched
from modelkiln.models.dims import Sizes
from modelkiln.models.spec import ComponentSpec, ModuleSpec, OwnModule
from modelkiln.sources.own_code import code_of, other_reads, reads_key
from modelkiln.store import answers, code
from modelkiln.store.keys import File, Flat
from modelkiln.store.manifest import Manifest

OTHER_READS = "what the module reads"
"""Among a module's code, these are the files that no `import` line leads to."""


class SizesRequest(NamedTuple):
    module: ModuleSpec
    precision: str
    graph: File
    built: Sequence[Sizes]
    nearby: Sequence[Sizes]
    """The engine takes these too, and the module may refuse them."""


class OwnCode(NamedTuple):
    files: Flat[Mapping[str, File]]
    libraries: Mapping[str, str | None]
    reads_key: str | None


def own_code(module: ModuleSpec, last: Manifest | None) -> OwnCode:
    """Returns what a trace is keyed on. If the worker finds that the module reads more, the step runs again."""
    if not isinstance(module.network, OwnModule) or not isinstance(file := module.network.origin, Path):
        return OwnCode(Flat(), {}, None)
    (files, libraries), key = code_of(file), reads_key(file, module.network.class_name, module.config)
    if (others := other_reads(file, key)) is None and last and OTHER_READS in last.inputs:
        raise NotFetched("the files that the module reads are not known here", lambda: answers.keep(key, []))
    found = Flat[Mapping[str, File]]({"the module's code": files})
    if others and others.files:
        found[OTHER_READS], libraries = others.files, others.libraries | libraries
    return OwnCode(found, libraries, key)


def knows_reads(code: Mapping[str, Mapping[str, File]], key: str | None, read: set[Path], is_final: bool) -> bool:
    """Says whether a trace's key has exactly the files that the module has read. If not, the next key will."""
    if key is None:  # A library's class is keyed on the library's version.
        return True
    known = {label: {file.path for file in files.values()} for label, files in code.items()}
    keyed = known.pop(OTHER_READS, set())
    others = {file for file in read.difference(*known.values()) if file.is_file()}
    if others == keyed or (others < keyed and not is_final):
        return True
    answers.keep(key, sorted(map(str, others if is_final else others | keyed)))
    return False


def size_check(spec: ComponentSpec, precision: str, graph: File, traced: Action, takes_any_size: bool) -> Action:
    """Returns the comparison of a graph with its module, at the sizes that an engine is built for."""
    built = [{axis: size[corner] for axis, size in spec.sizes.items()} for corner in (1, 0, 2)]
    nearby = {}
    for axis, size in spec.sizes.items():
        above = size.min + spec.module.signature.limit(axis).step
        nearby[axis] = above if takes_any_size else min(above, size.max)
    distinct = [sizes for index, sizes in enumerate(built) if sizes not in built[:index]]
    request = SizesRequest(spec.module, precision, graph, distinct, [] if nearby in built else [nearby])
    versions = {"trace": traced.key, **installed.versions("onnxruntime")}
    return Action(__name__, code.digest("checking/sizes.py"), request, versions, Resources(4_000_000_000))


def run(request: SizesRequest, folder: Path) -> Stats:
    from modelkiln.checking.sizes import require_right_at

    require_right_at(request.module, request.precision, request.graph.path, request.built, request.nearby)
    return {"sizes": request.built}

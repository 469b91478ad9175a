"""Holds what the stages do only for a user's own module: it is keyed on its code, and checked at its sizes."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from modelkiln import installed
from modelkiln.builder.step import Action, Resources
from modelkiln.errors import NotFetched
from modelkiln.models.spec import ComponentSpec, OwnModule
from modelkiln.requests import OTHER_READS, SizesRequest
from modelkiln.sources.own_code import code_of, other_reads, reads_key
from modelkiln.store import answers, code
from modelkiln.store.keys import File, Flat
from modelkiln.store.manifest import Manifest


class OwnCode(NamedTuple):
    files: Flat[Mapping[str, File]]
    libraries: Mapping[str, str | None]
    reads_key: str | None


def own_code(module: OwnModule, arguments: Mapping[str, object], last: Manifest | None) -> OwnCode:
    """Returns what a trace is keyed on. If the worker finds that the module reads more, the step runs again."""
    if not isinstance(file := module.origin, Path):
        return OwnCode(Flat(), {}, None)
    (files, libraries), key = code_of(file), reads_key(file, module.class_name, arguments)
    if (others := other_reads(file, key)) is None and last and OTHER_READS in last.inputs:
        raise NotFetched("the files that the module reads are not known here", lambda: answers.keep(key, []))
    found = Flat[Mapping[str, File]]({"the module's code": files})
    if others and others.files:
        found[OTHER_READS], libraries = others.files, others.libraries | libraries
    return OwnCode(found, libraries, key)


def size_check(spec: ComponentSpec, precision: str, graph: File, traced: Action, takes_any_size: bool) -> Action:
    """Returns the comparison of a graph with its module, at the sizes that an engine is built for."""
    built = [{axis: size[corner] for axis, size in spec.sizes.items()} for corner in (1, 0, 2)]
    nearby = {}
    for axis, size in spec.sizes.items():
        above = size.min + spec.module.signature.limit(axis).step
        nearby[axis] = above if takes_any_size else min(above, size.max)
    distinct = [each for index, each in enumerate(built) if each not in built[:index]]
    request = SizesRequest(spec.module, precision, graph, distinct, [nearby] * (nearby not in built))
    versions = {"trace": traced.key, **installed.versions("onnxruntime")}
    return Action("own.sizes", code.digest("verify/sizes.py"), request, versions, Resources(4_000_000_000))

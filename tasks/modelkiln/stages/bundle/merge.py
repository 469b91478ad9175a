"""Joins bundles of one model that were built for different targets."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.config.settings import BundleSettings
from modelkiln.errors import KilnError
from modelkiln.runtime.bundles import Bundle
from modelkiln.stages.bundle.contents import BundleRequest
from modelkiln.stages.provenance import own_version
from modelkiln.store import manifest
from modelkiln.store.keys import File
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, WEIGHTS

_BY_ENGINE = ("engine_sizes", "verified", "answers", "engine_run_options")
_NOT_COMPARED = ("engines", *_BY_ENGINE, "run_options", "sources", "loras", "embeddings", "folder", "checkpoint_digest")
"""Two machines may know the same weights by other names. The `digest` of a component covers them all."""
_CURES = {
    "artifact": ("another precision of", "Set `precision`, since backends differ in their defaults."),
    "sizes": ("other sizes of", "Build both with the same sizes."),
    "digest": ("other weights for", "Build both from the same checkpoint and LoRAs."),
}
_ALIKE = (
    "Build both with the same settings but for `target` and `backend`, and with the same versions of the libraries."
)


def _differs(first: Bundle, other: Bundle, what: str, cure: str = _ALIKE) -> KilnError:
    return KilnError(f"{other.folder} cannot be merged with {first.folder}, as it has {what}. {cure}")


def _models(bundle: Bundle) -> dict[str, Mapping[str, Any]]:
    """Returns the components' entries of the main model and of each included one."""
    included = {name: model["components"] for name, model in bundle.document.get("models", {}).items()}
    return {bundle.name: bundle.document["components"], **included}


def _require_same_components(first: Bundle, other: Bundle, model: str) -> None:
    ours, theirs = _models(first)[model], _models(other)[model]
    place = "" if model == first.name else f" in {model!r}"
    if odd := ours.keys() ^ theirs.keys():
        raise _differs(first, other, f"other components{place}: only one of them has {min(odd)}")
    for name in ours:
        for field in (*_CURES, *ours[name], *theirs[name]):
            if field not in _NOT_COMPARED and ours[name].get(field) != theirs[name].get(field):
                words, cure = _CURES.get(field, (f"another `{field}` for", _ALIKE))
                raise _differs(first, other, f"{words} {name}{place}", cure)


def _graphs_sharing_weights(bundle: Bundle, component: str) -> set[str]:
    return {built["graph"] for built in bundle.keys(component).values() if built.get("runtime_weights")}


def _require_same_model(first: Bundle, other: Bundle) -> None:
    for field in ("model", "family", "observed", "configs"):
        if first.document.get(field) != other.document.get(field):
            raise _differs(first, other, f"another `{field}` in its {BUNDLE}")
    if odd := _models(first).keys() ^ _models(other).keys():
        what = f"other models: only one of them has {min(odd)!r}"
        raise _differs(first, other, what, "Give both the same `include`.")
    for model in _models(first):
        _require_same_components(first, other, model)
    for name in first.networks:
        if _graphs_sharing_weights(first, name) != _graphs_sharing_weights(other, name):
            raise _differs(first, other, f"another graph of {name}, or differs in runtime_weights")


def _require_verified(bundle: Bundle) -> None:
    for name, components in itertools.product(bundle.networks, _models(bundle).values()):
        engines = set(bundle.components[name]["engines"])
        if name in components and not engines.issubset(components[name].get("answers", ())):
            raise KilnError(f"The {name} in {bundle.folder} has not been verified. Bundle it with verified=true too.")


def _opened(folder: Path, settings: BundleSettings) -> Bundle:
    bundle = Bundle(folder)
    if bundle.document["format"] < BUNDLE_FORMAT:
        raise KilnError(f"{folder} is from an earlier release, which recorded too little to merge it. Bundle it again.")
    if "triton" in (bundle.document["layout"], settings.layout):
        raise KilnError(
            "Triton would load the engines of every target, so its bundles are not merged. Remove layout=triton."
        )
    if settings.verified:
        _require_verified(bundle)
    return bundle


def _engine_files(bundle: Bundle) -> dict[str, list[str]]:
    """Returns each engine's files, with its manifest and every model's answers."""
    found = {path: bundle.files_of(name, path) for name in bundle.networks for path in bundle.records(name)}
    for entry in (entry for components in _models(bundle).values() for entry in components.values()):
        for path, names in entry.get("answers", {}).items():
            found[path] += names
    return found


def _with_options_by_engine(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an entry in which the options for running hold only for the engines that it has now."""
    own = {field: value for field, value in entry.items() if field != "run_options"}
    if "run_options" in entry:
        own["engine_run_options"] = dict.fromkeys(entry["engines"], entry["run_options"])
    return own


def _joined(entries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns one component's entry with the engines of all. Where two have the same engine, the first stands."""
    first, *others = map(_with_options_by_engine, entries)
    for other in others:
        for field in (field for field in _BY_ENGINE if field in other):
            new = {path: value for path, value in other[field].items() if path not in first.get("engines", ())}
            first[field] = new | first.get(field, {})
        if "engines" in other:
            first["engines"] = list(dict.fromkeys([*first["engines"], *other["engines"]]))
    return first


def _document(bundles: Sequence[Bundle]) -> dict[str, Any]:
    def components(holders: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {name: _joined([holder["components"][name] for holder in holders]) for name in holders[0]["components"]}

    documents = [bundle.document for bundle in bundles]
    found: dict[str, Any] = documents[0] | own_version() | {"components": components(documents)}
    for name, model in documents[0].get("models", {}).items():
        own = model | {"components": components([document["models"][name] for document in documents])}
        found["models"] = found["models"] | {name: own}
    return found


class MergedBundle:
    """Holds the bundles that go into one. Their files are read only when the request is asked for."""

    def __init__(self, settings: BundleSettings, out: Path) -> None:
        for folder in settings.merge:
            if folder.resolve().is_relative_to(out.resolve()) or out.resolve().is_relative_to(folder.resolve()):
                raise KilnError(
                    f"The merged bundle cannot go to {out}, which overlaps {folder}. Set out= to another folder."
                )
        self._bundles = first, *others = [_opened(folder, settings) for folder in settings.merge]
        self._owners = dict.fromkeys(first.names(), first)
        shared = self._shared(first)
        for other in others:
            _require_same_model(first, other)
            theirs = self._shared(other)
            if odd := {name for name, _ in shared.items() ^ theirs.items()}:
                raise _differs(first, other, f"another {min(odd)}, or only one of them has that file")
            self._add_engines(other)

    @staticmethod
    def _shared(bundle: Bundle) -> dict[str, str]:
        """Returns the digests of the files that no target has to itself. A manifest also says how long a build took."""
        own = {BUNDLE, *(name for names in _engine_files(bundle).values() for name in names)}
        names = [name for name in bundle.names() if name not in own and not name.endswith(WEIGHTS + manifest.SUFFIX)]
        return {name: bundle.file(name).digest for name in names}

    def _add_engines(self, bundle: Bundle) -> None:
        for path, names in _engine_files(bundle).items():
            component = path.partition("/")[0]
            if (owner := self._owners.get(path)) is None:
                self._owners |= {name: bundle for name in names if name not in self._owners}
            elif owner.keys(component)[path] != bundle.keys(component)[path]:
                cure = "Merge only one bundle for each target, or build both on the same GPU with the same compiler."
                raise _differs(owner, bundle, f"another engine under the name {path}", cure)

    def paths(self) -> list[str]:
        return list(self._owners)

    def size(self) -> int:
        return sum(bundle.file(name).path.stat().st_size for name, bundle in self._owners.items())

    def request(self) -> BundleRequest:
        files: dict[str, File] = {}
        for name, bundle in self._owners.items():
            with bundle.checked([name]):
                files[name] = bundle.file(name)
        del files[BUNDLE]
        return BundleRequest({BUNDLE: _document(self._bundles)}, files, {}, {}, {}, [])

"""Joins bundles of one model that were built for different targets."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from modelkiln.config.settings import BundleSettings
from modelkiln.errors import KilnError
from modelkiln.runtime.bundles import Bundle
from modelkiln.stages.bundle.contents import BundleRequest
from modelkiln.stages.provenance import own_version
from modelkiln.store import manifest
from modelkiln.store.keys import File, Unkeyed
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, WEIGHTS

_BY_ENGINE = ("engine_sizes", "verified", "engine_run_options")
_NOT_COMPARED = ("engines", *_BY_ENGINE, "run_options", "sources", "loras", "embeddings", "folder", "checkpoint_digest")
"""Two machines may know the same weights by other names. The `digest` of a component covers them all."""
_CURES = {
    "digest": ("other weights for", "Build both from the same checkpoint and LoRAs."),
    "artifact": ("another precision of", "Set `precision`, since backends differ in their defaults."),
    "sizes": ("other sizes of", "Build both with the same sizes."),
}
_ALIKE = (
    "Build both with the same settings but for `target` and `backend`, and with the same versions of the libraries."
)


def _differs(first: Bundle, other: Bundle, what: str, cure: str = _ALIKE) -> KilnError:
    return KilnError(f"{other.folder} cannot be merged with {first.folder}, as it has {what}. {cure}")


def _require_same_components(
    first: Bundle, other: Bundle, ours: Mapping[str, Any], theirs: Mapping[str, Any], of: str
) -> None:
    if odd := ours.keys() ^ theirs.keys():
        raise _differs(first, other, f"other components{of}: only one of them has {min(odd)}")
    for name in ours:
        fields = dict.fromkeys([*reversed(_CURES), *ours[name], *theirs[name]])
        for field in (field for field in fields if field not in _NOT_COMPARED):
            if ours[name].get(field) != theirs[name].get(field):
                words, cure = _CURES.get(field, (f"another `{field}` for", _ALIKE))
                raise _differs(first, other, f"{words} {name}{of}", cure)


def _require_same_model(first: Bundle, other: Bundle) -> None:
    ours, theirs = first.document, other.document
    for field in ("model", "family", "observed", "configs"):
        if ours.get(field) != theirs.get(field):
            raise _differs(first, other, f"another `{field}` in its {BUNDLE}")
    _require_same_components(first, other, ours["components"], theirs["components"], "")
    if odd := ours.get("models", {}).keys() ^ theirs.get("models", {}).keys():
        raise _differs(
            first, other, f"other models: only one of them has {min(odd)!r}", "Give both the same `include`."
        )
    for name, model in ours.get("models", {}).items():
        _require_same_components(
            first, other, model["components"], theirs["models"][name]["components"], f" in {name!r}"
        )
    for name in (name for name, entry in first.components.items() if not entry["is_tokenizer"]):
        # One weights.pb serves every engine, so all must have been compiled from one graph.
        graphs = [
            {key["graph"] for key in bundle.keys(name).values() if key.get("runtime_weights")}
            for bundle in (first, other)
        ]
        if graphs[0] != graphs[1]:
            raise _differs(first, other, f"another graph of {name}, or differs in runtime_weights")


def _opened(folder: Path, settings: BundleSettings) -> Bundle:
    bundle = Bundle(folder)
    if bundle.document["format"] < BUNDLE_FORMAT:
        raise KilnError(f"{folder} is from an earlier release, which recorded too little to merge it. Bundle it again.")
    if "triton" in (bundle.document["layout"], settings.layout):
        raise KilnError(
            "Triton would load the engines of every target, so its bundles are not merged. Remove layout=triton."
        )
    models = [bundle.document["components"], *(own["components"] for own in bundle.document.get("models", {}).values())]
    for name, entry in bundle.components.items():
        is_verified = all(
            set(entry["engines"]) <= components[name].get("verified", {}).keys()
            for components in models
            if name in components
        )
        if settings.verified and not entry["is_tokenizer"] and not is_verified:
            raise KilnError(f"The {name} in {folder} has not been verified. Bundle it with verified=true too.")
    return bundle


def _engine_files(bundle: Bundle) -> dict[str, list[str]]:
    """Returns each engine's files, with its manifest."""
    found = {}
    for name in (name for name, entry in bundle.components.items() if not entry["is_tokenizer"]):
        for path, record in bundle.records(name).items():
            found[path] = [
                *(str(PurePosixPath(path).with_name(file)) for file in record.outputs),
                path + manifest.SUFFIX,
            ]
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
                self._owners |= dict.fromkeys(names, bundle)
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
                files |= {} if name == BUNDLE else {name: bundle.file(name)}
        return BundleRequest({BUNDLE: _document(self._bundles)}, files, {}, {}, {}, [], Unkeyed(()))

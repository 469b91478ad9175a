"""Runs the pieces of a split engine one after another."""

import json
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.backends.base import Runner
from modelkiln.runtime.streaming import StreamedWeights
from modelkiln.store import chain, digests, open_files
from modelkiln.store.chain import Link, Piece
from modelkiln.util.arrays import is_tensor, to_numpy

Scope = tuple[tuple[str, ...], tuple[str, ...]]
"""These are the inputs whose values some kept results depend on, and those whose shapes they do."""


def _scope(link: Link) -> Scope | None:
    return (tuple(link.kept_for["values"]), tuple(link.kept_for["shapes"])) if link.kept_for else None


def _digest(tensor: Any) -> str:
    return digests.of_bytes(to_numpy(tensor).reshape(-1).view(np.uint8))


def _built(piece: Piece, whole: Mapping[str, Any]) -> dict[str, Any]:
    own = {"graph": f"{whole['graph']} {piece.file}", "shapes": piece.shapes, "weight_inputs": set(piece.weights)}
    return {**whole, **piece.figures, **own, "runtime_weights": False}


class ChainRunner:
    weights: StreamedWeights
    """The engines of all sizes share these, so they are given once those are open."""

    def __init__(self, path: Path, built: Mapping[str, Any], load: Callable[..., Runner]) -> None:
        """`load` opens a piece, as `Backend.open` does."""
        # The compilers' libraries want files, and some keep them open.
        folder = Path(tempfile.mkdtemp(prefix="modelkiln-pieces-"))
        try:
            with open_files.open_shared(path) as file, zipfile.ZipFile(file) as archive:
                self.chain = chain.parse(json.loads(archive.read(chain.CHAIN)))
                archive.extractall(folder)
            self._runners = [
                load(folder / Path(piece.file).name, _built(piece, built), list(piece.outputs))
                for piece in self.chain.pieces
            ]
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.device, self._path = self._runners[0].device, path
        self.activation_bytes: int = built.get("activation_bytes", 0)
        self._spent = self.chain.spent()
        self._kept: dict[Scope, set[str]] = {}
        """Each scope's links give these tensors to the others."""
        made_in = {name: _scope(link) for link in self.chain.links for name in link.outputs}
        for link in self.chain.links:
            for name in link.inputs:
                if (scope := made_in.get(name)) and scope != _scope(link):
                    self._kept.setdefault(scope, set()).add(name)

    def _keys(self, inputs: Mapping[str, Any]) -> dict[Scope, Hashable]:
        contents = {name: _digest(inputs[name]) for name in {name for values, _ in self._kept for name in values}}
        keys: dict[Scope, Hashable] = {}
        for scope in self._kept:
            values, measured = scope
            shapes = [tuple(inputs[name].shape) for name in (*values, *measured)]
            keys[scope] = (self._path, scope, *shapes, *(contents[name] for name in values))
        return keys

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        keys, tensors, links = self._keys(inputs), dict(inputs), self.chain.links
        with self.weights.in_use():
            kept, missed = self.weights.kept, dict[Scope | None, dict[str, Any]]()
            # They are fetched first, since a later copy to a GPU would wait behind a block's weights.
            for scope, key in keys.items():
                if (found := kept.get(key, self.device)) is None:
                    missed[scope] = {}
                tensors |= found or {}
            due = [number for number, link in enumerate(links) if not link.kept_for or _scope(link) in missed]

            def run_link(index: int, weights: list[Any]) -> None:
                link = links[due[index]]
                piece, scope = self.chain.pieces[link.piece], _scope(link)
                given = [*(tensors[name] for name in link.inputs), *weights]
                results = self._runners[link.piece](dict(zip([*piece.inputs, *piece.weights], given, strict=True)))
                for name, result in zip(link.outputs, results, strict=True):
                    tensors[name] = result.contiguous() if is_tensor(result) else result
                    if scope and name in self._kept[scope]:
                        missed[scope][name] = tensors[name]
                for name in self._spent[due[index]]:
                    del tensors[name]

            self.weights.run([links[number] for number in due], run_link)
            if missed:
                # A call on another stream may still read the results that make room, or be the next to read these.
                self.weights.copier.finish()
                for scope in filter(None, missed):
                    kept.put(keys[scope], missed[scope])
                self.weights.copier.finish()
        return [tensors[name] for name in self.chain.outputs]


def share_weights(runners: Sequence[ChainRunner], folder: Path, built: Mapping[str, Any]) -> StreamedWeights:
    """Gives the engines of a network's sizes and graphs one set of weights."""
    activations = max(runner.activation_bytes for runner in runners)
    weights = StreamedWeights([runner.chain for runner in runners], runners[0].device, activations, folder, built)
    for runner in runners:
        runner.weights = weights
    return weights

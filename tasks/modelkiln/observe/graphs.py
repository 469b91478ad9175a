"""Turns the calls that a network was seen to get into as few graphs as can answer them all."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.models import observed
from modelkiln.models.dims import BATCH
from modelkiln.models.spec import ObservedCall
from modelkiln.observe.sightings import Run, Sighting
from modelkiln.observe.valueless import Valueless
from modelkiln.util.values import Range

_MOST_FLOATS = 2**20
"""The values of a larger input are not kept, and it gets noise in their place."""
_MOST_SHAPES = 4
"""A run whose calls have more shapes than this, or more values of one number, does not get an engine for each."""
_ADJUSTABLE = "conditioning_scale"
"""Callers of a pipeline expect to choose this number, so it is an input even where it was not seen to vary."""
Variants = Sequence[Mapping[str, Range]]


def _sizes(leaves: Mapping[str, Any], without_batch: Sequence[str] = ()) -> str:
    """Returns the shapes of a call's tensors and the values of its whole numbers."""
    found = [
        list(leaf.shape[name in without_batch :]) if isinstance(leaf, torch.Tensor) else leaf
        for name, leaf in leaves.items()
        if not isinstance(leaf, float)
    ]
    return json.dumps(found)


def _sizes_in(sightings: Sequence[Sighting], run: Run, batched: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the sizes of a run's calls in their order, which tells a prompt's from a negative one's."""
    return tuple(dict.fromkeys(_sizes(sighting.given, batched) for sighting in sightings if sighting.run == run))


def _batched(sightings: Sequence[Sighting]) -> list[str]:
    """Returns the inputs whose first axis is the batch, if two prompts double that and change nothing else."""
    single, double = (next((s for s in sightings if s.run == run), None) for run in (Run(0), Run(0, is_batch=True)))
    if not single or not double:
        return []

    def doubled(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
        tensors = (name for name, leaf in one.items() if isinstance(leaf, torch.Tensor) and leaf.ndim)
        return [name for name in tensors if len(other[name]) == 2 * len(one[name]) > 0]

    names, outputs = doubled(single.given, double.given), doubled(single.made, double.made)
    if not names or not single.used <= set(outputs) or _sizes(single.given, names) != _sizes(double.given, names):
        return []
    for sighting in sightings:
        rows = {len(sighting.given[name]) for name in names} | {len(sighting.made[name]) for name in outputs}
        # Rows that come of frames or tiles cannot be split as a batch can.
        if len(rows) > 1 or (sighting.run.variant is None and not _has_rows(sightings, names[0], max(rows))):
            return []
    return names


def _has_rows(sightings: Sequence[Sighting], name: str, rows: int) -> bool:
    return any(len(sighting.given[name]) == rows for sighting in sightings if sighting.run == Run(0))


class _Calls:
    """Holds the calls of one kind."""

    def __init__(self, sightings: Sequence[Sighting], variants: Variants, values: dict[str, Any]) -> None:
        self._variants, self._values, self._batched = variants, values, _batched(sightings)
        self._all = [sighting for sighting in sightings if self._batched or not sighting.run.is_batch]
        self._plain = [sighting for sighting in sightings if not sighting.run.is_batch]
        self._used = {name for sighting in sightings for name in sighting.used}
        usual = [sighting.run for sighting in self._plain if sighting.run.prompt == "usual"]
        self._follows_size = len({_sizes_in(sightings, run) for run in usual}) > 1

    def _kind_of(self, name: str, sightings: Sequence[Sighting]) -> tuple[str, str | None] | None:
        """Returns the kind and the type of the input for a tensor or a number, or None for a constant."""
        leaves = [sighting.given[name] for sighting in sightings]
        if not isinstance(leaves[0], torch.Tensor):
            is_whole, by_run = all(isinstance(leaf, int) for leaf in leaves), defaultdict(set)
            for sighting in sightings:
                by_run[sighting.run].add(sighting.given[name])
            if len(set(leaves)) == 1 and not name.endswith(_ADJUSTABLE):
                return None
            if is_whole and min(leaves) > 0 and max(map(len, by_run.values())) <= _MOST_SHAPES and len(set(leaves)) > 1:
                return observed.SIZE, "int32"
            return observed.NUMBER, "int64" if is_whole and not name.endswith(_ADJUSTABLE) else "float32"
        kind = observed.TENSOR if leaves[0].ndim else observed.SCALAR
        if leaves[0].is_complex():
            return observed.COMPLEX, "float32"
        if not leaves[0].is_floating_point():
            return kind, str(leaves[0].dtype).removeprefix("torch.")
        # Timesteps and positions need all their digits.
        is_activation = any(isinstance(leaf, Valueless) for leaf in leaves) and leaves[0].ndim > 1
        return kind, None if is_activation or (sightings[0].outer == "encode" and leaves[0].ndim > 2) else "float32"

    def _kept(self, tensor: Any, dtype: str | None) -> str | None:
        """Keeps the values of an input if they are known, and returns their digest."""
        if isinstance(tensor, Valueless) or not dtype or (dtype == "float32" and tensor.numel() > _MOST_FLOATS):
            return None
        array = tensor.to(getattr(torch, dtype)).contiguous().numpy()
        self._values[key := observed.digest_of(array)] = array
        return key

    def _bounds(self, dims: Mapping[str, Sequence[int]], sightings: Sequence[Sighting]) -> dict[str, list[int]]:
        bounds = {}
        for name, sizes in dims.items():
            by_run: dict[Run, list[int]] = defaultdict(list)
            for sighting, size in zip(sightings, sizes, strict=True):
                if size not in by_run[sighting.run]:
                    by_run[sighting.run].append(size)
            follows_prompt = any(
                found != by_run.get(run._replace(prompt="usual"), found) for run, found in by_run.items()
            )
            step = 1 if follows_prompt else math.gcd(*(size - min(sizes) for size in sizes))
            bounds[name] = [min(sizes), max(sizes), step]
        bounds.pop(BATCH.name, None)
        return bounds

    def _by_shape(self, sightings: Sequence[Sighting]) -> list[list[Sighting]]:
        """Parts the calls at one size by their shapes, if every prompt gives the same few."""
        by_sizes = defaultdict(list)
        for sighting in sightings:
            by_sizes[_sizes(sighting.given, self._batched)].append(sighting)
        is_same = all(_sizes_in(sightings, sighting.run, self._batched) == tuple(by_sizes) for sighting in sightings)
        return list(by_sizes.values()) if is_same and len(by_sizes) <= _MOST_SHAPES else [list(sightings)]

    def _profiles(self, dims: Mapping[str, Sequence[int]], sightings: Sequence[Sighting], is_alone: bool) -> list[Any]:
        positions, profiles = {id(sighting): at for at, sighting in enumerate(sightings)}, []
        for index, variant in enumerate(self._variants):
            own = [sighting for sighting in sightings if sighting.run.variant == index and not sighting.run.is_batch]
            for alike in self._by_shape(own) if own else ():
                usual = next((sighting for sighting in alike if sighting.run == Run(index)), alike[0])
                profile = {axis: list(size) for axis, size in variant.items() if self._follows_size or is_alone}
                for name, sizes in dims.items():
                    seen = [sizes[positions[id(sighting)]] for sighting in alike]
                    profile[name] = [min(seen), sizes[positions[id(usual)]], max(seen)]
                    if name == BATCH.name:  # A smaller batch is padded.
                        profile[name] = [max(seen)] * 3
                if profile not in profiles:
                    profiles.append(profile)
        return profiles

    def call(self, sightings: Sequence[Sighting], is_denoiser: bool = False) -> ObservedCall:
        """Returns the call that answers all of these, in which whatever differs between them is dynamic."""
        first, inputs, names = sightings[0], {}, dict[tuple[int, ...], str]()
        keys: list[dict[str, str]] = [{} for _ in sightings]
        # The batch is named first, in case some other dimension has the same sizes.
        for name in self._batched[:1]:
            if len(set(rows := tuple(len(sighting.given[name]) for sighting in sightings))) > 1:
                names[rows] = BATCH.name
        for name in first.given:
            if not (found := self._kind_of(name, sightings)):
                continue
            tensors, shape = [observed.as_input(found[0], sighting.given[name]) for sighting in sightings], []
            for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True)):
                shape.append(names.setdefault(sizes, f"{name}_{axis}") if len(set(sizes)) > 1 else sizes[0])
            inputs[name] = [*found, shape]
            for tensor, own in zip(tensors, keys, strict=True):
                if key := self._kept(tensor, found[1]):
                    own[name] = key
        dims = {name: sizes for sizes, name in names.items()}
        examples = [{"sizes": {name: dims[name][at] for name in dims}, "values": own} for at, own in enumerate(keys)]
        results = {name: leaf for name, leaf in first.made.items() if isinstance(leaf, torch.Tensor)}
        # A pipeline may return a result as it is.
        used = [name for name in results if name in self._used] or list(results)
        return ObservedCall(
            first.method,
            first.arguments,
            first.results,
            {name: leaf for name, leaf in (first.given | first.made).items() if name not in (*inputs, *results)},
            first.attributes,
            inputs,
            {name: observed.COMPLEX if results[name].is_complex() else observed.TENSOR for name in used},
            self._batched,
            list({json.dumps(example): example for example in examples}.values()),
            self._bounds(dims, sightings),
            self._profiles(dims, sightings, is_denoiser),
        )

    def attempts(self, is_denoiser: bool) -> Iterator[list[ObservedCall]]:
        """Yields sets of calls that would answer the pipeline, from the one that leaves the most dynamic."""
        yield [self.call(self._all, is_denoiser)]
        yield [self.call(self._plain, is_denoiser)]
        variants = [[one for one in self._plain if one.run.variant == index] for index in range(len(self._variants))]
        probes = [sighting for sighting in self._plain if sighting.run.variant is None]
        smallest = [sighting for sighting in probes if sighting.run == probes[0].run]
        trial = smallest and self.call(self._by_shape(smallest)[0][:1])
        for groups in (variants, [alike for own in variants if own for alike in self._by_shape(own)]):
            yield [self.call(own, is_denoiser)._replace(trial=trial or None) for own in groups if own]


def graphs_of(
    sightings: Sequence[Sighting],
    variants: Variants,
    values: dict[str, Any],
    record: Callable[[ObservedCall], ObservedCall],
    is_denoiser: bool = False,
) -> list[ObservedCall]:
    """Returns a call for each graph that a network needs, and adds their examples to `values`.

    `record` tries to trace a call. This raises its NotRecordable if there is no way to answer some call.
    """
    by_kind = defaultdict(list)
    for sighting in sightings:
        by_kind[sighting.kind].append(sighting)
    found: list[ObservedCall] = []
    for alike in by_kind.values():
        built = [sighting for sighting in alike if sighting.run.variant is not None and not sighting.run.is_batch]
        if fault := next((sighting.fault for sighting in built if sighting.fault), None):
            raise NotRecordable(fault)
        tried, failure = [], None
        for calls in _Calls(alike, variants, values).attempts(is_denoiser) if built else ():
            if (examples := [(call.inputs, call.examples) for call in calls]) in tried:
                continue
            tried.append(examples)
            try:
                recorded = list(map(record, calls))
            except NotRecordable as error:
                print(f"{alike[0].method} cannot be {len(calls)} graphs of these examples: {error}")
                failure = error
            else:
                found, failure = found + recorded, None
                break
        if failure:
            raise failure
    return found

"""Takes a step's outputs from a twin: another model of the project that has built the very same ones."""

import contextlib
import glob
from collections.abc import Iterator
from functools import partial

from modelkiln.builder.caches import Cache, Candidate
from modelkiln.builder.step import Step
from modelkiln.store import copies, manifest, slots


class TwinCache(Cache):
    def serves(self, step: Step) -> bool:
        return step.reuse is not None

    def find(self, step: Step, key: str) -> Iterator[Candidate]:
        own_model = step.folder.parent
        inside = step.manifest_path.relative_to(own_model)
        for name in sorted(glob.glob("*", root_dir=own_model.parent)):  # noqa: PTH207 (it leaves out hidden folders)
            path = own_model.parent / name / inside
            if name != own_model.name and (record := manifest.read(path)) and step.is_described_by(record, key):
                fetch = partial(copies.clone_outputs, record, path.parent, may_link=step.reuse == "link")
                yield Candidate(fetch, f"model {name!r}, which has the same")

    def reserved(self, step: Step, key: str) -> contextlib.AbstractContextManager[None]:
        waiting = f"waiting for another build, which is making the same {step.outputs[0].name}"
        return slots.alone([str(step.folder.parents[1].resolve()), key], waiting)

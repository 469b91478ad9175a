"""Takes a step's outputs from another model of the project that has built the very same ones."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from modelkiln.builder.step import Stats, Step
from modelkiln.store import copies, digests, manifest, memo, slots
from modelkiln.util import progress


class Twin(NamedTuple):
    model: str
    folder: Path
    record: manifest.Manifest

    def copy_to(self, staging: Path, step: Step) -> Stats | None:
        """Returns None if its files are not, or no longer, those of its manifest. Its folder is not locked."""
        with contextlib.suppress(FileNotFoundError, memo.ChangedWhileRead):
            if all(self._copied(name, staging / name, step.reuse == "link") for name in self.record.outputs):
                found = {name: file["digest"] for name, file in self.record.outputs.items()}
                return {**self.record.stats, "cached": True, "digests": found}
        return None

    def _copied(self, name: str, copy: Path, may_link: bool) -> bool:
        source = self.folder / name
        before = memo.stamp(source)
        if self.record.damage(self.folder, [name]):
            return False
        copies.clone(source, copy, may_link)
        after = memo.stamp(source)
        return memo.differs_only_by_links(before, after) if copy.samefile(source) else before == after


def find(step: Step, key: str) -> Iterator[Twin]:
    own_model = step.folder.parent
    inside, names = step.manifest_path.relative_to(own_model), {output.name for output in step.outputs}
    for name in sorted(glob.glob("*", root_dir=own_model.parent)):  # noqa: PTH207 (it leaves out hidden folders)
        path = own_model.parent / name / inside
        record = manifest.read(path) if name != own_model.name else None
        if record and (record.stage, record.key, set(record.outputs)) == (step.stage, key, names):
            yield Twin(name, path.parent, record)


def turn(step: Step, key: str) -> contextlib.AbstractContextManager[None]:
    """Keeps the project's other models from making the same outputs meanwhile."""
    waiting = f"waiting for another build, which is making the same {step.outputs[0].name}"
    return slots.alone(digests.of_json([str(step.folder.parents[1].resolve()), key]), lambda: progress.info(waiting))

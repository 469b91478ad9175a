"""Names what `sample` draws, so that other settings or other weights never overwrite a picture."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from modelkiln.models.sample_settings import PICTURES, SampleSettings
from modelkiln.sources.trees import ListedTree, Location
from modelkiln.stages.artifact import Artifact
from modelkiln.store import digests


def _files(location: Location, files: Sequence[Path]) -> list[str]:
    """Identifies files by their content or, if they may not have been fetched yet, by their names in their commit."""
    if isinstance(location.tree, ListedTree):
        return [file.relative_to(location.tree.root.parent).as_posix() for file in files]
    return [digests.of_file(file) for file in files]


def _weights(artifact: Artifact) -> list[object]:
    """Identifies a network's weights, before anything is fetched or built."""
    model, spec = artifact.model, artifact.spec
    parts, found = model.parts_of(spec), list[object]([artifact.name])
    # A single file's tensors have no names until a converter has run.
    if any(isinstance(part.location.tree, ListedTree) or part.location.is_file() for part in parts):
        found += [[_files(part.location, part.files), part.is_ema] for part in parts]
        found += [digests.of_file(embedding.file) for embedding in model.embeddings(spec.part)]
    else:
        found.append(model.tensors(spec).summary.digest)
    return found + [[_files(lora.location, lora.files), lora.settings[1:]] for lora in model.loras(spec.part)]


def stem_of(settings: SampleSettings, sizes: object, networks: Iterable[Artifact]) -> str:
    """Returns a picture's name: the words of its prompt, and a digest of its settings, pictures and weights."""
    given = {name: value for name, value in settings._asdict().items() if settings.is_set(name)}
    for name in given.keys() & PICTURES:
        given[name] = [digests.of_file(Path(path)) for path in given[name]]
    words = "-".join(re.findall(r"[a-z0-9]+", (settings.prompt or "").lower()))[:40] or "picture"
    return f"{words}-{digests.of_json([given, sizes, [_weights(network) for network in networks]])[:8]}"

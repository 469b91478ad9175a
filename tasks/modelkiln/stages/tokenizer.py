"""Makes a tokenizer's two steps. With no weights and no engine, its `export` writes a graph or copies its files."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.config import unused
from modelkiln.errors import KilnError
from modelkiln.models.spec import Component
from modelkiln.sources.folder import WEIGHT_SUFFIXES
from modelkiln.sources.parts import Part
from modelkiln.stages import Stage
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.checkpoint import VERSION, notices
from modelkiln.store import code, copies, digests, manifest, memo
from modelkiln.store.files import read_json, require_file
from modelkiln.store.keys import File, Flat
from modelkiln.store.layout import CHECKPOINT, CHECKPOINT_FORMAT, GRAPH, SAVED_VOCABULARY
from modelkiln.util.wording import quoted

_RESOURCES = Resources(memory=500_000_000)


class VocabularyRequest(NamedTuple):
    files: Flat[File]


class TokenizerRequest(NamedTuple):
    vocabulary: Flat[File]
    sequence_length: int
    padding: bool
    offsets: bool
    added_tokens: Mapping[str, int]
    """This gives the id of each token of an embedding. With any, the vocabulary is written beside the graph."""


def _content(path: Path) -> str:
    """Returns a digest that reformatting does not change."""
    if path.name.endswith(WEIGHT_SUFFIXES):  # A network that stays in PyTorch is shipped as a tokenizer is.
        return digests.read_whole(path)
    try:
        is_json = path.suffix == ".json"
        return digests.of_json(read_json(path) if is_json else path.read_text(encoding="utf-8-sig").splitlines())
    except (KilnError, ValueError):
        return digests.read_whole(path)


def part_of(artifact: Artifact) -> Part:
    return artifact.model.part(artifact.declared.part)


def vocabulary_files(part: Part) -> Flat[File]:
    part.location.tree.require(part.files, part.location)
    for file in part.files:
        require_file(file)
    version = code.digest("stages/tokenizer.py", "store/files.py")
    contents = {file: memo.remembered(file, "content", _content, version=version) for file in part.files}
    return Flat({file.name: File(file, digest) for file, digest in contents.items()})


def _action(worker: Callable[[VocabularyRequest, Path], Stats], part: Part) -> Callable[[Scan], Action]:
    return lambda _: Action(worker, VERSION, VocabularyRequest(vocabulary_files(part)))


def _write(request: VocabularyRequest, staging: Path) -> Stats:
    document = {"format": CHECKPOINT_FORMAT, "files": {name: file.digest for name, file in request.files.items()}}
    (staging / CHECKPOINT).write_text(json.dumps(document), encoding="utf-8")
    return {}


def vocabulary(artifact: Artifact) -> Step:
    part, folder = part_of(artifact), artifact.folder
    return Step("checkpoint", folder, [folder / CHECKPOINT], _action(_write, part), sources=part.files)


def _copy(request: VocabularyRequest, staging: Path) -> Stats:
    for name, file in request.files.items():
        copies.clone(file.path, staging / name)
    return {}


def _own_files(part: Part, earlier: Step) -> Step:
    def displaced(_: Path) -> list[Path]:
        # transformers would read a file that an earlier tokenizer has left.
        records = manifest.find(earlier.folder, "export", ["*"])
        return [file for path, record in records for file in record.intact_files(path) if file not in outputs]

    outputs = [earlier.folder / file.name for file in part.files]
    return Step("export", earlier.folder, outputs, _action(_copy, part), [earlier], part.files, displaced=displaced)


def _encoder_of(tokenizer: Artifact) -> Component | None:
    return tokenizer.model.components.get(tokenizer.declared.feeds or "")


def added_tokens(artifact: Artifact) -> dict[str, int]:
    model, encoder = artifact.model, _encoder_of(artifact)
    if not encoder or not (embeddings := model.embeddings(encoder.part)):
        return {}
    tokens = [token for embedding in embeddings for token in embedding.tokens]
    return {token: number for number, token in enumerate(tokens, model.first_added_token(encoder.part))}


def _require_loras(artifact: Artifact) -> None:
    """Waits for the LoRAs that are still on the hub, as their embeddings would add tokens."""
    model, encoder = artifact.model, _encoder_of(artifact)
    for lora in model.loras(encoder.part) if encoder and encoder.token_table else ():
        if lora.has_effect:
            lora.location.tree.require([lora.location.path], lora.location)


def export_tokenizer(artifact: Artifact) -> Step:
    part, build, earlier = part_of(artifact), artifact.build, artifact.get(vocabulary)
    unused.check_tokenizer(build, artifact.declared)
    if not artifact.declared.has_graph:
        return _own_files(part, earlier)
    length, added = artifact.model.token_count(artifact.component), added_tokens(artifact)

    def action(_: Scan) -> Action:
        _require_loras(artifact)
        request = TokenizerRequest(vocabulary_files(part), length, build.padding, build.offsets, added)
        libraries = installed.versions("onnx", "transformers", "tokenizers", "regex")
        version = code.digest("graph/tokenizer/*.py", "stages/tokenizer.py")
        return Action(__name__, version, request, libraries, _RESOURCES)

    def displaced(_: Path) -> list[Path]:
        old = manifest.read(manifest.path_for(outputs[0]))
        return [earlier.folder / name for name in (old.outputs if old else ()) if earlier.folder / name not in outputs]

    outputs = [earlier.folder / name for name in (GRAPH, *(SAVED_VOCABULARY if added else ()))]
    return Step("export", earlier.folder, outputs, action, [earlier], shared_as="graph", displaced=displaced)


def vocabulary_names(artifact: Artifact) -> list[str]:
    return list(SAVED_VOCABULARY) if added_tokens(artifact) else [file.name for file in part_of(artifact).files]


def final_vocabulary(artifact: Artifact, scan: Scan) -> Flat[File]:
    """Returns the files that transformers is to read: the tokenizer's own, or those with the embeddings' tokens."""
    if not added_tokens(artifact):
        return vocabulary_files(part_of(artifact))
    return Flat({name: scan.output(artifact.get(export_tokenizer), name) for name in SAVED_VOCABULARY})


def _save_with(tokens: Mapping[str, int], source: Path, folder: Path) -> None:
    from modelkiln.graph.tokenizer.folder import load_tokenizer

    tokenizer = load_tokenizer(source)
    if taken := next(iter(tokens.keys() & tokenizer.get_vocab().keys()), None):
        raise KilnError(
            f"An embedding is called {quoted(taken)}, which is a token of {source} already. Give it a name of its own: "
            '{ source = "…", token = "<name>" }.'
        )
    if len(tokenizer) != (rows := min(tokens.values())):
        raise KilnError(
            f"{source} has {len(tokenizer)} tokens and its encoder has {rows}, so an embedding's token would get "
            "another's vector. Use the tokenizer that came with the encoder."
        )
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(folder)


def run(request: TokenizerRequest, folder: Path) -> Stats:
    from modelkiln.graph.tokenizer import build_tokenizer

    (source,) = {file.path.parent for file in request.vocabulary.values()}
    if request.added_tokens:
        _save_with(request.added_tokens, source, folder)
        source = folder
    model = build_tokenizer(source, length=request.sequence_length, padding=request.padding, offsets=request.offsets)
    (folder / GRAPH).write_bytes(model.SerializeToString(deterministic=True))
    return {"nodes": len(model.graph.node)}


STAGES = (Stage("checkpoint", ["tokenizer"], vocabulary, notices), Stage("export", ["tokenizer"], export_tokenizer))

"""Reads a Hugging Face tokenizer folder, and says what is wrong with one that cannot be read."""

import json
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import CLIPTokenizer, T5Tokenizer
from transformers.convert_slow_tokenizer import import_protobuf

from modelkiln.errors import KilnError
from modelkiln.store.files import read_json, refuse_impostor, require_file
from modelkiln.util.wording import one_line, quoted

_CLASSES = {"CLIPTokenizer": CLIPTokenizer, "T5Tokenizer": T5Tokenizer}
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_DOWNLOAD_AGAIN = "Download or save the tokenizer again."
_SUPPORTED = "Use a checkpoint whose tokenizer is a CLIPTokenizer or a T5Tokenizer."


def load_tokenizer(folder: Path) -> Any:
    """Loads transformers' own tokenizer, so that its many rules for special and added tokens hold here too."""
    if not folder.is_dir():
        raise KilnError(f"{folder} is not a folder. Name a checkpoint that includes its tokenizer.")
    files = {name: read_json(folder / name) for name in _SETTINGS_FILES if (folder / name).exists()}
    settings = files.get("tokenizer_config.json", {})
    class_name = str(settings.get("tokenizer_class") or "").removesuffix("Fast")
    if class_name and class_name not in _CLASSES:
        raise KilnError(
            f"The tokenizer in {folder} is of the class {quoted(class_name)}, which cannot be exported. {_SUPPORTED}"
        )
    vocabulary_files = _read_vocabulary(folder, class_name, settings)
    class_name = _check_class(folder, class_name, vocabulary_files)

    # transformers stumbles over a byte order mark, so it gets a clean copy.
    with tempfile.TemporaryDirectory(prefix="modelkiln-tokenizer-") as clean_copy:
        for name, content in (files | vocabulary_files).items():
            text = content if isinstance(content, str) else json.dumps(content)
            Path(clean_copy, name).write_bytes(text.encode())
        try:
            return _CLASSES[class_name].from_pretrained(clean_copy, local_files_only=True)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in the tokenizers library is not an Exception.
            raise damaged(folder, error) from error


def damaged(path: Path, cause: object) -> KilnError:
    return KilnError(f"{path} is damaged ({one_line(cause)}). {_DOWNLOAD_AGAIN}")


def _read_vocabulary(folder: Path, class_name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Reads only the files that transformers would use, so a fault in the others does no harm."""
    if (folder / "tokenizer.json").exists():
        return {"tokenizer.json": read_json(folder / "tokenizer.json")}
    if class_name != "CLIPTokenizer" and (folder / "spiece.model").exists():
        return {"tokenizer.json": _convert_sentencepiece(folder / "spiece.model", settings)}
    if class_name != "T5Tokenizer" and any((folder / name).exists() for name in ("vocab.json", "merges.txt")):
        vocabulary = read_json(folder / "vocab.json")
        merges = [line for line in _read_text(folder / "merges.txt").splitlines() if line.strip()]
        return {"vocab.json": vocabulary, "merges.txt": "\n".join(merges) + "\n"}
    needed = {"CLIPTokenizer": "vocab.json and merges.txt", "T5Tokenizer": "spiece.model"}
    choices = needed.get(class_name) or ", or ".join(needed.values())
    raise KilnError(f"{folder} has no vocabulary: it needs {choices}, or tokenizer.json. {_DOWNLOAD_AGAIN}")


def _check_class(folder: Path, declared: str, files: dict[str, Any]) -> str:
    """Checks that the class is the one that the vocabulary is for. transformers would give meaningless ids."""
    model = files["tokenizer.json"].get("model") if "tokenizer.json" in files else {"vocab": files["vocab.json"]}
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if not vocabulary:
        raise damaged(folder, "its vocabulary has no tokens")
    if isinstance(vocabulary, dict) and any(token.endswith("</w>") for token in vocabulary):
        found = "CLIPTokenizer"
    elif isinstance(vocabulary, list) and (declared or "</s>" in str(vocabulary[1:2])):
        found = "T5Tokenizer"
    else:
        raise KilnError(f"The vocabulary in {folder} is neither CLIP's nor T5's. {_SUPPORTED}")
    if declared not in ("", found):
        raise KilnError(
            f"{folder} declares a {declared} but has the vocabulary of a {found}. "
            "Correct tokenizer_class in tokenizer_config.json."
        )
    return found


def _convert_sentencepiece(path: Path, settings: dict[str, Any]) -> Any:
    """Makes the tokenizer.json for a spiece.model. transformers would need the sentencepiece package for it."""
    model = import_protobuf().ModelProto()
    try:
        model.ParseFromString(_read_bytes(path))
    except DecodeError as error:
        raise damaged(path, "it is not a SentencePiece model") from error
    # The normalizer comes last in the file, so one that is cut short between pieces still parses.
    if not model.pieces or not model.HasField("normalizer_spec"):
        raise damaged(path, "it is not a whole SentencePiece model")
    try:
        sentinels = [(f"<extra_id_{n}>", 0.0) for n in reversed(range(settings.get("extra_ids", 100)))]
        pieces = [(piece.piece, piece.score) for piece in model.pieces]
        tokenizer = Tokenizer(models.Unigram(pieces + sentinels, model.trainer_spec.unk_id))
        if charsmap := model.normalizer_spec.precompiled_charsmap:
            tokenizer.normalizer = normalizers.Precompiled(charsmap)
    except Exception as error:
        raise damaged(path, error) from error
    controls = [piece.piece for piece in model.pieces if piece.type == piece.CONTROL]
    tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in controls])
    return json.loads(tokenizer.to_str())


def _read_text(path: Path) -> str:
    try:
        return _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error


def _read_bytes(path: Path) -> bytes:
    require_file(path)
    content = path.read_bytes()
    refuse_impostor(path, content.strip()[:256])
    return content

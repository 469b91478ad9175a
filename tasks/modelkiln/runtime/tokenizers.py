"""Opens tokenizers and processors from the files that were checked."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.files import TOKENIZER_FILES
from modelkiln.models.spec import Component
from modelkiln.store.keys import File
from modelkiln.util.wording import one_line


def read_copy(read: Callable[[Path], Any], files: Mapping[str, File]) -> Any:
    """Opens a copy of these files, as transformers would read whatever else lies in their folder."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-tokenizer-") as copy:
        for name, file in files.items():
            shutil.copyfile(file.path, Path(copy, name))
        try:
            return read(Path(copy))
        except ImportError as error:
            raise KilnError(f"transformers lacks a package: {one_line(error)}. Install that.") from error
        except Exception as error:
            folder = str(next(iter(files.values())).path.parent)
            cause = one_line(str(error).replace(copy, folder))
            raise KilnError(
                f"transformers cannot read the tokenizer in {folder} ({cause}). Download it again."
            ) from error


def read_tokenizer(component: Component, files: Mapping[str, File]) -> Any:
    import transformers

    own = {name: file for name, file in files.items() if name in TOKENIZER_FILES}
    return read_copy(component.read_files or transformers.AutoTokenizer.from_pretrained, own)

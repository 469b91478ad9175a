"""Digests Python source without its comments, docstrings and layout, none of which can change a result."""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

from modelkiln.store import digests, memo

PACKAGE = Path(__file__).parents[1]
# Each version of Python lays code out in its own way.
_VERSION = digests.of_bytes(Path(__file__).read_bytes() + sys.version.encode())


class ParsedFile(NamedTuple):
    digest: str
    imports: list[str]
    """These are the dotted names of all that the file imports by an absolute name."""


def _read(file: Path) -> tuple[str, list[str]]:
    import ast

    def is_inert(line: ast.stmt) -> bool:
        return isinstance(line, ast.Pass) or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))

    text, names = file.read_bytes(), set()
    try:
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Call) and node.args and isinstance(first := node.args[0], ast.Constant):
                is_import = ast.unparse(node.func).endswith(("import_module", "__import__"))
                if is_import and str(first.value)[:1].isalpha():
                    names.add(str(first.value))
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [line for line in body if not is_inert(line)]
        text = ast.unparse(tree).encode()
    except (SyntaxError, ValueError, RecursionError):
        pass  # If it is ever imported, that will say what is wrong.
    return digests.of_bytes(text), sorted(names)


def read(file: Path) -> ParsedFile:
    return ParsedFile(*memo.remembered(file, "module", _read, version=_VERSION))


@functools.cache
def _files(pattern: str) -> list[Path]:
    files = sorted(PACKAGE.glob(pattern)) if "*" in pattern else [PACKAGE / pattern]
    assert files, f"{pattern} matches no file, so a version would miss a change to that code."
    return files


@functools.cache
def digest(*sources: str | Path) -> str:
    """Digests some of the code that is running. A string is a pattern for files of this package."""
    files = [file for source in sources for file in (_files(source) if isinstance(source, str) else [source])]
    return digests.of_json([read(file).digest for file in files])

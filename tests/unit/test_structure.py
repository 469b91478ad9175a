"""The source keeps its shape: no large circle of imports, and no family known by name outside `models/`."""

import ast
import re
from pathlib import Path

import grimp

import modelkiln
from modelkiln.models import registry

PACKAGE = Path(modelkiln.__file__).parent


def test_no_circle_of_imports_has_more_than_two_files():
    graph = grimp.build_graph("modelkiln", exclude_type_checking_imports=False, cache_dir=None)
    reached = {module: graph.find_upstream_modules(module) for module in graph.modules}
    assert len(reached) > 100
    for module in graph.modules:
        circle = {other for other in reached[module] if module in reached[other]} | {module}
        assert len(circle) <= 2, sorted(circle)


def identifiers(source):
    """Yields each name that some code defines, uses or imports."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Constant):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def test_no_identifier_or_import_outside_models_names_a_family_or_a_part():
    known = registry()
    names = {*known.parts, *known.components, *known.networks, *known.options}
    names |= {network.architecture.name for network in known.networks.values()}
    names |= {name for family in known.families for name in (family.name, *family.pipelines)}
    names |= {path.stem for path in (PACKAGE / "models" / "families").glob("[a-z]*")}
    # These are also the words for kinds of component.
    names -= {"tokenizer", "processor"}
    spellings = "|".join(re.escape(name).replace("_", "_?") for name in sorted(names))
    pattern = re.compile(rf"(?<![a-z])({spellings})s?(?![a-z])", re.IGNORECASE)

    def named_in(source):
        found = {match[0] for name in identifiers(source) for match in pattern.finditer(name)}
        return found - {"transformers"}

    assert named_in("from a.flux import b\nb.load_unet()") == {"flux", "unet"}
    assert named_in("'A UNet.'  # A UNet.") == set()
    for file in PACKAGE.rglob("*.py"):
        if file.relative_to(PACKAGE).parts[0] != "models":
            assert named_in(file.read_text(encoding="utf-8")) == set(), file

"""Finds the parts in a repository that a model's authors have laid out for their own code."""

import posixpath

from modelkiln.config.settings import ModelSettings
from modelkiln.models import registry
from modelkiln.sources import folder
from modelkiln.sources.locate import Locator
from modelkiln.sources.pipeline import index_in


def with_authors_parts(model: ModelSettings, locator: Locator) -> ModelSettings:
    """Returns settings that name each part, if the source is such a repository. A part that is set already stays."""
    if not (source := model.source) or index_in(top := locator.locate(source)):
        return model
    names = {*top.names(), *([""] if folder.authors_class(top) else [])}
    for layout in (layout for family in registry().families for layout in family.single_files.repositories):
        present = {part: path for part, path in layout.items() if path.partition("/")[0] in names}
        if list(present)[:2] == list(layout)[:2]:
            inside = {part: posixpath.join(source.subfolder or "", path) for part, path in present.items()}
            parts = {part: source._replace(subfolder=path or None) for part, path in inside.items()}
            return model._replace(source=parts.pop(next(iter(layout))), parts={**parts, **model.parts})
    return model

"""Opens the folder of a model whose class is transformers' or diffusers', as a user's module."""

from modelkiln.config.settings import ModuleSettings
from modelkiln.errors import KilnError
from modelkiln.models.library import as_the_library_loads
from modelkiln.sources import folder
from modelkiln.sources.convert import Conversion, ConvertRequest, version_of
from modelkiln.sources.parts import Contents, InFile, InFolder, Part, is_copy
from modelkiln.sources.trees import Location

# These keys say where a checkpoint came from, and a model is always traced in its artifact's precision.
_PROVENANCE = ("_name_or_path", "_diffusers_version", "transformers_version", "dtype", "torch_dtype")


class LibraryPart(Part):
    def __init__(self, location: Location, settings: ModuleSettings) -> None:
        module = settings.module
        if location.is_file():
            raise KilnError(
                f"{module.origin} loads a folder with a config.json, and {location} is a file. Name its folder."
            )
        self._library, self._arguments = str(module.origin), settings.arguments
        self._stored = folder.network_part(location, settings.source.variant)
        config = {key: value for key, value in self._stored.config.items() if key not in _PROVENANCE}
        super().__init__(location, None, {**config, **self._arguments}, self._stored.files)
        self.config_origin = "arguments"
        self._question = {
            "library": self._library,
            "class": module.class_name,
            "config": self.config,
            "arguments": sorted(self._arguments),
        }
        self._conversions: dict[str, Conversion] = {}

    def reading_key(self) -> object:
        return [self._stored.reading_key(), self._question, version_of(as_the_library_loads, self._library)]

    def read(self) -> Contents:
        stored = self._stored.read()
        shapes = {name: tensor.shape for name, tensor in sorted(stored.named.items())}
        request = ConvertRequest(as_the_library_loads, shapes, self._question)
        new = Conversion(request, self._library, f"{self.location} as the class {self._question['class']}")
        found = self._conversions.setdefault(new.key, new).applied_to(stored.named)
        # A tied tensor may be stored under each of its names.
        left = {name: tensor for name, tensor in found.unnamed.items() if not is_copy(tensor, found.named.get(name))}
        return found._replace(unnamed={**stored.unnamed, **left})

    def for_the_library(self) -> InFolder | InFile:
        found = self._stored.for_the_library()
        if isinstance(found, InFolder):
            return found._replace(overrides=self._arguments)
        return found._replace(config=self.config)

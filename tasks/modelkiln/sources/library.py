"""Opens the folder of a model whose class is transformers' or diffusers', and that no family has."""

from modelkiln.errors import KilnError
from modelkiln.models.files import Config
from modelkiln.models.library import as_the_library_loads
from modelkiln.sources import folder
from modelkiln.sources.convert import Conversion, ConvertRequest, version_of
from modelkiln.sources.parts import Contents, InFile, InFolder, Part, is_copy

# These keys say where a checkpoint came from, and a model is always traced in its artifact's precision.
_PROVENANCE = ("_name_or_path", "_diffusers_version", "transformers_version", "dtype", "torch_dtype")


class LibraryPart(Part):
    needs_converter = True

    def __init__(self, stored: Part, library: str, class_name: str, arguments: Config | None = None) -> None:
        """A user's module has `arguments`, which override keys of its config."""
        self.library, self.listed_class, self._arguments = library, class_name, arguments or {}
        self._stored = stored
        config = {key: value for key, value in self._stored.config.items() if key not in _PROVENANCE}
        super().__init__(stored.location, None, {**config, **self._arguments}, self._stored.files)
        self.config_origin = stored.config_origin if arguments is None else "arguments"
        self.is_single_file, self.label = stored.is_single_file, stored.label
        self._question = {
            "library": library,
            "class": class_name,
            "config": self.config,
            "arguments": sorted(self._arguments),
        }
        self._conversions: dict[str, Conversion] = {}

    @property
    def cure(self) -> str:
        return self._stored.cure if self.is_single_file else super().cure

    def as_files(self) -> Part:
        """Returns all that the library loads it from, for a network that stays in PyTorch."""
        if self.location.is_file():
            raise KilnError(f"A network that runs in PyTorch needs a folder, and {self.location} is a file. Name one.")
        index = folder.choose_weights(self.location, self._stored.variant)[1]
        files = dict.fromkeys([self.location.path / "config.json", self.location.path / index, *self.files])
        return Part(self.location, self.listed_class, {}, list(files))

    def reading_key(self) -> object:
        return [
            self._stored.reading_key(),
            self._question,
            version_of(as_the_library_loads, self.library.partition(".")[0]),
        ]

    def read(self) -> Contents:
        stored = self._stored.read()
        shapes = {name: tensor.shape for name, tensor in sorted(stored.named.items())}
        request = ConvertRequest(as_the_library_loads, shapes, self._question)
        new = Conversion(request, self.library.partition(".")[0], f"{self.location} as the class {self.listed_class}")
        found = self._conversions.setdefault(new.key, new).applied_to(stored.named, stored.safe_to_ignore)
        # A tied tensor may be stored under each of its names.
        left = {name: tensor for name, tensor in found.unnamed.items() if not is_copy(tensor, found.named.get(name))}
        return found._replace(unnamed={**stored.unnamed, **left})

    def for_the_library(self) -> InFolder | InFile:
        found = self._stored.for_the_library()
        if isinstance(found, InFolder):
            return found._replace(overrides=self._arguments)
        return found._replace(config=self.config)

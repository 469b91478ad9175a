"""Makes and loads any class of transformers or diffusers as its library would."""

import copy
import importlib
import inspect
import re
from typing import Any

from modelkiln.errors import KilnError, suggest
from modelkiln.models import observed_families
from modelkiln.models.spec import Architecture, Config
from modelkiln.util.wording import one_line, quoted

LIBRARIES = ("transformers", "diffusers")


class LibraryArchitecture(Architecture):
    """Names a class of transformers or diffusers. Its `module` is the library, or one of diffusers' pipelines."""

    @classmethod
    def of(cls, library: str, name: str) -> "LibraryArchitecture":
        return cls(name, library, f"{library}.{name}.config_class" if library == "transformers" else None, is_own=True)

    def load(self) -> Any:
        library = importlib.import_module(self.module)
        if not hasattr(library, self.name):
            hint = suggest(self.name, dir(library), otherwise=()) or "Correct the module's `class`."
            raise KilnError(f"{self.module} has no class {quoted(self.name)}. {hint}")
        found = getattr(library, self.name)
        if not {"PreTrainedModel", "ModelMixin"} & {base.__name__ for base in getattr(found, "__mro__", ())[1:]}:
            raise KilnError(
                f"{self.module}.{self.name} is not the class of one model. Name that class, as the `architectures` or "
                "`_class_name` of its config.json does."
            )
        return found

    def instantiate(self, config: Config) -> Any:
        # Some of diffusers' pipelines define models of transformers' kind.
        like = self._replace(config_class=getattr(self.load(), "config_class", None))
        variants = observed_families.variants_in(config)
        plain = {key: value for key, value in config.items() if key not in variants}
        module = Architecture.instantiate(like, _tower_in(config, self.load()) or plain)
        for key, change in variants.items():
            change(module, config[key])
            module.register_to_config(**{key: config[key]})
        return module


def _tower_in(config: Config, model_class: Any) -> Config | None:
    """Returns the nested config that a class takes if it is one tower of the model, as CLIP's are."""
    if config_class := getattr(model_class, "config_class", None):
        nested = {key: value for key, value in config.items() if isinstance(value, dict)}
        if config_class.base_config_key in nested:
            return nested[config_class.base_config_key]
        if config.get("model_type") != config_class.model_type:
            towers = (tower for tower in nested.values() if tower.get("model_type") == config_class.model_type)
            return next(towers, None)
    return None


def _require_config_of(model_class: Any, config: Config, arguments: list[str]) -> None:
    if _tower_in(config, model_class) is not None:
        if arguments:
            raise KilnError(
                "`arguments` cannot override the config of one tower. Save that tower by itself, or remove them."
            )
        return
    if config_class := getattr(model_class, "config_class", None):
        known = set(config_class().to_dict()) | set(config_class.attribute_map)
        if (stated := config.get("model_type")) not in (None, config_class.model_type):
            raise KilnError(
                f"Its config is of the type {quoted(stated)}, and the class takes {config_class.model_type!r}. "
                "Set `class` to the one that its config.json names under `architectures`, or change `source`."
            )
    else:
        known = set(inspect.signature(model_class).parameters)
    if unknown := next((key for key in arguments if key not in known), None):
        hint = suggest(unknown, known, otherwise=()) or "Remove it."
        raise KilnError(f"`arguments` has {quoted(unknown)}, which is no key of its config. {hint}")


def _is_discarded(name: str, model: Any) -> bool:
    return any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def _as_transformers_loads(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    wanted = model.state_dict()
    found, converting = dict[str, Any](), dict[str, Any]()
    for stored in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and stored in wanted:
            name, pattern = stored, None
        if name not in wanted:
            if _is_discarded(name, model):
                found[stored] = None
        elif pattern is None:
            found.setdefault(name, tensors[stored])
        else:
            converter = copy.deepcopy(next(other for other in converters if pattern in other.source_patterns))
            converting.setdefault(name, converter).add_tensor(name, stored, pattern, lambda view=tensors[stored]: view)
    for name, converter in converting.items():
        try:
            made = converter.convert(name, model=model, config=model.config)
        except Exception as error:
            raise KilnError(
                f"transformers rearranges {name} on loading in a way that cannot be streamed. Load the model, save it "
                "with save_pretrained(folder, save_original_format=False), and name that folder."
            ) from error
        found |= {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
    return found


def as_the_library_loads(tensors: dict[str, Any], question: Config) -> dict[str, Any]:
    """Gives tensors the module's names, as a `FileFormat.convert` does. Only a worker may call this."""
    architecture = LibraryArchitecture.of(question["library"], question["class"])
    _require_config_of(architecture.load(), question["config"], question["arguments"])
    try:
        model = architecture.without_weights(question["config"])
    except Exception as error:
        raise KilnError(
            f"The class cannot be made from its config: {one_line(error)}. Correct `class` or `arguments`."
        ) from error
    if not hasattr(model, "config_class"):
        model._fix_state_dict_keys_on_load(tensors)
        return {name: None if _is_discarded(name, model) else tensor for name, tensor in tensors.items()}
    found = _as_transformers_loads(model, tensors)
    tied: dict[int, list[str]] = {}
    model.tie_weights()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tied.setdefault(id(parameter), []).append(name)
    for names in (names for names in tied.values() if len(names) > 1):
        # A graph has one tensor for all these names, so a second stored one is left to be accounted for.
        if stored := [found[name] for name in names if found.get(name)]:
            found |= dict.fromkeys(names, stored[0])
    return found

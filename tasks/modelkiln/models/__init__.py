"""Knows every model family. The rest of the package names none, and asks the registry."""

import functools
import importlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import plugins
from modelkiln.errors import KilnError
from modelkiln.models import observed_families
from modelkiln.models.dims import COMMON_AXES, Axis
from modelkiln.models.spec import Component, Family, ModuleSpec, Network, NetworkName, ObservedNetwork, OwnModule
from modelkiln.util.values import Setting

EXAMPLE_ARTIFACT = "unet_fp16"
"""Messages use this where they need an example."""


class Registry(NamedTuple):
    """Holds all that the families declare, by name."""

    families: list[Family]
    loose: Family
    """This is the family of a model whose parts do not tell which pipeline they are from."""
    components: dict[str, Component]
    parts: list[str]
    networks: dict[str, Network]
    axes: dict[str, Axis]
    options: dict[str, Setting]
    overrides: dict[str, Setting]
    optional_parts: frozenset[str]
    lists: dict[str, list[str]]
    """The setting of each of these parts may be a list, whose items are these parts."""
    built_in: frozenset[str]
    """These networks come from no plugin."""

    def kind(self, part: str) -> str:
        """Returns the name under which folders and single files hold a part."""
        return (part in self.components and self.components[part].like) or part

    def is_tokenizer(self, name: str) -> bool:
        return name in self.components and not self.components[name].networks


@functools.cache
def registry() -> Registry:
    """Gathers the `FAMILY` of each module in `families`, and of each plugin."""
    from modelkiln.models.loose import FAMILY as LOOSE

    names = sorted({path.stem for path in Path(__file__).with_name("families").iterdir() if path.name[0].isalpha()})
    families = [importlib.import_module(f"{__name__}.families.{name}").FAMILY for name in names]
    built_in = {network.name for family in (LOOSE, *families) for network in family.networks}
    families += plugins.declared("FAMILY")
    components = [component for family in (LOOSE, *families) for component in family.components]
    networks: dict[str, Network] = {}
    for network in (network for family in (LOOSE, *families) for network in family.networks):
        if networks.setdefault(network.name, network) is not network:
            raise KilnError(f"Two families each declare a network called {network.name!r}. Rename one.")
    lists: dict[str, list[str]] = {}
    listed = [component for component in components if component.is_listed]
    for like, part in dict.fromkeys((str(component.like), component.part) for component in listed):
        lists.setdefault(like, [like]).append(part)
    return Registry(
        families,
        LOOSE,
        {component.name: component for component in components},
        sorted({part for family in (LOOSE, *families) for part in family.parts}.union(observed_families.PARTS)),
        networks,
        COMMON_AXES | {axis.name: axis for family in families for axis in family.axes},
        {option.name: option for network in networks.values() for option in network.options},
        {setting.name: setting for component in components for setting in component.overrides},
        frozenset(component.part for component in components if component.is_optional).union(
            observed_families.OPTIONAL_PARTS
        ),
        lists,
        frozenset(built_in),
    )


def find_network(network: NetworkName) -> Network:
    if isinstance(network, str):
        return registry().networks[network]
    from modelkiln.models import custom, observed

    return custom.network(network) if isinstance(network, OwnModule) else observed.network(network)


def for_each_call(module: ModuleSpec) -> list[ModuleSpec]:
    """Returns a module's spec for each of its graphs. Only a network that was observed can have several."""
    if not isinstance(network := module.network, ObservedNetwork):
        return [module]
    from modelkiln.models.observed import signature

    return [
        module._replace(network=network._replace(number=number), signature=signature(call))
        for number, call in enumerate(network.calls)
    ]


def with_modules(family: Family, modules: Collection[str], parts: Collection[str]) -> Family:
    """Returns a family whose LoRAs can change a user's own modules too, for a model that has these parts."""
    if not modules:
        return family
    from modelkiln.models.loras import by_own_names

    own = family.loras if any(target.part in parts for target in family.loras) else ()
    return family._replace(loras=(*own, *map(by_own_names, modules)))


def find_family(name: str, record: Mapping[str, Any] | None = None) -> Family:
    """Returns the family of this name, or the one that the record of an observation declares."""
    if record:
        from modelkiln.models.any_pipeline import family_of

        return family_of(record)
    return next(family for family in (*registry().families, registry().loose) if family.name == name)

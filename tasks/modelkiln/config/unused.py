"""Refuses a setting that was given for a model or a component, and can have no effect on it.

A setting that several models share is not refused for one of them, as it may be there for another.
"""

from collections.abc import Collection, Iterable

from modelkiln.backends.base import WEIGHTS_MEMORY
from modelkiln.config.settings import ONNX_COMPONENT, SIZES, Build, ModelSettings, build_settings
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.dims import COMMON_AXES, SEQUENCE
from modelkiln.models.spec import Component, Family, Network
from modelkiln.util.values import Scope, settings_of

Applicable = set[Scope | str]
"""These settings have an effect on something. Each is given by its scope or by its name."""
_OF_TOKENIZERS: Applicable = {Scope.TOKENIZER, SEQUENCE.name}


def _of_networks(networks: Iterable[Network]) -> Applicable:
    """Returns the settings besides sizes that apply to any of these networks."""
    found: Applicable = {Scope.ENGINE, Scope.NETWORK}
    for network in networks:
        found |= {option.name for option in network.options}
        if network.quantizing:
            found |= {Scope.QUANTIZED, Scope.CALIBRATED} if network.quantizing.is_denoiser else {Scope.QUANTIZED}
    return found


def _check_quantization(build: Build, given: Collection[str], components: Iterable[Component], what: str) -> None:
    # `precision` may name a quantization too.
    if build.quantization and {"quantization", "precision"} & {*given}:
        possible = dict.fromkeys(name for component in components for name in component.quantizations)
        if build.quantization not in possible:
            cure = "Only denoisers and prompt encoders can be. Remove the setting."
            if possible:
                cure = f"Use {' or '.join(possible)}."
            raise KilnError(f"{what} cannot be quantized to {build.quantization}. {cure}")


def _refuse_unused(given: Collection[str], build: Build, applicable: Applicable, what: str) -> None:
    for name in sorted(build_settings().keys() & given):
        setting = build_settings()[name]
        if applicable.isdisjoint((name, setting.scope)) and build.value_of(setting) != setting.default:
            raise KilnError(f"{name} can have no effect on {what}. Remove it.")


def check_tokenizer(build: Build, component: Component) -> None:
    _refuse_unused(build.must_apply, build, _OF_TOKENIZERS if component.has_graph else set(), component.name)


def check_network(build: Build, component: Component, network: Network, axes: Collection[str]) -> None:
    applicable = _of_networks([network]).union(axes, [SIZES] if "height" in axes else [])
    _refuse_unused(build.must_apply, build, applicable, component.name)
    _check_quantization(build, build.must_apply & {"quantization"}, [component], component.name)


def check_whole_engine(settings: ModelSettings, build: Build, artifact: str, is_network: bool) -> None:
    """Refuses a budget for the weights of an engine that is not split."""
    name = WEIGHTS_MEMORY.name
    if not build.options.get(name):
        return
    # A budget that several components or models share may be there for another.
    has_split_engines = is_network and any(other.split for other in settings.builds.values())
    if name in build.from_own_table or (name in settings.must_apply and not has_split_engines):
        raise KilnError(f"{name} is for split engines, and {artifact} is whole. Add split=blocks.")


def _refuse_unlisted(settings: ModelSettings, components: Collection[str]) -> None:
    if unknown := next((name for name in settings.unlisted if name not in components), None):
        raise KilnError(settings.unlisted[unknown])


def check_model(settings: ModelSettings, family: Family, components: Collection[Component]) -> None:
    _refuse_unlisted(settings, {component.name for component in components})
    networks = [network for component in components for network in component.networks]
    build, what = settings.builds[ONNX_COMPONENT], f"model {settings.name!r}"
    # Sizes say what pictures are wanted, which is as true of a model that has only some of the parts.
    applicable = _of_networks(networks).union(COMMON_AXES, [SIZES], (axis.name for axis in family.axes))
    applicable |= {axis for module in settings.modules.values() for axis in module.module.signature.axes}
    for name in ("call", "in_pytorch"):
        if not family.record and name in settings.must_apply and getattr(settings, name):
            raise KilnError(f"{name} is for pipelines that are observed, and {what} is {family.name}. Remove it.")
    if "distilled" in settings.must_apply and not (family.has_distilled or (family.record or {}).get("has_distilled")):
        raise KilnError(f"distilled can have no effect on {what}, which is {family.name}. Remove it.")
    if any(component.has_graph and not component.networks for component in components):
        applicable |= _OF_TOKENIZERS
    _refuse_unused(settings.must_apply, build, applicable, what)
    _check_quantization(build, settings.must_apply, components, f"Model {settings.name!r}")
    if "prediction_type" in settings.must_apply and not any(network.prediction_type for network in networks):
        raise KilnError(
            f"prediction_type can have no effect on {what}, which has no denoiser that takes one. Remove it."
        )
    read = {setting.name for component in components for setting in component.overrides}
    if idle := (settings.must_apply & settings.overrides.keys()) - read:
        raise KilnError(f"{min(idle)} can have no effect on {what}, which has no part that reads it. Remove it.")


def check_onnx_source(settings: ModelSettings, what: str) -> None:
    assert settings.source
    _refuse_unlisted(settings, ())
    if settings.parts or settings.removed or settings.loras or settings.embeddings or settings.modules:
        raise KilnError(
            f"{what} is an ONNX file, which takes no parts, modules, embeddings or LoRAs. Remove those settings."
        )
    changed = [name for name, row in settings_of(ModelSettings).items() if getattr(settings, name) != row.default]
    idle = [name for name, value in (("ema", settings.ema), ("variant", settings.source.variant)) if value]
    idle += [name for name in ("base", *changed, *settings.overrides) if name in settings.must_apply]
    if idle:
        raise KilnError(f"{idle[0]} can have no effect on the ONNX file {what}. Remove it.")
    build = settings.builds[ONNX_COMPONENT]
    _check_quantization(build, settings.must_apply, (), f"The ONNX file {what}")
    _refuse_unused(settings.must_apply, build, {Scope.ENGINE, Scope.ONNX, *registry().axes}, f"the ONNX file {what}")

"""Refuses a setting that was given for a model or a component, and can have no effect on it.

A setting that several models share is not refused for one of them, as it may be there for another.
"""

from collections.abc import Collection, Iterable
from typing import Any

from modelkiln.backends import all_backends
from modelkiln.config.settings import ONNX_COMPONENT, SIZES, Build, ModelSettings, build_readers
from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.dims import COMMON_AXES, SEQUENCE
from modelkiln.models.spec import Component, Family, Network

TOKENIZER_SETTINGS = frozenset((SEQUENCE.name, "padding", "offsets"))
_GRAPH_SETTINGS = ("opset", "runtime_weights", "keep_fp32", "ignore_tensors", "tolerance")


def _of_any_engine() -> set[str]:
    return {
        "backend",
        "target",
        "precision",
        *(each.name for one in all_backends().values() for each in one.settings()),
    }


def network_settings(networks: Collection[Network]) -> set[str]:
    """Returns the settings besides sizes that apply to any of these."""
    found = {*_of_any_engine(), *_GRAPH_SETTINGS, *(each.name for network in networks for each in network.options)}
    for way in filter(None, (network.quantizing for network in networks)):
        found |= {"quantization", "keep_float", "calibration_prompts", *["calibration"] * way.is_denoiser}
    return found


def check_quantization(build: Build, given: Collection[str], components: Iterable[Component], what: str) -> None:
    # `precision` may name a quantization too.
    if build.quantization and {"quantization", "precision"} & {*given}:
        possible = dict.fromkeys(name for each in components for name in each.quantizations)
        if build.quantization not in possible:
            cure = (
                f"Use {' or '.join(possible)}."
                if possible
                else "Only denoisers and prompt encoders can be. Remove the setting."
            )
            raise KilnError(f"{what} cannot be quantized to {build.quantization}. {cure}")


def _is_set(build: Build, name: str) -> bool:
    default: Any = registry().options[name].default if name in registry().options else Build._field_defaults.get(name)
    value = (
        getattr(build, name) if name in Build._field_defaults else {**build.sizes, **build.options}.get(name, default)
    )
    return bool(value != default)


def refuse_unused(given: Collection[str], build: Build, applicable: Collection[str], what: str) -> None:
    for name in sorted(given):
        if name in build_readers() and name not in applicable and _is_set(build, name):
            raise KilnError(f"{name} can have no effect on {what}. Remove it.")


def check_model(settings: ModelSettings, family: Family, components: Collection[Component]) -> None:
    networks = [network for component in components for network in component.networks]
    what = f"model {settings.name!r}"
    if given := settings.must_apply & build_readers().keys():
        # Sizes say what pictures are wanted, which is as true of a model that has only some of the parts.
        applicable = {*network_settings(networks), *COMMON_AXES, SIZES, *(axis.name for axis in family.axes)}
        applicable |= TOKENIZER_SETTINGS if any(not each.networks and each.has_graph for each in components) else set()
        refuse_unused(given, settings.builds[ONNX_COMPONENT], applicable, what)
        check_quantization(settings.builds[ONNX_COMPONENT], given, components, f"Model {settings.name!r}")
    if "prediction_type" in settings.must_apply and not any(network.prediction_type for network in networks):
        raise KilnError(
            f"prediction_type can have no effect on {what}, which has no denoiser that takes one. Remove it."
        )
    if idle := (settings.must_apply & settings.overrides.keys()) - {
        each.name for c in components for each in c.overrides
    }:
        raise KilnError(f"{min(idle)} can have no effect on {what}, which has no part that reads it. Remove it.")


def check_onnx_source(settings: ModelSettings, what: str) -> None:
    assert settings.source
    if settings.parts or settings.removed or settings.loras or settings.embeddings or settings.modules:
        raise KilnError(
            f"{what} is an ONNX file, which takes no parts, modules, embeddings or LoRAs. Remove those settings."
        )
    weights = {"ema": settings.ema, "variant": settings.source.variant}
    for name, value in (
        weights | {key: key in settings.must_apply for key in ("base", "prediction_type", *settings.overrides)}
    ).items():
        if value:
            raise KilnError(f"{name} can have no effect on the ONNX file {what}. Remove it.")
    check_quantization(settings.builds[ONNX_COMPONENT], settings.must_apply, (), f"The ONNX file {what}")
    applicable = {*_of_any_engine(), *registry().axes, "shapes", "tolerance"}
    refuse_unused(settings.must_apply, settings.builds[ONNX_COMPONENT], applicable, f"the ONNX file {what}")

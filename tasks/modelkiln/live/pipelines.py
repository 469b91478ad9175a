"""Makes the pipelines of the Python API, with engines that can take new weights. It imports nothing that builds."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.live import reported
from modelkiln.live.bundled import with_own_weights
from modelkiln.models.spec import SampleSettings
from modelkiln.runtime import bundles, interchange
from modelkiln.runtime.assembly import Assembly
from modelkiln.runtime.bundled_model import BundledModel
from modelkiln.runtime.engine import Engine
from modelkiln.runtime.guards import offer
from modelkiln.runtime.pipeline import Assembled, assemble
from modelkiln.util import progress

_LORA_METHODS = """load_lora_weights set_adapters unload_lora_weights delete_adapters enable_lora disable_lora
    get_active_adapters get_list_adapters""".split()  # noqa: SIM905


def changeable(assembly: Assembly, make_changeable: Callable[[Engine, str], Engine]) -> Assembled:
    """Assembles a pipeline that has diffusers' LoRA methods. `make_changeable` is given each engine and its name."""
    # A dropped pipeline keeps its engines until it is collected, and their gigabytes do not prompt Python to do that.
    gc.collect()
    made = assemble(assembly, progress.warn)
    changers = {name: make_changeable(engine, name).changer for name, engine in made.engines.items()}

    @functools.cache
    def adapters() -> object:
        from modelkiln.live.adapters import Adapters

        return Adapters(changers, assembly)

    def call(method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(adapters(), method)(*args, **kwargs)

    if assembly.record or hasattr(made.pipeline, _LORA_METHODS[0]):
        offer(made.pipeline, {method: functools.partial(call, method) for method in _LORA_METHODS})
    return made


def _difference(pipeline: Any, ours: Assembly, theirs: Assembly) -> str | None:
    # The files that the pipeline's tokenizers came from may have been replaced since.
    tokenizers = {name: getattr(pipeline, name) for name in ours.tokenizers}
    if found := interchange.difference(ours, theirs, tokenizers):
        return found
    for name, member in ours.networks.items():
        if [file.digest for file in member.built.files] != [file.digest for file in theirs.networks[name].built.files]:
            return f"another engine for its {name}"
    return None


def of_bundle(folder: Path, model: str, sample: SampleSettings, choice: bundles.Choice, may_build: bool) -> Any:
    current = model

    def opened(bundle: bundles.Bundle) -> tuple[Assembly, Assembled]:
        assembly, read = BundledModel(bundle, sample, choice).assembly()
        with bundle.checked(read):
            return assembly, changeable(assembly, functools.partial(with_own_weights, may_build, bundle))

    def states_for(bundle: bundles.Bundle) -> dict[Any, Any]:
        wanted, read = BundledModel(bundle, sample, choice).assembly()
        vocabularies = [file.path for files in wanted.tokenizers.values() for file in files.values()]
        with bundle.checked(name for name in read if bundle.file(name).path in vocabularies):
            if difference := _difference(made.pipeline, first, wanted):
                raise KilnError(
                    f"Model {bundle.name!r} in {folder} has {difference}. New weights are therefore not enough for "
                    f"this pipeline. Make another: modelkiln.pipeline({bundle.name!r}, bundle=…)."
                )
        changers: list[Any] = [engine.changer() for engine in made.engines.values() if engine.changer]
        return {live: live.state_in(bundle) for live in changers}

    def set_weights(model: str | None = None) -> None:
        """Gives every engine the weights that a model of the bundle has now: by default, the one that is in use."""
        from modelkiln.live.weights import change

        nonlocal current
        asked = current if model is None else model
        with reported():
            change(bundles.read(folder, asked, states_for))
        current = asked

    first, made = bundles.read(folder, model, opened)
    offer(made.pipeline, {"set_weights": set_weights})
    return made.pipeline

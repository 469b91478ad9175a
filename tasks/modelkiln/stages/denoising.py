"""Plans runs of a model's pipeline in PyTorch, which give a component the inputs that it gets in real use."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Step
from modelkiln.config import prompts
from modelkiln.config.prompts import Prompts, read_prompts
from modelkiln.errors import KilnError
from modelkiln.models.sample_settings import PICTURES
from modelkiln.models.sampling import AFTER_DENOISING
from modelkiln.models.spec import SampleSettings, Sampling
from modelkiln.quantize.denoising import Denoising, FloatNetwork, Runs
from modelkiln.runtime.assembly import UNBUILT, Assembly
from modelkiln.sources.model import OpenModel
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.checkpoint import checkpoint
from modelkiln.stages.drawing import Drawing, drawing, pipeline_call, why_not_drawn
from modelkiln.stages.tokenizer import added_tokens, export_tokenizer, final_vocabulary, vocabulary
from modelkiln.stages.trace import trace
from modelkiln.stages.weights import float_recipe, weight_files
from modelkiln.store.keys import Flat

CODE = ("quantize/eager.py", "graph/wrapper.py", "runtime/*.py")
# No picture that a user draws with the usual seeds is one that calibration has seen.
_CALIBRATING, _VERIFYING = {"seed": 1_000_000, "steps": 20}, {"seed": 999_999, "steps": 6}
_OF_A_HINT = ("hint", "conditioning_scale", "control_mode", "guess_mode")


class _Planned(NamedTuple):
    drawing: Drawing
    passes: Sequence[Sampling]
    draws: Sequence[tuple[int, str | None]]


def _plan(model: OpenModel, artifact: Artifact, asked: Prompts, is_verifying: bool) -> _Planned | None:
    """Returns None if the pipeline that is asked for does not call the artifact's component."""
    if idle := next((axis for axis in asked.sizes if not model.has_axis(axis)), None):
        raise KilnError(f"{idle} can have no effect on model {model.name!r}, which has no such size. Remove it.")
    sample = {**_CALIBRATING, **asked.sample}
    if is_verifying:
        sample |= {**_VERIFYING, **asked.sample, "seed": _VERIFYING["seed"]}
        # An engine is sized for the model's own pictures.
        sample |= {name: getattr(model.sample, name) for name in PICTURES if model.sample.is_set(name)}
    if (record := model.family.record) and record["defaults"].get("sigmas") and "steps" not in asked.sample:
        del sample["steps"]
    # The runs that have a hint serve for the plain denoiser too.
    for given in (sample, {name: value for name, value in sample.items() if name not in _OF_A_HINT}):
        drawn = drawing(artifact.context, model.drawing(SampleSettings(**given), None if is_verifying else asked.sizes))
        calling = [index for index, sampling in enumerate(drawn.passes) if artifact.component in sampling.components]
        if calling:
            break
    else:
        return None
    if refusal := why_not_drawn(drawn.sampling, drawn.model.sample._replace(prompt="")):
        raise refusal
    if asked.prompts and not drawn.sampling.needs_prompt:
        raise KilnError("The model is unconditional, so prompts can have no effect. Remove them.")
    texts = [prompts.VERIFYING_PROMPT] if is_verifying else asked.prompts or prompts.CALIBRATION_PROMPTS
    draws = [(seed, text if drawn.sampling.needs_prompt else None) for seed, text in enumerate(texts, sample["seed"])]
    return _Planned(drawn, drawn.passes[: calling[0] + 1], draws)


class PipelineRuns:
    """Holds the runs that calibrate a component, or the one with another prompt and seed that verifies it."""

    def __init__(self, artifact: Artifact, is_verifying: bool = False) -> None:
        self._artifact = artifact
        model, file = artifact.model, artifact.build.calibration_prompts
        asked = read_prompts(file)
        try:
            planned = list(filter(None, (_plan(model, artifact, entry, is_verifying) for entry in asked)))
        except KilnError as error:
            where = f"those of {file}" if file else "given in a TOML file that calibration_prompts names"
            raise KilnError(f"{error} For this run, the settings of `sample` are {where}.") from None
        if not planned:
            raise KilnError(
                f"The pipeline that draws from text does not call {artifact.component}. Set calibration_prompts to a "
                'TOML file with the settings that do, such as hint = "edges.png".'
            )
        self._planned = planned[:1] if is_verifying else planned
        passes = [sampling for one in self._planned for sampling in one.passes]
        names = dict.fromkeys(name for sampling in passes for name in sampling.components if name != artifact.component)
        self.tokenizers = [artifact.context.artifact(name) for name in names if not model.components[name].networks]
        self._networks = [artifact.context.in_float(name) for name in names if model.components[name].networks]
        self.pictures = [Path(path) for sampling in passes for paths in sampling.images.values() for path in paths]
        self.others = list(filter(self._may_come_first, self._networks))
        """The component's inputs may depend on the weights of these."""

    def _may_come_first(self, other: Artifact) -> bool:
        ours, theirs = self._artifact.network.quantizing, other.network.quantizing
        is_too_late = ours and not ours.is_denoiser and theirs and theirs.is_denoiser
        # A pipeline of no family may read a VAE's statistics at any time.
        is_read = other.model.family.record and other.network.host_weights
        return not is_too_late and bool(self.pictures or is_read or other.component not in AFTER_DENOISING)

    @property
    def needs(self) -> list[Step]:
        traces = [network.get(trace) for network in (self._artifact, *self.others)]
        # If embeddings add to a tokenizer, a step must write its files first.
        return traces + [tokenizer.get(export_tokenizer) for tokenizer in self.tokenizers if added_tokens(tokenizer)]

    @property
    def checkpoints(self) -> list[Step]:
        """Returns the steps that fetch and check the files of all that runs."""
        context, networks = self._artifact.context, (self._artifact, *self.others)
        steps = [context.artifact(network.component).get(checkpoint) for network in networks]
        return steps + [tokenizer.get(vocabulary) for tokenizer in self.tokenizers]

    @property
    def sources(self) -> list[Path]:
        weights = [file for network in (self._artifact, *self.others) for file in weight_files(network)]
        prompts_file = self._artifact.build.calibration_prompts
        return list(dict.fromkeys(filter(None, [*weights, *self.pictures, prompts_file])))

    def request(self, scan: Scan) -> Denoising:
        tokenizers = {tokenizer.component: tokenizer for tokenizer in self.tokenizers}

        def assembly(drawn: Drawing, sampling: Sampling) -> Assembly:
            model, networks = drawn.model, [name for name in sampling.components if name not in tokenizers]
            unbuilt = dict.fromkeys(networks, UNBUILT)
            found = Assembly.of(model.family, model, sampling, unbuilt, lambda n: final_vocabulary(tokenizers[n], scan))
            # Only the ranges of activations matter here, and a built-in prompt may be longer than the model reads.
            return found._replace(rules=found.rules._replace(prompt_limits=None))

        others = {}
        for network in self._networks:
            tensors = float_recipe(network, scan).tensors() if network in self.others else None
            others[network.component] = FloatNetwork(network.spec.module, tensors)
        runs = [
            Runs([pipeline_call(assembly(drawn, sampling), sampling) for sampling in passes], draws)
            for drawn, passes, draws in self._planned
        ]
        return alone(self._artifact, scan)._replace(others=Flat(others), prompts=runs)


def alone(artifact: Artifact, scan: Scan) -> Denoising:
    """Returns the request for a component with no pipeline around it."""
    return Denoising(artifact.component, artifact.spec.module, float_recipe(artifact, scan).tensors(), Flat(), ())

"""Puts engines into diffusers' own pipelines.

Each is dressed as its library's class, built with no weights, so that a pipeline finds every config and
attribute that it looks for. To the pipeline, everything is fp32 on the engines' device.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.models.autoencoders.vae import DecoderOutput
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput

from modelkiln.errors import KilnError, suggest
from modelkiln.models import NETWORKS
from modelkiln.runtime.engine import Engine, open_engine, open_graph

_NOT_BATCHED = ("img_ids", "txt_ids", "conditioning_scale")
_PART_OF = {"unet_controlled": "unet", "vae_decoder": "vae"}


def run_any_batch(engine: Engine, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Splits a batch that is too large for the engine, and pads one that is too small."""
    if absent := [name for name in engine.inputs if inputs.get(name) is None]:
        raise KilnError(f"The pipeline gave no {absent[0]}, which {engine.path} needs.")
    first = next(iter(engine.inputs))
    count, least, most = len(inputs[first]), engine.inputs[first].least[0] or 1, engine.inputs[first].most[0]
    tensors = {}
    for name, accepted in engine.inputs.items():
        tensor = torch.as_tensor(inputs[name]).to(inputs[first].device, getattr(torch, accepted.dtype))
        tensors[name] = tensor.reshape(-1) if len(accepted.least) == 1 else tensor
    pieces = []
    for rows in torch.arange(count).split(most or count):
        padded = torch.cat([rows, rows[-1:].repeat(max(least - len(rows), 0))])
        feed = {n: t if n in _NOT_BATCHED else t.expand(count, *t.shape[1:])[padded] for n, t in tensors.items()}
        pieces.append({name: result[: len(rows)] for name, result in engine(**feed).items()})
    results = {name: torch.cat([piece[name] for piece in pieces]).float() for name in engine.outputs}
    if bad := next((name for name, result in results.items() if not result.isfinite().all()), None):
        raise KilnError(f"{engine.path} gave values that are not finite in {bad}. Its `verify` task names the cause.")
    return results


def _text_encoder(engine: Engine) -> Callable[..., Any]:
    def forward(input_ids: Any, attention_mask: Any = None, **_: Any) -> Any:
        results = run_any_batch(engine, {"input_ids": input_ids})
        layers = tuple(results.pop(name) for name in engine.outputs if name.startswith("hidden_states."))
        kind = (
            CLIPTextModelOutput
            if "text_embeds" in results
            else BaseModelOutputWithPooling
            if layers
            else BaseModelOutput
        )
        return kind(**results, hidden_states=layers or None)

    return forward


def _denoiser(engine: Engine) -> Callable[..., Any]:
    def forward(*in_order: Any, **named: Any) -> Any:
        inputs = dict(zip(engine.inputs, in_order, strict=False)) | named | (named.get("added_cond_kwargs") or {})
        if named.get("guess_mode"):
            raise KilnError("A ControlNet's engine has no guess mode. Leave guess_mode off.")
        if (down := named.get("down_block_additional_residuals")) is not None:
            residuals = [*down, named["mid_block_additional_residual"]]
            inputs |= {f"control_{index}": residual for index, residual in enumerate(residuals)}
        *others, last = run_any_batch(engine, inputs).values()
        return (others, last) if others else (last,)

    return forward


def _decoder(engine: Engine) -> Callable[..., Any]:
    def decode(latents: Any, return_dict: bool = True, generator: Any = None) -> Any:
        sample = run_any_batch(engine, {"latent_sample": latents})["sample"]
        return DecoderOutput(sample) if return_dict else (sample,)

    return decode


def _dressed(name: str, engine: Engine, network: str, config: dict[str, Any], device: torch.device) -> Any:
    with init_empty_weights():
        module = NETWORKS[network].architecture.instantiate(config)
    claims = {"device": device, "dtype": torch.float32, "__module__": type(module).__module__}
    module.__class__ = type(type(module).__name__, (type(module),), claims)
    module.engine = engine
    if name == "vae_decoder":
        module.decode = _decoder(engine)
    elif name.startswith("text_encoder"):
        module.forward = _text_encoder(engine)
    else:
        module.forward = _denoiser(engine)
    return module


def _scheduler(config: dict[str, Any]) -> Any:
    known = {name.lower().removesuffix("scheduler"): name for name in dir(diffusers) if name.endswith("Scheduler")}
    asked = str(config.get("_class_name"))
    short = asked.lower().replace("-", "").replace("_", "").removesuffix("scheduler")
    if (name := known.get(short) or known.get(short + "discrete") or known.get(short + "multistep")) is None:
        hint = (
            suggest(asked, known.values(), otherwise=()) or "Name one of its classes, such as EulerDiscreteScheduler."
        )
        raise KilnError(f"diffusers has no scheduler {asked!r}. {hint}")
    return getattr(diffusers, name).from_config(config | {"_class_name": name})


def assemble(
    class_name: str,
    networks: dict[str, Any],
    tokenizers: dict[str, str],
    scheduler: dict[str, Any],
    index: dict[str, Any],
) -> Any:
    parts = {"scheduler": _scheduler(scheduler)}
    engines = {
        name: (open_engine if each["is_engine"] else open_graph)(Path(each["path"])) for name, each in networks.items()
    }
    device = torch.device("cuda" if any(engine.device != "cpu" for engine in engines.values()) else "cpu")
    for name, each in networks.items():
        parts[_PART_OF.get(name, name)] = _dressed(name, engines[name], each["network"], each["config"], device)
    for name, folder in tokenizers.items():
        parts[name] = transformers.AutoTokenizer.from_pretrained(folder)

    pipeline_class = getattr(diffusers, class_name)
    stated = {"force_zeros_for_empty_prompt": index.get("force_zeros_for_empty_prompt", True)}
    options = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False, **stated}
    accepted = inspect.signature(pipeline_class.__init__).parameters
    return pipeline_class(**parts, **{name: value for name, value in options.items() if name in accepted})

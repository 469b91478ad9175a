"""What PyTorch computes, with weights loaded by each library's own loader and none of modelkiln's code."""

import json

import diffusers
import numpy as np
import onnx
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from modelkiln.runtime.rounding import RoundingRunner
from support import reference_transformers
from support.miniature_transformers import IMAGE_TOKEN
from support.miniatures import class_of

OTHER_SIZES = {"frames": 9, "references": 2, "reference_height": 48, "reference_width": 112, "vision_tokens": 42}


def load(folder, class_name=None):
    name = class_name or class_of(json.loads((folder / "config.json").read_text()))
    if name == "StableDiffusionSafetyChecker":
        return StableDiffusionSafetyChecker.from_pretrained(folder, dtype=torch.float32)
    if hasattr(diffusers, name):
        return getattr(diffusers, name).from_pretrained(folder)
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, return_dict=True)


def random_inputs(signature, sizes, seed=0):
    random, names = np.random.default_rng(seed), {tensor.name for tensor in signature.inputs}
    inputs, sizes = {}, OTHER_SIZES | sizes
    for side in ("height", "width") if "height" in sizes else ():
        sizes[side] -= sizes[side] % signature.limit(side).step
    for tensor in signature.inputs:
        shape = tensor.sized(sizes)
        if tensor.name == "input_ids":
            # As a tokenizer pads: with end tokens, from a different place in each row.
            ids = random.integers(3, 516, shape, dtype=np.int32)
            for row in ids:
                row[random.integers(1, len(row)) :] = 517
            if "image_embeds" in names:
                ids[:, 2:5] = IMAGE_TOKEN
            inputs[tensor.name] = ids
        elif tensor.dtype == "int32" and tensor.name != "timestep":
            values = reference_transformers.whole_numbers(tensor.name, shape, sizes, random)
            inputs[tensor.name] = values.astype(np.int32)
        elif tensor.name in ("timestep", "t"):
            top = 1 if names & {"img_ids", "img_shapes", "t"} else 999
            inputs[tensor.name] = np.linspace(top, top / 7, np.prod(shape), dtype=np.float32).reshape(shape)
        elif tensor.name in ("guidance", "conditioning_scale"):
            inputs[tensor.name] = random.uniform(0.5, 3.5, shape).astype(np.float32)
        elif tensor.name.endswith("_ids"):
            inputs[tensor.name] = random.integers(0, 64, shape).astype(np.float32)
        else:
            inputs[tensor.name] = random.standard_normal(shape, np.float32)
    return inputs


def _denoiser_arguments(tensors):
    added = {name: tensors.pop(name) for name in ("text_embeds", "time_ids") if name in tensors}
    controls = [tensors.pop(name) for name in list(tensors) if name.startswith("control_")]
    if controls:
        tensors |= {
            "down_block_additional_residuals": controls[:-1],
            "mid_block_additional_residual": controls[-1],
        }
    return tensors | ({"added_cond_kwargs": added} if "encoder_hidden_states" in tensors else {})


def _outputs(component, model, tensors, like=None):
    if found := reference_transformers.outputs(component, model, tensors, like):
        return found
    if component.startswith("text_encoder"):
        result = model(tensors["input_ids"].long(), output_hidden_states=True)
        named = {name: value for name, value in result.items() if name != "hidden_states"}
        layers = {f"hidden_states.{index}": state for index, state in enumerate(result.hidden_states)}
        if like and "text_embeds" in like and "pooler_output" in named:
            named["text_embeds"] = named.pop("pooler_output")
        return named if isinstance(model, transformers.T5EncoderModel) else named | layers
    if component.startswith("unet"):
        return {"out_sample": model(**_denoiser_arguments(tensors)).sample}
    if component == "controlnet":
        scale = tensors.pop("conditioning_scale").item()
        down, mid = model(**_denoiser_arguments(tensors), conditioning_scale=scale, return_dict=False)
        return {f"control_{index}": residual for index, residual in enumerate([*down, mid])}
    if component.startswith("transformer"):
        return {"out_hidden_states": model(**tensors).sample}
    if component == "vae_decoder":
        return {"sample": model.decode(tensors["latent_sample"]).sample}
    if component == "vae_encoder":
        return {"latent_parameters": model.encode(tensors["sample"]).latent_dist.parameters}
    if component == "image_encoder":
        result = model(**tensors, output_hidden_states=True)
        return {"image_embeds": result.image_embeds, "penultimate_hidden_state": result.hidden_states[-2]}
    assert component == "safety_checker"
    _, flags = model(tensors["clip_input"], torch.ones(len(tensors["clip_input"]), 1))
    return {"has_nsfw_concepts": torch.tensor(flags)}


def outputs(component, model, inputs, like=None):
    """Where two graphs are made of one model, the results of one of them, `like`, tell which."""
    with torch.no_grad():
        results = _outputs(component, model, {name: torch.from_numpy(value) for name, value in inputs.items()}, like)
    return {name: value.numpy() for name, value in results.items()}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


class RoundingSession:
    """Has as much of an InferenceSession as `run_session` needs."""

    def __init__(self, path):
        self.runner = RoundingRunner(path)
        self.graph = onnx.load(path, load_external_data=False).graph

    def get_inputs(self):
        return []

    def get_outputs(self):
        return self.graph.output

    def run(self, _, inputs):
        types = {each.name: each.type.tensor_type.elem_type for each in self.graph.input}
        feed = {name: value.astype(onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name, value in inputs.items()}
        return [each.astype(np.float32) for each in self.runner(feed)]


def run_session(session, inputs):
    halves = {each.name for each in session.get_inputs() if each.type == "tensor(float16)"}
    feed = {name: value.astype(np.float16) if name in halves else value for name, value in inputs.items()}
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))


def worst_error(actual, expected):
    assert set(actual) == set(expected)
    errors = [relative_error(actual[name], expected[name]) for name in expected]
    return np.max(errors)  # Unlike `max`, it does not skip NaN.


def psnr(first, second):
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2), 1e-10))

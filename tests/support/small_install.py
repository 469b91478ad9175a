"""Prepares a bundle and PyTorch's results where modelkiln can build, and checks them in the small install."""

import importlib.util
import os
import sys
from pathlib import Path

import numpy as np

import modelkiln

PROMPT = "the lighthouse"
LATENTS = {"sample": np.random.default_rng(0).standard_normal((1, 4, 8, 8), np.float32), "timestep": np.ones(1, "f")}


def prepare():
    import torch
    from safetensors.torch import save_file

    from support import miniatures
    from support.adapters import in_blocks, kohya, pairs
    from support.drawing import theirs

    pipe = theirs(miniatures.write_pipeline(Path("model"), "sd2"))
    save_file(kohya("lora_unet_", pairs(pipe.unet, in_blocks)), "ink.safetensors")
    customer = "[models.inked]\nloras = 'ink.safetensors'\n"
    Path("modelkiln.toml").write_text("source = 'model'\n[components.unet]\nruntime_weights = true\n" + customer)
    settings = {"backend": "onnxruntime", "height": 64, "width": 64, "engines_only": True}
    modelkiln.build("bundle", include="inked", verified=True, out="served", **settings)
    with torch.no_grad():
        text = pipe.encode_prompt(PROMPT, "cpu", 1, False)[0]
        plain = pipe.unet(*map(torch.from_numpy, LATENTS.values()), text).sample
        pipe.load_lora_weights("ink.safetensors")
        np.savez("expected", plain=plain, inked=pipe.unet(*map(torch.from_numpy, LATENTS.values()), text).sample)


def refusal(call):
    try:
        call()
    except modelkiln.KilnError as error:
        return str(error)


def check():
    assert not any(map(importlib.util.find_spec, ("torch", "diffusers", "transformers", "doit")))
    tokenizer, encoder, unet = (modelkiln.load(name, bundle="served") for name in ("tokenizer", "text_encoder", "unet"))
    text = encoder(tokenizer(PROMPT)["input_ids"])["last_hidden_state"]
    for name, loras in (("inked", ["ink.safetensors"]), ("plain", [])):
        unet.set_loras(loras)
        actual, expected = unet(**LATENTS, encoder_hidden_states=text)["out_sample"], np.load("expected.npz")[name]
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected), name
    assert [check.model for check in modelkiln.verify(bundle="served")] == ["default", "inked"] * 4
    assert "./runtime[pipeline]" in refusal(lambda: modelkiln.pipeline(bundle="served"))
    assert "only loads bundles" in refusal(lambda: modelkiln.load("unet_fp32"))
    print("The small install runs a bundle.")


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    {"prepare": prepare, "check": check}[sys.argv[1]]()

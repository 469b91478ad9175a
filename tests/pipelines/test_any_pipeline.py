"""A pipeline of no family draws from its bundle what diffusers draws, on prompts and seeds that the build never saw."""

import inspect
import shutil

import pytest

import modelkiln
from support import any_pipelines
from support.any_pipelines import MINIATURES, decibels, made, picture

QUICK = ("chroma", "ltx")
PROMPTS = ("red fox", "an old map of the moon, 35mm")


def arguments_for(name, pipe, prompt):
    """Returns the call that diffusers' own pipeline needs in order to do what a miniature's settings say."""
    given = any_pipelines.settings(name)
    known = getattr(pipe, "default_call_parameters", None) or inspect.signature(pipe.__call__).parameters
    spelt = {"frames": "num_frames", "sequence_length": "max_sequence_length"}
    arguments = {spelt.get(key, key): value for key, value in given.items() if key != "call"} | given.get("call", {})
    arguments |= {"prompt": prompt} if "prompt" in known else {}
    needs_picture = name in ("stable_video", "ltx_from_picture")
    return arguments | ({"image": picture(given["height"], given["width"], len(prompt))} if needs_picture else {})


@pytest.mark.usefixtures("compiled_here")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in MINIATURES])
def test_its_bundle_matches_diffusers(build, any_pipeline, tmp_path, name):
    copy = shutil.copytree(any_pipeline(name), tmp_path / "checkpoint")
    theirs = any_pipelines.theirs(copy)
    build("bundle", source=copy, out=tmp_path / "shipped", backend="onnxruntime", **any_pipelines.settings(name))
    expected = {prompt: made(theirs, **arguments_for(name, theirs, prompt)) for prompt in PROMPTS}
    for folder in (copy, tmp_path / "artifacts"):
        shutil.rmtree(folder)

    ours = modelkiln.pipeline(bundle=tmp_path / "shipped")
    networks = [part for part in ours.components.values() if hasattr(part, "parameters")]
    assert all(hasattr(network, "engine") for network in networks)
    for prompt in PROMPTS:
        # The settings are the pipeline's defaults.
        given = {key: value for key, value in arguments_for(name, theirs, prompt).items() if key in ("prompt", "image")}
        print(name, found := decibels(made(ours, **given), expected[prompt]))
        assert found >= 60

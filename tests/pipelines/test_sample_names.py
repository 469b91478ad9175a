"""A picture is named by all that it was drawn from, so that none takes the place of another."""

import shutil

import torch
from safetensors.torch import save_file

from modelkiln.config.load import load_project
from modelkiln.plan import Plan
from support import miniatures, originals, reference
from support.adapters import in_blocks, kohya, pairs
from support.workspace import set_value

SETTINGS = {"source": "model", "backend": "onnxruntime", "height": 64, "width": 64, "prompt": "A cat!", "steps": 1}


def test_other_weights_give_another_name(pipeline, tmp_path):
    def name(**settings):
        (output,) = Plan(load_project(tmp_path, SETTINGS | settings)).tasks["sample"].outputs
        return output.name

    model = shutil.copytree(pipeline("sd2"), tmp_path / "model")
    save_file(kohya("lora_unet_", pairs(reference.load(model / "unet"), in_blocks)), tmp_path / "ink.sft")
    names = [name(), name(loras="ink.sft"), name(loras="ink.sft:0.5"), name(precision="fp16"), name(seed=1)]
    assert names[0].startswith("a-cat-") and name(source=str(pipeline("sd2"))) == names[0]
    set_value(miniatures.weights_file(model / "unet"), "conv_in.bias", 2)
    assert len({*names, name()}) == len(names) + 1


def test_a_name_is_known_before_anything_is_fetched_or_converted(pipeline, tmp_path):
    def names(**settings):
        plan = Plan(load_project(tmp_path, {"prompt": "a", "backend": "onnxruntime", **settings}))
        return [output.name for output in plan.tasks["sample"].outputs]

    found = names()
    for seed in (0, 1):
        torch.save(originals.of_miniature("sd2", pipeline("sd2", seed)), tmp_path / "last.ckpt")
        found += names(source="last.ckpt", base=str(pipeline("sd2")))
    assert len(set(found)) == 3


def test_each_checkpoint_keeps_its_picture(build, compiled_here, pipeline, tmp_path):
    weights = miniatures.weights_file(shutil.copytree(pipeline("sd2"), tmp_path / "model") / "unet")
    (first,) = build("sample", **SETTINGS).outputs
    drawn_first = first.read_bytes()
    # As under a dodo.py whose own task trains, the weights change once the plan is made.
    plan = Plan(load_project(tmp_path, SETTINGS))
    assert plan.tasks["sample"].outputs == [first]
    set_value(weights, "conv_in.bias", 9)
    plan.executor.build([plan.tasks["sample"]])
    (second,) = build("sample", **SETTINGS).outputs
    assert (build.ran, sorted(first.parent.glob("*.png"))) == ([], sorted([first, second]))
    assert first.read_bytes() == drawn_first != second.read_bytes()

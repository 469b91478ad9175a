"""A family or a backend is one file."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import onnx
import pytest
import torch

import modelkiln
from support import miniatures, reference
from support.matching import TOLERANCE
from support.workspace import CHECKOUT, set_value

PACKAGE = Path(modelkiln.__file__).parent


@pytest.fixture
def video(empty):
    index = {"_class_name": "TinyVideoPipeline", "text_encoder_3": ["transformers", "T5EncoderModel"]}
    for seed, part in enumerate(("animator", "motion_adapter")):
        torch.manual_seed(seed)
        module = diffusers.TransformerTemporalModel(2, 8, in_channels=8, norm_num_groups=4, num_layers=1 + seed)
        module.save_pretrained(empty.folder / "model" / part)
        index[part] = ["diffusers", "TransformerTemporalModel"]
    miniatures.write_part(empty.folder / "model" / "text_encoder_3", miniatures.FLUX["text_encoder_2"])
    (empty.folder / "model" / "model_index.json").write_text(json.dumps(index))
    empty.settings('source = "model"\nbackend = "labelled"\nlabel = "mine"\nmotion = 0.5\n')
    path = os.pathsep.join([str(CHECKOUT / "tests" / "support"), str(PACKAGE.parent)])
    empty.env |= {"MODELKILN_PLUGINS": "video_plugin", "PYTHONPATH": path}
    return empty


def test_a_family_and_a_backend_from_outside_list_and_check_their_settings(video):
    rows = video.listing("frames=5", "text_encoder_3=model/text_encoder_3")
    assert {task for task in rows if task.startswith("checkpoint")} == {
        "checkpoint:animator",
        "checkpoint:text_encoder_3",
    }
    assert re.search(r"labelled-cpu/model_b1_h32_w48_f5_fp32_\w{8}\.onnx$", rows["compile:animator_fp32"]["outputs"][0])
    assert "not a multiple of 4 plus 1, as animator needs. Use 5 or 9" in video.refusal("frames=8")
    assert "expected a number" in video.refusal("motion=fast")
    assert "onnxruntime has no label" in video.refusal("backend=onnxruntime")
    assert "declares no way to draw" in video.refusal("sample")
    video.env["MODELKILN_PLUGINS"] = "vidoe_plugin"
    assert "fails to import" in video.refusal("list")
    del video.env["MODELKILN_PLUGINS"]
    assert "unknown setting 'label'" in video.refusal("list")


@pytest.mark.slow
def test_a_family_and_a_backend_from_outside_build_verify_and_bundle(video):
    task = "compile:animator_fp32"
    assert video.run("-n", "2", "verify", "bundle").out.count(": passed") == 4
    (engine,) = video.artifact("animator_fp32").glob("labelled-cpu/*.onnx")
    assert {each.key: each.value for each in onnx.load(engine).metadata_props}["label"] == "mine"
    assert video.run(task, "frames=21").ran == [task]
    assert video.listing("motion=2")["trace:animator_fp32"]["reason"] == "motion 0.5 → 2.0"

    set_value(miniatures.weights_file(video.folder / "model" / "motion_adapter"), "proj_out.bias", 3.0)
    assert video.run("bundle", "frames=21").ran == ["checkpoint:animator", "export:animator_fp32", task, "bundle"]
    frames = np.random.default_rng(0).standard_normal((6, 8, 4, 6), np.float32)
    np.save(video.folder / "frames.npy", frames[None])
    code = (
        "import modelkiln, numpy; engine = modelkiln.load('animator', bundle='artifacts/default/bundle');"
        "numpy.save('moved.npy', engine(numpy.load('frames.npy'))['moved'])"
    )
    subprocess.run([sys.executable, "-c", code], cwd=video.folder, env=os.environ | video.env, check=True)
    with torch.no_grad():
        first, second = (
            reference.load(video.folder / "model" / part)(torch.from_numpy(frames), num_frames=6).sample.numpy()
            for part in ("animator", "motion_adapter")
        )
    assert reference.relative_error(np.load(video.folder / "moved.npy")[0], first + 0.5 * second) < TOLERANCE["fp32"]

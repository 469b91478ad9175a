"""Each workflow of the families that are built by observing draws from its bundle what diffusers draws."""

import shutil
from collections.abc import Callable, Mapping
from typing import NamedTuple

import pytest

import modelkiln
from support import observed_families as support
from support.any_pipelines import picture
from support.observed_families import MINIATURES, assert_alike, made

PROMPTS = ("red fox", "an old map of the moon, 35mm")
SIZES, STEPS = [(32, 64), (96, 64)], {"num_inference_steps": 3}


class Case(NamedTuple):
    miniature: str
    settings: Mapping = {}
    both: Mapping = STEPS
    """Both pipelines are called with these arguments."""
    theirs: Mapping = {}
    """Only diffusers' pipeline needs to be told these."""
    pipeline: str | None = None
    adapt: Callable = lambda pipe, folder: pipe
    pictures: int = 0


_EDIT, _LTX2 = {"task": "edit"}, {"frames": 25}
_FROM_PICTURE, _LTX2_FRAMES = {"task": "img2video"}, {"num_frames": 25, "max_sequence_length": 256}
_TWO_PASSES = _LTX2 | {"latent_upsampler": "checkpoint", "sizes": ["64x64", "64x128"]}
_TURBO, _TOKENS = {"num_inference_steps": 8, "guidance_scale": 0}, {"max_sequence_length": 256}
CASES = {
    "krea2": Case("krea2", theirs=_TOKENS),
    "krea2_turbo": Case("krea2_turbo", both={}, theirs=_TURBO | _TOKENS),
    "qwen_image21": Case("qwen_image21", both=STEPS | {"negative_prompt": "blurred", "true_cfg_scale": 3}),
    "qwen_image21_edit": Case("qwen_image21", _EDIT, pictures=1),
    "ltx2": Case("ltx2", _LTX2, theirs=_LTX2_FRAMES),
    "ltx2_from_picture": Case(
        "ltx2", _LTX2 | _FROM_PICTURE, theirs=_LTX2_FRAMES, pipeline="LTX2ImageToVideoPipeline", pictures=1
    ),
    "ltx2_5_in_two_passes": Case(
        "ltx2_5", _TWO_PASSES, {}, _LTX2_FRAMES | support.DISTILLED_LTX2, adapt=support.in_two_passes
    ),
    "minimax_h3": Case("minimax_h3"),
    "minimax_h3_from_picture": Case("minimax_h3", _FROM_PICTURE, pictures=1),
    "minimax_h3_from_references": Case(
        "minimax_h3", _EDIT, theirs={"num_frames": 124}, adapt=lambda pipe, _: support.with_references(pipe), pictures=1
    ),
    "flux3": Case("flux3"),
    "flux3_edit": Case("flux3", _EDIT, pictures=1),
    "flux3_distilled": Case("flux3_distilled", both={}),
}
QUICK = ("qwen_image21",)


def settings_of(case):
    sizes = {"sizes": [f"{width}x{height}" for height, width in SIZES]}
    return sizes | {"sequence_length": 256, "call": dict(MINIATURES[case.miniature].call)} | case.settings


def check_bundle(build, checkpoint, tmp_path, case, **more):
    copy, settings = shutil.copytree(checkpoint, tmp_path / "checkpoint"), settings_of(case) | more
    theirs = case.adapt(support.theirs(copy, case.pipeline), copy)
    build("bundle", source=copy, out=tmp_path / "shipped", **settings)
    for folder in (copy, tmp_path / "artifacts"):
        shutil.rmtree(folder)

    ours = modelkiln.pipeline(bundle=tmp_path / "shipped")
    assert all(hasattr(part, "engine") for part in ours.components.values() if hasattr(part, "parameters"))
    for index, prompt in enumerate(PROMPTS):
        width, height = map(int, settings["sizes"][index % len(settings["sizes"])].split("x"))
        given = {"prompt": prompt, "height": height, "width": width, **case.both}
        given |= {"image": picture(height, width, index)} if case.pictures else {}
        assert_alike(made(ours, **given), made(theirs, **given, **case.theirs, **settings["call"]))
    return ours


@pytest.mark.usefixtures("compiled_here")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in CASES])
def test_its_bundle_matches_diffusers_at_two_sizes(build, observed_family, tmp_path, name):
    case = CASES[name]
    check_bundle(build, observed_family(case.miniature), tmp_path, case, backend="onnxruntime")

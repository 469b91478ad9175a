"""A GPU's name stands for its architecture wherever a target is named."""

import pytest

import modelkiln
from modelkiln.errors import KilnError


def test_a_name_of_several_gpus_is_refused(empty):
    message = empty.refusal("compile:unet_fp16", "target=RTX 6000")
    assert "Quadro RTX 6000 (sm75) or RTX 6000 Ada (sm89) or RTX PRO 6000 Blackwell (sm120)" in message


@pytest.mark.slow
@pytest.mark.backend("tensorrt-rtx")
def test_a_name_has_the_engine_and_the_bundle_of_its_architecture(kiln):
    task = "compile:text_encoder_fp16"
    kiln.settings('source = "model"\nbackend = "tensorrt-rtx"\ntarget = "NVIDIA L40S"\nheight = 64\nwidth = 64\n')
    assert task in kiln.run("bundle", "out=bundle").ran
    assert kiln.run(task, "target=sm89").ran == kiln.run(task, "target=GeForce RTX 4090").ran == []
    assert [path.name for path in kiln.artifact("text_encoder_fp16").glob("tensorrt*")] == ["tensorrt-rtx-sm89"]
    for name, words in (("L4", "it is for the NVIDIA target sm89"), ("A10", "for that size and target")):
        with pytest.raises(KilnError, match=words):
            modelkiln.load("text_encoder", bundle=kiln.folder / "bundle", target=name)

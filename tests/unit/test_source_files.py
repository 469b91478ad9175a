"""The files of training runs and of the hub are judged by their names, times and values."""

import os
from pathlib import PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest

from modelkiln.sources.hub.repository import is_storable
from modelkiln.sources.training.runs import numbered
from modelkiln.sources.training.saving import half_saved, stamps
from modelkiln.util.arrays import numpy_dtype
from modelkiln.weights.casts import all_finite


def test_checkpoints_are_ordered_by_their_numbers():
    names = ["checkpoint-900", "checkpoint-1000", "checkpoint-last", "checkpoint-1100-tmp", "other-2000", "logs"]
    assert numbered(names, "checkpoint-*") == ["checkpoint-1000", "checkpoint-900"]
    assert numbered(["v2[a]-e2-s10.sft", "v2[a]-e10-s1.sft"], "v2[a]-e*-s*.sft")[0] == "v2[a]-e10-s1.sft"


def test_shards_of_two_saves_are_noticed(tmp_path):
    first, second, other = (
        tmp_path / f"{name}.safetensors" for name in ("m-00001-of-00002", "m-00002-of-00002", "vae")
    )
    before, new = dict.fromkeys((first, second, other), (0, 0, 0, 0, 0)), (0, 0, 0, 1, 1)
    assert f"{second} not yet" in half_saved(before, before | {first: new})
    assert half_saved(before, before | {first: new, second: new}) is half_saved(before, before | {other: new}) is None


def test_a_new_hard_link_is_no_save(tmp_path):
    (tmp_path / "unet").mkdir()
    files = [tmp_path / name for name in ("unet/model.safetensors", "ema.safetensors", "random_states_0.pkl")]
    for file in files:
        file.touch()
    before = stamps(files)
    while stamps(files[:1]) == {files[0]: before[files[0]]}:
        (tmp_path / "kept").unlink(missing_ok=True)
        os.link(files[0], tmp_path / "kept")
    assert half_saved(before, stamps(files)) is None
    files[0].write_bytes(b"new")
    os.link(files[2], tmp_path / "states")
    assert f"{files[1]} not yet" in half_saved(before, stamps(files))


@pytest.mark.parametrize(
    ("name", "on_posix", "on_windows"),
    [
        ("unet/config.json", True, True),
        ("a b/ü [1].safetensors", True, True),
        ("unet\\config.json", True, False),
        ("unet/C:config.json", True, False),
        ("../config.json", False, False),
        ("/config.json", False, False),
        ("unet//config.json", False, False),
    ],
)
def test_a_name_is_listed_only_if_it_is_the_same_path_on_this_system(name, on_posix, on_windows):
    assert (is_storable(name, PurePosixPath), is_storable(name, PureWindowsPath)) == (on_posix, on_windows)


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_finite_values_are_told_from_the_rest(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(every.astype(np.float32))
    assert all_finite(every[finite], dtype)
    assert not any(all_finite(np.array([0, value], every.dtype), dtype) for value in every[~finite])
    assert not all_finite(np.array([ml_dtypes.finfo(np.float32).min, -np.inf], np.float32), "F32")

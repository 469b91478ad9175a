"""weights.pb holds exactly what the library's own loader and PyTorch's own cast give."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file

from modelkiln.store import digests, memo
from modelkiln.weights import evaluate, operations
from modelkiln.weights.casts import cast
from modelkiln.weights.expression import Rows
from modelkiln.weights.formats.index import stored_tensors
from modelkiln.weights.stored import read_whole
from support import miniatures, reference
from support.matching import assert_holds, bits
from support.workspace import edit_tensors

TORCH = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@pytest.mark.parametrize("count", [1000, 200_000], ids=["by NumPy", "by ONNX Runtime"])
@pytest.mark.parametrize("target", ["F16", "BF16"])
def test_casts_round_as_pytorch_does(count, target):
    random = np.random.default_rng(0)
    words = random.integers(0, 2**32, count, dtype=np.uint32)
    words[::3] &= 0xFFFFF000  # Ties for fp16,
    words[1::3] &= 0xFFFF8000  # and for bf16.
    values = np.nan_to_num(words.view(np.float32))
    assert cast(values, "F32", target).tobytes() == bits(torch.from_numpy(values).to(TORCH[target]))


@pytest.mark.parametrize(
    "stored", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
)
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_any_stored_type(build, pipeline, tmp_path, stored, precision, dtype):
    folder = shutil.copytree(pipeline("sd1") / "vae", tmp_path / "vae")
    file = miniatures.weights_file(folder)
    save_file({name: tensor.to(stored) for name, tensor in load_file(file).items()}, file)
    assert_holds(build(f"export:vae_encoder_{precision}", vae=folder), reference.load(folder), dtype)


def test_a_tensor_larger_than_one_piece(build, tmp_path):
    folder = miniatures.write_part(tmp_path / "text", miniatures.TEXT | {"vocab_size": 70_001})
    assert_holds(build("export:text_encoder_fp16", text_encoder=folder), reference.load(folder), torch.float16)


def rename(folder, change):
    def apply(tensors):
        renamed = {change(name): tensors.pop(name) for name in list(tensors)}
        tensors.update(renamed)

    edit_tensors(miniatures.weights_file(folder), apply)


def test_an_old_vaes_attention_names(build, pipeline, tmp_path):
    folder = shutil.copytree(pipeline("sd1") / "vae", tmp_path / "vae")
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        rename(folder, lambda name, new=new, old=old: name.replace(new, old))
    assert_holds(build("export:vae_decoder_fp32", vae=folder), reference.load(folder))


def test_clip_saved_without_its_prefix_is_the_same_checkpoint(build, pipeline, tmp_path):
    folder = shutil.copytree(pipeline("sd1") / "text_encoder", tmp_path / "text")
    build("export:text_encoder_fp32", text_encoder=folder)
    rename(folder, lambda name: name.removeprefix("text_model."))
    assert_holds(build("export:text_encoder_fp32", text_encoder=folder), reference.load(folder))
    assert build.ran == []


def test_flux_in_the_shards_that_diffusers_writes(build, pipeline, tmp_path):
    model = reference.load(pipeline("flux_dev") / "transformer")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    assert_holds(build("export:transformer_bf16", transformer=tmp_path / "sharded"), model, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_a_large_tensor_is_read_through_a_window_with_the_same_result(tmp_path, monkeypatch, dtype):
    random, file = torch.Generator().manual_seed(0), tmp_path / "weights.safetensors"
    shapes = {"weight": (90, 37), "rows": (90, 1), "columns": (1, 37)}
    safetensors.torch.save_file({n: torch.randn(s, generator=random).to(dtype) for n, s in shapes.items()}, file)
    weight, by_row, by_column = map(stored_tensors(file).get, shapes)
    scaled = operations.scaled(weight, 2, by_row)
    tensors = [
        *(Rows(source, ranges) for source in (weight, scaled) for ranges in ([[30, 60]], [[45, 90], [0, 45]])),
        operations.normalized(scaled, by_column, 1),
        operations.added(scaled, weight),
    ]

    def evaluated(tensor):
        return b"".join(piece.tobytes() for piece in evaluate.pieces(tensor))

    monkeypatch.setattr(digests, "PIECE", 256)
    expected = list(map(evaluated, tensors))
    monkeypatch.setattr(evaluate, "_LARGE", 400)
    monkeypatch.setattr(evaluate, "read_whole", lambda t: pytest.fail("held whole") if t is weight else read_whole(t))
    assert list(map(evaluated, tensors)) == expected

    # The change lies after the last of the rows that are wanted.
    with file.open("r+b") as opened:
        opened.seek(weight.offset + weight.length - 2)
        opened.write(b"\x01\x01")
    for tensor in tensors:
        with pytest.raises(memo.ChangedWhileRead):
            evaluated(tensor)

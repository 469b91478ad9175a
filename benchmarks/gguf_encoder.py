"""Exports Z-Image's text encoder at real size from llama.cpp's GGUF: gguf_encoder.py SCRATCH_FOLDER."""

import shutil
import sys
from pathlib import Path

import gguf
import numpy as np

import checkpoints
import descriptions
from measure import measure, report
from modelkiln.sources.seed import stored_shapes
from project import BIN
from scale import scratch_folder
from support.foreign_files import finish

_ENCODER, _TYPE = "z-image/text_encoder", gguf.GGMLQuantizationType.Q8_0


def _write(file: Path) -> None:
    config, writer = descriptions.config_of(_ENCODER), gguf.GGUFWriter(file, "qwen3")
    tokens = [f"token{index}" for index in range(config["vocab_size"])]
    writer.add_token_list(tokens)
    writer.add_token_merges(tokens)
    writer.add_token_types([1] * len(tokens))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, shape in stored_shapes(config).items():
        stored = names.get_name(name, try_suffixes=[".weight"])
        if len(shape) == 2 and shape[1] % 32 == 0:
            blocks = np.zeros(gguf.quant_shape_to_byte_shape(shape, _TYPE), np.uint8)
            writer.add_tensor(stored, blocks, raw_dtype=_TYPE)
        else:
            writer.add_tensor(stored, np.ones(shape, np.float32))
    finish(writer)


if __name__ == "__main__":
    (project := scratch_folder(sys.argv[1]) / "gguf-encoder").mkdir()
    _write(project / "qwen3.gguf")
    checkpoints.sparse_part(_ENCODER, project / "folder")
    listing = "import pathlib; from modelkiln.weights.formats import gguf; gguf.read_header(pathlib.Path('qwen3.gguf'))"
    ours, theirs = (
        measure([sys.executable, "-c", script], project, sync=False)
        for script in (listing, "import gguf; gguf.GGUFReader('qwen3.gguf')")
    )
    report("Reading the header", ours, ("the gguf library", theirs))
    costs, last = [], descriptions.config_of(_ENCODER)["num_hidden_layers"] - 1
    for source in ("qwen3.gguf", "folder"):
        settings = [f"text_encoder={source}", f"text_encoder_out_layers={last}", "backend=onnxruntime"]
        measure([BIN / "modelkiln", "trace:text_encoder_bf16", *settings], project)
        costs.append(measure([BIN / "modelkiln", "export:text_encoder_bf16", *settings], project))
        shutil.rmtree(project / "artifacts")
    report("`export` from Q8_0", costs[0], ("from bf16", costs[1]))
    shutil.rmtree(project)

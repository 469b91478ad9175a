"""Asserts that exported weights, graphs and engines match what PyTorch has and computes."""

import json
import shutil

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from support import miniatures, reference
from support.workspace import edit_tensors

# bf16 has three bits fewer than fp16, so its bound is eight times fp16's.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}
# None is a size that is traced. 520 and 392 are not multiples of 64, and FLUX rounds them down to 16.
SIZES = [
    {"batch": 1, "height": 520, "width": 392, "sequence_length": 77},
    {"batch": 4, "height": 128, "width": 192, "sequence_length": 20},
]
SMALL_SIZES = [{"batch": 1, "height": 64, "width": 64, "sequence_length": 5}]
SMALL = {"height": 64, "width": 96, "backend": "onnxruntime"}
INPUTS = {
    "sample": np.random.default_rng(0).standard_normal((2, 4, 9, 8)).astype(np.float16),
    "timestep": np.array([999, 20], np.float32),
    "encoder_hidden_states": np.random.default_rng(1).standard_normal((2, 7, 32)).astype(np.float16),
}


def graphs(step):
    return [step.folder / "model.onnx", step.folder / "model.opt.onnx"]


def assert_matches(step, model, precision, all_sizes=SIZES, paths=None):
    opener = onnxruntime.InferenceSession if precision == "fp32" else reference.RoundingSession
    sessions = [opener(path) for path in paths or graphs(step)]
    for sizes in all_sizes:
        inputs = reference.random_inputs(step.spec.module.signature, sizes)
        results = [reference.run_session(session, inputs) for session in sessions]
        expected = reference.outputs(step.spec.name, model, inputs, results[0])
        for actual in results:
            assert reference.worst_error(actual, expected) < TOLERANCE[precision]


def scaled_copy(source, folder, factors):
    shutil.copytree(source, folder)

    def scale(tensors):
        for name, tensor in tensors.items():
            tensor *= next((factor for part, factor in factors.items() if part in name), 1)

    edit_tensors(miniatures.weights_file(folder), scale)
    return folder


def record(step):
    return json.loads(step.outputs[0].read_text())


def suggested(error):
    return json.loads(str(error.value).partition("keep_fp32 = ")[2].partition(" under ")[0])


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def exported(step):
    """The values in weights.pb, by name."""
    names = {slot["name"] for slot in json.loads((step.folder / "layout.json").read_text())["tensors"]}
    stored = ir.load(step.folder / "model.onnx").graph.initializers
    return {name: stored[name].const_value.numpy().copy() for name in names}


def assert_holds(step, model, dtype=torch.float32):
    expected = model.state_dict()
    stored = [v for v in ir.load(step.folder / "model.onnx").graph.initializers.values() if v.name in expected]
    assert len(stored) == len(json.loads((step.folder / "layout.json").read_text())["tensors"])
    for value in stored:
        assert value.const_value.offset % 64 == 0
        assert bytes(value.const_value.tobytes()) == bits(expected[value.name].to(dtype)), value.name


def error_against_pytorch(engine, kiln):
    wide = {name: value.astype(np.float32) for name, value in INPUTS.items()}
    return reference.worst_error(engine(**INPUTS), reference.outputs("unet", reference.load(kiln.unet.parent), wide))

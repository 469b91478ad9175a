"""The recorder's graph of a function computes what the function does, or the recorder gives up."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch.nn import functional

from modelkiln.graph import tracers
from modelkiln.graph.recorder.recording import NotRecordable
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Signature
from support import reference


class Function(SimpleNamespace):
    """Has as much of a Wrapper as the recorder needs."""

    signature = Signature((Input("x", (BATCH, 4, SEQUENCE, 8)),), ("y",))

    def input_dtype(self, _):
        return torch.float32

    def __call__(self, x):
        return [self.function(x)]


def recorded(function):
    model, _ = tracers.record(Function(function=function, model=torch.nn.Module()), 18)
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())


def attention_with_rows_that_see_nothing(x):
    mask = (x[:, :1, :, :1] > 0) & (x[:, :1, None, :, 1] > -1)
    return functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)


def turned_as_complex_numbers(x):
    turns = torch.polar(torch.ones(()), x[:, 0, :, :4]).unsqueeze(-3)
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns).flatten(3)


def written_at_alternate_places(x):
    result = torch.empty_like(x)
    result[..., 1::2] = x[..., :4]
    result[..., 0::2] = -x[..., 4:]
    return result


def half_written(x):
    result = torch.empty_like(x)
    result[..., 0::2] = x[..., :4]
    return result + 1


def overwritten(x):
    result = x + 1
    result[..., 0::2] = x[..., :4]
    return result


RIGHT = {
    "grouped queries": lambda x: functional.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
    "a boolean mask": attention_with_rows_that_see_nothing,
    "complex numbers": turned_as_complex_numbers,
    "alternate places": written_at_alternate_places,
    "a 3D convolution": lambda x: functional.conv3d(
        x[:, None], torch.arange(18.0).reshape(1, 1, 3, 3, 2), None, (1, 2, 1), (0, 1, 1)
    ),
    "negative quotients": lambda x: ((x * 9).long() // 4 + (x * 9).long() // -3).float(),
    "a length rounded up": lambda x: torch.arange((x.shape[2] + 31) // 32 * 32).float(),
}
REFUSED = {
    "half written": half_written,
    "overwritten": overwritten,
    "a sum of complex numbers": lambda x: torch.view_as_real(torch.polar(x, x) + 1),
    "an einsum that sums": lambda x: torch.einsum("bhld->bh", x),
    # In every example it is 1,024.
    "a length rounded far up": lambda x: torch.arange((x.shape[2] + 1023) // 1024 * 1024).float(),
}


@pytest.mark.parametrize("name", RIGHT)
def test_the_graph_is_right_at_other_lengths(name):
    session = recorded(RIGHT[name])
    for length in (5, 130):
        x = torch.randn(3, 4, length, 8, generator=torch.Generator().manual_seed(length))
        assert reference.relative_error(session.run(None, {"x": x.numpy()})[0], RIGHT[name](x).numpy()) < 1e-5


@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_be_sure_of_is_not_recorded(name):
    with pytest.raises(NotRecordable):
        recorded(REFUSED[name])


def test_rotary_frequencies_keep_all_their_digits_in_bf16(build, pipeline):
    step = build("trace:text_encoder_bf16", source=pipeline("z_image"))
    expected = reference.load(pipeline("z_image") / "text_encoder").model.rotary_emb.inv_freq.numpy()
    constants = onnx.load(step.outputs[0], load_external_data=False).graph.initializer
    assert any(np.array_equal(onnx.numpy_helper.to_array(each), expected) for each in constants if each.raw_data)

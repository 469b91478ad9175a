"""The recorder's graph of a function computes what the function does, or the recorder gives up."""

import math
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch.nn import functional

from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.graph import tracers
from modelkiln.graph.optimize import PORTABLE_OPERATORS
from modelkiln.graph.recorder.sizes import NotRecordable
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Signature
from support import reference
from support.cases import NOT_IN_CI


class Function(SimpleNamespace):
    """Has as much of a Wrapper as the recorder needs."""

    signature = Signature((Input("x", (BATCH, 4, SEQUENCE, 8)),), ("y",))
    spec = SimpleNamespace(network=None)

    def input_dtype(self, _):
        return torch.float32

    def __call__(self, x):
        return [self.function(x)]


def graph_of(function):
    return tracers.record(Function(function=function, model=torch.nn.Module()), 18)[0]


def recorded(function):
    return onnxruntime.InferenceSession(ir.to_proto(graph_of(function)).SerializeToString())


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


def assigned(index, value):
    def function(x):
        result = x + 1
        result[index(x) if callable(index) else index] = value(x) if callable(value) else value
        return result

    return function


def changed_through_views(x):
    whole = x * 2
    first, second = whole.chunk(2, -1)
    row = whole[:, 0]
    whole[:, 1:3] += 1
    first.mul_(3)
    whole.transpose(1, 3)[:, 0].sub_(x[..., 0].transpose(1, 2))
    return whole + second.mean() + row[:, None]


def constant_filled(x):
    table = torch.zeros(4, 8)
    table[1:3] += x[0, :2, 0]
    table[0, 2] = 5
    return table * 2


def changed_behind_a_view(x):
    table = torch.zeros(2, 4)
    table.view(8).add_(x[0, 0, 0])
    return table + 1


def rotated_by_a_table(x):
    table = torch.polar(torch.ones(200, 4, dtype=torch.float64), torch.arange(800.0).double().reshape(200, 4) / 50)
    left, right = table[: x.shape[2]].split([1, 3], 1)
    turns = torch.cat([right.view(1, -1, 3), left.conj()[None]], -1).expand(4, -1, -1)
    return torch.view_as_real(torch.view_as_complex(x.double().unflatten(3, (-1, 2))) * turns).type_as(x)


def weights(*shape):
    return torch.linspace(-1, 1, math.prod(shape)).sin().reshape(shape)


ATTENTION = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)
KERNEL, PAIRS = weights(4, 2, 3, 3), torch.tensor([[0, 3], [-1, 1]])
RIGHT = {
    "grouped queries": lambda x: functional.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
    "a boolean mask": attention_with_rows_that_see_nothing,
    "a mask that hides every key": lambda x: functional.scaled_dot_product_attention(x, x, x, x[:, :1, None, :, 0] > 9),
    "PyTorch's attention layer": lambda x: ATTENTION(x[:, 0], x[:, 1], x[:, 2])[0],
    "complex numbers": turned_as_complex_numbers,
    "a table of complex doubles": rotated_by_a_table,
    "a short-time Fourier transform": lambda x: torch.view_as_real(
        torch.stft(x[:, 0].flatten(1), 8, 2, window=torch.hann_window(8), return_complex=True)
    ),
    "alternate places": written_at_alternate_places,
    "a block assigned": assigned((slice(None), slice(1, -1), slice(2, None), -1), lambda x: x[:, :2, 2:, 0]),
    "every other place assigned": assigned((..., slice(0, None, 2)), lambda x: x[..., :4]),
    "rows assigned": assigned((slice(None), [3, 0]), lambda x: x[:, :2]),
    "a number assigned by a mask": assigned(lambda x: x[..., 0] > 0, 0.5),
    "a dynamic end assigned": assigned(lambda x: (..., slice(x.shape[2] // 2, None), slice(None)), 0),
    "changes through views": changed_through_views,
    "a constant that is filled in": constant_filled,
    "adjoining indices": lambda x: x[:, PAIRS, PAIRS],
    "indices apart": lambda x: x[:, PAIRS, :, PAIRS[0]],
    "a constant mask": lambda x: x[:, torch.tensor([True, False, True, True])],
    "a table read by values": lambda x: weights(5, 3)[x.abs().clamp(max=4).long()],
    "gather": lambda x: x.gather(3, x.argmax(3, keepdim=True)) + x.max(1).values[:, None] + x.argmin(2)[:, :, None],
    "scatter": lambda x: x.scatter(3, x.argmax(3, keepdim=True), 2.0).index_add(1, torch.tensor([1, 1]), x[:, :2]),
    "casts to bool": lambda x: x.mul(2).round().div(2).bool().int() + x.mul(2).long().bool(),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "masked_fill on booleans": lambda x: (x > 0).masked_fill(x < -1, True) ^ (x > 1),
    "where as a method": lambda x: (x > 0).where(x.flip(1) > 0, x.flip(3) > 0) + x.where(condition=x < 1, other=-x),
    "the variance of all values": lambda x: x + x.var(False) + x.std(True),
    "sorting": lambda x: x.round().argsort(dim=2, descending=True, stable=True),
    "angles": lambda x: torch.atan2(x, x.flip(1)) + torch.atan2(x.relu(), x.flip(2).relu()),
    "distances": lambda x: torch.cdist(x, x[:, :, :3] + 1) + x[..., :3].tanh().mul(0.9).atanh(),
    "a comparison with text": lambda x: -x if x == "text" else x,
    "QR": lambda x: torch.cat(torch.linalg.qr(x[..., :3]), 2) @ torch.diag_embed(x[:, :, 0, :3]),
    "topk": lambda x: torch.cat([part.float() for part in x.topk(3)], -1),
    "a view with a dynamic batch": lambda x: x.view(x.shape[0], -1, 8).squeeze(1),
    "repeats": lambda x: x.repeat(2, 1, 3, 1).repeat_interleave(2, dim=2),
    "dynamic chunks": lambda x: torch.cat(torch.cat([x, -x], 2).chunk(2, 2)[::-1], 1),
    "dynamic pieces": lambda x: torch.cat(x.split([2, x.shape[2] - 2], dim=2)[::-1], 2),
    "empty pieces": lambda x: torch.cat([piece.flatten(2) for piece in x.split([0, 8], -1)], -1),
    "flip and roll": lambda x: x.flip(2, 3).roll((1, -2), (2, 3)).movedim(1, -1).narrow(1, 1, 3),
    "triangles": lambda x: x.tril(1) + 2 * x.triu(-1) + torch.eye(x.shape[2])[0, :, None],
    "grids": lambda x: torch.stack(torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[0]), indexing="xy")),
    "fractions of sizes": lambda x: torch.arange(0.5, x.shape[2], 1.0) / (x.shape[2] / 16) * x.shape[0] ** -0.5,
    "linspace": lambda x: torch.linspace(-1, x.shape[0], x.shape[2]),
    "a tensor of sizes": lambda x: torch.tensor([[x.shape[0], 2], [x.shape[2], math.ceil(x.shape[2] / 7)]]),
    "factories": lambda x: torch.zeros(x.shape[0], 3) + x.new_full((x.shape[0], 1), 2) + torch.full((3,), x.shape[2]),
    "windows": lambda x: x.unfold(2, 3, 2),
    "patches": lambda x: functional.unfold(x, (2, 3), padding=(1, 0), stride=2, dilation=(2, 1)),
    "shuffled pixels": lambda x: functional.pixel_unshuffle(functional.pixel_shuffle(x, 2).flip(3), 2),
    "sums": lambda x: (
        x.sum((1, 2), keepdim=True) + x.cumsum(2) + x[..., :2].prod(-1, True) + x.amin() + x.diff(dim=1)[:, :1]
    ),
    "spreads": lambda x: (
        x.var(2, keepdim=True) + x.std(dim=(1, 3), correction=0, keepdim=True) + x.norm(dim=1)[:, None]
    ),
    "einsum": lambda x: torch.einsum("...ld, ...Md -> ...lM", x, x) + torch.einsum("bhld->bh", x)[..., None, None],
    "products": lambda x: torch.baddbmm(x[:, 0, :, :1], x[:, 1], x[:, 2].mT, beta=0.5, alpha=2).softmax(-1),
    "rounding": lambda x: (
        (x * 3).round() + x.floor() + x.trunc() + x * 5 % 2 + torch.div(x, 0.3, rounding_mode="floor")
    ),
    "powers": lambda x: (
        2**x + 1 / (x.square() + 1) + x.abs().log1p() + torch.lerp(x, -x, 0.3) + torch.add(x, x, alpha=3)
    ),
    "what is not finite": lambda x: (1 / x.round()).nan_to_num(posinf=3, neginf=-4) + x.log().isnan(),
    "activations": lambda x: sum(
        getattr(functional, name)(3 * x)
        for name in ("leaky_relu", "elu", "softplus", "relu6", "hardswish", "logsigmoid")
    ),
    "norms": lambda x: functional.batch_norm(x, weights(4), weights(4) + 2, weights(4)) + functional.instance_norm(x),
    "a 3D convolution": lambda x: functional.conv3d(x[:, None], weights(1, 1, 3, 3, 2), None, (1, 2, 1), (0, 1, 1)),
    "padding by name": lambda x: functional.conv1d(x[:, :, :, 0], weights(2, 4, 4), padding="same", dilation=3),
    "a transposed convolution": lambda x: functional.conv_transpose2d(x, KERNEL, weights(4), 2, 1, (1, 0), 2),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1], 0),
    **{
        f"{mode} padding": lambda x, mode=mode: functional.pad(x, (1, 2, 3, 0), mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "padding with a value": lambda x: functional.pad(x, (1, -2, 0, x.shape[0]), value=3),
    "pooling": lambda x: functional.avg_pool2d(x, 3, 2, 1) + functional.max_pool2d(x, 3, 2, 1),
    "adaptive pooling": lambda x: functional.adaptive_avg_pool2d(x, (3, 5)),
    **{
        f"{mode} resizing": lambda x, mode=mode: functional.interpolate(x, (x.shape[2] * 3, 5), mode=mode)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    },
    "resizing by factors": lambda x: functional.interpolate(x, None, (2, 0.5), "bilinear", align_corners=True),
    "negative quotients": lambda x: ((x * 9).long() // 4 + (x * 9).long() // -3).float(),
    "a length rounded up": lambda x: torch.arange((x.shape[2] + 31) // 32 * 32 - -x.shape[2] // 8).float(),
}
REFUSED = {
    "half written": (half_written, "needed before it has been computed"),
    "a branch on a size": (lambda x: x if x.shape[2] > 20 else -x, "a branch depends on an input's size"),
    "a loop over a size": (lambda x: sum(x[:, :, at] for at in range(x.shape[2])), "read as a Python number"),
    "a branch on values": (lambda x: x if x.sum() > 0 else -x, "reads values that depend on x"),
    "a selection by values": (lambda x: x[x > 0], "reads values that depend on x"),
    "noise": (lambda x: x + torch.randn(8), "draws random numbers"),
    "a constant changed behind its view": (changed_behind_a_view, "through a view"),
    # In every example it is 1,024.
    "a length rounded far up": (lambda x: torch.arange((x.shape[2] + 1023) // 1024 * 1024).float(), "so coarsely"),
    "all that is missing": (
        lambda x: (
            x.atan().atan() + x.cummax(1)[0] + functional.interpolate(x, x.shape[2:], antialias=True, mode="bicubic")
        ),
        r"atan \(2 calls, in the top module\); cummax \(1 call.*; resizing that averages",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_the_graph_is_right_at_other_sizes(name):
    session = recorded(RIGHT[name])
    for batch, length in ((4, 5), (1, 130)):
        x = torch.randn(batch, 4, length, 8, generator=torch.Generator().manual_seed(length))
        (actual,), expected = session.run(None, {"x": x.numpy()}), RIGHT[name](x).numpy()
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert reference.relative_error(actual.astype(float), expected.astype(float)) < 1e-5


def test_what_is_recorded_is_what_optimize_lets_through():
    operators = {node.op_type for function in RIGHT.values() for node in graph_of(function).graph}
    assert operators - PORTABLE_OPERATORS == set()


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.reshape(x.shape[0], 8, -1, 4).transpose(1, 3),
    "sliced": lambda x: torch.cat([x, -x], 3)[..., 3:11],
}


@pytest.mark.slow
@pytest.mark.backend("migraphx")
@pytest.mark.parametrize("layout", [pytest.param(name, marks=NOT_IN_CI * (name != "transposed")) for name in LAYOUTS])
@pytest.mark.parametrize("name", [name for name in RIGHT if name != "bicubic resizing"])  # MIGraphX refuses that.
def test_migraphx_computes_the_same_whatever_the_layout(tmp_path, name, layout):
    """MIGraphX keeps a tensor's strides as it reads a graph, and not all its operators allow for them."""

    def function(x):
        # This is no node of the graph, and lets PyTorch take the views that some cases need.
        return RIGHT[name](LAYOUTS[layout](x).contiguous())

    backend, x = all_backends()["migraphx"], torch.randn(2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    ir.save(graph_of(function), graph := tmp_path / "model.onnx")
    options, engine = backend.resolve_options({}, "fp32"), tmp_path / "model.mxr"
    backend.compile(Job(graph, engine, "ref", {"x": [list(x.shape)] * 3}, options, is_traced=True))
    (actual,) = backend.open(engine, options | {"target": "ref"}, ["y"])({"x": x.numpy()})
    expected = function(x).numpy()
    assert actual.shape == expected.shape
    assert reference.relative_error(actual.astype(float), expected.astype(float)) < 1e-5


@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_be_sure_of_is_not_recorded(name):
    function, reason = REFUSED[name]
    with pytest.raises(NotRecordable, match=reason):
        recorded(function)


def test_rotary_frequencies_keep_all_their_digits_in_bf16(build, pipeline):
    step = build("trace:text_encoder_bf16", source=pipeline("z_image"))
    expected = reference.load(pipeline("z_image") / "text_encoder").model.rotary_emb.inv_freq.numpy()
    constants = onnx.load(step.outputs[0], load_external_data=False).graph.initializer
    assert any(np.array_equal(onnx.numpy_helper.to_array(each), expected) for each in constants if each.raw_data)

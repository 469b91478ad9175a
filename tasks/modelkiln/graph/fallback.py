"""Traces a module with torch.onnx.export, where the recorder gives up."""

import ast
import operator
import re
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.errors import KilnError
from modelkiln.graph.tracers import empty_inputs, example_sizes
from modelkiln.graph.wrapper import Wrapper
from modelkiln.models.dims import Dim, Signature


def _name_dimensions(graph: ir.Graph, signature: Signature) -> None:
    """Gives dimensions their declared names in place of the exporter's, such as s21."""
    names: dict[str, str] = {}
    for value, declared in zip(graph.inputs, signature.inputs, strict=True):
        for found, dim in zip(value.shape or (), declared.shape, strict=True):
            if isinstance(dim, Dim):
                if isinstance(found, int):
                    raise KilnError(
                        f"The module fixes the {dim.name} of {declared.name}, so its graph cannot vary it. "
                        "Give that size as a number in `inputs`."
                    )
                names[str(found.value)] = dim.name
        value.shape = ir.Shape([dim.name if isinstance(dim, Dim) else dim for dim in declared.shape])

    def renamed(dim: Any) -> Any:
        return dim if isinstance(dim, int) else re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(dim))

    for output in graph.outputs:
        output.shape = output.shape and ir.Shape(list(map(renamed, output.shape)))


def _floor_divide(size: Any, divisor: Any) -> Any:
    """Divides as Python does. The exporter rounds towards zero, which is wrong in `-(-width // 8) * 8`."""
    from onnxscript import opset18 as op

    return op.Div(op.Sub(size, op.Mod(size, divisor)), divisor)


def _name_nodes_as_recorded(graph: ir.Graph) -> None:
    """Starts each node's name with its module's, by which `verify` says where an overflow is."""
    for index, node in enumerate(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = scopes[-2].removeprefix("model").removeprefix(".") if len(scopes) > 1 else ""
        node.name = f"{module}/{node.op_type}_{index}"


def export(wrapper: Wrapper, opset: int) -> tuple[ir.Model, list[ir.Value]]:
    """Returns the model and its weights, as `tracers.record` does. The exporter is more general, but slow."""
    stored = set(wrapper.model.state_dict())
    # The exporter wants one device. Buffers that no checkpoint holds get their values back below.
    computed = {name: buffer for name, buffer in wrapper.model.named_buffers() if name not in stored}
    torch.nn.Module.to(wrapper, "meta")
    signature = wrapper.signature
    dynamic_axes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, dim in enumerate(declared.shape) if isinstance(dim, Dim)}
        for declared in signature.inputs
    )
    program = torch.onnx.export(
        wrapper.eval(),
        tuple(empty_inputs(wrapper, example_sizes(signature, 0))),
        dynamic_shapes=(dynamic_axes,),
        input_names=[declared.name for declared in signature.inputs],
        output_names=list(signature.outputs),
        opset_version=opset,
        custom_translation_table={operator.floordiv: _floor_divide},
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    model: ir.Model = program.model
    _name_dimensions(model.graph, signature)
    _name_nodes_as_recorded(model.graph)
    weights = []
    for value in list(model.graph.initializers.values()):
        name = str(value.name).removeprefix("model.")
        if name in computed:
            value.const_value = ir.tensor(computed[name], name=value.name)
        elif name in stored:
            weights.append(model.graph.initializers.pop(str(value.name)))
            value.name, value.const_value = name, None
    return model, weights

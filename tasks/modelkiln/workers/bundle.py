"""Copies graphs into a bundle, changing the two things in which optimum's signatures differ from ours."""

from pathlib import Path
from typing import Any

import onnx
from onnx import helper


def _take_one_timestep(graph: onnx.GraphProto) -> None:
    """For the whole batch, as a scalar."""
    (timestep,) = (value for value in graph.input if value.name == "timestep")
    del timestep.type.tensor_type.shape.dim[:]
    for node in graph.node:
        node.input[:] = ["timesteps" if name == "timestep" else name for name in node.input]
    graph.node.insert(0, helper.make_node("Expand", ["timestep", "batch_of_sample"], ["timesteps"]))
    graph.node.insert(0, helper.make_node("Shape", ["sample"], ["batch_of_sample"], end=1))


def _put_text_embeds_first(graph: onnx.GraphProto) -> None:
    """SDXL's pipeline takes the first output for the pooled one."""
    graph.output.sort(key=lambda value: value.name != "text_embeds")


def run(folder: Path, graphs: dict[str, str]) -> dict[str, Any]:
    for name, source in graphs.items():
        model = onnx.load(source, load_external_data=False)
        if name.startswith("unet/"):
            _take_one_timestep(model.graph)
        _put_text_embeds_first(model.graph)
        (folder / name).write_bytes(model.SerializeToString())
    return {}

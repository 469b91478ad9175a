"""ONNX Runtime's CPU provider: the model with its fusions done ahead of time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.backends.base import Backend, Job, Runner, Target
from modelkiln.errors import KilnError


def _with_fused_attention(graph: Path) -> bytes:
    """The fused operator never holds all the scores at once. ONNX Runtime does not find this pattern itself."""
    import onnx_ir as ir
    from onnx_ir.passes import common

    def made_by(value: Any, op_type: str, perm: tuple[int, ...] | None = None) -> Any:
        node = value.producer() if value is not None else None
        if node is None or node.op_type != op_type or (perm and tuple(node.attributes.get_ints("perm", ())) != perm):
            raise LookupError
        return node

    def scaled(value: Any, perm: tuple[int, ...]) -> tuple[Any, float]:
        transposed, factor = made_by(value, "Mul").inputs
        if factor.const_value is None or factor.const_value.size != 1:
            raise LookupError
        return made_by(transposed, "Transpose", perm).inputs[0], factor.const_value.numpy().item()

    def reshaped(value: Any, shape: list[int]) -> Any:
        nodes.append(constant := ir.node("Constant", [], {"value_ints": shape}))
        nodes.append(ir.node("Reshape", [value, constant.outputs[0]]))
        return nodes[-1].outputs[0]

    model, heads_first = ir.load(graph), (0, 2, 1, 3)
    for last in [node for node in model.graph if node.op_type == "MatMul"]:
        try:
            softmax = made_by(last.inputs[0], "Softmax")
            scores = made_by(softmax.inputs[0], "MatMul")
            (query, left), (key, right) = scaled(scores.inputs[0], heads_first), scaled(scores.inputs[1], (0, 2, 3, 1))
            value = made_by(last.inputs[1], "Transpose", heads_first).inputs[0]
        except LookupError:
            continue
        # Each is [batch, tokens, heads, width]. Nothing may be broadcast, which the fused operator would not do.
        frames = {(each.shape[0], each.shape[2]) if each.shape else None for each in (query, key, value)}
        heads = query.shape[2] if len(frames) == 1 and query.shape else None
        if not isinstance(heads, int) or query.dtype != ir.DataType.FLOAT or softmax.attributes.get_int("axis") != -1:
            continue
        nodes: list[Any] = []
        flat = [reshaped(each, [0, 0, -1]) for each in (query, key, value)]
        attributes = {"num_heads": heads, "scale": left * right}
        nodes.append(fused := ir.node("MultiHeadAttention", flat, attributes, domain="com.microsoft"))
        split = reshaped(fused.outputs[0], [0, 0, heads, -1])
        nodes.append(ir.node("Transpose", [split], {"perm": heads_first}))
        ir.convenience.replace_nodes_and_values(model.graph, last, [last], nodes, last.outputs, nodes[-1].outputs)
        model.opset_imports["com.microsoft"] = 1
    for clean_up in (common.RemoveUnusedNodesPass(), common.NameFixPass()):
        clean_up(model)
    return bytes(ir.to_proto(model).SerializeToString())


class SessionRunner:
    device = "cpu"

    def __init__(self, path: Path, custom_operators: str | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if custom_operators:
            options.register_custom_ops_library(custom_operators)
        self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        return list(self.session.run(None, inputs))


class OnnxRuntime(Backend):
    name = "onnxruntime"
    suffix = ".onnx"
    how_to_install = "Run: pip install onnxruntime"
    sized = False
    precisions = ("fp32", "fp16")
    default_precision = "fp32"

    def version(self) -> str | None:
        return installed.version(
            "onnxruntime",
            "onnxruntime-gpu",
            "onnxruntime-directml",
            "onnxruntime-migraphx",
            "onnxruntime-rocm",
        )

    def target(self, asked: str) -> Target:
        if asked not in ("auto", "cpu"):
            raise KilnError(
                f"The onnxruntime backend has only the target 'cpu', not {asked!r}. "
                "Remove the target, or name the backend that it belongs to."
            )
        return Target("cpu")

    def files(self, engine: Path) -> list[Path]:
        return [engine, engine.with_name(engine.name + ".data")]

    def open(self, engine: Path, built: Mapping[str, Any], outputs: list[str]) -> Runner:
        return SessionRunner(engine)

    def compile(self, job: Job) -> None:
        import onnxruntime

        data = self.files(job.engine)[1]
        options = onnxruntime.SessionOptions()
        # The level above this one lays tensors out for the CPU that it runs on.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(job.engine)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data.name)
        options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", "1024")
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(job.graph.parent))
        onnxruntime.InferenceSession(_with_fused_attention(job.graph), options, providers=["CPUExecutionProvider"])
        data.touch()

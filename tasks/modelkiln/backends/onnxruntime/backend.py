"""Compiles for ONNX Runtime's CPU provider, by doing the model's fusions ahead of time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.backends.base import Backend, Job, Runner, Stats, Target
from modelkiln.backends.devices import HERE, Machine
from modelkiln.errors import KilnError

DISTRIBUTIONS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-migraphx", "onnxruntime-rocm")
"""Each of these installs the module `onnxruntime`."""


def _require_whole(engine: Path, data: Path) -> None:
    """Refuses a data file that was cut short. Not every release of ONNX Runtime notices a failed write."""
    import onnx_ir as ir

    tensors = [value.const_value for value in ir.load(engine).graph.initializers.values()]
    ends = [(tensor.offset or 0) + tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]
    if max(ends, default=0) > data.stat().st_size:
        raise KilnError(f"Cannot write all of {data.name}: the disk may be full. Free some space and run again.")


def new_session(graph: bytes | str, path: Path, options: Any, fuses_quantized: bool = False) -> Any:
    """Starts ONNX Runtime on the CPU, with a graph whose weights lie where those of the graph in `path` do."""
    import onnxruntime

    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    # Before 1.32, this pass takes fp8 codes for integers, and fails.
    more = {} if fuses_quantized else {"disabled_optimizers": ["QDQSelectorActionTransformer"]}
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"], **more)


class SessionRunner:
    device = "cpu"

    def __init__(self, path: Path, custom_operators: str | None = None, changed: bytes | None = None) -> None:
        """`changed` takes the place of the graph in that file."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if custom_operators:
            options.register_custom_ops_library(custom_operators)
        if changed:
            options.log_severity_level = 3  # It would warn of each constant that the change has left unread.
        self.session = new_session(changed or str(path), path, options)

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        return list(self.session.run(None, inputs))


class OnnxRuntime(Backend):
    name = "onnxruntime"
    suffix = ".onnx"
    targets = "cpu"
    how_to_install = "Run: pip install onnxruntime"
    sized = False
    binds_weights = True
    triton_backend = "onnxruntime"
    precisions = ("fp32", "fp16")
    default_precision = "fp32"
    recipe_version = 1

    def version(self) -> str | None:
        return installed.version(*DISTRIBUTIONS)

    def target(self, asked: str, machine: Machine = HERE) -> Target:
        if asked not in ("auto", "cpu"):
            raise KilnError(
                f"The onnxruntime backend has only the target 'cpu', not {asked!r}. "
                "Remove target=, or give backend=auto, which chooses the backend for a target."
            )
        return Target("cpu")

    def files(self, engine: Path) -> list[Path]:
        return [engine, engine.with_name(engine.name + ".data")]

    def open(self, engine: Path, built: Mapping[str, Any], outputs: list[str]) -> Runner:
        if built.get("runtime_weights"):
            from modelkiln.backends.onnxruntime.binding import BindingRunner

            return BindingRunner(engine)
        if "weight_inputs" in built:
            from modelkiln.backends.onnxruntime.binding import PieceRunner

            return PieceRunner(engine)
        # A manifest without the count is from a release in which only calibrated engines had integer products.
        if built.get("integer_products", built.get("calibration")):
            from modelkiln.backends.onnxruntime.vnni import has_exact_signed_products, with_signed_weights

            return SessionRunner(engine, changed=with_signed_weights(engine) if has_exact_signed_products() else None)
        return SessionRunner(engine)

    def compile(self, job: Job) -> Stats:
        import onnx_ir as ir
        import onnxruntime

        from modelkiln.backends.onnxruntime.lowering import fuse_attention, lower, read_weights_in_place

        model = ir.load(job.graph)
        if job.is_traced:
            lower(model)
        products = sum(node.op_type == "MatMulIntegerToFloat" for node in model.graph)
        fuse_attention(model)
        if job.is_piece:
            read_weights_in_place(model, job.weights)
        data = self.files(job.engine)[1]
        options = onnxruntime.SessionOptions()
        # The level above this one lays tensors out for the CPU that it runs on.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(job.engine)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data.name)
        options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", "1024")
        options.add_session_config_entry("session.disable_prepacking", "1")
        if job.is_traced and any(node.op_type == "DequantizeLinear" for node in model.graph):
            # By default it would quantize the inputs of a layer whose weights alone are quantized.
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        given = (*model.graph.inputs, *model.graph.initializers.values())
        has_fp8 = any(value.dtype == ir.DataType.FLOAT8E4M3FN for value in given)
        new_session(ir.to_proto(model).SerializeToString(), job.graph, options, fuses_quantized=not has_fp8)
        data.touch()
        _require_whole(job.engine, data)
        return {"integer_products": products} if job.scheme else {}

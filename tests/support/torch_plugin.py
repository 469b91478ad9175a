"""Takes the place of the `onnxruntime` backend, and runs each graph with torch on the GPU.

With MODELKILN_PLUGINS=support.torch_plugin, the tests of pipelines therefore have their engines on a GPU. That checks
where our runtime puts tensors and weights, and shows nothing of a vendor's compiler. The engine is the graph itself.
"""

from modelkiln.backends.onnxruntime.backend import OnnxRuntime


class TorchRunner:
    device = "cuda"

    def __init__(self, path):
        from modelkiln.backends.torch_gpu import OwnStream
        from support.torch_graph import TorchGraph

        self._graph, self._stream = TorchGraph(path, self.device), OwnStream(self.device)

    def bind(self, slots, shared=None):
        from modelkiln.backends import buffers

        tensors = shared or buffers.on_device(slots, self.device)
        self._graph.weights |= tensors
        return tensors

    def __call__(self, inputs):
        import torch

        assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in inputs.values())
        with (
            self._stream.in_order(),
            torch.cuda.stream(self._stream.stream),
            torch.backends.cudnn.flags(True, allow_tf32=False),
        ):
            results = self._graph(inputs)
        # A vendor's engine writes into memory of the caller's stream too.
        return [result.clone() for result in results]


class OnTorch(OnnxRuntime):
    precisions = ("fp32", "fp16", "bf16")

    def device(self, built):
        return TorchRunner.device

    def compile(self, job):
        import onnx_ir as ir

        ir.save(ir.load(job.graph), job.engine, external_data=self.files(job.engine)[1].name)

    def open(self, engine, built, outputs):
        return TorchRunner(engine)


BACKEND = OnTorch()

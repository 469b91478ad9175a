"""Reads and writes TensorRT's files. A plan is streamed where it can be, so as never to be whole in Python's memory."""

import os
from pathlib import Path
from typing import Any

from modelkiln.backends.tensorrt.log import Log
from modelkiln.store import folders
from modelkiln.store.open_files import open_shared


def load(trt: Any, log: Log, path: Path, has_host_code: bool) -> tuple[Any, Any]:
    """Returns a runtime and its engine, which must not outlive it."""
    runtime = trt.Runtime(log.logger)
    runtime.engine_host_code_allowed = has_host_code
    with open_shared(path) as file:
        source = _reader(trt, file) if hasattr(trt, "IStreamReaderV2") else file.read()  # It came with 10.7.
        return runtime, log.require(runtime.deserialize_cuda_engine(source), f"load {path}")


def _reader(trt: Any, file: Any) -> Any:
    origins = {trt.SeekPosition.SET: os.SEEK_SET, trt.SeekPosition.CUR: os.SEEK_CUR, trt.SeekPosition.END: os.SEEK_END}

    class Reader(trt.IStreamReaderV2):
        def read(self, num_bytes: int, stream: int) -> bytes:
            return bytes(file.read(num_bytes))

        def seek(self, offset: int, where: Any) -> bool:
            file.seek(offset, origins[where])
            return True

    return Reader()


def build_into(trt: Any, builder: Any, network: Any, config: Any, path: Path) -> bool:
    """Builds a plan into a file, and says whether the builder succeeded."""
    if not hasattr(builder, "build_serialized_network_to_stream"):  # It came with 10.13.
        if (plan := builder.build_serialized_network(network, config)) is not None:
            path.write_bytes(memoryview(plan))
        return plan is not None
    failures: list[OSError] = []

    class Writer(trt.IStreamWriter):
        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:
                failures.append(error)  # TensorRT would swallow it.
                return -1

    with path.open("wb") as file:
        is_built = builder.build_serialized_network_to_stream(network, config, Writer())
    if failures:
        raise failures[0]
    return bool(is_built)


def replace_cache(file: Path, serialized: Any, staging: Path) -> None:
    """Writes a timing or runtime cache whole, by way of the staging folder that claiming its folder has given."""
    prepared = staging / file.name
    prepared.write_bytes(memoryview(serialized))
    folders.sync(prepared)
    prepared.replace(file)

"""Spares workers the import of their libraries, which is most of what a worker costs on a miniature.

modelkiln starts its worker as always. With `site` in PYTHONPATH and `ForkServers.environment` set, that process hands
its arguments, environment and streams to a server that has imported the libraries, and exits as the server's fork does.
The fork runs modelkiln's own worker. It is not a descendant of the command and does not inherit its limits, so tests
that watch, signal or limit processes do without the servers.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

SITE = Path(__file__).with_name("site")
VARIABLE = "TEST_FORK_SERVERS"
_ONNX = ["numpy.random", "onnx", "onnx_ir", "onnxscript.optimizer"]
_TORCH = [*_ONNX, "diffusers.models.unets", "diffusers.models.autoencoders", "transformers.models.clip.modeling_clip"]
# Each server has its libraries, and the last names of its workers' modules. Any other worker starts as usual.
_SERVERS = {
    "onnx": (_ONNX, "optimize compile"),
    "torch": (_TORCH, "defaults configs observe seed convert trace own_module verify calibrate sample"),
}
_AS_FOR_A_WORKER = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}


def with_site(python_path):
    folders = [folder for folder in python_path.split(os.pathsep) if folder]
    return os.pathsep.join(dict.fromkeys([*folders, str(SITE)]))


class ForkServers:
    """Serves the workers whose environment is like this process's with `changes`. On Windows it serves none."""

    def __init__(self, **changes):
        # The path of a socket must be short, which pytest's folders are not.
        self._folder = Path(tempfile.mkdtemp())
        self._processes = []
        self.environment = dict(changes)
        if sys.platform == "win32":
            return
        addresses = {}
        for name, (libraries, workers) in _SERVERS.items():
            address = str(self._folder / name)
            self._start(address, libraries, os.environ | _AS_FOR_A_WORKER | changes)
            addresses |= dict.fromkeys(workers.split(), address)
        self.environment[VARIABLE] = json.dumps(addresses)

    def _start(self, address, libraries, env):
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            program = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
            server = subprocess.Popen(
                [*program, str(listener.fileno()), *libraries],
                cwd=self._folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )
        self._processes.append(server)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._processes:
            server.communicate(timeout=60)
        shutil.rmtree(self._folder)

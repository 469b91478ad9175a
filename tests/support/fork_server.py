"""Imports libraries once, and runs each worker in a fork: python fork_server.py SOCKET_DESCRIPTOR LIBRARY…

It imports nothing of modelkiln's, so each fork reads the code that its own PYTHONPATH gives.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import traceback
from pathlib import Path

FIRST_ENVIRONMENT = dict(os.environ)
# Python and the libraries read variables of these names as they start, which is too early for a fork to change them.
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "HOME", "XDG_", "TMP", "OMP_", "CUDA_", "TORCH_", "HF_")
READ_AT_START += ("DIFFUSERS_", "TRANSFORMERS_")
# A fork applies the first itself. The second is the same for all workers but the releases', which do without it.
MAY_DIFFER = ("PYTHONPATH", "PYTHONIOENCODING")


def read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START) and name not in MAY_DIFFER}


def python_path(request):
    return [Path(request["cwd"], folder) for folder in request["env"]["PYTHONPATH"].split(os.pathsep)]


def is_like_a_new_process(request):
    """Says whether a new process would import the same libraries as this one has, in the same way."""
    if read_at_start(request["env"]) != read_at_start(FIRST_ENVIRONMENT):
        return False
    imported = sys.modules.keys() - {"sitecustomize"}
    entries = [entry for folder in python_path(request) for entry in folder.glob("*")]
    return not any(entry.stem in imported or entry.suffix == ".dist-info" for entry in entries)


def become_the_worker(request, descriptors):
    os.setsid()
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    for name in FIRST_ENVIRONMENT:
        os.environ.pop(name, None)
    os.environ.update(request["env"])
    sys.path[:0] = map(str, python_path(request))
    sys.argv = [request["program"], *request["arguments"]]
    # Forks would otherwise draw the same numbers, which would hide a result that depends on chance.
    sys.modules["numpy"].random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    runpy.run_module(request["program"], run_name="__main__")


@contextlib.contextmanager
def never_returning():
    try:
        yield
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve(connection):
    """Runs one worker, and returns its exit status. Returns None for one that needs a new process."""
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
    if not is_like_a_new_process(request):
        return None
    worker = os.fork()
    if worker == 0:
        with never_returning():
            connection.close()
            become_the_worker(request, descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    _, status = os.waitpid(worker, 0)
    # modelkiln does this to the group of a worker that is its own child.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(status)


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    gc.set_threshold(50_000)
    children = []
    # The tests hold the other end of stdin, which closes however they end.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        for library in sys.argv[2:]:
            importlib.import_module(library)
        gc.freeze()
        with listener.accept()[0] as connection:
            child = os.fork()
            if child == 0:
                with never_returning(), contextlib.suppress(BrokenPipeError):
                    listener.close()
                    connection.sendall(json.dumps(serve(connection)).encode() + b"\n")
        children = [running for running in [*children, child] if os.waitpid(running, os.WNOHANG)[0] == 0]
    for child in children:
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()

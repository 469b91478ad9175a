"""Hands a worker that is starting to a fork server, if a test has named some. See support/forks.py."""

import os
import sys


def run_in_a_fork(servers):
    """Ends this process as the fork ends. It returns only if no server takes the worker."""
    import json
    import signal
    import socket
    from pathlib import Path

    _, _, _, program, *arguments = sys.orig_argv
    address = json.loads(servers).get(arguments[0].rpartition(".")[2])
    if address is None:
        return
    umask = os.umask(0)
    os.umask(umask)
    request = {
        "program": program,
        "arguments": arguments,
        "cwd": str(Path.cwd()),
        "env": dict(os.environ),
        "umask": umask,
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        code = json.loads(connection.makefile("rb").readline())
    if code is None:
        return
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


# The releases call it `workers`.
is_worker = sys.orig_argv[1:4] in (["-P", "-m", "modelkiln.worker"], ["-P", "-m", "modelkiln.workers"])
if is_worker and "TEST_FORK_SERVERS" in os.environ:
    run_in_a_fork(os.environ["TEST_FORK_SERVERS"])
